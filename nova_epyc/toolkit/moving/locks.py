# SPDX-License-Identifier: Apache-2.0
"""Keeps one user's runs on one machine from using the same hosts.

The locks are the kernel's, so those of a killed run end with it.
"""

from collections.abc import Collection, Iterator
import contextlib
import fcntl
import os
import pathlib
import time
from typing import IO

from nova_epyc import errors
from nova_epyc.toolkit.cloud import inventory

#: A lock file is named after its host's provider, which no other cloud has.
_DRAINING, _MOVING = '.draining', '.moving'


def state_folder() -> pathlib.Path:
    state = os.environ.get('XDG_STATE_HOME') or '~/.local/state'
    return pathlib.Path(state).expanduser() / 'nova-epyc'


@contextlib.contextmanager
def writing(folder: pathlib.Path) -> Iterator[None]:
    """Make a folder, and explain a failure to write there."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise errors.InputError(
            f'cannot write in {folder}: {error.strerror}; set XDG_STATE_HOME '
            f'to a directory that can be written'
        ) from None


def try_lock(
    path: pathlib.Path, mode: str, kind: int = fcntl.LOCK_EX
) -> IO[str] | None:
    """Open and lock a file until it is closed. None if another run has it."""
    with contextlib.ExitStack() as opened:
        stream = opened.enter_context(path.open(mode, encoding='utf-8'))
        try:
            fcntl.flock(stream, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return None
        opened.pop_all()
        return stream


class HostLocks:
    def __init__(self) -> None:
        self._folder = state_folder() / 'hosts'
        self._held: dict[str, IO[str]] = {}

    def _take(self, name: str) -> bool:
        with writing(self._folder):
            if stream := try_lock(self._folder / name, 'a'):
                self._held[name] = stream
        return bool(stream)

    def start_draining(self, host: inventory.ComputeNode) -> None:
        """Keep other runs' guests off a host, until this run ends."""
        # A run that only looks at the lock holds it for a moment.
        for _ in range(10):
            if self._take(host.provider + _DRAINING):
                return
            time.sleep(0.05)
        raise errors.InputError(f'another run is draining {host.name}')

    def drained_by_others(
        self, hosts: Collection[inventory.ComputeNode]
    ) -> set[str]:
        """Return the names of those hosts that other runs are emptying."""
        names, taken = {host.provider: host.name for host in hosts}, set()
        with writing(self._folder):
            for path in self._folder.glob(f'*{_DRAINING}'):
                if path.name in self._held or path.stem not in names:
                    continue
                if stream := try_lock(path, 'a+', fcntl.LOCK_SH):
                    stream.close()
                else:
                    taken.add(names[path.stem])
        return taken

    def start_move(self, hosts: Collection[inventory.ComputeNode]) -> bool:
        """Lock all of a move's hosts, or none if another run has one."""
        if all(self._take(host.provider + _MOVING) for host in hosts):
            return True
        self.end_move(hosts)
        return False

    def end_move(self, hosts: Collection[inventory.ComputeNode]) -> None:
        for host in hosts:
            if stream := self._held.pop(host.provider + _MOVING, None):
                stream.close()

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
