# SPDX-License-Identifier: Apache-2.0
"""Finds the fewest hosts that keep a trace's refusals within a share."""

import collections
from collections.abc import Callable, Iterable, Sequence
import dataclasses
import functools
import heapq
import itertools
from typing import NamedTuple

from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import outcomes
from nova_epyc.toolkit.simulation import replay
from nova_epyc.toolkit.simulation import traces


class SizedFleet(NamedTuple):
    hosts: Sequence[inventory.ComputeNode]
    outcome: outcomes.Outcome


class Sizer:
    """Shrinks or grows a fleet, and keeps the proportions of its kinds.

    The share bounds pinned and shared requests apart, so that many of one
    kind cannot hide the refusals of the other.
    """

    def __init__(
        self,
        hosts: Sequence[inventory.ComputeNode],
        events: Sequence[traces.Event],
        percent: float,
        progress: Callable[
            [Sequence[traces.Event]], Iterable[traces.Event]
        ] = iter,
    ) -> None:
        self._progress = progress
        self._given, self._events, self._percent = len(hosts), events, percent
        self._kinds = fleet.kinds(hosts)
        # Guests that are there already cannot be moved, so their hosts stay.
        busy = any(host.guests for host in hosts) or fleet.taken_cpus(hosts)
        self._kept = list(hosts) if busy else []
        self._requests = collections.Counter(
            event.flavor
            for event in events
            if isinstance(event, traces.Arrival) and event.counted
        )

    def fewest(self, policy: replay.MakePolicy) -> SizedFleet | None:
        """Find a fleet that meets the share, where one host fewer does not.

        Returns None if no number of hosts meets it.
        """
        if self._never_enough(policy):
            return None
        too_few, enough = max(len(self._kept) - 1, 0), self._given
        while not (best := self._try(enough, policy)):
            if enough >= fleet.MOST_HOSTS:
                return None
            too_few, enough = enough, min(2 * enough, fleet.MOST_HOSTS)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if found := self._try(middle, policy):
                best, enough = found, middle
            else:
                too_few = middle
        return best

    def _never_enough(self, policy: replay.MakePolicy) -> bool:
        """Say whether too many requests would fit on no idle host."""
        idle = policy([fleet.SimulatedHost(host) for host, _ in self._kinds])
        return self._exceeded(
            collections.Counter(
                {
                    flavor: count
                    for flavor, count in self._requests.items()
                    if not idle.choose(
                        admission.NewGuest(flavor, flavor.request())
                    )
                }
            )
        )

    def _try(self, count: int, policy: replay.MakePolicy) -> SizedFleet | None:
        hosts = self._hosts(count)
        played = replay.Replay(hosts, policy)
        refused = collections.Counter[inventory.Flavor]()
        for event in self._progress(self._events):
            played.play([event])
            if (
                isinstance(event, traces.Arrival)
                and event.counted
                and event.guest not in played.guests
            ):
                refused[event.flavor] += 1
                if self._exceeded(refused):
                    return None
        return SizedFleet(hosts, played.outcome)

    def _exceeded(
        self, refused: collections.Counter[inventory.Flavor]
    ) -> bool:
        return any(
            100 * sum(refused[flavor] for flavor in flavors)
            > self._percent * sum(self._requests[flavor] for flavor in flavors)
            for flavors in self._pinned_and_shared
        )

    @functools.cached_property
    def _pinned_and_shared(self) -> tuple[set[inventory.Flavor], ...]:
        pinned = {f for f in self._requests if f.request().pinned_vcpus}
        return pinned, self._requests.keys() - pinned

    def _hosts(self, count: int) -> list[inventory.ComputeNode]:
        # A kind with n hosts has its turn every 1/n.
        turns = heapq.merge(
            *(
                zip(itertools.count(0.5 / n, 1 / n), itertools.repeat(kind))
                for kind, (_, n) in enumerate(self._kinds)
            )
        )
        added = itertools.islice(turns, count - len(self._kept))
        return self._kept + [
            dataclasses.replace(self._kinds[kind][0], name=f'host{n}')
            for n, kind in enumerate(
                sorted(kind for _, kind in added), len(self._kept)
            )
        ]
