# SPDX-License-Identifier: Apache-2.0
"""Selects from Nova's databases, and only the columns that are needed.

A cell is read in one transaction, so its hosts and guests agree. A
function that takes hosts or UUIDs reads only their rows, or all for None.
"""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from nova.db.api import api as api_db
from nova.db.api import models as api_models
from nova.db.main import api as main_db
from nova.db.main import models
import sqlalchemy as sa

from nova_epyc.core.flavor import nova_keys
from nova_epyc.toolkit.cloud import admission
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


class Aggregate(NamedTuple):
    name: str
    metadata: Mapping[str, str]


#: The values to select rows by, or None to select all rows.
Only = Collection[Any] | None


def _among(column: Any, values: Only) -> Any:
    return sa.true() if values is None else column.in_(values)


def _select(context: Any, table: Any, columns: str) -> Any:
    named = (getattr(table, name) for name in columns.split())
    return context.session.query(*named).filter(table.deleted == 0)


def cell(context: Any, hosts: Only = None) -> CellRows:
    """Read the rows of the cell that a context is targeted at."""
    with main_db.get_context_manager(context).reader.using(context):
        nodes = _nodes(context, hosts)
        migrations = _migrations(context, hosts)
        uuids = node_ids = None
        if hosts is not None:
            instance = models.Instance
            here = _select(context, instance, 'uuid').filter(
                instance.host.in_(hosts)
            )
            uuids = {row.uuid for row in here}
            uuids.update(row.instance_uuid for row in migrations)
            node_ids = [row.id for row in nodes]
        return CellRows(
            nodes=nodes,
            services={row.host: row for row in _services(context, hosts)},
            instances=_instances(context, uuids),
            migrations={row.id: row for row in migrations},
            images=_images(context, uuids),
            devices=_devices(context, node_ids),
        )


def _nodes(context: Any, hosts: Only) -> Sequence[Any]:
    table = models.ComputeNode
    return list(
        _select(
            context,
            table,
            'id uuid host hypervisor_hostname numa_topology stats pci_stats '
            'cpu_info vcpus memory_mb local_gb cpu_allocation_ratio '
            'ram_allocation_ratio hypervisor_version',
        ).filter(_among(table.host, hosts))
    )


def _services(context: Any, hosts: Only) -> Sequence[Any]:
    table = models.Service
    return list(
        _select(
            context, table, 'host disabled forced_down last_seen_up created_at'
        ).filter(table.binary == 'nova-compute', _among(table.host, hosts))
    )


def _migrations(context: Any, hosts: Only) -> Sequence[Any]:
    table = models.Migration
    return list(
        _select(
            context,
            table,
            'id uuid instance_uuid status created_at source_compute '
            'source_node dest_compute dest_node',
        ).filter(
            table.status.notin_(inventory.MOVE_OVER),
            _among(table.source_compute, hosts)
            | _among(table.dest_compute, hosts),
        )
    )


def _instances(context: Any, uuids: Only) -> Sequence[Any]:
    instance, extra = models.Instance, models.InstanceExtra
    return list(
        _select(
            context,
            instance,
            'uuid display_name project_id host node vm_state task_state '
            'locked image_ref created_at updated_at',
        )
        .add_columns(
            extra.flavor,
            extra.numa_topology,
            extra.vcpu_model,
            extra.migration_context,
            extra.pci_requests,
        )
        .join(extra, extra.instance_uuid == instance.uuid)
        .filter(
            instance.vm_state != 'deleted',
            extra.flavor.isnot(None),
            _among(instance.uuid, uuids),
        )
        .order_by(instance.uuid)
    )


def _images(context: Any, uuids: Only) -> dict[str, inventory.Image]:
    table = models.InstanceSystemMetadata
    found = collections.defaultdict(list)
    names = *nova_keys.IMAGE_KEYS, *admission.UNFOLLOWED_IMAGE_KEYS
    wanted = sa.or_(
        table.key.in_([f'image_{name}' for name in names]),
        *(
            table.key.startswith(f'image_{prefix}', autoescape=True)
            for prefix in nova_keys.IMAGE_KEY_PREFIXES
        ),
    )
    for row in _select(context, table, 'instance_uuid key value').filter(
        wanted, table.value.isnot(None), _among(table.instance_uuid, uuids)
    ):
        found[row.instance_uuid].append(
            (row.key.removeprefix('image_'), row.value)
        )
    return {uuid: tuple(sorted(pairs)) for uuid, pairs in found.items()}


def _devices(context: Any, node_ids: Only) -> dict[int, list[Any]]:
    table = models.PciDevice
    found = collections.defaultdict(list)
    for row in _select(
        context,
        table,
        'compute_node_id instance_uuid request_id address parent_addr '
        'vendor_id product_id dev_type numa_node',
    ).filter(
        table.status.in_(('claimed', 'allocated')),
        _among(table.compute_node_id, node_ids),
    ):
        found[row.compute_node_id].append(row)
    return found


def requested_zones(context: Any, uuids: Only) -> dict[str, str]:
    """Return the availability zone that each instance asked for, by UUID.

    An instance's own record has its host's zone, asked for or not.
    """
    table = api_models.RequestSpec
    query = sa.select(table.instance_uuid, table.spec).where(
        table.spec.not_like('%"availability_zone": null%'),
        _among(table.instance_uuid, uuids),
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


def mapped_hosts(context: Any, hosts: Only) -> set[str]:
    """Return the hosts that are mapped to a cell."""
    column = api_models.HostMapping.host
    query = sa.select(column).where(_among(column, hosts))
    with api_db.context_manager.reader.using(context):
        return set(context.session.scalars(query))


def aggregates(context: Any, hosts: Only) -> Mapping[str, list[Aggregate]]:
    """Return each host's aggregates, in order of name."""
    table, member = api_models.Aggregate, api_models.AggregateHost
    data = api_models.AggregateMetadata
    query = (
        sa.select(member.host, table.name, data.key, data.value)
        .join(table, table.id == member.aggregate_id)
        .outerjoin(data, data.aggregate_id == table.id)
        .where(_among(member.host, hosts))
        .order_by(table.name)
    )
    metadata: dict[tuple[str, str], dict[str, str]] = {}
    with api_db.context_manager.reader.using(context):
        for host, name, key, value in context.session.execute(query):
            own = metadata.setdefault((host, name), {})
            if key is not None:
                own[key] = value
    found = collections.defaultdict(list)
    for (host, name), own in metadata.items():
        found[host].append(Aggregate(name, own))
    return found


def group_members(context: Any, uuids: Only) -> Sequence[Any]:
    """Return a row for each member of a server group."""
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
                .where(_among(member.instance_uuid, uuids))
            )
        )
