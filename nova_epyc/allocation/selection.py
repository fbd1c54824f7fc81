# SPDX-License-Identifier: Apache-2.0
"""Chooses the CPUs of one node for one guest cell.

Every choice is a best fit: it uses the fewest units, fills broken ones before
it breaks whole ones, and leaves ties to the lowest CPU.
"""

import collections
from collections.abc import Sequence
import functools
import itertools
from typing import NamedTuple

from nova_epyc.allocation import units
from nova_epyc.allocation.units import Ccx
from nova_epyc.allocation.units import NodeUnits
from nova_epyc.allocation.units import Unit
from nova_epyc.allocation.vocabulary import Level
from nova_epyc.topology import cpuset
from nova_epyc.topology.cpuset import Mask

#: The cores that a cell has in one L3 domain.
Room = Sequence[Mask]


class Demand(NamedTuple):
    """What one cell needs."""

    level: Level
    vcpus: int
    per_core: int
    #: Enough for its vCPUs and, if it is isolated here, the emulator thread.
    cores: int
    #: vCPUs come in blocks of this size, each inside one L3 domain.
    die: int = 1
    #: The vCPUs in each L3 domain, where ``hw:l3_domains`` fixes that.
    share: int = 0
    #: It must fill its units: the upper rungs of ``auto``.
    exact: bool = False
    #: A small fence matters more than separate CCDs.
    frugal: bool = False


class Selection(NamedTuple):
    owned: Mask
    #: Where vCPUs may go. An emulator thread can also use the rest.
    rooms: tuple[Room, ...]
    #: How many L3 domains, or at ``ccd`` how many CCDs, it takes.
    spread: int
    #: The harm to the node's free space; lower is a better fit.
    damage: tuple[int, ...]


def cores_for(vcpus: int, per_core: int) -> int:
    return -(-vcpus // per_core)


@functools.lru_cache(maxsize=8192)
def select(node: NodeUnits, free: Mask, demand: Demand) -> Selection | None:
    """The best CPUs for a cell, or None if the node has no room for it."""
    if not demand.cores:
        return Selection(0, (), 0, damage(node, free, 0))
    if demand.level is Level.CCD:
        found = _own_ccds(node, free, demand)
    elif demand.share:
        found = _spread(node, free, demand)
    elif demand.level is Level.CCX:
        found = _own_ccxs(node, free, demand)
    else:
        found = _own_cores(node, free, demand.cores)
    if found is None:
        return None
    owned, rooms, spread = found
    rooms.sort(key=lambda room: cpuset.lowest(room[0]))
    return Selection(owned, tuple(rooms), spread, damage(node, free, owned))


_Found = tuple[Mask, list[Room], int] | None


def damage(node: NodeUnits, free: Mask, owned: Mask) -> tuple[int, ...]:
    """Whole L3 domains and CCDs lost, and the free CPUs left around them."""
    ccxs = leftover = 0
    ccds = set()
    for ccx in node.ccxs:
        if ccx.cpus & owned:
            ccxs += ccx.cpus & free == ccx.cpus
            leftover += (ccx.cpus & free & ~owned).bit_count()
            if ccx.ccd & free == ccx.ccd:
                ccds.add(ccx.ccd)
    return ccxs, leftover, len(ccds), (free & ~owned).bit_count()


def holds(unit: Unit, demand: Demand) -> int:
    """How many of the cell's vCPUs a unit has room for."""
    slots = [len(ccx.cores) * demand.per_core for ccx in unit.ccxs]
    if demand.share:
        return sum(demand.share for each in slots if each >= demand.share)
    return sum(each - each % demand.die for each in slots)


def _fewest(
    offered: list[Unit], demand: Demand, threads: int
) -> list[tuple[list[Unit], int]] | None:
    """How many units of each size to take: the fewest, then the smallest.

    A node's units are nearly always of one size, which leaves one candidate.
    """
    by_size = collections.defaultdict(list)
    for unit in offered:
        if unit.cores:
            size = holds(unit, demand), unit.cores, unit.cpus.bit_count()
            by_size[size].append(unit)
    if not by_size:
        return None
    sizes = sorted(by_size, reverse=True)
    (last_holds, last_cores, _), rest = sizes[0], sizes[1:]
    if not last_holds:
        return None
    best = None
    for counts in itertools.product(
        *(range(len(by_size[size]) + 1) for size in rest)
    ):
        vcpus, cores = demand.vcpus, demand.cores
        for count, size in zip(counts, rest, strict=True):
            vcpus -= count * size[0]
            cores -= count * size[1]
        needed = max(0, -(-vcpus // last_holds), -(-cores // last_cores))
        if needed > len(by_size[sizes[0]]):
            continue
        counts = (needed, *counts)
        cpus = sum(n * size[2] for n, size in zip(counts, sizes, strict=True))
        if demand.exact and cpus != demand.cores * threads:
            continue
        candidate = sum(counts), cpus, counts
        best = min(best or candidate, candidate)
    if best is None:
        return None
    return [(by_size[s], n) for s, n in zip(sizes, best[2], strict=True)]


def _owning(taken: list[Unit], demand: Demand) -> _Found:
    rooms: list[Room] = [
        ccx.cores
        for unit in taken
        for ccx in unit.ccxs
        if len(ccx.cores) * demand.per_core >= (demand.share or 1)
    ]
    return cpuset.union(unit.cpus for unit in taken), rooms, len(taken)


def _own_ccds(node: NodeUnits, free: Mask, demand: Demand) -> _Found:
    offered = units.free_units(node.whole_ccds, free)
    plan = _fewest(offered, demand, node.threads)
    if plan is None:
        return None
    return _owning([u for alike, n in plan for u in alike[:n]], demand)


def _own_ccxs(node: NodeUnits, free: Mask, demand: Demand) -> _Found:
    offered = units.free_units(node.whole_ccxs, free)
    plan = _fewest(offered, demand, node.threads)
    if plan is None:
        return None
    return _owning(
        [u for alike, n in plan for u in _by_ccd(alike, n, free)], demand
    )


def _by_ccd(offered: list[Unit], count: int, free: Mask) -> list[Unit]:
    """Take whole CCDs while they can be filled, then from broken ones."""
    groups = collections.defaultdict(list)
    for unit in offered:
        groups[unit.ccxs[0].ccd].append(unit)
    taken: list[Unit] = []

    def preference(ccd: Mask) -> tuple[int, int]:
        size, wanted = len(groups[ccd]), count - len(taken)
        if ccd & free == ccd:
            return (0 if size <= wanted else 2), 0
        return 1, abs(size - wanted)

    while len(taken) < count:
        ccd = min(groups, key=preference)
        taken += groups.pop(ccd)[: count - len(taken)]
    return taken


def _brokenness(ccx: Ccx, free: Mask) -> tuple[bool, bool]:
    """Sorts broken L3 domains first, then whole ones in broken CCDs."""
    return ccx.cpus & free == ccx.cpus, ccx.ccd & free == ccx.ccd


def _own_cores(node: NodeUnits, free: Mask, needed: int) -> _Found:
    offered = sorted(
        (
            (cores, ccx)
            for ccx in node.ccxs
            if ccx.cpus & free and (cores := units.free_cores(ccx, free))
        ),
        key=lambda each: (len(each[0]), _brokenness(each[1], free)),
    )
    sizes = [len(cores) for cores, _ in offered]
    if sum(sizes) < needed:
        return None
    count = next(n for n in itertools.count(1) if sum(sizes[-n:]) >= needed)
    # The first window that suffices has the smallest largest member, and so
    # spares whole domains. Then each member shrinks as far as it can.
    start = next(
        n for n in itertools.count() if sum(sizes[n : n + count]) >= needed
    )
    slack = sum(sizes[start : start + count]) - needed
    chosen = []
    floor = 0
    for position in range(start, start + count):
        while sizes[position] - sizes[floor] > slack:
            floor += 1
        slack -= sizes[position] - sizes[floor]
        chosen.append(offered[floor][0])
        floor += 1

    rooms: list[Room] = []
    for cores in sorted(chosen, key=len, reverse=True):
        rooms.append(cores[:needed])
        needed -= len(rooms[-1])
    return cpuset.union(itertools.chain(*rooms)), rooms, count


def _spread(node: NodeUnits, free: Mask, demand: Demand) -> _Found:
    """Take ``share`` vCPUs' worth of each of so many L3 domains."""
    whole = demand.level is Level.CCX
    count = demand.vcpus // demand.share
    each = cores_for(demand.share, demand.per_core)
    offered = {
        ccx: cores
        for ccx in node.ccxs
        if (not whole or (ccx.ownable and ccx.cpus & free == ccx.cpus))
        and (cores := units.free_cores(ccx, free))
    }
    best_first = sorted(
        offered, key=lambda ccx: (_brokenness(ccx, free), len(offered[ccx]))
    )
    seen: collections.Counter[Mask] = collections.Counter()
    rank = {}
    for ccx in best_first:
        if len(offered[ccx]) >= each:
            size = ccx.cpus.bit_count() if whole and demand.frugal else 0
            rank[ccx] = size, seen[ccx.ccd]
            seen[ccx.ccd] += 1
    ranked = sorted(rank, key=rank.__getitem__)
    if len(ranked) < count:
        return None
    chosen = ranked[:count]

    emulator = 0
    if demand.cores > count * each:
        # Its core goes beside the vCPUs if it can, or else in a domain more.
        roomy = next((c for c in ranked if len(offered[c]) > each), None)
        if roomy:
            if roomy not in chosen:
                chosen[-1] = roomy
            emulator = offered[roomy][each]
        elif others := [ccx for ccx in best_first if ccx not in chosen]:
            spare = min(others, key=lambda ccx: len(offered[ccx]))
            emulator = spare.cpus if whole else offered[spare][0]
        else:
            return None
    rooms: list[Room] = [offered[ccx][:each] for ccx in chosen]
    taken = (c.cpus for c in chosen) if whole else itertools.chain(*rooms)
    return cpuset.union(taken) | emulator, rooms, count
