# SPDX-License-Identifier: Apache-2.0
"""Reads an operator's CSV of guests, one to a row, as a trace."""

from collections.abc import Callable, Iterator, Mapping, Sequence
import contextlib
import csv
import dataclasses
import io
import itertools
import json
import re

from nova_epyc import errors
from nova_epyc.core.flavor import vocabulary
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.readers import pasted
from nova_epyc.toolkit.simulation import clock
from nova_epyc.toolkit.simulation import guest_defaults
from nova_epyc.toolkit.simulation import traces

#: Our name for each column, then those of Nova's database and usage API.
_COLUMNS = {
    'start': ('start', 'created_at', 'started_at'),
    'end': ('end', 'deleted_at', 'ended_at'),
    'flavor': ('flavor',),
    'vcpus': ('vcpus',),
    'memory_mib': ('memory_mib', 'memory_mb', 'ram'),
    'extra_specs': ('extra_specs', 'properties'),
}
_DELIMITERS = ',;\t|'
_LINES_ABOVE_HEADER = 50
_EMPTY = frozenset({'', 'null', 'none', r'\n', 'n/a', 'na', '-'})
# A spreadsheet may add decimals. Three of them could be thousands instead.
_COUNT = re.compile(r'([0-9]{1,9})(?:[.,]0{1,2})?')

Row = Mapping[str, str]


#: Returns the cloud's flavor of a name, if it has one.
Named = Callable[[str], inventory.Flavor | None]


def read(
    data: bytes,
    assumed: guest_defaults.GuestDefaults,
    named: Named = lambda _: None,
) -> list[traces.Event]:
    """Return a CSV file's events in order of time, departures first.

    :raises InputError: naming the line at fault.
    """
    lines = io.StringIO(pasted.decode(data)).readlines()
    above, delimiter, names = _header(lines)
    rows = list(_rows(lines, above, delimiter, names))
    times = clock.Clock(
        row.get(name, '') for _, row in rows for name in ('start', 'end')
    )
    timed: list[tuple[float, int, int, traces.Event]] = []
    known: set[inventory.Flavor] = set()
    for line, row in rows:
        try:
            flavor = _flavor(row, names, assumed, named)
            if flavor not in known:
                flavor.request()
                known.add(flavor)
            start = times.seconds('start', row.get('start', ''))
            end = times.seconds('end', row['end']) if 'end' in row else None
            if end is not None and end < start:
                raise errors.InputError('its end is before its start')
        except errors.Error as error:
            raise errors.InputError(f'line {line}: {error}') from None
        timed.append((start, 1, line, traces.Arrival(line, flavor)))
        if end is not None:
            # A guest that lived for no time must still arrive first.
            order = 2 if end == start else 0
            timed.append((end, order, line, traces.Departure(line)))
    if not timed:
        raise errors.InputError('has a header, but no guests')
    return [event for *_, event in sorted(timed)]


def _rows(
    lines: Sequence[str], above: int, delimiter: str, names: list[str]
) -> Iterator[tuple[int, Row]]:
    """Yield each row's line number, and its cells that are not empty."""
    reader = csv.reader(
        lines[above + 1 :], delimiter=delimiter, skipinitialspace=True
    )
    try:
        for cells in reader:
            line = above + 1 + reader.line_num
            cells = [cell.strip() for cell in cells]
            if (
                not any(cell.strip('-+:` ') for cell in cells)
                or cells[0].startswith('#')
                or _names(cells) == names
                or (len(cells) == 1 and _is_prompt(cells[0]))
            ):
                continue
            if any(cells[len(names) :]):
                raise errors.InputError(
                    f'line {line} has more cells than the header has names'
                )
            yield (
                line,
                {
                    name: cell
                    for name, cell in zip(names, cells, strict=False)
                    if cell.lower() not in _EMPTY
                    or (':' in name and cell.lower() == 'none')
                },
            )
    except csv.Error as error:
        line = above + 1 + reader.line_num
        raise errors.InputError(f'line {line}: {error}') from None


def _is_prompt(line: str) -> bool:
    return line.endswith(('$', '#', '>'))


def _header(lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the header's line index, its delimiter and its column names."""
    for (above, line), delimiter in itertools.product(
        enumerate(lines[:_LINES_ABOVE_HEADER]), _DELIMITERS
    ):
        reader = csv.reader(
            [line[: csv.field_size_limit()]],
            delimiter=delimiter,
            skipinitialspace=True,
        )
        names = _names(next(reader, []))
        if 'start' in names and {'vcpus', 'flavor'} & set(names):
            for name in names:
                if (name in _COLUMNS or ':' in name) and names.count(name) > 1:
                    raise errors.InputError(
                        f'line {above + 1}: two columns give {name}'
                    )
            # Under another name it would be lost, and no guest would leave.
            if 'end' not in names:
                raise errors.InputError(
                    f'line {above + 1}: needs a column named end; leave it '
                    f'empty for guests that stay'
                )
            return above, delimiter, names
    raise errors.InputError(
        'needs a header that names the columns start, end, and vcpus or flavor'
    )


def _names(cells: Sequence[str]) -> list[str]:
    ours = {each: name for name, also in _COLUMNS.items() for each in also}
    names = []
    for cell in map(str.strip, cells):
        plain = re.sub(r'[ -]', '_', cell.lower())
        # Nova's hw: keys are in lower case, but traits are not.
        names.append(
            plain if plain.startswith('hw:') else ours.get(plain, cell)
        )
    return names


def _count(row: Row, name: str) -> int:
    match = _COUNT.fullmatch(row[name])
    if not match or not int(match[1]):
        raise errors.InputError(
            f'{name} must be a whole number above 0, with no separators, not '
            f'{row[name][:40]!r}'
        )
    return int(match[1])


def _flavor(
    row: Row,
    columns: Sequence[str],
    assumed: guest_defaults.GuestDefaults,
    named: Named,
) -> inventory.Flavor:
    specs = _extra_specs(row.get('extra_specs', '{}'))
    specs |= {name: value for name, value in row.items() if ':' in name}
    name = row.get('flavor')
    # A guest keeps the flavor that it was made with, whatever it is now.
    whole = {'extra_specs', 'vcpus'} <= row.keys()
    if name and not whole and (found := named(name)):
        merged = {**found.extra_specs, **specs}
        return dataclasses.replace(found, extra_specs=merged)
    if 'vcpus' not in row:
        raise errors.InputError(
            f'flavor {name[:40]!r} is not known, and the row has no vcpus'
            if name
            else 'needs vcpus or a flavor'
        )
    vcpus = _count(row, 'vcpus')
    # In an export of real flavors, an empty cell is a key that is not set.
    all_keys, policy = (
        'extra_specs' in columns,
        guest_defaults.CPU_POLICY in columns,
    )
    return assumed.flavor(
        name or str(vcpus),
        vcpus,
        _count(row, 'memory_mib') if 'memory_mib' in row else None,
        specs,
        real_policy=all_keys or policy,
        real_level=all_keys
        or (policy and vocabulary.L3_PINNING.name in columns),
    )


def _extra_specs(text: str) -> dict[str, str]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(specs := json.loads(text), dict):
            return {key: str(value) for key, value in specs.items()}
    raise errors.InputError(
        f'extra_specs must be a JSON object such as {{"hw:cpu_policy": '
        f'"dedicated"}}, not {text[:40]!r}'
    )
