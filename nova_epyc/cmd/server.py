# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc server list`` and ``server show``."""

import argparse
from collections.abc import Mapping, Sequence
import logging
from typing import Any

from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.cmd import topologies
from nova_epyc.core import words
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import names
from nova_epyc.toolkit.cloud import servers

LOG = logging.getLogger(__name__)

#: The keys that a list shows as text, and their titles.
_TITLES = {
    'id': 'id',
    'host': 'host',
    'project': 'project',
    'flavor': 'flavor',
    'pinned': 'pinned',
    'fenced': 'fenced',
    'l3_domains': 'L3s',
    'fewest_l3_domains': 'fewest',
    'broken_l3_domains': 'broken',
}
#: The keys that need the L3 domains of the guest's host.
_CACHE_KEYS = (
    'ccds',
    'l3_domains',
    'fewest_l3_domains',
    'aligned',
    'broken_l3_domains',
    'neighbours',
    'l3_cpus',
    'undedicated_l3_cpus',
)


class ServerList(base.Lister):
    """List the guests that are on hosts, with their CPUs and L3 domains."""

    COLUMNS = (*_TITLES, 'cpus', 'neighbours', 'name', 'project_name')

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        arguments.add_repeated(
            parser, '--host', "list this compute host's guests alone"
        )
        parser.add_argument(
            '--project',
            help="list this project's guests alone; a name or an id",
        )
        kind = parser.add_mutually_exclusive_group()
        kind.add_argument(
            '--misaligned',
            action='store_true',
            help='list the hw:l3_pinning=auto guests that are not aligned',
        )
        kind.add_argument(
            '--fragmenting',
            action='store_true',
            help='list the plain pinned guests that break L3 domains, worst '
            'first',
        )
        clouds.add_credentials(parser)
        clouds.add_arguments(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        cloud = clouds.with_project_names(clouds.load(self, args), args)
        project = None
        if args.project is not None:
            project = names.project_id(cloud, args.project)
        found = [
            each
            for host in self.progress(clouds.hosts(cloud, args.host))
            for each in servers.of_host(host)
            if project in (None, each.guest.project)
        ]
        unknown = {e.host.name: e.host for e in found if e.host and e.unknown}
        if unknown and (args.misaligned or args.fragmenting):
            LOG.warning(
                'Leaving out the guests of %s with unknown L3 domains',
                words.count(len(unknown), 'host'),
            )
        if args.misaligned:
            found = [each for each in found if each.misaligned]
        if args.fragmenting:
            found = [
                each
                for each in found
                if each.broken and not each.guest.flavor.spec.pins_l3
            ]
            found.sort(key=lambda each: (-each.broken, each.guest.pinned))
        rows = [_row(cloud, each, {}) for each in found]
        text = _list_text(found, rows)
        footnote = topologies.footnote(cloud, unknown.values())
        return base.Report(text + footnote, rows)


class ServerShow(base.Lister):
    """Show a guest's pins, fence and shape, and who shares its L3 domains."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument('server', metavar='SERVER', help='its name or id')
        clouds.add_credentials(parser)
        clouds.add_arguments(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        cloud = clouds.with_project_names(clouds.load(self, args), args)
        found = servers.of_server(cloud, names.server_id(cloud, args.server))
        rows = [_row(cloud, each, _details(each)) for each in found]
        labels = {
            guest.id: names.server_label(guest)
            for each in found
            if each.host
            for guest in each.host.guests
        }
        text = '\n\n'.join(
            _show_text(each, row, labels)
            for each, row in zip(found, rows, strict=True)
        )
        unknown = [each.host for each in found if each.host and each.unknown]
        return base.Report(text + topologies.footnote(cloud, unknown), rows)


def _row(
    cloud: inventory.CloudSnapshot, each: servers.Footprint, more: base.Row
) -> dict[str, Any]:
    guest, alignment = each.guest, each.alignment
    held, level = guest.assignment, guest.flavor.spec.level
    unknown = None if held.pinned else 0
    row = {
        'id': guest.id,
        'host': each.host and each.host.name,
        'project': guest.project,
        'flavor': guest.flavor.name,
        'state': guest.state,
        'move': guest.move and str(guest.move),
        'l3_pinning': level and str(level),
        'vcpus': guest.flavor.vcpus,
        'pinned': guest.pinned,
        'fenced': held.fenced,
        'cpus': cpuset.to_text(held.pinned),
        'fence': cpuset.to_text(held.fence),
        'nodes': held.nodes,
        'ccds': sorted({domain.ccd for domain in each.domains}),
        'l3_domains': alignment.l3_domains if alignment else unknown,
        'fewest_l3_domains': alignment.fewest_l3_domains
        if alignment
        else unknown,
        'aligned': alignment and alignment.aligned,
        'broken_l3_domains': each.broken,
        'shape': _shape(guest),
        'neighbours': list(each.neighbours),
        'taken_at': cloud.taken_at,
        **more,
        'name': guest.name or None,
        'project_name': cloud.project_names.get(guest.project),
    }
    if each.unknown:
        row |= {key: None for key in _CACHE_KEYS if key in row}
    return row


def _shape(guest: inventory.Guest) -> str | None:
    if not guest.shape:
        return None
    cores, threads = guest.shape
    return f'{guest.flavor.vcpus // (cores * threads)}x{cores}x{threads}'


def _details(each: servers.Footprint) -> dict[str, Any]:
    guest = each.guest
    pins = sorted(guest.assignment.pins.items())
    return {
        'pins': [f'{vcpu}:{cpu}' for vcpu, cpu in pins],
        'l3_cpus': [cpuset.to_text(domain.cpus) for domain in each.domains],
        'undedicated_l3_cpus': cpuset.to_text(each.non_dedicated_cpus),
        'cpu_model': guest.cpu_model,
        'pci_devices': len(guest.devices),
    }


def _as_shown(each: servers.Footprint, row: base.Row) -> dict[str, Any]:
    """Return a row with a sign in the place of each unknown value."""
    unknown = [key for key in _CACHE_KEYS if each.unknown and key in row]
    return {**row, **dict.fromkeys(unknown, base.UNKNOWN)}


def _list_text(
    found: Sequence[servers.Footprint], rows: Sequence[base.Row]
) -> str:
    titles = _TITLES
    if any(row['name'] for row in rows):
        titles = {'id': 'id', 'name': 'name'} | titles
    table: list[list[object]] = [[*titles.values(), 'neighbours', '']]
    for each, row in zip(found, map(_as_shown, found, rows), strict=True):
        row['project'] = row['project_name'] or row['project']
        notes = ['misaligned'] * each.misaligned
        notes += [f'move {row["move"]}'] * bool(row['move'])
        table.append(
            [
                *(row[key] for key in titles),
                base.UNKNOWN if each.unknown else len(each.neighbours),
                ', '.join(notes),
            ]
        )
    summary = _summary(found)
    return f'{base.columns(table)}\n\n{summary}' if rows else summary


def _summary(found: Sequence[servers.Footprint]) -> str:
    guests = [each.guest for each in found]
    known = [each.alignment for each in found if each.alignment]
    misaligned: object = sum(each.misaligned for each in known)
    if not known and any(each.unknown for each in found):
        misaligned = base.UNKNOWN
    said = (
        f'{words.count(len({guest.id for guest in guests}), "guest")}: '
        f'{sum(guest.pinned for guest in guests)} CPUs pinned, '
        f'{sum(guest.assignment.fenced for guest in guests)} fenced, '
        f'{misaligned} misaligned.'
    )
    if scattered := sum(bool(each.extra_l3_domains) for each in known):
        said += f' In more L3 domains than they need: {scattered}.'
    return said


def _show_text(
    each: servers.Footprint, row: base.Row, labels: Mapping[str, str]
) -> str:
    """Return a guest's keys and values. ``labels`` names its neighbours."""

    def text(value: object) -> str:
        if isinstance(value, list):
            return ' '.join(map(str, value))
        if isinstance(value, bool):
            return 'yes' if value else 'no'
        return '' if value is None else str(value)

    shown = dict.fromkeys(('id', 'name', 'host', 'project', 'project_name'))
    shown |= _as_shown(each, row)
    if not each.unknown:
        shown['neighbours'] = [labels[uuid] for uuid in each.neighbours]
    return base.columns([[key, text(shown[key]) or None] for key in shown])
