# SPDX-License-Identifier: Apache-2.0
"""Looks for a better plan than the greedy one, in a small cloud.

This is a beam search: it tries every first move, then every second move, and
at each depth keeps only the most promising clouds. So it finds plans in which
one guest makes way for another, or moves twice.
"""

from collections.abc import Hashable, Iterator, Sequence
import heapq
from typing import NamedTuple

from nova_epyc.toolkit.moving import goals
from nova_epyc.toolkit.moving.planned import PlannedCloud
from nova_epyc.toolkit.moving.planned import PlannedHost
from nova_epyc.toolkit.moving.planned import Step

#: The limit on the moves that one search tries.
_MAX_TRIES = 20_000
_MIN_BEAM_WIDTH = 4
#: How many more moves than the greedy plan a better plan may have.
_EXTRA_MOVES = 6


class _Path(NamedTuple):
    cloud: PlannedCloud
    steps: tuple[Step, ...] = ()
    realigned: int = 0


def improve(
    start: PlannedCloud, goal: goals.Goal, known: Sequence[Step]
) -> Sequence[Step]:
    """Return a better, shorter or lighter plan than ``known``, or that one."""
    room = goal.total(start.after(known))
    score = goal.score(room, sum(map(goals.realigned, known)))
    best = score, -len(known), -goals.memory(known)
    depth = len(known) + (0 if goal.is_met(room) else _EXTRA_MOVES)
    if goal.budget is not None:
        depth = min(depth, goal.budget)
    guests = sum(len(host.guests) for host in start.hosts.values())
    tries = guests * (len(start.hosts) - 1) * depth
    if not 0 < tries * _MIN_BEAM_WIDTH <= _MAX_TRIES:
        return known

    search, paths = _Search(goal), [_Path(start)]
    for moves in range(1, depth + 1):
        ranked, met = [], False
        for path in search.extend(paths):
            room, progress = search.evaluate(path.cloud)
            score = goal.score(room, path.realigned)
            memory = goals.memory(path.steps)
            if (score, -moves, -memory) > best:
                best, known = (score, -moves, -memory), path.steps
            met = met or goal.is_met(room)
            ranked.append(((room + progress, path.realigned, -memory), path))
        if met:
            break
        kept = heapq.nlargest(
            _MAX_TRIES // tries, ranked, lambda each: each[0]
        )
        paths = [path for _, path in kept]
    return known


class _Search:
    def __init__(self, goal: goals.Goal) -> None:
        self._goal = goal
        #: One object for each state of a host, so that paths share its cache.
        self._canonical: dict[Hashable, PlannedHost] = {}
        self._evaluated: dict[PlannedHost, tuple[int, float]] = {}
        self._seen: set[tuple[PlannedHost, ...]] = set()

    def extend(self, paths: Sequence[_Path]) -> Iterator[_Path]:
        """Yield each path that is one move longer and reaches a new state."""
        for cloud, steps, realigned in paths:
            for step in self._moves(cloud):
                hosts = dict(cloud.hosts)
                for name, host in cloud.changes(step).items():
                    hosts[name] = self._canonical.setdefault(_key(host), host)
                if (key := tuple(hosts.values())) not in self._seen:
                    self._seen.add(key)
                    yield _Path(
                        PlannedCloud(hosts, cloud.avoided),
                        (*steps, step),
                        realigned + goals.realigned(step),
                    )

    def _moves(self, cloud: PlannedCloud) -> Iterator[Step]:
        for host in cloud.hosts.values():
            for guest in host.guests:
                for method in self._goal.methods(guest):
                    steps = [
                        step
                        for target in cloud.targets(guest)
                        if self._goal.may_send(guest, method, target.name)
                        and isinstance(
                            step := cloud.step(guest, method, target), Step
                        )
                        and goals.is_safe(step)
                    ]
                    if steps:
                        yield from steps
                        break

    def evaluate(self, cloud: PlannedCloud) -> tuple[int, float]:
        """Return a cloud's room, and how near its units are to being free."""
        for host in cloud.hosts.values():
            if host not in self._evaluated:
                room = self._goal.room(host.compute, host.ledger)
                self._evaluated[host] = room, self._progress(host)
        found = [self._evaluated[host] for host in cloud.hosts.values()]
        return sum(each[0] for each in found), sum(each[1] for each in found)

    def _progress(self, host: PlannedHost) -> float:
        """Sum a host's units, halving each one for every guest in it."""
        owned = [each.record.assignment.owned for each in host.guests]
        return sum(
            0.5 ** sum(bool(cpus & unit) for cpus in owned)
            for node in self._goal.unit_cpus(host)
            for unit in node
        )


def _key(host: PlannedHost) -> Hashable:
    return host.name, frozenset(
        (
            each.record.id,
            each.restarted,
            each.record.assignment.owned,
            *each.record.assignment.nodes,
        )
        for each in host.guests
    )
