# SPDX-License-Identifier: Apache-2.0
"""The PCI buses of ``hw:epyc_device_nodes``, as firmware would number them."""

import unittest

import hypothesis
from hypothesis import strategies as st
from lxml import etree

from nova_epyc import errors
from nova_epyc.core.guest import device_nodes
from nova_epyc.toolkit.readers import parts
from tests import pci_oracle
from tests.unit import strategies

#: Nodes 0-3 are on one socket, and 4-7 on the other.
HOST = parts.synthetic(parts.Part('genoa', 4, 2), sockets=2, nps='4')
NODES = st.integers(0, 7)


def device(number):
    return etree.XML(
        f'<hostdev type="pci"><source><address domain="0x0000" '
        f'bus="{number:#04x}" slot="0x00" function="0x0"/></source></hostdev>'
    )


def name(number):
    return f'0000:{number:02x}:00.0'


def domain(cell_nodes, device_count):
    root = etree.XML('<domain><numatune/><devices><disk/></devices></domain>')
    for cell, node in enumerate(cell_nodes):
        etree.SubElement(
            root[0], 'memnode', cellid=str(cell), nodeset=str(node)
        )
    root[1].extend(map(device, range(device_count)))
    return root


def add_buses(root, nodes):
    def node_of(hostdev):
        return nodes[int(hostdev.find('source/address').get('bus'), 16)]

    device_nodes.add(root, HOST, node_of)


def true_cells(cell_nodes, node):
    """Return the cells on which a guest may be shown a node's device."""
    if node in cell_nodes:
        return {cell_nodes.index(node)}
    if node is None:
        return {None}
    near = {c for c, own in enumerate(cell_nodes) if own // 4 == node // 4}
    return near or {None}


class DeviceNodesTest(unittest.TestCase):
    def plug(self, root, number, node):
        late = device(number)
        device_nodes.plug(late, [root], HOST, node)
        root[1].append(late)
        buses = pci_oracle.Buses(etree.tostring(root))
        return buses.cells_of_devices()[name(number)]

    @strategies.seeded(100)
    @hypothesis.given(
        st.lists(NODES, min_size=1, unique=True),
        st.lists(st.none() | NODES, max_size=30),
        st.none() | NODES,
    )
    def test_each_device_is_on_a_true_cell(self, cell_nodes, nodes, late):
        root = domain(cell_nodes, len(nodes))
        add_buses(root, nodes)
        self.plug(root, len(nodes), late)

        buses = pci_oracle.Buses(etree.tostring(root))
        seen = buses.cells_of_devices()
        for number, node in enumerate([*nodes, late]):
            self.assertIn(seen[name(number)], true_cells(cell_nodes, node))
        # Nova's device tags give a controller's index as the bus.
        self.assertEqual(list(buses.numbers), list(buses.numbers.values()))
        places = [tuple(a.values()) for a in root.iterfind('*/*/address')]
        self.assertEqual(len(places), len(set(places)))

    def test_a_late_device_is_never_put_on_a_false_cell(self):
        root = domain([0, 4], 0)
        add_buses(root, [])
        cells = [self.plug(root, number, 4) for number in range(3)]
        self.assertEqual([1, 1, None], cells)

        # Only cell 0 has ports left, and libvirt would take one of those.
        for port in root.xpath('*/controller[@model="pcie-root-port"]'):
            if port.find('address') is None:
                nic = etree.SubElement(root[1], 'interface')
                etree.SubElement(
                    nic, 'address', type='pci', bus=port.get('index')
                )
        with self.assertRaisesRegex(errors.GuestError, 'no free PCI port'):
            self.plug(root, 3, 4)
        self.assertEqual(0, self.plug(root, 3, 0))

    def test_too_many_devices_leave_the_domain_unchanged(self):
        root = domain([0], 130)
        before = etree.tostring(root)
        with self.assertRaisesRegex(errors.GuestError, 'too many devices'):
            add_buses(root, [0] * 130)
        self.assertEqual(before, etree.tostring(root))
