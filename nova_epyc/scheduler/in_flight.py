# SPDX-License-Identifier: Apache-2.0
"""Counts the guests that are on their way to a host.

Between a scheduler's choice and the compute node's claim, a guest is in
Placement but not in the host's NUMA topology. Placement cannot reserve a CCX,
so without this every request of a burst would be sent to the same last free
one.
"""

from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects as nova_objects
from nova.compute import vm_states
from nova.virt import hardware

from nova_epyc import errors
from nova_epyc.allocation import allocator
from nova_epyc.allocation import hostmap
from nova_epyc.allocation import result
from nova_epyc.scheduler import fitting
from nova_epyc.seams import affinity
from nova_epyc.seams import objects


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

    for mapping in sorted(mappings, key=lambda each: each.id):
        if mapping.instance_uuid in coming and not mapping.queued_for_delete:
            try:
                other = nova_objects.RequestSpec.get_by_instance_uuid(
                    context, mapping.instance_uuid
                )
                claimed = _claim(host, host_map, topology, other)
            except (exception.RequestSpecNotFound, errors.FlavorError):
                continue
            topology = hardware.numa_usage_from_instance_numa(
                topology, claimed
            )
    return _claim(host, host_map, topology, spec_obj) is not None


def _uncounted(topology: Any, instance: Any) -> bool:
    """A claim saves the instance first, and the host's usage afterwards."""
    claimed = instance.numa_topology
    if not claimed or not claimed.cpu_pinning:
        return False
    free = {cpu for cell in topology.cells for cpu in cell.free_pcpus}
    return bool(claimed.cpu_pinning | claimed.cpuset_reserved <= free)


def _claim(
    host: Any, host_map: hostmap.HostMap, topology: Any, spec_obj: Any
) -> Any:
    """The NUMA topology that the host's claim would give a guest, if any."""
    request = fitting.request_of(spec_obj)
    if request is None or not request.spec.level:
        return hardware.numa_fit_instance_to_host(
            topology, spec_obj.numa_topology, provider_mapping=None
        )
    outcome = allocator.fit(
        host_map,
        objects.node_states(
            topology, host.cpu_allocation_ratio, host.ram_allocation_ratio
        ),
        request,
        affinity.of(
            topology,
            objects.field(spec_obj, 'network_metadata'),
            fitting.pci_requests(spec_obj),
            host.pci_stats,
        ),
    )
    if isinstance(outcome, result.Refusal):
        return None
    return objects.instance_topology(
        spec_obj.flavor, objects.field(spec_obj, 'image'), outcome
    )
