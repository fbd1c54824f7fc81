# SPDX-License-Identifier: Apache-2.0
"""The scheduler filter, ``EpycTopologyFilter``."""

import collections
from collections.abc import Callable, Iterable
import functools
from typing import Any

from nova import objects
from nova.scheduler import utils
from nova.scheduler.filters import numa_topology_filter
from oslo_context import context
from oslo_log import log as logging

from nova_epyc import errors
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.request import Request
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler import patches
from nova_epyc.scheduler import search
from nova_epyc.seams import base
from nova_epyc.seams import convert

LOG = logging.getLogger(__name__)

_NO_CANDIDATE = Refusal(
    Code.NO_CANDIDATE, 'needs an allocation candidate; other filters left none'
)
_NOVA_REFUSES = Refusal(
    Code.NOVA_NUMA, "does not fit by Nova's own NUMA rules", 0.5
)


class EpycTopologyFilter(numa_topology_filter.NUMATopologyFilter):
    """Passes the hosts on which the units that a guest would own are free.

    It takes the place of ``NUMATopologyFilter``, which still judges every
    flavor that lacks ``hw:l3_pinning``.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        base.install(patches.SEAMS)

    def filter_all(
        self,
        filter_obj_list: Iterable[Any],
        spec_obj: Any,
        *args: Any,
        **kwargs: Any,
    ) -> list[Any]:
        hosts = list(filter_obj_list)
        if utils.request_is_rebuild(spec_obj):
            return hosts
        try:
            request = fitting.request_of(spec_obj)
        except errors.FlavorError as error:
            LOG.info('Request %s is refused: %s', _request_id(), error)
            return []
        # Nova's filter would clone the request for each host, and then pass
        # it. A cloud that never had that filter should not pay for that.
        if request is None and not convert.field(spec_obj, 'numa_topology'):
            return hosts

        if request and request.spec.pins_l3:
            judge = _l3_judge(spec_obj, request)
        else:
            # This calls host_passes, with whatever else Nova gives that.
            kept = set(super().filter_all(hosts, spec_obj, *args, **kwargs))

            def judge(host: Any) -> Refusal | None:
                if host in kept:
                    return None
                ours = request and fitting.allocator_of(host).check(request)
                return ours or _NOVA_REFUSES

        passed, refused = [], []
        for host in hosts:
            if refusal := judge(host):
                refused.append((host, refusal))
            else:
                passed.append(host)
        if current := search.CURRENT.get():
            current.latest.refused += [host for host, _ in refused]
        if request and refused and not passed:
            _report(refused, spec_obj)
        return passed

    def host_passes(
        self, host_state: Any, spec_obj: Any, *args: Any, **kwargs: Any
    ) -> bool:
        try:
            request = fitting.request_of(spec_obj)
        except errors.FlavorError:
            return False
        if request and request.spec.pins_l3:
            return not _l3_judge(spec_obj, request)(host_state)
        if request and fitting.allocator_of(host_state).check(request):
            return False
        return bool(super().host_passes(host_state, spec_obj, *args, **kwargs))


def _l3_judge(
    spec_obj: Any, request: Request
) -> Callable[[Any], Refusal | None]:
    """Return a function that gives a host's refusal, or None if it passes.

    Like Nova's filter, the function sets the host's limits and drops the
    allocation candidates that do not fit.
    """
    fitter = fitting.Fitter(spec_obj, request)
    networks = convert.field(spec_obj, 'network_metadata')

    # Nova's objects are slow to make, and nothing changes these.
    @functools.cache
    def limits(cpu_ratio: float, ram_ratio: float) -> Any:
        made = objects.NUMATopologyLimits(
            cpu_allocation_ratio=cpu_ratio, ram_allocation_ratio=ram_ratio
        )
        # The claim learns the guest's physnets from these alone.
        if networks:
            made.network_metadata = networks
        return made

    def judge(host: Any) -> Refusal | None:
        refusal = _NO_CANDIDATE
        candidates = []
        for candidate in host.allocation_candidates:
            outcome = fitter.fit(host, candidate['mappings'])
            if isinstance(outcome, Refusal):
                refusal = outcome
            else:
                candidates.append(candidate)
        host.allocation_candidates = candidates
        if not candidates:
            return refusal
        host.limits['numa_topology'] = limits(
            host.cpu_allocation_ratio, host.ram_allocation_ratio
        )
        return None

    return judge


def _request_id() -> str:
    current = context.get_current()
    return (current and current.request_id) or '(no id)'


def _report(refused: list[tuple[Any, Refusal]], spec_obj: Any) -> None:
    """Log why no host is left, and keep the nearest miss for the tenant."""
    counts = collections.Counter(refusal.code for _, refusal in refused)
    host, nearest = min(refused, key=lambda each: each[1].shortfall)
    if current := search.CURRENT.get():
        current.latest.nearest_miss = nearest
    LOG.info(
        'No host has room for request %(request)s. Hosts refused: '
        '%(counts)s. Nearest miss: on %(host)s the guest %(why)s.',
        {
            'request': _request_id(),
            'counts': ', '.join(f'{c}={n}' for c, n in counts.most_common()),
            'host': host.host,
            'why': nearest.message,
        },
        instance_uuid=convert.field(spec_obj, 'instance_uuid'),
    )
