# SPDX-License-Identifier: Apache-2.0
"""In nova-compute: a lost race for CPUs or pages is no fault of the host.

Nova counts it as a failed build, and ``BuildFailureWeigher`` then avoids the
host until a build succeeds there, which is the very thing that it prevents.
"""

from collections.abc import Callable
from typing import Any

from nova import exception

from nova_epyc.seams import base
from nova_epyc.seams import convert
from nova_epyc.seams import usage

Original = Callable[..., Any]


def note(claim: Any, node: Any, test: Callable[[Any], str | None]) -> None:
    """Mark a refused build that would fit, were all the CPUs and pages free.

    :param test: Gives the reason why the guest does not fit a compute node.
    """
    # Plain pinned guests lose too: Placement cannot see a fence.
    if claim.migration or not convert.pins_cpus(claim.numa_topology):
        return
    topology = convert.host_topology(node)
    nodes = [each.emptied() for each in convert.node_states(topology)]
    idle = node.obj_clone()
    idle.numa_topology = usage.topology_with(topology, nodes)._to_json()
    claim.instance_ref.epyc_lost_race = not (test(idle) or claim._test_pci())


def _build(
    original: Original,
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
            vars(instance).pop('epyc_lost_race', False)
            and _deallocate(manager, context, instance)
        ):
            raise
        # Nova's own way to reschedule without blaming the host.
        raise exception.RescheduledByPolicyException(
            instance_uuid=instance.uuid, reason=error.kwargs['reason']
        ) from error


def _deallocate(manager: Any, context: Any, instance: Any) -> bool:
    """Free an instance's allocation, and tell whether that worked."""
    # With no host left to try, Nova's reschedule would leave it behind.
    with base.failing_open('free the allocation of a lost claim'):
        return bool(
            manager.reportclient.delete_allocation_for_instance(
                context, instance.uuid, force=True
            )
        )
    return False


SEAM = base.Seam(
    'lost claims',
    (
        base.Point(
            'nova.compute.manager:ComputeManager._build_and_run_instance',
            'self context instance',
            _build,
        ),
        base.Point('nova.compute.claims:Claim._test_pci', 'self'),
        base.Point('nova.objects:NUMATopology._to_json', 'self'),
        base.Point(
            f'{base.PLACEMENT}.delete_allocation_for_instance',
            'self context uuid consumer_type force',
        ),
    ),
)
