# SPDX-License-Identifier: Apache-2.0
"""Reads the per-CPU tables of ``lscpu -e``, ``-p`` and ``-J -e``."""

import collections
from collections.abc import Iterable, Iterator, Mapping
import dataclasses
import io
import logging
import re

from nova_epyc import errors
from nova_epyc.core.topology import builder
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.toolkit.readers import pasted

LOG = logging.getLogger(__name__)

_CACHE = r'L[1-4][di]?'
_COLUMN = (
    rf'(?:CPU|CORE|SOCKET|NODE|CLUSTER|BOOK|DRAWER|CACHE|ONLINE|{_CACHE})\b'
)
#: Matches a line of column names that has CPU and one more known column.
HEADER = re.compile(
    rf'^(?=[#\w ,:;%"\t-]{{5,400}}$)(?=.*\bCPU\b)'
    rf'(?=(?:.*?\b{_COLUMN}){{2}})(?!.*\b(?:lscpu|[0-9]+|of|the|and)\b).*$',
    re.IGNORECASE | re.MULTILINE,
)
_ROW = re.compile(r'[\s",;]*(?:[0-9-]|(?:yes|no|Y|N)\b)')
_NUMBER = re.compile(r'[0-9][0-9:.]*')
_PROMPT = re.compile(r'[@$#>%~]')
_LOCATION_COLUMNS = ('socket', 'node', 'core', 'l2', 'l3')
_OFFLINE = ('no', 'n', 'false', '0')
_ONLINE = ('yes', 'y', 'true', '1', '', '-')
_DECIMAL_COLUMN = re.compile(r'\w*MHZ|BOGOMIPS', re.IGNORECASE)
# Room for a blank line after each row, and for what is pasted around them.
_MAX_LINES = 4 * cpuset.MAX_CPUS
_MAX_LINE = 1024
# lscpu has fewer columns than this for each CPU.
_MAX_JSON_VALUES = 32 * cpuset.MAX_CPUS

_Fields = Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class _Row:
    cpu: int
    online: bool
    socket: int | None = None
    node: int | None = None
    core: int | None = None
    l2: int | None = None
    l3: int | None = None
    #: The ONLINE column, where it is not in English.
    online_word: str = ''


def read_table(text: str) -> model.Host:
    """Make a host from the output of ``lscpu -e`` or ``lscpu -p``."""
    if text.count('\n') > _MAX_LINES:
        raise errors.TopologyError(
            f'more lines than the limit of {cpuset.MAX_CPUS} CPUs needs'
        )
    header = HEADER.search(text)
    if not header:
        raise errors.TopologyError("lscpu's line of column names is missing")
    return _host(_table_rows(text, header))


def read_json(text: str) -> model.Host:
    """Make a host from the output of ``lscpu -J -e``."""
    if text.count(',') > _MAX_JSON_VALUES:
        raise errors.TopologyError(
            f'more values than the limit of {cpuset.MAX_CPUS} CPUs needs'
        )
    # In some languages lscpu writes a decimal comma, even in JSON.
    text = re.sub(r'(?<=[0-9]),(?=[0-9])', '.', text)
    cpus = pasted.json_object(text).get('cpus')
    if not isinstance(cpus, list):
        raise errors.TopologyError(
            'the JSON lists no CPUs or L3 caches; capture `lscpu -J -e` '
            'instead'
        )
    return _host(
        _json_row(each, f'entry {index}') for index, each in enumerate(cpus, 1)
    )


def _table_rows(text: str, header: re.Match[str]) -> Iterator[_Row]:
    # A spreadsheet saves -p's commas as semicolons or tabs.
    separator = next((s for s in ',;' if s in header[0]), None)
    if header[0].lstrip('" ').startswith('#') and '\t' in header[0].strip():
        separator = separator or '\t'

    def split(line: str) -> list[str]:
        return [field.strip(' \t"#') for field in line.split(separator)]

    names = split(header[0].strip(' #'))
    decimals = [i for i, n in enumerate(names) if _DECIMAL_COLUMN.fullmatch(n)]
    first = text.count('\n', 0, header.end()) + 1
    for number, line in enumerate(io.StringIO(text[header.end() :]), first):
        line = line.rstrip('\n')
        if len(line) > _MAX_LINE:
            raise errors.TopologyError(
                f'line {number} is over the limit of {_MAX_LINE} characters'
            )
        values = split(line)
        if not _is_row(line, values):
            continue
        if separator == ',' and len(values) == len(names) + len(decimals):
            for column in decimals:
                # What followed its decimal comma.
                del values[column + 1]
        where = f'line {number}'
        row = _row(_fields(zip(names, values, strict=False)), where)
        # lscpu leaves the caches of an offline CPU out, separators and all.
        if row.online and (
            len(values) < len(names) or any(values[len(names) :])
        ):
            if _has_no_location(row) and len(values) > 2:
                row = _Row(row.cpu, online=False)
            else:
                raise errors.TopologyError(
                    f'{where} has {len(values)} fields where the header has '
                    f'{len(names)}; is the file truncated?'
                )
        yield row


def _is_row(line: str, values: list[str]) -> bool:
    """Tell a row, even a damaged one, from a prompt or a ruled line."""
    numbers = sum(bool(_NUMBER.fullmatch(value)) for value in values)
    return numbers >= 3 or bool(
        numbers and _ROW.match(line) and not _PROMPT.search(line)
    )


def _has_no_location(row: _Row) -> bool:
    return row.socket is None and row.core is None and row.node is None


def _json_row(entry: object, where: str) -> _Row:
    if not isinstance(entry, dict):
        raise errors.TopologyError(f'{where} of "cpus" is not an object')
    pairs = ((k, '' if v is None else str(v)) for k, v in entry.items())
    return _row(_fields(pairs), where)


def _fields(pairs: Iterable[tuple[str, str]]) -> _Fields:
    """Map lower-case columns to values, with ``L1d:L1i:L2:L3`` split up."""
    fields: dict[str, str] = {}
    for name, value in pairs:
        names = name.lower().split(':')
        fields.update(
            zip(names, value.split(':', len(names) - 1), strict=False)
        )
    return fields


def _row(fields: _Fields, where: str) -> _Row:
    def number(name: str) -> int | None:
        value = fields.get(name, '').strip()
        if value in ('', '-'):
            return None
        if not re.fullmatch(r'[0-9]{1,18}', value):
            raise errors.TopologyError(
                f'{where}: {name.upper()} is {value[:20]!r}, not a number'
            )
        return int(value)

    cpu = number('cpu')
    if cpu is None:
        raise errors.TopologyError(f'{where} names no CPU')
    cpuset.check_cpu(cpu)
    online = fields.get('online', '').strip().lower()
    if online in _OFFLINE:
        return _Row(cpu, online=False)
    socket, node, core, l2, l3 = map(number, _LOCATION_COLUMNS)
    if online in _ONLINE:
        return _Row(cpu, True, socket, node, core, l2, l3)
    # lscpu translates yes and no, but places only the CPUs that are online.
    placed = core is not None or l3 is not None
    return _Row(cpu, placed, socket, node, core, l2, l3, online)


def _host(table: Iterable[_Row]) -> model.Host:
    listed: dict[int, _Row] = {}
    for row in table:
        if listed.setdefault(row.cpu, row) is not row:
            raise errors.TopologyError(f'CPU {row.cpu} is listed twice')
    rows = [row for row in listed.values() if row.online]
    if len(words := {row.online_word for row in rows}) > 1:
        word = min(words - {''}, key=[row.online_word for row in rows].count)
        raise errors.TopologyError(
            f'cannot tell whether {word[:20]!r} under ONLINE is yes or no; is '
            f'the file truncated? If not, capture it with LC_ALL=C'
        )
    has = {
        name: any(getattr(row, name) is not None for row in rows)
        for name in _LOCATION_COLUMNS
    }
    for row in rows:
        for name in ('socket', 'core'):
            if has[name] and getattr(row, name) is None:
                raise errors.TopologyError(
                    f'CPU {row.cpu} has no {name}, but others have'
                )

    def core(row: _Row) -> object:
        if not has['core'] and not has['l2']:
            return row.cpu
        # Physical core ids (-y) can repeat within a socket.
        return row.socket, row.core, row.l2

    cores: dict[object, int] = collections.defaultdict(int)
    caches: dict[int, int] = collections.defaultdict(int)
    for row in rows:
        cores[core(row)] |= 1 << row.cpu
        if row.l3 is not None:
            caches[row.l3] |= 1 << row.cpu
    nodes = {row.node for row in rows if row.node is not None}

    def node(row: _Row) -> int:
        if row.node is not None:
            return row.node
        return builder.only_node(row.cpu, nodes) if nodes else row.socket or 0

    host = builder.build(
        [
            builder.Cpu(row.cpu, row.socket or 0, node(row), cores[core(row)])
            for row in rows
        ],
        caches.values(),
        cache_ids={cpus: number for number, cpus in caches.items()},
        present=cpuset.of(listed),
    )
    if len(rows) == max(listed) + 1:
        _check_complete(host)
    gaps = (1 << max(listed)) - 1 & ~cpuset.of(listed)
    if has['l3'] and gaps:
        LOG.warning(
            'The table leaves out CPUs %s: assuming that they are offline',
            cpuset.to_text(gaps),
        )
    if has['l3'] and not has['socket']:
        LOG.warning('The table has no SOCKET column: assuming one socket')
    if has['l3'] and not has['node']:
        LOG.warning('The table has no NODE column: assuming a node a socket')
    return host


def _check_complete(host: model.Host) -> None:
    """Raise TopologyError if a host looks as if its table lost its end.

    A table has no end mark. But with every CPU online, no machine has a last
    core, L3 domain or socket that alone is smaller than the others.
    """
    last = host.cpus.bit_length() - 1
    first_core = cpuset.members(host.cores[0])
    short = None
    if first_core[1:2] == [len(host.cores)] and (
        host.cores[-1].bit_count() < len(first_core)
    ):
        short = 'core'
    for what, masks in (
        ('L3 domain', [domain.cpus for domain in host.l3_domains]),
        ('socket', [socket.cpus for socket in host.sockets]),
    ):
        sizes = [mask.bit_count() for mask in masks]
        if len(sizes) > 1 and sizes[-1] < min(sizes[:-1]):
            short = short or what
    if short:
        raise errors.TopologyError(
            f'the table looks truncated: it ends at CPU {last}, and its last '
            f'{short} has fewer CPUs than the first (if the rest are offline, '
            f'capture `lscpu -e --all`)'
        )
