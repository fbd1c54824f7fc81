# SPDX-License-Identifier: Apache-2.0
"""Checks at start-up that every fenced CPU is still dedicated.

Nova counts fenced CPUs as pinned. If one leaves ``cpu_dedicated_set``, every
audit of the host fails, with an error that names no guest.
"""

from collections.abc import Iterator
from typing import Any

from nova import context as nova_context
from nova import exception
from nova import objects as nova_objects
from nova.virt import hardware

from nova_epyc.allocation import vocabulary
from nova_epyc.seams import objects
from nova_epyc.topology import cpuset

_ATTRIBUTES = ['flavor', 'numa_topology', 'migration_context']


def check(host: str, node: str) -> None:
    """:raises InvalidConfiguration: naming each guest that lost a CPU."""
    dedicated = cpuset.of(hardware.get_cpu_dedicated_set() or ())
    faults = {}
    for instance, topology in _holdings(host, node):
        flavors = instance.flavor, instance.old_flavor, instance.new_flavor
        lost = ~dedicated & cpuset.union(
            # Nova itself pins guests on a host that lacks the option.
            cell.owned if dedicated else cell.fence
            for cell in objects.placed_cells(topology)
        )
        if lost and any(
            vocabulary.L3_PINNING.name in objects.extra_specs(flavor)
            for flavor in flavors
        ):
            faults[instance.uuid] = (
                f'instance {instance.uuid} ({instance.display_name}) owns '
                f'CPUs {cpuset.to_text(lost)}'
            )
    if faults:
        raise exception.InvalidConfiguration(
            f'[compute] cpu_dedicated_set lacks CPUs that are pinned or '
            f'fenced: {"; ".join(faults.values())}. Put them back, and move '
            f'the guests away before taking them out.'
        )


def _holdings(host: str, node: str) -> Iterator[tuple[Any, Any]]:
    """Each instance with a NUMA topology that is counted on this host."""
    context = nova_context.get_admin_context()
    migrations = nova_objects.MigrationList.get_in_progress_by_host_and_node(
        context, host, node
    )
    moving = set()
    for migration in migrations:
        try:
            instance = nova_objects.Instance.get_by_uuid(
                context, migration.instance_uuid, expected_attrs=_ATTRIBUTES
            )
        except exception.InstanceNotFound:
            continue
        move = instance.migration_context
        if move and move.migration_id == migration.id:
            moving.add(instance.uuid)
            if migration.source_compute == host:
                yield instance, move.old_numa_topology
            if migration.dest_compute == host:
                yield instance, move.new_numa_topology
    for instance in nova_objects.InstanceList.get_by_host(
        context, host, expected_attrs=_ATTRIBUTES
    ):
        if instance.uuid not in moving:
            yield instance, instance.numa_topology
