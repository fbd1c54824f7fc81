# SPDX-License-Identifier: Apache-2.0
"""Arranges moves in rounds, as if all took equally long.

Moves that share a host run in the plan's order, and others run at once.
"""

import collections
from collections.abc import Iterable, Sequence

from nova_epyc.toolkit.moving.planned import PlannedCloud
from nova_epyc.toolkit.moving.planned import Step


class Rounds:
    def __init__(self, parallel: int) -> None:
        self._parallel = parallel
        #: By host, the first round in which it has no move.
        self._free_from: dict[str, int] = {}
        #: By round, how many moves it has.
        self._moves = collections.Counter[int]()
        self._first_with_room = 0
        #: How many rounds the moves so far take.
        self.total = 0

    def earliest(self, *hosts: str) -> int:
        """Return the round in which a next move between hosts would start."""
        free = (self._free_from.get(host, 0) for host in hosts)
        start = max([self._first_with_room, *free])
        while self._moves[start] == self._parallel:
            start += 1
        return start

    def add(self, hosts: Iterable[str]) -> None:
        names = tuple(hosts)
        start = self.earliest(*names)
        self._free_from.update(dict.fromkeys(names, start + 1))
        self._moves[start] += 1
        self._first_with_room = self.earliest()
        self.total = max(self.total, start + 1)


def interleave(
    start: PlannedCloud, steps: Sequence[Step], parallel: int
) -> list[Step]:
    """Reorder a plan so that more of it runs at once, with the same claims.

    Guests may leave a host in any order. So one whose destination is still in
    use lets the others go first.
    """
    hosts = dict(start.hosts)
    cloud, ordered, pending = PlannedCloud(hosts), [], list(steps)
    while pending:
        now, pending = _next_round(pending, parallel)
        for step in now:
            free = hosts[step.source].ledger.free
            ordered.append(step._replace(source_free=free))
            hosts.update(cloud.changes(step))
    return ordered


def _next_round(
    steps: Sequence[Step], parallel: int
) -> tuple[list[Step], list[Step]]:
    """Split steps into some that can run at once now, and the others."""
    now: list[Step] = []
    later: list[Step] = []
    # The hosts that no more guests may leave, or reach, in this round.
    no_departure: set[str] = set()
    no_arrival: set[str] = set()
    for number, step in enumerate(steps):
        if len(now) == parallel:
            return now, [*later, *steps[number:]]
        ready = not (
            step.source in no_departure or step.destination in no_arrival
        )
        # What a move does to a group depends on which members have left.
        if step.guest.group and step.source in no_arrival:
            ready = False
        (now if ready else later).append(step)
        no_arrival.update(step.hosts)
        no_departure.update(step.hosts[0 if ready else 1 :])
    return now, later
