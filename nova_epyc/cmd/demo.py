# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc demo``: compares our placement with stock Nova's."""

import argparse
from collections.abc import Iterator, Mapping
import logging
import string
from typing import TYPE_CHECKING
import warnings

from nova_epyc import errors
from nova_epyc.cmd import base
from nova_epyc.core.topology import model
from nova_epyc.toolkit import picture

if TYPE_CHECKING:
    from nova_epyc.testing.demo import Booted

    Run = Mapping[str, Booted]

#: The vCPUs, cells and hw:l3_pinning of each server, in order of creation.
SERVERS = {
    'web-1': (2, 1, 'auto'),
    'web-2': (2, 1, 'auto'),
    'web-3': (4, 1, 'auto'),
    'cache': (6, 1, 'ccx'),
    'proxy': (2, 1, 'auto'),
    'queue': (8, 1, 'ccx'),
    'database': (16, 1, 'ccd'),
    'search': (12, 1, 'ccx'),
    'solver': (32, 2, 'ccd'),
}

_NOTICE = """\
Nova's real API, conductor, scheduler, Placement and compute services run in
this process. The hypervisors are simulated: two hosts of 2 x EPYC 7742. No
guest really runs, so this shows placement and XML, not speed."""
_COLUMN = 41


class Demo(base.Command):
    """Boot guests through real Nova on simulated EPYC hosts."""

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            '--xml',
            nargs='?',
            const='solver',
            choices=SERVERS,
            metavar='SERVER',
            help="print only this server's libvirt XML: one of %(choices)s "
            '(default: %(const)s)',
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> None:
        out = self.app.stdout
        print(_NOTICE, file=self.app.stderr if parsed_args.xml else out)
        out.flush()
        # Nova's own log and its libraries' deprecations would bury the map.
        logging.disable(logging.CRITICAL)
        try:
            with warnings.catch_warnings(record=True):
                text = _demonstrate(parsed_args.xml)
        finally:
            logging.disable(logging.NOTSET)
        print(text, file=out)


def _demonstrate(xml_of: str | None) -> str:
    """Run the demo, and return its maps and table, or one server's XML."""
    try:
        from nova_epyc.testing import demo
    except ModuleNotFoundError as error:
        raise errors.Error(
            f'the demo needs Nova and its test fixtures, and {error.name} is '
            f'missing; install this package with its "demo" extra'
        ) from None
    from nova_epyc.testing import machine

    ours = demo.run(SERVERS, stock=False)
    if xml_of:
        return ours[xml_of].xml.rstrip()
    stock = demo.run(SERVERS, stock=True)
    reference = machine.reference()
    lines = []
    for name in demo.HOSTS:
        lines += ['', f'{name + " with nova-epyc":{_COLUMN}}with stock Nova']
        left, right = (
            _host_picture(reference.host, reference.dedicated, name, run)
            for run in (ours, stock)
        )
        lines += [
            f'{a:{_COLUMN}}{b.strip() if "[" in b else ""}'.rstrip()
            for a, b in zip(left, right, strict=True)
        ]
    lines += [
        '',
        'A bracket is a CCX, and a pair is a core.  '
        '. free  + fenced  - not dedicated',
        '',
        *_table(reference.host, ours, stock),
    ]
    return '\n'.join(lines)


def _host_picture(
    host: model.Host, dedicated: int, name: str, run: 'Run'
) -> list[str]:
    """Draw the guests of one host, as lines of text."""
    # Guests on the other host keep their place, and so their letter.
    guests = [
        each.guest
        if each.host == name
        else picture.Occupant(each.guest.name, 0)
        for each in run.values()
    ]
    text = picture.occupancy(host, guests, dedicated, legend=False)
    return [line[: line.rfind(']') + 1] or line for line in text.splitlines()]


def _table(host: model.Host, ours: 'Run', stock: 'Run') -> Iterator[str]:
    """Yield a row for each server, with the CCXs that it uses and shares."""

    def caches(run: 'Run', name: str) -> str:
        mine = run[name]
        spanned = [
            d.cpus for d in host.l3_domains if d.cpus & mine.guest.pinned
        ]
        shared = sum(
            any(
                other.host == mine.host and other.guest.pinned & cpus
                for other in run.values()
                if other is not mine
            )
            for cpus in spanned
        )
        return f'{len(spanned)} ({shared} shared)'

    row = '{:12}{:>5}  {:15}{:21}{}'.format
    yield row(
        'server', 'vCPUs', 'hw:l3_pinning', 'CCXs with nova-epyc', 'stock Nova'
    )
    for letter, (name, (vcpus, _, level)) in zip(
        string.ascii_uppercase, SERVERS.items(), strict=False
    ):
        yield row(
            f'{letter} {name}',
            vcpus,
            level,
            caches(ours, name),
            caches(stock, name),
        )
