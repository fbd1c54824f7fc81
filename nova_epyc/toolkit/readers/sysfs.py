# SPDX-License-Identifier: Apache-2.0
"""Reads Linux's sysfs. ``/proc/cpuinfo`` fills what a copy lacks."""

import collections
from collections.abc import Mapping
import re

from nova_epyc import errors
from nova_epyc.core.topology import builder
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.readers import trees

CPUS = f'{trees.SYSTEM}/cpu'
NODES = f'{trees.SYSTEM}/node'

_AMD_ALIAS = re.compile(r'x86,ven0002fam([0-9A-F]{4})mod([0-9A-F]{4})')
_CPUINFO = re.compile(
    r'^(processor|vendor_id|cpu family|model|physical id|core id)[ \t]*: '
    r'*(\S+)',
    re.MULTILINE,
)


def read(tree: trees.Tree) -> model.Host:
    """Make a host from a machine's files."""
    cpuinfo = _cpuinfo(tree)
    online = _online(tree)
    nodes = _nodes(tree)
    node_of: dict[int, int] = {}
    for node in nodes:
        for cpu in cpuset.members(node.cpus):
            if node_of.setdefault(cpu, node.id) != node.id:
                raise errors.TopologyError(f'CPU {cpu} is in two NUMA nodes')
    node_ids = {node.id for node in nodes} or {0}

    core_ids = {
        cpu: (info.get('physical id'), info['core id'])
        for cpu, info in cpuinfo.items()
        if 'core id' in info
    }
    cores: dict[object, Mask] = collections.defaultdict(int)
    for cpu, core in core_ids.items():
        cores[core] |= 1 << cpu

    cpus = []
    for cpu in online:
        path = f'{CPUS}/cpu{cpu}/topology'
        socket = _number(tree, f'{path}/physical_package_id')
        if socket is None:
            socket = _to_number(
                cpuinfo.get(cpu, {}).get('physical id'), 'proc/cpuinfo'
            )
        siblings = _cpus(
            tree, f'{path}/thread_siblings_list', f'{path}/thread_siblings'
        ) or cores.get(core_ids.get(cpu))
        if socket is None or siblings is None:
            raise errors.TopologyError(
                f'CPU {cpu} is online, but neither {path} nor proc/cpuinfo '
                f'gives its socket and core; is the copy incomplete?'
            )
        cpus.append(
            builder.Cpu(
                id=cpu,
                # Some hypervisors leave it at -1.
                socket=max(socket, 0),
                node=(
                    node_of[cpu]
                    if cpu in node_of
                    else builder.only_node(cpu, node_ids)
                ),
                siblings=siblings,
                die=_number(tree, f'{path}/die_id'),
            )
        )

    cache_ids = dict(_l3(tree, cpu) for cpu in online)
    return builder.build(
        cpus,
        cache_ids.keys(),
        nodes,
        _generation(tree, next(iter(cpuinfo.values()), {})),
        cache_ids=cache_ids,
        present=_cpus(tree, f'{CPUS}/present')
        or cpuset.of(map(cpuset.check_cpu, tree.numbered(CPUS, 'cpu'))),
    )


def _generation(
    tree: trees.Tree, cpuinfo: Mapping[str, str]
) -> generations.Generation | None:
    # tar stores /proc/cpuinfo as empty, since that is the size it claims.
    if alias := _AMD_ALIAS.search(tree.read(f'{CPUS}/modalias') or ''):
        return generations.identify(int(alias[1], 16), int(alias[2], 16))
    return generations.from_cpuid(
        *(cpuinfo.get(key, '') for key in ('vendor_id', 'cpu family', 'model'))
    )


def _to_number(text: str | None, path: str) -> int | None:
    if text is None:
        return None
    if not re.fullmatch(r'-?[0-9]{1,18}', text):
        raise errors.TopologyError(f'{path}: {text[:20]!r} is not a number')
    return int(text)


def _number(tree: trees.Tree, path: str) -> int | None:
    return _to_number(tree.read(path), path)


def _cpus(tree: trees.Tree, as_list: str, as_map: str = '') -> Mask | None:
    """Read CPUs from a cpulist file, or else from a mask file."""
    for path, parse in (as_list, cpuset.parse), (as_map, cpuset.from_hex):
        if path and (text := tree.read(path)) is not None:
            try:
                return parse(text)
            except errors.TopologyError as error:
                raise errors.TopologyError(f'{path}: {error}') from None
    return None


def _cpuinfo(tree: trees.Tree) -> dict[int, Mapping[str, str]]:
    found: dict[int, Mapping[str, str]] = {}
    info: dict[str, str] = {}
    for match in _CPUINFO.finditer(tree.read('proc/cpuinfo') or ''):
        if match[1] == 'processor':
            cpu = _to_number(match[2], 'proc/cpuinfo') or 0
            found[cpuset.check_cpu(cpu)] = info = {}
        info[match[1]] = match[2]
    return found


def _online(tree: trees.Tree) -> list[int]:
    if mask := _cpus(tree, f'{CPUS}/online'):
        return cpuset.members(mask)
    return [
        cpuset.check_cpu(cpu)
        for cpu in tree.numbered(CPUS, 'cpu')
        if tree.read(f'{CPUS}/cpu{cpu}/online') != '0'
    ]


def _l3(tree: trees.Tree, cpu: int) -> tuple[Mask, int | None]:
    """Return the CPUs that share a CPU's L3 cache, and the cache's id."""
    caches = f'{CPUS}/cpu{cpu}/cache'
    for index in reversed(tree.numbered(caches, 'index')):
        path = f'{caches}/index{index}'
        # x86 lists L1d, L1i, L2 and L3, so the index will do for a level.
        if (_number(tree, f'{path}/level') or index) == 3:
            shared = f'{path}/shared_cpu'
            cpus = _cpus(tree, f'{shared}_list', f'{shared}_map')
            return cpus or 0, _number(tree, f'{path}/id')
    return 0, None


def _nodes(tree: trees.Tree) -> list[model.Node]:
    ids = tree.numbered(NODES, 'node')
    builder.check_node_count(len(ids))
    for node in cpuset.members(_cpus(tree, f'{NODES}/online') or 0):
        if node not in ids:
            raise errors.TopologyError(
                f'node {node} is online, but {NODES}/node{node} is missing; '
                f'is the copy incomplete?'
            )
    return [_node(tree, node, ids) for node in ids]


def _node(tree: trees.Tree, node: int, ids: list[int]) -> model.Node:
    path = f'{NODES}/node{node}'
    total = re.search(
        r'MemTotal: *([0-9]{1,18})', tree.read(f'{path}/meminfo') or ''
    )
    memory = int(total[1]) if total else 0
    pools = [
        model.PagePool(
            int(size[1]),
            _number(tree, f'{path}/hugepages/{size[0]}/nr_hugepages') or 0,
        )
        for name in tree.names(f'{path}/hugepages')
        if (size := re.fullmatch(r'hugepages-([0-9]{1,18})kB', name))
    ]
    if memory:
        huge = sum(pool.size_kib * pool.total for pool in pools)
        pools.append(model.PagePool(4, max(memory - huge, 0) // 4))
    words = (tree.read(f'{path}/distance') or '').split(maxsplit=len(ids))
    distances = [_to_number(word, f'{path}/distance') or 0 for word in words]
    return model.Node(
        id=node,
        cpus=_cpus(tree, f'{path}/cpulist', f'{path}/cpumap') or 0,
        memory_kib=memory,
        pages=tuple(sorted(pools, key=lambda pool: pool.size_kib)),
        # The row names no nodes, so a row of another length is of no use.
        distances=(
            dict(zip(ids, distances, strict=True))
            if len(distances) == len(ids)
            else {}
        ),
    )
