# SPDX-License-Identifier: Apache-2.0
"""``EpycWeigher``."""

from collections.abc import Sequence
import math
from typing import Any

from nova.scheduler import utils
from nova.scheduler import weights

from nova_epyc import conf
from nova_epyc.core.allocation import scoring
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.topology import hostmap
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler import patches
from nova_epyc.seams import base
from nova_epyc.seams import convert


class EpycWeigher(weights.BaseHostWeigher):
    """Prefers the host that aligns a guest best, then the tightest fit.

    It weighs hosts by rank, so that no sum of lesser differences can outweigh
    a greater one. A flavor with only ``hw:l3_affinity`` prefers the hosts that
    give homes. Other flavors weigh the same everywhere.
    """

    minval = 0.0
    maxval = 1.0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        base.install(patches.SEAMS)
        self._options = conf.CONF.epyc

    def weight_multiplier(
        self, host_state: Any, *args: Any, **kwargs: Any
    ) -> float:
        return _multiplier(host_state, self._options.weight_multiplier)

    def _weigh_object(self, *args: Any, **kwargs: Any) -> float:
        raise NotImplementedError('a rank needs all the hosts')

    def weigh_objects(
        self, weighed: Sequence[Any], spec_obj: Any, *args: Any, **kwargs: Any
    ) -> list[float]:
        hosts = [each.obj for each in weighed]
        if request := fitting.pinning_request(spec_obj):
            return self._weigh_for_pins(hosts, spec_obj, request)
        if convert.spec_of(spec_obj.flavor).affinity:
            return self._weigh_for_home(hosts, spec_obj)
        return [0.0] * len(hosts)

    def _weigh_for_home(
        self, hosts: Sequence[Any], spec_obj: Any
    ) -> list[float]:
        # Hosts that give homes weigh alike, so Nova's weighers choose among
        # them. A negative multiplier asks to spread, not to avoid such hosts.
        return [
            math.copysign(1, self.weight_multiplier(host))
            if suits_group and _gives_homes(host)
            else 0.0
            for host, suits_group in zip(
                hosts, _best_for_group(hosts, spec_obj), strict=True
            )
        ]

    def _weigh_for_pins(
        self, hosts: Sequence[Any], spec_obj: Any, request: Request
    ) -> list[float]:
        fitter = fitting.Fitter(spec_obj, request)
        policy = fitting.group_policy(spec_obj)
        scores = [_score(fitter, host, policy) for host in hosts]
        known = [score for score in scores if score]
        alignments = _ranks({score.alignment for score in known})
        packings = _ranks({score.packing for score in known})

        default = self._options.weight_multiplier
        found = []
        for host, score in zip(hosts, scores, strict=True):
            alignment = alignments[score.alignment] if score else -1
            packing = packings[score.packing] if score else 0
            if _multiplier(host, default) < 0:
                # Spreading must not turn into seeking the worst alignment.
                alignment = len(alignments) - 1 - alignment
            found.append((alignment, packing))
        ranks = {key: n for n, key in enumerate(sorted(set(found)))}
        return [ranks[key] / max(len(ranks) - 1, 1) for key in found]


def _multiplier(host: Any, default: float) -> float:
    if not host.aggregates:
        return float(default)
    return float(
        utils.get_weight_multiplier(host, 'epyc_weight_multiplier', default)
    )


def _gives_homes(host: Any) -> bool:
    host_map = fitting.allocator_of(host).host_map
    return bool(
        host_map.host
        and host_map.host.l3_domains
        and hostmap.Feature.AFFINITY in host_map.features
    )


def _best_for_group(hosts: Sequence[Any], spec_obj: Any) -> list[bool]:
    """Say of each host whether it is among the best for the server group."""
    policy = fitting.group_policy(spec_obj)
    if policy not in ('soft-affinity', 'soft-anti-affinity'):
        return [True] * len(hosts)
    members = set(spec_obj.instance_group.members)
    counts = [len(members.intersection(host.instances)) for host in hosts]
    best = (max if policy == 'soft-affinity' else min)(counts, default=0)
    return [count == best for count in counts]


def _score(
    fitter: fitting.Fitter, host: Any, policy: str | None
) -> scoring.Score | None:
    # The scheduler claims a host's first candidate.
    candidates = host.allocation_candidates
    mapping = candidates[0]['mappings'] if candidates else None
    fit = fitter.fit(host, mapping)
    if isinstance(fit, Refusal):
        return None
    if policy == 'affinity':
        # The members to come can go nowhere else, so room comes first.
        return scoring.Score(fit.fullness, ())
    if policy in ('soft-affinity', 'soft-anti-affinity'):
        # The group's own weigher chooses among the hosts that align it best.
        return fit.score._replace(packing=())
    return fit.score


def _ranks(costs: set[tuple[int, ...]]) -> dict[tuple[int, ...], int]:
    """Map each cost to its rank. The lowest cost gets the highest rank."""
    return {cost: n for n, cost in enumerate(sorted(costs, reverse=True))}
