# SPDX-License-Identifier: Apache-2.0
"""Read what Nova has recorded, straight from its databases.

The REST API shows neither fences nor a host's pinned CPUs, and the product's
own reader is one of the things under test.
"""

import dataclasses
import functools
import json
from typing import Any

import pymysql

from lab import layout
from lab import machines

_CELLS = ('nova_cell0', 'nova_cell1')


@dataclasses.dataclass(frozen=True)
class Guest:
    """A server's host and CPUs, as Nova has recorded them."""

    uuid: str
    machine: machines.Machine
    #: Host CPU by vCPU.
    pins: dict[int, int]
    fenced: frozenset[int]

    @property
    def cpus(self) -> frozenset[int]:
        """Every host CPU that the guest keeps from others."""
        return self.fenced.union(self.pins.values())


@functools.cache
def _connection(database: str) -> Any:
    return pymysql.connect(
        host='127.0.0.1',
        user='lab',
        password=layout.PASSWORD,
        database=database,
        ssl_disabled=True,
        # Or every query would see the database as the first one did.
        autocommit=True,
    )


def _query(database: str, sql: str, *values: object) -> list[tuple[Any, ...]]:
    with _connection(database).cursor() as cursor:
        cursor.execute(sql, values)
        return list(cursor.fetchall())


def _query_cells(sql: str, *values: object) -> list[tuple[Any, ...]]:
    return [row for cell in _CELLS for row in _query(cell, sql, *values)]


def _numa_cells(topology: str) -> list[dict[str, Any]]:
    cells = json.loads(topology)['nova_object.data']['cells']
    return [cell['nova_object.data'] for cell in cells]


def servers_named(fragment: str) -> list[str]:
    """Return the ids of the servers whose names contain ``fragment``."""
    rows = _query_cells(
        'SELECT uuid FROM instances '
        'WHERE NOT deleted AND LOCATE(%s, display_name) ORDER BY id',
        fragment,
    )
    return [row[0] for row in rows]


def states(server: str) -> tuple[str, str | None]:
    """Return a server's VM state and task state."""
    [(state, task)] = _query_cells(
        'SELECT vm_state, task_state FROM instances WHERE uuid = %s', server
    )
    return state, task


def fault(server: str) -> str:
    """Return the messages of a server's faults."""
    rows = _query_cells(
        'SELECT message FROM instance_faults WHERE instance_uuid = %s', server
    )
    return '; '.join(row[0] for row in rows)


def migration_status(server: str) -> str:
    """Return the status of a server's latest migration."""
    rows = _query_cells(
        'SELECT status FROM migrations WHERE instance_uuid = %s ORDER BY id',
        server,
    )
    return str(rows[-1][0])


def guests(machine: machines.Machine) -> dict[str, Guest]:
    """Return the pinned servers on a host, by id."""
    rows = _query(
        'nova_cell1',
        'SELECT uuid, numa_topology FROM instances '
        'JOIN instance_extra ON instance_uuid = uuid WHERE host = %s '
        'AND NOT instances.deleted AND numa_topology IS NOT NULL',
        machine.name,
    )
    found = {}
    for server, topology in rows:
        cells = _numa_cells(topology)
        pins = {
            int(vcpu): cpu
            for cell in cells
            for vcpu, cpu in (cell['cpu_pinning_raw'] or {}).items()
        }
        fenced = frozenset(
            cpu for cell in cells for cpu in cell['cpuset_reserved'] or ()
        )
        found[server] = Guest(server, machine, pins, fenced)
    return found


def pinned_cpus(machine: machines.Machine) -> set[int]:
    """Return the CPUs that a host tells the scheduler are taken."""
    [(topology,)] = _query(
        'nova_cell1',
        'SELECT numa_topology FROM compute_nodes '
        'WHERE host = %s AND NOT deleted',
        machine.name,
    )
    return {cpu for c in _numa_cells(topology) for cpu in c['pinned_cpus']}


def allocations(machine: machines.Machine) -> dict[str, int]:
    """Return the dedicated CPUs that Placement counts, by consumer."""
    rows = _query(
        'placement',
        'SELECT consumer_id, used FROM allocations '
        'JOIN resource_providers p ON p.id = resource_provider_id '
        'JOIN resource_classes c ON c.id = resource_class_id '
        "WHERE p.name = %s AND c.name = 'PCPU'",
        machine.name,
    )
    return dict(rows)


def cpu_inventory(machine: machines.Machine) -> dict[str, int]:
    """Return a host's totals of VCPU and PCPU in Placement."""
    rows = _query(
        'placement',
        'SELECT c.name, total FROM inventories '
        'JOIN resource_providers p ON p.id = resource_provider_id '
        'JOIN resource_classes c ON c.id = resource_class_id '
        "WHERE p.name = %s AND c.name IN ('VCPU', 'PCPU')",
        machine.name,
    )
    return dict(rows)


def heartbeats(binary: str, host: str) -> int:
    """Return how many times a service has reported that it is alive."""
    rows = _query(
        'nova_cell1',
        'SELECT report_count FROM services WHERE `binary` = %s AND host = %s',
        binary,
        host,
    )
    return int(rows[0][0]) if rows else 0
