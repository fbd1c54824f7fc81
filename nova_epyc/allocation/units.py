# SPDX-License-Identifier: Apache-2.0
"""The units of a host's nodes, indexed for the allocator."""

from collections.abc import Mapping
import dataclasses
import functools

from nova_epyc.topology import cpuset
from nova_epyc.topology import model
from nova_epyc.topology.cpuset import Mask


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Ccx:
    """The part of an L3 domain that lies in one node."""

    cpus: Mask
    #: The cores that can hold vCPUs: not those with a thread offline.
    cores: tuple[Mask, ...]
    #: The CPUs of its whole CCD.
    ccd: Mask
    #: Whether it is the whole domain. Nova can fence CPUs only in the node
    #: of the guest's cell, so no guest can own a unit that spans nodes.
    ownable: bool


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Unit:
    """A CCD or an L3 domain that a guest can own."""

    cpus: Mask
    ccxs: tuple[Ccx, ...]
    cores: int


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class NodeUnits:
    threads: int
    ccxs: tuple[Ccx, ...]
    whole_ccxs: tuple[Unit, ...]
    whole_ccds: tuple[Unit, ...]
    #: The CPUs of each core, in order.
    cpus_of: Mapping[Mask, tuple[int, ...]]


@functools.lru_cache(maxsize=512)
def index(host: model.Host) -> Mapping[int, NodeUnits]:
    """The units of each node, in order of lowest CPU."""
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
        nodes[node.id] = NodeUnits(
            threads=threads,
            ccxs=ccxs,
            whole_ccxs=tuple(_unit([ccx]) for ccx in ccxs if ccx.ownable),
            whole_ccds=tuple(
                _unit([ccx for ccx in ccxs if ccx.ccd == ccd])
                for ccd in host.ccds
                if not ccd & ~node.cpus
            ),
            cpus_of=cpus_of,
        )
    return nodes


def _unit(ccxs: list[Ccx]) -> Unit:
    return Unit(
        cpus=cpuset.union(ccx.cpus for ccx in ccxs),
        ccxs=tuple(ccxs),
        cores=sum(len(ccx.cores) for ccx in ccxs),
    )


def free_units(units: tuple[Unit, ...], free: Mask) -> list[Unit]:
    return [unit for unit in units if unit.cpus & free == unit.cpus]


def free_cores(ccx: Ccx, free: Mask) -> list[Mask]:
    return [core for core in ccx.cores if core & free == core]
