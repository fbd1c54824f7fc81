# SPDX-License-Identifier: Apache-2.0
"""Nova's option that spreads guests over NUMA nodes, or packs the nodes."""

from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.testing import machine
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import snapshot
from tests.functional import base
from tests.functional import test_cli


class NodeOrderTest(test_cli.TestCase):
    def nodes(self, pack, host, guests):
        """Boot (vCPUs, GiB, cells) guests, and return the nodes of each.

        Nova's own fit of the same guests is the control, and a snapshot of the
        idle host must foretell both.
        """
        self.flags(
            packing_host_numa_cells_allocation_strategy=pack, group='compute'
        )
        self.add_host('a', host)
        [idle] = snapshot.loads(self.snapshot().read_bytes()).hosts
        found = []
        for pinning in base.PINNED, base.l3('auto'):
            ledger, servers, planned = idle.ledger, [], []
            for vcpus, gib, cells in guests:
                specs, mib = (
                    pinning | {'hw:numa_nodes': str(cells)},
                    gib * 1024,
                )
                servers.append(self.boot(self.flavor(vcpus, specs, mib)))
                plan = ledger.fit(
                    inventory.Flavor('', vcpus, mib, specs).request()
                )
                if isinstance(plan, Assignment):
                    ledger = ledger.take(plan)
                planned.append(sorted(getattr(plan, 'nodes', ())))
            found.append([self.nodes_of(server) for server in servers])
            self.assertEqual(planned, found[-1])
            self.assert_promises()
            self.delete(*servers)
        novas, ours = found
        self.assertEqual(novas, ours)
        return ours

    def nodes_of(self, server):
        if server['status'] != 'ACTIVE':
            return []
        return sorted(self.domain(server).nodes)

    def on_two_nodes(self, pack):
        guests = (16, 16, 1), (16, 16, 1), (8, 8, 2)
        return self.nodes(pack, base.milan(huge_pages=0), guests)

    def on_four_nodes(self, pack):
        host = machine.named('1x7763', '', nps='4', memory_gib=64)
        guests = (16, 4, 1), (32, 2, 2), (16, 1, 1), (16, 1, 1)
        return self.nodes(pack, host, guests)

    def test_spreading_leaves_room_for_a_guest_of_two_cells(self):
        self.assertEqual([[0], [1], [0, 1]], self.on_two_nodes(pack=False))

    def test_packing_fills_the_first_node(self):
        self.assertEqual([[0], [0], []], self.on_two_nodes(pack=True))

    def test_spreading_goes_by_cpus_and_then_by_memory(self):
        self.assertEqual(
            [[0], [1, 2], [3], [1]], self.on_four_nodes(pack=False)
        )

    def test_packing_a_guest_of_two_cells(self):
        self.assertEqual(
            [[0], [0, 1], [1], [2]], self.on_four_nodes(pack=True)
        )
