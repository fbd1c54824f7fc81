# SPDX-License-Identifier: Apache-2.0
"""Reads a libvirt domain's pins, CPU topology and NUMA cells."""

from collections.abc import Mapping
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.homes import thread_pins
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import safexml
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.cloud import domain_tuning


class DomainCell(NamedTuple):
    """A guest NUMA cell of a domain."""

    vcpus: Mask
    memory_kib: int
    #: The host nodes that the cell's memory is bound to, as a mask, or 0.
    nodes: Mask


class Domain(NamedTuple):
    id: str
    #: The host CPUs that each vCPU may run on.
    vcpus: Mapping[int, Mask]
    #: The host CPUs that the emulator and I/O threads may run on.
    helpers: Mask
    #: Cores per die and threads per core, where the XML gives them.
    shape: tuple[int, int] | None
    encrypted: bool
    #: Whether nova-epyc has pinned the domain's floating threads.
    marked: bool = False
    has_cells: bool = False
    #: libvirt's name for the domain.
    name: str = ''
    cells: tuple[DomainCell, ...] = ()
    tuning: domain_tuning.Tuning | None = None
    #: The server's name when Nova wrote the XML. It is a tenant's text.
    server_name: str | None = None


def read(text: str) -> Domain:
    """Read the output of ``virsh dumpxml``."""
    root = safexml.parse(text, 'domain')
    uuid = root.findtext('uuid')
    if not uuid or root.find('vcpu') is None:
        raise errors.InputError('a domain lacks its <uuid> or its <vcpu>')
    pins = thread_pins.read(root)
    shape = None
    if (topology := root.find('cpu/topology')) is not None:
        shape = (
            max(safexml.number(topology, 'cores'), 1),
            max(safexml.number(topology, 'threads'), 1),
        )
    encrypted = root.find('launchSecurity') is not None
    return Domain(
        uuid.strip().lower(),
        pins.vcpus,
        pins.helpers,
        shape,
        encrypted,
        thread_pins.is_marked(root),
        thread_pins.has_cells(root),
        root.findtext('name', ''),
        _cells(root),
        tuning=domain_tuning.read(root),
        server_name=root.findtext('metadata/{*}instance/{*}name'),
    )


def _cells(root: safexml.Element) -> tuple[DomainCell, ...]:
    nodes = {
        safexml.number(each, 'cellid'): cpuset.parse(each.get('nodeset', ''))
        for each in root.iterfind('numatune/memnode')
    }
    cells = {}
    for each in root.iterfind('cpu/numa/cell'):
        number = safexml.number(each, 'id')
        if each.get('unit', 'KiB') != 'KiB':
            raise errors.InputError(
                f'the memory of cell {number} is not in KiB, as `virsh '
                f'dumpxml` gives it'
            )
        cells[number] = DomainCell(
            cpuset.parse(each.get('cpus', '')),
            safexml.number(each, 'memory'),
            nodes.get(number, 0),
        )
    return tuple(cells[number] for number in sorted(cells))
