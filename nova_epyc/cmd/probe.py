# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc probe``."""

import argparse
from collections.abc import Sequence
import logging

from nova_epyc import errors
from nova_epyc.cmd import base
from nova_epyc.cmd import hosts
from nova_epyc.core import words
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.toolkit.probe import groups
from nova_epyc.toolkit.probe import heat_map
from nova_epyc.toolkit.probe import program
from nova_epyc.toolkit.probe import runs
from nova_epyc.toolkit.readers import pasted
from nova_epyc.toolkit.readers import sources

LOG = logging.getLogger(__name__)

_MOST_FINDINGS = 8


class Probe(base.Lister):
    """Measure which CPUs really share an L3, on a host or in a guest."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        either = parser.add_mutually_exclusive_group()
        either.add_argument(
            '--from',
            dest='saved',
            metavar='FILE',
            help='read a saved run, or a CSV matrix of latencies',
        )
        either.add_argument(
            '--source', action='store_true', help="print the probe's C file"
        )
        either.add_argument('--save', metavar='FILE', help='save the run')
        parser.add_argument(
            '--topology',
            metavar='SOURCE',
            help=f'the caches to compare with: {hosts.SOURCE_HELP} (default: '
            f'this machine, or none with --from)',
        )
        parser.add_argument(
            '--svg', metavar='FILE', help='also draw the heat map in this file'
        )
        hosts.add_options(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        if args.source:
            source = program.probe_source()
            return base.Report(source.rstrip(), [{'source': source}])
        host = _claimed_host(args)
        run = _measure(args.save) if args.saved is None else _read(args.saved)
        if host and (unknown := cpuset.of(run.cpus) & ~host.cpus):
            raise errors.InputError(
                f'the run has CPUs {cpuset.to_text(unknown)}, which the '
                f'topology lacks; are they of the same machine?'
            )
        try:
            found = groups.find(run, host.cores if host else ())
        except groups.NoAnswerError as error:
            if run.samples:
                _draw(args.svg, run, [], f'The probe has {error}'[:100])
            raise
        picture = _draw(args.svg, run, found, _summary(run, found))
        findings = _false_claims(host, found) if host else []
        rows = [_row(run, group, host) for group in found]
        parts = [picture.text(), _table(rows), _summary(run, found)]
        if host:
            parts.append(_comparison(host, found, findings))
        if args.formatter != self.formatter_default:
            for finding in findings:
                LOG.warning('%s', finding)
        return base.Report('\n\n'.join(parts), rows, int(bool(findings)))


def _claimed_host(args: argparse.Namespace) -> model.Host | None:
    if args.topology is not None:
        return hosts.load(args.topology, args)[0]
    if args.saved is not None:
        return None
    host, _ = hosts.load(hosts.THIS_MACHINE, args, needs_l3=False)
    return host if host.l3_domains else None


def _measure(path: str | None) -> runs.ProbeRun:
    with program.compiled(program.probe_source()) as probe:
        output = program.run(probe)
    if path:
        base.write_file(path, output, 0o644)
    return runs.parse(output)


def _read(path: str) -> runs.ProbeRun:
    with base.about(path):
        data = sources.read_file(path, runs.MAX_BYTES)
        return runs.parse(pasted.decode(data))


def _draw(
    path: str | None,
    run: runs.ProbeRun,
    found: Sequence[groups.L3Group],
    title: str,
) -> heat_map.HeatMap:
    picture = heat_map.HeatMap(run, found)
    if path:
        base.write_file(path, picture.svg(title.splitlines()[0]), 0o644)
    return picture


def _row(
    run: runs.ProbeRun, group: groups.L3Group, host: model.Host | None
) -> base.Row:
    def rounded(value: float | None, digits: int) -> float | None:
        return None if value is None else round(value, digits)

    # A CSV file has one figure for a pair, which says nothing about time.
    timed = run.seconds is not None
    return {
        'cpus': cpuset.to_text(group.cpus),
        'inside_ns': rounded(group.inside_ns, 1),
        'outside_ns': rounded(group.outside_ns, 1),
        'floating': group.floating if timed else None,
        'shared_time': rounded(group.shared_time, 3) if timed else None,
        'claimed_l3s': host
        and [
            cpuset.to_text(domain.cpus)
            for domain in host.l3_domains
            if domain.cpus & group.cpus
        ],
    }


def _table(rows: Sequence[base.Row]) -> str:
    lines: list[Sequence[object]] = [
        ('CPUs', 'ns inside', 'ns outside', 'share an L3')
    ]
    for row in rows:
        times = row['inside_ns'], row['outside_ns']
        share = row['shared_time']
        lines.append(
            (
                row['cpus'] + (' (floating)' if row['floating'] else ''),
                *(ns and round(ns) for ns in times),
                None if share is None else f'{share:.0%} of the time',
            )
        )
    return base.columns(lines)


def _summary(run: runs.ProbeRun, found: Sequence[groups.L3Group]) -> str:
    lines = []
    if pinned := [group for group in found if not group.floating]:
        count = sum(group.cpus.bit_count() for group in pinned)
        lines.append(
            f'Found {words.count(len(pinned), "L3 group")} among '
            f'{words.count(count, "CPU")}.'
        )
        # A CPU that is never near another may move without being seen.
        if run.seconds is not None and count > len(pinned):
            lines.append(
                f'The CPUs of a group stayed together for {run.seconds:.0f} '
                f'seconds, as pinned CPUs do.'
            )
    if found[-1].floating:
        lines.append(
            f'CPUs {cpuset.to_text(found[-1].cpus)} float: they moved between '
            f'L3s during the run.'
        )
    return '\n'.join(lines)


def _false_claims(
    host: model.Host, found: Sequence[groups.L3Group]
) -> list[str]:
    """Return a sentence for each claimed L3 whose CPUs do not share one."""
    findings = []
    for domain in host.l3_domains:
        touched = [group for group in found if group.cpus & domain.cpus]
        claim = f'CPUs {cpuset.to_text(domain.cpus)} are said to share an L3'
        if len(touched) > 1:
            findings.append(f'{claim}, but are in {len(touched)} groups.')
        elif any(
            group.floating and (group.cpus & domain.cpus).bit_count() > 1
            for group in touched
        ):
            findings.append(f'{claim}, but float.')
    return findings


def _comparison(
    host: model.Host, found: Sequence[groups.L3Group], findings: Sequence[str]
) -> str:
    lines = list(findings[:_MOST_FINDINGS])
    if more := len(findings) - len(lines):
        lines.append(f'So it is with {more} more of the claimed L3s.')
    if not findings:
        lines.append('CPUs that are said to share an L3 do share one.')
    if any(
        not group.floating
        and sum(bool(d.cpus & group.cpus) for d in host.l3_domains) > 1
        for group in found
    ):
        lines.append('Some CPUs share an L3, but are not said to.')
    if rest := host.cpus & ~cpuset.union(group.cpus for group in found):
        lines.append(
            f'CPUs {cpuset.to_text(rest)} were not measured; `taskset -c` '
            f'chooses the CPUs that the probe uses.'
        )
    return '\n'.join(lines)
