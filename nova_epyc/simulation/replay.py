# SPDX-License-Identifier: Apache-2.0
"""Plays a trace through a policy, and judges the pins that it chooses."""

import collections
from collections.abc import Callable, Iterable, Sequence
import dataclasses
from typing import Protocol

from nova_epyc.allocation import result
from nova_epyc.allocation import scoring
from nova_epyc.cloud import admission
from nova_epyc.cloud import model
from nova_epyc.simulation import fleet
from nova_epyc.simulation import traces

Choice = tuple[fleet.Host, result.Placement]


class Policy(Protocol):
    def choose(
        self, candidates: Sequence[fleet.Host], ask: admission.Ask
    ) -> Choice | None:
        """A guest's host and pins, or None to refuse it."""


MakePolicy = Callable[[Sequence[fleet.Host]], Policy]


@dataclasses.dataclass
class Tally:
    """Counts of the requests for pinned guests."""

    requests: int = 0
    #: Placed in the fewest L3 domains that its host's hardware allows.
    aligned: int = 0
    refused: int = 0


@dataclasses.dataclass
class Outcome:
    """Of one replay or more."""

    by_flavor: dict[str, Tally] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(Tally)
    )
    #: CPUs as each counted request left them, summed over those requests.
    #: Guests that a snapshot already had count as pinned, fences and all.
    pinned: int = 0
    fenced: int = 0
    dedicated: int = 0

    def total(self, names: Iterable[str] | None = None) -> Tally:
        """Of the named flavors, or of all."""
        tallies = [self.by_flavor[name] for name in names or self.by_flavor]
        return Tally(
            sum(each.requests for each in tallies),
            sum(each.aligned for each in tallies),
            sum(each.refused for each in tallies),
        )


class Replay:
    def __init__(
        self,
        hosts: Sequence[model.Host],
        policy: MakePolicy,
        outcome: Outcome | None = None,
    ) -> None:
        """:param outcome: An earlier one, to add to."""
        self.hosts = [fleet.Host(host) for host in hosts]
        self.outcome = outcome or Outcome()
        self.guests: dict[int, tuple[admission.Ask, Choice]] = {}
        self._policy = policy(self.hosts)
        self._asks: dict[model.Flavor, admission.Ask] = {}
        self._dedicated = fleet.dedicated_cpus(hosts)
        self._taken = fleet.taken_cpus(hosts)
        self._fenced = 0

    def play(self, events: Iterable[traces.Event]) -> Outcome:
        for event in events:
            if isinstance(event, traces.Arrival):
                self._arrive(event)
            elif event.guest in self.guests:
                ask, (host, placement) = self.guests.pop(event.guest)
                host.release(ask, placement)
                self._taken -= placement.owned.bit_count()
                self._fenced -= placement.fenced
        return self.outcome

    def _arrive(self, event: traces.Arrival) -> None:
        flavor = event.flavor
        if flavor not in self._asks:
            self._asks[flavor] = admission.Ask(flavor, flavor.request())
        ask = self._asks[flavor]
        choice = self._policy.choose(
            [host for host in self.hosts if host.is_candidate(ask)], ask
        )
        if choice:
            host, placement = choice
            host.take(ask, placement)
            self.guests[event.guest] = ask, choice
            self._taken += placement.owned.bit_count()
            self._fenced += placement.fenced
        if event.counted and ask.request.pinned_vcpus:
            tally = self.outcome.by_flavor[flavor.name]
            tally.requests += 1
            tally.refused += choice is None
            tally.aligned += choice is not None and _aligned(ask, *choice)
            self.outcome.pinned += self._taken - self._fenced
            self.outcome.fenced += self._fenced
            self.outcome.dedicated += self._dedicated


def _aligned(
    ask: admission.Ask, host: fleet.Host, placement: result.Placement
) -> bool:
    l3_of = host.topology.l3_of
    spanned = {
        l3_of[cpu].cpus
        for cell in placement.cells
        for cpu in cell.pins.values()
    }
    return len(spanned) <= scoring.fewest_domains(host.topology, ask.request)
