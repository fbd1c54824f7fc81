# SPDX-License-Identifier: Apache-2.0
"""Ask the kernel, not libvirt, about the threads of a server's QEMU."""

import pathlib
import re

import psutil

from lab import cpulist
from lab import errors


def qemu(server: str) -> int:
    """Return the pid of a server's QEMU, which is its emulator thread too."""
    found = [
        process.pid
        for process in psutil.process_iter(['name', 'cmdline'])
        if process.info['name'].startswith('qemu-system')
        and server in (process.info['cmdline'] or ())
    ]
    errors.require_equal(f'QEMU processes of {server}', len(found), 1)
    return int(found[0])


def vcpus(server: str) -> dict[int, int]:
    """Return the thread id of each of a server's vCPUs."""
    return _threads_named(server, r'CPU (\d+)/')


def iothreads(server: str) -> dict[int, int]:
    """Return the thread id of each of a server's I/O threads."""
    return _threads_named(server, r'IO iothread(\d+)')


def _threads_named(server: str, pattern: str) -> dict[int, int]:
    found: dict[int, int] = {}
    tasks = pathlib.Path(f'/proc/{qemu(server)}/task').iterdir()
    # A worker starts with the name of the thread that made it, and later.
    for task in sorted(tasks, key=lambda each: int(each.name)):
        try:
            name = (task / 'comm').read_text()
        except (FileNotFoundError, ProcessLookupError):
            continue  # Workers come and go.
        if match := re.match(pattern, name):
            found.setdefault(int(match[1]), int(task.name))
    return found


def allowed_cpus(thread: int) -> frozenset[int]:
    """Return the CPUs on which a thread may run."""
    status = pathlib.Path(f'/proc/{thread}/status').read_text()
    return cpulist.parse(re.findall(r'Cpus_allowed_list:\s+(\S+)', status)[0])


def run_queue_seconds(thread: int) -> float:
    """Return the seconds that a thread has spent in run queues."""
    counters = pathlib.Path(f'/proc/{thread}/schedstat').read_text()
    return int(counters.split()[1]) / 1e9
