# SPDX-License-Identifier: Apache-2.0
"""Compares a step with its hosts as they are just before it, and after it."""

from collections.abc import Iterable

from nova_epyc import errors
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import names
from nova_epyc.toolkit.moving.failures import Outcome
from nova_epyc.toolkit.moving.planned import PlannedCloud
from nova_epyc.toolkit.moving.planned import PlannedGuest
from nova_epyc.toolkit.moving.planned import Step
from nova_epyc.toolkit.moving.planned import loss


def is_busy(host: inventory.ComputeNode) -> bool:
    """Return whether a host has a migration, or counts a guest that left."""
    owned = cpuset.union(guest.assignment.owned for guest in host.guests)
    return any(guest.move and guest.task for guest in host.guests) or bool(
        host.ledger.dedicated & ~host.ledger.free & ~owned
    )


def _find_guest(cloud: PlannedCloud, guest: str) -> PlannedGuest | None:
    guests = (g for host in cloud.hosts.values() for g in host.guests)
    return next((each for each in guests if each.record.id == guest), None)


def change_before(
    step: Step, hosts: Iterable[inventory.ComputeNode], optional: bool
) -> str | None:
    """Return what has changed since a step was planned, or None.

    :param optional: Whether the move is only for what it frees on its source.
    """
    cloud, guest = PlannedCloud.of(hosts), step.guest
    now = _find_guest(cloud, guest.id)
    if (
        not now
        or now.record.task
        or now.obstacle(step.method)
        or (now.compute.name, now.record.state) != (step.source, guest.state)
        or now.record.locked > guest.locked
        or now.record.has_sriov_ports > guest.has_sriov_ports
    ):
        return f'{names.server_label(guest)} has changed'
    for name in step.closed_hosts:
        if not cloud.hosts[name].compute.unavailable:
            return f'{name} has changed'
    if not step.destination:
        return None
    again = cloud.step(now, step.method, cloud.hosts[step.destination])
    if not (isinstance(again, Step) and _is_as_planned(step, again)):
        return f'{step.destination} has changed'
    if optional and again.source_free != step.source_free:
        return f'{step.source} has changed'
    return None


def _is_as_planned(planned: Step, again: Step) -> bool:
    assert planned.claim and again.claim
    if (
        again.extra_cpus > planned.extra_cpus
        or again.soft_cost > planned.soft_cost
        or again.changes_zone > planned.changes_zone
    ):
        return False
    return not planned.claim.pins_known or (
        again.claim.pins_known
        and again.claim.assignment.owned == planned.claim.assignment.owned
    )


def change_after(
    step: Step,
    outcome: Outcome,
    hosts: Iterable[inventory.ComputeNode],
    optional: bool,
) -> str | None:
    """Return how a move that Nova made differs from its plan, or None.

    :raises MoveError: if the guest is in ERROR, if an optional move did it
        harm, or if the database does not show the move.
    """
    title = names.server_title(step.guest)
    now = _find_guest(PlannedCloud.of(hosts), step.guest.id)
    if now and now.record.state == 'error':
        raise errors.MoveError(f'{title} is in ERROR on {now.compute.name}')
    if outcome.failure or step.by_scheduler:
        return None
    if now and now.compute.name == step.source and not now.record.move:
        raise errors.MoveError(
            f"Nova's API has moved {title}, but the database has not: the "
            f'credentials and nova.conf must be of the same cloud'
        )
    if not now or now.compute.name != step.destination:
        return f'{title} has changed'
    assert step.claim
    owned = now.record.assignment.owned
    if not step.claim.pins_known or owned == step.claim.assignment.owned:
        return None
    change = f'{title} got other CPUs than planned on {step.destination}'
    if optional and loss(step.planned_guest.alignment, now.alignment):
        raise errors.MoveError(f'{change}, and is worse aligned')
    if (
        optional
        and owned.bit_count() > step.guest.assignment.owned.bit_count()
    ):
        raise errors.MoveError(f'{change}, and has a larger fence')
    return change
