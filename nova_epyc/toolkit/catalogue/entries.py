# SPDX-License-Identifier: Apache-2.0
"""Finds every flavor in a text: saved outputs, a terminal's, or a script."""

from collections.abc import Iterator
import itertools
import re
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.flavor.reading import read_hints
from nova_epyc.toolkit.catalogue import fields
from nova_epyc.toolkit.catalogue import outputs
from nova_epyc.toolkit.catalogue import scripts
from nova_epyc.toolkit.catalogue.fields import Record
from nova_epyc.toolkit.cloud import inventory

CAPTURE = '`openstack flavor show` or `openstack flavor list --long`'
#: The limits on one file.
MAX_BYTES, MAX_LINES, MAX_FLAVORS = 4 << 20, 100_000, 5000

# Prompts and titles are passed over in silence, but never a part of a flavor.
_PART_OF_A_FLAVOR = re.compile(
    r"""^[ -]*+(?:property[ =])?["']?hw:\w++[=:]|\bhw:\w++(?:='|["']:)"""
    r'|\bvcpus\W?[=:]|^ *+(?:True|False)$',
    re.IGNORECASE,
)
_OTHER_COMMAND = re.compile(r'[^,;\t]*?\b(openstack|nova-epyc|curl|echo) ')


class BadFlavor(NamedTuple):
    """A flavor that cannot be read or used, and the reason."""

    #: The flavor's name or, if it has none, its line in the file.
    name: str
    reason: str
    nameless: bool = False


Entry = inventory.Flavor | BadFlavor


def read(text: str) -> list[Entry]:
    """Return every flavor in a text, good or bad.

    :raises InputError: if the text has no flavor, or is past a limit.
    """
    if text.count('\n') > MAX_LINES:
        raise errors.InputError(f'longer than the limit of {MAX_LINES} lines')
    found = [
        each if isinstance(each, BadFlavor) else _entry(place, each)
        for place, each in _Scanner(text).scan()
    ]
    if not found and re.search(r'^ *+# *+(openstack|nova) ', text, re.M):
        raise errors.InputError(
            'has no flavor outside comments; if "#" is a prompt, remove it'
        )
    if not found:
        raise errors.InputError(f'not a flavor; capture {CAPTURE}')
    return found


def has_flavors(text: str) -> bool:
    """Return whether the start of a file describes flavors, not a host."""
    return bool(re.search(r'"vcpus"\s*+:', text, re.IGNORECASE)) or any(
        isinstance(each, dict) and 'vcpus' in each
        for _, each in _Scanner(text).scan()
    )


def checked(entry: Entry, image: inventory.Image) -> Entry:
    """Return the entry, or a BadFlavor if its keys or the image conflict."""
    try:
        if isinstance(entry, inventory.Flavor):
            entry.request(image)
            read_hints(entry.extra_specs, dict(image))
    except errors.FlavorError as error:
        reason = str(error).removeprefix(f'flavor {entry.name}: ')
        return BadFlavor(entry.name, reason)
    return entry


def _entry(place: str, record: Record) -> Entry:
    try:
        return fields.flavor(record)
    except errors.Error as error:
        name = record.get('name')
        return BadFlavor(str(name or place), str(error), nameless=not name)


class _Scanner:
    def __init__(self, text: str) -> None:
        self._text = ''.join(f'{line.rstrip()}\n' for line in text.split('\n'))
        self._header: outputs.CsvHeader | None = None
        self._records: list[Record] = []

    def scan(self) -> list[tuple[str, Record | BadFlavor]]:
        """Return each record or fault in the text, with its line."""
        # Read to the end first: a later `flavor set` may change a record.
        found = list(itertools.islice(self._scan(), MAX_FLAVORS + 1))
        if len(found) > MAX_FLAVORS:
            raise errors.InputError(
                f'has more than the limit of {MAX_FLAVORS} flavors'
            )
        return [
            (place, each)
            for place, each in found
            if isinstance(each, BadFlavor) or each.get('deleted') is not True
        ]

    def _scan(self) -> Iterator[tuple[str, Record | BadFlavor]]:
        text, start, number, after_error = self._text, 0, 1, False
        while start < len(text):
            place, end = f'line {number}', text.index('\n', start) + 1
            try:
                records, end = self._read(start, end)
            except errors.InputError as error:
                # The rest of a broken output would only repeat its fault.
                if not (after_error and isinstance(error, _FragmentError)):
                    yield place, BadFlavor(place, str(error), nameless=True)
                after_error = True
                if isinstance(error, outputs.BadOutputError):
                    end = error.end
            else:
                self._records += records
                yield from ((place, record) for record in records)
                after_error = after_error and not records
            number += text.count('\n', start, end)
            start = end

    def _read(self, start: int, end: int) -> outputs.Output:
        line = self._text[start : end - 1]
        if not line or line.lstrip().startswith('#'):
            return outputs.Output([], end)
        for reader in outputs.READERS:
            if output := reader(self._text, start):
                return output
        if command := scripts.COMMAND.match(self._text, start):
            created = scripts.read_commands(command[0], self._records)
            return outputs.Output(created, command.end())
        if other := _OTHER_COMMAND.match(line):
            if other[1] == 'curl' and _PART_OF_A_FLAVOR.search(line):
                raise errors.InputError(
                    f'changes made with curl are not read; capture {CAPTURE}'
                )
            return outputs.Output([], end)
        if header := outputs.csv_header(line):
            self._header = header
        elif self._header and (row := self._header.row(self._text, start)):
            return row
        elif _PART_OF_A_FLAVOR.search(line):
            raise _FragmentError(
                f'{line.strip()[:40]!r} is not part of a whole flavor; '
                f'capture {CAPTURE}'
            )
        return outputs.Output([], end)


class _FragmentError(errors.InputError):
    """A line has a part of a flavor, and is in no known format."""
