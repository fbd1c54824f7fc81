# SPDX-License-Identifier: Apache-2.0
"""Finds a guest's best destination without asking every host each time."""

import bisect
import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping
import dataclasses
from typing import NamedTuple

from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.moving import goals
from nova_epyc.toolkit.moving import planned
from nova_epyc.toolkit.moving import rounds
from nova_epyc.toolkit.moving.planned import Method
from nova_epyc.toolkit.moving.planned import PlannedCloud
from nova_epyc.toolkit.moving.planned import PlannedGuest
from nova_epyc.toolkit.moving.planned import PlannedHost
from nova_epyc.toolkit.moving.planned import Step


class _Candidate(NamedTuple):
    """The cost of sending a guest to one host. Lower sorts first, and wins."""

    room_lost: int
    needless_domains: int
    #: Free CPUs after the move. Filling full hosts lets others be emptied.
    cpus_left: int
    name: str


class StepWithCost(NamedTuple):
    step: Step
    #: How much of the goal's room the destination loses.
    cost: int


@dataclasses.dataclass
class _Ranking:
    """The candidate hosts of one cell and zone, for one request."""

    #: Sorted candidates, by kind of host. Apart from server groups and past
    #: failures, hosts of one kind suit the same guests.
    by_kind: dict[Hashable, list[_Candidate]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )
    by_name: dict[str, tuple[Hashable, _Candidate]] = dataclasses.field(
        default_factory=dict
    )
    #: How many entries of the region's history have been applied.
    seen: int = 0


class Destinations:
    """Ranks hosts as a plan grows, and ranks again only those that change."""

    def __init__(self, start: PlannedCloud, goal: goals.Goal) -> None:
        self.hosts = dict(start.hosts)
        self._cloud = PlannedCloud(self.hosts, start.avoided)
        self._rounds = rounds.Rounds(goal.parallel)
        self._goal = goal
        self._rankings: dict[Hashable, _Ranking] = collections.defaultdict(
            _Ranking
        )
        #: For each cell and zone, the names of hosts in the order of their
        #: changes.
        self._history: dict[Hashable, list[str]] = collections.defaultdict(
            list
        )
        self.update((), start.hosts)

    def update(
        self, steps: Iterable[Step], changed: Mapping[str, PlannedHost]
    ) -> None:
        """Take in a plan's new steps, and the hosts as they leave them."""
        for step in steps:
            self._rounds.add(step.hosts)
        self.hosts.update(changed)
        for host in changed.values():
            self._history[self._cloud.region(host)].append(host.name)

    def best(
        self, guest: PlannedGuest, trial: Mapping[str, PlannedHost]
    ) -> StepWithCost | None:
        """Return a guest's cheapest safe move, or None if it has none.

        :param trial: The hosts that tentative moves have changed.
        """
        for method in self._goal.methods(guest):
            if choice := self._best_by(method, guest, trial):
                return choice
        return None

    def _best_by(
        self,
        method: Method,
        guest: PlannedGuest,
        trial: Mapping[str, PlannedHost],
    ) -> StepWithCost | None:
        new_guest, source = guest.as_new_guest(method), guest.compute.name
        candidates = [
            found[1]
            for host in trial.values()
            if host.name != source
            and self._goal.may_send(guest, method, host.name)
            and (found := self._candidate(host, new_guest))
        ]
        ranking = self._ranking(planned.region_of(guest.compute), new_guest)
        now = PlannedCloud(collections.ChainMap(dict(trial), self.hosts))
        here = now.hosts[source]

        def is_open(candidate: _Candidate) -> bool:
            host = self.hosts[candidate.name]
            return not (
                candidate.name == source
                or candidate.name in trial
                or host.group_is_full(guest)
                or host.soft_cost(guest, here) > 0
            ) and self._goal.may_send(guest, method, candidate.name)

        for kind in ranking.by_kind.values():
            candidates += self._first(source, filter(is_open, kind))
        candidates.sort()
        if self._goal.parallel > 1:
            candidates.sort(
                key=lambda each: (
                    *each[:2],
                    self._rounds.earliest(source, each.name),
                )
            )
        for candidate in candidates:
            step = now.step(guest, method, now.hosts[candidate.name])
            if isinstance(step, Step) and goals.is_safe(step):
                return StepWithCost(step, candidate.room_lost)
        return None

    def _first(
        self, source: str, candidates: Iterable[_Candidate]
    ) -> Iterator[_Candidate]:
        """Yield candidates, up to one that no other move keeps waiting."""
        for candidate in candidates:
            yield candidate
            if self._goal.parallel == 1 or self._rounds.earliest(
                candidate.name
            ) <= self._rounds.earliest(source):
                return

    def _ranking(
        self, region: Hashable, new_guest: admission.NewGuest
    ) -> _Ranking:
        ranking, history = (
            self._rankings[region, new_guest],
            self._history[region],
        )
        for name in dict.fromkeys(history[ranking.seen :]):
            if old := ranking.by_name.pop(name, None):
                candidates = ranking.by_kind[old[0]]
                del candidates[bisect.bisect_left(candidates, old[1])]
            if new := self._candidate(self.hosts[name], new_guest):
                ranking.by_name[name] = new
                bisect.insort(ranking.by_kind[new[0]], new[1])
        ranking.seen = len(history)
        return ranking

    def _candidate(
        self, host: PlannedHost, new_guest: admission.NewGuest
    ) -> tuple[Hashable, _Candidate] | None:
        claim = host.expected_claim(new_guest)
        if isinstance(claim, Refusal) or not claim.pins_known:
            return None
        got, alignment = claim.assignment, claim.alignment
        after = host.ledger.take(got)
        room = self._goal.room
        pages = tuple(cell.page_size for cell in got.cells)
        kind = (
            host.ledger.allocator,
            host.compute.hypervisor_version,
            alignment,
            pages,
            got.owned.bit_count(),
        )
        return kind, _Candidate(
            room(host.compute, host.ledger) - room(host.compute, after),
            alignment.extra_l3_domains if alignment else 0,
            after.free.bit_count(),
            host.name,
        )
