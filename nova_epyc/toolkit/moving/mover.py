# SPDX-License-Identifier: Apache-2.0
"""Makes one move through Nova's API, and waits for it to end."""

from collections.abc import Callable
import datetime
import time

from nova_epyc import errors
from nova_epyc.core import words
from nova_epyc.toolkit.moving import compute_api
from nova_epyc.toolkit.moving import journal
from nova_epyc.toolkit.moving.planned import Method
from nova_epyc.toolkit.moving.planned import Step

_LONGEST_PAUSE = 5.0


def wait_until(is_done: Callable[[], bool], seconds: float) -> bool:
    """Poll ``is_done`` with growing pauses. Return False on a timeout."""
    deadline, pause = time.monotonic() + seconds, 0.25
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)
    return True


class Mover:
    """Moves guests, waiting up to ``timeout`` seconds for each stage."""

    def __init__(self, api: compute_api.ComputeApi, timeout: int) -> None:
        self.api = api
        self.journal = journal.Journal()
        self._timeout = timeout

    def move(self, step: Step) -> str | None:
        """Make a step's move. Return why it failed, or None on success."""
        guest = step.guest.id
        record = journal.MoveRecord(
            guest,
            str(step.destination),
            step.method is Method.LIVE,
            [each.uuid for each in self.api.migrations(guest)],
            datetime.datetime.now(datetime.UTC).isoformat(),
        )
        self.journal.write(record)
        refusal = self.api.migrate(guest, record.destination, live=record.live)
        if refusal:
            # Whatever moves the guest now is somebody else's.
            self.journal.drop(record)
            return refusal
        failure = self.finish(record)
        self.journal.drop(record)
        return failure

    def finish(
        self,
        record: journal.MoveRecord,
        before_confirming: Callable[[str], None] | None = None,
    ) -> str | None:
        """Wait for a recorded move, and confirm it if it is a cold one.

        :returns: Why the guest has not arrived, or None if it has.
        """
        move = self._await(record)
        if move and move.status == 'finished':
            if not record.started(move):
                return "its resize is not known to be this command's"
            if before_confirming:
                before_confirming(record.guest)
            refusal = self.api.confirm(record.guest)
            move = self._await(record, confirming=not refusal)
            if refusal and move and move.status == 'finished':
                raise errors.MoveError(
                    f'cannot confirm the resize of {record.guest}: {refusal}'
                )
        if not move:
            return 'Nova began no migration'
        if move.status not in ('completed', 'confirmed'):
            return f'migration {move.uuid} ended as "{move.status}"'
        return None

    def _await(
        self, record: journal.MoveRecord, confirming: bool = False
    ) -> compute_api.ApiMigration | None:
        move = None

        def is_over() -> bool:
            nonlocal move
            # Nova sets the task before it records the migration, and clears
            # it before the migration ends. So read them in this order.
            server = self.api.server(record.guest)
            move = record.next_migration(self.api.migrations(record.guest))
            if server is None:
                return True
            if confirming and server.state == 'resized':
                return False
            if (
                move
                and move.status == 'finished'
                and server.state != 'resized'
            ):
                return server.state == 'error'
            return not server.task and (move is None or move.ended)

        if not wait_until(is_over, self._timeout):
            raise errors.MoveError(
                f'{record.guest} is still moving after '
                f'{words.count(self._timeout, "second")}; Nova goes on with '
                f'it, and a new run waits for it'
            )
        return move
