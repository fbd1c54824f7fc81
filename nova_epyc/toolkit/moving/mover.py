# SPDX-License-Identifier: Apache-2.0
"""Starts a move through Nova's API, and follows it to its end."""

from collections.abc import Callable
import datetime
import time

from nova_epyc import errors
from nova_epyc.core import words
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import names
from nova_epyc.toolkit.moving import compute_api
from nova_epyc.toolkit.moving import journal
from nova_epyc.toolkit.moving.failures import Failure
from nova_epyc.toolkit.moving.failures import Outcome
from nova_epyc.toolkit.moving.planned import Method
from nova_epyc.toolkit.moving.planned import Step

#: How long a request that got no answer has to show its effect in Nova.
LOST_REQUEST_SECONDS = 30
#: How long Nova has to record why a migration failed.
_REASON_SECONDS = 5
_MIGRATION_TASKS = ('migrating', 'resize_')


def pause(waited: float) -> float:
    """Return the seconds until the next poll: a tenth of the wait so far."""
    return min(max(waited / 10, 0.25), 5.0)


class Mover:
    """Starts moves, and keeps a note of each until it has ended."""

    def __init__(self, api: compute_api.ComputeApi, timeout: int) -> None:
        self.api = api
        self.journal = journal.Journal()
        #: The seconds that one move may take.
        self.timeout = timeout

    def prepare(self, step: Step) -> 'Move':
        """Note a step's move on disk. ``Move.send`` then starts it."""
        record = journal.MoveRecord(
            step.guest.id,
            step.destination,
            step.method is Method.LIVE,
            [each.uuid for each in self.api.migrations(step.guest.id)],
            datetime.datetime.now(datetime.UTC).isoformat(),
        )
        self.journal.write(record)
        return Move(self, record, step.guest)


class Move:
    """One migration, which is confirmed if it is a cold one."""

    def __init__(
        self,
        mover: Mover,
        record: journal.MoveRecord,
        guest: inventory.Guest,
        before_confirming: Callable[[], None] | None = None,
    ) -> None:
        self._mover, self._api = mover, mover.api
        self._record, self._guest = record, guest
        self._before_confirming = before_confirming
        self._began = self._next_poll = time.monotonic()
        self._rejection: compute_api.Rejection | None = None
        self._confirming = False
        self._confirm_rejection: compute_api.Rejection | None = None
        self._failed_at: float | None = None
        self._maybe_pending = False

    @property
    def seconds(self) -> float:
        """Return how long the move has been followed."""
        return time.monotonic() - self._began

    def send(self) -> None:
        record = self._record
        self._rejection = self._api.migrate(
            record.guest, record.destination, live=record.live
        )
        self._began = time.monotonic()

    def poll(self) -> Outcome | None:
        """Return how the move ended, or None. Call this as often as you like.

        :raises MoveError: if the move takes too long.
        """
        if time.monotonic() < self._next_poll:
            return None
        timeout = self._mover.timeout
        trouble = 'is still moving'
        try:
            outcome = self._look()
        except compute_api.UnavailableError as error:
            outcome, trouble = None, f'cannot be followed ({error})'
        if outcome:
            if not self._maybe_pending:
                self._mover.journal.drop(self._record)
            return outcome
        if self.seconds >= timeout:
            raise errors.MoveError(
                f'{names.server_title(self._guest)} {trouble} after '
                f'{words.count(timeout, "second")}; Nova goes on with it, and '
                f'a new run waits for it'
            )
        self._next_poll = time.monotonic() + pause(self.seconds)
        return None

    def _look(self) -> Outcome | None:
        # Nova sets the task before it records the migration, and clears it
        # before the migration ends. So read them in this order.
        guest, rejection = self._record.guest, self._rejection
        if rejection and rejection.status and rejection.status < 500:
            return self._rejected(rejection)
        if not (server := self._api.server(guest)):
            return Outcome(Failure.FINAL, 'it was deleted')
        if (server.task or '').startswith(_MIGRATION_TASKS):
            return None
        move = self._record.next_migration(self._api.migrations(guest))
        if not move:
            return self._never_began()
        if move.status == 'finished' and server.state != 'error':
            return self._confirm(move) if server.state == 'resized' else None
        if not move.ended or (self._confirming and server.state == 'resized'):
            return None
        if move.status in ('completed', 'confirmed'):
            return Outcome(None, host=move.destination)
        return self._failed(move)

    def _rejected(self, rejection: compute_api.Rejection) -> Outcome:
        """Return the outcome of a request that Nova's API turned down."""
        failure = Failure.FINAL
        if rejection.status == 400:
            failure = Failure.REFUSED
        elif rejection.status == 409:
            server = self._api.server(self._guest.id)
            if server and (server.task or server.state != self._guest.state):
                failure = Failure.BUSY
        return Outcome(failure, rejection.message)

    def _never_began(self) -> Outcome | None:
        rejection = self._rejection
        if not rejection:
            return Outcome(Failure.FINAL, 'Nova began no migration')
        if not rejection.status:
            if self.seconds < min(LOST_REQUEST_SECONDS, self._mover.timeout):
                return None
            self._maybe_pending = True
        return Outcome(
            Failure.FINAL,
            f'{rejection.message}; Nova has begun no migration, and the '
            f'request is not sent again',
        )

    def _confirm(self, move: compute_api.ApiMigration) -> Outcome | None:
        if not self._record.started(move):
            return Outcome(
                Failure.FINAL, "its resize is not known to be this command's"
            )
        rejection = self._confirm_rejection
        if rejection and rejection.status:
            raise errors.MoveError(
                f'cannot confirm the resize of '
                f'{names.server_title(self._guest)}: {rejection.message}'
            )
        if not self._confirming and self._before_confirming:
            self._before_confirming()
            self._began = time.monotonic()
        # Nova refuses a second confirmation, so a lost one can be repeated.
        if rejection or not self._confirming:
            self._confirming = True
            self._confirm_rejection = self._api.confirm(self._guest.id)
        return None

    def _failed(self, move: compute_api.ApiMigration) -> Outcome | None:
        """Return a failed migration's outcome, with Nova's own reasons."""
        events = self._api.events(self._guest.id)
        self._failed_at = self._failed_at or time.monotonic()
        if (
            not all(each.result for each in events)
            and time.monotonic() - self._failed_at < _REASON_SECONDS
        ):
            return None
        failed = [each for each in events if each.result == 'Error']
        details = dict.fromkeys(
            ' '.join(each.details.split()).rstrip('.')
            for each in failed
            if each.details
        )
        reason = f'migration {move.uuid} ended as "{move.status}"'
        if move.status in ('cancelled', 'reverted'):
            return Outcome(Failure.FINAL, reason, move.destination)
        # The conductor is done with a live migration before it begins.
        refused = not move.destination or (
            self._record.live
            and any(each.name.startswith('conductor_') for each in failed)
        )
        why = '; '.join(details) or "the reason is in Nova's log"
        return Outcome(
            Failure.REFUSED if refused else Failure.ABORTED,
            f'{reason}: {why}',
            move.destination,
        )
