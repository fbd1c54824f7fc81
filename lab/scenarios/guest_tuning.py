# SPDX-License-Identifier: Apache-2.0
"""A kernel sees its devices' cells, and a disk's I/O is on its own thread."""

import contextlib
import pathlib
import tempfile
import time

import libvirt
from lxml import etree

from lab import cloud
from lab import cpulist
from lab import device_guest
from lab import errors
from lab import guests
from lab import hosts
from lab import layout
from lab import machines
from lab import processes
from lab import promises
from lab import records
from lab import samples
from lab import threads
from nova_epyc.core.guest import device_nodes

_IO_THREAD = {'hw:epyc_io_thread': 'true'}
_ALL_KEYS = _IO_THREAD | {
    'hw:epyc_low_latency': 'true',
    'hw:epyc_device_nodes': 'true',
}
_READING_IMAGE = 'reading'
# xor ax,ax; mov es,ax; then for ever: read sector 1 to 0x8000 with int 13h.
_READING_CODE = bytes.fromhex(
    '31c0 8ec0 b80102 b90100 ba8000 bb0080 cd13 ebec'
)


def run() -> None:
    """Try the three keys on real libvirt and QEMU."""
    with tempfile.TemporaryDirectory(dir=layout.RUN) as name:
        scratch = pathlib.Path(name)
        _check_device_nodes(scratch)
        _upload_reading_image(scratch / 'reading')
    try:
        with cloud.workspace() as space:
            _check_io_thread(space)
            _check_live_migration(space)
    finally:
        cloud.openstack('image', 'delete', _READING_IMAGE)


def _check_device_nodes(scratch: pathlib.Path) -> None:
    xml = samples.written()[samples.GPUS.name]
    root = etree.fromstring(xml)
    cell_of_node = {
        int(each.get('nodeset', '')): int(each.get('cellid', ''))
        for each in root.iterfind('numatune/memnode')
    }
    # The sample's host has the GPUs in even slots on node 0, and others on 1.
    expected = {
        device_guest.tagged_address(gpu): cell_of_node[
            int(source.get('slot', ''), 16) % 2
        ]
        for gpu in root.iterfind('devices/hostdev')
        for source in gpu.iterfind('source/address')
    }
    errors.require_equal('cells with a GPU', set(expected.values()), {0, 1})
    with (
        contextlib.closing(hosts.connect(machines.ROME)) as connection,
        device_guest.running(connection, xml, scratch) as guest,
    ):
        seen = guest.stand_ins(len(expected))
        errors.require_equal('numa_node of each device', seen, expected)

        late = etree.fromstring(
            '<hostdev type="pci"><source><address/></source></hostdev>'
        )
        running = etree.fromstring(guest.domain.XMLDesc())
        device_nodes.plug(late, [running], None, 1)
        guest.domain.attachDevice(
            etree.tostring(device_guest.stand_in(late), encoding='unicode')
        )
        expected[device_guest.tagged_address(late)] = cell_of_node[1]
        seen = guest.stand_ins(len(expected))
        errors.require_equal('numa_node after a hot-plug', seen, expected)
    processes.say(f'the guest sees its devices on these cells: {seen}')


def _upload_reading_image(path: pathlib.Path) -> None:
    path.write_bytes(guests.bootable_disk(_READING_CODE))
    cloud.openstack(
        *('image', 'create', _READING_IMAGE, '--public', f'--file={path}'),
        *('--disk-format=raw', '--container-format=bare'),
        '--property=hw_machine_type=q35',
    )


def _check_io_thread(space: cloud.Workspace) -> None:
    # On two real CPUs, only an isolated emulator thread leaves a fence.
    specs = cloud.DEDICATED | {
        'hw:l3_pinning': 'core',
        'hw:emulator_threads_policy': 'isolate',
    }
    flavor = space.flavor('io-thread', 1, specs | _IO_THREAD)
    [server] = space.boot(flavor, machines.METAL, image=_READING_IMAGE)
    fence = records.guests(machines.METAL)[server].fenced
    [thread] = threads.iothreads(server).values()
    errors.require_equal('its CPUs', threads.allowed_cpus(thread), fence)
    _wait_for_reads(machines.METAL, server)
    reads, seconds = _reads(machines.METAL, server), _cpu_seconds(thread)
    time.sleep(2)
    reads = _reads(machines.METAL, server) - reads
    seconds = _cpu_seconds(thread) - seconds
    # An I/O thread without a disk sleeps, and uses no time at all.
    errors.require(
        reads and seconds > reads * 1e-6,
        f'the I/O thread ran for {seconds} s during {reads} reads',
    )
    processes.say(
        f'the I/O thread ran for {seconds:.2f} s on CPU '
        f'{cpulist.unparse(fence)} during {reads} reads'
    )
    space.delete([server])


def _check_live_migration(space: cloud.Workspace) -> None:
    flavor = space.flavor('all-keys', 2, cloud.CCX | _ALL_KEYS)
    [server] = space.boot(flavor, machines.ROME, image=_READING_IMAGE)
    _check_pin(machines.ROME, server)
    cloud.openstack(
        *('server', 'migrate', server, '--live-migration'),
        f'--host={machines.MILAN.name}',
    )
    cloud.wait_for_state(server, 'active')
    errors.require(server in records.guests(machines.MILAN), 'it did not move')
    _check_pin(machines.MILAN, server)
    _wait_for_reads(machines.MILAN, server)


def _check_pin(machine: machines.Machine, server: str) -> None:
    """Check that the I/O thread has the fence's cores that hold no vCPU."""
    guest = records.guests(machine)[server]
    idle = guest.fenced - machine.sharing('core', guest.pins.values())
    with contextlib.closing(hosts.connect(machine)) as connection:
        domain = connection.lookupByUUIDString(server)
        for flags in 0, libvirt.VIR_DOMAIN_XML_INACTIVE:
            root = etree.fromstring(domain.XMLDesc(flags))
            [pin] = root.findall('cputune/iothreadpin')
            errors.require_equal(
                f'the I/O thread on {machine.name}',
                cpulist.parse(pin.get('cpuset', '')),
                idle,
            )
    promises.check_host(machine)
    processes.say(f'{machine.name}: I/O thread on {cpulist.unparse(idle)}')


def _reads(machine: machines.Machine, server: str) -> int:
    with contextlib.closing(hosts.connect(machine)) as connection:
        return int(connection.lookupByUUIDString(server).blockStats('vda')[0])


def _wait_for_reads(machine: machines.Machine, server: str) -> None:
    enough = _reads(machine, server) + 100
    processes.wait_for(
        f'server {server} to read its disk',
        lambda: _reads(machine, server) > enough,
    )


def _cpu_seconds(thread: int) -> float:
    counters = pathlib.Path(f'/proc/{thread}/schedstat').read_text()
    return int(counters.split()[0]) / 1e9
