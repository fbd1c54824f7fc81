# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc plan``."""

import argparse
from collections.abc import Sequence
from typing import Any

from nova_epyc.cmd import base
from nova_epyc.cmd import flavors
from nova_epyc.cmd import hosts
from nova_epyc.core import words
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit import picture
from nova_epyc.toolkit.advice import assumptions
from nova_epyc.toolkit.advice import preparation
from nova_epyc.toolkit.advice import tuning_xml
from nova_epyc.toolkit.advice.trial import Started
from nova_epyc.toolkit.advice.trial import Trial
from nova_epyc.toolkit.cloud import inventory

_COLUMNS = (
    'guest',
    'flavor',
    'fits',
    'nodes',
    'pins',
    'fenced_cpus',
    'shape',
    'code',
    'reason',
    'cells',
    'assumed',
)


class Plan(base.Lister):
    """Place guests on an empty host: the map, the pins and the XML."""

    EPILOG = 'The exit status is 1 if a guest does not fit.'

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        hosts.add_source(parser)
        hosts.add_preparation(parser)
        hosts.add_numa_strategy(parser)
        parser.add_argument(
            '--flavor',
            action='append',
            required=True,
            help=f'{flavors.HELP}; add count=N for several guests; can be '
            f'repeated, and guests are placed in order',
        )
        flavors.add_image(parser)
        parser.add_argument(
            '--xml',
            action='store_true',
            help="add each guest's tuning XML to the text or the table; JSON "
            'and YAML always have it',
        )

    def report(self, args: argparse.Namespace) -> base.Report:
        image = flavors.image(args)
        wanted = [
            given
            for text in args.flavor
            for given in flavors.parse_all(text, counted=True)
        ]
        for flavor, _ in wanted:
            flavors.need_pinning(flavor, image)
        host, tree = hosts.load(args.source, args)
        empty = hosts.prepare(
            host, args, [flavor.request(image) for flavor, _ in wanted]
        )
        empty = preparation.with_sev_of(empty, tree)
        empty = hosts.with_numa_strategy(empty, args)

        rows: list[dict[str, Any]] = []
        guests = []
        left = empty
        for flavor, count in wanted:
            for _ in range(count):
                trial = Trial(flavor, image, left)
                outcome = trial.start()
                row: dict[str, Any] = dict.fromkeys((*_COLUMNS, 'xml'))
                rows.append(row)
                row.update(guest=len(rows), flavor=flavor.name)
                row['assumed'] = [
                    *assumptions.of_host(host),
                    *assumptions.of_flavor(trial),
                ]
                if isinstance(outcome, Refusal):
                    code, reason = str(outcome.code), outcome.message
                    row.update(fits=False, code=code, reason=reason)
                    break
                row.update(_placed(empty, flavor, image, outcome))
                placed = outcome.assignment
                guests.append(
                    picture.Occupant(flavor.name, placed.pinned, placed.fence)
                )
                left = left.take(placed)
        assumed = dict.fromkeys(
            note for row in rows for note in row['assumed']
        )
        about = picture.summary(host), hosts.describe(empty)
        text = '\n\n'.join(
            [
                '\n'.join([*about, *(f'Note: {each}.' for each in assumed)]),
                picture.occupancy(host, guests, empty.dedicated),
                *(_describe(row, xml=args.xml) for row in rows),
            ]
        )
        if not args.xml and args.formatter not in ('json', 'yaml'):
            rows = [{name: row[name] for name in _COLUMNS} for row in rows]
        return base.Report(text, rows, int(len(guests) < len(rows)))


def _placed(
    empty: Ledger,
    flavor: inventory.Flavor,
    image: inventory.Image,
    started: Started,
) -> dict[str, Any]:
    assignment, shape = started
    return {
        'fits': True,
        'cells': len(assignment.cells),
        'nodes': assignment.nodes,
        # By vCPU; None for one that floats.
        'pins': list(map(assignment.pins.get, range(flavor.vcpus))),
        'fenced_cpus': cpuset.to_text(assignment.fence),
        'shape': 'x'.join(map(str, shape)),
        'xml': tuning_xml.render(empty, flavor, image, assignment),
    }


def _describe(row: base.Row, *, xml: bool) -> str:
    title = f'Guest {row["guest"]} ({row["flavor"]})'
    if not row['fits']:
        return f'{title} does not fit: it {row["reason"]}'
    cells = words.count(row['cells'], 'NUMA cell')
    lines = [
        f'{title}: {row["shape"]} (sockets x dies x cores x threads), {cells}',
        *_pin_lines(row['pins']),
    ]
    return '\n'.join([*lines, row['xml']] if xml else lines)


def _pin_lines(pins: Sequence[int | None]) -> list[str]:
    lines = []
    for first in range(0, len(pins), 16):
        part = pins[first : first + 16]
        cpus = ' '.join('*' if cpu is None else str(cpu) for cpu in part)
        span = cpuset.to_text(cpuset.of(range(first, first + len(part))))
        lines.append(f'  vCPUs {span} on {cpus}')
    return lines
