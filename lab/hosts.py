# SPDX-License-Identifier: Apache-2.0
"""Start the compute hosts: a libvirtd and a nova-compute each.

A host is a mount and a UTS namespace inside the sandbox, in which the usual
paths lead to its own files and /sys describes its machine.
"""

from collections.abc import Collection
import contextlib
import os
import pathlib
import shutil
import uuid

import libvirt
from lxml import etree

from lab import config
from lab import layout
from lab import machines
from lab import processes
from lab.fakes import emulator
from lab.fakes import sysfs

_PER_HOST_PATHS = (
    '/etc/libvirt',
    '/etc/nova',
    '/run/libvirt',
    '/var/cache/libvirt',
    '/var/lib/libvirt',
    '/sys/devices/system/cpu',
    '/sys/devices/system/node',
)
_LIBVIRTD_CONF = """\
listen_tls = 0
listen_tcp = 1
listen_addr = "{address}"
auth_tcp = "none"
auth_unix_ro = "none"
auth_unix_rw = "none"
host_uuid = "{uuid}"
keepalive_interval = -1
"""
_QEMU_CONF = """\
user = "root"
group = "root"
security_driver = "none"
remember_owner = 0
cgroup_controllers = []
namespaces = []
migration_address = "{address}"
"""


def command_prefix(machine: machines.Machine) -> list[str]:
    """Return the prefix that runs a command on a host."""
    pid = processes.pid(machine.name)
    return ['nsenter', f'--target={pid}', '--mount', '--uts']


def connect(machine: machines.Machine) -> libvirt.virConnect:
    """Connect to a host's libvirtd."""
    # Errors are raised too; by default libvirt would also print them.
    libvirt.registerErrorHandler(lambda *_: None, None)
    return libvirt.open(f'qemu+tcp://{machine.name}/system')


def versions(machine: machines.Machine) -> str:
    """Return the versions of a host's libvirt and QEMU, as text."""
    with contextlib.closing(connect(machine)) as connection:
        numbers = {
            'libvirt': connection.getLibVersion(),
            'QEMU': connection.getVersion(),
        }
    return ', '.join(
        f'{name} {number // 1_000_000}.{number // 1000 % 1000}'
        for name, number in numbers.items()
    )


def cpu_models(machine: machines.Machine) -> set[str]:
    """Return the CPU models that both libvirt and QEMU know on a host."""
    with contextlib.closing(connect(machine)) as connection:
        xml = connection.getDomainCapabilities(virttype='qemu')
        known = set(connection.getCPUModelNames('x86_64'))
    models = etree.fromstring(xml).iterfind('cpu/mode[@name="custom"]/model')
    return known & {model.text for model in models}


def compute_daemon(machine: machines.Machine) -> str:
    """Return the name of a host's nova-compute."""
    return f'{machine.name}-nova-compute'


def start_compute(machine: machines.Machine) -> None:
    """Start a host's nova-compute, without waiting for it."""
    processes.start(
        compute_daemon(machine), [*command_prefix(machine), 'nova-compute']
    )


def restart_compute(machine: machines.Machine) -> None:
    """Kill a host's nova-compute, and start it with ``machine``'s options."""
    if processes.is_running(compute_daemon(machine)):
        processes.kill(compute_daemon(machine))
    _configure(machine)
    start_compute(machine)


def _configure(machine: machines.Machine) -> None:
    root = layout.RUN / machine.name
    config.write(
        root / 'etc/nova/nova.conf', config.nova_compute(machine, root)
    )


def build_fakes() -> None:
    """Compile the preloaded libraries, and write QEMU's wrapper."""
    for fake in ('affinity', 'kvm_features', 'shared_storage'):
        processes.run(
            [
                *('gcc', '-shared', '-fPIC', f'-o{layout.RUN}/{fake}.so'),
                f'-DINSTANCES="{layout.INSTANCES}"',
                layout.LAB / f'fakes/{fake}.c',
            ]
        )
    emulator.install(layout.RUN / 'bin')


def start_hypervisors(new: Collection[machines.Machine]) -> None:
    """Create hosts, and wait until the libvirtd of each listens."""
    for machine in new:
        _create(machine)
        _start_libvirt(machine)
    for machine in new:
        daemon = f'{machine.name}-libvirtd'
        processes.wait_for_port(daemon, 16509, machine.address)


def remove(machine: machines.Machine) -> None:
    """Kill the daemons of a host that has no guests, and delete its files."""
    for suffix in ('-nova-compute', '-libvirtd', '-virtlogd', ''):
        if processes.is_running(machine.name + suffix):
            processes.kill(machine.name + suffix)
    shutil.rmtree(layout.RUN / machine.name)


def _create(machine: machines.Machine) -> None:
    root = layout.RUN / machine.name
    system = root / 'sys/devices/system'
    sysfs.write(machine, system)
    with open('/etc/hosts', 'a') as names:
        names.write(f'{machine.address} {machine.name}\n')
    _configure(machine)
    etc = root / 'etc/libvirt'
    etc.mkdir()
    (etc / 'libvirtd.conf').write_text(
        _LIBVIRTD_CONF.format(address=machine.address, uuid=uuid.uuid4())
    )
    (etc / 'qemu.conf').write_text(_QEMU_CONF.format(address=machine.address))

    processes.start(
        machine.name, ['unshare', '--mount', '--uts', 'sleep', 'infinity']
    )
    # Before unshare has run, a mount would land in the whole sandbox.
    name = pathlib.Path(f'/proc/{processes.pid(machine.name)}/comm')
    processes.wait_for(
        f'the namespaces of {machine.name}',
        lambda: name.read_text() == 'sleep\n',
        daemon=machine.name,
    )
    on_host = command_prefix(machine)
    processes.run([*on_host, 'hostname', machine.name])
    binds = {path: root / path.lstrip('/') for path in _PER_HOST_PATHS}
    binds['/var/log/libvirt'] = layout.LOGS / f'{machine.name}-libvirt'
    for target, source in binds.items():
        source.mkdir(parents=True, exist_ok=True)
        os.makedirs(target, exist_ok=True)
        processes.run([*on_host, 'mount', '--bind', source, target])
    # libvirt converts no XML with huge pages unless it sees such a mount.
    for size in ('2M', '1G'):
        mount = root / f'hugepages-{size}'
        mount.mkdir()
        options = ('-t', 'hugetlbfs', '-o', f'pagesize={size}')
        processes.run([*on_host, 'mount', *options, 'lab', mount])


def _start_libvirt(machine: machines.Machine) -> None:
    on_host = command_prefix(machine)
    preload = f'LD_PRELOAD={layout.RUN}/shared_storage.so'
    if machine.simulated:
        preload += f':{layout.RUN}/affinity.so'
    # The default pid files are in /run, which the hosts share.
    processes.start(
        f'{machine.name}-virtlogd',
        [*on_host, 'virtlogd', '--pid-file=/run/libvirt/virtlogd.pid'],
    )
    processes.start(
        f'{machine.name}-libvirtd',
        [
            *(*on_host, 'env', preload, 'libvirtd', '--listen'),
            '--pid-file=/run/libvirt/libvirtd.pid',
        ],
    )
