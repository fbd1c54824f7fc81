# SPDX-License-Identifier: Apache-2.0
"""Reads libvirt's capabilities XML.

Nova's own parser drops the cache banks and the distances.
"""

from nova_epyc import errors
from nova_epyc.core.topology import builder
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import model
from nova_epyc.core.topology import safexml


def read(text: str, ccx_per_ccd: int | None = None) -> model.Host:
    """Make a host from the output of ``virsh capabilities``."""
    root = safexml.parse(text, 'capabilities')
    cells = root.findall('host/topology/cells/cell')
    if not cells:
        raise errors.TopologyError('the capabilities list no NUMA cells')
    builder.check_node_count(len(cells))
    banks = root.findall('host/cache/bank[@level="3"]')
    cpus = root.findall('host/topology/cells/cell/cpus/cpu')
    if max(len(banks), len(cpus)) > cpuset.MAX_CPUS:
        raise errors.TopologyError(
            f'more CPUs or caches than the limit of {cpuset.MAX_CPUS}'
        )
    cache_ids = {
        cpuset.parse(bank.get('cpus', '')): (
            safexml.number(bank, 'id') if bank.get('id') else None
        )
        for bank in banks
    }
    return builder.build(
        cpus=[cpu for cell in cells for cpu in _cpus(cell)],
        l3_domains=cache_ids.keys(),
        nodes=[_node(cell) for cell in cells],
        generation=_generation(root),
        ccx_per_ccd=ccx_per_ccd,
        cache_ids=cache_ids,
        present=cpuset.of(
            cpuset.check_cpu(safexml.number(cpu, 'id')) for cpu in cpus
        ),
    )


def address_bits(text: str) -> int | None:
    """Return the physical address width in ``virsh capabilities``, if any."""
    root = safexml.parse(text, 'capabilities')
    width = root.find('host/cpu/maxphysaddr[@bits]')
    return None if width is None else safexml.number(width, 'bits')


def _cpus(cell: safexml.Element) -> list[builder.Cpu]:
    return [
        builder.Cpu(
            id=safexml.number(cpu, 'id'),
            socket=safexml.number(cpu, 'socket_id'),
            node=safexml.number(cell, 'id'),
            siblings=cpuset.parse(cpu.get('siblings', '')),
            die=safexml.number(cpu, 'die_id') if cpu.get('die_id') else None,
        )
        # An offline CPU is listed with its id alone.
        for cpu in cell.iterfind('cpus/cpu[@siblings]')
    ]


def _node(cell: safexml.Element) -> model.Node:
    memory = cell.find('memory')
    return model.Node(
        id=safexml.number(cell, 'id'),
        memory_kib=0 if memory is None else safexml.number(memory),
        pages=tuple(
            model.PagePool(safexml.number(pool, 'size'), safexml.number(pool))
            for pool in cell.iterfind('pages')
        ),
        distances={
            safexml.number(other, 'id'): safexml.number(other, 'value')
            for other in cell.iterfind('distances/sibling')
        },
    )


def _generation(root: safexml.Element) -> generations.Generation | None:
    # Not <model>: libvirt names the nearest model that it knows.
    signature = root.find('host/cpu/signature')
    if signature is None or root.findtext('host/cpu/vendor') != 'AMD':
        return None
    return generations.identify(
        safexml.number(signature, 'family'), safexml.number(signature, 'model')
    )
