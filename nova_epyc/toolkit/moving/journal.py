# SPDX-License-Identifier: Apache-2.0
"""Records moves in progress on disk, so that a killed run can be resumed.

Nova's records do not say which program began a resize. Confirming somebody
else's would take away their chance to revert it.
"""

from collections.abc import Collection, Sequence
import datetime
import json
import os
import pathlib
from typing import IO, NamedTuple

from nova_epyc import errors
from nova_epyc.toolkit.moving import locks
from nova_epyc.toolkit.moving.compute_api import ApiMigration

# Nova records a migration within moments. The rest is for clocks that differ.
_MAX_DELAY = datetime.timedelta(minutes=5)


class MoveRecord(NamedTuple):
    """A move that is about to be requested from Nova."""

    guest: str
    #: None if the scheduler chooses.
    destination: str | None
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
            and (
                move.destination in (None, self.destination)
                or not self.destination
            )
            and abs(began.replace(tzinfo=datetime.UTC) - written) < _MAX_DELAY
        )


class Journal:
    """Stores a file per guest, so that runs on several clouds can share it.

    A run keeps its files locked, so no other takes them while it lives.
    """

    def __init__(self) -> None:
        self._folder = locks.state_folder() / 'moves'
        self._held: dict[str, IO[str]] = {}

    def adopt(self, guests: Collection[str]) -> list[MoveRecord]:
        """Take over the records of some guests from runs that have ended."""
        found = []
        with locks.writing(self._folder):
            for path in sorted(self._folder.glob('*.json')):
                if path.stem in guests and (stream := _lock_record(path)):
                    self._held[path.stem] = stream
                    found.append(_read_record(path))
        return found

    def write(self, record: MoveRecord) -> None:
        path = self._path(record)
        draft = path.with_suffix('.draft')
        with locks.writing(self._folder):
            # The lock of the guest's host keeps other runs from this draft.
            stream = locks.try_lock(draft, 'w')
            assert stream
            self._held[record.guest] = stream
            stream.write(json.dumps(record._asdict()))
            stream.flush()
            draft.replace(path)

    def drop(self, record: MoveRecord) -> None:
        self._path(record).unlink(missing_ok=True)
        self._held.pop(record.guest).close()

    def close(self) -> None:
        """Leave the records of unfinished moves to a later run."""
        while self._held:
            self._held.popitem()[1].close()

    def _path(self, record: MoveRecord) -> pathlib.Path:
        return self._folder / f'{record.guest}.json'


def _lock_record(path: pathlib.Path) -> IO[str] | None:
    """Lock a record's file, unless its run has it or has just dropped it."""
    try:
        stream = locks.try_lock(path, 'r+')
    except FileNotFoundError:
        return None
    if stream and not os.fstat(stream.fileno()).st_nlink:
        stream.close()
        return None
    return stream


def _read_record(path: pathlib.Path) -> MoveRecord:
    try:
        return MoveRecord(**json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise errors.InputError(
            f'{path} is not a note of a move; remove it'
        ) from None
