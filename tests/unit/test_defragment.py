# SPDX-License-Identifier: Apache-2.0
"""Plans for small clouds, against a search of every sequence of moves.

The search shares nothing with the planner but the claim, which is what gives
a guest its pins. It judges pins, groups and free CCDs with sets of its own.
"""

import dataclasses
import functools
import itertools
import os
import random
import unittest

from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.guest import migration
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.moving import defragment
from nova_epyc.toolkit.moving import goals
from nova_epyc.toolkit.moving import greedy
from nova_epyc.toolkit.moving import rounds
from nova_epyc.toolkit.moving.planned import PlannedCloud
from tests.unit import clouds

SEEDS = range(int(os.environ.get('NOVA_EPYC_CLOUDS', 18)))
CCDS = [frozenset(cpuset.members(ccd)) for ccd in clouds.SMALL.ccds]
APART = inventory.Group('apart', 'anti-affinity')


def random_cloud(seed):
    dice, hosts = random.Random(seed), []
    for name in 'abcd'[: dice.choice((2, 3, 3))]:
        cores, guests = dice.sample(range(12), 12), []
        spare = dice.randint(3, 7)
        while len(cores) > spare:
            size = dice.choice((1, 2, 2, 3, 4))
            level = dice.choice((None, None, 'core', 'auto'))
            guests.append((level, *sorted(cores.pop() for _ in range(size))))
        host = clouds.host(
            name,
            *guests,
            packs=dice.random() < 0.85,
            zone='far' if dice.random() < 0.1 else 'near',
        )
        if dice.random() < 0.4:
            host = clouds.edited(host, 0, group=APART)
        if dice.random() < 0.15:
            host = clouds.edited(host, 1, state='stopped')
        hosts.append(host)
    return inventory.CloudSnapshot(hosts)


@dataclasses.dataclass(frozen=True)
class Claim:
    """A guest's assignment. Claims of the same CPUs are equal."""

    owned: int
    cpus: frozenset
    assignment: object = dataclasses.field(compare=False)
    #: The indexes of the CCDs that it runs on.
    ccds: frozenset = dataclasses.field(compare=False)

    @classmethod
    def of(cls, assignment):
        cpus = frozenset(assignment.pins.values())
        ccds = frozenset(n for n, ccd in enumerate(CCDS) if ccd & cpus)
        return cls(assignment.owned, cpus, assignment, ccds)


class Oracle:
    """A state has, for each guest in turn, its host and its claim."""

    def __init__(self, cloud):
        self.hosts = {host.name: host for host in cloud.hosts}
        self.guests = [g for host in cloud.hosts for g in host.guests]
        self.start = tuple(
            (host.name, Claim.of(g.assignment_with_needs()))
            for host in cloud.hosts
            for g in host.guests
        )
        self.ledger = functools.cache(self._ledger)
        self.claim = functools.cache(self._claim)
        self.requests = [
            migration.live_request(
                cloud.hosts[0].host_map, g.request(), g.assignment, (1, 2)
            )
            for g in self.guests
        ]

    def _ledger(self, name, claims):
        if not claims:
            return self.hosts[name].ledger.emptied()
        return self.ledger(name, claims[:-1]).take(claims[-1][1].assignment)

    def _claim(self, number, name, others):
        got = self.ledger(name, others).fit(self.requests[number])
        return None if isinstance(got, Refusal) else Claim.of(got)

    def move(self, state, number, name):
        """The next state, or None if the move is not allowed."""
        guest, (source, old) = self.guests[number], state[number]
        target = self.hosts[name]
        there = [n for n, (host, _) in enumerate(state) if host == name]
        level = guest.flavor.extra_specs.get('hw:l3_pinning')
        if (
            name == source
            or guest.state != 'active'
            or target.zone != self.hosts[source].zone
            or (guest.group and any(self.guests[n].group for n in there))
            or not (level or target.host_map.pack_unmarked)
        ):
            return None
        new = self.claim(number, name, tuple((n, state[n][1]) for n in there))
        if new is None or len(new.ccds) > len(old.ccds):
            return None
        if level == 'auto' and old.cpus in CCDS and new.cpus not in CCDS:
            return None
        return (*state[:number], (name, new), *state[number + 1 :])

    def free_ccds(self, state):
        """Return the number of free CCDs on each host."""
        used = {name: set() for name in self.hosts}
        for name, held in state:
            used[name] |= held.ccds
        return [len(CCDS) - len(ccds) for ccds in used.values()]

    def reachable(self, most):
        """Yield each state and the fewest moves to it, nearest first."""
        states, seen = [self.start], {self.start}
        yield 0, self.start
        for moves in range(1, most + 1):
            earlier, states = states, []
            for state, number, name in itertools.product(
                earlier, range(len(self.guests)), self.hosts
            ):
                new = self.move(state, number, name)
                if new and new not in seen:
                    seen.add(new)
                    states.append(new)
                    yield moves, new


def aligned(state):
    # No guest here is larger than a CCD.
    return sum(len(held.ccds) == 1 for _, held in state)


class PlanTest(unittest.TestCase):
    def played(self, oracle, steps):
        """Each step must be allowed, and give the pins that it foretells."""
        state, ids = oracle.start, [guest.id for guest in oracle.guests]
        for step in steps:
            number = ids.index(step.guest.id)
            self.assertEqual(state[number][0], step.source)
            state = oracle.move(state, number, step.destination)
            self.assertIsNotNone(state, step)
            self.assertEqual(
                state[number][1].assignment.pins, step.claim.assignment.pins
            )
        return state

    def test_room_for_a_flavor_takes_at_most_one_move_more(self):
        lengths = []
        for seed in SEEDS:
            cloud, ccds = random_cloud(seed), seed % 2 + 1
            oracle = Oracle(cloud)

            def room(state, oracle=oracle, ccds=ccds):
                return sum(free // ccds for free in oracle.free_ccds(state))

            wanted = room(oracle.start) + seed % 3 // 2 + 1
            goal = goals.Goal(None, clouds.ask(8 * ccds, 'ccd'), wanted)
            fewest = next(
                (
                    moves
                    for moves, state in oracle.reachable(4)
                    if room(state) >= wanted
                ),
                None,
            )
            with self.subTest(seed=seed):
                steps, _, after = defragment.plan(cloud, goal)
                self.assertEqual(room(self.played(oracle, steps)), after.room)
                if fewest is not None:
                    self.assertGreaterEqual(after.room, wanted)
                    self.assertIn(len(steps), (fewest, fewest + 1))
                    lengths.append(fewest)
        self.assertLessEqual({1, 2, 3, 4}, set(lengths))

    def test_a_budget_buys_as_much_as_the_best_with_one_move_less(self):
        gains = 0
        for seed in SEEDS:
            cloud, budget = random_cloud(seed), seed % 3 + 2
            oracle = Oracle(cloud)

            def worth(state, oracle=oracle):
                return sum(oracle.free_ccds(state)), aligned(state)

            best = max(
                worth(state) for _, state in oracle.reachable(budget - 1)
            )
            with self.subTest(seed=seed):
                steps, before, after = defragment.plan(
                    cloud, goals.Goal(budget)
                )
                self.assertLessEqual(len(steps), budget)
                got = worth(self.played(oracle, steps))
                self.assertEqual(got, (after.free_ccds, after.aligned))
                self.assertGreaterEqual(got, best)
                gains += after.free_ccds > before.free_ccds
        self.assertGreater(gains, len(SEEDS) // 2)

    def test_a_plan_reordered_for_parallel_moves_gives_the_same_pins(self):
        reordered = 0
        for seed in SEEDS:
            hosts = [
                (
                    dataclasses.replace(
                        host,
                        name=f'{host.name}{part}',
                        guests=tuple(
                            dataclasses.replace(each, id=f'{each.id}-{part}')
                            for each in host.guests
                        ),
                    )
                )
                for part in range(3)
                for host in random_cloud(3 * seed + part).hosts
            ]
            start = PlannedCloud.of(hosts)
            steps = greedy.plan(start, goals.Goal(20))
            ordered = rounds.interleave(start, steps, 4)
            oracle = Oracle(inventory.CloudSnapshot(hosts))
            self.assertEqual(
                self.played(oracle, steps), self.played(oracle, ordered)
            )
            reordered += [s.guest.id for s in steps] != [
                s.guest.id for s in ordered
            ]
        self.assertGreater(reordered, len(SEEDS) // 2)

    def test_the_planner_for_large_clouds_makes_valid_plans_alone(self):
        gains = 0
        for seed in SEEDS:
            cloud = random_cloud(seed)
            oracle = Oracle(cloud)
            for ask in None, clouds.ask(8, 'ccd'):
                with self.subTest(seed=seed):
                    goal = goals.Goal(8, ask, 99)
                    steps = greedy.plan(PlannedCloud.of(cloud.hosts), goal)
                    end = self.played(oracle, steps)
                    before, after = (
                        (sum(oracle.free_ccds(each)), aligned(each))
                        for each in (oracle.start, end)
                    )
                    self.assertEqual(bool(steps), after > before)
                    gains += after[0] > before[0]
        self.assertGreater(gains, len(SEEDS))
