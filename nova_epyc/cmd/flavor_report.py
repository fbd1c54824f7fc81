# SPDX-License-Identifier: Apache-2.0
"""The text of ``nova-epyc flavor check``: one table, and each note once."""

import collections
from collections.abc import Iterator, Mapping, Sequence
import textwrap

from nova_epyc.cmd import base
from nova_epyc.cmd.base import Row

_WIDTH = 79
_LEGEND = (
    'Under each host: how many guests it holds, and in brackets the CPUs that '
    'each one fences (+N) and its NUMA cells if it has several.'
)


def text(rows: Sequence[Row], assumptions: Mapping[str, Sequence[str]]) -> str:
    """Format the rows of ``flavor check`` for people.

    :param assumptions: What is assumed of each host, by its name.
    """
    if any(row['host'] for row in rows):
        shown = _tables_and_notes(rows, assumptions)
    else:
        shown = '\n'.join(f'{row["flavor"]}: {row["reason"]}' for row in rows)
    return ''.join(c if c.isprintable() or c == '\n' else ' ' for c in shown)


def _tables_and_notes(
    rows: Sequence[Row], assumptions: Mapping[str, Sequence[str]]
) -> str:
    by_flavor = collections.defaultdict(list)
    for row in rows:
        by_flavor[row['flavor']].append(row)
    if len(by_flavor) == 1:
        parts = [_single_flavor_table(rows)]
    else:
        table = _catalogue_table(by_flavor, list(assumptions))
        parts = [table, _wrap(_LEGEND)]
    if any(row['memory_bound'] for row in rows):
        parts[-1] += '\n* The host would hold more guests with more memory.'
    parts += [_host_notes(rows, assumptions), _notes(by_flavor, assumptions)]
    return '\n\n'.join(filter(None, parts))


def _wrap(line: str, first: str = '', rest: str = '') -> str:
    return textwrap.fill(
        line,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _single_flavor_table(rows: Sequence[Row]) -> str:
    keys = ['host', 'used', 'fenced', 'cells', 'guests', 'shape']
    table: list[list[object]] = [[*keys, 'live-migrates to']]
    for row in rows:
        targets = ' '.join(row['live_migrates_to']) or None
        cells = {**row, 'guests': _count(row)}
        table.append([*(cells[key] for key in keys), targets])
    return base.columns(table)


def _catalogue_table(
    by_flavor: Mapping[str, Sequence[Row]], hosts: Sequence[str]
) -> str:
    table: list[list[object]] = [['flavor', 'vCPUs', 'MiB', 'pinning', *hosts]]
    for name, rows in by_flavor.items():
        first = rows[0]
        size = first['vcpus'], first['ram'], first['pinning'] or 'faulty'
        cells = map(_guests, rows) if first['host'] else [None] * len(hosts)
        table.append([name, *size, *cells])
    return base.columns(table)


def _count(row: Row) -> object:
    return f'{row["guests"]}*' if row['memory_bound'] else row['guests']


def _guests(row: Row) -> str:
    if not row['fits']:
        return 'no'
    more = [f'+{row["fenced"]}'] if row['fenced'] else []
    if row['cells'] > 1:
        more.append(f'{row["cells"]} cells')
    return f'{_count(row)} ({", ".join(more)})' if more else str(_count(row))


def _host_notes(
    rows: Sequence[Row], assumptions: Mapping[str, Sequence[str]]
) -> str:
    hosts_by_note = collections.defaultdict(list)
    for host, assumed in assumptions.items():
        own = [row for row in rows if row['host'] == host]
        memory = f'{own[0]["host_memory_gib"]} GiB of memory'
        if huge := {row['host_huge_pages_gib'] for row in own} - {0}:
            memory += f', with {max(huge)} GiB in huge pages'
            if not all(row['host_huge_pages_gib'] for row in own):
                memory += ' for a flavor that uses them'
        for each in f'counted with {memory} (see --memory)', *assumed:
            hosts_by_note[each].append(host)
    return '\n'.join(
        _wrap(
            ('All hosts' if len(who) == len(assumptions) else ', '.join(who))
            + f': {each}',
            rest='  ',
        )
        for each, who in hosts_by_note.items()
    )


def _notes(
    by_flavor: Mapping[str, Sequence[Row]],
    assumptions: Mapping[str, Sequence[str]],
) -> str:
    """Format each note once, under the flavors and hosts it applies to."""
    where: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
    for name, rows in by_flavor.items():
        for row in rows:
            for note in _row_notes(row, rows):
                if note not in assumptions.get(row['host'], ()):
                    where[note].setdefault(name, []).append(row['host'])
    notes = collections.defaultdict(list)
    for note, hosts in where.items():
        notes[_heading(hosts, by_flavor)].append(note)
    return '\n'.join(
        line
        for heading, under in notes.items()
        for line in (
            _wrap(f'{heading}:'),
            *(_wrap(note, '  - ', '    ') for note in under),
        )
    )


def _row_notes(row: Row, same_flavor: Sequence[Row]) -> Iterator[str]:
    if not row['fits']:
        yield (
            f'does not fit: it {row["reason"]}'
            if row['host']
            else row['reason']
        )
    yield from row['advice']
    yield from row['assumed']
    # The table and the notes above may have hosts_by_note all that there is.
    if row['ccxs'] and not any('live-migrate' in a for a in row['advice']):
        fitting = tuple(f'{r["host"]}: ' for r in same_flavor if r['fits'])
        for obstacle in row['obstacles']:
            if obstacle.startswith(fitting):
                yield f'cannot live-migrate to {obstacle}'


def _heading(
    hosts: Mapping[str, Sequence[str]], by_flavor: Mapping[str, Sequence[Row]]
) -> str:
    """Name the flavors and hosts that a note applies to.

    :param hosts: By flavor, the hosts that the note applies to.
    """
    names = collections.defaultdict(list)
    for name, some in hosts.items():
        everywhere = len(some) == len(by_flavor[name])
        names['' if everywhere else ', '.join(some)].append(name)
    if len(by_flavor) == 1:
        return f'On {next(iter(names)) or "every host"}'
    return '; '.join(
        _flavor_list(who, list(by_flavor)) + (f' on {on}' if on else '')
        for on, who in names.items()
    )


def _flavor_list(names: Sequence[str], every: Sequence[str]) -> str:
    """List some flavors by name, or as exceptions if that is far shorter."""
    others = [name for name in every if name not in names]
    if not others:
        return 'All flavors'
    if len(names) > 2 * len(others) + 2:
        return f'All flavors except {", ".join(others)}'
    return ', '.join(names)
