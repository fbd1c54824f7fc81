# SPDX-License-Identifier: Apache-2.0
"""Counts what a cloud's guests have today, and what adopting would change."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
import dataclasses
import math
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.flavor import vocabulary
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.cloud import alignment
from nova_epyc.toolkit.cloud import capacity
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import stock_hosts
from nova_epyc.toolkit.moving import defragment
from nova_epyc.toolkit.moving import goals
from nova_epyc.toolkit.simulation import fleet

#: The levels whose fences are counted for each pinned flavor.
LEVELS = Level.THREAD, Level.AUTO, Level.CCX, Level.CCD
#: In a larger cloud, moves are planned for a sample of this many hosts.
MOST_HOSTS_PLANNED = 120

#: ``auto`` suits a flavor if it fences no more than this for each vCPU.
_MOST_FENCED_SHARE = 0.25
#: The larger budget of moves: a share of the guests, and the least number.
_LARGE_BUDGET_SHARE, _LARGE_BUDGET_LEAST = 0.1, 10

Progress = Callable[
    [Sequence[inventory.ComputeNode]], Iterable[inventory.ComputeNode]
]


class PinnedGuest(NamedTuple):
    """A pinned guest on a host whose caches are known."""

    host: inventory.ComputeNode
    guest: inventory.Guest
    alignment: alignment.Alignment
    #: Whether another project's guest can run in one of its L3 domains.
    shares_l3: bool
    #: Whether another project's guest can run on one of its cores.
    shares_core: bool

    @property
    def scattered(self) -> bool:
        return bool(self.alignment.extra_l3_domains)


class FreeSpace(NamedTuple):
    """Totals over the hosts that take guests and whose caches are known."""

    dedicated_cpus: int
    unused_cpus: int
    stranded_cpus: int
    ccds: int
    free_ccds: int


class FlavorAdvice(NamedTuple):
    flavor: inventory.Flavor
    guests: int
    #: The guests in more L3 domains than they need. None if none is pinned.
    scattered: int | None
    #: The extra spec to add. None if the flavor has one, or can take none.
    key: str | None
    #: The CPUs that all of the guests would fence with that key.
    fenced: int
    #: The same at each level. None where a guest would not fit its host.
    fenced_at: dict[Level, int | None]


class Gain(NamedTuple):
    """What ``defragment`` would win with some live migrations."""

    moves: int
    ccds: int
    #: The guests that would no longer be scattered.
    gathered: int


class Assessment(NamedTuple):
    #: The hosts whose caches are known. The other fields cover these alone.
    hosts: Sequence[inventory.ComputeNode]
    pinned: Sequence[PinnedGuest]
    free: FreeSpace
    #: Those with the most pinned vCPUs first.
    flavors: Sequence[FlavorAdvice]
    #: The smallest number of moves first.
    gains: Sequence[Gain]
    #: The size of the sample that the gains are scaled up from, if they are.
    sampled_hosts: int | None

    @property
    def fenced_with_ccx(self) -> int | None:
        """Count what all pinned guests would fence with a private L3 each.

        It is None if one of them would then not fit its host.
        """
        counts = [f.fenced_at[Level.CCX] for f in self.flavors if f.fenced_at]
        return None if None in counts else sum(filter(None, counts))

    @property
    def worst_host(self) -> list[PinnedGuest]:
        """Return the guests of the most scattered host, the worst first."""
        by_host = collections.defaultdict(list)
        for each in sorted(self.pinned, key=_extra_domains, reverse=True):
            by_host[each.host.name].append(each)
        return max(
            by_host.values(),
            key=lambda guests: sum(map(_extra_domains, guests)),
            default=[],
        )


def _extra_domains(guest: PinnedGuest) -> int:
    return guest.alignment.extra_l3_domains


def assess(
    cloud: inventory.CloudSnapshot, progress: Progress = iter
) -> Assessment:
    known = [host for host in cloud.hosts if host.layout]
    pinned = [each for host in progress(known) for each in _pinned(host)]
    open_hosts = [
        host
        for host in known
        if host.known_map.offers_l3 and not host.unavailable
    ]
    sample = _sample(open_hosts)
    return Assessment(
        known,
        pinned,
        _free_space(open_hosts),
        _flavor_advice(known, pinned),
        _gains(cloud, sample, len(open_hosts)),
        len(sample) if len(sample) < len(open_hosts) else None,
    )


def _settled(host: inventory.ComputeNode) -> list[inventory.Guest]:
    """Return a host's guests. One that is moving counts on its source."""
    return [g for g in host.guests if g.move is not inventory.Move.IN]


def _pinned(host: inventory.ComputeNode) -> Iterator[PinnedGuest]:
    layout = host.layout
    assert layout
    runs_on: dict[str, Mask] = collections.defaultdict(int)
    for guest in host.guests:
        runs_on[guest.project] |= guest.assignment.owned
        if guest.floating:
            runs_on[guest.project] |= _floating_cpus(host, guest)
    for guest in _settled(host):
        if not (found := alignment.of_guest(host, guest)):
            continue
        pins = guest.assignment.pinned
        others = cpuset.union(
            cpus for name, cpus in runs_on.items() if name != guest.project
        )
        yield PinnedGuest(
            host,
            guest,
            found,
            any(d.cpus & pins and d.cpus & others for d in layout.l3_domains),
            any(
                layout.core_of[cpu] & others
                for cpu in cpuset.members(pins & layout.cpus)
            ),
        )


def _floating_cpus(
    host: inventory.ComputeNode, guest: inventory.Guest
) -> Mask:
    """Return the shared CPUs that a guest's floating vCPUs may run on."""
    assert host.layout
    nodes = guest.assignment.nodes
    return host.shared & cpuset.union(
        node.cpus
        for node in host.layout.nodes
        if node.id in nodes or not nodes
    )


def _free_space(hosts: Sequence[inventory.ComputeNode]) -> FreeSpace:
    usage = capacity.total((capacity.of_host(h, {}) for h in hosts), ())
    ccds = sum(
        not ccd & ~node.dedicated
        for host in hosts
        if host.layout
        for node in host.nodes
        for ccd in host.layout.ccds
    )
    return FreeSpace(
        fleet.dedicated_cpus(hosts),
        usage.free + usage.stranded,
        usage.stranded,
        ccds,
        usage.free_ccds,
    )


# Flavors


def _flavor_advice(
    hosts: Sequence[inventory.ComputeNode], pinned: Sequence[PinnedGuest]
) -> list[FlavorAdvice]:
    # By name, since guests keep the copies of a flavor that they booted with.
    by_name = collections.defaultdict(list)
    for each in pinned:
        by_name[each.guest.flavor.name].append(each)
    floating = collections.defaultdict(list)
    for host in hosts:
        for guest in _settled(host):
            if not guest.assignment.pinned:
                floating[guest.flavor.name].append(guest)
    found = [
        *map(_pinned_advice, by_name.values()),
        *map(_floating_advice, floating.values()),
    ]
    return sorted(
        found,
        key=lambda each: (
            each.scattered is None,
            -each.guests * each.flavor.vcpus,
            each.flavor.name,
        ),
    )


def _commonest_flavor(guests: Iterable[inventory.Guest]) -> inventory.Flavor:
    counts = collections.Counter(guest.flavor for guest in guests)
    return counts.most_common(1)[0][0]


def _floating_advice(guests: Sequence[inventory.Guest]) -> FlavorAdvice:
    flavor, name = _commonest_flavor(guests), vocabulary.L3_AFFINITY.name
    key = None if name in flavor.extra_specs else f'{name}=true'
    return FlavorAdvice(flavor, len(guests), None, key, 0, {})


def _pinned_advice(guests: Sequence[PinnedGuest]) -> FlavorAdvice:
    flavor = _commonest_flavor(each.guest for each in guests)
    # Guests that ask alike on hosts that are alike would fence alike.
    alike: dict[Hashable, list[PinnedGuest]] = collections.defaultdict(list)
    for each in guests:
        host = each.host
        kind = host.map_text or host.given_map, host.ledger.dedicated
        alike[kind, each.guest.request()].append(each)
    fenced_at: dict[Level, int | None] = {}
    for level in LEVELS:
        counts = [(_fenced(g[0], level), len(g)) for g in alike.values()]
        fits = [one * many for one, many in counts if one is not None]
        fenced_at[level] = sum(fits) if len(fits) == len(counts) else None
    best = None
    if _needs_key(flavor):
        vcpus = sum(each.guest.flavor.vcpus for each in guests)
        best = _suitable_level(fenced_at, vcpus)
    return FlavorAdvice(
        flavor,
        len(guests),
        sum(each.scattered for each in guests),
        f'{vocabulary.L3_PINNING.name}={best}' if best else None,
        (fenced_at[best] or 0) if best else 0,
        fenced_at,
    )


def _needs_key(flavor: inventory.Flavor) -> bool:
    """Tell whether a flavor lacks ``hw:l3_pinning``, and could take it."""
    try:
        # If only images pin its guests, the key would refuse other images.
        _with_level(flavor, Level.THREAD).request()
    except errors.FlavorError:
        return False
    return not flavor.spec.pins_l3


def _with_level(flavor: inventory.Flavor, level: Level) -> inventory.Flavor:
    specs = {**flavor.extra_specs, vocabulary.L3_PINNING.name: str(level)}
    return dataclasses.replace(flavor, extra_specs=specs)


def _fenced(pinned: PinnedGuest, level: Level) -> int | None:
    """Count what a guest would fence at a level, on its host when empty."""
    host, flavor = pinned.host, _with_level(pinned.guest.flavor, level)
    try:
        request = dataclasses.replace(pinned.guest, flavor=flavor).request()
    except errors.FlavorError:
        return None
    empty = Ledger(host.known_allocator, [n.emptied() for n in host.nodes])
    answer = empty.fit(request)
    return answer.fenced if isinstance(answer, Assignment) else None


def _suitable_level(
    fenced_at: dict[Level, int | None], vcpus: int
) -> Level | None:
    """Return the level that gives the most for a small fence, if any fits."""
    auto = fenced_at[Level.AUTO]
    if auto is None or auto > vcpus * _MOST_FENCED_SHARE:
        return None if fenced_at[Level.THREAD] is None else Level.THREAD
    return Level.CCX if fenced_at[Level.CCX] == auto else Level.AUTO


# Moves


def _sample(
    hosts: Sequence[inventory.ComputeNode],
) -> list[inventory.ComputeNode]:
    """Return evenly spaced hosts, so that each zone and kind has its share."""
    ordered = sorted(
        hosts, key=lambda h: (h.cell, h.zone, h.map_text or h.given_map or '')
    )
    size = min(len(hosts), MOST_HOSTS_PLANNED)
    chosen = (ordered[n * len(hosts) // size] for n in range(size))
    return sorted(chosen, key=lambda host: host.name)


def _gains(
    cloud: inventory.CloudSnapshot,
    sample: Sequence[inventory.ComputeNode],
    all_hosts: int,
) -> list[Gain]:
    """Plan as if the hosts ran our driver, with ``pack_unmarked_guests``."""
    if not sample:
        return []
    hosts = [fleet.packing_unmarked(stock_hosts.as_adopted(h)) for h in sample]
    adopted = dataclasses.replace(cloud, hosts=hosts)
    large = math.ceil(defragment.count_guests(adopted) * _LARGE_BUDGET_SHARE)
    gains = [Gain(0, 0, 0)]
    for budget in (
        defragment.default_budget(adopted),
        max(large, _LARGE_BUDGET_LEAST),
    ):
        plan = defragment.plan(adopted, goals.Goal(budget))
        counts = (
            len(plan.steps),
            plan.after.free_ccds - plan.before.free_ccds,
            plan.after.aligned - plan.before.aligned,
        )
        gain = Gain(*(round(n * all_hosts / len(sample)) for n in counts))
        if gain[1:] > gains[-1][1:]:
            gains.append(gain)
    return gains[1:]
