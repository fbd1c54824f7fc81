# SPDX-License-Identifier: Apache-2.0
"""Compares a guest's assignments on different hosts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nova_epyc.core.allocation import cells
from nova_epyc.core.allocation import planning
from nova_epyc.core.allocation import selection
from nova_epyc.core.allocation import state
from nova_epyc.core.allocation import units
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology.cpuset import Mask

# More KiB than any host has.
_UNLIMITED = 1 << 50


class Score(NamedTuple):
    """How well a host suits a guest. Lower is better, ``alignment`` first."""

    #: Whether the guest is beside free devices that it does not need. Then
    #: what the guest gets: its cells, the L3 domains that it spans needlessly,
    #: those that it spans at all, and the CPUs fenced. Without the needless
    #: ones, a guest split over two large domains would tie with one that fills
    #: two small.
    alignment: tuple[int, ...]
    #: What the host loses: under ``thread``, whole cores cut in half and CPUs
    #: left without memory. Then whole L3 domains, scarce huge pages, the rest
    #: of ``selection.damage``, and the CPUs left on the nodes.
    packing: tuple[int, ...]


def score(
    plan: planning.Plan,
    units_of: Mapping[int, units.NodeUnits],
    nodes: Sequence[state.NodeState],
    assignment: Assignment,
    affinity: cells.Affinity | None,
) -> Score:
    by_id = {node.id: node for node in nodes}
    pages = split = stranded = 0
    damage = []
    for cell in assignment.cells:
        node = by_id[cell.node]
        owned = assignment.owned & node.dedicated
        left = (node.free & ~owned).bit_count()
        damage.append(
            (*selection.damage(units_of[node.id], node.free, owned), left)
        )
        if assignment.level is Level.THREAD:
            split += _cores_split(units_of[node.id], node.free, owned)
            stranded += _stranded(node, cell, owned)
        if cell.page_size:
            pages += _scarce_pages_left(node, cell, owned)
    broken, *lesser = map(sum, zip(*damage, strict=True))
    span = assignment.span(plan.host)
    extra_l3_domains = max(span - plan.fewest_domains, 0)
    crowds = affinity is not None and any(
        node in affinity.spare for node in assignment.nodes
    )
    return Score(
        (
            crowds,
            len(assignment.cells),
            extra_l3_domains,
            span,
            assignment.fenced,
        ),
        (split, stranded, broken, pages, *lesser),
    )


def _cores_split(node: units.NodeUnits, free: Mask, owned: Mask) -> int:
    before, after = (units.lone_cpus(node, f) for f in (free, free & ~owned))
    return (after & ~before).bit_count()


def _stranded(node: state.NodeState, cell: AssignedCell, owned: Mask) -> int:
    """Count how many more of a node's free CPUs would lack memory.

    The count is negative where a guest with little memory uses such CPUs up.
    Packing by CPUs alone leaves the last free ones on nodes with no memory.
    """
    for pool in node.eligible_pools(cell.page_size):
        if pool.total:
            dedicated = node.dedicated.bit_count()
            pages = pool.free - cell.memory_mib * 1024 // pool.size_kib
            before, after = (
                max(cpus.bit_count() - free * dedicated // pool.total, 0)
                for cpus, free in (
                    (node.free, pool.free),
                    (node.free & ~owned, pages),
                )
            )
            return after - before
    return 0


def _scarce_pages_left(
    node: state.NodeState, cell: AssignedCell, owned: Mask
) -> int:
    """Return the KiB of huge pages left, if they would run out before CPUs.

    On such a node, the tightest fit of pages keeps room elsewhere for large
    guests. Where CPUs would run out first, the result is a large constant.
    """
    for pool in node.pools[1:]:
        if pool.size_kib == cell.page_size:
            pages = pool.free - cell.memory_mib * 1024 // pool.size_kib
            cpus = (node.free & ~owned).bit_count()
            if pages * node.dedicated.bit_count() < cpus * pool.total:
                return pages * pool.size_kib
    return _UNLIMITED
