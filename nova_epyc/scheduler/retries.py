# SPDX-License-Identifier: Apache-2.0
"""In nova-scheduler: tries again before it refuses a pinned guest.

Placement cannot see a fence. A host that is full of them still shows free
``PCPU``, so it can crowd a host that has room out of a cut-off list of
candidates, or take the first member of a group that it cannot hold.
"""

from collections.abc import Callable
import itertools
from typing import Any

from nova.scheduler import utils
from oslo_log import log as logging
import oslo_messaging

from nova_epyc.scheduler import fitting
from nova_epyc.scheduler import search
from nova_epyc.scheduler.in_flight import room
from nova_epyc.seams import base
from nova_epyc.seams import convert

LOG = logging.getLogger(__name__)

Original = Callable[..., Any]


def _select(
    original: Original, manager: Any, context: Any, *args: Any, **kwargs: Any
) -> Any:
    spec_obj, guests = kwargs.get('spec_obj'), kwargs.get('instance_uuids')
    if (
        not guests
        or not convert.pins_cpus(convert.field(spec_obj, 'numa_topology'))
        or utils.request_is_rebuild(spec_obj)
    ):
        return original(manager, context, *args, **kwargs)

    # Each try leaves its choices in the request spec.
    untouched = kwargs['spec_obj'].obj_clone()
    current = search.Search(guests)
    token = search.CURRENT.set(current)
    try:
        while True:
            try:
                return original(manager, context, *args, **kwargs)
            except oslo_messaging.ExpectedException:  # It holds NoValidHost.
                change = current.widen()
                if not (change and _left_nothing(manager, context, guests)):
                    raise
            LOG.info('Scheduling again, %s.', change, instance_uuid=guests[0])
            kwargs['spec_obj'] = untouched.obj_clone()
    finally:
        search.CURRENT.reset(token)


def _left_nothing(manager: Any, context: Any, guests: list[str]) -> bool:
    """Whether a failed multi-create gave back all that it had allocated.

    Nova would add the next try's allocation to one that is left.
    """
    with base.failing_open('check the allocations of a failed request'):
        held = manager.placement_client.get_allocs_for_consumer
        return not any(held(context, g)['allocations'] for g in guests[:-1])
    return False


def _candidates(
    original: Original, client: Any, context: Any, resources: Any
) -> Any:
    current = search.CURRENT.get()
    if current is None:
        return original(client, context, resources)
    if current.unlimited:
        resources._limit = None
    answer = original(client, context, resources)
    found = len((answer and answer[0]) or ())
    if resources._limit and found >= resources._limit:
        current.latest.cut_off = True
    return answer


def _sorted_hosts(
    original: Original, manager: Any, spec_obj: Any, hosts: Any, index: int
) -> Any:
    hosts = original(manager, spec_obj, hosts, index)
    current = search.CURRENT.get()
    if current is None:
        return hosts
    if (
        len(current.guests) > 1
        and fitting.group_policy(spec_obj) == 'affinity'
    ):
        chosen = spec_obj.instance_group.hosts
        if not chosen:
            with base.failing_open('find a host for the affinity group'):
                hosts = _for_group(current, spec_obj, hosts)
        elif index == 1:
            # Nova adds each member's host, so one entry is the first one's.
            first = (
                h.uuid for h in current.latest.hosts if [h.host] == chosen
            )
            current.latest.group_host = next(first, None)
    current.latest.hosts = hosts
    return hosts


def _for_group(
    current: search.Search, spec_obj: Any, hosts: list[Any]
) -> list[Any]:
    """The hosts from the best one on that holds every member."""
    member = room.PendingGuest.of_spec(spec_obj)

    def too_small(host: Any) -> bool:
        topology = host.numa_topology
        ledger = fitting.ledger_of(host, topology)
        if ledger.allocator.fault or not topology:
            return False
        left = room.Room(ledger, topology, host.pci_stats)
        return not left.holds(member, len(current.guests))

    untried = (host for host in hosts if host.uuid not in current.passed_over)
    return list(itertools.dropwhile(too_small, untried))


SEAM = base.Seam(
    'retries',
    (
        base.Point(
            'nova.scheduler.manager:SchedulerManager.select_destinations',
            # A decorator hides its parameters. Its caller names them.
            wrapper=_select,
        ),
        base.Point(
            'nova.scheduler.rpcapi:SchedulerAPI.select_destinations',
            'self ctxt spec_obj instance_uuids',
        ),
        base.Point(
            f'{base.PLACEMENT}.get_allocation_candidates',
            'self context resources',
            _candidates,
        ),
        base.Point(
            'nova.scheduler.utils:ResourceRequest.__init__', sets='_limit'
        ),
        base.Point(
            'nova.scheduler.manager:SchedulerManager._get_sorted_hosts',
            'self spec_obj host_states index',
            _sorted_hosts,
        ),
    ),
)
