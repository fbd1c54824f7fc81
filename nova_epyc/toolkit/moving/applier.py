# SPDX-License-Identifier: Apache-2.0
"""Plans and moves until the work is done, in a cloud that others change."""

from collections.abc import Callable, Collection, Sequence
import functools
import time

from nova_epyc import errors
from nova_epyc.core import words
from nova_epyc.toolkit import progress
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import names
from nova_epyc.toolkit.moving import dispatcher
from nova_epyc.toolkit.moving import journal
from nova_epyc.toolkit.moving import mover
from nova_epyc.toolkit.moving import run_state
from nova_epyc.toolkit.moving.planned import Method
from nova_epyc.toolkit.moving.planned import Step

#: A run stops after so many plans in a row that were stale before any move.
_MAX_STALE_PLANS = 5
#: For so long, a new plan makes do with the hosts that its moves have read.
_FRESH_SECONDS = 60


class Applier:
    def __init__(
        self, run: run_state.Run, agrees: Callable[[str], bool]
    ) -> None:
        """Prepare to carry out a run.

        :param agrees: Asks the operator a question, and returns True for yes.
        """
        self._run, self._agrees = run, agrees
        self._cloud, self._say = run.cloud, run.progress.say

    def apply(self, plan: Callable[[], Sequence[Step]]) -> None:
        """Make the moves of a plan, and of new ones for as long as needed.

        :param plan: Makes a plan from the run's cloud, and shows it.
        :raises MoveError: if the run has to stop.
        """
        run = self._run
        for name in run.sources:
            run.locks.start_draining(self._cloud.snapshot.host(name))
        self._resume()
        most, stale_plans = None, 0
        while True:
            hosts = self._cloud.snapshot.hosts
            run.drained_by_others = run.locks.drained_by_others(hosts)
            steps = plan()
            if not (moves := _next_moves(steps)):
                if self._wait_for_busy_guests(steps):
                    continue
                return
            # Tenants may take the room as fast as it is made.
            most = most or 2 * len(steps) + _MAX_STALE_PLANS
            if (
                run.moved + len(moves) > most
                or stale_plans == _MAX_STALE_PLANS
            ):
                raise errors.MoveError('the cloud keeps changing')
            tried = len(run.attempts)
            done = self._follow(moves)
            if len(run.attempts) > tried or done.waited_for_other_run:
                stale_plans = 0
            else:
                stale_plans += 1
            if not (done.change or self._has_guests_left()):
                return
            why = done.change or 'guests are left'
            self._say(f'Planning again, because {why}.')
            if done.is_stale or self._cloud.age > _FRESH_SECONDS:
                self._cloud.read_all()

    def _follow(self, moves: Sequence[Step]) -> dispatcher.Dispatcher:
        self._check_same_cloud(moves[0].guest)
        if not self._agrees(f'Make {words.count(len(moves), "move")}?'):
            raise errors.MoveError('the plan was not approved')
        tried = len(self._run.attempts)
        done = dispatcher.Dispatcher(self._run, moves)
        done.run()
        self._wait_until_idle(
            {h for each in self._run.attempts[tried:] for h in each.step.hosts}
        )
        return done

    def _has_guests_left(self) -> bool:
        return any(host.guests for host in self._cloud.read(self._run.sources))

    def _resume(self) -> None:
        """Finish the moves of runs that were interrupted."""
        guests = {g.id: g for _, g in self._cloud.snapshot.guests()}
        records = self._run.mover.journal.adopt(guests)
        for record in records:
            self._finish(record, guests[record.guest])
        if records:
            resumed = {record.guest for record in records}
            hosts = {
                host.name
                for host, guest in self._cloud.snapshot.guests()
                if host and guest.id in resumed
            }
            self._cloud.read_all()
            self._wait_until_idle(hosts)

    def _finish(
        self, record: journal.MoveRecord, guest: inventory.Guest
    ) -> None:
        self._check_same_cloud(guest)
        title = names.server_title(guest)
        ask = functools.partial(self._ask_to_confirm, title)
        move = mover.Move(self._run.mover, record, guest, ask)
        self._say(f'Checking the move of {title} that an earlier run began.')
        while not (outcome := move.poll()):
            self._pause(self._run.mover.timeout - move.seconds, title)
        self._say(f'{title}: {outcome.reason}')

    def _ask_to_confirm(self, title: str) -> None:
        if not self._agrees(f'Confirm the cold move of {title}?'):
            raise errors.MoveError(f'{title} is still to be confirmed')

    def _check_same_cloud(self, guest: inventory.Guest) -> None:
        if self._run.mover.api.server(guest.id):
            return
        # Its owner may have just deleted it.
        self._cloud.read_all()
        if any(g.id == guest.id for _, g in self._cloud.snapshot.guests()):
            raise errors.InputError(
                f"Nova's API does not know server {guest.id}, which is in the "
                f'database: the credentials and nova.conf must be of the '
                f'same cloud and region'
            )

    def _wait_for_busy_guests(self, steps: Sequence[Step]) -> bool:
        """Wait until a busy guest is idle. Return False if none is busy."""
        busy = {
            step.guest.id: step
            for step in steps
            if step.guest.task and step.method is not Method.NONE
        }
        if not busy:
            return False
        hosts = {step.source for step in busy.values()}

        def one_is_idle() -> bool:
            guests = (g for h in self._cloud.read(hosts) for g in h.guests)
            return not busy.keys() <= {g.id for g in guests if g.task}

        first = next(iter(busy.values())).guest
        what = f'{names.server_title(first)}, which is busy with {first.task}'
        if len(busy) > 1:
            what += f', and {len(busy) - 1} more'
        timeout = self._run.mover.timeout
        if not self._wait(one_is_idle, timeout, what):
            raise errors.MoveError(
                f'it waited {words.count(timeout, "second")} for {what}'
            )
        self._cloud.read_all()
        return True

    def _wait_until_idle(self, hosts: Collection[str]) -> None:
        """Wait until Nova's records of some hosts are up to date."""
        known = self._cloud.snapshot.hosts
        waiting = self._run.busy([h for h in known if h.name in hosts])

        def are_idle() -> bool:
            waiting[:] = self._run.busy(self._cloud.read(waiting))
            return not waiting

        what = f'Nova to finish with {", ".join(waiting)}'
        if waiting and not self._wait(
            are_idle, run_state.IDLE_TIMEOUT_SECONDS, what
        ):
            self._run.stop_waiting_for(waiting)

    def _wait(
        self, is_done: Callable[[], bool], seconds: float, what: str
    ) -> bool:
        """Poll ``is_done`` with growing pauses. Return False on a timeout."""
        self._say(f'{progress.waiting(seconds, what)}.')
        began = time.monotonic()
        while not is_done():
            waited = time.monotonic() - began
            if waited >= seconds:
                return False
            self._pause(seconds - waited, what, mover.pause(waited))
        return True

    def _pause(
        self, left: float, what: str, seconds: float = dispatcher.TICK_SECONDS
    ) -> None:
        self._run.progress.status(progress.waiting(left, what))
        time.sleep(seconds)


def _next_moves(steps: Sequence[Step]) -> list[Step]:
    """Return the moves that can be made now. The scheduler's come last."""
    ready = [step for step in steps if step.is_move and not step.guest.task]
    return [step for step in ready if not step.by_scheduler] or ready
