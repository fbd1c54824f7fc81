# SPDX-License-Identifier: Apache-2.0
"""Finds the guests that are on their way to a host.

Between a scheduler's choice and the compute node's claim, a guest is in
Placement but not in the host's NUMA topology. That holds for a build, an
unshelve, an evacuation, a resize and a migration alike.
"""

import collections
from collections.abc import Collection, Iterable
import dataclasses
import datetime
from typing import Any, NamedTuple

from nova import exception
from nova import objects
from nova.compute import task_states
from nova.compute import vm_states
import nova.context
from nova.pci import stats
from nova.virt import hardware
from oslo_utils import timeutils

from nova_epyc.core.guest.assignment import LOST_AFTER_SECONDS
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler.in_flight import room
from nova_epyc.seams import convert
from nova_epyc.seams import moving_guests

# The tasks that a guest can have from its scheduling to the end of its claim.
_CLAIMING = [
    task_states.UNSHELVING,
    task_states.SPAWNING,
    task_states.REBUILDING,
    task_states.RESIZE_PREP,
    task_states.MIGRATING,
]
_MOVING = ['accepted', 'pre-migrating', 'queued', 'preparing', 'running']
_ATTRIBUTES = [
    'flavor',
    'migration_context',
    'numa_topology',
    'pci_requests',
    'system_metadata',
    'vcpu_model',
]


class HostGuests(NamedTuple):
    #: What the host has left, after every claim that has been made.
    room: room.Room
    #: By UUID, the guests that are yet to claim CPUs, pages or devices there.
    #: The oldest comes first.
    in_flight: dict[str, room.PendingGuest]
    #: The UUIDs of the guests that have been on their way for too long.
    lost: set[str]


class _Arrival(NamedTuple):
    uuid: str
    #: When the build or move began, with a row id to order one second's.
    since: tuple[datetime.datetime, int]
    guest: room.PendingGuest
    #: The guest's ``InstanceNUMATopology`` here, once a claim has saved it.
    claimed: Any = None


def read(context: Any, host: Any, consumers: Collection[str]) -> HostGuests:
    """Read a host's usage, and how far each of its consumers has got.

    :param consumers: The UUIDs of the host's consumers in Placement.
    """
    # Guests move on while this reads. To count each once: note those that may
    # be in flight, then read the host, and only then see how far they got.
    mappings = objects.InstanceMappingList.get_by_instance_uuids(
        context, list(consumers)
    )
    unbuilt = {m.instance_uuid: m for m in mappings if not m.cell_mapping}
    own_cell = objects.CellMapping.get_by_uuid(context, host.cell_uuid)
    busy = {
        cell: _claiming_uuids(context, cell, uuids)
        for cell, uuids in _uuids_by_cell(mappings, own_cell).items()
    }
    busy.setdefault(own_cell, set()).update(unbuilt)

    with nova.context.target_cell(context, own_cell) as in_cell:
        node = objects.ComputeNode.get_by_uuid(in_cell, host.uuid)

    arrivals = []
    for cell, uuids in busy.items():
        for instance in _instances(context, cell, uuids, _ATTRIBUTES):
            unbuilt.pop(instance.uuid, None)
            arrivals.append(_arrival(instance, host.host, consumers))
    arrivals += [_build_arrival(context, each) for each in unbuilt.values()]

    claimed, in_flight, lost = [], {}, set()
    for each in sorted(filter(None, arrivals), key=lambda each: each.since):
        if each.claimed:
            claimed.append(each)
        elif timeutils.is_older_than(each.since[0], LOST_AFTER_SECONDS):
            lost.add(each.uuid)
        elif each.guest.topology or each.guest.devices:
            in_flight[each.uuid] = each.guest
    return HostGuests(_room(host, node, claimed), in_flight, lost)


def moving(context: Any, host: Any) -> set[str]:
    """Return the UUIDs of the guests that are moving to or from a host."""
    cell = objects.CellMapping.get_by_uuid(context, host.cell_uuid)
    with nova.context.target_cell(context, cell) as in_cell:
        moves = objects.MigrationList.get_in_progress_by_host_and_node(
            in_cell, host.host, host.nodename
        )
    return {move.instance_uuid for move in moves}


def _uuids_by_cell(
    mappings: Iterable[Any], own_cell: Any
) -> dict[Any, list[str]]:
    # A cross-cell resize brings a guest from another cell.
    cells = {own_cell.uuid: own_cell}
    uuids = collections.defaultdict(list)
    for mapping in mappings:
        if cell := mapping.cell_mapping:
            uuids[cells.setdefault(cell.uuid, cell)].append(
                mapping.instance_uuid
            )
    return uuids


def _claiming_uuids(
    context: Any, cell: Any, uuids: Collection[str]
) -> set[str]:
    return {
        instance.uuid
        for state in (
            {'vm_state': vm_states.BUILDING},
            {'task_state': _CLAIMING},
        )
        for instance in _instances(context, cell, uuids, [], **state)
    }


def _instances(
    context: Any,
    cell: Any,
    uuids: Collection[str],
    attributes: list[str],
    **state: object,
) -> Any:
    if not uuids:
        return []
    with nova.context.target_cell(context, cell) as in_cell:
        return objects.InstanceList.get_by_filters(
            in_cell,
            {'uuid': list(uuids), 'deleted': False, **state},
            expected_attrs=attributes,
        )


def _build_arrival(context: Any, mapping: Any) -> _Arrival | None:
    """Return the arrival of a new guest that is not yet in a cell."""
    uuid = mapping.instance_uuid
    if mapping.queued_for_delete:
        return None
    try:
        guest = room.PendingGuest.of_spec(
            objects.RequestSpec.get_by_instance_uuid(context, uuid)
        )
    except exception.RequestSpecNotFound:
        return None
    return _Arrival(uuid, (mapping.created_at, mapping.id), guest)


def _arrival(
    instance: Any, host: str, consumers: Collection[str]
) -> _Arrival | None:
    """Return a busy instance's arrival on a host, or None if it has none."""
    if move := _current_migration(instance):
        # A move starts while the guest is still a consumer of its source.
        # Before it schedules, it hands that allocation to the migration.
        if instance.host == host and move.uuid not in consumers:
            return None
        return _migration_arrival(instance, move, host)
    building = instance.vm_state == vm_states.BUILDING
    since = instance.created_at if building else instance.updated_at
    if instance.host == host and instance.numa_topology:
        claimed = instance.numa_topology
    elif not instance.host and (building or instance.task_state):
        claimed = None
    else:
        return None
    guest = _pending_guest(instance, instance.flavor)
    return _Arrival(instance.uuid, (since, instance.id), guest, claimed)


def _current_migration(instance: Any) -> Any:
    if not instance.host or instance.vm_state == vm_states.BUILDING:
        return None
    moves = objects.MigrationList.get_by_filters(
        instance.obj_context,
        {'instance_uuid': instance.uuid, 'status': _MOVING},
    )
    return max(moves, key=lambda move: move.id, default=None)


def _migration_arrival(instance: Any, move: Any, host: str) -> _Arrival | None:
    flavor = instance.flavor
    if move.migration_type == 'resize':
        flavor = objects.Flavor.get_by_id(
            instance.obj_context, move.new_instance_type_id
        )
    guest = _pending_guest(instance, flavor)
    since = move.created_at, move.id
    saved = instance.migration_context
    if saved and saved.migration_id == move.id and move.dest_compute == host:
        claimed = saved.new_numa_topology
        if not claimed:
            return None
        return _Arrival(instance.uuid, since, guest, claimed)
    if move.is_live_migration and guest.request.spec.pins_l3:
        request = moving_guests.live_request(
            instance.obj_context, instance, guest.request
        )
        guest = dataclasses.replace(guest, request=request)
    return _Arrival(instance.uuid, since, guest)


def _pending_guest(instance: Any, flavor: Any) -> room.PendingGuest:
    return room.PendingGuest.of(
        flavor, instance.image_meta, fitting.pci_requests(instance)
    )


def _room(host: Any, node: Any, saved: list[_Arrival]) -> room.Room:
    """Return a host's room, less the claims that its usage still lacks."""
    # A claim saves the instance first, and the host's usage afterwards.
    topology = convert.host_topology(node)
    uncounted = []
    for arrival in saved:
        owned = arrival.claimed.cpu_pinning | arrival.claimed.cpuset_reserved
        free = {cpu for cell in topology.cells for cpu in cell.free_pcpus}
        if owned and owned <= free:
            uncounted.append(arrival)
            topology = hardware.numa_usage_from_instance_numa(
                topology, arrival.claimed
            )
    pci_stats = stats.PciDeviceStats(topology, stats=node.pci_device_pools)
    left = room.Room(fitting.ledger_of(host, topology), topology, pci_stats)
    for arrival in uncounted:
        node_ids = [cell.id for cell in arrival.claimed.cells]
        left = left.without_devices(arrival.guest.devices, node_ids) or left
    return left
