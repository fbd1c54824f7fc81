# SPDX-License-Identifier: Apache-2.0
import collections
import dataclasses
import itertools
import random
import unittest

from benchmarks import bursts
from nova_epyc import errors
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.flavor import nova_keys
from nova_epyc.core.flavor import our_keys
from nova_epyc.core.flavor import traits
from nova_epyc.core.guest import cpu_model
from nova_epyc.core.guest import shapes
from nova_epyc.core.guest import view
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.homes import activity
from nova_epyc.core.homes import crowding
from nova_epyc.core.homes import groups
from nova_epyc.core.homes import policy
from nova_epyc.core.homes.activity import Activity
from nova_epyc.core.topology import hostmap
from nova_epyc.toolkit.readers import parts

HOME = {'hw:l3_affinity': 'true'}
MILAN = parts.named('2x7763')


class Host:
    def __init__(self, layout, sizes, shared=None):
        self.layout, self.now = layout, 0
        self.shared = shared or layout.cpus
        self.domains = crowding.shared_domains(layout, self.shared)
        self.groups = policy.place(
            self.domains,
            [],
            [
                groups.new_group(str(n), s, self.shared)
                for n, s in enumerate(sizes)
            ],
        )

    def run(self, passes, busy, seconds=10):
        """Returns the guest of each change. ``busy`` gives an Activity."""
        changed = []
        for _ in range(passes):
            self.now += seconds
            before = [each.after(busy(each), seconds) for each in self.groups]
            self.groups = policy.rebalance(self.domains, before, self.now)
            changed += [
                old.guest
                for old, new in zip(before, self.groups, strict=True)
                if old.home != new.home
            ]
        return changed

    def nodes(self, guest):
        home = self.groups[guest].home
        return {node.id for node in self.layout.nodes if node.cpus & home}

    def width(self, guest):
        home = self.groups[guest].home
        return sum(bool(each.cpus & home) for each in self.layout.l3_domains)

    def vcpus_without_cores(self, busy):
        """How many busy vCPUs share a core at best, by Hall's theorem."""
        short = 0
        for chosen in itertools.product((0, 1), repeat=len(busy)):
            cpus = 0
            for group in itertools.compress(self.groups, chosen):
                cpus |= group.home
            cores = sum(bool(core & cpus) for core in self.layout.cores)
            short = max(short, sum(itertools.compress(busy, chosen)) - cores)
        return short


class PolicyTest(unittest.TestCase):
    def test_any_load_keeps_the_rules(self):
        for seed in range(4):
            chance = random.Random(seed)
            layout = parts.named(
                chance.choice(['2x7742', '2x7763']), nps=chance.choice('124')
            )
            shared = layout.cpus & ~chance.getrandbits(chance.choice([4, 256]))
            sizes = chance.choices([1, 2, 8, 24, 70, 300], k=6)
            host = Host(layout, sizes, shared)
            cores = sum(bool(core & shared) for core in layout.cores)

            def erratic(group, chance=chance):
                load = chance.random() * group.vcpus * chance.randrange(2)
                return Activity(load, chance.choice([0] * 9 + [load, None]))

            changed = []
            for _ in range(120):
                changed += host.run(3, erratic)
                for each in host.groups:
                    self.assertFalse(each.home & ~shared, seed)
                    self.assertGreaterEqual(
                        sum(bool(core & each.home) for core in layout.cores),
                        min(each.vcpus, cores),
                    )
            counts = collections.Counter(changed).values()
            self.assertLessEqual(max(counts, default=0), 20, seed)

    def test_a_guest_that_waits_whenever_it_is_narrowed_does_not_flap(self):
        host = Host(parts.named('1x7742'), [8])
        changed = host.run(360, lambda _: Activity(1, int(host.width(0) < 3)))
        self.assertIn(len(changed), range(3, 21))
        self.assertEqual(0, host.groups[0].activity.wait)

    def test_homes_come_to_rest_under_a_steady_load(self):
        host = Host(MILAN, [2, 4, 8, 16] * 10)
        host.groups = [
            dataclasses.replace(each, peak=0) for each in host.groups
        ]

        def steady(group):
            return Activity(group.vcpus * (int(group.guest) % 7) / 10, 0)

        self.assertTrue(host.run(20, steady, seconds=60))
        self.assertEqual([], host.run(20, steady, seconds=60))
        self.assertEqual({1}, {len(host.nodes(n)) for n in range(40)})

    def test_busy_guests_in_one_home_are_parted(self):
        host = Host(MILAN, [8, 8, 8])
        first = host.groups[0]
        host.groups = [
            dataclasses.replace(each, home=first.home, node=first.node)
            for each in host.groups
        ]
        host.run(1, lambda _: Activity(16 / 3, 8 / 3))
        self.assertEqual(0, host.vcpus_without_cores([8, 8, 8]))
        self.assertEqual({first.node}, set().union(*map(host.nodes, range(3))))

    def test_a_starved_guest_leaves_its_node_and_it_returns(self):
        host = Host(parts.named('2x7763', nps='4'), [16])
        [first] = host.groups
        node = host.layout.node_by_id[first.node]
        host.run(5, lambda _: Activity(8, 8))
        self.assertEqual(node.cpus, host.groups[0].home)

        neighbour = groups.new_group('neighbour', 32, node.cpus)
        host.groups += policy.place(host.domains, host.groups, [neighbour])
        host.run(5, lambda each: Activity(each.vcpus * 2 / 3, each.vcpus / 3))
        self.assertGreater(len(host.nodes(0)), 1)
        self.assertEqual({node.id}, host.nodes(1))
        host.run(20, lambda _: Activity(1, 0), seconds=600)
        self.assertEqual({node.id}, host.nodes(0))

    def test_the_last_change_of_an_hour_frees_every_cell(self):
        host = Host(MILAN, [])
        cells = [groups.new_group('g', 8, node.cpus) for node in MILAN.nodes]
        host.groups = [
            dataclasses.replace(each, changes=tuple(range(-19, 0)))
            for each in policy.place(host.domains, [], cells)
        ]
        host.run(1, lambda each: Activity(4, 4 * (each.node == 0)))
        self.assertEqual(
            [node.cpus for node in MILAN.nodes],
            [each.home for each in host.groups],
        )
        host.run(12, lambda _: Activity(0.1, 0), seconds=600)
        self.assertEqual([1, 1], [host.width(0), host.width(1)])

    def test_without_figures_for_the_wait_a_home_is_wide(self):
        host = Host(MILAN, [2])
        host.run(100, lambda _: Activity(0.1, None))
        self.assertEqual(3, host.width(0))

    def test_counters_that_fall_are_no_measurement(self):
        one, two = ({'vcpu.0.time': n * 10**9} for n in (1, 6))
        self.assertEqual((0.5, None), activity.between(one, two, [0], 10))
        self.assertIsNone(activity.between(two, one, [0], 10))


def random_layout(chance):
    return parts.named(
        chance.choice(['2x7313', '2x7742', '2x7763', '2x9654']),
        nps=chance.choice('124'),
    )


class SpeedTest(unittest.TestCase):
    """A home costs no speed, and is still narrow where it can be."""

    def test_a_wide_guest_has_a_core_for_each_vcpu_on_few_nodes(self):
        for part, nps, vcpus, nodes in (
            ('2x9654', '4', 48, 2),
            ('2x9654', '4', 64, 3),
            ('2x7742', '4', 32, 2),
            ('2x7313', '1', 32, 2),
        ):
            host = Host(parts.named(part, nps=nps), [vcpus])
            for _ in range(3):
                self.assertEqual(0, host.vcpus_without_cores([vcpus]), part)
                self.assertEqual(nodes, len(host.nodes(0)), part)
                host.run(3, lambda each: Activity(each.vcpus, 0), seconds=600)

    def test_a_wide_guest_stays_on_one_socket_if_that_has_the_cores(self):
        layout = parts.named('2x9654', nps='4')
        host = Host(layout, [48, 8, 8, 8, 72, 8])
        for each in host.groups:
            used = {d.socket for d in layout.l3_domains if d.cpus & each.home}
            self.assertEqual(1, len(used))

    def test_busy_vcpus_get_cores_while_the_host_has_idle_ones(self):
        for seed in range(60):
            chance = random.Random(seed)
            layout = random_layout(chance)
            cores = len(layout.cores)
            sizes = [chance.randint(1, cores // 2) for _ in range(6)]
            busy = []
            for size in sizes:
                wanted = chance.choice([0, size // 2, size, size])
                busy.append(min(wanted, cores - sum(busy)))
            host = Host(layout, sizes)
            host.run(6, lambda _: Activity(0.01, 0), seconds=3600)
            # No vCPU waits: each has a thread, if only a sibling.
            host.run(2, lambda each, b=busy: Activity(b[int(each.guest)], 0))
            self.assertLessEqual(
                host.vcpus_without_cores(busy), 0.02 * sum(busy), seed
            )

    def test_any_steady_load_brings_homes_to_rest(self):
        for seed in range(12):
            chance = random.Random(seed)
            sizes = chance.choices([1, 2, 4, 8, 16, 48], k=16)
            most = chance.choice([0.1, 0.5, 1])
            loads = [size * chance.uniform(0, most) for size in sizes]
            host = Host(random_layout(chance), sizes)

            def steady(group, loads=loads):
                return Activity(loads[int(group.guest)], 0)

            host.run(15, steady, seconds=3600)
            self.assertEqual([], host.run(3, steady, seconds=3600), seed)

    def test_the_same_mean_load_is_a_peak_only_if_it_comes_in_bursts(self):
        def peak(piece):
            """:param piece: The CPU-seconds that arrive together."""
            chance, group = random.Random(1), groups.VcpuGroup('g', 16, 1)
            for _ in range(30):
                pieces = sum(
                    chance.random() < 0.002 / piece for _ in range(4000)
                )
                group = group.after(Activity(pieces * piece / 10, 0), 10)
            return group.peak

        self.assertLess(peak(0.005), 2)
        self.assertEqual(16, peak(16 * 0.2))

    def test_a_new_guest_has_room_for_bursts_until_it_proves_quiet(self):
        host = Host(parts.named('2x7742'), [4] * 40 + [8])

        def steady(group):
            return Activity(0.05 if group.vcpus == 8 else 2, 0)

        host.run(3, steady)
        self.assertGreaterEqual(host.width(40), 5)
        host.run(8, steady, seconds=3600)
        self.assertLessEqual(host.width(40), 3)
        self.assertEqual(1, len(host.nodes(40)))

    def test_small_requests_can_overflow_only_a_node_that_may_fill(self):
        for load, nodes in (0.4, 1), (1.2, 2):
            host = Host(MILAN, [8] * 96)
            host.run(7, lambda _, n=load: Activity(n, 0), seconds=3600)
            self.assertEqual({nodes}, {len(host.nodes(n)) for n in range(96)})

    def test_bursts_take_as_long_as_when_floating_in_a_model(self):
        case = bursts.Case('Rome', bursts.Kind(32, 16, 0.2, 0.05), 30, 60)
        free = bursts.simulate(case, homes=False)
        ours = bursts.simulate(case, homes=True)
        self.assertGreaterEqual(ours.speed, 0.98 * free.speed)
        self.assertLessEqual(ours.p99, 1.1 * free.p99)
        self.assertLessEqual(ours.quiet_home, 3)
        self.assertLess(ours.home, free.home / 2)


class KeyTest(unittest.TestCase):
    def shape(self, vcpus, image=None, **specs):
        specs = HOME | {
            f'hw:{k}'.replace('__', '.'): v for k, v in specs.items()
        }
        stock = view.GuestView(
            cpu_model.GuestCpu('host-passthrough', None, {}),
            shapes.Shape(vcpus, 1, 1, 1),
            'pc',
        )
        shown = view.tuned(
            stock,
            hostmap.HostMap(MILAN),
            cpu_model.HostCpu(),
            nova_keys.parse(vcpus, 3072, specs, image or {}),
            Assignment(),
        )
        self.assertEqual(stock.cpu, shown.cpu)
        return shown.shape[::2] if shown.reshaped else None

    def test_a_socket_for_each_cell_unless_that_cannot_be(self):
        def cells(first, second):
            return {
                'numa_nodes': '2',
                **{'numa_cpus__0': first, 'numa_cpus__1': second},
                **{'numa_mem__0': '1024', 'numa_mem__1': '2048'},
            }

        self.assertEqual((1, 6), self.shape(6))
        self.assertEqual((2, 3), self.shape(6, numa_nodes='2'))
        self.assertEqual((3, 2), self.shape(6, **cells('0-1', '2-5')))
        self.assertIsNone(self.shape(4, **cells('0,2', '1,3')))
        self.assertIsNone(self.shape(6, cpu_threads='2'))
        self.assertIsNone(self.shape(6, cpu_max_cores='2'))
        self.assertIsNone(self.shape(6, {'hw_cpu_sockets': '3'}))
        # Its APIC ids would pass 255, which this machine type cannot have.
        self.assertIsNone(self.shape(240, numa_nodes='3'))

    def test_the_key_needs_nothing_of_a_host(self):
        old = Allocator(hostmap.HostMap(MILAN, features=frozenset()))
        wanted = nova_keys.parse(2, 1024, HOME)
        self.assertIsNone(old.check(wanted))
        self.assertIsNone(Allocator(hostmap.HostMap(MILAN)).check(wanted))
        self.assertIsNone(traits.required_by(wanted.spec))
        self.assertTrue(wanted.spec.uses_driver)
        never = nova_keys.parse(2, 1024, {'hw:l3_affinity': 'false'})
        self.assertIsNone(old.check(never))
        self.assertIsNone(traits.required_by(never.spec))
        self.assertFalse(never.spec.is_ours)

    def test_it_contradicts_a_flavor_whose_vcpus_are_all_pinned(self):
        with self.assertRaisesRegex(errors.FlavorError, 'no vCPU floats'):
            our_keys.parse(HOME | {'hw:cpu_policy': 'dedicated'})
