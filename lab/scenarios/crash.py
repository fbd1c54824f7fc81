# SPDX-License-Identifier: Apache-2.0
"""A nova-compute that is killed during boots loses and leaks no CPU."""

import collections

from lab import cloud
from lab import errors
from lab import hosts
from lab import machines
from lab import processes
from lab import promises
from lab import records

_HOST = machines.MILAN
_BURST = 10
#: How many guests the host holds: one in each dedicated L3 domain.
_CAPACITY = 14


def run() -> None:
    """Kill nova-compute in a burst, restart it, and fill the host."""
    with cloud.workspace() as space:
        # Each guest fences 14 CPUs, which only Nova's records remember.
        flavor = space.flavor('burst', 2, cloud.CCX)
        servers = space.request(flavor, _HOST, count=_BURST)
        _kill_during_boots(servers)

        states = {server: cloud.wait_until_idle(server) for server in servers}
        counts = dict(collections.Counter(states.values()))
        processes.say(f'after the restart: {counts}')
        # Nova keeps the claims of interrupted builds until they are deleted.
        # Meanwhile, new guests must avoid those CPUs and the active guests'.
        space.boot(flavor, _HOST, count=2)
        promises.check_no_overlap(_HOST)
        space.delete([s for s, state in states.items() if state != 'active'])
        promises.check_host(_HOST)

        # A leaked fence would show as a host that holds too few.
        room = _CAPACITY - len(records.guests(_HOST))
        space.boot(flavor, _HOST, count=room)
        promises.check_host(_HOST)
        for guest in records.guests(_HOST).values():
            promises.check_owns_l3s(guest, count=1)
        space.require_refusal(flavor, _HOST)
        processes.say(f'the host holds its full {_CAPACITY} guests, no more')
    promises.check_host(_HOST)


def _kill_during_boots(servers: list[str]) -> None:
    def in_state(state: str) -> set[str]:
        return {s for s in servers if records.states(s)[0] == state}

    processes.wait_for('the first guest', lambda: in_state('active'))
    processes.kill(hosts.compute_daemon(_HOST))
    try:
        claimed = in_state('building') & records.guests(_HOST).keys()
        processes.say(
            f'killed nova-compute; active: {len(in_state("active"))}, '
            f'claimed but not built: {len(claimed)}'
        )
    finally:
        hosts.start_compute(_HOST)
    errors.require(claimed, 'the burst was over before the kill')
