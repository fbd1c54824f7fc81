# SPDX-License-Identifier: Apache-2.0
"""Reads from Nova's records which instance holds which CPUs of this host."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from nova import exception
from nova import objects
import nova.context

from nova_epyc.seams import convert

_ATTRIBUTES = ['flavor', 'numa_topology', 'migration_context']


class Holding(NamedTuple):
    """A NUMA topology that Nova counts on this host, and whose it is."""

    instance: Any
    #: None for a guest without cells.
    topology: Any
    #: The flavor that the topology was claimed for.
    flavor: Any


def of(host: str, node: str) -> Iterator[Holding]:
    """Yield what each instance holds. A resize on one host holds two."""
    context = nova.context.get_admin_context()
    migrations = objects.MigrationList.get_in_progress_by_host_and_node(
        context, host, node
    )
    moving = set()
    for migration in migrations:
        try:
            instance = objects.Instance.get_by_uuid(
                context, migration.instance_uuid, expected_attrs=_ATTRIBUTES
            )
        except exception.InstanceNotFound:
            continue
        move = instance.migration_context
        if move and move.migration_id == migration.id:
            moving.add(instance.uuid)
            old = new = instance.flavor
            if migration.is_resize:
                old = instance.old_flavor or old
                new = instance.new_flavor or new
            if migration.source_compute == host:
                yield Holding(instance, move.old_numa_topology, old)
            if migration.dest_compute == host:
                yield Holding(instance, move.new_numa_topology, new)
    for instance in objects.InstanceList.get_by_host(
        context, host, expected_attrs=_ATTRIBUTES
    ):
        if instance.uuid not in moving:
            yield Holding(instance, instance.numa_topology, instance.flavor)


def save_fences(holding: Holding, host: str, fences: list[set[int]]) -> None:
    """Store a new fence for each cell, in every copy that Nova has of it."""
    instance, copies = holding.instance, [holding.topology]
    # In a move, the instance has a copy of one side of its migration context.
    if instance.host == host and convert.assignment_of(
        instance.numa_topology
    ) == convert.assignment_of(holding.topology):
        copies.append(instance.numa_topology)
    for topology in copies:
        for cell, fence in zip(topology.cells, fences, strict=True):
            cell.cpuset_reserved = fence or None
    # Nova saves a field that was assigned, and may miss a change inside one.
    if holding.topology is not instance.numa_topology:
        instance.migration_context = instance.migration_context
    if any(each is instance.numa_topology for each in copies):
        instance.numa_topology = instance.numa_topology
    instance.save()


def of_domains(host: str, node: str) -> list[tuple[Any, Any]]:
    """Return each instance once, with the topology of its domain here."""
    found = {}
    for instance, topology, _ in of(host, node):
        own = instance.numa_topology if instance.host == host else topology
        found[instance.uuid] = instance, own
    return list(found.values())


def of_arrival(instance: Any) -> tuple[Any, Any]:
    """Return a live-migrated instance with its topology on the destination.

    This works before Nova has recorded the end of the migration.
    """
    move = instance.numa_topology and instance.migration_context
    return instance, move.new_numa_topology if move else instance.numa_topology
