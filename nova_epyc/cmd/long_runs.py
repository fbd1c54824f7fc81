# SPDX-License-Identifier: Apache-2.0
"""Credentials, consent and signals, for the commands that change a cloud."""

from collections.abc import Iterator
import contextlib
import signal
import threading
from typing import TextIO

from nova_epyc.cmd import arguments
from nova_epyc.toolkit import progress


def add_arguments(parser: arguments.Parser) -> None:
    parser.add_argument('--yes', action='store_true', help='do not ask')
    parser.add_argument(
        '--os-cloud',
        metavar='NAME',
        help='from clouds.yaml (default: the OS_* variables)',
    )


def ask(question: str, screen: progress.Progress, stdin: TextIO) -> bool:
    """Ask the operator a question, and return True for yes."""
    screen.say(f'{question} [y/N] ', end='')
    answer = stdin.readline()
    if not answer:
        screen.say('\nThere is nobody to ask; --yes skips the question.')
    return answer.strip().lower() in ('y', 'yes')


@contextlib.contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Treat ``kill`` and a closed terminal as Ctrl-C, unless under nohup."""
    with contextlib.ExitStack() as undo:
        for number in signal.SIGTERM, signal.SIGHUP:
            if (
                threading.current_thread() is threading.main_thread()
                and signal.getsignal(number) is signal.SIG_DFL
            ):
                signal.signal(number, signal.default_int_handler)
                undo.callback(signal.signal, number, signal.SIG_DFL)
        yield
