# SPDX-License-Identifier: Apache-2.0
"""Runs a plan one move at a time, in a cloud that others also change."""

from collections.abc import Callable, Collection, Sequence
import dataclasses
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core import words
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.moving import mover
from nova_epyc.toolkit.moving.planned import PlannedCloud
from nova_epyc.toolkit.moving.planned import PlannedGuest
from nova_epyc.toolkit.moving.planned import Step
from nova_epyc.toolkit.moving.planned import loss

#: A run stops after this many failed moves, or stale plans in a row.
_MAX_FAILURES = 3
#: Two periodic audits of the resource tracker, at Nova's default interval.
_IDLE_TIMEOUT_SECONDS = 130


class Attempt(NamedTuple):
    step: Step
    #: Why the move failed, or None if the guest arrived.
    failure: str | None


@dataclasses.dataclass
class Applier:
    mover: mover.Mover
    #: Returns a fresh snapshot of the cloud.
    read: Callable[[], inventory.CloudSnapshot]
    #: Shows the operator a line of progress.
    say: Callable[[str], None]
    #: Asks the operator a question, and returns whether the answer is yes.
    agrees: Callable[[str], bool]
    attempts: list[Attempt] = dataclasses.field(default_factory=list)

    @property
    def moved(self) -> int:
        return sum(not each.failure for each in self.attempts)

    @property
    def failed(self) -> set[str]:
        """Return the ids of the guests whose move failed in this run."""
        return {each.step.guest.id for each in self.attempts if each.failure}

    def run(
        self, plan: Callable[[inventory.CloudSnapshot], Sequence[Step]]
    ) -> inventory.CloudSnapshot:
        """Plan and move until done, and return a snapshot of the result.

        :param plan: Makes a plan from a snapshot, and shows it.
        :raises MoveError: if the run has to stop.
        """
        cloud = self._resume(self.read())
        steps = plan(cloud)
        # Tenants may take the room as fast as it is made.
        most, stale_plans = 2 * len(steps) + _MAX_FAILURES, 0
        while steps:
            if (
                len(self.attempts) + len(steps) > most
                or stale_plans == _MAX_FAILURES
            ):
                raise errors.MoveError('the cloud keeps changing')
            self._check_same_cloud(steps[0].guest.id)
            if not self.agrees(f'Make {words.count(len(steps), "move")}?'):
                raise errors.MoveError('the plan was not approved')
            tried = len(self.attempts)
            cloud, change = self._follow(steps)
            if not change:
                break
            if len(self.failed) == _MAX_FAILURES:
                raise errors.MoveError(f'{_MAX_FAILURES} moves have failed')
            stale_plans = 0 if len(self.attempts) > tried else stale_plans + 1
            self.say(f'Planning again, because {change}.')
            steps = plan(cloud)
        return cloud

    def _resume(
        self, cloud: inventory.CloudSnapshot
    ) -> inventory.CloudSnapshot:
        """Finish the moves of an earlier run, and wait for any others."""
        known = {guest.id for host in cloud.hosts for guest in host.guests}
        records = [i for i in self.mover.journal.read() if i.guest in known]
        for record in records:
            guest = record.guest
            self._check_same_cloud(guest)
            self.say(
                f'Checking the move of {guest} that an earlier run began.'
            )
            failure = self.mover.finish(record, self._ask_to_confirm)
            self.say(f'{guest}: {failure or "done"}')
            self.mover.journal.drop(record)
        if records:
            cloud = self.read()
        return self._wait_until_idle(
            cloud, [host.name for host in cloud.hosts]
        )

    def _ask_to_confirm(self, guest: str) -> None:
        if not self.agrees(f'Confirm the cold move of {guest}?'):
            raise errors.MoveError(f'{guest} is still to be confirmed')

    def _check_same_cloud(self, guest: str) -> None:
        if not self.mover.api.server(guest):
            raise errors.InputError(
                f"Nova's API does not know server {guest}, which is in the "
                f'database: the credentials and nova.conf must be of the '
                f'same cloud and region'
            )

    def _follow(
        self, steps: Sequence[Step]
    ) -> tuple[inventory.CloudSnapshot, str | None]:
        """Make the moves; return a snapshot, and why they stopped early."""
        # The operator may have taken long to answer.
        cloud = self.read()
        for number, step in enumerate(steps, 1):
            guest = step.guest.id
            if change := _change_before(step, cloud):
                return cloud, change
            server = self.mover.api.server(guest)
            if server != (step.source, step.guest.state, None):
                return (
                    self.read(),
                    f"Nova's API and database differ on {guest}",
                )
            self.say(
                f'[{number}/{len(steps)}] {guest}: {step.method} from '
                f'{step.source} to {step.destination}'
            )
            failure = self.mover.move(step)
            self.attempts.append(Attempt(step, failure))
            if failure:
                self.say(f'{guest} did not move: {failure}')
            hosts = step.source, str(step.destination)
            cloud = self._wait_until_idle(self.read(), hosts)
            if change := _change_after(step, cloud, failure):
                return cloud, change
        return cloud, None

    def _wait_until_idle(
        self, cloud: inventory.CloudSnapshot, names: Collection[str]
    ) -> inventory.CloudSnapshot:
        """Wait until each named host has been idle; return a snapshot."""
        waiting = _busy_hosts(cloud, set(names))
        if not waiting:
            return cloud
        self.say(
            f'Waiting for Nova to finish with {", ".join(sorted(waiting))}.'
        )

        def are_idle() -> bool:
            nonlocal cloud, waiting
            cloud = self.read()
            waiting = _busy_hosts(cloud, waiting)
            return not waiting

        if not mover.wait_until(are_idle, _IDLE_TIMEOUT_SECONDS):
            self.say(
                f'Going on without waiting for {", ".join(sorted(waiting))}.'
            )
        return cloud


def _busy_hosts(cloud: inventory.CloudSnapshot, names: set[str]) -> set[str]:
    """Return the named hosts that migrate, or count a guest that left."""
    return {
        host.name
        for host in cloud.hosts
        if host.name in names
        and (
            any(guest.move and guest.task for guest in host.guests)
            or host.ledger.dedicated
            & ~host.ledger.free
            & ~cpuset.union(guest.assignment.owned for guest in host.guests)
        )
    }


def _find_guest(planned: PlannedCloud, guest: str) -> PlannedGuest | None:
    guests = (g for host in planned.hosts.values() for g in host.guests)
    return next((each for each in guests if each.record.id == guest), None)


def _source_and_destination(
    step: Step, cloud: inventory.CloudSnapshot
) -> PlannedCloud:
    names = step.source, step.destination
    return PlannedCloud.of(host for host in cloud.hosts if host.name in names)


def _change_before(step: Step, cloud: inventory.CloudSnapshot) -> str | None:
    """Return what has changed since a step was planned, or None."""
    planned, guest = _source_and_destination(step, cloud), step.guest
    now = _find_guest(planned, guest.id)
    if (
        not now
        or now.record.task
        or now.obstacle(step.method)
        or (now.compute.name, now.record.state) != (step.source, guest.state)
    ):
        return f'{guest.id} has changed'
    targets = planned.targets(now)
    again = planned.step(now, step.method, targets[0]) if targets else None
    if not (isinstance(again, Step) and _same_pins(step, again)):
        return f'{step.destination} has changed'
    if again.source_free != step.source_free:
        return f'{step.source} has changed'
    return None


def _same_pins(planned: Step, again: Step) -> bool:
    assert planned.claim and again.claim
    return not planned.claim.pins_known or (
        again.claim.pins_known
        and again.claim.assignment.owned == planned.claim.assignment.owned
    )


def _change_after(
    step: Step, cloud: inventory.CloudSnapshot, failure: str | None
) -> str | None:
    """Return how a move's result differs from its plan, or None.

    :raises MoveError: if the guest is in ERROR or worse aligned, or if the
        database does not show the move.
    """
    guest = step.guest.id
    now = _find_guest(_source_and_destination(step, cloud), guest)
    if now and now.record.state == 'error':
        raise errors.MoveError(f'{guest} is in ERROR on {now.compute.name}')
    if failure:
        return 'a move failed'
    if now and now.compute.name == step.source and not now.record.move:
        raise errors.MoveError(
            f"Nova's API has moved {guest}, but the database has not: the "
            f'credentials and nova.conf must be of the same cloud'
        )
    if not now or now.compute.name != step.destination:
        return f'{guest} has changed'
    assert step.claim
    expected = step.claim
    if not expected.pins_known or (
        now.record.assignment.owned == expected.assignment.owned
    ):
        return None
    if not step.loss and loss(step.planned_guest.alignment, now.alignment):
        raise errors.MoveError(
            f'{guest} got other CPUs than planned on {now.compute.name}, '
            f'and is worse aligned'
        )
    return f'{guest} got other CPUs than planned'
