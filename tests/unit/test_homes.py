# SPDX-License-Identifier: Apache-2.0
import collections
import dataclasses
import random
import unittest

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
                policy.new_group(str(n), s, self.shared)
                for n, s in enumerate(sizes)
            ],
        )

    def run(self, passes, busy):
        """Returns the guest of each change. ``busy`` gives an Activity."""
        changed = []
        for _ in range(passes):
            self.now += 10
            before = [each.after(busy(each), 10) for each in self.groups]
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


class PolicyTest(unittest.TestCase):
    def test_any_load_keeps_the_rules(self):
        for seed in range(8):
            chance = random.Random(seed)
            layout = parts.named(
                chance.choice(['2x7742', '2x7763']), nps=chance.choice('124')
            )
            shared = layout.cpus & ~chance.getrandbits(chance.choice([4, 256]))
            sizes = chance.choices([1, 2, 8, 24, 70, 300], k=6)
            host = Host(layout, sizes, shared)

            def erratic(group, chance=chance):
                load = chance.random() * group.vcpus * chance.randrange(2)
                return Activity(load, chance.choice([0] * 9 + [load, None]))

            changed = []
            for _ in range(120):
                changed += host.run(3, erratic)
                for each in host.groups:
                    self.assertFalse(each.home & ~shared, seed)
                    self.assertGreaterEqual(
                        each.home.bit_count(),
                        min(each.vcpus, shared.bit_count()),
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

        self.assertTrue(host.run(120, steady))
        self.assertEqual([], host.run(120, steady))
        self.assertEqual({1}, {len(host.nodes(n)) for n in range(40)})

    def test_busy_guests_in_one_home_are_parted(self):
        host = Host(MILAN, [16, 16])
        home = host.groups[0].home
        host.groups[1] = dataclasses.replace(
            host.groups[1], home=home, node=host.groups[0].node
        )
        host.run(1, lambda _: Activity(8, 8))
        self.assertEqual(1, host.width(0))
        self.assertFalse(host.groups[0].home & host.groups[1].home)

    def test_only_a_starved_guest_leaves_its_node_and_it_returns(self):
        host = Host(parts.named('2x7763', nps='4'), [16])
        [first] = host.groups
        node = host.layout.node_by_id[first.node]
        host.run(5, lambda _: Activity(8, 8))
        self.assertEqual(node.cpus, host.groups[0].home)

        neighbour = policy.new_group('neighbour', 32, node.cpus)
        host.groups += policy.place(host.domains, host.groups, [neighbour])
        host.run(5, lambda each: Activity(each.vcpus * 2 / 3, each.vcpus / 3))
        self.assertGreater(len(host.nodes(0)), 1)
        self.assertEqual({node.id}, host.nodes(1))
        host.run(120, lambda _: Activity(1, 0))
        self.assertEqual({node.id}, host.nodes(0))

    def test_without_figures_for_the_wait_a_home_is_wide(self):
        host = Host(MILAN, [2])
        host.run(100, lambda _: Activity(0.1, None))
        self.assertEqual(3, host.width(0))

    def test_counters_that_fall_are_no_measurement(self):
        one, two = ({'vcpu.0.time': n * 10**9} for n in (1, 6))
        self.assertEqual((0.5, None), activity.between(one, two, [0], 10))
        self.assertIsNone(activity.between(two, one, [0], 10))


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
