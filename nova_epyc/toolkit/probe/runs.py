# SPDX-License-Identifier: Apache-2.0
"""Reads the probe's output, or a CSV matrix of latencies."""

import collections
from collections.abc import Iterator, Mapping, Sequence
import csv
import dataclasses
import re

from nova_epyc import errors

#: As in ``pairs.h``.
MAX_CPUS = 2048
MAX_BYTES = 32 << 20

#: Two CPUs, the lower first.
Pair = tuple[int, int]

_VERSION = '1'
_HEADER = re.compile(r'^[ \t]*+nova-epyc probe ([0-9]+)[ \t]*$', re.MULTILINE)
_NUMBER = re.compile(r'[0-9]{1,12}([.,][0-9]*)?([eE][-+]?[0-9]{1,2})?')
_EMPTY_CELLS = '', '-', 'nan', 'na', 'n/a', 'null'


@dataclasses.dataclass(frozen=True)
class ProbeRun:
    cpus: Sequence[int]
    #: The one-way latencies of each pair that was measured, in nanoseconds.
    samples: Mapping[Pair, Sequence[float]]
    #: How many samples failed because the two CPUs did not run together.
    lost: int = 0
    emulated: bool = False
    #: Whether the CPU is known to be AMD's.
    amd: bool = False
    #: The time to read from memory. A CSV file has none.
    memory_ns: float | None = None
    #: How long the run took. A CSV file does not say.
    seconds: float | None = None


def parse(text: str) -> ProbeRun:
    """Return the run in the probe's output or in a CSV file."""
    header = _HEADER.search(text)
    if not header:
        return _parse_csv(text)
    if header[1] != _VERSION:
        raise errors.InputError(
            f'this release reads version {_VERSION} of a saved run, not '
            f'version {header[1][:9]}'
        )
    return _parse_output(text[header.end() :].splitlines())


def _number(text: str) -> float:
    if not _NUMBER.fullmatch(text):
        raise ValueError(text)
    return float(text.replace(',', '.'))


def _parse_output(lines: Sequence[str]) -> ProbeRun:
    samples = collections.defaultdict(list)
    cpus: dict[str, int] = {}
    memory = []
    flags = {'emulated': False, 'amd': False}
    lost, seconds = 0, None
    for line in filter(str.strip, lines):
        try:
            match line.split():
                case ['error', *reason]:
                    raise errors.InputError(' '.join(reason)[:200])
                case [name, '0' | '1' as flag] if name in flags:
                    flags[name] = flag == '1'
                case ['cpus', *names] if not cpus and len(names) <= MAX_CPUS:
                    cpus = {n: range(MAX_CPUS).index(int(n)) for n in names}
                case ['memory', ns]:
                    memory.append(_number(ns))
                case ['end', elapsed]:
                    seconds = _number(elapsed)
                    break
                case [one, other, ns] if cpus[one] != cpus[other]:
                    low, high = sorted((cpus[one], cpus[other]))
                    if value := _number(ns):
                        samples[low, high].append(value)
                    else:
                        lost += 1
                case _:
                    raise ValueError(line)
        except (KeyError, ValueError):
            raise errors.InputError(
                f'{line[:40]!r} is not a line that the probe writes'
            ) from None
    if seconds is None or not any(memory):
        raise errors.InputError("the probe's output is cut short")
    return ProbeRun(
        sorted(set(cpus.values())),
        dict(samples),
        lost,
        emulated=flags['emulated'],
        amd=flags['amd'],
        # Noise can only make a read slower.
        memory_ns=min(filter(None, memory)),
        seconds=seconds,
    )


def _parse_csv(text: str) -> ProbeRun:
    rows = _without_labels(list(_numeric_rows(text)))
    if not rows:
        raise errors.InputError(
            "found neither the probe's output nor a CSV matrix of latencies"
        )
    # A full matrix has a row for CPU 0; in a lower triangle that row is empty.
    full = len(rows) > 1 and len(rows[0][1]) == len(rows[1][1])
    # Its diagonal is filled in every row, or in none.
    width = len(rows) - (len(rows[0][1]) < len(rows))
    samples = {}
    for cpu, (line, values) in enumerate(rows, 0 if full else 1):
        if len(values) != (width if full else cpu):
            raise errors.InputError(
                f'line {line} has {len(values)} numbers, which does not fit '
                f'the row of CPU {cpu} in a lower triangle or a full matrix'
            )
        for other, value in enumerate(values[:cpu]):
            if not value:
                raise errors.InputError(f'line {line} has a latency of 0')
            samples[other, cpu] = [value]
    return ProbeRun(range(len(rows) + (not full)), samples)


def _numeric_rows(text: str) -> Iterator[tuple[int, list[float]]]:
    """Yield the line number and the numbers of each row that has numbers."""
    # Spreadsheets that write decimal commas put ; or a tab between cells.
    delimiter = max(
        ',;\t', key=lambda d: text.count(d) * (1 if d == ',' else 2)
    )
    reader = csv.reader(text.splitlines(), delimiter=delimiter)
    count = 0
    try:
        for row in reader:
            cells = [
                cell
                for cell in map(str.strip, row)
                if cell.lower() not in _EMPTY_CELLS
            ]
            words = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
            if 2 * len(words) >= len(cells):
                # An empty row, a title, or a prompt.
                continue
            if words:
                raise errors.InputError(
                    f'line {reader.line_num}: {words[0][:20]!r} is not a '
                    f'number of nanoseconds'
                )
            if max(count := count + 1, len(cells)) > MAX_CPUS + 1:
                raise errors.InputError(f'the limit is {MAX_CPUS} CPUs')
            yield reader.line_num, list(map(_number, cells))
    except csv.Error as error:
        raise errors.InputError(f'line {reader.line_num}: {error}') from None


def _without_labels(
    rows: list[tuple[int, list[float]]],
) -> list[tuple[int, list[float]]]:
    """Return rows without a header, and a first column, of CPU numbers."""
    header = rows[0][1] if rows else []
    if len(header) > 1 and header == list(range(len(header))):
        rows = rows[1:]
    elif len(header) > 2 and header == list(range(1, len(header) + 1)):
        raise errors.InputError(
            f'line {rows[0][0]} numbers the CPUs from 1; number them from 0, '
            f'as Linux does'
        )
    if all(values[0] == cpu for cpu, (_, values) in enumerate(rows)):
        return [(line, values[1:]) for line, values in rows if values[1:]]
    return rows
