# SPDX-License-Identifier: Apache-2.0
"""Plans for a cloud of any size, by repeatedly taking the best option.

One move seldom frees a CCD or CCX, since stock Nova leaves several guests in
each. So an option is a set of guests on one host, which must all leave to free
some. The planner takes the option that gains the most per move, and of equal
ones that with the least memory to copy.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
import heapq
import itertools
from typing import NamedTuple

from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.moving import destinations
from nova_epyc.toolkit.moving import goals
from nova_epyc.toolkit.moving.destinations import StepWithCost
from nova_epyc.toolkit.moving.planned import PlannedCloud
from nova_epyc.toolkit.moving.planned import PlannedGuest
from nova_epyc.toolkit.moving.planned import PlannedHost
from nova_epyc.toolkit.moving.planned import Step

#: Guests that leave together.
_Batch = Sequence[PlannedGuest]


class _Option(NamedTuple):
    """Guests that could all leave one host, and what that would gain."""

    #: The host, as it was when the option was estimated.
    host: PlannedHost
    guests: _Batch
    #: The room gained, less the room that the destinations lose.
    room: int
    realigned: int


def plan(start: PlannedCloud, goal: goals.Goal) -> list[Step]:
    return _Planner(start, goal).run()


class _Planner:
    def __init__(self, start: PlannedCloud, goal: goals.Goal) -> None:
        self._goal = goal
        self._destinations = destinations.Destinations(start, goal)
        self._hosts = self._destinations.hosts
        self._room = goal.total(start)
        self._steps: list[Step] = []
        self._heap: list[tuple[tuple[float, ...], int, _Option]] = []
        self._sequence = itertools.count()
        #: By name, the state of each host when its options were last
        #: estimated.
        self._estimated_from: dict[str, PlannedHost] = {}
        #: Guests that had no useful destination in this round.
        self._stuck: set[PlannedGuest] = set()

    def run(self) -> list[Step]:
        # A round's moves may make room for the guests that it gave up on.
        made = -1
        while made < len(self._steps) and not self._is_over():
            made = len(self._steps)
            self._stuck.clear()
            for host in list(self._hosts.values()):
                self._estimate(host)
            while self._heap and not self._is_over():
                rank, _, option = heapq.heappop(self._heap)
                self._consider(option, rank)
        return self._steps

    def _is_over(self) -> bool:
        return not self._affords(1) or self._goal.is_met(self._room)

    def _affords(self, moves: int) -> bool:
        return self._goal.affords(len(self._steps) + moves)

    def _rank(self, option: _Option) -> tuple[float, ...] | None:
        """Return an option's sort key (lower wins), or None if useless."""
        moves = len(option.guests)
        before = self._goal.score(self._room, 0)
        after = self._goal.score(self._room + option.room, option.realigned)
        if after <= before or not self._affords(moves):
            return None
        gains = (a - b for a, b in zip(after, before, strict=True))
        memory = sum(each.record.flavor.memory_mib for each in option.guests)
        return *(-gain / moves for gain in gains), moves, memory

    def _push(self, option: _Option) -> None:
        if rank := self._rank(option):
            heapq.heappush(self._heap, (rank, next(self._sequence), option))

    def _consider(
        self, option: _Option, expected_rank: tuple[float, ...]
    ) -> None:
        """Add an option's moves to the plan, if it still has its rank."""
        host = self._hosts[option.host.name]
        if host is not option.host:
            if self._estimated_from[host.name] is not host:
                self._estimate(host)
            return
        if not self._stuck.isdisjoint(option.guests):
            return
        if self._rank(option) != expected_rank:
            self._push(option)
            return
        choices, changed = self._try(option)
        if len(choices) < len(option.guests):
            self._give_up(option.guests[len(choices)], host)
            return
        room = self._goal.room
        actual = option._replace(
            room=room(host.compute, changed[host.name].ledger)
            - room(host.compute, host.ledger)
            - sum(choice.cost for choice in choices),
            realigned=sum(goals.realigned(each.step) for each in choices),
        )
        if not (rank := self._rank(actual)):
            costliest = max(choices, key=lambda choice: choice.cost)
            self._give_up(costliest.step.planned_guest, host)
        elif rank > expected_rank:
            self._push(actual)
        else:
            steps = [choice.step for choice in choices]
            self._steps += steps
            self._room += actual.room
            self._destinations.update(steps, changed)
            self._estimate(changed[host.name])

    def _try(
        self, option: _Option
    ) -> tuple[list[StepWithCost], dict[str, PlannedHost]]:
        """Return an option's moves, and the hosts that they change.

        The moves end at the first guest that has no destination.
        """
        changed: dict[str, PlannedHost] = {}
        trial = PlannedCloud(collections.ChainMap(changed, self._hosts))
        choices = []
        for guest in option.guests:
            if not (choice := self._destinations.best(guest, changed)):
                break
            choices.append(choice)
            changed.update(trial.changes(choice.step))
        return choices, changed

    def _give_up(self, guest: PlannedGuest, host: PlannedHost) -> None:
        self._stuck.add(guest)
        self._estimate(host)

    def _estimate(self, host: PlannedHost) -> None:
        """Queue a host's options, as if its guests did not compete."""
        self._estimated_from[host.name] = host
        choices = {
            each: choice
            for each in host.guests
            # Moving a guest twice is seldom the shortest way.
            if not each.claim
            and each not in self._stuck
            and (choice := self._destinations.best(each, {}))
        }
        nodes = [
            _emptying(unit_cpus, host.ledger.free, choices)
            for unit_cpus in self._goal.unit_cpus(host)
        ]
        chains: list[Sequence[_Batch]] = [*nodes]
        new_guest = self._goal.new_guest
        if new_guest is None:
            chains += [
                [[each]]
                for each, choice in choices.items()
                if goals.realigned(choice.step)
            ]
        elif len(new_guest.request.splits[-1].cells) > 1:
            turns = itertools.zip_longest(*nodes, fillvalue=())
            chains.append([batch for turn in turns for batch in turn])
        options = [b for c in chains for b in self._options(host, c, choices)]
        if new_guest and not (options and _lacks_units(host, new_guest)):
            for chain in _for_other_needs(nodes, list(choices)):
                options += self._options(host, chain, choices)
        for option in options:
            self._push(option)

    def _options(
        self,
        host: PlannedHost,
        chain: Sequence[_Batch],
        choices: Mapping[PlannedGuest, StepWithCost],
    ) -> Iterator[_Option]:
        """Yield an option for each prefix of a chain that gains more."""
        ledger, best = host.ledger, (0, 0)
        leaving: list[PlannedGuest] = []
        cost, realigned = self._goal.room(host.compute, ledger), 0
        for batch in chain:
            for each in batch:
                if each not in leaving:
                    leaving.append(each)
                    ledger = ledger.release(each.assignment)
                    cost += choices[each].cost
                    realigned += goals.realigned(choices[each].step)
            if not self._affords(len(leaving)):
                return
            room = self._goal.room(host.compute, ledger) - cost
            if (room, realigned) > best:
                best = room, realigned
                yield _Option(host, _largest_first(leaving), room, realigned)
            if self._goal.is_met(self._room + room):
                return


def _emptying(
    unit_cpus: Sequence[Mask],
    free: Mask,
    choices: Mapping[PlannedGuest, StepWithCost],
) -> list[_Batch]:
    """Return the guests that block each unit of a node, cheapest first."""
    owned = {each: each.assignment.owned for each in choices}
    freeable = cpuset.union([free, *owned.values()])
    blocked = [
        [each for each, cpus in owned.items() if cpus & unit]
        for unit in unit_cpus
        if unit & freeable == unit
    ]

    def batch_cost(batch: _Batch) -> tuple[int, ...]:
        return (
            sum(choices[each].cost for each in batch),
            len(batch),
            sum(each.record.flavor.memory_mib for each in batch),
            sum(owned[each].bit_count() for each in batch),
        )

    batches: list[_Batch] = []
    while blocked := [batch for batch in blocked if batch]:
        batches.append(gone := min(blocked, key=batch_cost))
        blocked = [[g for g in batch if g not in gone] for batch in blocked]
    return batches


def _lacks_units(host: PlannedHost, new_guest: admission.NewGuest) -> bool:
    answer = host.expected_claim(new_guest)
    return isinstance(answer, Refusal) and answer.code in (
        Code.CCDS,
        Code.CCXS,
    )


def _for_other_needs(
    nodes: Sequence[Sequence[_Batch]], guests: _Batch
) -> Iterator[Sequence[_Batch]]:
    """Yield chains of batches that free memory or cores anywhere on a host."""
    by_memory = sorted(guests, key=lambda each: -each.record.flavor.memory_mib)
    singles = [[each] for each in by_memory]
    yield from ([single] for single in singles)
    yield singles
    yield from ([*node[:1], *singles] for node in nodes)


def _largest_first(guests: _Batch) -> _Batch:
    return sorted(guests, key=lambda each: -each.assignment.owned.bit_count())
