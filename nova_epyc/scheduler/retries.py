# SPDX-License-Identifier: Apache-2.0
"""In nova-scheduler: runs the tries of a ``Search``, and words a refusal."""

from collections.abc import Callable
from typing import Any

from nova import exception
from nova.scheduler import utils
from oslo_log import log as logging
import oslo_messaging

from nova_epyc.scheduler import fault_message
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler import search
from nova_epyc.seams import base
from nova_epyc.seams import convert

LOG = logging.getLogger(__name__)


def _select_destinations(
    original: Callable[..., Any],
    manager: Any,
    /,
    context: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    current = None
    with base.failing_open('read the request'):
        # Nova's RPC server passes these by keyword.
        current = _start(
            kwargs.get('spec_obj'),
            kwargs.get('instance_uuids'),
            bool(kwargs.get('return_alternates')),
        )
    if current is None:
        return original(manager, context, *args, **kwargs)

    token = search.CURRENT.set(current)
    try:
        while True:
            try:
                return original(manager, context, *args, **kwargs)
            except oslo_messaging.ExpectedException as error:
                if not _prepare_retry(current, manager, context):
                    _raise_with_reason(current, error.exc_info[1])
                    raise
            kwargs['spec_obj'] = current.spec_obj.obj_clone()
    finally:
        search.CURRENT.reset(token)


def _start(
    spec_obj: Any, uuids: list[str] | None, can_reschedule: bool
) -> search.Search | None:
    if spec_obj is None or not uuids or utils.request_is_rebuild(spec_obj):
        return None
    spec = convert.spec_of(spec_obj.flavor)
    pinned = spec.pins_l3 or convert.pins_cpus(
        convert.field(spec_obj, 'numa_topology')
    )
    if not (pinned or spec.needs_driver):
        return None
    # A copy, because each try leaves its choices in the request spec.
    return search.Search(spec_obj.obj_clone(), uuids, pinned, can_reschedule)


def _prepare_retry(current: search.Search, manager: Any, context: Any) -> bool:
    with base.failing_open('prepare another try'):
        placed = current.uuids[: current.latest.placed.total()]
        change = current.prepare_retry()
        held = manager.placement_client.get_allocs_for_consumer
        # Nova would add the next try's allocation to one that a failed
        # multi-create could not give back.
        if change and not any(held(context, u)['allocations'] for u in placed):
            LOG.info(
                'Scheduling again, %s.', change, instance_uuid=current.uuids[0]
            )
            return True
    return False


def _raise_with_reason(current: search.Search, error: Any) -> None:
    """Raise Nova's ``NoValidHost`` anew, if we know what was missing."""
    reason = None
    with base.failing_open('say what was missing'):
        # With no answer from Placement, the cause is not a lack of room.
        if current.latest.candidates is not None:
            request = fitting.request_of(current.spec_obj)
            if ours := request and fault_message.of(request, current.latest):
                reason = f'{error.kwargs["reason"]} {ours}'.strip()
    if reason:
        try:
            raise exception.NoValidHost(reason=reason)
        except exception.NoValidHost:
            # It takes hold of the exception that is being handled.
            raise oslo_messaging.ExpectedException() from None


def _get_allocation_candidates(
    original: Callable[..., Any],
    client: Any,
    /,
    context: Any,
    resources: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    current = search.CURRENT.get()
    # A try's second query is Nova's fallback, for VCPU in place of PCPU.
    if current is None or current.latest.candidates is not None:
        return original(client, context, resources, *args, **kwargs)

    if resources._limit:
        resources._limit *= current.limit_factor
    answer = original(client, context, resources, *args, **kwargs)
    if convert.spec_of(current.spec_obj.flavor).pins_l3:
        # This stops the fallback. It is for hosts with no cpu_dedicated_set,
        # which cannot take the guest; on others it would book shared CPUs.
        resources.cpu_pinning_requested = False
    if answer and answer[0] is not None:
        latest, found = current.latest, len(answer[0])
        latest.candidates, latest.providers = found, answer[1]
        latest.cut_off = bool(resources._limit and found >= resources._limit)
    return answer


SEAM = base.Seam(
    'retries',
    (
        base.Point(
            'nova.scheduler.manager:SchedulerManager.select_destinations',
            # A decorator hides its parameters. Its caller names them.
            wrapper=_select_destinations,
        ),
        base.Point(
            'nova.scheduler.rpcapi:SchedulerAPI.select_destinations',
            'self ctxt spec_obj instance_uuids',
            receives=True,
        ),
        base.Point(
            f'{base.PLACEMENT}.get_allocation_candidates',
            'self context resources',
            _get_allocation_candidates,
        ),
    ),
)
