# SPDX-License-Identifier: Apache-2.0
"""The units of a host's nodes, indexed for the allocator."""

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
import dataclasses
from typing import NamedTuple

from nova_epyc.core.guest import distances
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Ccx:
    """The part of an L3 domain that lies in one node."""

    cpus: Mask
    #: The cores that can hold vCPUs: not those with a thread offline.
    cores: tuple[Mask, ...]
    #: The CPUs of the domain's whole CCD.
    ccd: Mask
    #: Whether this is the whole domain. Nova can fence CPUs only in the node
    #: of the guest's cell, so no guest can own a unit that spans nodes.
    ownable: bool


class Size(NamedTuple):
    """The size of a unit. Units of one size differ only in where they are."""

    cores: int
    #: The cores of each L3 domain in the unit.
    ccx_cores: tuple[int, ...]
    cpus: int


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Unit:
    """A CCD or an L3 domain that a guest can own."""

    cpus: Mask
    ccxs: tuple[Ccx, ...]
    size: Size


class BySize(NamedTuple):
    """Some sizes, largest first, and the units of each."""

    sizes: tuple[Size, ...]
    units: Sequence[Sequence[Unit]]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class NodeUnits:
    threads: int
    ccxs: tuple[Ccx, ...]
    whole_ccxs: tuple[Unit, ...]
    whole_ccds: tuple[Unit, ...]
    ccxs_by_size: BySize
    ccds_by_size: BySize
    #: The CPUs of each core, in order.
    cpus_of: Mapping[Mask, tuple[int, ...]]
    #: The lowest CPU of each core, keyed by the offsets of its other threads.
    #: Linux's numbering gives one entry.
    siblings: Mapping[tuple[int, ...], Mask]
    #: Equal for nodes that differ only in the numbers of their CPUs.
    layout: Hashable


def index(host: model.Host) -> Mapping[int, NodeUnits]:
    """Return the units of each node, in order of their lowest CPUs."""
    threads = host.threads_per_core
    cpus_of = {core: tuple(cpuset.members(core)) for core in host.cores}
    full = [core for core in host.cores if core.bit_count() == threads]
    nodes = {}
    for node in host.nodes:
        ccxs = tuple(
            Ccx(
                cpus=cpus,
                cores=tuple(core for core in full if core & cpus),
                ccd=host.ccds[domain.ccd],
                ownable=cpus == domain.cpus,
            )
            for domain in host.l3_domains
            if (cpus := domain.cpus & node.cpus)
        )
        siblings: dict[tuple[int, ...], Mask] = collections.defaultdict(int)
        for first, *others in (cpus_of[c] for ccx in ccxs for c in ccx.cores):
            siblings[tuple(cpu - first for cpu in others)] |= 1 << first
        whole_ccxs = tuple(_unit([ccx]) for ccx in ccxs if ccx.ownable)
        whole_ccds = tuple(
            _unit([ccx for ccx in ccxs if ccx.ccd == ccd])
            for ccd in host.ccds
            if not ccd & ~node.cpus
        )
        nodes[node.id] = NodeUnits(
            threads=threads,
            ccxs=ccxs,
            whole_ccxs=whole_ccxs,
            whole_ccds=whole_ccds,
            ccxs_by_size=_by_size(whole_ccxs),
            ccds_by_size=_by_size(whole_ccds),
            cpus_of=cpus_of,
            siblings=dict(siblings),
            layout=_layout(ccxs, node.cpus),
        )
    return nodes


def _layout(ccxs: Sequence[Ccx], node: Mask) -> Hashable:
    ccds = [ccx.ccd for ccx in ccxs]
    return tuple(
        (
            ccx.cpus.bit_count(),
            len(ccx.cores),
            ccx.ownable,
            ccds.index(ccx.ccd),
            not ccx.ccd & ~node,
        )
        for ccx in ccxs
    )


def _unit(ccxs: list[Ccx]) -> Unit:
    cpus = cpuset.union(ccx.cpus for ccx in ccxs)
    cores = tuple(sorted(len(ccx.cores) for ccx in ccxs))
    return Unit(cpus, tuple(ccxs), Size(sum(cores), cores, cpus.bit_count()))


def _by_size(units: Sequence[Unit]) -> BySize:
    sizes = sorted({u.size for u in units if u.size.cores}, reverse=True)
    return BySize(
        tuple(sizes), [[u for u in units if u.size == size] for size in sizes]
    )


def node_distances(
    host_map: hostmap.HostMap, nodes: tuple[int, ...]
) -> distances.Table:
    """Return the distances between nodes, all equal if the host gives none."""
    known = host_map.host and distances.table(host_map.host, nodes)
    return known or tuple(
        tuple(10 if a == b else 20 for b in nodes) for a in nodes
    )


def free_units(units: Iterable[Unit], free: Mask) -> list[Unit]:
    return [unit for unit in units if unit.cpus & free == unit.cpus]


def free_cores(ccx: Ccx, free: Mask) -> tuple[Mask, ...]:
    if ccx.cpus & free == ccx.cpus:
        return ccx.cores
    return tuple([core for core in ccx.cores if core & free == core])


def first_cpus_of_free_cores(node: NodeUnits, free: Mask) -> Mask:
    """Return the lowest CPU of every free core, without visiting each."""
    found = 0
    for offsets, firsts in node.siblings.items():
        firsts &= free
        for offset in offsets:
            firsts &= free >> offset
        found |= firsts
    return found


def lone_cpus(node: NodeUnits, free: Mask) -> Mask:
    """Return the free CPUs whose cores are not wholly free."""
    found = first_cpus_of_free_cores(node, free)
    for offsets, firsts in node.siblings.items():
        for offset in (0, *offsets):
            free &= ~((found & firsts) << offset)
    return free
