# SPDX-License-Identifier: Apache-2.0
"""QEMU's vCPU threads run on the real CPUs that Nova recorded."""

import pathlib
import re

import psutil

from lab import cloud
from lab import cpulist
from lab import errors
from lab import machines
from lab import processes
from lab import promises
from lab import records

_HOST = machines.METAL


def run() -> None:
    """Fill the host with a guest per L3 domain, then with one guest."""
    errors.require(len(_HOST.cpus) == 2, 'this scenario needs two real CPUs')
    with cloud.workspace() as space:
        small = space.flavor('one-l3', 1, cloud.CCX)
        for server in space.boot(small, _HOST, count=2):
            _check_threads(server, l3_domains=1)
        promises.check_host(_HOST)
        space.delete(space.servers())
        promises.check_host(_HOST)

        [server] = space.boot(space.flavor('two-l3s', 2, cloud.CCX), _HOST)
        _check_threads(server, l3_domains=2)
        promises.check_host(_HOST)


def _check_threads(server: str, l3_domains: int) -> None:
    guest = records.guests(_HOST)[server]
    promises.check_owns_l3s(guest, l3_domains)
    errors.require_equal(
        f'CPUs allowed to the vCPU threads of {server}',
        _vcpu_affinity(server),
        {vcpu: frozenset([cpu]) for vcpu, cpu in guest.pins.items()},
    )
    processes.say(f'{server}: /proc agrees with the pins {guest.pins}')


def _vcpu_affinity(server: str) -> dict[int, frozenset[int]]:
    """Ask the kernel, not libvirt, where each vCPU may run."""
    qemus = [
        process.pid
        for process in psutil.process_iter(['name', 'cmdline'])
        if process.info['name'].startswith('qemu-system')
        and server in (process.info['cmdline'] or ())
    ]
    errors.require_equal(f'QEMU processes of {server}', len(qemus), 1)
    affinity = {}
    for status in pathlib.Path(f'/proc/{qemus[0]}/task').glob('*/status'):
        try:
            text = status.read_text()
        except (FileNotFoundError, ProcessLookupError):
            continue  # I/O threads come and go.
        if match := re.search(
            r'^Name:\s+CPU (\d+)/.*^Cpus_allowed_list:\s+(\S+)',
            text,
            re.M | re.S,
        ):
            affinity[int(match[1])] = cpulist.parse(match[2])
    return affinity
