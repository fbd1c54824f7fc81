# SPDX-License-Identifier: Apache-2.0
"""Guests without a device leave room for those that need one."""

from nova.tests.fixtures import libvirt as fakelibvirt

from nova_epyc.testing import machine
from tests.functional import base

GPU = {'pci_passthrough:alias': 'gpu:1'}


class SparingTest(base.TestCase):
    """Each node has 3 free CCXs of 8 CPUs."""

    ADDITIONAL_FILTERS = ['PciPassthroughFilter']

    def setUp(self):
        base.offer_gpus(self)
        # A claim that disagrees with the scheduler gets no second chance.
        self.flags(max_attempts=1, group='scheduler')
        super().setUp()

    def with_gpus(self, count, node, **changes):
        """:param node: None deals them out over both nodes."""
        devices = fakelibvirt.HostPCIDevicesInfo(
            num_pci=count, num_pfs=0, num_vfs=0, numa_node=node
        )
        self.add_host('gpus', base.rome().but(pci=devices, **changes))

    def nodes_of(self, count, vcpus, specs):
        """Boot guests one at a time, and return the node of each."""
        flavor = self.flavor(vcpus, specs)
        servers = [self.active(flavor) for _ in range(count)]
        return [node for s in servers for node in self.domain(s).nodes]

    def check_one_node(self, specs):
        self.assertEqual([1, 1, 1], self.nodes_of(3, 8, specs))
        self.assertEqual([0], self.nodes_of(1, 16, specs | GPU))
        # Sparing a node never refuses a guest.
        self.assertEqual([0], self.nodes_of(1, 8, specs))

    def test_devices_on_one_node(self):
        self.with_gpus(2, 0)
        self.check_one_node(base.l3('ccx'))
        self.assert_promises()

    def test_devices_on_one_node_on_stock_nova(self):
        self.with_gpus(2, 0, driver=machine.STOCK_DRIVER)
        self.check_one_node(base.PINNED)

    def check_both_nodes(self, specs):
        self.assertEqual([0, 0, 1, 1], sorted(self.nodes_of(4, 8, specs)))
        self.assertEqual([0, 1], sorted(self.nodes_of(2, 8, specs | GPU)))

    def test_devices_on_both_nodes(self):
        self.with_gpus(2, None)
        self.check_both_nodes(base.l3('ccx'))

    def test_devices_on_both_nodes_on_stock_nova(self):
        self.with_gpus(2, None, driver=machine.STOCK_DRIVER)
        self.check_both_nodes(base.PINNED)

    def check_scattered_room(self, specs):
        # The last of these gets one core in each CCX.
        self.assertEqual([1] * 4, self.nodes_of(4, 6, specs))
        self.assertEqual([0], self.nodes_of(1, 24, specs | GPU))

    def test_auto_gives_up_alignment_to_spare_a_node(self):
        self.with_gpus(1, 0)
        self.check_scattered_room(base.l3('auto'))
        self.assert_promises()

    def test_scattered_room_on_stock_nova(self):
        self.with_gpus(1, 0, driver=machine.STOCK_DRIVER)
        self.check_scattered_room(base.PINNED)

    def test_a_multi_create(self):
        self.with_gpus(1, 0)
        servers = self.boot_many(self.flavor(8, base.l3('ccx')), 4)
        self.assertEqual(
            [[0], [1], [1], [1]], sorted(self.domain(s).nodes for s in servers)
        )
        self.active(self.flavor(16, base.l3('ccx') | GPU))

    def test_a_node_whose_devices_are_taken_is_not_spared(self):
        self.with_gpus(1, 0)
        self.assertEqual([0], self.nodes_of(1, 4, base.l3('auto') | GPU))
        self.assertEqual([0], self.nodes_of(1, 4, base.l3('auto')))
