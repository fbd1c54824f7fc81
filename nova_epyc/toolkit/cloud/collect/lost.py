# SPDX-License-Identifier: Apache-2.0
"""Finds builds and moves that were scheduled long ago, and never claimed."""

import collections
from collections.abc import Iterable, Iterator, Mapping
import datetime
from typing import Any, NamedTuple

from nova_epyc.core.guest.assignment import LOST_AFTER_SECONDS
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud.collect import database
from nova_epyc.toolkit.cloud.collect import providers
from nova_epyc.toolkit.cloud.collect import records
from nova_epyc.toolkit.cloud.inventory import Operation

#: By an instance's task state, the move that it waits for.
_MOVES = {
    'resize_prep': Operation.RESIZE,
    'migrating': Operation.LIVE_MIGRATION,
    'rebuilding': Operation.EVACUATION,
}
#: The statuses of a migration that no compute service has begun.
_NOT_BEGUN = ('accepted', 'pre-migrating')


class Unclaimed(NamedTuple):
    """A build or a move that no compute service has claimed."""

    id: str
    operation: Operation
    #: When it was asked for. As in Nova's databases, it is naive and in UTC.
    since: datetime.datetime
    migration: str | None = None
    #: The provider of the host that it leaves, if its own id holds that too.
    source: str | None = None


def in_cell(cell: database.CellRows) -> Iterator[Unclaimed]:
    """Yield the builds and moves of a cell that are yet to be claimed."""
    nodes = {(n.host, n.hypervisor_hostname): n.uuid for n in cell.nodes}
    latest = {m.instance_uuid: m for _, m in sorted(cell.migrations.items())}
    for row in cell.instances:
        if row.host is None:
            if row.vm_state == 'building':
                yield Unclaimed(row.uuid, Operation.BUILD, row.created_at)
            elif row.task_state in ('unshelving', 'spawning'):
                yield Unclaimed(row.uuid, Operation.UNSHELVE, row.updated_at)
            continue
        operation, move = _MOVES.get(row.task_state), latest.get(row.uuid)
        if not (operation and move and move.status in _NOT_BEGUN):
            continue
        context = records.fields(row.migration_context)
        if context.get('migration_id') == move.id:
            continue
        # Other moves hand the source's allocation to the migration, and a
        # resize can then come back to the same host.
        source = nodes.get((row.host, row.node))
        yield Unclaimed(
            row.uuid,
            operation,
            move.created_at,
            None if operation is Operation.EVACUATION else move.uuid,
            None if operation is Operation.RESIZE else source,
        )


def without_cell(rows: Iterable[Any]) -> Iterator[Unclaimed]:
    """Yield a build for each instance mapping that has no cell yet."""
    for row in rows:
        yield Unclaimed(row.instance_uuid, Operation.BUILD, row.created_at)


def by_provider(
    unclaimed: Iterable[Unclaimed],
    placement: providers.PlacementReader,
    now: datetime.datetime,
) -> Mapping[str, list[inventory.LostAllocation]]:
    """Return the lost allocations, by the UUID of the provider they hold."""
    found = collections.defaultdict(list)
    for each in {each.id: each for each in unclaimed}.values():
        since = each.since.replace(tzinfo=datetime.UTC)
        if (now - since).total_seconds() <= LOST_AFTER_SECONDS:
            continue
        lost = inventory.LostAllocation(
            each.id,
            each.operation,
            since.isoformat(timespec='seconds'),
            each.migration,
        )
        for provider in placement.providers_of(each.id) - {each.source}:
            found[provider].append(lost)
    return found
