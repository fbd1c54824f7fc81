# SPDX-License-Identifier: Apache-2.0
"""The formats in which the ``openstack`` client and the API print flavors.

Each reader looks at a text from the start of one line. If its format begins
there, it returns the flavors and where they end.
"""

from collections.abc import Iterator, Sequence
import contextlib
import csv
import json
import re
from typing import NamedTuple

import yaml

from nova_epyc import errors
from nova_epyc.toolkit.catalogue import fields
from nova_epyc.toolkit.catalogue.fields import Record

_JSON = re.compile(r' *+(?=\{\s*+"|\[\s*+\{)')
_TABLE = re.compile(r'(?:\n*+ *+(?:\|.*+|\+[-+]++)\n)++')
_YAML_KEY = re.compile(
    r'( *+(?:- ++)?)([A-Za-z][\w :-]{0,60}?|<<):(?: |$)', re.MULTILINE
)
_MAX_YAML_KIB = 64
_HAS_SPEC = re.compile(r'\b(?:hw|resources|trait):\w')
_LINE = re.compile(r'( *+)(.*+)\n')
# A quoted cell may hold a line break.
_CSV_ROW = re.compile(r'(?:(?<![^,;\t\n])"(?:[^"]|"")*+"(?=[,;\t\n])|.)*+\n')
_VARIABLE = re.compile(r'\n*+ *+(\w++)="((?:\\"|[^"])*+)"\n')
_LISTED_VALUES = re.compile(
    r' *+\S++ (?P<name>.{1,255}?) (?P<ram>\d++) (?P<disk>\d++) '
    r'(?P<ephemeral>\d++) (?P<vcpus>\d++) (?:True|False)'
    r'(?:(?= )(?: (?P<swap>\d++)(?!\.))?(?: ++(?:[\d.]++|None))? *+'
    r'(?P<properties>.*+))?\n'
)
# The fields have no names here, and come in the order of those names.
_SHOWN_VALUES = re.compile(
    r"""
    \ *+(?:True|False)\n
    \ *+(?P<ephemeral>\d++)\n
    (?:(?!\ *+(?:True|False)\n).*+\n){0,50}?  # projects and description
    \ *+(?P<disk>\d++)\n
    .++\n  # id
    \ *+(?P<name>.++)\n
    \ *+(?:True|False)\n
    \ *+(?P<properties>.*+)\n
    \ *+(?P<ram>\d++)\n
    (?:\ *+(?:\d++\.\d++|None)\n)?+  # rxtx_factor
    \ *+(?P<swap>\d*+)\n
    \ *+(?P<vcpus>\d++)\n
    """,
    re.VERBOSE,
)


class Output(NamedTuple):
    records: Sequence[Record]
    end: int


class BadOutputError(errors.InputError):
    """A flavor is unreadable, and its text ends at the offset ``end``."""

    def __init__(self, message: str, end: int = 0) -> None:
        super().__init__(message)
        self.end = end


class CsvHeader(NamedTuple):
    delimiter: str
    names: Sequence[str]

    def row(self, text: str, start: int) -> Output | None:
        match = _CSV_ROW.match(text, start)
        assert match is not None
        cells = _csv_cells(match[0], self.delimiter)
        if len(list(filter(None, cells))) < min(len(self.names), 3):
            return None
        if cells[0].lower().rstrip(':') == 'total':
            return Output([], match.end())
        if len(cells) == len(self.names) - 1 and self.delimiter == '\t':
            # An empty last cell went with the line's trailing space.
            cells.append('')
        if any(cells[len(self.names) :]):
            raise errors.InputError('this row has more cells than its header')
        return Output(
            [dict(zip(self.names, cells, strict=False))], match.end()
        )


def csv_header(line: str) -> CsvHeader | None:
    for delimiter in ',;\t':
        names = list(map(fields.name_of, _csv_cells(line, delimiter)))
        if {'vcpus', 'ram'} <= set(names):
            return CsvHeader(delimiter, names)
    return None


def _csv_cells(line: str, delimiter: str) -> list[str]:
    with contextlib.suppress(csv.Error):
        rows = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        return [cell.strip() for cell in next(rows)]
    return []


def from_json(text: str, start: int) -> Output | None:
    if not (match := _JSON.match(text, start)):
        return None
    try:
        value, end = json.JSONDecoder().raw_decode(text, match.end())
    except (ValueError, RecursionError) as error:
        raise errors.InputError(
            f'the JSON is truncated or malformed: {error}'
        ) from None
    if isinstance(value, dict):
        value = value.get('flavors', value.get('flavor', value))
    if isinstance(value, dict):
        # The API leaves the extra specs out where a policy hides them.
        return Output([{'properties': {}} | fields.record(value.items())], end)
    items = value if isinstance(value, list) else [value]
    rows = [
        fields.record(item.items()) if isinstance(item, dict) else {}
        for item in items
    ]
    return Output(_as_flavors(rows), end)


def from_table(text: str, start: int) -> Output | None:
    if not (match := _TABLE.match(text, start)):
        return None
    names: list[str] = []
    rows: list[Record] = []
    records: list[Record] = []
    for line in map(str.strip, match[0].split('\n')):
        if not line.startswith('|'):
            continue
        inner = line[1:].removesuffix('|')
        headings = list(map(fields.name_of, inner.split('|')))
        if not names or _is_show_table(headings) or 'vcpus' in headings[1:]:
            records += _as_flavors(rows)
            names, rows = headings, []
            if len(names) > 2 or _is_show_table(names):
                continue
            # The top of a `flavor show` was not copied.
            names = ['field', 'value']
        # Only the last column, which has the properties, may hold a bar.
        cells = map(str.strip, inner.split('|', len(names) - 1))
        row = dict(zip(names, cells, strict=False))
        if rows and not row.get('vcpus' if 'vcpus' in names else names[0]):
            # The client wraps a cell anywhere, even inside a word.
            for name, cell in row.items():
                rows[-1][name] = rows[-1].get(name, '') + cell
        else:
            rows.append(row)
    return Output([*records, *_as_flavors(rows)], match.end())


def _is_show_table(names: Sequence[str]) -> bool:
    return sorted(names) in (['field', 'value'], ['property', 'value'])


def _as_flavors(rows: list[Record]) -> list[Record]:
    """Return one record for a ``flavor show`` table, or one for each row."""
    if not rows or not _is_show_table(list(rows[0])):
        return rows
    found: Record = {}
    name = ''
    for row in rows:
        part, value = row.get('field', row.get('property')), row.get('value')
        wrapped = name and fields.name_of(name) not in fields.KNOWN
        if wrapped and value == '' and part != 'properties':
            # In a narrow table, a long name goes on in the next row.
            value, name = found.pop(name), f'{name}{part}'
        else:
            name = str(part)
        found[name] = value
    return [fields.record(found.items())]


def from_yaml(text: str, start: int) -> Output | None:
    """Read one YAML flavor, so that a fault in a list spoils no other."""
    first = _YAML_KEY.match(text, start)
    if not first or not (
        first[2] == '<<' or fields.name_of(first[2]) in fields.KNOWN
    ):
        return None
    end = max(_yaml_line_ends(text, first))
    item = _load_yaml(text[start:end], end)
    record = fields.record(item.items())
    # People write these keys in lower case, and leave out empty extra specs.
    # `flavor list` has capitals, and leaves out real ones without --long.
    if {'name', 'vcpus'} <= item.keys() and not any(
        isinstance(value, dict) or _HAS_SPEC.search(str(value))
        for value in item.values()
    ):
        record.setdefault('properties', {})
    return Output([record], end)


def _load_yaml(text: str, end: int) -> dict[str, object]:
    """Parse one flavor's mapping. ``end`` is its end in the whole file."""
    if len(text) > _MAX_YAML_KIB << 10:
        raise BadOutputError(
            f'its YAML is larger than the limit of {_MAX_YAML_KIB} KiB', end
        )
    try:
        # An alias may name another flavor's text, or expand without bound.
        events = yaml.parse(text, yaml.BaseLoader)
        if any(isinstance(event, yaml.AliasEvent) for event in events):
            raise BadOutputError(
                'YAML aliases (*name) are not read; write the values out', end
            )
        # This loader keeps every value as the text that Nova would have.
        value = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise BadOutputError(
            'the YAML is truncated or malformed', end
        ) from None
    item: dict[str, object] = value[0] if isinstance(value, list) else value
    return item


def _yaml_line_ends(text: str, first: re.Match[str]) -> Iterator[int]:
    depth, seen = len(first[1]), {first[2]}
    lines = _LINE.finditer(text, first.start())
    yield next(lines).end()
    for line in lines:
        indent, key = len(line[1]), _YAML_KEY.match(line[2])
        if line[2] and not line[2].startswith('#') and indent <= depth:
            project = line[2].startswith('- ') and not key
            fresh = key and not key[1] and key[2] not in seen
            if indent < depth or not (project or fresh):
                return
            seen.add(key[2] if key else '')
        yield line.end()


def from_shell(text: str, start: int) -> Output | None:
    found: dict[str, str] = {}
    while (match := _VARIABLE.match(text, start)) and match[1] not in found:
        found[match[1]], start = match[2].replace('\\"', '"'), match.end()
    # The client's --prefix goes before every name.
    for name in found:
        prefix = name.removesuffix('vcpus')
        if prefix != name:
            items = ((k.removeprefix(prefix), v) for k, v in found.items())
            return Output([fields.record(items)], start)
    return None


def from_values(text: str, start: int) -> Output | None:
    match = _SHOWN_VALUES.match(text, start) or _LISTED_VALUES.match(
        text, start
    )
    if not match:
        return None
    found = {k: v for k, v in match.groupdict().items() if v is not None}
    return Output([found], match.end())


READERS = from_json, from_table, from_yaml, from_shell, from_values
