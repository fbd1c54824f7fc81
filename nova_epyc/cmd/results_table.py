# SPDX-License-Identifier: Apache-2.0
"""What ``nova-epyc simulate`` prints."""

from collections.abc import Iterator, Sequence
import dataclasses
from typing import Any, NamedTuple

from nova_epyc.cmd import base
from nova_epyc.core import words
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import outcomes
from nova_epyc.toolkit.simulation.outcomes import RequestCounts

_REASONS_SHOWN = 5


class PolicyResult(NamedTuple):
    policy: str
    hosts: Sequence[inventory.ComputeNode]
    outcome: outcomes.Outcome
    #: False where no number of hosts would meet ``--max-refused``.
    met: bool = True


@dataclasses.dataclass(frozen=True)
class ResultsTable:
    results: Sequence[PolicyResult]
    #: The flavors that get a row of their own.
    flavors: Sequence[inventory.Flavor]
    assumed: list[str]
    #: Whether each policy has a fleet of its own size.
    sized: bool

    def rows(self) -> list[base.Row]:
        return [row for result in self.results for row in self._rows(result)]

    def text(
        self, given: Sequence[inventory.ComputeNode], groups: Sequence[str]
    ) -> str:
        rows = self.rows()
        shared = rows[0]['shared_requests']
        requests = words.count(rows[0]['requests'] + shared, 'request')
        heading = [
            f'{words.count(len(given), "host")} with '
            f'{fleet.dedicated_cpus(given)} dedicated CPUs; {requests}'
            + (f', {shared} of them shared' if shared else ''),
            *(f'  {line}' for line in groups),
            *(['Assumed:'] if self.assumed else []),
            *(f'  {line}' for line in self.assumed),
        ]
        cells = [self._cells(row, rows[0]) for row in rows]
        table = [list(cells[0]), *(list(each.values()) for each in cells)]
        notes = [line for result in self.results for line in _notes(result)]
        parts = '\n'.join(heading), base.columns(table), '\n'.join(notes)
        return '\n\n'.join(filter(None, parts))

    def _rows(self, result: PolicyResult) -> Iterator[base.Row]:
        outcome, use = result.outcome, result.outcome.mean_use()
        totals = {
            'pinned_cpus': round(use.pinned, 1),
            'fenced_cpus': round(use.fenced, 1),
            'dedicated_cpus': fleet.dedicated_cpus(result.hosts),
            'floating_vcpus': round(use.floating, 1),
            'shared_vcpus': fleet.shared_vcpus(result.hosts),
            'hosts': len(result.hosts) if result.met else None,
            'assumed': self.assumed,
        }
        pinned, shared = outcome.total(), outcome.shared_total()
        yield _counts(result, None, pinned, shared) | totals
        by_size = sorted(self.flavors, key=lambda flavor: flavor.vcpus)
        for name in dict.fromkeys(flavor.name for flavor in by_size):
            pinned = outcome.pinned.get(name, RequestCounts())
            shared = outcome.shared.get(name, RequestCounts())
            if pinned.requests or shared.requests:
                row = _counts(result, name, pinned, shared)
                yield row | dict.fromkeys(totals)

    def _cells(self, row: base.Row, total: base.Row) -> dict[str, str]:
        """Return a row's cells as text, keyed by their headings."""

        def share(heading: str, part: str, whole: str) -> dict[str, str]:
            text = f'{row[part] / row[whole]:.1%}' if row[whole] else ''
            return {heading: text.rjust(len(heading))}

        cells = {'policy': row['policy']}
        if self.flavors:
            cells['flavor'] = row['flavor'] or 'all'
        if self.sized:
            hosts = '' if row['flavor'] else row['hosts'] or 'none'
            cells['hosts'] = f'{hosts:>5}'
        if total['requests']:
            fenced = row['fenced_cpus']
            cells |= share('aligned', 'aligned', 'requests')
            cells |= share('refused', 'refused', 'requests')
            cells |= share(' pinned', 'pinned_cpus', 'dedicated_cpus')
            cells['fenced CPUs'] = '' if fenced is None else f'{fenced:11.1f}'
        if total['shared_requests']:
            cells |= share(
                'shared refused', 'shared_refused', 'shared_requests'
            )
            cells |= share('shared used', 'floating_vcpus', 'shared_vcpus')
        return cells


def _counts(
    result: PolicyResult,
    flavor: str | None,
    pinned: RequestCounts,
    shared: RequestCounts,
) -> dict[str, Any]:
    return {
        'policy': result.policy,
        'flavor': flavor,
        'requests': pinned.requests,
        'aligned': pinned.aligned,
        'refused': pinned.refused,
        'shared_requests': shared.requests,
        'shared_refused': shared.refused,
        'reasons': [
            {
                **reason._asdict(),
                'count': count,
                'example': result.outcome.examples[reason],
            }
            for reason, count in result.outcome.reasons.most_common()
            if flavor in (None, reason.flavor)
        ],
    }


def _notes(result: PolicyResult) -> Iterator[str]:
    if not result.met:
        yield (
            f'No number of these hosts is enough for {result.policy}; its '
            f'row is of the fleet as given.'
        )
    reasons = result.outcome.reasons.most_common()
    if reasons:
        yield f'Refused by {result.policy}:'
    for reason, count in reasons[:_REASONS_SHOWN]:
        yield f'  {count} of flavor {reason.flavor} ({reason.cause})'
        yield f'    first: {result.outcome.examples[reason]}'
    if rest := sum(count for _, count in reasons[_REASONS_SHOWN:]):
        yield f'  {rest} more, which -f json lists'
