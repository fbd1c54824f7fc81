# SPDX-License-Identifier: Apache-2.0
"""Which guests ``drain`` and ``defragment`` move, and where to."""

import dataclasses
import itertools
import random

from nova_epyc.core.flavor import pci
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.moving import drain
from nova_epyc.toolkit.moving import failures
from nova_epyc.toolkit.moving.failures import Failure
from nova_epyc.toolkit.moving.failures import Outcome
from nova_epyc.toolkit.readers import parts
from tests.unit import clouds
from tests.unit.cli import test_cloud
from tests.unit.cli.test_moving import CCD
from tests.unit.cli.test_moving import SCATTERED

PORT = pci.DeviceRequest(((('physical_network', 'fast'),),), 1, 'legacy', None)
APART = inventory.Group('g', 'soft-anti-affinity')
TOGETHER = inventory.Group('g', 'soft-affinity')
#: Two CCDs of eight cores.
WIDE = parts.synthetic(parts.Part('milan', 2, 8), sockets=1, memory_gib=64)


def in_group(host, group):
    guests = [dataclasses.replace(each, group=group) for each in host.guests]
    return dataclasses.replace(host, guests=tuple(guests))


def with_free_cores(name, free):
    return clouds.host(name, ('core', *range(free, 12)))


class TestCase(test_cloud.TestCase):
    def moves(self, command, *hosts, options=(), status=0):
        argv = *command.split(), self.saved(*hosts), *options
        rows = self.rows(*argv, status=status)
        return [(row['guest'], row['destination']) for row in rows]


class DrainTest(TestCase):
    def test_it_empties_a_host_whenever_the_guests_can_be_shared_out(self):
        """The oracle only counts cores, and tries every assignment."""
        possible = 0
        for seed in range(60):
            dice = random.Random(seed)
            cuts = sorted(dice.sample(range(1, 12), dice.randint(2, 4)))
            spans = list(itertools.pairwise([0, *cuts, 12]))
            free = {'b': dice.randint(2, 6), 'c': dice.randint(2, 5)}
            free['d'] = 12 - sum(free.values()) + dice.randint(0, 1)
            fits = any(
                all(
                    sum(
                        end - start
                        for (start, end), to in zip(spans, way, strict=True)
                        if to == name
                    )
                    <= cores
                    for name, cores in free.items()
                )
                for way in itertools.product(free, repeat=len(spans))
            )
            # A plain guest has no shape that a destination must keep.
            source = clouds.host('a', *((None, *range(*s)) for s in spans))
            hosts = [source, *itertools.starmap(with_free_cores, free.items())]
            steps = drain.plan(
                inventory.CloudSnapshot(hosts), ['a'], drain.Rules()
            )
            self.assertEqual(fits, all(s.destination for s in steps), seed)
            possible += fits
        self.assertIn(possible, range(15, 50))

    def test_a_parallel_plan_keeps_every_source_busy(self):
        for count, each in (8, 2), (4, 3), (2, 3):
            guests = [('core', 2 * n, 2 * n + 1) for n in range(each)]
            full = [clouds.host(f's{n}-', *guests) for n in range(count)]
            empty = [clouds.host(f'd{n}') for n in range(count)]
            steps = drain.plan(
                inventory.CloudSnapshot(full + empty),
                [host.name for host in full],
                drain.Rules(parallel=count),
            )
            # A move ends one unit of time after the last one on its hosts.
            ends = {}
            for step in steps:
                hosts = step.source, step.destination
                end = 1 + max(ends.get(host, 0) for host in hosts)
                ends.update(dict.fromkeys(hosts, end))
            self.assertEqual(each, max(ends.values()), (count, each))

    def test_soft_affinity_keeps_a_group_together(self):
        source = clouds.host('a', ('core', 0, 1), ('core', 4, 5), ('core', 8))
        hosts = with_free_cores('b', 2), clouds.host('c')
        self.assertEqual(
            {'c'},
            {
                to
                for _, to in self.moves(
                    'drain a', in_group(source, TOGETHER), *hosts
                )
            },
        )

    def test_the_plan_warns_first(self):
        source = in_group(clouds.host('a', ('ccx', 0, 1, 2, 3)), APART)
        source = clouds.edited(
            source, name='=web\x1b', locked=True, device_requests=(PORT,)
        )
        other = in_group(clouds.host('b', ('core', 0), layout=WIDE), APART)
        argv = 'drain', 'a', self.saved(source, other)
        text = self.text(*argv)
        for warning in (
            'it is locked',
            'Nova unplugs its SR-IOV ports',
            'with a larger fence it would own 16 CPUs, not 8',
            'it would join more of its soft-anti-affinity group',
        ):
            self.assertIn(f'Warning for =web\\x1b: {warning}', text)
        self.assertIn('Memory to copy: 8 GiB.', text)
        self.assertNotIn('\x1b', text)
        self.assertIn('"\'=web', self.text(*argv, '-f=csv'))

    def test_it_prefers_a_host_where_the_fence_stays(self):
        source = clouds.host('a', ('ccx', 0, 1, 2, 3))
        hosts = clouds.host('b', layout=WIDE), clouds.host('c')
        self.assertEqual([('a0', 'c')], self.moves('drain a', source, *hosts))

    def test_an_excluded_guest_stays(self):
        source = clouds.host('a', ('core', 0), ('core', 4))
        source = clouds.edited(source, name='db', project='other')
        for option in '--exclude=db', '--exclude-project=other':
            self.assertEqual(
                [('a0', None), ('a1', 'b')],
                self.moves(
                    f'drain a {option}', source, clouds.host('b'), status=1
                ),
            )
        cloud = self.saved(clouds.edited(source, 1, name='db'))
        self.assert_fails('a0, a1', 'drain', 'a', cloud, '--exclude=db')
        self.assert_fails(
            'credentials', 'drain', 'a', cloud, '--exclude-project=shop'
        )

    def test_another_zone_needs_leave(self):
        source = clouds.host('a', ('core', 0), ('core', 4), zone='near')
        source = clouds.edited(source, zone='near')
        hosts = source, clouds.host('b', zone='far')
        text = self.text('drain', 'a', self.saved(*hosts), status=1)
        self.assertEqual(1, text.count('--allow-other-zones'))
        self.assertEqual(
            [('a0', None), ('a1', 'b')],
            self.moves('drain a --allow-other-zones', *hosts, status=1),
        )

    def tries(self, hosts, accepts, avoided=()):
        """Play a run in which ``accepts(guest, host)`` stands in for Nova."""
        failed, tries, gone = failures.FailureLog(), [], set()
        cloud = inventory.CloudSnapshot(hosts, filters=('EpycTopologyFilter',))
        while True:
            rules = drain.Rules(
                avoided, gone, restarts=False, last_resort=True, failed=failed
            )
            steps = drain.plan(cloud, ['a'], rules)
            moves = [s for s in steps if s.method == 'live']
            if not moves:
                return tries, gone
            step = moves[0]
            tries.append(step.destination)
            if accepts(step.guest.id, step.destination):
                gone.add(step.guest.id)
                failed.add(step, Outcome(None))
            else:
                failed.add(step, Outcome(Failure.REFUSED, 'no'))

    def test_three_hosts_then_the_scheduler_unless_one_is_avoided(self):
        hosts = clouds.host('a', ('core', 0)), *map(clouds.host, 'bcdef')
        self.assertEqual([*'bcd', None], self.tries(hosts, lambda *_: 0)[0])
        self.assertEqual([*'bcde'], self.tries(hosts, lambda *_: 0, 'f')[0])

    def test_a_host_that_refuses_all_gets_three_guests(self):
        source = clouds.host('a', *(('core', n) for n in range(8)))
        hosts = source, *map(clouds.host, 'bc')
        tries, _ = self.tries(hosts, lambda *_: False, 'c')
        self.assertEqual(['b'] * 3, tries)

    def test_the_scheduler_is_asked_before_a_guest_is_restarted(self):
        source = clouds.host('a', *(('core', n) for n in range(4)))
        cloud = inventory.CloudSnapshot(
            [source, clouds.host('b')], filters=('EpycTopologyFilter',)
        )
        rules = drain.Rules(last_resort=True)
        for step in drain.plan(cloud, ['a'], rules)[:3]:
            rules.failed.add(step, Outcome(Failure.REFUSED, 'no'))
        self.assertEqual(
            [('live', None)] * 4,
            [
                (s.method, s.destination)
                for s in drain.plan(cloud, ['a'], rules)
            ],
        )

    def test_guests_that_every_host_refuses_hold_no_other_back(self):
        bad = [('core', n, n + 1) for n in (0, 2, 4)]
        hosts = clouds.host('a', *bad, ('core', 8)), *map(clouds.host, 'bc')
        _, gone = self.tries(hosts, lambda guest, _: guest == 'a3', 'c')
        self.assertEqual({'a3'}, gone)


class DefragmentTest(TestCase):
    def test_guests_that_it_leaves_alone(self):
        source, other = clouds.host('a', SCATTERED), clouds.host('b')
        self.assertEqual(
            [('a0', 'b')], self.moves('defragment', source, other)
        )
        for change in {'locked': True}, {'device_requests': (PORT,)}:
            edited = clouds.edited(source, **change)
            self.assertEqual([], self.moves('defragment', edited, other))
        for option in '--exclude=a0', '--exclude-project=p', '--within=a':
            self.assertEqual(
                [], self.moves(f'defragment {option}', source, other)
            )

    def test_within_an_aggregate(self):
        hosts = [
            clouds.host('a', SCATTERED, aggregates=('rack',)),
            clouds.host('b', ('core', 0)),
            clouds.host('c', aggregates=('rack',)),
        ]
        self.assertEqual(
            [('a0', 'c')], self.moves('defragment --within=rack', *hosts)
        )
        self.assert_fails(
            "named 'row'", 'defragment', self.saved(*hosts), '--within=row'
        )

    def test_no_fence_grows(self):
        source = clouds.host('a', ('ccx', 0, 1, 2, 3))
        goal = 'defragment --flavor=' + CCD[1].replace('=8', '=24')
        barred = {'barred_flavors': frozenset({'ccd.24'})}
        same = clouds.host('b', **barred)
        self.assertEqual([('a0', 'b')], self.moves(goal, source, same))
        wide = clouds.host('b', layout=WIDE, **barred)
        self.assertEqual([], self.moves(goal, source, wide, status=1))

    def test_no_soft_policy_is_kept_worse(self):
        source = in_group(clouds.host('a', SCATTERED), APART)
        member = clouds.edited(
            clouds.host('b', ('core', 0)), group=APART, locked=True
        )
        self.assertEqual(
            [('a0', 'c')],
            self.moves('defragment', source, member, clouds.host('c')),
        )
        pair = in_group(clouds.host('a', SCATTERED, ('core', 1)), TOGETHER)
        self.assertEqual([], self.moves('defragment', pair, clouds.host('b')))

    def test_of_equal_moves_the_one_with_less_memory(self):
        def host(name, mib):
            made = clouds.host(name, ('core', 0))
            [guest] = made.guests
            flavor = dataclasses.replace(guest.flavor, memory_mib=mib)
            cell = dataclasses.replace(guest.cells[0], memory_mib=mib)
            return clouds.edited(made, flavor=flavor, cells=(cell,))

        # The larger cloud is too large for the search.
        for count, light in itertools.product((2, 80), (0, 1)):
            hosts = [
                host(f'h{n}-', 1024 if n == light else 2048)
                for n in range(count)
            ]
            [(guest, _)] = self.moves('defragment --max-moves=1', *hosts)
            self.assertEqual(f'h{light}-0', guest)

    def test_a_parallel_plan_spreads_over_equally_good_hosts(self):
        sources = [clouds.host(name, (None, 0, 4)) for name in 'ab']
        others = [
            clouds.edited(
                clouds.host(name, ('core', *range(1, 10)), layout=WIDE),
                locked=True,
            )
            for name in 'cd'
        ]
        for parallel, hosts in (1, 1), (2, 2):
            moves = self.moves(
                f'defragment --max-moves=2 --parallel={parallel}',
                *sources,
                *others,
            )
            self.assertEqual(hosts, len({to for _, to in moves}), moves)
