# SPDX-License-Identifier: Apache-2.0
"""Checks the keys for latency, I/O thread and devices in a guest's XML."""

import xml.etree.ElementTree as ET

from tests import oracle
from tests import pci_oracle

_BUS = 'devices/controller[@model="pcie-expander-bus"]'
_ALWAYS = (
    'features/kvm/hint-dedicated',
    'clock/timer[@name="pit"][@tickpolicy="discard"]',
    'devices/disk/driver[@iothread]',
)
#: What only those keys put in a domain.
XML = (*_ALWAYS, _BUS)


def broken(holding, domain, devices):
    """Yield what is wrong with the XML of a guest with ``hw:l3_pinning``."""
    wanted = ()
    if holding.flavor.tuned:
        q35 = 'q35' in domain.root.find('os/type').get('machine')
        wanted = XML if q35 else _ALWAYS
        yield from _io_thread(holding, domain)
        if q35:
            yield from _device_cells(holding, domain, devices)
    for path in XML:
        if domain.has(path) != (path in wanted):
            yield f'one truth: the XML and the flavor differ on {path}'


def _io_thread(holding, domain):
    pin = domain.root.find('cputune/iothreadpin')
    cpus = oracle.cpulist('' if pin is None else pin.get('cpuset'))
    if not (cpus and cpus <= (holding.reserved or domain.emulator)):
        yield f'one truth: the I/O thread runs on CPUs {sorted(cpus)}'


def _device_cells(holding, domain, devices):
    node_of = {each.address: each.node for each in devices}
    buses = pci_oracle.Buses(ET.tostring(domain.root))
    for address, cell in buses.cells_of_devices().items():
        if cell is None or holding.nodes[cell] != node_of[address]:
            yield f'the guest is lied to: device {address} is on cell {cell}'
