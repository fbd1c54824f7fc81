# SPDX-License-Identifier: Apache-2.0
"""The immutable model of a host. ``builder.build`` makes one."""

from collections.abc import Mapping, Set
import dataclasses
import enum
import functools

from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import generations
from nova_epyc.core.topology.cpuset import Mask


class CcdSource(enum.StrEnum):
    """Where the grouping of L3 domains into CCDs came from."""

    OVERRIDE = 'ccx_per_ccd'
    DIE_ID = 'die_id'
    GENERATION = 'generation'
    ONE_L3_EACH = 'one-l3-each'


@dataclasses.dataclass(frozen=True)
class PagePool:
    size_kib: int
    total: int


@dataclasses.dataclass(frozen=True)
class Node:
    """A NUMA node, which may lack CPUs or memory."""

    id: int
    cpus: Mask = 0
    memory_kib: int = 0
    pages: tuple[PagePool, ...] = ()
    #: The distance to each node, by id. Empty where the source gives none.
    distances: Mapping[int, int] = dataclasses.field(
        default_factory=dict, hash=False
    )

    @functools.cached_property
    def _members(self) -> frozenset[int]:
        return frozenset(cpuset.members(self.cpus))

    def subset(self, cpus: Set[int]) -> Mask:
        """Return the mask of some of the node's CPUs, quickly if most."""
        if len(cpus) == self.cpus.bit_count():
            return self.cpus
        return self.cpus ^ cpuset.of(self._members - cpus)


@dataclasses.dataclass(frozen=True)
class Socket:
    id: int
    cpus: Mask


@dataclasses.dataclass(frozen=True)
class L3Domain:
    """The CPUs that share one L3 cache: a CCX."""

    cpus: Mask
    socket: int
    #: An index into ``Host.ccds``.
    ccd: int
    #: The cache's NUMA nodes: one, except under Intel's SNC and the like.
    nodes: tuple[int, ...]
    #: The cache's id, if the source has it. Only the order of ids means
    #: anything: they can have gaps, and can repeat.
    cache_id: int | None = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True)
class Host:
    """A machine's online CPUs.

    Sockets and nodes are sorted by id; cores and L3 domains by lowest CPU.
    """

    sockets: tuple[Socket, ...]
    nodes: tuple[Node, ...]
    cores: tuple[Mask, ...]
    #: Empty where the source says nothing of L3.
    l3_domains: tuple[L3Domain, ...]
    ccd_source: CcdSource
    generation: generations.Generation | None
    #: CPUs that the source shows to exist, but whose place it cannot give.
    offline: Mask = dataclasses.field(default=0, compare=False)

    @functools.cached_property
    def cpus(self) -> Mask:
        return cpuset.union(self.cores)

    @functools.cached_property
    def threads_per_core(self) -> int:
        return max(core.bit_count() for core in self.cores)

    @functools.cached_property
    def ccds(self) -> tuple[Mask, ...]:
        masks: dict[int, Mask] = {}
        for domain in self.l3_domains:
            masks[domain.ccd] = masks.get(domain.ccd, 0) | domain.cpus
        return tuple(masks[index] for index in sorted(masks))

    @functools.cached_property
    def node_by_id(self) -> Mapping[int, Node]:
        return {node.id: node for node in self.nodes}

    @functools.cached_property
    def core_of(self) -> Mapping[int, Mask]:
        """Map each CPU to its core."""
        return {c: core for core in self.cores for c in cpuset.members(core)}

    @functools.cached_property
    def l3_of(self) -> Mapping[int, L3Domain]:
        """Map each CPU to its L3 domain."""
        return {
            cpu: domain
            for domain in self.l3_domains
            for cpu in cpuset.members(domain.cpus)
        }

    @functools.cached_property
    def nps(self) -> str | None:
        """Return the firmware's NUMA mode, or None if the nodes match none.

        The modes are ``0``, ``1``, ``2``, ``4`` and ``l3``.
        """
        nodes = [node.cpus for node in self.nodes if node.cpus]
        if len(nodes) == 1 and len(self.sockets) > 1:
            return '0'
        per_socket, uneven = divmod(len(nodes), len(self.sockets))
        if set(nodes) == {domain.cpus for domain in self.l3_domains} and (
            per_socket not in (1, 2, 4) or len(self.ccds) < len(nodes)
        ):
            return 'l3'
        if uneven or per_socket not in (1, 2, 4):
            return None
        return str(per_socket)
