# SPDX-License-Identifier: Apache-2.0
"""``hw:epyc_device_nodes``: the PCI buses that put a device on a NUMA cell.

A guest takes a device's cell from its root bus. So each cell gets a
``pcie-expander-bus``, with a root port for each of its devices.

Nova's device tags give the *index* of a device's controller as its bus, while
the guest's firmware numbers the buses in the order in which it finds them. The
controllers are laid out so that the two are equal::

    0        the root bus
    1..P     plain root ports, for the devices that have no cell
    P+1      a bridge for conventional PCI devices, in port P
    P+2      cell 0's expander bus, which is also given this bus number
    P+3..    cell 0's root ports; then the next cell's bus, and so on

libvirt gives a device without an address the first free port, and adds ports
only when none is free. There are enough plain ports that it never takes a
cell's port at the start, and never adds one.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
import math

from lxml import etree

from nova_epyc import errors
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology import safexml
from nova_epyc.core.topology.safexml import Element

#: Returns the host node of a passthrough device, or None if it has none.
NodeOf = Callable[[Element], int | None]

EXPANDER = 'pcie-expander-bus'
#: The free ports of each cell, for SR-IOV ports that are attached later.
SPARE_PORTS = 2
#: Above this many cells, only those with a device at the start get a bus.
MOST_CELLS_WITH_SPARES = 8

_PORT = 'pcie-root-port'
_CONTROLLERS = 'devices/controller[@type="pci"]'
_NOT_ON_PCI = {'console', 'graphics', 'iommu', 'memory', 'serial', 'tpm'}
# libvirt may add a balloon, and USB, SCSI and serial controllers.
_IMPLICIT_DEVICES = 4
_FUNCTIONS = 8
_LAST_BUS = 254
# Of 31 slots each, less room for the chipset and for implicit devices.
_ROOT_SLOTS = _BRIDGE_SLOTS = 24


def is_passthrough(device: Element) -> bool:
    """Tell whether a device is a host's PCI function or mediated device."""
    return (device.tag, device.get('type')) in (
        ('hostdev', 'pci'),
        ('hostdev', 'mdev'),
        ('interface', 'hostdev'),
    )


def has_buses(domain: Element) -> bool:
    return domain.find(f'{_CONTROLLERS}[@model="{EXPANDER}"]') is not None


def nearest_cell(
    host: model.Host | None, cell_nodes: Sequence[int], node: int | None
) -> int | None:
    """Return the cell on a device's host node, or the nearest on its socket.

    :param cell_nodes: The host node of each of the guest's cells.
    :returns: None if the guest has no cell on the device's socket.
    """
    if node is not None and node in cell_nodes:
        return cell_nodes.index(node)
    if node is None or not host or node not in host.node_by_id:
        return None
    own = host.node_by_id[node]
    socket = cpuset.union(s.cpus for s in host.sockets if s.cpus & own.cpus)
    distances = {
        cell: own.distances.get(other, 0)
        for cell, other in enumerate(cell_nodes)
        if host.node_by_id[other].cpus & socket
    }
    return min(distances, key=distances.__getitem__, default=None)


def add(domain: Element, host: model.Host | None, node_of: NodeOf) -> None:
    """Lay out a new q35 domain's buses, and put its devices on their cells.

    :raises GuestError: with the domain unchanged, if it has too many devices.
    """
    [devices], nodes = domain.findall('devices'), _cell_nodes(domain)
    on_cell: dict[int, list[Element]] = collections.defaultdict(list)
    if len(nodes) <= MOST_CELLS_WITH_SPARES:
        on_cell.update((cell, []) for cell in range(len(nodes)))
    for device in filter(is_passthrough, devices):
        if (cell := nearest_cell(host, nodes, node_of(device))) is not None:
            on_cell[cell].append(device)
    if not on_cell:
        return
    plain_ports = _count_plain_ports(domain)
    _check_room(devices, plain_ports, on_cell)

    for controller in domain.findall(_CONTROLLERS):
        devices.remove(controller)
    _controller(devices, 0, 'pcie-root')
    for index in range(1, plain_ports + 1):
        _controller(devices, index, _PORT)
    bridge = _controller(devices, plain_ports + 1, 'pcie-to-pci-bridge')
    _set_address(bridge, plain_ports)
    bus = plain_ports + 2
    for cell, members in sorted(on_cell.items()):
        ports = len(members) + SPARE_PORTS
        _add_expander(devices, bus, cell, ports)
        for port, device in enumerate(members, bus + 1):
            _set_address(device, port)
        bus += 1 + ports


def plug(
    device: Element,
    domains: Sequence[Element],
    host: model.Host | None,
    node: int | None,
) -> None:
    """Give a device that is being attached a free port of its cell, if any.

    :param domains: The running domain and its definition.
    :param node: The device's host node.
    :raises GuestError: if only other cells have a free port.
    """
    users: dict[int, set[tuple[int | str, ...]]] = collections.defaultdict(set)
    for domain in domains:
        for other in domain.iterfind('devices/*'):
            for address in other.iterfind('address[@type="pci"]'):
                users[int(address.get('bus', '0'), 0)].add(_identity(other))
    cell = nearest_cell(host, _cell_nodes(domains[0]), node)
    ports = dict(_ports(domains[0]))
    free = [port for port in ports if users[port] <= {_identity(device)}]
    on_cell = [p for p in free if cell is not None and ports[p] == cell]
    if on_cell:
        # After a suspend, the definition still has the device in its old port.
        _set_address(device, max(on_cell, key=lambda port: len(users[port])))
    elif all(ports[port] is not None for port in free):
        raise errors.GuestError(
            'has no free PCI port that would show the device on its true '
            'NUMA cell; hard-reboot it to get more ports'
        )


def _cell_nodes(domain: Element) -> list[int]:
    nodes = {
        safexml.number(each, 'cellid'): safexml.number(each, 'nodeset')
        for each in domain.iterfind('numatune/memnode')
    }
    return [nodes[cell] for cell in sorted(nodes)]


def _count_plain_ports(domain: Element) -> int:
    """Return no fewer root ports than libvirt would give Nova's own domain."""
    controllers = domain.findall(_CONTROLLERS)
    may_need_one = [
        device
        for device in domain.iterfind('devices/*')
        if device.tag not in _NOT_ON_PCI and device not in controllers
    ]
    # Nova's are those of [libvirt] num_pcie_ports.
    configured = sum(each.get('model') == _PORT for each in controllers)
    # The last one holds the bridge.
    return max(configured, len(may_need_one) + _IMPLICIT_DEVICES) + 1


def _check_room(
    devices: Element, plain_ports: int, on_cell: Mapping[int, list[Element]]
) -> None:
    placed = sum(map(len, on_cell.values()))
    buses = plain_ports + 1 + placed + len(on_cell) * (1 + SPARE_PORTS)
    emulated_nics = [
        nic
        for nic in devices.iterfind('interface/model')
        if nic.get('type') != 'virtio'
    ]
    if (
        buses > _LAST_BUS
        or math.ceil(plain_ports / _FUNCTIONS) + len(on_cell) > _ROOT_SLOTS
        or len(emulated_nics) > _BRIDGE_SLOTS
    ):
        raise errors.GuestError(
            'has too many devices for a PCI bus on each NUMA cell'
        )


def _add_expander(devices: Element, bus: int, cell: int, ports: int) -> None:
    expander = _controller(devices, bus, EXPANDER)
    target = etree.SubElement(expander, 'target', busNr=str(bus))
    etree.SubElement(target, 'node').text = str(cell)
    for number in range(ports):
        port = _controller(devices, bus + 1 + number, _PORT)
        _set_address(port, bus, *divmod(number, _FUNCTIONS))


def _controller(devices: Element, index: int, name: str) -> Element:
    return etree.SubElement(
        devices, 'controller', type='pci', index=str(index), model=name
    )


def _set_address(
    device: Element, bus: int, slot: int = 0, function: int = 0
) -> None:
    etree.SubElement(
        device,
        'address',
        type='pci',
        domain='0x0000',
        bus=f'{bus:#04x}',
        slot=f'{slot:#04x}',
        function=f'{function:#x}',
    )


def _ports(domain: Element) -> Iterator[tuple[int, int | None]]:
    """Yield each root port's index, with its cell or None."""
    cell_of_bus = {
        safexml.number(bus, 'index'): safexml.number(node)
        for bus in domain.iterfind(f'{_CONTROLLERS}[@model="{EXPANDER}"]')
        for node in bus.iterfind('target/node')
    }
    for port in domain.iterfind(f'{_CONTROLLERS}[@model="{_PORT}"]'):
        address = port.find('address')
        bus = 0 if address is None else int(address.get('bus', '0'), 0)
        yield safexml.number(port, 'index'), cell_of_bus.get(bus)


def host_address(device: Element) -> tuple[int, ...]:
    """Return the domain, bus, slot and function of a host's PCI function."""
    [source] = device.findall('source/address')
    fields = 'domain', 'bus', 'slot', 'function'
    return tuple(int(source.get(name, '0'), 16) for name in fields)


def mdev_uuid(device: Element) -> str | None:
    """Return the UUID of a mediated device, or None for any other device."""
    source = device.find('source/address')
    return None if source is None else source.get('uuid')


def _identity(device: Element) -> tuple[int | str, ...]:
    """Return what names a passthrough device on its host; () for others."""
    if not is_passthrough(device):
        return ()
    return (uuid,) if (uuid := mdev_uuid(device)) else host_address(device)
