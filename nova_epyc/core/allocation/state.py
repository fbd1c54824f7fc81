# SPDX-License-Identifier: Apache-2.0
"""What is free on a host's NUMA nodes, as Nova accounts for it."""

from collections.abc import Sequence
from typing import NamedTuple

from nova_epyc.core.flavor.request import AnyPage
from nova_epyc.core.flavor.request import Cell
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask


class Pool(NamedTuple):
    """Pages of one size. Those reserved for the host are not counted."""

    size_kib: int
    total: int
    free: int


class NodeState(NamedTuple):
    id: int
    #: The node's part of ``cpu_dedicated_set``.
    dedicated: Mask
    #: The dedicated CPUs that are neither pinned nor fenced.
    free: Mask
    memory_mib: int
    memory_used_mib: int = 0
    #: The pools of pages, smallest size first.
    pools: Sequence[Pool] = ()
    #: The node's CPUs in ``cpu_shared_set``, and the vCPUs on them.
    shared_cpus: int = 0
    shared_used: int = 0
    #: The overcommit that bounds ``mixed`` guests. None is no bound.
    cpu_ratio: float | None = None
    ram_ratio: float | None = None

    def nova_order(
        self, *, pack: bool, pinned: bool = True
    ) -> tuple[int, int]:
        """Return the key by which Nova sorts nodes: by CPUs, then by memory.

        :param pack: Put the fullest node first, and not the emptiest.
        :param pinned: Whether the guest has dedicated CPUs.
        """
        cpus = self.free.bit_count() if pinned else -self.shared_used
        memory = self.memory_mib - self.memory_used_mib
        return (cpus, memory) if pack else (-cpus, -memory)

    def emptied(self) -> 'NodeState':
        """Return the same node with no guests."""
        return self._replace(
            free=self.dedicated,
            memory_used_mib=0,
            shared_used=0,
            pools=tuple(pool._replace(free=pool.total) for pool in self.pools),
        )

    def after(self, assignment: Assignment, guests: int = 1) -> 'NodeState':
        """Return the node after a guest arrives or, with -1, leaves."""
        node = self
        if owned := assignment.owned & self.dedicated:
            free = self.free & ~owned if guests > 0 else self.free | owned
            node = node._replace(free=free)
        for cell in assignment.cells:
            if cell.node == self.id:
                node = node._replace(
                    memory_used_mib=node.memory_used_mib
                    + guests * cell.memory_mib,
                    pools=node._less(guests * cell.memory_mib, cell.page_size),
                    shared_used=node.shared_used
                    + guests * cell.floating.bit_count(),
                )
        return node

    def _less(self, mib: int, page_size: int | None) -> tuple[Pool, ...]:
        size = page_size or (self.pools and self.pools[0].size_kib)
        return tuple(
            pool._replace(free=pool.free - mib * 1024 // pool.size_kib)
            if pool.size_kib == size
            else pool
            for pool in self.pools
        )

    def eligible_pools(self, page_size: int | None) -> Sequence[Pool]:
        """Return the pools that a cell may use, best first."""
        if not page_size or page_size == AnyPage.SMALL:
            return self.pools[:1]
        if page_size == AnyPage.LARGE:
            return self.pools[:0:-1]
        if page_size == AnyPage.ANY:
            return self.pools[::-1]
        return [pool for pool in self.pools if pool.size_kib == page_size]

    def page_size_for(self, cell: Cell) -> int | None:
        """Return the page size that would back a cell, or None if none can.

        The size is 0 on a node that reports no pages at all.
        """
        kib = cell.memory_mib * 1024
        pools = self.eligible_pools(cell.page_size)
        for size, _, free in pools:
            if kib <= free * size and not kib % size:
                return size
        if pools or cell.page_size:
            return None
        room = self.memory_mib - self.memory_used_mib
        return 0 if cell.memory_mib <= room else None

    def has_room(self, cell: Cell, *, mixed: bool) -> bool:
        """Say whether the node has a cell's memory and shared CPUs."""
        return self.page_size_for(cell) is not None and (
            not mixed or self.has_shared_room(cell)
        )

    def has_shared_room(self, cell: Cell) -> bool:
        """Say whether a cell's floating vCPUs are within Nova's limits."""
        floating = (cell.vcpus & ~cell.pinned).bit_count()
        if floating > self.shared_cpus:
            return False
        if self.cpu_ratio is None or self.ram_ratio is None:
            return True
        return (
            self.shared_used + floating <= self.shared_cpus * self.cpu_ratio
            and self.memory_used_mib + cell.memory_mib
            <= self.memory_mib * self.ram_ratio
        )


def idle(
    host: model.Host, dedicated: Mask, shared: Mask = 0
) -> tuple[NodeState, ...]:
    """Return the nodes of a host that has no guests."""
    return tuple(
        NodeState(
            id=node.id,
            dedicated=node.cpus & dedicated,
            free=node.cpus & dedicated,
            memory_mib=node.memory_kib // 1024,
            pools=tuple(
                sorted(Pool(p.size_kib, p.total, p.total) for p in node.pages)
            ),
            shared_cpus=(node.cpus & shared).bit_count(),
        )
        for node in host.nodes
    )
