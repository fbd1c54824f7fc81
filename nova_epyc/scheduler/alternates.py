# SPDX-License-Identifier: Apache-2.0
"""In nova-scheduler: picks the alternates that a burst reaches last.

Nova's alternates are the runners-up. Under packing those are the tightest
fits, and so the likeliest to be full by the time that a reschedule needs them.
"""

from collections.abc import Callable
from typing import Any

from nova_epyc import conf
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.scheduler import fitting
from nova_epyc.seams import base


def _orders_alternates(spec_obj: Any) -> bool:
    with base.failing_open('read the flavor'):
        return bool(
            conf.CONF.epyc.avoid_races and fitting.pinning_request(spec_obj)
        )
    return False


def in_agreed_order(hosts: list[Any], spec_obj: Any) -> list[Any]:
    """Sort hosts so that every scheduler breaks a tie in the same way."""
    if not _orders_alternates(spec_obj):
        return hosts
    # Nova leaves ties in hash order, which differs from process to process.
    return sorted(hosts, key=lambda host: host.uuid or '')


def _get_alternate_hosts(
    original: Callable[..., Any],
    manager: Any,
    /,
    selected_hosts: Any,
    spec_obj: Any,
    hosts: Any,
    index: int,
    num_alts: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if num_alts and _orders_alternates(spec_obj):
        with base.failing_open('order the alternates'):
            if index:
                # Nova would do this after a multi-create, and undo our order.
                hosts = manager._get_sorted_hosts(spec_obj, hosts, index)
                index = 0
            hosts = _emptiest_first(spec_obj, hosts)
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


def _emptiest_first(spec_obj: Any, hosts: list[Any]) -> list[Any]:
    request = fitting.request_of(spec_obj)
    assert request is not None
    fitter = fitting.Fitter(spec_obj, request)

    def risk(host: Any) -> tuple[int, ...]:
        fit = fitter.fit(host)
        fullness = (0, 0) if isinstance(fit, Refusal) else fit.fullness
        return host.failed_builds, *fullness

    # Of hosts that look equally empty, a burst reaches the lowest ranked last.
    lowest_first = hosts[::-1]
    return sorted(lowest_first, key=risk)


SEAM = base.Seam(
    'alternates',
    (
        base.Point(
            'nova.scheduler.manager:SchedulerManager._get_sorted_hosts',
            'self spec_obj host_states index',
        ),
        base.Point(
            'nova.scheduler.manager:SchedulerManager._get_alternate_hosts',
            'self selected_hosts spec_obj hosts index num_alts',
            _get_alternate_hosts,
        ),
    ),
)
