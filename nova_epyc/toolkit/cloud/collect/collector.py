# SPDX-License-Identifier: Apache-2.0
"""Puts Nova's databases and Placement together as a ``CloudSnapshot``."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
import contextlib
import dataclasses
import datetime
import functools
from importlib import metadata
import json
import logging
import types
from typing import Any, NamedTuple

from nova import objects
from nova import servicegroup
import nova.conf
import nova.context
from nova.scheduler.filters import aggregate_instance_extra_specs
from nova.scheduler.filters import type_filter
from oslo_db import exception as db_exception
from oslo_utils import timeutils
from sqlalchemy import exc as sa_exception

from nova_epyc import errors
from nova_epyc.core.allocation.allocator import Allocators
from nova_epyc.core.stock.pci_devices import Devices
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.seams import convert
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud.collect import database
from nova_epyc.toolkit.cloud.collect import lost
from nova_epyc.toolkit.cloud.collect import passthrough
from nova_epyc.toolkit.cloud.collect import providers
from nova_epyc.toolkit.cloud.collect import records

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_DB_ERRORS = db_exception.DBError, sa_exception.SQLAlchemyError
_AGGREGATE_FILTERS = (
    aggregate_instance_extra_specs.AggregateInstanceExtraSpecsFilter,
    type_filter.AggregateTypeAffinityFilter,
)
# It outlasts a service's enabling if nova-compute missed the call.
_DISABLED_TRAIT = 'COMPUTE_STATUS_DISABLED'
# An evacuation is a rebuild.
_MOVING_TASKS = ('migrating', 'resize_', 'rebuild')

_Key = tuple[str, str]


class _Requests(NamedTuple):
    """The server groups and zones that instances asked for, by UUID."""

    groups: Mapping[str, inventory.Group]
    zones: Mapping[str, str]


class _CellGuests(NamedTuple):
    #: The guests that are on a host, by host and node.
    placed: Mapping[_Key, Sequence[inventory.Guest]]
    unplaced: Sequence[inventory.Guest]
    #: Each guest's PCI requests, by its UUID.
    requests: Mapping[str, passthrough.Requests]


def read(
    progress: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> inventory.CloudSnapshot:
    """Read every cell. One that does not answer is named, and left out."""
    context = nova.context.get_admin_context()
    taken_at = timeutils.utcnow().replace(tzinfo=datetime.UTC)
    with _reading("Nova's API database"):
        reader = _Reader(context, Allocators())
        requests = _requests(context, None)
        mappings = objects.CellMappingList.get_all(context)
        unclaimed = [
            *lost.without_cell(database.mappings_without_cell(context))
        ]

    nodes = []
    unplaced: list[inventory.Guest] = []
    unreachable = []
    for mapping in mappings:
        name = _name_of(mapping)
        try:
            cell = _read_cell(context, mapping, None)
        except _DB_ERRORS as error:
            LOG.warning('Cannot read cell %s: %s', name, _describe(error))
            # It holds only servers that were refused, and no host.
            if not mapping.is_cell0():
                unreachable.append(name)
            continue
        guests = reader.guests(cell, name, requests)
        unplaced += guests.unplaced
        unclaimed += lost.in_cell(cell)
        nodes += [(row, mapping, cell, guests) for row in cell.nodes]

    placement = providers.PlacementReader()
    placement.read_ahead()
    lost_on = lost.by_provider(unclaimed, placement, taken_at)
    hosts = [
        reader.host(placement, lost_on, *each) for each in progress(nodes)
    ]
    options = CONF.filter_scheduler
    return inventory.CloudSnapshot(
        hosts=sorted(hosts, key=lambda host: (host.name, host.node)),
        flavors=[records.flavor(f, reader.aliases) for f in reader.flavors],
        taken_at=taken_at.isoformat(timespec='seconds'),
        nova_version=metadata.version('nova'),
        filters=tuple(options.enabled_filters),
        unreachable_cells=tuple(unreachable),
        unplaced=unplaced,
        aliases=reader.aliases,
        available_filters=tuple(options.available_filters),
        weight_classes=tuple(options.weight_classes),
        scheduler_options=tuple(
            name
            for name, group in admission.SCHEDULER_OPTIONS.items()
            if CONF[group][name]
        ),
    )


def read_hosts(
    cloud: inventory.CloudSnapshot, names: Iterable[str]
) -> inventory.CloudSnapshot:
    """Return a cloud with some hosts read again, and nothing else.

    The cost depends on those hosts' guests, and not on the cloud's size.
    """
    before = {(host.name, host.node): host for host in map(cloud.host, names)}
    if not before:
        return cloud
    hosts = {name for name, _ in before}
    cells = {host.cell for host in before.values()}
    lost_on = {host.provider: host.lost for host in before.values()}
    context = nova.context.get_admin_context()
    placement = providers.PlacementReader()
    found = {}
    with _reading("Nova's databases"):
        reader = _Reader(context, cloud.hosts[0].allocators, hosts)
        for mapping in objects.CellMappingList.get_all(context):
            if _name_of(mapping) not in cells:
                continue
            cell = _read_cell(context, mapping, hosts)
            requests = _requests(context, [row.uuid for row in cell.instances])
            guests = reader.guests(cell, _name_of(mapping), requests)
            for row in cell.nodes:
                host = reader.host(
                    placement, lost_on, row, mapping, cell, guests
                )
                found[host.name, host.node] = host
    return cloud.with_hosts(
        dataclasses.replace(found[key], given_map=old.given_map)
        if key in found
        else dataclasses.replace(old, guests=(), unavailable='it was deleted')
        for key, old in before.items()
    )


def _name_of(mapping: Any) -> str:
    return str(mapping.name or mapping.uuid)


def _read_cell(
    context: Any, mapping: Any, hosts: database.Only
) -> database.CellRows:
    # In memory alone, so that Nova sets up no message bus for the cell.
    mapping.transport_url = 'none:///'
    with nova.context.target_cell(context, mapping) as targeted:
        return database.cell(targeted, hosts)


def _requests(context: Any, uuids: database.Only) -> _Requests:
    groups = {
        row.instance_uuid: inventory.Group(
            row.uuid,
            row.policy,
            int(json.loads(row.rules or '{}').get('max_server_per_host', 1)),
        )
        for row in database.group_members(context, uuids)
    }
    return _Requests(groups, database.requested_zones(context, uuids))


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """Turn a database's error into a message that holds no password."""
    try:
        yield
    except _DB_ERRORS as error:
        raise errors.InputError(
            f'cannot read {what}: {_describe(error)}'
        ) from None


def _describe(error: Exception) -> str:
    # The rest is the statement, and a bad URL's message quotes the password.
    if isinstance(error, sa_exception.ArgumentError):
        return 'its connection URL is not valid'
    return str(error).partition('\n')[0]


class _Reader:
    """Holds what the API database knows of all cells."""

    def __init__(
        self, context: Any, allocators: Allocators, hosts: database.Only = None
    ) -> None:
        self.flavors = [
            each
            for each in objects.FlavorList.get_all(context)
            if not each.disabled
        ]
        self._mapped = database.mapped_hosts(context, hosts)
        self._aggregates = database.aggregates(context, hosts)
        self.aliases = passthrough.aliases()
        self._barred: dict[frozenset[str], frozenset[str]] = {}
        self._servicegroup = servicegroup.API()
        self._allocators = allocators
        # Guests of one flavor store the same text.
        self._flavors_of = functools.cache(
            functools.partial(
                records.flavors,
                aliases=self.aliases,
                bootable={each.name: each for each in self.flavors},
            )
        )

    def host(
        self,
        placement: providers.PlacementReader,
        lost_on: Mapping[str, Sequence[inventory.LostAllocation]],
        row: Any,
        mapping: Any,
        cell: database.CellRows,
        guests: _CellGuests,
    ) -> inventory.ComputeNode:
        stored = row.numa_topology
        topology = (
            objects.NUMATopology.obj_from_db_obj(stored)
            if records.fields(stored)
            else None
        )
        nodes = convert.node_states(
            topology,
            row.cpu_allocation_ratio or None,
            row.ram_allocation_ratio or None,
        )
        totals = {
            'VCPU': row.vcpus,
            'MEMORY_MB': row.memory_mb,
            'DISK_GB': row.local_gb,
        }
        tree = placement.tree(row.uuid)
        pools, held = passthrough.pools(
            row.pci_stats, cell.devices.get(row.id, ()), guests.requests, tree
        )
        sockets = tuple(
            (each.id, convert.field(each, 'socket'))
            for each in convert.field(topology, 'cells') or ()
        )
        # A resize on one host lists its guest twice; its devices count once.
        here = tuple(
            dataclasses.replace(each, devices=tuple(held.pop(each.id, ())))
            for each in guests.placed.get(
                (row.host, row.hypervisor_hostname), ()
            )
        )
        service = cell.services.get(row.host)
        aggregates = self._aggregates.get(row.host, [])
        zones = (each.metadata.get('availability_zone') for each in aggregates)
        provider_tree = providers.tree_of(tree, row.uuid, totals)
        return inventory.ComputeNode(
            name=row.host or row.hypervisor_hostname,
            nodes=nodes,
            map_text=json.loads(row.stats or '{}').get(hostmap.STATS_KEY),
            provider_tree=provider_tree,
            guests=here,
            node=row.hypervisor_hostname,
            cell=_name_of(mapping),
            zone=next(filter(None, zones), CONF.default_availability_zone),
            unavailable=self._unavailable(
                row.host, mapping, service, provider_tree.own_traits
            ),
            barred_flavors=self._barred_flavors(aggregates),
            allocators=self._allocators,
            devices=Devices(pools, sockets),
            shared=cpuset.of(
                cpu
                for each in convert.field(topology, 'cells') or ()
                for cpu in each.cpuset
            ),
            provider=row.uuid,
            lost=tuple(lost_on.get(row.uuid, ())),
            aggregates=tuple(each.name for each in aggregates),
            isolating_traits=_isolating_traits(aggregates),
            processor=records.processor(row.cpu_info, stored),
            hypervisor_version=0
            if CONF.workarounds.skip_hypervisor_version_check_on_lm
            else row.hypervisor_version,
        )

    def _unavailable(
        self, host: str, cell: Any, service: Any, traits: frozenset[str]
    ) -> str | None:
        if service is None:
            return 'it has no compute service'
        if service.disabled:
            return 'its compute service is disabled'
        if not self._servicegroup.service_is_up(
            {**service._asdict(), 'topic': 'compute', 'updated_at': None}
        ):
            return 'its compute service is down'
        if _DISABLED_TRAIT in traits:
            return f'it has the trait {_DISABLED_TRAIT} in Placement'
        if cell.disabled:
            return 'its cell is disabled'
        if host not in self._mapped:
            return 'it is not mapped: run nova-manage cell_v2 discover_hosts'
        return None

    def _barred_flavors(
        self, aggregates: Sequence[database.Aggregate]
    ) -> frozenset[str]:
        """Return the names of the flavors that some aggregates rule out.

        Nova's own filters judge now, so that a snapshot needs no metadata.
        """
        key = frozenset(each.name for each in aggregates)
        if key not in self._barred:
            host = types.SimpleNamespace(aggregates=aggregates)
            self._barred[key] = frozenset(
                flavor.name
                for each in _AGGREGATE_FILTERS
                if each.__name__ in CONF.filter_scheduler.enabled_filters
                for flavor in self.flavors
                if not each().host_passes(
                    host, objects.RequestSpec(flavor=flavor)
                )
            )
        return self._barred[key]

    def guests(
        self, cell: database.CellRows, name: str, asked: _Requests
    ) -> _CellGuests:
        placed = collections.defaultdict(list)
        unplaced, requests = [], {}
        for row in cell.instances:
            flavors = self._flavors_of(row.flavor)
            requests[row.uuid] = passthrough.requests(row.pci_requests)
            shape, cpu_model = records.cpu(row.vcpu_model)
            guest = functools.partial(
                inventory.Guest,
                id=row.uuid,
                name=row.display_name or '',
                locked=bool(row.locked),
                project=row.project_id,
                image=cell.images.get(row.uuid, ()),
                state=row.vm_state,
                task=row.task_state,
                volume_backed=not row.image_ref,
                shape=shape,
                cpu_model=cpu_model,
                group=asked.groups.get(row.uuid),
                zone=asked.zones.get(row.uuid),
                device_requests=tuple(requests[row.uuid].values()),
            )
            shelved = row.vm_state == 'shelved_offloaded'
            if shelved or row.host is None:
                unplaced.append(
                    guest(
                        flavor=flavors.current,
                        wanted_cells=records.wanted_cells(row.numa_topology),
                        nova_cell=name if shelved else None,
                    )
                )
                continue
            claims = _claims(row, flavors, cell.migrations)
            for key, move, flavor, topology in claims:
                cells = records.cells(topology)
                placed[key].append(
                    guest(flavor=flavor, cells=cells, move=move)
                )
        return _CellGuests(placed, unplaced, requests)


def _isolating_traits(
    aggregates: Sequence[database.Aggregate],
) -> frozenset[str]:
    """Return the traits that a guest must require to enter some aggregates."""
    if not CONF.scheduler.enable_isolated_aggregate_filtering:
        return frozenset()
    return frozenset(
        key.removeprefix('trait:')
        for each in aggregates
        for key, value in each.metadata.items()
        if key.startswith('trait:') and value == 'required'
    )


def _claims(
    row: Any, flavors: records.Flavors, migrations: Mapping[int, Any]
) -> Iterator[tuple[_Key, inventory.Move | None, inventory.Flavor, Any]]:
    """Yield the node, move, flavor and NUMA topology of each claim.

    An instance has two claims while it moves, as in the resource tracker.
    """
    # Not the migration's status alone: a stale one would excuse it for ever.
    moving = row.vm_state == 'resized' or (row.task_state or '').startswith(
        _MOVING_TASKS
    )
    context = records.fields(row.migration_context) if moving else {}
    if migration := migrations.get(context.get('migration_id', -1)):
        yield (
            (migration.source_compute, migration.source_node),
            inventory.Move.OUT,
            flavors.source,
            context.get('old_numa_topology'),
        )
        yield (
            (migration.dest_compute, migration.dest_node),
            inventory.Move.IN,
            flavors.destination,
            context.get('new_numa_topology'),
        )
    else:
        move = inventory.Move.PENDING if moving else None
        yield (row.host, row.node), move, flavors.current, row.numa_topology
