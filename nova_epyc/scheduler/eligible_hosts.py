# SPDX-License-Identifier: Apache-2.0
"""In nova-scheduler: makes Nova consider just the hosts that suit our keys.

* Placement is asked for our trait. It returns only its first 1,000
  candidates, and those might otherwise all be stock hosts.
* A forced host must have a host map. A forced boot skips every filter, and
  our trait stays in Placement after the driver is switched off.
* ``NUMATopologyFilter`` may stay enabled beside ours. It knows only the cells
  that the flavor and the image ask for, and would refuse hosts on which a
  guest gets others.
"""

from collections.abc import Callable
from typing import Any

from nova import exception
from nova.scheduler import request_filter
from nova.scheduler import utils
from oslo_log import log as logging

from nova_epyc import conf
from nova_epyc import errors
from nova_epyc.core.flavor import traits
from nova_epyc.scheduler import alternates
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler import search
from nova_epyc.seams import base
from nova_epyc.seams import convert
from nova_epyc.seams import encryption

LOG = logging.getLogger(__name__)


def require_epyc_host(
    ctxt: Any, request_spec: Any, *args: Any, **kwargs: Any
) -> bool:
    """Add our trait to a request that needs it. This is a request filter."""
    try:
        encryption.check_expanded(convert.extra_specs(request_spec.flavor))
        trait = traits.required_by(convert.spec_of(request_spec.flavor))
        if trait is None:
            return False
        fitting.request_of(request_spec)
    except errors.FlavorError as error:
        raise exception.RequestFilterFailed(reason=str(error)) from None
    request_spec.root_required.add(trait)
    return True


def _add_request_filter() -> None:
    if require_epyc_host not in request_filter.ALL_REQUEST_FILTERS:
        request_filter.ALL_REQUEST_FILTERS.append(require_epyc_host)


def _get_filtered_hosts(
    original: Callable[..., Any],
    manager: Any,
    /,
    hosts: Any,
    spec_obj: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    passed = original(manager, hosts, spec_obj, *args, **kwargs)
    # A rebuild stays where it is, even on a host that was rolled back.
    if not passed or utils.request_is_rebuild(spec_obj):
        return passed
    current = search.CURRENT.get()
    if request := fitting.request_of(spec_obj):
        able = []
        for host in passed:
            if refusal := fitting.allocator_of(host).check(request):
                LOG.info('Host %s is refused: %s', host.host, refusal.message)
            else:
                able.append(host)
        if current and not able:
            current.latest.nearest_miss = refusal
        passed = alternates.in_agreed_order(able, spec_obj)
    if current:
        current.latest.passed.update((host.uuid, host) for host in passed)
    return passed


def _numa_host_passes(
    original: Callable[..., bool],
    host_filter: Any,
    /,
    host_state: Any,
    spec_obj: Any,
    *args: Any,
    **kwargs: Any,
) -> bool:
    with base.failing_open('read the flavor'):
        request = fitting.request_of(spec_obj)
        chosen = request and (request.spec.max_nodes or request.flavor_numa)
        if chosen and _our_filter_is_enabled():
            return True
    return original(host_filter, host_state, spec_obj, *args, **kwargs)


def _our_filter_is_enabled() -> bool:
    return 'EpycTopologyFilter' in conf.CONF.filter_scheduler.enabled_filters


SEAM = base.Seam(
    'eligible hosts',
    (
        *convert.SEAM.points,
        base.Point(
            'nova.scheduler.host_manager:HostManager.get_filtered_hosts',
            'self hosts spec_obj',
            _get_filtered_hosts,
        ),
        base.Point(
            'nova.scheduler.filters.numa_topology_filter:'
            'NUMATopologyFilter.host_passes',
            'self host_state spec_obj',
            _numa_host_passes,
        ),
    ),
    _add_request_filter,
)
