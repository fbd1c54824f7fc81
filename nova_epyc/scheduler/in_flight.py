# SPDX-License-Identifier: Apache-2.0
"""Counts the guests that are on their way to a host.

Between a scheduler's choice and the compute node's claim, a guest is in
Placement but not in the host's NUMA topology. Placement cannot reserve a CCX,
so without this every request of a burst would be sent to the same last free
one.
"""

from collections.abc import Iterable, Sequence
import functools
from typing import Any, NamedTuple

from nova import context as nova_context
from nova import exception
from nova import objects as nova_objects
from nova.compute import vm_states
from nova.virt import hardware

from nova_epyc import errors
from nova_epyc.allocation import allocator
from nova_epyc.allocation import hostmap
from nova_epyc.allocation import result
from nova_epyc.allocation import state
from nova_epyc.allocation.request import Request
from nova_epyc.scheduler import fitting
from nova_epyc.seams import affinity
from nova_epyc.seams import objects


class _Wanted(NamedTuple):
    #: For a guest with ``hw:l3_pinning``.
    request: Request | None = None
    networks: Any = None
    devices: Sequence[Any] = ()
    #: For any other guest that has a NUMA topology.
    topology: Any = None


def has_room(
    context: Any,
    host: Any,
    host_map: hostmap.HostMap,
    consumers: set[str],
    spec_obj: Any,
) -> bool:
    """Whether a guest fits once those ahead of it have claimed.

    :param consumers: The host's other consumers in Placement.
    """
    # The count is from the same database row as the topology that the filter
    # saw, so when they agree the filter saw everyone.
    if len(consumers) == host.num_instances:
        return True

    # Read in this order, a guest that moves on meanwhile is counted once.
    mappings = nova_objects.InstanceMappingList.get_by_instance_uuids(
        context, list(consumers)
    )
    cell = nova_objects.CellMapping.get_by_uuid(context, host.cell_uuid)
    with nova_context.target_cell(context, cell) as in_cell:
        node = nova_objects.ComputeNode.get_by_uuid(in_cell, host.uuid)
        building = nova_objects.InstanceList.get_by_filters(
            in_cell,
            {
                'uuid': list(consumers),
                'vm_state': vm_states.BUILDING,
                'deleted': False,
            },
            expected_attrs=['numa_topology'],
        )
    topology = nova_objects.NUMATopology.obj_from_db_obj(node.numa_topology)

    coming = {m.instance_uuid for m in mappings if m.cell_mapping is None}
    for instance in building:
        if instance.host is None:
            coming.add(instance.uuid)
            continue
        coming.discard(instance.uuid)
        if instance.host == host.host and _uncounted(topology, instance):
            topology = hardware.numa_usage_from_instance_numa(
                topology, instance.numa_topology
            )

    ahead = [
        _wanted(mapping.instance_uuid)
        for mapping in sorted(mappings, key=lambda each: each.id)
        if mapping.instance_uuid in coming and not mapping.queued_for_delete
    ]
    # Nova's own fit goes first: it alone needs Nova's slow objects.
    for plain in (each.topology for each in ahead if each.topology):
        topology = hardware.numa_usage_from_instance_numa(
            topology,
            hardware.numa_fit_instance_to_host(
                topology, plain.obj_clone(), provider_mapping=None
            ),
        )
    nodes = objects.node_states(
        topology, host.cpu_allocation_ratio, host.ram_allocation_ratio
    )

    def all_then_ours(guests: Iterable[_Wanted]) -> bool:
        left, fits = nodes, False
        for guest in (*guests, _of(spec_obj)):
            assert guest.request is not None
            rule = affinity.of(
                topology, guest.networks, guest.devices, host.pci_stats
            )
            found = allocator.fit(host_map, left, guest.request, rule)
            fits = isinstance(found, result.Placement)
            if isinstance(found, result.Placement):
                left = state.consume(left, guest.request, found)
        return fits

    # They may claim in any order. As they were created, small guests can
    # crowd out a large one, which would then seem to need no room at all.
    as_created = [guest for guest in ahead if guest.request]
    largest_first = sorted(as_created, key=_vcpus, reverse=True)
    return all_then_ours(as_created) and all_then_ours(largest_first)


def _vcpus(guest: _Wanted) -> int:
    return guest.request.pinned_vcpus if guest.request else 0


def _uncounted(topology: Any, instance: Any) -> bool:
    """A claim saves the instance first, and the host's usage afterwards."""
    claimed = instance.numa_topology
    if not claimed or not claimed.cpu_pinning:
        return False
    free = {cpu for cell in topology.cells for cpu in cell.free_pcpus}
    return bool(claimed.cpu_pinning | claimed.cpuset_reserved <= free)


def _of(spec_obj: Any) -> _Wanted:
    request = fitting.request_of(spec_obj)
    if request is None or not request.spec.level:
        return _Wanted(topology=spec_obj.numa_topology)
    return _Wanted(
        request,
        objects.field(spec_obj, 'network_metadata'),
        fitting.pci_requests(spec_obj),
    )


# Every later request of a burst asks about the same guests. What a server
# wants cannot change before it is built.
@functools.lru_cache(maxsize=2048)
def _wanted(instance_uuid: str) -> _Wanted:
    try:
        return _of(
            nova_objects.RequestSpec.get_by_instance_uuid(
                nova_context.get_admin_context(), instance_uuid
            )
        )
    except (exception.RequestSpecNotFound, errors.FlavorError):
        return _Wanted()
