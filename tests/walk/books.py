# SPDX-License-Identifier: Apache-2.0
"""Reads what Nova, Placement and libvirt have on record, as plain values."""

import collections
import dataclasses

from nova import context
from nova import objects
from placement import db_api

from tests import oracle
from tests.walk import flavors
from tests.walk import images

_GIB_IN_KIB = 1024 * 1024
_ALLOCATIONS = """
SELECT a.consumer_id, c.name, a.used FROM allocations a
JOIN resource_classes c ON c.id = a.resource_class_id
JOIN resource_providers p ON p.id = a.resource_provider_id
WHERE p.uuid = ?
"""


@dataclasses.dataclass(frozen=True)
class Holding:
    """What a guest has on a host. An unconfirmed resize has two."""

    guest: str
    #: Who holds it in Placement: the guest, or its migration.
    consumer: str
    host: str
    flavor: flavors.Flavor
    cells: tuple
    #: The host node of each cell.
    nodes: tuple
    #: Pairs of a vCPU and its CPU.
    pins: frozenset
    #: The fence, and the CPU of an isolated emulator thread.
    reserved: frozenset

    @property
    def cpus(self):
        return self.reserved | {cpu for _, cpu in self.pins}


@dataclasses.dataclass(frozen=True)
class Guest:
    uuid: str
    name: str
    flavor: flavors.Flavor
    image: images.Image
    state: str
    task: str | None
    host: str | None
    #: The policy of its server group.
    group: str | None
    #: Whether it has a migration context, and no resize to end.
    half_moved: bool
    #: The name of its Nova cell.
    nova_cell: str
    #: Whether its unconfirmed resize came from another Nova cell.
    crossed: bool
    #: Its NUMA cells, which a shelved guest keeps.
    cells: tuple
    #: The sockets, cores and threads that Nova has recorded.
    shape: tuple | None
    #: The id of its snapshot, if it is shelved.
    snapshot: str | None


@dataclasses.dataclass(frozen=True)
class Device:
    address: str
    node: int
    guest: str | None


@dataclasses.dataclass
class Ledger:
    """One host's side of the books."""

    pinned: set
    #: The huge pages in use on each node.
    pages: dict
    #: The MiB in use on each node.
    memory: dict
    devices: list
    #: The free devices that the scheduler is told of.
    devices_offered: int
    allocations: dict
    domains: dict


class Books:
    def __init__(self, fleet):
        self._flavors = {str(v): k for k, v in fleet.flavor_ids.items()}
        self.guests, self.holdings, self.ledgers = {}, [], {}
        cells = {name: self._cell(fleet, name) for name in fleet.cell_mappings}
        for name, cell in cells.items():
            for instance in _instances(cell):
                self._add(instance, name, cells.values())
            for node in objects.ComputeNodeList.get_all(cell):
                self.ledgers[node.host] = _ledger(fleet, cell, node)

    @staticmethod
    def _cell(fleet, name):
        targeted = context.get_admin_context()
        context.set_target_cell(targeted, fleet.cell_mappings[name])
        return targeted

    def on(self, host):
        return [each for each in self.holdings if each.host == host]

    def holding(self, uuid):
        """Return what a guest has on its present host, if it has one."""
        return next((h for h in self.holdings if h.consumer == uuid), None)

    def _add(self, instance, nova_cell, all_cells):
        move, migration = instance.migration_context, None
        if instance.vm_state == 'resized':
            migration = objects.Migration.get_by_id(
                instance._context, move.migration_id
            )
        shape = instance.vcpu_model and instance.vcpu_model.topology
        guest = self.guests[instance.uuid] = Guest(
            instance.uuid,
            instance.display_name,
            self._flavors[instance.flavor.flavorid],
            _image(instance),
            instance.vm_state,
            instance.task_state,
            instance.host,
            instance.display_description or None,
            half_moved=bool(move and not migration),
            nova_cell=nova_cell,
            crossed=bool(migration and migration.cross_cell_move),
            cells=_cells(instance.numa_topology),
            shape=shape and (shape.sockets, shape.cores, shape.threads),
            snapshot=instance.system_metadata.get('shelved_image_id'),
        )
        if guest.host:
            self._hold(
                guest,
                guest.uuid,
                guest.host,
                instance.flavor,
                instance.numa_topology,
            )
        if migration:
            topology = move.old_numa_topology
            if guest.crossed:
                # The source counts a hidden copy of the guest, in its cell.
                (topology,) = (
                    copy.numa_topology
                    for cell in all_cells
                    for copy in _instances(cell, hidden=True, uuid=guest.uuid)
                )
            self._hold(
                guest,
                migration.uuid,
                migration.source_compute,
                instance.old_flavor,
                topology,
            )

    def _hold(self, guest, consumer, host, flavor, topology):
        cells = topology.cells if topology else ()
        self.holdings.append(
            Holding(
                guest.uuid,
                consumer,
                host,
                self._flavors[flavor.flavorid],
                _cells(topology),
                tuple(cell.id for cell in cells),
                frozenset(
                    pin for c in cells for pin in (c.cpu_pinning or {}).items()
                ),
                frozenset(
                    cpu for c in cells for cpu in c.cpuset_reserved or ()
                ),
            )
        )


def _cells(topology):
    return tuple(
        flavors.Cell(frozenset(cell.total_cpus), cell.memory)
        for cell in (topology.cells if topology else ())
    )


def _image(instance):
    return images.Image.of(
        {
            name.removeprefix('image_'): value
            for name, value in instance.system_metadata.items()
            if name.startswith('image_hw_')
        }
    )


def _instances(cell, **filters):
    return objects.InstanceList.get_by_filters(
        cell,
        {'deleted': False, **filters},
        sort_key='id',
        sort_dir='asc',
        expected_attrs=[
            'flavor',
            'migration_context',
            'numa_topology',
            'system_metadata',
            'vcpu_model',
        ],
    )


def _allocations(node):
    """Placement's REST API would take a twentieth of the walk's time."""
    found = collections.defaultdict(dict)
    with db_api.get_placement_engine().connect() as database:
        rows = database.exec_driver_sql(_ALLOCATIONS, (node.uuid,))
        for consumer, resource, used in rows:
            found[consumer][resource] = used
    return found


def _ledger(fleet, cell, node):
    cells = objects.NUMATopology.obj_from_db_obj(node.numa_topology).cells
    return Ledger(
        pinned={cpu for each in cells for cpu in each.pinned_cpus},
        pages={
            each.id: pool.used
            for each in cells
            for pool in each.mempages
            if pool.size_kb == _GIB_IN_KIB and pool.used
        },
        memory={c.id: c.memory_usage for c in cells if c.memory_usage},
        devices=[
            Device(each.address, each.numa_node, each.instance_uuid)
            for each in objects.PciDeviceList.get_by_compute_node(
                cell, node.id
            )
        ],
        devices_offered=sum(p.count for p in node.pci_device_pools or ()),
        allocations=_allocations(node),
        domains={
            uuid: oracle.Domain(xml)
            for uuid, xml in fleet.hypervisors[node.host].domains().items()
        },
    )
