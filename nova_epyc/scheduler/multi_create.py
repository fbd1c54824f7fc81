# SPDX-License-Identifier: Apache-2.0
"""In nova-scheduler: makes a multi-create count our pins and fences.

Nova would consume the pins of its own fit, with no fence, and so send a host
more guests than it can claim. And it would start an affinity group on a host
that is too full of fences to hold the other members.
"""

from collections.abc import Callable
from typing import Any

from nova import utils
from nova.virt import hardware

from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler import search
from nova_epyc.scheduler.in_flight.room import Room
from nova_epyc.seams import base
from nova_epyc.seams import convert


def holds_group(current: search.Search, host: Any, alloc_req: Any) -> bool:
    """Say whether a host has room for the affinity group of a multi-create.

    Only the first member has a choice, so any other guest gets True.
    """
    count, latest = len(current.uuids), current.latest
    if latest.placed or not current.starts_affinity_group:
        return True
    if host.uuid in current.failed_group_hosts:
        return False
    if not host.numa_topology or fitting.allocator_of(host).fault:
        return True
    amounts = alloc_req['allocations'][host.uuid]['resources']
    # A host from Nova's fallback query may have no summary here.
    short = host.uuid in latest.providers and any(
        latest.free_in_placement(host.uuid, resource) < count * amount
        for resource, amount in amounts.items()
    )
    if short or Room.of_host_state(host).count(current.guest, count) < count:
        latest.group_too_large = True
        return False
    return True


def _consume(
    original: Callable[..., None],
    host: Any,
    /,
    spec_obj: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    request = fitting.pinning_request(spec_obj)
    if request is None:
        return original(host, spec_obj, *args, **kwargs)

    mapping = spec_obj.get_request_group_mapping()
    outcome = fitting.Fitter(spec_obj, request).fit(host, mapping)
    pci_requests = fitting.pci_requests(spec_obj)
    with utils.temporary_mutation(
        spec_obj, numa_topology=None, pci_requests=None
    ):
        original(host, spec_obj, *args, **kwargs)
    # Only a forced host gets here without a fit, and its claim refuses it.
    if isinstance(outcome, Refusal):
        return None
    topology = convert.instance_topology(
        spec_obj.flavor, convert.field(spec_obj, 'image'), outcome.assignment
    )
    host.numa_topology = hardware.numa_usage_from_instance_numa(
        host.numa_topology, topology
    )
    if pci_requests and host.pci_stats:
        host.pci_stats.apply_requests(pci_requests, mapping, topology.cells)
    return None


SEAM = base.Seam(
    'multi-create',
    (
        base.Point(
            'nova.scheduler.host_manager:'
            'HostState._locked_consume_from_request',
            'self spec_obj',
            _consume,
        ),
        base.Point(
            'nova.virt.hardware:numa_usage_from_instance_numa',
            'host_topology instance_topology',
        ),
        base.Point(
            'nova.pci.stats:PciDeviceStats.apply_requests',
            'self requests provider_mapping numa_cells',
        ),
    ),
)
