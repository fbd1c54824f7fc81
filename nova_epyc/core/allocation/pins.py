# SPDX-License-Identifier: Apache-2.0
"""Lays a guest's vCPUs on the cores that were selected for it."""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import NamedTuple

from nova_epyc.core.allocation import selection
from nova_epyc.core.allocation import units
from nova_epyc.core.allocation.planning import Attempt
from nova_epyc.core.allocation.planning import Plan
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import cpuset

#: How many vCPUs go in each core group of a selection.
Counts = list[int]
Groups = Sequence[selection.Cores]


class Taken(NamedTuple):
    """What one cell takes of its node."""

    node: int
    owned: cpuset.Mask
    core_groups: tuple[selection.Cores, ...]
    page_size: int | None


def lay_out(
    units_of: Mapping[int, units.NodeUnits],
    plan: Plan,
    attempt: Attempt,
    taken: tuple[Taken, ...],
) -> Assignment | Refusal:
    """Pin each cell's vCPUs to the CPUs that it took, and fence the rest."""
    request = plan.request
    if refusal := _too_large_a_fence(request, taken):
        return refusal
    ordered: list[list[int]] | None
    if attempt.level is Level.THREAD:
        ordered = [_pairs_first(units_of[t.node], t.owned) for t in taken]
    else:
        ordered = _in_dies(units_of, plan, attempt, taken)
    if ordered is None:
        return Refusal(
            Code.RUNNING_SHAPE,
            'needs a core for its emulator thread; its running dies would '
            'leave none',
        )
    assigned = []
    for cell, each, cpus in zip(request.cells, taken, ordered, strict=True):
        pins = dict(zip(cpuset.members(cell.pinned), cpus, strict=False))
        assigned.append(
            AssignedCell(
                each.node,
                cell.vcpus,
                cell.memory_mib,
                pins,
                each.owned & ~cpuset.of(pins.values()),
                each.page_size,
            )
        )
    return Assignment(
        tuple(assigned),
        request.needs,
        request.numa.isolate_emulator,
        attempt.level,
    )


def _pairs_first(node: units.NodeUnits, owned: cpuset.Mask) -> list[int]:
    """Order CPUs as whole cores, siblings adjacent, and then lone CPUs."""
    cores = [c for ccx in node.ccxs for c in units.free_cores(ccx, owned)]
    paired = [cpu for core in cores for cpu in node.cpus_of[core]]
    return paired + cpuset.members(owned & ~sum(cores))


def _in_dies(
    units_of: Mapping[int, units.NodeUnits],
    plan: Plan,
    attempt: Attempt,
    taken: Sequence[Taken],
) -> list[list[int]] | None:
    """Order each cell's CPUs so that the largest possible dies are true."""
    groups_of = [each.core_groups for each in taken]
    allotted = _allot(plan.request, groups_of, plan.per_core, attempt.dies)
    if allotted is None:
        return None
    return [
        _cpus(units_of[each.node], each.core_groups, counts, plan.per_core)
        for each, counts in zip(taken, allotted, strict=True)
    ]


def _too_large_a_fence(
    request: Request, taken: Sequence[Taken]
) -> Refusal | None:
    allowed = request.spec.max_fenced
    used = request.pinned_vcpus + request.numa.isolate_emulator
    fenced = sum(each.owned.bit_count() for each in taken) - used
    if allowed is None or fenced <= allowed:
        return None
    return Refusal(
        Code.MAX_FENCED,
        f'would fence {fenced} CPUs; hw:l3_max_fenced allows {allowed}',
    )


def _allot(
    request: Request,
    groups_of: Sequence[Groups],
    per_core: int,
    dies: Sequence[int],
) -> list[Counts] | None:
    """Divide each cell's vCPUs among its core groups, in whole dies.

    :param dies: The die sizes to try, in vCPUs, best first.
    """
    for die in dies:
        cells = []
        for cell, core_groups in zip(request.cells, groups_of, strict=True):
            left = cell.pinned.bit_count()
            slots = [len(group) * per_core for group in core_groups]
            counts = [0] * len(slots)
            for n in sorted(range(len(slots)), key=lambda n: -slots[n]):
                counts[n] = min(left, request.share or slots[n] // die * die)
                left -= counts[n]
            if left:
                break
            cells.append(counts)
        else:
            if not _leaves_emulator_no_core(
                request, groups_of[0], cells[0], per_core
            ):
                return cells
    return None


def _leaves_emulator_no_core(
    request: Request,
    core_groups: Groups,
    counts: Counts,
    per_core: int,
) -> bool:
    # Odd dies can leave half a core in every L3 domain, and no whole one.
    if not request.emulator_needs_core or request.share:
        return False
    used = sum(selection.cores_for(count, per_core) for count in counts)
    return used == sum(map(len, core_groups))


def _cpus(
    node: units.NodeUnits, core_groups: Groups, counts: Counts, per_core: int
) -> list[int]:
    """Return a CPU for each vCPU, core by core, with siblings adjacent."""
    cpus: list[int] = []
    for group, count in zip(core_groups, counts, strict=True):
        slots = [
            cpu for core in group for cpu in node.cpus_of[core][:per_core]
        ]
        cpus += slots[:count]
    return cpus


def repack(
    selector: selection.Selector,
    free: cpuset.Mask,
    cell: AssignedCell,
    *,
    may_share_core: bool,
) -> AssignedCell:
    """Move a plain pinned guest's cell to the best-fitting cores of its node.

    The cell is returned unchanged if whole cores cannot hold it.

    :param may_share_core: Whether an odd CPU may be beside another guest's.
    """
    node, count = selector.units, cell.owned.bit_count()
    lone = [
        cpu
        for ccx in node.ccxs
        for core in ccx.cores
        if core & free != core
        for cpu in cpuset.members(core & free)
    ][: count % node.threads if may_share_core else 0]
    rest = count - len(lone)
    cores = selection.cores_for(rest, node.threads)
    pick = selector.select(
        free, selection.Demand(Level.CORE, rest, node.threads, cores)
    )
    if pick is None:
        return cell
    cpus = [c for g in pick.core_groups for k in g for c in node.cpus_of[k]]
    cpus = cpus[:rest] + lone
    return dataclasses.replace(
        cell,
        pins=dict(zip(sorted(cell.pins), cpus, strict=False)),
        fence=cpuset.of(cpus[len(cell.pins) :]),
    )
