# SPDX-License-Identifier: Apache-2.0
"""Checks what a reader found, and makes a ``Host`` of it."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
import dataclasses
import itertools

from nova_epyc import errors
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask

#: The most NUMA nodes that Linux can be built for.
MAX_NODES = 1024


@dataclasses.dataclass(frozen=True)
class Cpu:
    """One online CPU."""

    id: int
    socket: int
    node: int
    #: The threads of the CPU's core. ``build`` drops those that are offline.
    siblings: Mask
    #: The kernel's die id; None or negative where it is unknown.
    die: int | None = None


def build(
    cpus: Iterable[Cpu],
    l3_domains: Iterable[Mask],
    nodes: Iterable[model.Node] = (),
    generation: generations.Generation | None = None,
    ccx_per_ccd: int | None = None,
    cache_ids: Mapping[Mask, int | None] | None = None,
    present: Mask = 0,
) -> model.Host:
    """Check the CPUs, caches and nodes of a source, and return a host.

    :param l3_domains: The CPUs of each L3 cache. Repeats are harmless.
    :param nodes: Memory, pages and distances. Their CPUs come from ``cpus``.
    :param ccx_per_ccd: Overrides the grouping of L3 domains into CCDs.
    :param cache_ids: The system's id of each of ``l3_domains``.
    :param present: The CPUs that the source names, online or not.
    :raises TopologyError: if the facts contradict each other.
    """
    by_id: dict[int, Cpu] = {}
    for cpu in cpus:
        if by_id.setdefault(cpuset.check_cpu(cpu.id), cpu) is not cpu:
            raise errors.TopologyError(f'CPU {cpu.id} is listed twice')
    if not by_id:
        raise errors.TopologyError('no online CPU is listed')
    online = cpuset.of(by_id)

    cores = _disjoint(
        (cpu.siblings | 1 << cpu.id for cpu in by_id.values()), online, 'cores'
    )
    caches = _disjoint(l3_domains, online, 'L3 domains')
    if caches and (left := online & ~cpuset.union(caches)):
        raise errors.TopologyError(
            f'CPUs {cpuset.to_text(left)} are in no L3 domain, but others are'
        )

    socket_cpus: dict[int, Mask] = collections.defaultdict(int)
    node_cpus: dict[int, Mask] = collections.defaultdict(int)
    for cpu in by_id.values():
        socket_cpus[cpu.socket] |= 1 << cpu.id
        node_cpus[cpu.node] |= 1 << cpu.id
    _check_nested(cores, 'core', node_cpus.values(), 'NUMA node')
    _check_nested(cores, 'core', socket_cpus.values(), 'socket')
    if caches:
        _check_nested(cores, 'core', caches, 'L3 domain')
    _check_nested(caches, 'L3 domain', socket_cpus.values(), 'socket')

    described: dict[int, model.Node] = {}
    for node in nodes:
        if described.setdefault(node.id, node) is not node:
            raise errors.TopologyError(f'node {node.id} is listed twice')
    check_node_count(len({*described, *node_cpus}))

    members = {
        cache: [by_id[cpu] for cpu in cpuset.members(cache)]
        for cache in caches
    }
    ids = {mask & online: n for mask, n in (cache_ids or {}).items()}
    ccds, source = _group_ccds(members, ids, generation, ccx_per_ccd)
    ccds.sort(key=lambda group: cpuset.lowest(cpuset.union(group)))
    ccd_of = {cache: i for i, group in enumerate(ccds) for cache in group}
    return model.Host(
        sockets=tuple(model.Socket(*s) for s in sorted(socket_cpus.items())),
        nodes=tuple(
            dataclasses.replace(
                described.get(node, model.Node(node)), cpus=node_cpus[node]
            )
            for node in sorted({*described, *node_cpus})
        ),
        cores=tuple(cores),
        l3_domains=tuple(
            model.L3Domain(
                cpus=cache,
                socket=inside[0].socket,
                ccd=ccd_of[cache],
                nodes=tuple(sorted({cpu.node for cpu in inside})),
                cache_id=ids.get(cache),
            )
            for cache, inside in members.items()
        ),
        ccd_source=source,
        generation=generation,
        # Linux numbers CPUs without gaps.
        offline=(present | (1 << max(by_id)) - 1) & ~online,
    )


def regroup(
    host: model.Host,
    generation: generations.Generation | None = None,
    ccx_per_ccd: int | None = None,
) -> model.Host:
    """Return a host with its CCDs grouped by a generation or a count."""
    known = host.ccd_source is model.CcdSource.DIE_ID
    sockets = {c: s.id for s in host.sockets for c in cpuset.members(s.cpus)}
    return build(
        [
            Cpu(
                id=cpu,
                socket=sockets[cpu],
                node=node.id,
                siblings=host.core_of[cpu],
                die=host.l3_of[cpu].ccd if known else None,
            )
            for node in host.nodes
            for cpu in cpuset.members(node.cpus)
        ],
        [domain.cpus for domain in host.l3_domains],
        host.nodes,
        generation or host.generation,
        ccx_per_ccd,
        _cache_ids(host),
        host.offline,
    )


def _cache_ids(host: model.Host) -> dict[Mask, int | None]:
    """Return the id of each of a host's L3 domains, by its CPUs."""
    if any(domain.cache_id is not None for domain in host.l3_domains):
        return {domain.cpus: domain.cache_id for domain in host.l3_domains}
    # A host from a host map has no ids, but its CCDs keep their order.
    if len(host.ccds) == len(host.l3_domains):
        return {}
    by_ccd = sorted(host.l3_domains, key=lambda domain: domain.ccd)
    return {domain.cpus: place for place, domain in enumerate(by_ccd)}


def only_node(cpu: int, nodes: Collection[int]) -> int:
    """Return the only node, for a CPU that no node lists.

    :raises TopologyError: if there are several nodes.
    """
    if len(nodes) != 1:
        raise errors.TopologyError(f'CPU {cpu} is in no NUMA node')
    return next(iter(nodes))


def check_node_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise errors.TopologyError(
            f'{nodes} NUMA nodes are more than the limit of {MAX_NODES}'
        )


def _disjoint(masks: Iterable[Mask], online: Mask, what: str) -> list[Mask]:
    """Return the distinct online parts of masks, which must not overlap."""
    distinct = sorted({m & online for m in masks} - {0}, key=cpuset.lowest)
    seen = 0
    for mask in distinct:
        if mask & seen:
            raise errors.TopologyError(
                f'CPU {cpuset.lowest(mask & seen)} is in two {what}'
            )
        seen |= mask
    return distinct


def _check_nested(
    parts: Sequence[Mask], part: str, wholes: Iterable[Mask], whole: str
) -> None:
    """Raise TopologyError unless each part lies within one whole."""
    around = {cpu: mask for mask in wholes for cpu in cpuset.members(mask)}
    for mask in parts:
        if mask & ~around[cpuset.lowest(mask)]:
            raise errors.TopologyError(
                f'the {part} of CPUs {cpuset.to_text(mask)} is in more than '
                f'one {whole}'
            )


def _group_ccds(
    caches: dict[Mask, list[Cpu]],
    ids: Mapping[Mask, int | None],
    generation: generations.Generation | None,
    ccx_per_ccd: int | None,
) -> tuple[list[list[Mask]], model.CcdSource]:
    """Return the L3 domains of each CCD, and the source of the grouping."""
    sockets = _in_hardware_order(caches, ids)
    if ccx_per_ccd:
        groups = _by_neighbours(sockets, ccx_per_ccd)
        if groups is None:
            raise errors.TopologyError(
                f'ccx_per_ccd = {ccx_per_ccd} does not divide the number of '
                f'L3 domains in a socket'
            )
        return groups, model.CcdSource.OVERRIDE
    if groups := _by_die(caches):
        return groups, model.CcdSource.DIE_ID
    size = generation.l3s_per_ccd if generation else None
    if size and (groups := _by_neighbours(sockets, size)):
        return groups, model.CcdSource.GENERATION
    return [[cache] for cache in caches], model.CcdSource.ONE_L3_EACH


def _by_die(caches: dict[Mask, list[Cpu]]) -> list[list[Mask]] | None:
    """Group L3 domains by die id, or return None if the ids say nothing."""
    dies = collections.defaultdict(list)
    for cache, cpus in caches.items():
        die = cpus[0].die
        if die is None or die < 0 or any(cpu.die != die for cpu in cpus):
            return None
        dies[cpus[0].socket, die].append(cache)
    # Before Zen 4 and Linux 6.10, die_id merely repeats the socket.
    if len(dies) == len({socket for socket, _ in dies}):
        return None
    return list(dies.values())


def _in_hardware_order(
    caches: dict[Mask, list[Cpu]], ids: Mapping[Mask, int | None]
) -> list[list[Mask]]:
    """Return each socket's L3 domains, with those of one CCD together.

    Firmware may deal CPU numbers to the nodes or the CCDs in turn. Cache ids
    come from APIC ids, which follow the hardware.
    """
    node_of = {cache: cpus[0].node for cache, cpus in caches.items()}
    sockets = collections.defaultdict(list)
    for cache in sorted(caches, key=node_of.__getitem__):
        sockets[caches[cache][0].socket].append(cache)
    return [
        _by_id(inside, ids, node_of) or inside for inside in sockets.values()
    ]


def _by_id(
    caches: list[Mask],
    ids: Mapping[Mask, int | None],
    node_of: Mapping[Mask, int],
) -> list[Mask] | None:
    """Return L3 domains in the order of their ids.

    Return None if an id is missing or repeats, or the ids interleave nodes.
    """
    by_id = {n: cache for cache in caches if (n := ids.get(cache)) is not None}
    if len(by_id) < len(caches):
        return None
    ordered = [by_id[n] for n in sorted(by_id)]
    nodes = [node for node, _ in itertools.groupby(ordered, node_of.get)]
    return ordered if len(nodes) == len(set(nodes)) else None


def _by_neighbours(
    sockets: list[list[Mask]], size: int
) -> list[list[Mask]] | None:
    """Cut each socket's L3 domains into equal groups, or return None."""
    if any(len(inside) % size for inside in sockets):
        return None
    return [
        inside[first : first + size]
        for inside in sockets
        for first in range(0, len(inside), size)
    ]
