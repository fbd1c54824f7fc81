# SPDX-License-Identifier: Apache-2.0
"""The rows and tables of ``drain`` and ``defragment``."""

from collections.abc import Mapping, Sequence
from typing import Any

from nova_epyc.cmd import base
from nova_epyc.toolkit.moving import run_state
from nova_epyc.toolkit.moving.planned import Step

COLUMNS = (
    'guest',
    'flavor',
    'method',
    'destination',
    'alternatives',
    'reason',
    'source',
    'l3_domains_before',
    'l3_domains_after',
    'alignment_loss',
    'memory_mib',
    'warnings',
    'guest_name',
    'project',
    'project_name',
)


def of_step(step: Step, project_names: Mapping[str, str]) -> dict[str, Any]:
    before = step.planned_guest.alignment
    after = step.claim and step.claim.alignment
    guest = step.guest
    reasons = [step.reason]
    if guest.task and not guest.move:
        reasons.append(f'it is busy with {guest.task}')
    return {
        'guest': guest.id,
        'flavor': guest.flavor.name,
        'method': str(step.method),
        'destination': step.destination,
        'alternatives': list(step.alternatives),
        'reason': '; '.join(filter(None, reasons)),
        'source': step.source,
        'l3_domains_before': before.l3_domains if before else None,
        'l3_domains_after': after.l3_domains if after else None,
        'alignment_loss': step.loss or '',
        'memory_mib': step.copied_mib,
        'warnings': step.warnings,
        'guest_name': guest.name or None,
        'project': guest.project,
        'project_name': project_names.get(guest.project),
    }


def of_attempt(
    attempt: run_state.Attempt, project_names: Mapping[str, str]
) -> dict[str, Any]:
    row, outcome = of_step(attempt.step, project_names), attempt.outcome
    if outcome:
        row['destination'] = row['destination'] or outcome.host
    row['result'] = outcome.reason if outcome else 'its end was not seen'
    return row


def memory(mib: int) -> str:
    return f'{round(mib / 1024, 1):,g} GiB' if mib >= 1024 else f'{mib} MiB'


def table(rows: Sequence[base.Row]) -> str:
    """Return rows as text, without the columns that no row fills."""
    lines = [_cells(row) for row in rows]
    optional = 'name', 'project', 'note'
    titles = [
        title
        for title in lines[0]
        if title not in optional or any(line[title] for line in lines)
    ]
    return base.columns(
        [titles, *([line[title] for title in titles] for line in lines)]
    )


def _cells(row: base.Row) -> dict[str, Any]:
    moves, spans = row['method'] in ('live', 'cold'), row['l3_domains_before']
    if spans and moves:
        spans = f'{spans} -> {row["l3_domains_after"] or "?"}'
    cells = {
        'guest': row['guest'],
        'name': row['guest_name'],
        'project': row['project_name'],
        'flavor': row['flavor'],
        'method': row['method'],
        'source': row['source'],
        'destination': row['destination'] or ('(any)' if moves else None),
    }
    if 'result' in row:
        return cells | {'result': row['result']}
    notes = row['reason'], row['alignment_loss'], *row['warnings']
    return cells | {
        'L3 domains': str(spans or '-'),
        'memory': memory(row['memory_mib']) if row['memory_mib'] else None,
        'note': '; '.join(filter(None, notes)),
    }
