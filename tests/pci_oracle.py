# SPDX-License-Identifier: Apache-2.0
"""Numbers a domain's PCI buses as firmware does, with no code of ours."""

import itertools
import xml.etree.ElementTree as ET


def _place(device):
    """Return the controller, slot and function of a device."""
    address = device.find('address')
    if address is None:
        # libvirt puts controllers on the root bus, in the order of the XML.
        return 0, 0, 0
    return tuple(int(address.get(n), 16) for n in ('bus', 'slot', 'function'))


def _host_name(device):
    source = device.find('source/address')
    return source.get('uuid') or '{}:{}:{}.{}'.format(
        *(source.get(n)[2:] for n in ('domain', 'bus', 'slot', 'function'))
    )


class Buses:
    def __init__(self, xml):
        self.root = ET.fromstring(xml)
        #: The guest's bus number, and the cell, of each controller's index.
        self.numbers, self.cells = {}, {}
        self._bridges = []
        roots = [(0, 0, None)]
        for each in self.root.iterfind('devices/controller[@type="pci"]'):
            if each.get('model') == 'pcie-expander-bus':
                number = int(each.find('target').get('busNr'))
                cell = int(each.findtext('target/node'))
                roots.append((int(each.get('index')), number, cell))
            elif each.get('model') != 'pcie-root':
                self._bridges.append(each)
        for index, number, cell in roots:
            self._scan(index, itertools.count(number), cell)

    def _scan(self, index, numbers, cell):
        self.numbers[index], self.cells[index] = next(numbers), cell
        for bridge in sorted(self._bridges, key=_place):
            if _place(bridge)[0] == index:
                self._scan(int(bridge.get('index')), numbers, cell)

    def _passthrough(self):
        return self.root.iterfind('devices/*/source/address/../..')

    def guest_address(self, device):
        index, slot, function = _place(device)
        return f'0000:{self.numbers[index]:02x}:{slot:02x}.{function}'

    def guest_addresses(self):
        return {
            _host_name(each): self.guest_address(each)
            for each in self._passthrough()
        }

    def cells_of_devices(self):
        """Map each passthrough device's host address or UUID to its cell."""
        return {
            _host_name(each): self.cells[_place(each)[0]]
            for each in self._passthrough()
        }
