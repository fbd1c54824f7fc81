# SPDX-License-Identifier: Apache-2.0
"""A model of Nova's own NUMA fit, for flavors without L3 pinning.

A snapshot may be read where Nova is not installed, so this follows Nova's
arithmetic. The nodes that it picks are Nova's. The CPUs only stand in for
Nova's: their number is right, but not which they are.
"""

from collections.abc import Mapping, Sequence
import itertools

from nova_epyc.core.allocation import matching
from nova_epyc.core.allocation import state
from nova_epyc.core.allocation.cells import Affinity
from nova_epyc.core.allocation.refusals import WRONG_NODES
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.request import Cell
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask


def fit(
    host_map: hostmap.HostMap,
    nodes: Sequence[state.NodeState],
    request: Request,
    affinity: Affinity | None = None,
) -> Assignment | Refusal:
    """Return the nodes that Nova would give a guest, or why it would not."""
    answer = _fit(host_map, nodes, request, affinity.spare if affinity else {})
    if not (affinity and affinity.required) or isinstance(answer, Refusal):
        return answer
    for rule in filter(None, (affinity.preferred, affinity.required)):
        if rule.accepts(frozenset(answer.nodes)):
            return answer
        for some in itertools.combinations(nodes, len(request.cells)):
            if rule.accepts(frozenset(node.id for node in some)):
                other = _fit(host_map, some, request, {})
                if isinstance(other, Assignment):
                    return other
    return WRONG_NODES


def _fit(
    host_map: hostmap.HostMap,
    nodes: Sequence[state.NodeState],
    request: Request,
    spare: Mapping[int, int],
) -> Assignment | Refusal:
    cells = request.cells
    if len(nodes) < len(cells):
        return Refusal(
            Code.NODES,
            f'needs {len(cells)} NUMA nodes; this host has {len(nodes)}',
        )
    counts = [cell.pinned.bit_count() for cell in cells]
    if request.numa.isolate_emulator:
        counts[0] += 1
    # Under this policy Nova takes whole cores alone.
    whole = host_map.host if request.numa.thread_policy == 'require' else None
    usable = [_usable(whole, node) for node in nodes]
    order = _node_order(nodes, request, spare, pack=host_map.nova_packs_nodes)
    rows: list[matching.Row] = [
        [
            rank
            if usable[n].bit_count() >= count and _has_room(nodes[n], cell)
            else None
            for rank, n in enumerate(order)
        ]
        for cell, count in zip(cells, counts, strict=True)
    ]
    ranks = _first_permutation(rows)
    if ranks is None:
        return _refusal(nodes, usable, cells[0], counts[0], len(cells))

    placed = []
    for cell, count, rank in zip(cells, counts, ranks, strict=True):
        node = nodes[order[rank]]
        cpus = _take(whole, usable[order[rank]], count)
        vcpus = cpuset.members(cell.pinned)
        placed.append(
            AssignedCell(
                node.id,
                cell.vcpus,
                cell.memory_mib,
                dict(zip(vcpus, cpus, strict=False)),
                cpuset.of(cpus[len(vcpus) :]),
                node.page_size_for(cell) if cell.page_size else None,
            )
        )
    return Assignment(
        tuple(placed), request.needs, request.numa.isolate_emulator
    )


def _node_order(
    nodes: Sequence[state.NodeState],
    request: Request,
    spare: Mapping[int, int],
    *,
    pack: bool,
) -> list[int]:
    """Return the nodes' positions, in the order that Nova tries them."""
    if len(nodes) == len(request.cells):
        return list(range(len(nodes)))

    pinned = bool(request.pinned_vcpus)
    keys = [
        (spare.get(node.id, 0), node.nova_order(pack=pack, pinned=pinned))
        for node in nodes
    ]
    return sorted(range(len(nodes)), key=keys.__getitem__)


def _first_permutation(rows: Sequence[matching.Row]) -> list[int] | None:
    """Return the first permutation of nodes that fits, as Nova does."""
    if not rows:
        return []
    # An earlier cell's choice outranks those of all later cells.
    return matching.assign(
        [
            [None if r is None else r * len(row) ** later for r in row]
            for later, row in zip(range(len(rows))[::-1], rows, strict=True)
        ]
    )


def _usable(whole: model.Host | None, node: state.NodeState) -> Mask:
    if whole is None:
        return node.free
    return cpuset.union(c for c in whole.cores if c & node.free == c)


def _take(whole: model.Host | None, usable: Mask, count: int) -> list[int]:
    if whole is not None:
        cores = (core for core in whole.cores if core & usable)
        return [cpu for core in cores for cpu in cpuset.members(core)][:count]
    cpus = []
    for _ in range(count):
        cpus.append(cpuset.lowest(usable))
        usable &= usable - 1
    return cpus


def _has_room(node: state.NodeState, cell: Cell) -> bool:
    if cell.pinned != cell.vcpus and not node.has_shared_room(cell):
        return False
    if cell.pinned or cell.page_size:
        return node.page_size_for(cell) is not None
    # Only an unpinned guest with no page size may overcommit a node.
    if node.pools:
        small = node.pools[0]
        return cell.memory_mib * 1024 <= small.total * small.size_kib
    return cell.memory_mib <= node.memory_mib


def _refusal(
    nodes: Sequence[state.NodeState],
    usable: Sequence[Mask],
    cell: Cell,
    count: int,
    cells: int,
) -> Refusal:
    where = 'one node' if cells == 1 else f'each of {cells} nodes'
    have = []
    for node, free in zip(nodes, usable, strict=True):
        pools = node.eligible_pools(cell.page_size)
        mib = max((p.free * p.size_kib // 1024 for p in pools), default=0)
        cpus = free.bit_count() if count else node.shared_cpus
        have.append(f'node {node.id} has {cpus} and {mib} MiB')
    wanted = (
        f'{count} free dedicated CPUs'
        if count
        else f'room on {cell.vcpus.bit_count()} shared CPUs'
    )
    return Refusal(
        Code.CPUS_AND_MEMORY,
        f'needs {wanted} and {cell.memory_mib} MiB on {where}; '
        + ', '.join(have),
        0.5,
    )
