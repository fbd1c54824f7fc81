# SPDX-License-Identifier: Apache-2.0
"""What the commands share: output, progress and argument types."""

import abc
import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
import contextlib
import os
import stat
import tempfile
from typing import Any, NamedTuple, TypeVar

from cliff import command
from cliff import lister
from cliff.formatters import table
import prettytable

from nova_epyc import errors
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit import escaping

T = TypeVar('T')
Row = Mapping[str, Any]

#: Stands in text for what is not known. A row has None for it.
UNKNOWN = '?'

_TEXT = 'text'


class Report(NamedTuple):
    #: The output for people. It may change between releases; the rows do not.
    text: str
    rows: Sequence[Row]
    #: The exit status: 1 for a finding, or for a guest that does not fit.
    status: int = 0


class Command(command.Command):
    EPILOG = ''

    def get_epilog(self) -> str:
        # cliff's own reads the file list of every installed package.
        return self.EPILOG

    def progress(self, items: Sequence[T], what: str = 'hosts') -> Iterator[T]:
        """Yield the items, and show a count of them on a terminal."""
        stream = self.app.stderr
        if not stream.isatty():
            yield from items
            return
        try:
            for done, item in enumerate(items):
                if done % (len(items) // 100 + 1) == 0:
                    stream.write(f'\r{done} of {len(items)} {what}\x1b[K')
                    stream.flush()
                yield item
        finally:
            stream.write('\r\x1b[K')
            stream.flush()


class TextFormatter(table.TableFormatter):
    """Prints ``-f text`` when it comes with columns to show or sort by."""

    def add_argument_group(self, parser: argparse.ArgumentParser) -> None:
        """Add no options, because the table formatter has added them."""


class Lister(Command, lister.Lister):
    """Adds a text form, as the default, to cliff's formats."""

    #: The column names, for a report that has no rows.
    COLUMNS: Sequence[str] = ()

    formatter_namespace = 'nova_epyc.formatters'
    formatter_default = _TEXT

    _report: Report

    @abc.abstractmethod
    def add_arguments(self, parser: argparse.ArgumentParser) -> None: ...

    @abc.abstractmethod
    def report(self, args: argparse.Namespace) -> Report: ...

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        self.add_arguments(parser)
        return parser

    def run(self, parsed_args: argparse.Namespace) -> int:
        self._report = self.report(parsed_args)
        chosen = parsed_args.columns or parsed_args.sort_columns
        if parsed_args.formatter == _TEXT and not chosen:
            self.app.stdout.write(f'{self._report.text}\n')
            return self._report.status
        try:
            super().run(parsed_args)
        except ValueError as error:
            # cliff raises ValueError for an unknown column.
            raise errors.InputError(str(error)) from None
        return self._report.status

    def take_action(
        self, parsed_args: argparse.Namespace
    ) -> tuple[Sequence[str], list[list[Any]]]:
        rows = self._report.rows
        columns = list(rows[0]) if rows else self.COLUMNS
        if parsed_args.formatter in ('json', 'yaml'):
            # These formats escape control characters themselves.
            return columns, [[row[name] for name in columns] for row in rows]
        return columns, [
            [_cell(parsed_args, name, row[name]) for name in columns]
            for row in rows
        ]


def _cell(args: argparse.Namespace, column: str, value: Any) -> Any:
    """Return a value as one cell of a table or a CSV file."""
    if isinstance(value, list):
        value = '; '.join(map(str, value))
    if not isinstance(value, str):
        return '' if value is None else value
    # Our own text may have several lines, but a name may not fake a row.
    keep = '' if column.endswith('name') else '\n\t'
    value = escaping.for_terminal(value, keep)
    if args.formatter != 'csv':
        return value
    # Without quotes, a spreadsheet starts a new cell at each comma.
    parts = value.split(',') if args.quote_mode == 'none' else [value]
    return ','.join(map(escaping.for_spreadsheet, parts))


def columns(rows: Sequence[Sequence[object]]) -> str:
    """Return rows as aligned text. Columns with numbers align right."""
    text = prettytable.PrettyTable(header=False, border=False)
    text.left_padding_width, text.right_padding_width = 0, 2
    for number, column in enumerate(zip(*rows, strict=True)):
        text.add_column(
            str(number),
            [
                escaping.for_terminal(str('-' if value is None else value))
                for value in column
            ],
            'r'
            if any(isinstance(v, int) or v == UNKNOWN for v in column)
            else 'l',
        )
    return '\n'.join(map(str.rstrip, text.get_string().splitlines()))


@contextlib.contextmanager
def about(source: str) -> Iterator[None]:
    """Put the name of a file or option before any error from the block."""
    try:
        yield
    except errors.Error as error:
        name = 'standard input' if source == '-' else source
        raise type(error)(f'{name}: {error}') from None


def write_file(path: str, text: str, mode: int) -> None:
    """Replace a file whole, so that no reader ever sees a part of it."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, 'w', encoding='utf-8') as device:
                device.write(text)
            return
        target = os.path.realpath(path)
        with contextlib.suppress(FileNotFoundError):
            mode = stat.S_IMODE(os.stat(target).st_mode)
        descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(target))
        try:
            with open(descriptor, 'w', encoding='utf-8') as stream:
                stream.write(text)
                os.fchmod(descriptor, mode)
            os.replace(draft, target)
        except BaseException:
            os.unlink(draft)
            raise
    except OSError as error:
        raise errors.InputError(
            f'cannot write {path}: {error.strerror}'
        ) from None


def number(least: int, most: int = 1 << 20) -> Callable[[str], int]:
    """Return an argparse type for an integer from ``least`` to ``most``."""

    def convert(text: str) -> int:
        if not (
            text.isdecimal() and len(text) < 19 and least <= int(text) <= most
        ):
            raise argparse.ArgumentTypeError(
                f'{text[:20]!r} is not a number from {least} to {most}'
            )
        return int(text)

    return convert


def decimal(least: float, most: float) -> Callable[[str], float]:
    """Return an argparse type for a float from ``least`` to ``most``."""

    def convert(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= float(text) <= most:
                return float(text)
        raise argparse.ArgumentTypeError(
            f'{text[:20]!r} is not a number from {least} to {most}'
        )

    return convert


def cpulist(option: str, text: str) -> Mask:
    with about(option):
        return cpuset.parse(text)
