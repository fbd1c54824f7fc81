# SPDX-License-Identifier: Apache-2.0
"""Records moves in progress on disk, so that a killed run can be resumed.

Nova's records do not say which program began a resize. Confirming somebody
else's would take away their chance to revert it.
"""

from collections.abc import Sequence
import datetime
import json
import os
import pathlib
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.toolkit.moving.compute_api import ApiMigration

# Nova records a migration within moments. The rest is for clocks that differ.
_MAX_DELAY = datetime.timedelta(minutes=5)


class MoveRecord(NamedTuple):
    """A move that is about to be requested from Nova."""

    guest: str
    destination: str
    live: bool
    #: The uuids of the guest's migrations before this one.
    earlier: Sequence[str]
    #: When the record was written: UTC, in ISO 8601.
    written_at: str

    def next_migration(
        self, moves: Sequence[ApiMigration]
    ) -> ApiMigration | None:
        """Return the guest's first migration after this record, if any."""
        return next((m for m in moves if m.uuid not in self.earlier), None)

    def started(self, move: ApiMigration) -> bool:
        """Return whether the recorded request is what began a migration."""
        began = datetime.datetime.fromisoformat(move.created_at)
        written = datetime.datetime.fromisoformat(self.written_at)
        return (
            move.kind == ('live-migration' if self.live else 'migration')
            # The scheduler has not always answered yet.
            and move.destination in (None, self.destination)
            and abs(began.replace(tzinfo=datetime.UTC) - written) < _MAX_DELAY
        )


class Journal:
    """Stores a file per guest, so that runs on several clouds can share it."""

    def __init__(self) -> None:
        state = os.environ.get('XDG_STATE_HOME') or '~/.local/state'
        self._folder = pathlib.Path(state).expanduser() / 'nova-epyc/moves'

    def read(self) -> list[MoveRecord]:
        found = []
        for path in sorted(self._folder.glob('*.json')):
            try:
                found.append(MoveRecord(**json.loads(path.read_bytes())))
            except (ValueError, TypeError):
                raise errors.InputError(
                    f'{path} is not a note of a move; remove it'
                ) from None
        return found

    def write(self, record: MoveRecord) -> None:
        path = self._path(record)
        draft = path.with_suffix('.draft')
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_text(json.dumps(record._asdict()))
            draft.replace(path)
        except OSError as error:
            raise errors.InputError(
                f'cannot note the move in {self._folder}: {error.strerror}; '
                f'set XDG_STATE_HOME to a directory that can be written'
            ) from None

    def drop(self, record: MoveRecord) -> None:
        self._path(record).unlink(missing_ok=True)

    def _path(self, record: MoveRecord) -> pathlib.Path:
        return self._folder / f'{record.guest}.json'
