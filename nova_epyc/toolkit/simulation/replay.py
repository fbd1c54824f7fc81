# SPDX-License-Identifier: Apache-2.0
"""Plays a trace through a policy, and judges the pins that it chooses."""

from collections.abc import Callable, Iterable, Sequence
import functools
from typing import Protocol

from nova_epyc.core.allocation import planning
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.needs import Needs
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.stock.placement import ProviderTree
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import outcomes
from nova_epyc.toolkit.simulation import traces

Choice = tuple[fleet.SimulatedHost, Assignment]


class Policy(Protocol):
    def choose(self, new_guest: admission.NewGuest) -> Choice | None:
        """Return a guest's host and pins, or None to refuse the guest."""

    def why_not(
        self, host: fleet.SimulatedHost, new_guest: admission.NewGuest
    ) -> Refusal:
        """Return what one host lacks for a guest that was just refused."""


MakePolicy = Callable[[Sequence[fleet.SimulatedHost]], Policy]


class Replay:
    """Plays events on some hosts through one policy.

    :param outcome: The outcome of an earlier replay, to add to.
    """

    def __init__(
        self,
        hosts: Sequence[inventory.ComputeNode],
        policy: MakePolicy,
        outcome: outcomes.Outcome | None = None,
    ) -> None:
        self.hosts = [fleet.SimulatedHost(host) for host in hosts]
        self.outcome = outcome or outcomes.Outcome()
        self.guests: dict[int, Choice] = {}
        self._policy = policy(self.hosts)
        self._refusals = fleet.AnswerCache(self.hosts, self._policy.why_not)
        self._new_guest = functools.cache(
            lambda flavor: admission.NewGuest(flavor, flavor.request())
        )
        self._fewest_domains = functools.cache(_fewest_domains)
        self._use = outcomes.Use(
            pinned=fleet.taken_cpus(hosts), floating=fleet.taken_vcpus(hosts)
        )

    def play(self, events: Iterable[traces.Event]) -> outcomes.Outcome:
        for event in events:
            if isinstance(event, traces.Arrival):
                self._arrive(event)
            elif event.guest in self.guests:
                host, assignment = self.guests.pop(event.guest)
                host.ledger = host.ledger.release(assignment)
                self._use = self._use.after(assignment, -1)
        return self.outcome

    def _arrive(self, event: traces.Arrival) -> None:
        new_guest = self._new_guest(event.flavor)
        choice = self._policy.choose(new_guest)
        if choice:
            host, assignment = self.guests[event.guest] = choice
            assert not assignment.owned & ~host.ledger.free, 'guests overlap'
            host.ledger = host.ledger.take(assignment)
            self._use = self._use.after(assignment, 1)
        if not event.counted:
            return
        if choice:
            self.outcome.placed(
                new_guest, self._use, self._aligned(new_guest, *choice)
            )
        else:
            self.outcome.refused(
                new_guest, self._use, *self._nearest_miss(new_guest)
            )

    def _aligned(
        self,
        new_guest: admission.NewGuest,
        host: fleet.SimulatedHost,
        assignment: Assignment,
    ) -> bool:
        request = new_guest.request.with_cells(assignment.cells)
        fewest = self._fewest_domains(host, request)
        return 0 < assignment.span(host.topology) <= fewest

    def _nearest_miss(self, new_guest: admission.NewGuest) -> tuple[str, str]:
        """Return the cause and message of the host that came closest."""
        refusal, host = min(
            zip(self._refusals.get(new_guest), self.hosts, strict=True),
            key=lambda each: each[0].shortfall,
        )
        cause = str(refusal.code)
        if refusal.code is Code.RESOURCES:
            cause += ':' + _scarce_class(
                host.ledger.provider_tree, new_guest.request.needs
            )
        return cause, f'on {host.origin.name} it {refusal.message}'


def _fewest_domains(host: fleet.SimulatedHost, request: Request) -> int:
    return planning.fewest_domains(host.topology, request)


def _scarce_class(provider_tree: ProviderTree, wanted: Needs) -> str:
    return next(
        name
        for name, amount in wanted.amounts
        if provider_tree.shortage(wanted._replace(amounts=((name, amount),)))
    )
