# SPDX-License-Identifier: Apache-2.0
"""Makes the moves of one plan, several at once where they share no host.

A move waits for every earlier one that shares a host with it. So each host
sees its claims in the plan's order, and gives the planned CPUs. If a move does
not go as planned, the later moves of its hosts are left for the next plan.
"""

from collections.abc import Iterator, Sequence
import contextlib
import dataclasses
import itertools
import statistics
import time

from nova_epyc import errors
from nova_epyc.core import words
from nova_epyc.toolkit import progress
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import names
from nova_epyc.toolkit.moving import mover
from nova_epyc.toolkit.moving import rechecks
from nova_epyc.toolkit.moving import rounds
from nova_epyc.toolkit.moving import run_state
from nova_epyc.toolkit.moving.failures import Failure
from nova_epyc.toolkit.moving.failures import Outcome
from nova_epyc.toolkit.moving.planned import Step

#: A run stops after so many failures in a row. In a drain, a refusal is none.
MAX_FAILURES = 10
TICK_SECONDS = 0.05


@dataclasses.dataclass(eq=False)
class _Pending:
    number: int
    step: Step
    #: What the step waits for, and when it will stop waiting.
    waiting_for: str = ''
    deadline: float = 0
    next_try: float = 0


@dataclasses.dataclass(eq=False)
class _Running:
    move: mover.Move
    attempt: run_state.Attempt
    locked: Sequence[inventory.ComputeNode]


class Dispatcher:
    def __init__(self, run: run_state.Run, steps: Sequence[Step]) -> None:
        self._run, self._say = run, run.progress.say
        self._pending = [_Pending(*each) for each in enumerate(steps, 1)]
        self._total = len(steps)
        self._running: list[_Running] = []
        # The scheduler's choice of a host could be that of any other move.
        alone = any(step.by_scheduler for step in steps)
        self._parallel = 1 if alone else run.parallel
        #: The hosts that are no longer as the plan has them.
        self._off_plan: set[str] = set()
        self._error: errors.Error | None = None
        self._ends_at: float | None = None
        #: Why a new plan is needed, or None if this one held.
        self.change: str | None = None
        #: Whether somebody else has changed the cloud.
        self.is_stale = False
        self.waited_for_other_run = False

    def run(self) -> None:
        """Make the moves. After an error, first finish those under way."""
        while self._pending or self._running:
            for each in list(self._running):
                with self._stopping_on_error():
                    self._poll(each)
            with self._stopping_on_error():
                self._start_ready()
            if self._pending or self._running:
                self._run.progress.status(self._status())
                time.sleep(TICK_SECONDS)
        if self._error:
            raise self._error

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except errors.Error as error:
            self._pending.clear()
            self._error = self._error or error
            if self._running:
                left = words.count(len(self._running), 'move')
                self._say(f'Stopping after {left} under way: {error}.')

    def _start_ready(self) -> None:
        taken = {h for each in self._running for h in each.attempt.step.hosts}
        for each in list(self._pending):
            if len(self._running) >= self._parallel:
                return
            hosts = each.step.hosts
            if not self._off_plan.isdisjoint(hosts):
                self._pending.remove(each)
                self._off_plan.update(hosts)
            elif taken.isdisjoint(hosts) and time.monotonic() >= each.next_try:
                self._try_to_start(each)
            taken.update(hosts)

    def _try_to_start(self, pending: _Pending) -> None:
        run, step = self._run, pending.step
        locked = [step.planned_guest.compute]
        locked += [step.target.compute] if step.target else []
        if not run.locks.start_move(locked):
            self.waited_for_other_run = True
            what = f'another run to finish with {" or ".join(step.hosts)}'
            if not self._wait(pending, what, run.mover.timeout):
                raise errors.MoveError(f'it waited too long for {what}')
            return
        with contextlib.ExitStack() as undo:
            undo.callback(run.locks.end_move, locked)
            hosts = run.cloud.read([*step.hosts, *step.closed_hosts])
            if busy := run.busy([h for h in hosts if h.name in step.hosts]):
                what = f'Nova to finish with {", ".join(busy)}'
                if self._wait(pending, what, run_state.IDLE_TIMEOUT_SECONDS):
                    return
                run.stop_waiting_for(busy)
            self._pending.remove(pending)
            if change := self._change_before(step, hosts):
                self._leave_plan(step, change, stale=True)
                return
            move, attempt = run.mover.prepare(step), run_state.Attempt(step)
            self._announce(pending)
            run.attempts.append(attempt)
            move.send()
            self._running.append(_Running(move, attempt, locked))
            undo.pop_all()

    def _wait(self, pending: _Pending, what: str, seconds: float) -> bool:
        """Put a step off for a while. Return False if its time is up."""
        now = time.monotonic()
        if pending.waiting_for != what:
            pending.waiting_for, pending.deadline = what, now + seconds
            self._say(f'{progress.waiting(seconds, what)}.')
        left = pending.deadline - now
        pending.next_try = now + mover.pause(seconds - left)
        return left > 0

    def _change_before(
        self, step: Step, hosts: Sequence[inventory.ComputeNode]
    ) -> str | None:
        run, guest = self._run, step.guest
        drained = run.locks.drained_by_others(
            run.cloud.snapshot.hosts if step.by_scheduler else hosts
        )
        if new := drained.difference(run.drained_by_others):
            return f'another run is draining {min(new)}'
        if change := rechecks.change_before(step, hosts, run.optional):
            return change
        if run.mover.api.server(guest.id) != (step.source, guest.state, None):
            return (
                f"Nova's API and database differ on "
                f'{names.server_title(guest)}'
            )
        return None

    def _announce(self, pending: _Pending) -> None:
        step = pending.step
        self._estimate([step, *(each.step for each in self._pending)])
        where = step.destination or "the scheduler's choice"
        self._say(
            f'[{pending.number}/{self._total}] '
            f'{names.server_title(step.guest)}: {step.method} from '
            f'{step.source} to {where}; {self._time_left()}'
        )

    def _estimate(self, steps: Sequence[Step]) -> None:
        """Predict when the plan ends, from the moves that the run has made."""
        if times := [a.seconds for a in self._run.attempts if a.arrived]:
            ahead = rounds.Rounds(self._parallel)
            for step in steps:
                ahead.add(step.hosts)
            seconds = ahead.total * statistics.fmean(times)
            self._ends_at = time.monotonic() + seconds

    def _time_left(self) -> str:
        now = time.monotonic()
        if self._ends_at and self._ends_at > now:
            return f'about {progress.duration(self._ends_at - now)} left'
        longest = max((each.move.seconds for each in self._running), default=0)
        limit = progress.duration(self._run.mover.timeout - longest)
        return f'{limit} left until --timeout'

    def _status(self) -> str:
        said = f'{len(self._running)} under way, {self._time_left()}'
        if self._error:
            return f'{said}; stopping: {self._error}'
        if not self._running and (first := self._pending[0]).waiting_for:
            left = first.deadline - time.monotonic()
            return progress.waiting(left, first.waiting_for)
        return f'{self._run.moved} moved, {len(self._pending)} to go, {said}'

    def _poll(self, running: _Running) -> None:
        run, attempt = self._run, running.attempt
        try:
            attempt.outcome = running.move.poll()
        except errors.Error:
            # The locks stay, since Nova may still be busy with the hosts.
            self._running.remove(running)
            raise
        if attempt.outcome:
            self._running.remove(running)
            attempt.seconds = running.move.seconds
            try:
                self._ended(attempt.step, attempt.outcome)
            finally:
                run.locks.end_move(running.locked)

    def _ended(self, step: Step, outcome: Outcome) -> None:
        run, title = self._run, names.server_title(step.guest)
        run.failed.add(step, outcome)
        if outcome.failure:
            self._say(f'{title} did not move: {outcome.reason}')
            self._leave_plan(step, 'a move failed', stale=False)
        elif step.by_scheduler:
            self._say(f'{title} is on {outcome.host}')
        hosts = run.cloud.read({*step.hosts, outcome.host or step.source})
        if change := rechecks.change_after(step, outcome, hosts, run.optional):
            self._leave_plan(step, change, stale=True)
        if outcome.failure and self._failures_in_a_row() >= MAX_FAILURES:
            raise errors.MoveError(
                f'{MAX_FAILURES} moves in a row have failed'
            )

    def _failures_in_a_row(self) -> int:
        ended = [a.outcome for a in self._run.attempts if a.outcome]
        last = itertools.takewhile(lambda each: each.failure, reversed(ended))
        return sum(
            self._run.optional or each.failure is Failure.ABORTED
            for each in last
        )

    def _leave_plan(self, step: Step, change: str, *, stale: bool) -> None:
        self.change = self.change or change
        self.is_stale |= stale
        # The scheduler's moves count on no CPUs.
        if not step.by_scheduler:
            self._off_plan.update(step.hosts)
