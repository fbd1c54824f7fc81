# SPDX-License-Identifier: Apache-2.0
"""``--topology GLOB=SOURCE``, and the advice for hosts that need it."""

import argparse
from collections.abc import Iterable, Sequence
import os
import shlex

from nova_epyc import errors
from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.cmd import hosts
from nova_epyc.core import words
from nova_epyc.toolkit import escaping
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import stock_hosts


def add_argument(parser: arguments.Parser) -> None:
    arguments.add_repeated(
        parser,
        '--topology',
        'the caches of the hosts that match GLOB and run the stock driver; '
        'SOURCE is anything that `nova-epyc topology` reads',
        metavar='GLOB=SOURCE',
    )
    parser.set_defaults(given_topologies=None)


def read(args: argparse.Namespace) -> Sequence[stock_hosts.GivenTopology]:
    """Return the topologies that the options give."""
    # Read once, since a source can be a pipe and --apply reads a cloud often.
    if args.given_topologies is None:
        with base.about('--topology'):
            args.given_topologies = list(map(_read_one, args.topology))
    return list(args.given_topologies)


def _read_one(text: str) -> stock_hosts.GivenTopology:
    pattern, _, source = (part.strip() for part in text.partition('='))
    if not (pattern and source):
        raise errors.InputError(
            f"{text[:60]!r} is not GLOB=SOURCE, such as 'milan-*=caps.xml'"
        )
    no_options = argparse.ArgumentParser()
    hosts.add_options(no_options)
    # The shell leaves a ~ alone inside quotes.
    layout, _ = hosts.load(
        os.path.expanduser(source), no_options.parse_args([])
    )
    return stock_hosts.GivenTopology(pattern, source, layout)


def apply(
    cloud: inventory.CloudSnapshot,
    given: Sequence[stock_hosts.GivenTopology],
) -> inventory.CloudSnapshot:
    with base.about('--topology'):
        return stock_hosts.with_topologies(cloud, given)


def advice(cloud: inventory.CloudSnapshot) -> list[str]:
    """Return lines on how to capture each kind of host that is unknown."""
    kinds = stock_hosts.kinds_without_topology(cloud.hosts)
    lines, options = [], []
    for kind in kinds:
        first = kind.hosts[0]
        path = f'{first}.xml'
        lines += [
            f'  {words.count(len(kind.hosts), "host")}: {kind.description}',
            f'    ssh {shlex.quote(first)} virsh -r -c qemu:///system '
            f'capabilities > {shlex.quote(path)}',
        ]
        options.append(f'  --topology {shlex.quote(f"{kind.pattern}={path}")}')
    if kinds:
        lines = ['Capture one host of each kind:', *lines]
        lines += ['Then add to the command:', *options]
    return list(map(escaping.for_terminal, lines))


def footnote(
    cloud: inventory.CloudSnapshot,
    shown: Iterable[inventory.ComputeNode],
    *notes: str,
) -> str:
    """Return a report's last paragraph, if some hosts' caches are unknown."""
    unknown = sum(host.caches_unknown for host in shown)
    if not unknown:
        return ''
    said = f'The L3 domains of {words.count(unknown, "host")} are unknown (?).'
    return '\n'.join(['', '', said, *notes, *advice(cloud)])
