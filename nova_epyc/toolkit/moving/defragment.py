# SPDX-License-Identifier: Apache-2.0
"""Plans moves that free whole CCDs and CCXs, and counts what they gain."""

from collections.abc import Collection, Sequence
import dataclasses
import math
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.topology import hostmap
from nova_epyc.toolkit.cloud import capacity
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.moving import goals
from nova_epyc.toolkit.moving import greedy
from nova_epyc.toolkit.moving import rounds
from nova_epyc.toolkit.moving import search
from nova_epyc.toolkit.moving.planned import PlannedCloud
from nova_epyc.toolkit.moving.planned import Step

#: The default limit on moves, as a percentage of the guests.
PERCENT_MOVED = 3


class Figures(NamedTuple):
    """Totals over the hosts that are enabled and up."""

    #: Free CCDs or, for a goal with a flavor, how many of it would boot.
    room: int
    free_ccds: int
    free_ccxs: int
    stranded: int
    aligned: int
    #: The number of pinned guests on hosts whose L3 domains are known.
    pinned: int


class Proposal(NamedTuple):
    steps: Sequence[Step]
    before: Figures
    after: Figures


def count_guests(cloud: inventory.CloudSnapshot) -> int:
    return len({guest.id for host in cloud.hosts for guest in host.guests})


def default_budget(cloud: inventory.CloudSnapshot) -> int:
    return math.ceil(count_guests(cloud) * PERCENT_MOVED / 100)


def plan(
    cloud: inventory.CloudSnapshot,
    goal: goals.Goal,
    avoided: Collection[str] = (),
) -> Proposal:
    start = PlannedCloud.of(cloud.hosts, avoided)
    steps = search.improve(start, goal, greedy.plan(start, goal))
    if goal.parallel > 1:
        steps = rounds.interleave(start, steps, goal.parallel)
    return Proposal(
        steps, figures(start, goal), figures(start.after(steps), goal)
    )


def figures(cloud: PlannedCloud, goal: goals.Goal) -> Figures:
    hosts = [h for h in cloud.hosts.values() if not h.compute.unavailable]
    usage = capacity.total(
        (
            capacity.of_host(
                dataclasses.replace(
                    host.compute,
                    # No guest can own a unit of a host on the stock driver.
                    given_map=None,
                    nodes=tuple(host.ledger.nodes),
                    guests=tuple(each.record for each in host.guests),
                ),
                {},
            )
            for host in hosts
        ),
        (),
    )
    alignments = {
        each.record.id: each.alignment
        for host in hosts
        for each in host.guests
        if each.alignment
    }
    return Figures(
        goal.total(cloud),
        usage.free_ccds,
        usage.free_ccxs,
        usage.stranded,
        sum(each.aligned for each in alignments.values()),
        len(alignments),
    )


def if_packing(
    cloud: inventory.CloudSnapshot,
    goal: goals.Goal,
    avoided: Collection[str],
    actual: Proposal,
) -> tuple[list[str], Proposal] | None:
    """Plan again as if every host had ``pack_unmarked_guests``.

    :returns: The hosts that need the option and the new plan, or None if that
        plan is no better than ``actual``.
    """
    lacking = {
        host.name
        for host in cloud.hosts
        if host.host_map.offers_l3
        and not (host.host_map.pack_unmarked or host.unavailable)
    }.difference(avoided)
    if not lacking or not any(
        _is_plain(guest) for host in cloud.hosts for guest in host.guests
    ):
        return None
    texts = {h.map_text: h.host_map for h in cloud.hosts if h.name in lacking}
    packing = {
        text: hostmap.encode(dataclasses.replace(each, pack_unmarked=True))
        for text, each in texts.items()
    }
    hosts = [
        dataclasses.replace(host, map_text=packing[host.map_text])
        if host.name in lacking
        else host
        for host in cloud.hosts
    ]
    other = plan(dataclasses.replace(cloud, hosts=hosts), goal, avoided)
    needed = lacking.intersection(
        step.destination for step in other.steps if _is_plain(step.guest)
    )
    if needed and _score(other, goal) > _score(actual, goal):
        return sorted(needed), other
    return None


def _is_plain(guest: inventory.Guest) -> bool:
    """Return whether a guest is pinned without ``hw:l3_pinning``."""
    try:
        return (
            bool(guest.assignment.pinned) and not guest.request().spec.pins_l3
        )
    except errors.FlavorError:
        return False


def _score(proposal: Proposal, goal: goals.Goal) -> tuple[int, ...]:
    after = proposal.after
    return *goal.score(after.room, after.aligned), -len(proposal.steps)
