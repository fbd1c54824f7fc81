# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc assess``."""

import argparse
from collections.abc import Iterator, Sequence
import textwrap
from typing import Any

from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.cmd import topologies
from nova_epyc.core import words
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.topology import model
from nova_epyc.toolkit import assessment
from nova_epyc.toolkit import escaping
from nova_epyc.toolkit import picture
from nova_epyc.toolkit.assessment import Assessment
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import stock_hosts

_WIDTH = 76
_MOST_FLAVORS_SHOWN = 10
_INTRODUCTION = (
    'An EPYC processor is made of chiplets (CCDs), with separate L3 caches. '
    'CPUs that share a cache exchange data faster, but also compete for it. '
    'Nova ignores the caches when it pins a guest to CPUs.'
)


class Assess(base.Lister):
    """Show how a cloud uses its L3 caches, and what adopting would change."""

    EPILOG = 'It only reads, and needs nothing of nova-epyc inside Nova.'
    COLUMNS = ('scope', 'name', 'figure', 'value')

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        clouds.add_arguments(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        cloud = clouds.load(self, args)
        found = assessment.assess(cloud, self.progress)
        if found.gains:
            used = [each.flavor for each in found.flavors]
            clouds.warn_of_unfollowed_checks(cloud, used)
        rows = [
            dict(zip(self.COLUMNS, (scope, name, *figure), strict=True))
            for scope, name, figures in _figures(cloud, found)
            for figure in figures.items()
        ]
        return base.Report(_page(cloud, found), rows)


# For programs


def _totals(found: Assessment) -> dict[str, Any]:
    pinned = found.pinned
    return {
        'pinned_guests': len(pinned),
        'scattered_guests': sum(each.scattered for each in pinned),
        'guests_sharing_l3': sum(each.shares_l3 for each in pinned),
        'guests_sharing_core': sum(each.shares_core for each in pinned),
        **found.free._asdict(),
        'fenced_with_keys': sum(each.fenced for each in found.flavors),
        'fenced_with_ccx': found.fenced_with_ccx,
    }


def _figures(
    cloud: inventory.CloudSnapshot, found: Assessment
) -> Iterator[tuple[str, str, base.Row]]:
    """Yield the scope, the name and the figures of each part of the page."""
    totals = _totals(found)
    worst = found.worst_host
    whole = {
        'hosts': len(cloud.hosts),
        'assessed_hosts': len(found.hosts),
        'guests': _count_guests(cloud.hosts),
        **(totals if found.hosts else dict.fromkeys(totals)),
        'worst_host': worst[0].host.name if worst else None,
        'sampled_hosts': found.sampled_hosts,
    }
    yield 'cloud', 'all', whole
    for each in found.flavors:
        figures = {
            'guests': each.guests,
            'scattered_guests': each.scattered,
            'key': each.key,
            'fenced': each.fenced,
            **{f'fenced:{k}': count for k, count in each.fenced_at.items()},
        }
        scope = 'floating-flavor' if each.scattered is None else 'flavor'
        yield scope, each.flavor.name, figures
    for number, gain in enumerate(found.gains, 1):
        yield 'moves', str(number), gain._asdict()
    for kind in stock_hosts.kinds_without_topology(cloud.hosts):
        yield 'unknown', kind.description, {'hosts': list(kind.hosts)}


def _count_guests(hosts: Sequence[inventory.ComputeNode]) -> int:
    return len({guest.id for host in hosts for guest in host.guests})


# For people


def _page(cloud: inventory.CloudSnapshot, found: Assessment) -> str:
    sections = {'In short': _summary(cloud, found)}
    if found.pinned:
        sections['Pinned guests today'] = _guests(found)
    if found.free.dedicated_cpus:
        sections['Free space today'] = _free_space(found.free)
    if found.flavors:
        sections['Keys that suit each flavor'] = _flavors(found.flavors)
    if found.pinned and found.free.dedicated_cpus:
        sections['What live migrations would win'] = _moves(found)
    if (worst := found.worst_host) and worst[0].scattered:
        name = escaping.for_terminal(worst[0].host.name)
        sections[f'The worst host: {name}'] = _picture(worst)
    if gaps := _gaps(cloud, found):
        sections['What this page leaves out'] = gaps
    if found.hosts:
        sections['Next'] = _prose(
            'This page counts caches; it does not measure speed. Try the '
            'driver on one host, and let `nova-epyc measure` compare your own '
            'workload there.'
        )
    title = 'L3 cache assessment'
    title += f', as of {cloud.taken_at}' * bool(cloud.taken_at)
    return '\n\n'.join(
        [
            escaping.for_terminal(title),
            _prose(_INTRODUCTION),
            *(
                f'{heading}\n{textwrap.indent(body, "  ")}'
                for heading, body in sections.items()
            ),
        ]
    )


def _prose(*sentences: str) -> str:
    return textwrap.fill(' '.join(sentences), _WIDTH, break_on_hyphens=False)


def _percent(part: int, whole: int) -> str:
    """Return a share, which reads 0% or 100% only if it is exactly that."""
    share = round(100 * part / whole) if whole else 0
    if 0 < part < whole and share in (0, 100):
        return '>99%' if share else '<1%'
    return f'{share}%'


def _shares(whole: int, *rows: tuple[str, int]) -> str:
    return base.columns(
        [[text, part, _percent(part, whole).rjust(4)] for text, part in rows]
    )


def _summary(cloud: inventory.CloudSnapshot, found: Assessment) -> str:
    totals, free, pinned = _totals(found), found.free, len(found.pinned)
    points = [
        f'The cloud has {words.count(len(cloud.hosts), "host")} and '
        f'{words.count(_count_guests(cloud.hosts), "guest")}.'
    ]
    if not found.hosts:
        return _prose(
            *points,
            'Nova does not record the caches of its hosts, so nothing more '
            'is known yet.',
        )
    if len(found.hosts) < len(cloud.hosts):
        points[0] += (
            f' This page covers {words.count(len(found.hosts), "host")} and '
            f'{words.count(_count_guests(found.hosts), "guest")}.'
        )
    if pinned:
        points.append(
            f'{_percent(totals["scattered_guests"], pinned)} of the pinned '
            f'guests span more L3 caches than they need, and '
            f'{_percent(totals["guests_sharing_l3"], pinned)} share an L3 '
            f'cache with another project.'
        )
    else:
        points.append('No guest is pinned.')
    if free.dedicated_cpus:
        points.append(
            f'{_percent(free.unused_cpus, free.dedicated_cpus)} of the '
            f'dedicated CPUs are unused. Whole free chiplets (CCDs): '
            f'{free.free_ccds} of {free.ccds}.'
        )
    if found.gains and (gain := found.gains[-1]).ccds:
        about = 'about ' * bool(found.sampled_hosts)
        points.append(
            f'With nova-epyc, {about}'
            f'{words.count(gain.moves, "live migration")} would free {about}'
            f'{words.count(gain.ccds, "more CCD")}.'
        )
    if pinned and free.dedicated_cpus:
        points += _costs(found)
    return '\n'.join(
        textwrap.fill(
            point, _WIDTH, initial_indent='* ', subsequent_indent='  '
        )
        for point in points
    )


def _costs(found: Assessment) -> list[str]:
    def idle(cpus: int) -> str:
        share = _percent(cpus, found.free.dedicated_cpus)
        return f'{words.count(cpus, "CPU")} ({share})' if cpus else 'no CPU'

    said = []
    if any(each.key and each.fenced_at for each in found.flavors):
        said.append(
            f'The flavor keys below keep each new guest together, and would '
            f'leave {idle(_totals(found)["fenced_with_keys"])} idle.'
        )
    if found.fenced_with_ccx is not None:
        said.append(
            f'A private L3 cache for every pinned guest would leave '
            f'{idle(found.fenced_with_ccx)} idle.'
        )
    return said


def _guests(found: Assessment) -> str:
    totals, count = _totals(found), len(found.pinned)
    spanned = sum(each.alignment.l3_domains for each in found.pinned)
    needed = sum(each.alignment.fewest_l3_domains for each in found.pinned)
    table = _shares(
        count,
        ('All', count),
        ('Scattered over more L3s than needed', totals['scattered_guests']),
        ('Sharing an L3 with another project', totals['guests_sharing_l3']),
        ('Sharing a core with another project', totals['guests_sharing_core']),
    )
    return (
        f'{table}\nThe average guest spans {spanned / count:.1f} L3 caches, '
        f'and needs {needed / count:.1f}.'
    )


def _free_space(free: assessment.FreeSpace) -> str:
    return _shares(
        free.dedicated_cpus,
        ('Dedicated CPUs', free.dedicated_cpus),
        ('Unused, in whole free L3s', free.unused_cpus - free.stranded_cpus),
        ('Unused, in partly used L3s', free.stranded_cpus),
    )


def _flavors(flavors: Sequence[assessment.FlavorAdvice]) -> str:
    table: list[list[object]] = [
        ['flavor', 'guests', 'scattered', 'key to add', 'fenced', 'if ccx']
    ]
    for each in flavors[:_MOST_FLAVORS_SHOWN]:
        table.append(
            [
                each.flavor.name,
                each.guests,
                each.scattered,
                each.key,
                each.fenced,
                each.fenced_at.get(Level.CCX),
            ]
        )
    notes = [
        '"fenced" counts the CPUs that all of these guests would own and '
        'leave idle. "if ccx" is that cost with a private L3 for every guest.'
    ]
    if (more := len(flavors) - _MOST_FLAVORS_SHOWN) > 0:
        notes.append(f'-f json has {words.count(more, "more flavor")}.')
    return f'{base.columns(table)}\n{_prose(*notes)}'


def _moves(found: Assessment) -> str:
    if not found.gains:
        return _prose('No moves were found that free a CCD or help a guest.')
    table = base.columns(
        [('moves', 'CCDs freed', 'guests no longer scattered'), *found.gains]
    )
    notes = [
        'These are plans of `nova-epyc defragment`, once the hosts run the '
        'driver with pack_unmarked_guests. No guest restarts.'
    ]
    if found.sampled_hosts:
        notes.append(
            f'They are estimates, from a sample of {found.sampled_hosts} '
            f'hosts.'
        )
    return f'{table}\n{_prose(*notes)}'


def _picture(guests: Sequence[assessment.PinnedGuest]) -> str:
    host, worst = guests[0].host, guests[0]
    assert host.layout
    others = [guest for guest in host.guests if guest is not worst.guest]
    occupants = [
        picture.Occupant('', guest.assignment.pinned, guest.assignment.fence)
        for guest in (worst.guest, *others)
        if guest.assignment.owned
    ]
    drawn = picture.occupancy(
        host.layout, occupants, host.ledger.dedicated, legend=False
    )
    key = _prose(
        'Each [box] is an L3 cache, and each letter is a CPU of one guest '
        '(. free, + fenced, - not dedicated).',
        f'Guest A, of flavor '
        f'{escaping.for_terminal(worst.guest.flavor.name)}, spans '
        f'{worst.alignment.l3_domains} L3 caches and needs '
        f'{worst.alignment.fewest_l3_domains}.',
    )
    return f'{drawn}\n{key}'


def _gaps(cloud: inventory.CloudSnapshot, found: Assessment) -> str:
    """Return the lines on the hosts that were not counted, or only in part."""
    known = found.hosts
    counts = {
        'Hosts whose caches are unknown': len(cloud.hosts) - len(known),
        'Hosts that take no guests, left out of free space and moves': sum(
            bool(host.unavailable) for host in known
        ),
        'Hosts without cpu_dedicated_set, left out of free space and '
        'moves': sum(
            not (host.unavailable or host.known_map.dedicated)
            for host in known
        ),
        'Hosts whose CCDs are assumed to have one L3 each': sum(
            host.layout.ccd_source is model.CcdSource.ONE_L3_EACH
            for host in known
            if host.layout
        ),
        'Cells that did not answer': len(cloud.unreachable_cells),
    }
    lines = [f'{text}: {count}.' for text, count in counts.items() if count]
    return '\n'.join([*lines, *topologies.advice(cloud)])
