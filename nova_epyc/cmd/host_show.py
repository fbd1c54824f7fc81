# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc host show``."""

import argparse
from collections.abc import Sequence

from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.cmd import topologies
from nova_epyc.core import words
from nova_epyc.toolkit import escaping
from nova_epyc.toolkit import picture
from nova_epyc.toolkit.cloud import alignment
from nova_epyc.toolkit.cloud import capacity
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import names

_NO_MAP = 'publishes no L3 domains'
#: The columns that need a host's L3 domains.
_CACHE_COLUMNS = ('misaligned', 'free_ccds', 'free_ccxs', 'stranded')


class HostShow(base.Lister):
    """Draw live hosts with their guests: a map, or a strip for each."""

    COLUMNS = (
        'host',
        'guests',
        'misaligned',
        'free_ccds',
        'free_ccxs',
        'stranded',
        'strip',
        'unavailable',
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            'hosts',
            nargs='*',
            metavar='HOST',
            help='a compute host to map (default: a strip for every host)',
        )
        parser.add_argument(
            '--strips',
            action='store_true',
            help='draw strips for the named hosts too',
        )
        clouds.add_arguments(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        cloud = clouds.load(self, args)
        hosts = clouds.hosts(cloud, args.hosts)
        rows = [_row(host) for host in self.progress(hosts)]
        if args.strips or not args.hosts:
            text = _strips(rows)
        else:
            text = '\n\n'.join(map(_map, hosts, rows))
        return base.Report(text + topologies.footnote(cloud, hosts), rows)


def _row(host: inventory.ComputeNode) -> base.Row:
    usage, layout = capacity.of_host(host, {}), host.layout
    strip = None
    if layout:
        owners = [guest.assignment.owned for guest in host.guests]
        ledger = host.ledger
        strip = picture.strip(layout, owners, ledger.dedicated, ledger.free)
    return {
        'host': host.name,
        'guests': usage.guests,
        'misaligned': len(alignment.misaligned(host)),
        'free_ccds': usage.free_ccds,
        'free_ccxs': usage.free_ccxs,
        'stranded': usage.stranded,
        'strip': strip,
        'unavailable': host.unavailable,
    } | dict.fromkeys(_CACHE_COLUMNS if host.caches_unknown else ())


def _strips(rows: Sequence[base.Row]) -> str:
    titles = 'host', 'guests', 'misaligned', 'CCDs', 'CCXs', 'stranded', '', ''
    table = [
        list(
            {
                **row,
                **{k: base.UNKNOWN for k in _CACHE_COLUMNS if row[k] is None},
                'strip': row['strip'] or _NO_MAP,
                'unavailable': row['unavailable'] or '',
            }.values()
        )
        for row in rows
    ]
    return f'{base.columns([titles, *table])}\n\n{picture.STRIP_LEGEND}'


def _map(host: inventory.ComputeNode, row: base.Row) -> str:
    layout, name = host.layout, escaping.for_terminal(host.name)
    if not layout:
        guests = words.count(row['guests'], 'guest')
        return f'{name} {_NO_MAP}. It has {guests}.'
    misaligned = alignment.misaligned(host)
    occupants = [
        picture.Occupant(
            f'{names.server_title(guest)} '
            + escaping.for_terminal(guest.flavor.name)
            + ' (misaligned)' * (guest in misaligned)
            + f' (move {guest.move})' * bool(guest.move),
            guest.assignment.pinned,
            guest.assignment.fence,
        )
        for guest in host.guests
        if guest.assignment.owned
    ]
    lines = [
        f'{name}: {picture.summary(layout)}',
        picture.occupancy(layout, occupants, host.ledger.dedicated),
        f'Free: {words.count(row["free_ccds"], "CCD")}, '
        f'{words.count(row["free_ccxs"], "CCX")}. '
        f'Stranded: {words.count(row["stranded"], "CPU")}.',
    ]
    if floating := sum(guest.floating for guest in host.guests):
        lines.append(f'On shared CPUs: {words.count(floating, "vCPU")}.')
    if host.map_text is None:
        lines.append('It runs the stock driver; --topology gave its caches.')
    if host.unavailable:
        lines.append(f'It takes no guests: {host.unavailable}.')
    return '\n'.join(lines)
