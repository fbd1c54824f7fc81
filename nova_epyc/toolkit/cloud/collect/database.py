# SPDX-License-Identifier: Apache-2.0
"""Selects from Nova's databases, and only the columns that are needed.

A cell is read in one transaction, so its hosts and guests agree.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nova.db.api import api as api_db
from nova.db.api import models as api_models
from nova.db.main import api as main_db
from nova.db.main import models
import sqlalchemy as sa

from nova_epyc.core.flavor import nova_keys
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud.collect import records


class CellRows(NamedTuple):
    nodes: Sequence[Any]
    #: The compute services, by host.
    services: Mapping[str, Any]
    instances: Sequence[Any]
    #: The migrations in progress, by id.
    migrations: Mapping[int, Any]
    #: The image properties, by instance UUID.
    images: Mapping[str, inventory.Image]
    #: The PCI devices that guests hold, by the id of their compute node.
    devices: Mapping[int, Sequence[Any]]


def _select(context: Any, table: Any, columns: str) -> Any:
    named = (getattr(table, name) for name in columns.split())
    return context.session.query(*named).filter(table.deleted == 0)


def cell(context: Any) -> CellRows:
    """Read the rows of the cell that a context is targeted at."""
    with main_db.get_context_manager(context).reader.using(context):
        return CellRows(
            nodes=_select(
                context,
                models.ComputeNode,
                'id uuid host hypervisor_hostname numa_topology stats '
                'pci_stats vcpus memory_mb local_gb cpu_allocation_ratio '
                'ram_allocation_ratio',
            ).all(),
            services={
                row.host: row
                for row in _select(
                    context,
                    models.Service,
                    'host disabled forced_down last_seen_up created_at',
                ).filter(models.Service.binary == 'nova-compute')
            },
            instances=_instances(context),
            migrations={
                row.id: row
                for row in _select(
                    context,
                    models.Migration,
                    'id uuid instance_uuid status created_at source_compute '
                    'source_node dest_compute dest_node',
                ).filter(models.Migration.status.notin_(inventory.MOVE_OVER))
            },
            images=_images(context),
            devices=_devices(context),
        )


def _instances(context: Any) -> Sequence[Any]:
    instance, extra = models.Instance, models.InstanceExtra
    return list(
        _select(
            context,
            instance,
            'uuid project_id host node vm_state task_state image_ref '
            'created_at updated_at',
        )
        .add_columns(
            extra.flavor,
            extra.numa_topology,
            extra.vcpu_model,
            extra.migration_context,
            extra.pci_requests,
        )
        .join(extra, extra.instance_uuid == instance.uuid)
        .filter(instance.vm_state != 'deleted', extra.flavor.isnot(None))
        .order_by(instance.uuid)
    )


def _images(context: Any) -> dict[str, inventory.Image]:
    table = models.InstanceSystemMetadata
    found = collections.defaultdict(list)
    wanted = sa.or_(
        table.key.in_([f'image_{name}' for name in nova_keys.IMAGE_KEYS]),
        *(
            table.key.startswith(f'image_{prefix}', autoescape=True)
            for prefix in nova_keys.IMAGE_KEY_PREFIXES
        ),
    )
    for row in _select(context, table, 'instance_uuid key value').filter(
        wanted, table.value.isnot(None)
    ):
        found[row.instance_uuid].append(
            (row.key.removeprefix('image_'), row.value)
        )
    return {uuid: tuple(sorted(pairs)) for uuid, pairs in found.items()}


def _devices(context: Any) -> dict[int, list[Any]]:
    table = models.PciDevice
    found = collections.defaultdict(list)
    for row in _select(
        context,
        table,
        'compute_node_id instance_uuid request_id address parent_addr '
        'vendor_id product_id dev_type numa_node',
    ).filter(table.status.in_(('claimed', 'allocated'))):
        found[row.compute_node_id].append(row)
    return found


def requested_zones(context: Any) -> dict[str, str]:
    """Return the availability zone that each instance asked for, by UUID.

    An instance's own record has its host's zone, asked for or not.
    """
    table = api_models.RequestSpec
    query = sa.select(table.instance_uuid, table.spec).where(
        table.spec.not_like('%"availability_zone": null%')
    )
    with api_db.context_manager.reader.using(context):
        return {
            row.instance_uuid: zone
            for row in context.session.execute(query)
            if (zone := records.fields(row.spec).get('availability_zone'))
        }


def mappings_without_cell(context: Any) -> Sequence[Any]:
    """Return the instance mappings of builds that have reached no cell."""
    table = api_models.InstanceMapping
    query = sa.select(table.instance_uuid, table.created_at).where(
        table.cell_id.is_(None), table.queued_for_delete.isnot(True)
    )
    with api_db.context_manager.reader.using(context):
        return list(context.session.execute(query))


def group_members(context: Any) -> Sequence[Any]:
    """Return a row for each member of a server group with a hard policy."""
    group = api_models.InstanceGroup
    policy = api_models.InstanceGroupPolicy
    member = api_models.InstanceGroupMember
    with api_db.context_manager.reader.using(context):
        return list(
            context.session.execute(
                sa.select(
                    member.instance_uuid,
                    group.uuid,
                    policy.policy,
                    policy.rules,
                )
                .join(group, group.id == member.group_id)
                .join(policy, policy.group_id == group.id)
                .where(policy.policy.in_(('affinity', 'anti-affinity')))
            )
        )
