# SPDX-License-Identifier: Apache-2.0
"""How many more guests of one flavor a host would boot."""

import dataclasses

from nova_epyc.core.allocation import state
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.flavor.request import Cell
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.stock.placement import UNLIMITED_PROVIDERS
from nova_epyc.core.topology.cpuset import Mask

_UNLIMITED = 1 << 60


class FitCounter:
    """Counts for one request on many hosts, which share most of the work."""

    def __init__(self, request: Request) -> None:
        self._request = request
        # Cached, because best fit leaves many nodes with the same free CPUs.
        self._by_free_cpus: dict[tuple[Allocator, int, Mask], int] = {}
        self._by_nodes: dict[tuple[Allocator, object, int], int] = {}

    def count(self, ledger: Ledger) -> int:
        """Count the guests that would boot on a host, one after another."""
        request = self._request
        if ledger.never_fits(request):
            return 0
        most = ledger.provider_tree.room_for(request.needs)
        takes_devices = bool(ledger.devices and request.device_requests)
        if not (request.cells or takes_devices):
            return most
        if takes_devices or len(request.splits[-1].cells) > 1 or request.mixed:
            uncounted = dataclasses.replace(
                ledger, provider_tree=UNLIMITED_PROVIDERS
            )
            return self._one_by_one(uncounted, most)
        # A pinned guest of one cell fills each node whatever the others hold,
        # and its CPUs do not depend on its memory.
        [cell] = request.cells
        fits = (
            min(self._by_cpus(ledger.allocator, node), _by_memory(node, cell))
            for node in ledger.nodes
        )
        return min(most, sum(fits))

    def _one_by_one(self, ledger: Ledger, most: int) -> int:
        key = ledger.allocator, (*ledger.nodes, ledger.devices), most
        if key not in self._by_nodes:
            count = 0
            while count < most and isinstance(
                answer := ledger.fit(self._request), Assignment
            ):
                ledger, count = ledger.take(answer), count + 1
            self._by_nodes[key] = count
        return self._by_nodes[key]

    def _by_cpus(self, allocator: Allocator, node: state.NodeState) -> int:
        known, free = self._by_free_cpus, node.free
        size = max(self._request.cells[0].page_size or 0, 1)
        pools = (state.Pool(size, _UNLIMITED, _UNLIMITED),) * 2
        path = []
        while (key := (allocator, node.id, free)) not in known:
            roomy = state.NodeState(node.id, free, free, 0, pools=pools)
            answer = Ledger(allocator, (roomy,)).fit(self._request)
            if isinstance(answer, Assignment):
                path.append(key)
                free &= ~answer.owned
            else:
                known[key] = 0
        count = known[key]
        for earlier in reversed(path):
            known[earlier] = count = count + 1
        return count


def _by_memory(node: state.NodeState, cell: Cell) -> int:
    if not node.pools and not cell.page_size:
        room = node.memory_mib - node.memory_used_mib
        return max(room, 0) // cell.memory_mib
    kib = cell.memory_mib * 1024
    return sum(
        max(pool.free, 0) // (kib // pool.size_kib)
        for pool in node.eligible_pools(cell.page_size)
        if kib % pool.size_kib == 0
    )
