# SPDX-License-Identifier: Apache-2.0
"""Reads hwloc's XML, versions 1 to 3.

Objects are related by their CPU sets, since the versions nest them
differently.
"""

from collections.abc import Iterable, Mapping
import math

from nova_epyc import errors
from nova_epyc.core.topology import builder
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import model
from nova_epyc.core.topology import safexml
from nova_epyc.core.topology.cpuset import Mask

# A bit of a distance matrix's kind; hwloc 3 keeps its value.
_MEANS_LATENCY = 4


def read(text: str) -> model.Host:
    """Make a host from the output of ``lstopo --of xml``."""
    root = safexml.parse(text, 'topology')
    version = root.get('version', '1')
    if version.partition('.')[0] not in ('1', '2', '3'):
        raise errors.TopologyError(
            f'hwloc XML version {version[:20]!r} is not one of 1 to 3'
        )

    def find(*types: str) -> list[safexml.Element]:
        found = [e for e in root.iter('object') if e.get('type') in types]
        if len(found) > 4 * cpuset.MAX_CPUS:
            raise errors.TopologyError(
                f'more objects than the limit of {cpuset.MAX_CPUS} CPUs needs'
            )
        return found

    ids = [cpuset.check_cpu(safexml.number(e, 'os_index')) for e in find('PU')]
    online = cpuset.of(ids)
    for machine in find('Machine'):
        if lost := _cpus(machine, 'online_cpuset') & _cpus(machine) & ~online:
            raise errors.TopologyError(
                f'CPUs {cpuset.to_text(lost)} are in the machine but have no '
                f'PU object'
            )

    packages = _by_cpu(_numbered(find('Package', 'Socket')), 'packages')
    dies = _by_cpu(enumerate(map(_cpus, find('Die'))), 'dies')
    core_masks = [_cpus(core) for core in find('Core')]
    cores = _by_cpu(enumerate(core_masks), 'cores')
    node_elements = find('NUMANode')
    builder.check_node_count(len(node_elements))
    node_of = _node_of_each_cpu(node_elements)
    for cpu in ids:
        if packages and cpu not in packages:
            raise errors.TopologyError(f'CPU {cpu} is in no package')
    distances = _distances(root, node_elements)
    node_ids = {safexml.number(e, 'os_index') for e in node_elements} or {0}
    for cpu, element in zip(ids, find('PU'), strict=True):
        if cpu not in node_of:
            node_of[cpu] = _unlisted_node(cpu, element, node_ids)
    cache_ids = {
        _cpus(cache): (
            safexml.number(cache, 'os_index')
            if cache.get('os_index')
            else None
        )
        for cache in find('L3Cache', 'Cache')
        if cache.get('depth', '3') == '3'
    }

    return builder.build(
        cpus=[
            builder.Cpu(
                id=cpu,
                socket=packages.get(cpu, 0),
                node=node_of[cpu],
                siblings=core_masks[cores[cpu]] if cpu in cores else 0,
                die=dies.get(cpu),
            )
            for cpu in ids
        ],
        l3_domains=cache_ids.keys(),
        # Version 1 has no node object on a machine of one node.
        nodes=[_node(e, distances) for e in node_elements or find('Machine')],
        generation=_generation(root),
        cache_ids=cache_ids,
        present=cpuset.union(
            _cpus(machine, 'complete_cpuset') for machine in find('Machine')
        ),
    )


def _cpus(element: safexml.Element, attribute: str = 'cpuset') -> Mask:
    return cpuset.from_hex(element.get(attribute, element.get('cpuset', '')))


def _numbered(elements: list[safexml.Element]) -> list[tuple[int, Mask]]:
    """Return each object's number and CPUs.

    The numbers are the system's if every object has one, or else positions.
    """
    if all(element.get('os_index') for element in elements):
        return [(safexml.number(e, 'os_index'), _cpus(e)) for e in elements]
    return list(enumerate(map(_cpus, elements)))


def _by_cpu(objects: Iterable[tuple[int, Mask]], what: str) -> dict[int, int]:
    """Map each CPU to the number of the one object that holds it."""
    found: dict[int, int] = {}
    for number, mask in objects:
        for cpu in cpuset.members(mask):
            if cpu in found:
                raise errors.TopologyError(f'CPU {cpu} is in two {what}')
            found[cpu] = number
    return found


def _node_of_each_cpu(nodes: list[safexml.Element]) -> dict[int, int]:
    """Map each CPU to its NUMA node.

    hwloc gives a node without CPUs, such as CXL memory, the CPUs near it.
    The node that Linux reports is the first of those with the fewest CPUs.
    """
    node_of: dict[int, int] = {}
    taken = 0
    for node, mask in sorted(
        _numbered(nodes), key=lambda pair: (pair[1].bit_count(), pair[0])
    ):
        node_of.update(dict.fromkeys(cpuset.members(mask & ~taken), node))
        taken |= mask
    return node_of


def _unlisted_node(
    cpu: int, element: safexml.Element, listed: set[int]
) -> int:
    """Return the node of a CPU that no node object holds.

    hwloc leaves out a node that it may not allocate from, as when the node
    has no memory. The objects around the CPU still name it.
    """
    for each in element, *element.iterancestors('object'):
        named = cpuset.from_hex(each.get('complete_nodeset', ''))
        unlisted = set(cpuset.members(named)) - listed
        if len(unlisted) > 1:
            raise errors.TopologyError(
                f'CPU {cpu} is in one of several NUMA nodes that the file '
                f'leaves out; capture `lstopo --disallowed --of xml`'
            )
        if unlisted:
            return unlisted.pop()
    return builder.only_node(cpu, listed)


def _node(
    element: safexml.Element, distances: Mapping[int, Mapping[int, int]]
) -> model.Node:
    node = safexml.number(element, 'os_index')
    sized = element.get('local_memory')
    return model.Node(
        id=node,
        memory_kib=safexml.number(element, 'local_memory') >> 10
        if sized
        else 0,
        pages=tuple(
            model.PagePool(
                safexml.number(pool, 'size') >> 10,
                safexml.number(pool, 'count'),
            )
            for pool in element.iterfind('page_type')
        ),
        distances=distances.get(node, {}),
    )


def _distances(
    root: safexml.Element, nodes: list[safexml.Element]
) -> dict[int, dict[int, int]]:
    try:
        ids, values = _matrix(root, nodes)
    except (ValueError, OverflowError):
        raise errors.TopologyError('a NUMA distance is not a number') from None
    if len(values) != len(ids) ** 2:
        raise errors.TopologyError(
            f'{len(values)} NUMA distances do not fit {len(ids)} nodes'
        )
    size = len(ids)
    return {
        node: dict(zip(ids, values[i * size : (i + 1) * size], strict=True))
        for i, node in enumerate(ids)
    }


def _matrix(
    root: safexml.Element, nodes: list[safexml.Element]
) -> tuple[list[int], list[int]]:
    """Return the node ids, and the distances between them row by row."""

    def numbers(parent: safexml.Element, tag: str) -> list[int]:
        texts = (child.text or '' for child in parent.iterfind(tag))
        return [int(word) for text in texts for word in text.split()]

    for table in root.iterfind('distances2[@type="NUMANode"][@indexing="os"]'):
        if safexml.number(table, 'kind') & _MEANS_LATENCY:
            return numbers(table, 'indexes'), numbers(table, 'u64values')
    # Version 1 lists multiples of a base, with the nodes in document order.
    for table in root.iter('distances'):
        if safexml.number(table, 'nbobjs') == len(nodes):
            base = float(table.get('latency_base', ''))
            return [safexml.number(node, 'os_index') for node in nodes], [
                math.floor(float(each.get('value', '')) * base + 0.5)
                for each in table.iterfind('latency')
            ]
    return [], []


def _generation(root: safexml.Element) -> generations.Generation | None:
    infos = {e.get('name'): e.get('value', '') for e in root.iter('info')}
    return generations.from_cpuid(
        infos.get('CPUVendor', ''),
        infos.get('CPUFamilyNumber', ''),
        infos.get('CPUModelNumber', ''),
    )
