# SPDX-License-Identifier: Apache-2.0
"""Chooses homes: the few L3 domains in which floating vCPUs may run.

libvirt's CPU sets are hard, so a home that is too narrow leaves a guest
waiting beside idle CPUs. A home therefore has a core for each CPU that its
guest has lately used, and spare domains as its node gets busier. Homes
overlap, and the kernel evens out short bursts by moving threads inside them.

Each pass takes the busiest guests first, and does the first of these that
applies:

1. Place a guest that has no home, or one that breaks the rules.
2. Relieve a guest that waits for CPU: move it if that ends the wait, else
   widen its home. Only here does a home leave its NUMA node.
3. Widen a home that its guest, or its node's load, has outgrown.
4. Narrow a home that has been wider than it needs for some minutes.
5. Trade a busy guest's most crowded domain for a much emptier one.
"""

import collections
from collections.abc import Sequence
import dataclasses
import math
import zlib

from nova_epyc.core.homes import crowding
from nova_epyc.core.homes.activity import Activity
from nova_epyc.core.homes.crowding import SharedDomain
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask

#: Seconds between passes.
INTERVAL = 10
#: The most changes to a guest's homes in any hour.
MOST_CHANGES = 20

_HOUR = 3600
# Narrowing and trading stop here, so that there are changes left for relief.
_MOST_BY_CHOICE = 12
# Seconds since the last change, before a guest is moved or narrowed.
_REST_TO_MOVE, _REST_TO_NARROW = 60, 300
# Seconds in which the usual load and the peak forget half of what they knew.
_USUAL_HALF_LIFE, _PEAK_HALF_LIFE = 300, 1800
# What a vCPU counts for beyond its load, so that idle guests spread out too.
_IDLE_VCPU = 0.05
# A guest waits if it loses this share of its demand, and this much of a CPU.
_WAIT_SHARE, _WAIT_CPUS = 0.05, 0.1
# Spare domains grow with a node's load, to this many at this load per core.
_SPARE, _BUSY_NODE = 1.75, 0.8
# The least by which a wait widens a home, where there is room.
_GROWTH = 1.5
# A home narrows only if it would do for this much more load.
_MARGIN = 1.15
# The least gain, in busy vCPUs for each core, that is worth a trade.
_WORTH_A_TRADE = 0.5
# Without figures for the wait, nothing would tell of a home that is too tight.
_UNMEASURED_DOMAINS = 3

_Domains = list[SharedDomain]


@dataclasses.dataclass(frozen=True)
class VcpuGroup:
    """The floating vCPUs of one cell, or of a guest that has no cells."""

    guest: str
    vcpus: int
    #: The CPUs that Nova gives these vCPUs.
    allowed: Mask
    #: The CPUs of the home, or 0 before the first one is chosen.
    home: Mask = 0
    #: The node of the first home, where the guest's memory is likely to be.
    node: int | None = None
    #: The activity in the last interval, or None before the first.
    activity: Activity | None = None
    #: The demand for CPU, as a slow average and as a slowly fading peak.
    usual: float = 0
    peak: float = 0
    #: The times at which the home changed, within the last hour.
    changes: tuple[float, ...] = ()
    #: Seconds for which the vCPUs have been measured and have not waited.
    calm: float = 0

    @property
    def demand(self) -> float:
        return self.activity.demand if self.activity else 0

    @property
    def waits(self) -> bool:
        wait = (self.activity and self.activity.wait) or 0
        return wait >= max(_WAIT_CPUS, _WAIT_SHARE * self.demand)

    def after(self, activity: Activity, seconds: float) -> 'VcpuGroup':
        """Return this group with one more interval measured."""
        demand = activity.demand
        kept = 0.5 ** (seconds / _USUAL_HALF_LIFE) if self.activity else 0
        measured = dataclasses.replace(
            self,
            activity=activity,
            usual=kept * self.usual + (1 - kept) * demand,
            peak=max(demand, self.peak * 0.5 ** (seconds / _PEAK_HALF_LIFE)),
        )
        calm = 0 if measured.waits else self.calm + seconds
        return dataclasses.replace(measured, calm=calm)


def new_group(guest: str, vcpus: int, allowed: Mask) -> VcpuGroup:
    """Return a group that is expected to use half of its vCPUs."""
    return VcpuGroup(guest, vcpus, allowed, peak=vcpus / 2)


def place(
    domains: Sequence[SharedDomain],
    existing: Sequence[VcpuGroup],
    new: Sequence[VcpuGroup],
) -> list[VcpuGroup]:
    """Return the new groups with homes. No existing group moves."""
    host = _Planner(domains, [*existing, *new])
    return [host.choose_home(each, rest=0, changes=0) for each in new]


def rebalance(
    domains: Sequence[SharedDomain], groups: Sequence[VcpuGroup], now: float
) -> list[VcpuGroup]:
    """Return the groups, in the same order, with the homes to give them."""
    host, result = _Planner(domains, groups), list(groups)
    changes: dict[str, set[float]] = collections.defaultdict(set)
    for each in groups:
        changes[each.guest].update(t for t in each.changes if t > now - _HOUR)
    for index, each in sorted(
        enumerate(groups), key=lambda pair: -pair[1].demand
    ):
        times = changes[each.guest]
        rest = now - max(times, default=-math.inf)
        moved = host.choose_home(each, rest, len(times))
        if moved.home != each.home:
            moved = dataclasses.replace(moved, changes=(*sorted(times), now))
        result[index] = moved
    return result


def _cpus(domains: _Domains) -> Mask:
    return cpuset.union(domain.cpus for domain in domains)


class _Planner:
    """A host's loads, kept up to date as one home after another changes."""

    def __init__(
        self, domains: Sequence[SharedDomain], groups: Sequence[VcpuGroup]
    ) -> None:
        self.domains = domains
        self.nodes: dict[int, _Domains] = collections.defaultdict(list)
        for domain in domains:
            self.nodes[domain.node].append(domain)
        self.demand = crowding.DomainTotals(domains)
        self.usual = crowding.DomainTotals(domains)
        self.vcpus = crowding.DomainTotals(domains)
        for each in groups:
            self._count(each, 1)

    def _count(self, group: VcpuGroup, sign: int) -> None:
        home = group.home or group.allowed
        self.demand.add(home, sign * group.demand)
        self.usual.add(home, sign * group.usual)
        self.vcpus.add(home, sign * group.vcpus)

    def choose_home(
        self, group: VcpuGroup, rest: float, changes: int
    ) -> VcpuGroup:
        """Return a group with its next home, and count its load there.

        :param rest: Seconds since the guest's home last changed.
        :param changes: How often the home changed in the last hour.
        """
        self._count(group, -1)
        allowed = crowding.within(self.domains, group.allowed)
        home = crowding.within(allowed, group.home)
        enough = min(group.vcpus, _cpus(allowed).bit_count())
        if _cpus(home) != group.home or group.home.bit_count() < enough:
            home = self._first_home(group, allowed)
            node = home[0].node
        else:
            node = self._node_of(group, home)
            if changes < MOST_CHANGES:
                rest = rest if changes < _MOST_BY_CHOICE else 0
                home = self._better_home(
                    group, home, self.nodes[node], allowed, rest
                )
        group = dataclasses.replace(group, home=_cpus(home), node=node)
        self._count(group, 1)
        return group

    def _node_of(self, group: VcpuGroup, home: _Domains) -> int:
        counts = collections.Counter(domain.node for domain in home)
        # A home leaves its node only after it has taken the whole of it.
        return max(
            counts,
            key=lambda n: (n == group.node, counts[n] / len(self.nodes[n])),
        )

    def _level(self, domains: _Domains) -> float:
        """Return how crowded some domains are, now and on average."""
        return (
            self.demand.per_core(domains) + self.usual.per_core(domains)
        ) / 2 + _IDLE_VCPU * self.vcpus.per_core(domains)

    def _emptiest_first(self, group: VcpuGroup, domains: _Domains) -> _Domains:
        # Ties fall differently for each guest. Homes that were all the same
        # pairs of domains would give the kernel no way from pair to pair.
        return sorted(
            domains,
            key=lambda domain: (
                round(self._level([domain]), 6),
                zlib.crc32(f'{domain.cpus} {group.guest}'.encode()) % 251,
            ),
        )

    def _first_home(self, group: VcpuGroup, allowed: _Domains) -> _Domains:
        nodes = [self.nodes[n] for n in sorted({d.node for d in allowed})]
        nodes.sort(
            key=lambda node: (
                _cpus(node).bit_count() < group.vcpus,
                not _cpus(node) & group.home,
                self._level(node),
            )
        )
        home: _Domains = []
        for node in nodes:
            if _cpus(home).bit_count() < group.vcpus:
                order = home + self._emptiest_first(group, node)
                home = order[: self._width(group, order, node)]
        return home

    def _better_home(
        self,
        group: VcpuGroup,
        home: _Domains,
        node: _Domains,
        allowed: _Domains,
        rest: float,
    ) -> _Domains:
        near = self._emptiest_first(group, [d for d in home if d in node])
        remote = [domain for domain in home if domain not in node]
        others = self._emptiest_first(
            group, [domain for domain in node if domain not in home]
        )
        if group.waits:
            far = [d for d in allowed if d not in home and d not in node]
            return self._home_with_less_wait(group, home, others, far, rest)
        order = near + remote + others
        if (width := self._width(group, order, node)) > len(home):
            return order[:width]
        if min(rest, group.calm) >= _REST_TO_NARROW:
            width = self._width(group, order, node, _MARGIN)
            if width < len(home) and self._has_room(group, near):
                return order[: max(width, len(home) // 2)]
        if rest >= _REST_TO_MOVE and others and not remote:
            traded = [*near[:-1], others[0]]
            if self._is_worth_trading(
                group, home, traded, near[-1], others[0]
            ):
                return traded
        return home

    def _width(
        self,
        group: VcpuGroup,
        order: _Domains,
        node: _Domains,
        margin: float = 1,
    ) -> int:
        """Return how many domains from the start of ``order`` a home needs."""
        cores = sum(domain.cores for domain in node)
        wanted = group.peak
        if self.vcpus.total(node) + group.vcpus > cores:
            load = (self.usual.total(node) + group.usual) / cores
            wanted += _SPARE * min(load / _BUSY_NODE, 1) * cores / len(node)
        # A sliver of a CPU is not worth a domain.
        wanted = min(wanted * margin, cores) - _WAIT_CPUS
        unmeasured = group.activity and group.activity.wait is None
        least = min(_UNMEASURED_DOMAINS, len(node)) if unmeasured else 1
        threads = 0
        for width, domain in enumerate(order, 1):
            threads, wanted = threads + domain.threads, wanted - domain.cores
            if width >= least and threads >= group.vcpus and wanted <= 0:
                return width
        return len(order)

    def _has_room(self, group: VcpuGroup, domains: _Domains) -> bool:
        return self.demand.idle(domains) + _WAIT_CPUS >= group.demand

    def _home_with_less_wait(
        self,
        group: VcpuGroup,
        home: _Domains,
        others: _Domains,
        far: _Domains,
        rest: float,
    ) -> _Domains:
        """Return a home in which a waiting group would wait less.

        :param others: The domains of the group's node outside its home.
        :param far: The domains that the group may use on other nodes.
        """
        elsewhere = others[: len(home)]
        if (
            rest >= _REST_TO_MOVE
            and _cpus(elsewhere).bit_count() >= group.home.bit_count()
            and not self._has_room(group, home)
            and self._has_room(group, elsewhere)
        ):
            return elsewhere
        # Where all is as full as its home, a wider one would not help.
        crowded = self.demand.per_core(home) + group.demand / sum(
            domain.cores for domain in home
        )
        helpful = [
            domain
            for domain in others
            if self.demand.per_core([domain]) < crowded - _WAIT_CPUS
            or self.demand.idle([domain]) >= 1
        ]
        if helpful:
            order = home + helpful
            node = self.nodes[helpful[0].node]
            width = self._width(group, order, node)
            return order[: max(width, math.ceil(len(home) * _GROWTH))]
        if self._has_room(group, home + others):
            return home
        free = [domain for domain in far if self.demand.idle([domain]) >= 1]
        if not free:
            return home
        wider = home + others
        for domain in self._emptiest_first(group, free):
            if not self._has_room(group, wider):
                wider.append(domain)
        return wider

    def _is_worth_trading(
        self,
        group: VcpuGroup,
        home: _Domains,
        traded: _Domains,
        old: SharedDomain,
        new: SharedDomain,
    ) -> bool:
        if _cpus(traded).bit_count() < group.vcpus or new.cores < old.cores:
            return False
        share = group.demand / len(home)
        return (
            share >= _WAIT_CPUS
            and self.demand.amounts[old] + share > old.cores
            and self._level([old]) - self._level([new]) >= _WORTH_A_TRADE
        )
