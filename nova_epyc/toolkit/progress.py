# SPDX-License-Identifier: Apache-2.0
"""Shows the operator what a run does, and how long it has left."""

import contextlib
import shutil
import time
from typing import TextIO

from nova_epyc.toolkit import escaping

#: How often a log that is no terminal gets the status.
_LOG_SECONDS = 60


def duration(seconds: float) -> str:
    """Return a length of time in its largest units, such as ``1 h 5 min``."""
    if seconds < 90:
        return f'{max(round(seconds), 1)} s'
    hours, minutes = divmod(round(seconds / 60), 60)
    parts = (hours, 'h'), (minutes, 'min')
    return ' '.join(f'{count} {unit}' for count, unit in parts if count)


def waiting(seconds: float, what: str) -> str:
    return f'Waiting up to {duration(seconds)} for {what}'


class Progress:
    """Prints lines, and on a terminal keeps a status line below them."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._on_terminal = stream.isatty()
        self._status = ''
        self._last_line = time.monotonic()

    def say(self, text: str, end: str = '\n') -> None:
        self.clear()
        self._write(escaping.for_terminal(text, keep='\n') + end)
        self._last_line = time.monotonic()

    def status(self, text: str) -> None:
        if not self._on_terminal:
            if time.monotonic() - self._last_line >= _LOG_SECONDS:
                self.say(text)
        elif text != self._status:
            self._status = text
            # A line that wraps cannot be written over.
            width = shutil.get_terminal_size().columns - 1
            self._write(f'\r{escaping.for_terminal(text)[:width]}\x1b[K')

    def clear(self) -> None:
        if self._status:
            self._status = ''
            self._write('\r\x1b[K')

    def _write(self, text: str) -> None:
        # A terminal that is gone must not stop a run's clean-up or report.
        with contextlib.suppress(OSError):
            self._stream.write(text)
            self._stream.flush()
