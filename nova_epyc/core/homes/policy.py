# SPDX-License-Identifier: Apache-2.0
"""Chooses homes: the few L3 domains in which floating vCPUs may run.

``sizing`` says how wide a home must be. This says when it changes. Each pass
takes the busiest guests first, and does the first of these that applies:

1. Place a guest that has no home, or one that breaks the rules.
2. Move a guest that waits for CPU, if that ends the wait.
3. Widen a home in which the guest waits, or shares cores while others are
   idle, or has no room for its peak. The guest's own NUMA node comes first.
4. Narrow a home that has been wider than it needs for some minutes.
5. Trade a busy guest's most crowded domain for a much emptier one.
"""

import collections
from collections.abc import Sequence
import dataclasses
import math

from nova_epyc.core.homes import crowding
from nova_epyc.core.homes.crowding import Domains
from nova_epyc.core.homes.crowding import SharedDomain
from nova_epyc.core.homes.crowding import cores_of
from nova_epyc.core.homes.crowding import cpus_of
from nova_epyc.core.homes.groups import NEGLIGIBLE_CPUS
from nova_epyc.core.homes.groups import VcpuGroup
from nova_epyc.core.homes.loads import HostLoad
from nova_epyc.core.homes.sizing import Sizer

#: Seconds between passes.
INTERVAL = 10
#: The most changes to a guest's homes in any hour.
MOST_CHANGES = 20

_HOUR = 3600
# Narrowing and trading stop here, so that there are changes left for relief.
_MOST_BY_CHOICE = 12
# Seconds since the last change, before a guest is moved or narrowed.
_REST_TO_MOVE, _REST_TO_NARROW = 60, 300
# A home narrows only if it would do for this much more load.
_MARGIN = 1.15
# The least gain, in busy vCPUs for each core, that is worth a trade.
_WORTH_A_TRADE = 0.5


def place(
    domains: Sequence[SharedDomain],
    existing: Sequence[VcpuGroup],
    new: Sequence[VcpuGroup],
) -> list[VcpuGroup]:
    """Return the new groups with homes. No existing group moves."""
    host = HostLoad(domains, [*existing, *new])
    return [_choose_home(host, each, rest=0, changes=0) for each in new]


def rebalance(
    domains: Sequence[SharedDomain], groups: Sequence[VcpuGroup], now: float
) -> list[VcpuGroup]:
    """Return the groups, in the same order, with the homes to give them."""
    host, result = HostLoad(domains, groups), list(groups)
    changes: dict[str, set[float]] = collections.defaultdict(set)
    for each in groups:
        changes[each.guest].update(t for t in each.changes if t > now - _HOUR)
    changed = set()
    for index, each in sorted(
        enumerate(groups), key=lambda pair: -pair[1].demand
    ):
        times = changes[each.guest]
        rest = now - max(times, default=-math.inf)
        result[index] = _choose_home(host, each, rest, len(times))
        if result[index].home != each.home:
            changed.add(each.guest)
    for index, each in enumerate(result):
        if each.guest in changed:
            home, times = each.home, changes[each.guest] | {now}
            # No change can follow the last one, so it must do for any load.
            if len(times) >= MOST_CHANGES:
                home = cpus_of(crowding.within(domains, each.allowed))
            result[index] = dataclasses.replace(
                each, home=home, changes=tuple(sorted(times))
            )
    return result


def _choose_home(
    host: HostLoad, group: VcpuGroup, rest: float, changes: int
) -> VcpuGroup:
    """Return a group with its next home, and move its load there in ``host``.

    :param rest: Seconds since the guest's home last changed.
    :param changes: How often the home changed in the last hour.
    """
    host.count(group, -1)
    allowed = crowding.within(host.domains, group.allowed)
    home = crowding.within(allowed, group.home)
    enough = min(group.vcpus, cpus_of(allowed).bit_count())
    if cpus_of(home) != group.home or group.home.bit_count() < enough:
        node = _first_node(host, group, allowed)
        order = host.emptiest_first(group, host.nodes[node])
        order += host.off_node(group, node, allowed)
        home = order[: Sizer(host, group, host.nodes[node]).width(order)]
    else:
        node = _node_of(host, group, home)
        if changes < MOST_CHANGES:
            rest = rest if changes < _MOST_BY_CHOICE else 0
            home = _Options(host, group, node, allowed).best(rest)
    if (cpus_of(home), node) != (group.home, group.node):
        group = dataclasses.replace(group, home=cpus_of(home), node=node)
    host.count(group, 1)
    return group


def _first_node(host: HostLoad, group: VcpuGroup, allowed: Domains) -> int:
    return min(
        sorted({domain.node for domain in allowed}),
        key=lambda n: (
            cores_of(host.nodes[n]) < group.vcpus,
            not cpus_of(host.nodes[n]) & group.home,
            host.level(host.nodes[n]),
        ),
    )


def _node_of(host: HostLoad, group: VcpuGroup, home: Domains) -> int:
    counts = collections.Counter(domain.node for domain in home)
    # A restart of nova-compute forgets the node, and leaves this guess.
    return max(
        counts, key=lambda n: (n == group.node, counts[n] / len(host.nodes[n]))
    )


class _Options:
    """The ways in which a valid home may change. Each is None if it is no use.

    ``host`` has the load of all other groups.
    """

    def __init__(
        self, host: HostLoad, group: VcpuGroup, node: int, allowed: Domains
    ) -> None:
        self.host, self.group, self.node = host, group, host.nodes[node]
        on_node = host.emptiest_first(group, self.node)
        off_node = host.off_node(group, node, allowed)
        #: The home's domains on the group's node, and the node's other ones.
        self.near = crowding.within(on_node, group.home)
        self.others = crowding.within(on_node, ~group.home)
        #: The home's domains on other nodes, and the other ones there.
        self.remote = crowding.within(off_node, group.home)
        self.far = crowding.within(off_node, ~group.home)
        self.home = self.near + self.remote

    def best(self, rest: float) -> Domains:
        """Return the next home, ``rest`` seconds after the last change."""
        may_move = rest >= _REST_TO_MOVE
        if self.group.waits:
            return (may_move and self._moved()) or self._wider() or self.home
        may_narrow = min(rest, self.group.calm) >= _REST_TO_NARROW
        return (
            self._wider()
            or (may_narrow and self._narrower())
            or (may_move and self._traded())
            or self.home
        )

    def _moved(self) -> Domains | None:
        elsewhere = self.others[: len(self.home)]
        helps = (
            cores_of(elsewhere) >= cores_of(self.home)
            and not self.host.has_threads(self.group, self.home)
            and self.host.has_threads(self.group, elsewhere)
        )
        return elsewhere if helps else None

    def _wider(self) -> Domains | None:
        sizer, home = Sizer(self.host, self.group, self.node), self.home
        outside = self.others + self.far
        if self.group.waits:
            home = sizer.with_less_wait(home, self.others, self.far)
        home = sizer.with_idle_cores(home, outside)
        order = home + crowding.within(outside, ~cpus_of(home))
        home = order[: max(sizer.width(order), len(home))]
        home = sizer.with_overflow(home, self.far)
        return home if len(home) > len(self.home) else None

    def _narrower(self) -> Domains | None:
        sizer = Sizer(self.host, self.group, self.node, _MARGIN)
        order = self.near + self.others + self.remote
        home = order[: max(sizer.width(order), len(self.home) // 2)]
        home = sizer.with_idle_cores(home, order)
        home = sizer.with_overflow(home, self.remote)
        comes_back = any(domain not in home for domain in self.remote)
        helps = comes_back or len(home) < len(self.home)
        fits = self.host.has_threads(self.group, home)
        return home if helps and fits else None

    def _traded(self) -> Domains | None:
        if self.remote or not self.others:
            return None
        host, old, new = self.host, self.near[-1], self.others[0]
        share = self.group.demand / len(self.home)
        helps = (
            new.cores >= old.cores
            and share >= NEGLIGIBLE_CPUS
            and host.demand.amounts[old] + share > old.cores
            and host.level([old]) - host.level([new]) >= _WORTH_A_TRADE
        )
        return [*self.near[:-1], new] if helps else None
