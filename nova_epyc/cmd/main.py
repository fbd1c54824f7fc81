# SPDX-License-Identifier: Apache-2.0
"""The entry point of ``nova-epyc``."""

from collections.abc import Sequence
import contextlib
from importlib import metadata
import logging
import os
import sys
from typing import TextIO

from cliff import app
from cliff import command
from cliff import commandmanager

from nova_epyc import errors

#: The group of entry points, in pyproject.toml.
COMMANDS = 'nova_epyc.commands'
#: The exit status if a command could not answer. 1 means a finding, or no fit.
FAILED = 2
_BROKEN_PIPE = 141


class _OneLine(logging.Formatter):
    """Formats an error as one printable line, whatever its input held."""

    def format(self, record: logging.LogRecord) -> str:
        error = record.msg
        if not isinstance(error, Exception) or record.exc_info:
            return super().format(record)
        text = str(error)
        if not isinstance(error, errors.Error | OSError):
            text = f'{type(error).__name__}: {text} (--debug shows where)'
        printable = ''.join(c if c.isprintable() else ' ' for c in text)
        return f'nova-epyc: {printable}'


class Shell(app.App):
    NAME = 'nova-epyc'
    # Nova's libraries say a great deal at the INFO level.
    DEFAULT_VERBOSE_LEVEL = 0

    def __init__(
        self, stdout: TextIO | None = None, stderr: TextIO | None = None
    ) -> None:
        super().__init__(
            description='L3-aware placement of Nova guests on AMD EPYC',
            version=metadata.version('nova-epyc'),
            command_manager=commandmanager.CommandManager(COMMANDS),
            stdout=stdout,
            stderr=stderr,
            deferred_help=True,
        )
        self._failed = False
        self._cleanups = contextlib.ExitStack()

    def run(self, argv: list[str]) -> int:
        with self._cleanups:
            status = super().run(argv)
        return FAILED if self._failed and status == 1 else status

    def configure_logging(self) -> None:
        root = logging.getLogger()
        level, before = root.level, set(root.handlers)
        super().configure_logging()
        # Put all back afterwards, for a caller that outlives the command.
        self._cleanups.callback(root.setLevel, level)
        for handler in set(root.handlers) - before:
            self._cleanups.callback(root.removeHandler, handler)
            if not isinstance(handler, logging.FileHandler):
                handler.setFormatter(_OneLine())
        if not (self.options.verbose_level or self.options.log_file):
            root.setLevel(logging.WARNING)

    def run_subcommand(self, argv: list[str]) -> int:
        # cliff suggests commands for an unknown one, but not in its help.
        if argv[0] == 'help' and argv[1:]:
            names = (name for name, _ in self.command_manager)
            if not any(name.startswith(argv[1]) for name in names):
                argv = argv[1:]
        return super().run_subcommand(argv)

    def interact(self) -> None:
        self.parser.error('name a command; --help lists them')

    def clean_up(
        self, cmd: command.Command, result: int, err: BaseException | None
    ) -> None:
        self._failed = err is not None


def main(argv: Sequence[str] | None = None) -> int:
    status = Shell().run(
        list(sys.argv[1:] if argv is None else argv) or ['-h']
    )
    try:
        sys.stdout.flush()
    except OSError as error:
        # Or Python would try again as it exits, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _BROKEN_PIPE
        print(f'nova-epyc: cannot write: {error.strerror}', file=sys.stderr)
        return FAILED
    return status
