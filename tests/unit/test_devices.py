# SPDX-License-Identifier: Apache-2.0
"""Guests and PCI devices, against every answer of Nova's own rules."""

import collections
import itertools
import random
import unittest
import uuid

from nova import objects
from nova.pci import stats
from nova.virt import hardware

from nova_epyc.core.allocation import cells
from nova_epyc.core.allocation import state
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import nova_keys
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.seams import pci_affinity
from nova_epyc.toolkit.readers import parts
from tests.unit import brute_force
from tests.unit import strategies

objects.register_all()

POLICIES = (None, 'legacy', 'required', 'preferred', 'socket')
SPECS = ({'product_id': 'a'}, {'product_id': 'b'}, {'vendor_id': 'v'})


def pci_stats(topology, pools):
    made = stats.PciDeviceStats(topology)
    made.pools = pools
    return made


def topology_of(sockets):
    return objects.NUMATopology(
        cells=[objects.NUMACell(id=n, socket=s) for n, s in sockets.items()]
    )


def pool(node, count=1, **tags):
    return {'product_id': 'a', 'numa_node': node, 'count': count, **tags}


def wanted(count, policy, spec=SPECS[0]):
    return objects.InstancePCIRequest(
        count=count, spec=[spec], numa_policy=policy, alias_name='alias'
    )


def six_nodes(chance):
    """Nodes of two L3 domains of 1 to 3 cores, with some CPUs left out."""
    host = strategies.RandomHost(2, [], [], [], {}, set(), {}, None)
    for node in range(6):
        for _ in range(2):
            size = chance.randint(1, 3)
            for _ in range(size):
                first = 2 * len(host.cores)
                host.cores.append(frozenset((first, first + 1)))
            host.l3s.append(frozenset().union(*host.cores[-size:]))
        host.ccds.append(host.l3s[-1] | host.l3s[-2])
        host.nodes[node], host.pages[node] = host.ccds[-1], 64
    cpus = range(2 * len(host.cores))
    host.dedicated = set(cpus) - set(chance.sample(cpus, 3))
    return host


class Case:
    """Random devices and networks, and a guest's requests for some."""

    def __init__(self, chance, nodes):
        self.chance = chance
        sockets = {node: node // 2 for node in nodes}
        if chance.random() < 0.05:
            sockets[0] = None
        self.topology = topology_of(sockets)
        self.pools = [
            pool(
                chance.choice([*nodes, *nodes, None]),
                chance.choice([0, 1, 1, 1, 2, 3]),
                product_id=chance.choice('ab'),
                vendor_id='v',
                dev_type=chance.choice(['type-VF'] * 7 + ['type-PF']),
                rp_uuid=str(uuid.UUID(int=n)),
            )
            for n in range(chance.randint(4, 10))
        ]
        self.stats = pci_stats(self.topology, self.pools)
        usual = chance.choice(POLICIES)
        self.requests = [
            wanted(
                chance.randint(1, 3),
                chance.choice([usual, usual, chance.choice(POLICIES)]),
                chance.choice(SPECS),
            )
            for _ in range(chance.choice([0, 1, 1, 1, 2, 2, 2, 3]))
        ]
        self.mapping = self._allocation() if chance.random() < 0.3 else None
        self.networks = self._networks() if chance.random() < 0.3 else None

    def _allocation(self):
        mapping = {}
        for number, request in enumerate(self.requests):
            request.request_id = str(uuid.UUID(int=number))
            offered = [
                each['rp_uuid']
                for each in self.pools
                if request.spec[0].items() <= each.items()
                for _ in range(each['count'])
            ]
            self.chance.shuffle(offered)
            for n, provider in enumerate(offered[: request.count]):
                mapping[f'{request.request_id}-{n}'] = [provider]
        return mapping

    def _networks(self):
        def some(share):
            return objects.NetworkMetadata(
                physnets={n for n in 'xy' if self.chance.random() < share},
                tunneled=self.chance.random() < share,
            )

        for cell in self.topology.cells:
            if self.chance.random() < 0.9:
                cell.network_metadata = some(0.25)
        return some(0.6)

    def nova_accepts(self, nodes):
        chosen = [cell for cell in self.topology.cells if cell.id in nodes]
        return hardware._numa_cells_support_network_metadata(
            self.topology, chosen, self.networks
        ) and self.stats.support_requests(
            self.requests,
            self.mapping,
            [objects.InstanceNUMACell(id=node) for node in nodes],
        )

    def affinity(self):
        return pci_affinity.of(
            self.topology,
            self.networks,
            self.requests,
            self.stats,
            self.mapping,
        )


class NovasAnswerTest(unittest.TestCase):
    CASES = 300

    def test_a_guest_fits_exactly_where_nova_accepts_some_nodes(self):
        seen = collections.Counter()
        for seed in range(self.CASES):
            with self.subTest(seed=seed):
                seen[self.check(random.Random(seed))] += 1
        self.assertGreater(seen['fits'], self.CASES / 4)
        self.assertGreater(seen[Code.AFFINITY], self.CASES / 10)

    def check(self, chance):
        host = six_nodes(chance)
        case = Case(chance, list(host.nodes))
        sizes = chance.choices([1, 2, 4, 6], k=chance.choice([1, 4]))
        count = chance.randint(1, 4)
        flavor = strategies.RandomFlavor(
            chance.choice(['ccx', 'core', 'auto']),
            [(size, 1) for size in (sizes * 4)[:count]],
            max_fenced=chance.choice([None, None, 0, 2, 4]),
        )
        accepted = {
            frozenset(nodes)
            for nodes in itertools.combinations(host.nodes, count)
            if case.nova_accepts(nodes)
        }
        before = [dict(each) for each in case.pools]
        rule = case.affinity()
        if rule and rule.required:
            self.check_resources(rule.required, host.nodes, count, accepted)

        host_map = host.host_map()
        found = Allocator(host_map).fit(
            state.idle(host_map.host, cpuset.of(host.dedicated)),
            nova_keys.parse(flavor.vcpus, flavor.memory_mib, flavor.specs),
            rule,
        )
        self.assertEqual(before, case.stats.pools)
        possible = brute_force.fits(
            host, flavor, host.dedicated, host.pages, accepted.__contains__
        )
        if isinstance(found, Refusal):
            self.assertEqual([], possible, found)
            return found.code
        self.assertIn({cell.node for cell in found.cells}, accepted)
        free_to_choose = not (rule and (rule.preferred or rule.spare))
        if (
            free_to_choose
            and flavor.level == 'ccx'
            and flavor.max_fenced is None
        ):
            owned = set(cpuset.members(found.owned))
            self.assertEqual(min(possible), len(host.touched('ccx', owned)))
        return 'fits'

    def check_resources(self, rule, nodes, count, accepted):
        """The totals show all that Nova sees, and refuse no more than it."""
        answers = {}
        for chosen in map(frozenset, itertools.combinations(nodes, count)):
            answer = chosen in accepted
            totals = []
            for resource in rule.resources:
                total = sum(resource.amounts.get(node, 0) for node in chosen)
                self.assertFalse(answer and total < resource.least)
                totals.append(min(total, resource.most))
            self.assertEqual(answers.setdefault(tuple(totals), answer), answer)


class ChoiceTest(unittest.TestCase):
    """On two sockets of 8 nodes, each of one L3 domain of 16 CPUs."""

    def setUp(self):
        self.host = parts.named('2x7763', nps='l3')
        self.nodes = state.idle(self.host, self.host.cpus)
        self.topology = topology_of({n: n // 8 for n in range(16)})

    def rule(self, pools, *requests, mapping=None):
        devices = pci_stats(self.topology, pools)
        return pci_affinity.of(self.topology, None, requests, devices, mapping)

    def place(self, rule, count=1, vcpus=8, level='auto', **more):
        """Take a guest's nodes and return them, or None."""
        specs = {'cpu_policy': 'dedicated', 'l3_pinning': level, **more}
        specs['numa_nodes'] = count
        request = nova_keys.parse(
            count * vcpus,
            count * 1024,
            {f'hw:{key}': str(value) for key, value in specs.items()},
        )
        host_map = hostmap.HostMap(self.host, machine_type='q35')
        found = Allocator(host_map).fit(self.nodes, request, rule)
        if isinstance(found, Refusal):
            return None
        self.nodes = tuple(n.after(found) for n in self.nodes)
        return [cell.node for cell in found.cells]

    def test_nova_is_asked_only_about_nodes_that_have_enough(self):
        gpus = [pool(node) for node in range(0, 16, 2)]
        nics = [pool(node, product_id='b') for node in range(1, 16, 2)]
        rule = self.rule(
            gpus + nics, wanted(5, 'required'), wanted(3, None, SPECS[1])
        ).required
        asked = []
        counted = cells.Affinity(
            rule._replace(accepts=lambda n: asked.append(n) or rule.accepts(n))
        )
        self.assertIsNone(self.place(counted, 7))
        self.assertEqual([], asked)
        self.assertEqual(3, sum(node % 2 for node in self.place(counted, 8)))
        self.assertIn(len(asked), (1, 2))

    def test_cells_share_a_socket_where_it_has_the_devices(self):
        rule = self.rule([pool(3), pool(9), pool(14)], wanted(2, 'required'))
        self.assertEqual([8, 9, 14], self.place(rule, 3))

    def test_a_lenient_policy_still_gets_a_local_device_if_it_can(self):
        for policy, node in ('socket', 11), ('preferred', 5):
            rule = self.rule([pool(node)], wanted(1, policy))
            self.assertEqual([node], self.place(rule, vcpus=16))
            self.assertEqual([node // 8 * 8], self.place(rule, vcpus=16))

    def test_a_node_with_another_guests_device_can_be_worse_than_none(self):
        # Placement chose the device of a full node. Nova would see the one on
        # node 1, look no further, and then find that it is not the guest's.
        self.place(None, vcpus=16)
        request = wanted(1, 'preferred')
        request.request_id = str(uuid.UUID(int=1))
        rule = self.rule(
            [pool(0, rp_uuid='ours'), pool(1, rp_uuid='other')],
            request,
            mapping={f'{request.request_id}-0': ['ours']},
        )
        self.assertEqual([2], self.place(rule))

    def test_other_guests_take_the_nodes_with_the_fewest_devices(self):
        counts = [3, 1, 2, 0, *[4] * 11, 0]
        rule = self.rule([pool(*each) for each in enumerate(counts)])
        self.assertEqual([3, 15], self.place(rule, 2, vcpus=16))
        self.assertEqual(
            [[1], [2], [0]], [self.place(rule, vcpus=16) for _ in range(3)]
        )

    def test_other_guests_spread_over_nodes_with_as_many_devices(self):
        self.host = parts.named('2x7763')
        self.nodes = state.idle(self.host, self.host.cpus)
        rule = self.rule([pool(0, 4), pool(1, 4)])
        self.assertEqual(
            [[0], [1], [0], [1]],
            [self.place(rule, level='ccx') for _ in range(4)],
        )

    def test_sparing_comes_before_alignment_but_not_before_a_fit(self):
        self.host = parts.named('2x7763')
        first, second = state.idle(self.host, self.host.cpus)
        # Node 1 has no whole L3 domain.
        taken = cpuset.union(self.host.cores[::8])
        self.nodes = first, second._replace(free=second.free & ~taken)
        rule = self.rule([pool(0)])
        self.assertEqual([1], self.place(rule, vcpus=16))
        self.assertEqual([0], self.place(rule, vcpus=16, level='ccx'))

    def test_no_rule_without_free_devices_on_a_node(self):
        for pools in [], [pool(0, 0)], [pool(None)]:
            self.assertIsNone(self.rule(pools))
