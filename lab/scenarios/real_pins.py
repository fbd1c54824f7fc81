# SPDX-License-Identifier: Apache-2.0
"""QEMU's vCPU threads run on the real CPUs that Nova recorded."""

from lab import cloud
from lab import errors
from lab import machines
from lab import processes
from lab import promises
from lab import records
from lab import threads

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
        {v: threads.allowed_cpus(t) for v, t in threads.vcpus(server).items()},
        {vcpu: frozenset([cpu]) for vcpu, cpu in guest.pins.items()},
    )
    processes.say(f'{server}: /proc agrees with the pins {guest.pins}')
