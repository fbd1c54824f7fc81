# SPDX-License-Identifier: Apache-2.0
"""Chooses the CPUs of one node for one guest cell.

Every choice is a best fit: it uses the fewest units, fills broken ones before
it breaks whole ones, and leaves ties to the lowest CPU.
"""

import collections
from collections.abc import Iterator, Sequence
import functools
import itertools
import math
import operator
from typing import NamedTuple

from nova_epyc.core.allocation import units
from nova_epyc.core.allocation.units import Ccx
from nova_epyc.core.allocation.units import NodeUnits
from nova_epyc.core.allocation.units import Unit
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask

#: The cores that a cell has in one L3 domain.
Cores = tuple[Mask, ...]

_CACHE_SIZE = 1024


class Demand(NamedTuple):
    """What one cell needs."""

    level: Level
    vcpus: int
    per_core: int
    #: The cores for the vCPUs, and for an emulator thread in this cell.
    cores: int
    #: At ``thread``, the extra single CPUs, each on a different core.
    lone: int = 0
    #: vCPUs come in blocks of this size, each inside one L3 domain.
    die: int = 1
    #: The vCPUs in each L3 domain, where ``hw:l3_domains`` fixes that.
    share: int = 0
    #: Whether the cell must fill its units exactly, as under ``auto``.
    exact: bool = False
    #: Whether a small fence matters more than separate CCDs.
    limits_fence: bool = False


class Selection(NamedTuple):
    """The CPUs chosen for one cell on one node."""

    owned: Mask
    #: The cores for vCPUs, grouped by L3 domain. An emulator thread can also
    #: use the other owned CPUs. Empty at ``thread``, which has no choice.
    core_groups: tuple[Cores, ...]
    #: The L3 domains, or at ``ccd`` the CCDs, and the CPUs that are taken:
    #: whichever matters more comes first. At ``thread``, the L3 domains and
    #: the whole cores that are cut in half.
    price: tuple[int, int]
    #: The result of ``damage``; lower is a better fit.
    damage: tuple[int, ...]


def cores_for(vcpus: int, per_core: int) -> int:
    return -(-vcpus // per_core)


class Selector:
    """Selects CPUs on one node of one kind of host, and caches the answers."""

    def __init__(self, node: NodeUnits) -> None:
        self.units = node
        self._wholes = {
            Level.CCD: [unit.cpus for unit in node.whole_ccds],
            Level.CCX: [ccx.cpus for ccx in node.ccxs],
        }
        self._select = functools.lru_cache(_CACHE_SIZE)(
            functools.partial(_select, node)
        )

    def select(self, free: Mask, demand: Demand) -> Selection | None:
        """Return the best CPUs for a cell, or None if the node is too full."""
        if (wholes := self._wholes.get(demand.level)) is not None:
            # Hosts that have the same whole units free share one answer.
            offered, free = free, 0
            for unit in wholes:
                if unit & offered == unit:
                    free |= unit
        if free.bit_count() < demand.cores * self.units.threads:
            return None
        return self._select(free, demand)


def _select(node: NodeUnits, free: Mask, demand: Demand) -> Selection | None:
    if not (demand.cores or demand.lone):
        return Selection(0, (), (0, 0), damage(node, free, 0))
    if demand.level is Level.THREAD:
        return _take_threads(node, free, demand)
    if demand.share and demand.level is not Level.CCD:
        found = _take_domains(node, free, demand)
    elif demand.level is Level.CORE:
        found = _own_cores(node, free, demand.cores)
    else:
        found = _own_units(node, free, demand)
    if found is None:
        return None
    owned, core_groups, domains = found
    if len(core_groups) > 1:
        core_groups.sort(key=lambda group: cpuset.lowest(group[0]))
    size = owned.bit_count()
    # With a cap on the fence, the smallest one is the one that may pass.
    price = (size, domains) if demand.limits_fence else (domains, size)
    return Selection(
        owned, tuple(core_groups), price, damage(node, free, owned)
    )


_Found = tuple[Mask, list[Cores], int] | None


def damage(node: NodeUnits, free: Mask, owned: Mask) -> tuple[int, ...]:
    """Count what taking the ``owned`` CPUs does to a node's free units.

    Returns the whole L3 domains lost, the free CPUs left in the domains
    touched, and the whole CCDs lost.
    """
    ccxs = leftover = 0
    ccds = set()
    for ccx in node.ccxs:
        if ccx.cpus & owned:
            ccxs += ccx.cpus & free == ccx.cpus
            leftover += (ccx.cpus & free & ~owned).bit_count()
            if ccx.ccd & free == ccx.ccd:
                ccds.add(ccx.ccd)
    return ccxs, leftover, len(ccds)


def holds(size: units.Size, demand: Demand) -> int:
    """Count the vCPUs of a cell that a unit of this size has room for."""
    slots = [cores * demand.per_core for cores in size.ccx_cores]
    if demand.share:
        return sum(demand.share for each in slots if each >= demand.share)
    return sum(each - each % demand.die for each in slots)


def _fewest(
    sizes: Sequence[units.Size],
    offered: Sequence[int],
    demand: Demand,
    threads: int,
) -> list[int] | None:
    """Count the units to take of each size: the fewest, then the smallest."""

    held = [holds(size, demand) for size in sizes]
    if len(sizes) == 1 and held[0] and not demand.exact:
        # A node's units are nearly always of one size.
        count = _enough(demand.vcpus, demand.cores, held[0], sizes[0].cores)
        return [count] if count <= offered[0] else None
    cpus = [size.cpus for size in sizes]
    mixes = [
        (sum(counts), _total(counts, cpus), counts)
        for counts in _sufficient(sizes, held, offered, demand)
    ]
    if demand.exact:
        mixes = [mix for mix in mixes if mix[1] == demand.cores * threads]
    return min(mixes)[-1] if mixes else None


def _sufficient(
    sizes: Sequence[units.Size],
    held: Sequence[int],
    offered: Sequence[int],
    demand: Demand,
) -> Iterator[list[int]]:
    """Yield every mix of the smaller sizes, completed with the largest."""
    if not any(held):
        return
    cores = [size.cores for size in sizes]
    largest = held.index(max(held))
    choices = [range(most + 1) for most in offered]
    choices[largest] = range(1)
    for counts in map(list, itertools.product(*choices)):
        counts[largest] = _enough(
            demand.vcpus - _total(counts, held),
            demand.cores - _total(counts, cores),
            held[largest],
            cores[largest],
        )
        if counts[largest] <= offered[largest]:
            yield counts


def _enough(vcpus: int, cores: int, vcpus_each: int, cores_each: int) -> int:
    """Count the units of one size that hold so many vCPUs and cores."""
    return max(0, math.ceil(vcpus / vcpus_each), math.ceil(cores / cores_each))


def _total(counts: Sequence[int], each: Sequence[int]) -> int:
    return sum(map(operator.mul, counts, each))


def _own_units(node: NodeUnits, free: Mask, demand: Demand) -> _Found:
    ccds = demand.level is Level.CCD
    sizes, alike = node.ccds_by_size if ccds else node.ccxs_by_size
    offered = [units.free_units(each, free) for each in alike]
    counts = _fewest(sizes, list(map(len, offered)), demand, node.threads)
    if counts is None:
        return None
    owned = 0
    core_groups: list[Cores] = []
    for each, count in zip(offered, counts, strict=True):
        no_choice = ccds or count == len(each)
        for unit in each[:count] if no_choice else _by_ccd(each, count, free):
            owned |= unit.cpus
            for ccx in unit.ccxs:
                if len(ccx.cores) * demand.per_core >= (demand.share or 1):
                    core_groups.append(ccx.cores)
    return owned, core_groups, sum(counts)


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


def _partly_used_first(ccx: Ccx, free: Mask) -> tuple[bool, bool]:
    """Sort partly used L3 domains first, then those in partly used CCDs."""
    return ccx.cpus & free == ccx.cpus, ccx.ccd & free == ccx.ccd


def _own_cores(node: NodeUnits, free: Mask, needed: int) -> _Found:
    firsts = units.first_cpus_of_free_cores(node, free)
    if firsts.bit_count() < needed:
        return None
    counts = [(ccx.cpus & firsts).bit_count() for ccx in node.ccxs]
    if max(counts) >= needed:
        chosen = [_fullest_with_room(node, free, counts, needed)]
    else:
        chosen = _fewest_domains(node, free, counts, needed)
    core_groups: list[Cores] = []
    for ccx in chosen:
        core_groups.append(units.free_cores(ccx, free)[:needed])
        needed -= len(core_groups[-1])
    return sum(map(sum, core_groups)), core_groups, len(core_groups)


def _fullest_with_room(
    node: NodeUnits, free: Mask, counts: list[int], needed: int
) -> Ccx:
    """Return the fullest L3 domain that has the needed cores.

    :param counts: The free cores of each L3 domain.
    """
    least = min([count for count in counts if count >= needed])
    tied = [node.ccxs[n] for n, count in enumerate(counts) if count == least]
    return min(tied, key=lambda ccx: _partly_used_first(ccx, free))


def _fewest_domains(
    node: NodeUnits, free: Mask, counts: list[int], needed: int
) -> list[Ccx]:
    fullest_first = sorted(
        (n for n, count in enumerate(counts) if count),
        key=lambda n: (counts[n], _partly_used_first(node.ccxs[n], free)),
    )
    chosen = _best_fit([counts[n] for n in fullest_first], needed)
    return [node.ccxs[fullest_first[each]] for each in chosen]


def _take_threads(
    node: NodeUnits, free: Mask, demand: Demand
) -> Selection | None:
    """Select single CPUs: in the fewest L3 domains, splitting fewest cores."""
    halves = units.lone_cpus(node, free)
    # Within one L3 domain any half-used core is as good as another.
    offered = [
        cpu
        for ccx in node.ccxs
        for cpu in cpuset.members(ccx.cpus & halves)[: demand.lone]
    ]
    found = []
    for count in range(demand.lone + 1):
        for lone in map(cpuset.of, itertools.combinations(offered, count)):
            if owned := _threads_with(node, free, demand, lone):
                span = sum(bool(ccx.cpus & owned) for ccx in node.ccxs)
                price = span, demand.lone - count
                found.append((price, damage(node, free, owned), owned))
    if not found:
        return None
    price, lost, owned = min(found)
    return Selection(owned, (), price, lost)


def _threads_with(
    node: NodeUnits, free: Mask, demand: Demand, lone: Mask
) -> Mask | None:
    """Return these lone CPUs and enough whole cores, those nearby first."""
    needed = demand.cores + demand.lone - lone.bit_count()
    beside = [ccx for ccx in node.ccxs if ccx.cpus & lone]
    cores = [c for ccx in beside for c in units.free_cores(ccx, free)][:needed]
    if len(cores) < needed:
        found = _own_cores(node, free & ~sum(cores), needed - len(cores))
        if found is None:
            return None
        cores += itertools.chain(*found[1])
    split = map(cpuset.lowest, cores[demand.cores :])
    return lone | sum(cores[: demand.cores]) | cpuset.of(split)


def _best_fit(sizes: list[int], needed: int) -> list[int]:
    """Index the fewest ascending sizes that hold a need, largest first."""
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
        chosen.append(floor)
        floor += 1
    return sorted(chosen, key=sizes.__getitem__, reverse=True)


def _take_domains(node: NodeUnits, free: Mask, demand: Demand) -> _Found:
    """Take room for ``demand.share`` vCPUs in each of several L3 domains."""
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
        offered,
        key=lambda ccx: (_partly_used_first(ccx, free), len(offered[ccx])),
    )
    seen: collections.Counter[Mask] = collections.Counter()
    rank = {}
    for ccx in best_first:
        if len(offered[ccx]) >= each:
            size = ccx.cpus.bit_count() if whole and demand.limits_fence else 0
            rank[ccx] = size, seen[ccx.ccd]
            seen[ccx.ccd] += 1
    ranked = sorted(rank, key=rank.__getitem__)
    if len(ranked) < count:
        return None
    chosen = ranked[:count]

    emulator = 0
    if demand.cores > count * each:
        # The emulator's core goes beside the vCPUs, or else in another domain.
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
    core_groups: list[Cores] = [offered[ccx][:each] for ccx in chosen]
    taken = (
        (c.cpus for c in chosen) if whole else itertools.chain(*core_groups)
    )
    return cpuset.union(taken) | emulator, core_groups, count
