# SPDX-License-Identifier: Apache-2.0
"""Run commands and daemons inside the sandbox, and wait for them.

Daemons are found again through pid files, so that a later invocation can
stop one. They need no cleaning up: they die with the sandbox.
"""

from collections.abc import Callable, Sequence
import os
import shlex
import socket
import subprocess
import time
from typing import TypeVar

import psutil

from lab import errors
from lab import layout

T = TypeVar('T')
Command = Sequence[str | os.PathLike[str]]

#: Seconds to wait for any step. Emulated guests can make the lab very slow.
TIMEOUT = 600


def say(message: str) -> None:
    """Print a message with the time of day."""
    print(time.strftime('%H:%M:%S'), message, flush=True)


def attempt(
    command: Command, stdin: str = ''
) -> subprocess.CompletedProcess[str]:
    """Run a command, and return its result whatever its exit status."""
    try:
        return subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            text=True,
            errors='replace',
            timeout=TIMEOUT,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as exc:
        raise errors.LabError(str(exc)) from exc


def run(command: Command, stdin: str = '') -> str:
    """Run a command that must succeed, and return its output."""
    result = attempt(command, stdin)
    errors.require(
        result.returncode == 0,
        f'{shlex.join(map(str, command))} exited with {result.returncode}:\n'
        f'{(result.stdout + result.stderr)[-3000:]}',
    )
    return result.stdout


def start(name: str, command: Command) -> None:
    """Start a daemon that logs to ``<name>.log``."""
    with (layout.LOGS / f'{name}.log').open('ab') as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            cwd='/',
        )
    (layout.RUN / f'{name}.pid').write_text(str(process.pid))


def pid(name: str) -> int:
    """Return the process id of a daemon."""
    return int((layout.RUN / f'{name}.pid').read_text())


def is_running(name: str) -> bool:
    """Tell whether a daemon that was started is still alive."""
    try:
        return bool(psutil.Process(pid(name)).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def kill(name: str) -> None:
    """Kill a daemon with SIGKILL, and wait until it has gone."""
    psutil.Process(pid(name)).kill()
    wait_for(f'{name} to die', lambda: not is_running(name))


def wait_for(
    what: str,
    probe: Callable[[], T | None],
    *,
    daemon: str | None = None,
    timeout: float = TIMEOUT,
) -> T:
    """Poll until ``probe`` returns a true value, and return it.

    :param daemon: give up at once, showing its log, if this daemon exits.
    """
    deadline = time.monotonic() + timeout
    pause = 0.02
    while not (result := probe()):
        if daemon and not is_running(daemon):
            log = (layout.LOGS / f'{daemon}.log').read_text(errors='replace')
            raise errors.LabError(f'{daemon} exited:\n{log[-3000:]}')
        errors.require(
            time.monotonic() < deadline, f'waited {timeout} s for {what}'
        )
        time.sleep(pause)
        pause = min(0.25, pause * 1.25)
    return result


def wait_for_port(daemon: str, port: int, address: str = '127.0.0.1') -> None:
    """Wait until a daemon accepts connections."""

    def listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((address, port)) == 0

    wait_for(f'{daemon} to listen', listening, daemon=daemon)
