# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc measure``."""

import argparse
from collections.abc import Sequence
import functools
import os
import statistics

from nova_epyc import errors
from nova_epyc.cmd import base
from nova_epyc.cmd import long_runs
from nova_epyc.cmd import main
from nova_epyc.core import words
from nova_epyc.toolkit import progress
from nova_epyc.toolkit.measure import experiment
from nova_epyc.toolkit.measure import plot
from nova_epyc.toolkit.measure import ratios
from nova_epyc.toolkit.measure import servers_api
from nova_epyc.toolkit.readers import pasted
from nova_epyc.toolkit.readers import sources

_COLUMNS = (
    *('metric', 'unit', 'a', 'b', 'ratio', 'low', 'high', 'verdict'),
    *('emulated', 'a_name', 'b_name', 'host', 'a_rounds', 'b_rounds'),
)
_MAX_SCRIPT_BYTES = 1 << 20
_EMULATED = (
    'EMULATED: the guests ran without KVM, so these figures say nothing '
    'about the hardware.'
)


class Measure(base.Lister):
    """Boot guests of two flavors on one host, and compare their speed."""

    COLUMNS: Sequence[str] = _COLUMNS

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add('flavor_a', nargs='?', metavar='FLAVOR_A', help='the baseline')
        add('flavor_b', nargs='?', metavar='FLAVOR_B', help='the candidate')
        add('--image', help='one that runs user data (default: CirrOS)')
        add('--host', help='(default: where Nova puts FLAVOR_B)')
        add(
            '--rounds',
            type=base.number(ratios.LEAST_ROUNDS, 1000),
            default=8,
            metavar='N',
            help='how often to boot each flavor (default: %(default)s)',
        )
        add(
            '--seconds',
            type=base.decimal(0.01, 60),
            default=2,
            help='the time for each test in a guest (default: %(default)s)',
        )
        add(
            '--neighbour',
            metavar='FLAVOR',
            help='measure beside guests of this flavor that thrash the cache',
        )
        add(
            '--neighbour-count',
            type=base.number(1, 256),
            default=4,
            metavar='N',
            help='how many of them to boot (default: %(default)s)',
        )
        add(
            '--run',
            metavar='SCRIPT',
            help="also run this, and compare the number on its output's last "
            'line',
        )
        add('--svg', metavar='FILE', help='also plot the ratios in this file')
        add(
            '--clean',
            action='store_true',
            help='only delete the servers that a killed run has left',
        )
        long_runs.add_arguments(parser)
        add(
            '--timeout',
            type=base.number(1),
            default=900,
            metavar='SECONDS',
            help='stop if a guest takes longer to boot, to answer or to be '
            'deleted (default: %(default)s)',
        )

    def report(self, args: argparse.Namespace) -> base.Report:
        if args.clean:
            return self._clean(args)
        _check_arguments(args)
        workload = None if args.run is None else _read_script(args.run)
        api = servers_api.ServersApi(args.os_cloud)
        setup = _setup(api, args, workload)
        run = experiment.Experiment(api, setup)
        self._screen.say(_describe(setup))
        if not self._agrees(args, 'Boot them?'):
            return base.Report('Nothing was booted.', [], 1)

        rounds, status = [], 0
        with long_runs.signals_as_interrupts():
            try:
                for figures in run.rounds(self._screen.say):
                    rounds.append(figures)
            except errors.Error as error:
                if len(rounds) < ratios.LEAST_ROUNDS:
                    raise
                self._screen.say(
                    f'Stopped after {len(rounds)} rounds: {error}'
                )
                status = main.FAILED
            finally:
                if not self._clean_up(run):
                    status = main.FAILED

        comparisons = ratios.compare(rounds)
        emulated = any(each['emulated'] for pair in rounds for each in pair)
        headings = _headings(setup, run.host, len(rounds), emulated)
        if args.svg:
            try:
                picture = plot.svg(comparisons, headings)
                base.write_file(args.svg, picture, 0o644)
            except errors.Error as error:
                # The figures took long to get, so still print them.
                self._screen.say(str(error))
                status = main.FAILED
        if emulated and args.formatter != self.formatter_default:
            self._screen.say(_EMULATED)
        rows = [_row(each, setup, run.host, emulated) for each in comparisons]
        return base.Report(
            '\n'.join([*headings, '', _table(rows)]), rows, status
        )

    def _clean_up(self, run: experiment.Experiment) -> bool:
        """Delete a run's servers, and return whether that worked."""
        try:
            run.clean_up()
        except (errors.Error, KeyboardInterrupt) as error:
            self._screen.say(
                f'Servers may be left: {str(error) or "interrupted"}. Delete '
                f'them with `nova-epyc measure --clean`.'
            )
            return False
        return True

    def _clean(self, args: argparse.Namespace) -> base.Report:
        self.COLUMNS = 'id', 'name', 'created'
        api = servers_api.ServersApi(args.os_cloud)
        servers = experiment.leftovers(api)
        if not servers:
            return base.Report('No server was left.', [])
        rows = [{key: each[key] for key in self.COLUMNS} for each in servers]
        self._screen.say(base.columns([list(row.values()) for row in rows]))
        count = words.count(len(servers), 'server')
        question = f'Delete {count}? A run that still uses one will stop.'
        if not self._agrees(args, question):
            return base.Report('Nothing was deleted.', [], 1)
        experiment.delete(api, [row['id'] for row in rows], args.timeout)
        return base.Report(f'Deleted {count}.', rows)

    @functools.cached_property
    def _screen(self) -> progress.Progress:
        return progress.Progress(self.app.stderr)

    def _agrees(self, args: argparse.Namespace, question: str) -> bool:
        return args.yes or long_runs.ask(
            question, self._screen, self.app.stdin
        )


def _check_arguments(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail only after the last round."""
    if args.flavor_b is None:
        raise errors.InputError('name two flavors, or give --clean')
    if unknown := set(args.columns) - set(_COLUMNS):
        raise errors.InputError(f'there is no column {min(unknown)!r}')
    if args.svg and not (
        os.path.exists(args.svg)
        or os.access(os.path.dirname(args.svg) or '.', os.W_OK)
    ):
        raise errors.InputError(f'cannot write {args.svg}')


def _read_script(path: str) -> str:
    with base.about(path):
        script = pasted.decode(sources.read_file(path, _MAX_SCRIPT_BYTES))
        if not script.strip() or '\0' in script:
            raise errors.InputError('not a script')
    return script


def _setup(
    api: servers_api.ServersApi, args: argparse.Namespace, workload: str | None
) -> experiment.Setup:
    neighbours = [] if args.neighbour is None else [api.flavor(args.neighbour)]
    return experiment.Setup(
        flavors=(api.flavor(args.flavor_a), api.flavor(args.flavor_b)),
        image=api.image(args.image),
        host=args.host,
        rounds=args.rounds,
        neighbours=neighbours * args.neighbour_count,
        seconds=args.seconds,
        workload=workload,
        timeout=args.timeout,
    )


def _describe(setup: experiment.Setup) -> str:
    def servers(count: int, flavor: servers_api.ApiFlavor) -> str:
        return (
            f'  {words.count(count, "server")} of {flavor.name} '
            f'({words.count(flavor.vcpus, "vCPU")}, {flavor.ram_mib} MiB)'
        )

    where = f'host {setup.host}' if setup.host else 'one host'
    lines = [
        f'This boots image {setup.image.name} on {where}, with no network:',
        *(f'{servers(setup.rounds, f)}, one at a time' for f in setup.flavors),
    ]
    if setup.needs_trial_server:
        lines.append(f'{servers(1, setup.flavors[1])}, to choose the host')
    if setup.neighbours:
        lines.append(
            f'{servers(len(setup.neighbours), setup.neighbours[0])}, to '
            f'thrash the caches for the whole run'
        )
    lines.append(
        "They may slow the host's other guests. All are deleted afterwards."
    )
    return '\n'.join(lines)


def _headings(
    setup: experiment.Setup, host: str | None, rounds: int, emulated: bool
) -> list[str]:
    a, b = setup.flavors
    where = f' on {host}' if host else ''
    if count := len(setup.neighbours):
        where += f', beside {count} of {setup.neighbours[0].name}'
    lines = [
        f'A is {a.name}, and B is {b.name}: {rounds} rounds{where}.',
        f'All intervals hold together with {ratios.CONFIDENCE:.0%} '
        f'confidence. More rounds make them narrower.',
    ]
    if (a.vcpus, a.ram_mib) != (b.vcpus, b.ram_mib):
        lines.append('The flavors differ in size, which changes the figures.')
    return [_EMULATED, *lines] if emulated else lines


def _row(
    comparison: ratios.Comparison,
    setup: experiment.Setup,
    host: str | None,
    emulated: bool,
) -> base.Row:
    rounds = list(comparison.a), list(comparison.b)
    values = (
        comparison.metric.name,
        comparison.metric.unit,
        *(statistics.geometric_mean(r) if r else None for r in rounds),
        *(comparison.ratio or (None, None, None)),
        comparison.verdict,
        emulated,
        *(flavor.name for flavor in setup.flavors),
        host,
        *rounds,
    )
    return dict(zip(_COLUMNS, values, strict=True))


def _table(rows: Sequence[base.Row]) -> str:
    def number(value: float | None) -> str:
        if value is None:
            return '-'
        return f'{value:.0f}' if value >= 1000 else f'{value:#.3g}'.rstrip('.')

    titles = {metric.name: metric.title for metric in ratios.METRICS}
    lines = [('', 'A', 'B', 'unit', 'B/A', 'interval', 'verdict on B')]
    for row in rows:
        a, b, ratio, low, high = (
            number(row[key]) for key in ('a', 'b', 'ratio', 'low', 'high')
        )
        interval = f'{low} to {high}' if row['ratio'] else '-'
        title, unit = titles[row['metric']], row['unit']
        lines.append((title, a, b, unit, ratio, interval, row['verdict']))
    return base.columns(lines)
