# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc server list`` and ``server show``."""

import argparse
from collections.abc import Sequence
from typing import Any

from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.core import words
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import servers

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


class ServerList(base.Lister):
    """List the guests that are on hosts, with their CPUs and L3 domains."""

    COLUMNS = (*_TITLES, 'cpus', 'neighbours')

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        arguments.add_repeated(
            parser, '--host', "list this compute host's guests alone"
        )
        parser.add_argument(
            '--project',
            metavar='ID',
            help="list this project's guests alone",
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
        clouds.add_arguments(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        cloud = clouds.load(self, args)
        found = [
            each
            for host in self.progress(clouds.hosts(cloud, args.host))
            for each in servers.of_host(host)
            if args.project in (None, each.guest.project)
        ]
        if args.misaligned:
            found = [each for each in found if each.misaligned]
        if args.fragmenting:
            found = [
                each
                for each in found
                if each.broken and not each.guest.flavor.spec.pins_l3
            ]
            found.sort(key=lambda each: (-each.broken, each.guest.pinned))
        rows = [_row(cloud, each) for each in found]
        return base.Report(_list_text(found, rows), rows)


class ServerShow(base.Lister):
    """Show a guest's pins, fence and shape, and who shares its L3 domains."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument('server', metavar='SERVER', help="a server's id")
        clouds.add_arguments(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        cloud = clouds.load(self, args)
        rows = [
            _row(cloud, each) | _details(each)
            for each in servers.of_server(cloud, args.server)
        ]
        return base.Report('\n\n'.join(map(_show_text, rows)), rows)


def _row(
    cloud: inventory.CloudSnapshot, each: servers.Footprint
) -> dict[str, Any]:
    guest, alignment = each.guest, each.alignment
    held, level = guest.assignment, guest.flavor.spec.level
    unknown = None if held.pinned else 0
    return {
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
    }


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


def _list_text(
    found: Sequence[servers.Footprint], rows: Sequence[base.Row]
) -> str:
    table: list[list[object]] = [[*_TITLES.values(), 'neighbours', '']]
    for each, row in zip(found, rows, strict=True):
        notes = ['misaligned'] * each.misaligned
        notes += [f'move {row["move"]}'] * bool(row['move'])
        table.append(
            [
                *(row[key] for key in _TITLES),
                len(row['neighbours']),
                ', '.join(notes),
            ]
        )
    summary = (
        f'{words.count(len({row["id"] for row in rows}), "guest")}: '
        f'{sum(row["pinned"] for row in rows)} CPUs pinned, '
        f'{sum(row["fenced"] for row in rows)} fenced, '
        f'{sum(each.misaligned for each in found)} misaligned.'
    )
    return f'{base.columns(table)}\n\n{summary}' if rows else summary


def _show_text(row: base.Row) -> str:
    def text(value: object) -> str:
        if isinstance(value, list):
            return ' '.join(map(str, value))
        if isinstance(value, bool):
            return 'yes' if value else 'no'
        return '' if value is None else str(value)

    return base.columns([[key, text(row[key]) or None] for key in row])
