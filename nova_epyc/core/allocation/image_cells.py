# SPDX-License-Identifier: Apache-2.0
"""Keeps an image from making a guest own more CPUs than its flavor would.

Each NUMA cell takes units of its own, and a tenant's image can ask for any
number of cells. A guest gets its image's cells where they cost no more CPUs
than the flavor's. Elsewhere it gets the flavor's cells.
"""

from collections.abc import Callable

from nova_epyc.core.allocation import planning
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology.cpuset import Mask

_COSTLY_MASK = Refusal(
    Code.MAX_FENCED,
    'needs more CPUs than its flavor gives, for the hw_cpu_realtime_mask of '
    'its image',
)


def fit(
    request: Request,
    place: Callable[[Request], Assignment | Refusal],
    plan: Callable[[Request], planning.Plan | Refusal],
) -> Assignment | Refusal:
    """Place a guest whose image changes its NUMA topology.

    :param place: Places a request on the host, as it stands.
    :param plan: Gives what a request demands of this kind of host.
    """
    assert request.flavor_numa is not None
    budget = plan(request.with_numa(request.flavor_numa))
    fallback = request.with_flavor_cells()
    if _within(budget, plan(request)):
        wished = place(request)
        if isinstance(wished, Assignment) and wished.fenced:
            # Where units differ in size, the free ones decide the cost.
            other = place(fallback)
            if isinstance(other, Assignment) and other.fenced < wished.fenced:
                return other
        return wished

    found = place(fallback) if _within(budget, plan(fallback)) else None
    if not isinstance(found, Assignment) and request.owned_now:
        # A guest that already has these cells must still be able to move.
        kept = place(request)
        if (
            isinstance(kept, Assignment)
            and kept.owned.bit_count() <= request.owned_now
        ):
            return kept
    return found or _COSTLY_MASK


def _within(
    budget: planning.Plan | Refusal, wanted: planning.Plan | Refusal
) -> bool:
    """Tell whether a request costs no more CPUs than the budget does."""
    if isinstance(budget, Refusal) or isinstance(wanted, Refusal):
        return True
    level, host = wanted.attempts[-1].level, wanted.host
    if level is Level.THREAD:
        return True
    domains = [domain.cpus for domain in host.l3_domains]
    units = {Level.CCD: host.ccds, Level.CCX: domains}.get(level, host.cores)
    # As on stock Nova, a mixed guest's image may pin more of its vCPUs.
    # Placement counts those.
    more = max(wanted.request.pinned_vcpus - budget.request.pinned_vcpus, 0)
    domain = max(domains, key=int.bit_count)
    return all(
        _cpus(wanted, unit, domain) <= _cpus(budget, unit, domain) + more
        for unit in {each.bit_count(): each for each in units}.values()
    )


def _cpus(plan: planning.Plan, unit: Mask, domain: Mask) -> int:
    """Count the CPUs that a guest would own, were all units like this one."""
    size, total = unit.bit_count(), 0
    for demand in plan.attempts[-1].demands:
        cpus = demand.cores * plan.host.threads_per_core
        if demand.share and demand.level.owns_l3:
            cpus = max(cpus, demand.vcpus // demand.share * domain.bit_count())
        total += -(-cpus // size) * size
    return total
