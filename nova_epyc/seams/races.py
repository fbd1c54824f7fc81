# SPDX-License-Identifier: Apache-2.0
"""In nova-scheduler: keeps concurrent builds from racing for one unit.

Placement is the one record that all schedulers share. So a build looks at a
host's other consumers before it allocates there, and again afterwards. Of two
that allocate at once, at least one sees the other.
"""

from collections.abc import Callable
import random
import time
from typing import Any

from nova import exception
from nova import objects as nova_objects
from oslo_log import log as logging

from nova_epyc.allocation import result
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler import in_flight
from nova_epyc.seams import base
from nova_epyc.seams import objects
from nova_epyc.topology import cpuset

LOG = logging.getLogger(__name__)

Original = Callable[..., Any]

_ATTEMPTS = 3
_MOST_SECONDS_APART = 0.5


def _sorted_hosts(
    original: Original,
    manager: Any,
    spec_obj: Any,
    host_states: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not objects.spec_of(spec_obj.flavor).level:
        return original(manager, spec_obj, host_states, *args, **kwargs)
    # Nova leaves ties in hash order, which differs from process to process.
    # The choice of alternates needs all schedulers to agree.
    ordered = sorted(host_states, key=lambda host: host.uuid)
    hosts = original(manager, spec_obj, ordered, *args, **kwargs)
    # Nova passes the allocation alone to the next step.
    spec_obj._epyc_hosts = hosts
    return hosts


def _claim_resources(
    original: Original,
    context: Any,
    client: Any,
    spec_obj: Any,
    instance_uuid: str,
    alloc_req: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def allocate() -> Any:
        return original(
            context,
            client,
            spec_obj,
            instance_uuid,
            alloc_req,
            *args,
            **kwargs,
        )

    hosts = getattr(spec_obj, '_epyc_hosts', ())
    host = next((h for h in hosts if h.uuid in alloc_req['allocations']), None)
    # Undoing a move's allocation could take the one on its source too.
    if host is None or not _is_new(context, instance_uuid):
        return allocate()
    request = fitting.request_of(spec_obj)
    host_map = fitting.map_of(host, request) if request else None
    if host_map is None or isinstance(host_map, result.Refusal):
        return allocate()

    def others() -> set[str]:
        found = client.get_allocations_for_resource_provider(
            context, host.uuid
        )
        return set(found.allocations) - {instance_uuid}

    def has_room(consumers: set[str]) -> bool:
        return in_flight.has_room(context, host, host_map, consumers, spec_obj)

    allocated = False
    try:
        for _ in range(_ATTEMPTS):
            before = others()
            if not has_room(before):
                break
            if not (allocated := allocate()):
                return False
            after = others()
            if after <= before or has_room(after):
                return True
            # The other may be backing off too. Then the quicker one wins.
            client.delete_allocation_for_instance(
                context, instance_uuid, force=True
            )
            allocated = False
            time.sleep(random.uniform(0, _MOST_SECONDS_APART))
    except Exception:
        # This only saves reschedules. The host's claim has the last word.
        LOG.exception('Cannot count the builds bound for host %s', host.host)
        return allocated or allocate()
    LOG.info(
        'Skipping host %s: builds that it has not yet claimed leave no room.',
        host.host,
        instance_uuid=instance_uuid,
    )
    return False


def _is_new(context: Any, instance_uuid: str) -> bool:
    try:
        mapping = nova_objects.InstanceMapping.get_by_instance_uuid(
            context, instance_uuid
        )
    except exception.InstanceMappingNotFound:
        return False
    return mapping.cell_mapping is None


def _alternates(
    original: Original,
    manager: Any,
    selected_hosts: Any,
    spec_obj: Any,
    hosts: Any,
    index: int,
    num_alts: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if num_alts and objects.spec_of(spec_obj.flavor).level:
        request = fitting.request_of(spec_obj)
        assert request is not None
        fitter = fitting.Fitter(spec_obj, request)
        if index:
            # Nova would do this after a multi-create, and undo our order.
            hosts = manager._get_sorted_hosts(spec_obj, hosts, index)
            index = 0
        # The runners-up are the tightest fits, and so the likeliest to be
        # full by the time that a reschedule needs them. Of hosts that look
        # equally empty, a burst reaches the lowest ranked last.
        lowest_first = hosts[::-1]
        hosts = sorted(lowest_first, key=lambda h: _fullness(fitter, h))
    return original(
        manager,
        selected_hosts,
        spec_obj,
        hosts,
        index,
        num_alts,
        *args,
        **kwargs,
    )


def _fullness(fitter: fitting.Fitter, host: Any) -> tuple[int, int, int]:
    """Failed builds count first, then free L3 domains, then free CPUs."""
    fit = fitter.fit(host)
    if isinstance(fit, result.Refusal):
        return host.failed_builds, 0, 0
    assert fit.host_map.host is not None
    free = cpuset.union(node.free for node in fit.nodes)
    whole = sum(not d.cpus & ~free for d in fit.host_map.host.l3_domains)
    return host.failed_builds, -whole, -free.bit_count()


SEAM = base.Seam(
    'races',
    (
        base.Point(
            'nova.scheduler.manager:SchedulerManager._get_sorted_hosts',
            'self spec_obj host_states',
            _sorted_hosts,
        ),
        base.Point(
            'nova.scheduler.manager:utils.claim_resources',
            'ctx client spec_obj instance_uuid alloc_req',
            _claim_resources,
        ),
        base.Point(
            'nova.scheduler.manager:SchedulerManager._get_alternate_hosts',
            'self selected_hosts spec_obj hosts index num_alts',
            _alternates,
        ),
        base.Point(
            'nova.scheduler.client.report:'
            'SchedulerReportClient.get_allocations_for_resource_provider',
            'self context rp_uuid',
        ),
    ),
)
