# SPDX-License-Identifier: Apache-2.0
"""In nova-compute: a lost race for pinned CPUs is no fault of the host.

Nova counts it as a failed build, and ``BuildFailureWeigher`` then shuns the
host until a build succeeds there, which is the very thing that it prevents.
"""

from collections.abc import Callable
from typing import Any

from nova import exception

from nova_epyc.seams import base


def _build(
    original: Callable[..., Any],
    manager: Any,
    context: Any,
    instance: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    try:
        return original(manager, context, instance, *args, **kwargs)
    except exception.RescheduledException as error:
        if not (
            isinstance(
                error.__context__, exception.ComputeResourcesUnavailable
            )
            and hasattr(manager.driver, 'epyc_host_map')
            # Plain pinned guests lose too: Placement cannot see a fence.
            and instance.numa_topology
            and any(cell.pcpuset for cell in instance.numa_topology.cells)
        ):
            raise
        # Nova's own way to reschedule without blaming the host. With no host
        # left to try, that way leaves the allocation behind.
        manager.reportclient.delete_allocation_for_instance(
            context, instance.uuid, force=True
        )
        raise exception.RescheduledByPolicyException(
            instance_uuid=instance.uuid, reason=error.kwargs['reason']
        ) from error


SEAM = base.Seam(
    'lost claims',
    (
        base.Point(
            'nova.compute.manager:ComputeManager._build_and_run_instance',
            'self context instance',
            _build,
        ),
        base.Point('nova.exception:RescheduledByPolicyException'),
    ),
)
