# SPDX-License-Identifier: Apache-2.0
"""The policies of a Nova cloud: stock Nova, and Nova with nova-epyc."""

from collections.abc import Sequence
import itertools
from typing import NamedTuple

from nova_epyc.core.allocation import scoring
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.stock import nova_fit
from nova_epyc.core.stock import weighers
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import kubelet
from nova_epyc.toolkit.simulation import replay
from nova_epyc.toolkit.simulation import stock_fit

_NOVA_REFUSES = Refusal(
    Code.NOVA_NUMA, "does not fit by Nova's own NUMA rules", 0.5
)


class StockNova:
    """Nova's default weighers, and its own NUMA fit."""

    def __init__(self, hosts: Sequence[fleet.SimulatedHost]) -> None:
        self._hosts = hosts
        self._filtered = fleet.AnswerCache(hosts, self._free_if_passed)
        self._fit = stock_fit.StockFit()

    def choose(self, new_guest: admission.NewGuest) -> replay.Choice | None:
        filtered = self._filtered.get(new_guest)
        hosts = list(itertools.compress(self._hosts, filtered))
        free = list(filter(None, filtered))
        weights = weighers.weights(free, free) if free else []
        while weights:
            best = weights.index(max(weights))
            if assignment := self._fit.fit(hosts[best], new_guest):
                return hosts[best], assignment
            del hosts[best], weights[best]
        return None

    def why_not(
        self, host: fleet.SimulatedHost, new_guest: admission.NewGuest
    ) -> Refusal:
        if refusal := host.not_offered(new_guest):
            return refusal
        answer = nova_fit.fit(
            host.ledger.host_map, host.ledger.nodes, new_guest.request
        )
        return answer if isinstance(answer, Refusal) else _NOVA_REFUSES

    def _free_if_passed(
        self, host: fleet.SimulatedHost, new_guest: admission.NewGuest
    ) -> weighers.FreeResources | None:
        if stock_fit.passes(host, new_guest.request) and not host.not_offered(
            new_guest
        ):
            return host.free_resources
        return None


class _Candidate(NamedTuple):
    score: scoring.Score
    free: weighers.FreeResources
    host: fleet.SimulatedHost
    assignment: Assignment


class Epyc(StockNova):
    """Nova with the filter, the weigher and the claim of nova-epyc."""

    def __init__(self, hosts: Sequence[fleet.SimulatedHost]) -> None:
        super().__init__(hosts)
        self._candidates = fleet.AnswerCache(hosts, _candidate)

    def choose(self, new_guest: admission.NewGuest) -> replay.Choice | None:
        if not new_guest.request.spec.pins_l3:
            return self._choose_plain(new_guest)
        candidates = list(filter(None, self._candidates.get(new_guest)))
        if not candidates:
            return None
        # At its default multiplier, EpycWeigher leaves Nova's only the ties.
        least = min([each.score for each in candidates])
        tied = [each for each in candidates if each.score == least]
        best = tied[0]
        if len(tied) > 1:
            weights = weighers.weights(
                [each.free for each in tied],
                [each.free for each in candidates],
            )
            best = tied[weights.index(max(weights))]
        return best.host, best.assignment

    def why_not(
        self, host: fleet.SimulatedHost, new_guest: admission.NewGuest
    ) -> Refusal:
        answer = admission.admit(host.origin, new_guest, host.ledger)
        return answer if isinstance(answer, Refusal) else _NOVA_REFUSES

    def _choose_plain(
        self, new_guest: admission.NewGuest
    ) -> replay.Choice | None:
        if not (choice := super().choose(new_guest)):
            return None
        host, novas = choice
        policy = new_guest.request.numa.thread_policy
        return host, host.ledger.repacked(novas, policy)

    def _free_if_passed(
        self, host: fleet.SimulatedHost, new_guest: admission.NewGuest
    ) -> weighers.FreeResources | None:
        if host.ledger.allocator.check(new_guest.request):
            return None
        return super()._free_if_passed(host, new_guest)


def _candidate(
    host: fleet.SimulatedHost, new_guest: admission.NewGuest
) -> _Candidate | None:
    # Most hosts of a busy fleet are full, and wording a refusal takes time.
    if host.ledger.free.bit_count() < new_guest.request.pinned_vcpus:
        return None
    answer = admission.admit(host.origin, new_guest, host.ledger)
    if isinstance(answer, Refusal):
        return None
    score = host.ledger.score(new_guest.request, answer)
    return _Candidate(score, host.free_resources, host, answer)


POLICIES: dict[str, replay.MakePolicy] = {
    'epyc': Epyc,
    'kubelet': kubelet.Kubelet,
    'nova': StockNova,
}
