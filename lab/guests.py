# SPDX-License-Identifier: Apache-2.0
"""Build the guest images, and read what a guest's kernel reports."""

import dataclasses
import pathlib
import re
import shutil
import struct
import tempfile

from lab import cloud
from lab import cpulist
from lab import errors
from lab import layout
from lab import processes

# An emulated vCPU can go unscheduled for seconds, which the kernel's timer
# checks and watchdogs would take for broken hardware.
KERNEL_ARGUMENTS = (
    'console=ttyS0 quiet no_timer_check nowatchdog tsc=reliable '
    'mitigations=off cryptomgr.notests rcupdate.rcu_cpu_stall_suppress=1'
)
# A guest that is stopped in mid-report leaves a beginning with no end.
_REPORT = re.compile(r'report begin((?:(?!report begin).)*?)report end', re.S)

#: The image that runs the user data on its config drive, and nothing else.
USER_DATA_IMAGE = 'user-data'

#: Sets of vCPUs that each share a core, an L3 or a NUMA node.
Groups = set[frozenset[int]]


@dataclasses.dataclass(frozen=True)
class View:
    """A guest's topology, as its own sysfs gives it."""

    boot_id: str
    cpu_name: str
    cores: Groups
    l3s: Groups
    #: The vCPUs of each NUMA cell, in order.
    cells: list[frozenset[int]]
    distances: list[list[int]]


def upload_images() -> None:
    """Put the lab's images into glance."""
    with tempfile.TemporaryDirectory(dir=layout.RUN) as name:
        scratch = pathlib.Path(name)
        disk = scratch / 'disk'
        disk.write_bytes(bytes(1024 * 1024))
        kernel = _upload('kernel', layout.KERNEL, 'aki', 'aki')
        ramdisk = _upload('initramfs', initramfs(scratch), 'ari', 'ari')
        _upload(cloud.BLANK_IMAGE, disk, 'raw', 'bare')
        for image, arguments in (
            (cloud.REPORTING_IMAGE, KERNEL_ARGUMENTS),
            (USER_DATA_IMAGE, f'{KERNEL_ARGUMENTS} run_user_data=yes'),
        ):
            _upload(
                *(image, disk, 'raw', 'bare'),
                f'--property=kernel_id={kernel}',
                f'--property=ramdisk_id={ramdisk}',
                f'--property=os_command_line={arguments}',
            )
        # A jump to itself.
        disk.write_bytes(bootable_disk(b'\xeb\xfe'))
        _upload(cloud.BUSY_IMAGE, disk, 'raw', 'bare')


def bootable_disk(code: bytes) -> bytes:
    """Return a disk of 1 MiB whose boot sector runs some machine code."""
    # Nova refuses a boot sector without a partition.
    partition = struct.pack('<B3xB3xII', 0x80, 0x83, 1, 2047)
    sector = (code.ljust(446, b'\0') + partition).ljust(510, b'\0')
    return (sector + b'\x55\xaa').ljust(1024 * 1024, b'\0')


def initramfs(scratch: pathlib.Path) -> pathlib.Path:
    """Build an initramfs around ``guest-init.sh``, and return its path."""
    tree = scratch / 'tree'
    (tree / 'bin').mkdir(parents=True)
    shutil.copy('/bin/busybox', tree / 'bin')
    shutil.copy(layout.LAB / 'guest-init.sh', tree / 'init')
    (tree / 'init').chmod(0o755)
    processes.run(
        [
            *('gcc', '-static', '-s', f'-o{tree}/bin/read-user-data'),
            layout.LAB / 'read_user_data.c',
        ]
    )
    archive = scratch / 'initramfs'
    processes.run(
        ['cpio', '--create', '--format=newc', '-D', tree, '-O', archive],
        stdin='bin\nbin/busybox\nbin/read-user-data\ninit\n',
    )
    return archive


def _upload(
    name: str, path: pathlib.Path, disk: str, container: str, *options: str
) -> str:
    image = cloud.openstack_json(
        *('image', 'create', name, '--public', f'--file={path}', *options),
        *(f'--disk-format={disk}', f'--container-format={container}'),
    )
    return str(image['id'])


def first_view(server: str) -> View:
    """Return a newly started guest's first report of its topology."""
    try:
        return next_view(server, timeout=120)
    except errors.LabError as exc:
        # Now and then an emulated kernel hangs while booting on a busy
        # machine. A fault in the XML would hang it again.
        processes.say(f'{exc}; rebooting it once')
        cloud.openstack('server', 'reboot', '--hard', server)
        cloud.wait_for_state(server, 'active')
        return next_view(server)


def next_view(server: str, timeout: float = processes.TIMEOUT) -> View:
    """Return the first report that a guest begins after this call."""
    # Watching the file is cheap; the answer still comes through the API.
    console = layout.INSTANCES / server / 'console.log'
    offset = console.stat().st_size
    processes.wait_for(
        f'the kernel of server {server} to report',
        lambda: _REPORT.search(
            console.read_bytes()[offset:].decode(errors='replace')
        ),
        timeout=timeout,
    )
    return parse_view(cloud.openstack('console', 'log', 'show', server))


def parse_view(console: str) -> View:
    """Read the last whole report in a console log."""
    reports = _REPORT.findall(console)
    errors.require(reports, f'no report in the console log:\n{console[-999:]}')

    def values(file: str) -> list[str]:
        found = re.findall(rf'/{file}:([^\r\n]+)', reports[-1])
        errors.require(found, f'the guest has no {file}:\n{reports[-1]}')
        return found

    return View(
        boot_id=values('boot_id')[0],
        cpu_name=values('cpuinfo')[0].partition(': ')[2],
        cores=set(map(cpulist.parse, values('thread_siblings_list'))),
        l3s=set(map(cpulist.parse, values('shared_cpu_list'))),
        cells=list(map(cpulist.parse, values('cpulist'))),
        distances=[list(map(int, row.split())) for row in values('distance')],
    )
