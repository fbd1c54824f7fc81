# SPDX-License-Identifier: Apache-2.0
"""The arguments that name one host, and those that prepare it for guests."""

import argparse
from collections.abc import Sequence
import dataclasses
import os
import re

from nova_epyc import errors
from nova_epyc.cmd import base
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology import builder
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import model
from nova_epyc.toolkit.advice import preparation
from nova_epyc.toolkit.readers import parts
from nova_epyc.toolkit.readers import sources
from nova_epyc.toolkit.readers import trees

SOURCE_HELP = (
    'a part such as 2x7742 or 2x7763:nps4:nosmt; a libvirt URI; a file from '
    'virsh capabilities, lstopo or lscpu -e, -p or -J -e; a copy of /sys, or '
    'its tar archive; or - for standard input'
)
THIS_MACHINE = '/'

_SUFFIX = re.compile(r'nps([0124])|(l3numa)|(nosmt)')


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'source',
        nargs='?',
        default=THIS_MACHINE,
        metavar='SOURCE',
        help=f'{SOURCE_HELP} (default: this machine)',
    )
    add_options(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group('host')
    group.add_argument(
        '--nps',
        choices=parts.NPS_MODES,
        help="a named part's NUMA nodes per socket; l3 is one for each L3",
    )
    group.add_argument(
        '--smt',
        action=argparse.BooleanOptionalAction,
        help='whether a named part has two threads per core, as by default',
    )
    group.add_argument(
        '--generation',
        choices=list(generations.BY_NAME),
        help='the CPU generation, for a source that does not name it',
    )
    group.add_argument(
        '--ccx-per-ccd',
        type=base.number(1),
        metavar='N',
        help='group so many L3 domains into each CCD',
    )


def add_memory(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group('host memory')
    group.add_argument(
        '--memory',
        type=base.number(1),
        metavar='GIB',
        help=f"the host's memory (default: the source's, or "
        f'{preparation.ASSUMED_GIB})',
    )
    group.add_argument(
        '--huge-pages',
        type=base.number(0),
        metavar='N',
        help='the number of 1 GiB pages on the whole host',
    )


def add_preparation(parser: argparse.ArgumentParser) -> None:
    add_memory(parser)
    group = parser.add_argument_group("the host's nova.conf")
    group.add_argument(
        '--cpu-dedicated-set',
        metavar='CPUS',
        help='the rest are shared (default: as from `host advise`)',
    )
    group.add_argument(
        '--max-die-cores',
        type=base.number(1),
        metavar='N',
        help='[epyc] max_die_cores',
    )
    group.add_argument(
        '--machine-type',
        default='pc',
        metavar='TYPE',
        help='for images that name none (default: %(default)s)',
    )


def add_numa_strategy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--numa-strategy',
        choices=('spread', 'pack'),
        help='of equally good NUMA nodes, take the emptiest or the fullest; '
        'pack is [compute] packing_host_numa_cells_allocation_strategy '
        '(default: spread, as in Nova)',
    )


def with_numa_strategy(empty: Ledger, args: argparse.Namespace) -> Ledger:
    """Return an idle host's ledger with ``--numa-strategy`` applied."""
    pack = args.numa_strategy == 'pack'
    host_map = dataclasses.replace(empty.host_map, pack_nodes=pack)
    return dataclasses.replace(empty, allocator=Allocator(host_map))


def load(
    source: str, args: argparse.Namespace, *, needs_l3: bool = True
) -> tuple[model.Host, trees.Tree | None]:
    """Read a source's host, and its tree of files if it has one."""
    with base.about('this machine' if source == THIS_MACHINE else source):
        tree = None
        name, *suffixes = source.split(':')
        if parts.NAME.fullmatch(name) and not os.path.exists(source):
            host = _part(name, suffixes, args)
        elif args.nps or args.smt is not None:
            raise errors.InputError('--nps and --smt are for a named part')
        else:
            host, tree = sources.load(source)
        if needs_l3 and not host.l3_domains:
            raise errors.TopologyError(
                f'says nothing of which CPUs share an L3 cache; on a host '
                f'that has one, capture {sources.CAPTURE} instead'
            )
        if args.generation or args.ccx_per_ccd:
            generation = generations.BY_NAME.get(args.generation)
            host = builder.regroup(host, generation, args.ccx_per_ccd)
        return host, tree


def _part(
    name: str, suffixes: Sequence[str], args: argparse.Namespace
) -> model.Host:
    nps, smt = args.nps, args.smt is not False
    for suffix in suffixes:
        match = _SUFFIX.fullmatch(suffix.lower())
        if not match:
            raise errors.InputError(
                f'{suffix!r} is not one of nps0, nps1, nps2, nps4, l3numa and '
                f'nosmt'
            )
        nps = match[1] or (match[2] and 'l3') or nps
        smt = smt and not match[3]
    # A part number says nothing of memory.
    return parts.named(name, nps=nps, smt=smt, memory_gib=0)


def with_memory(host: model.Host, args: argparse.Namespace) -> model.Host:
    return preparation.with_memory(host, args.memory)


def settings(args: argparse.Namespace) -> preparation.HostSettings:
    """Read the options of ``add_preparation``."""
    dedicated = None
    if args.cpu_dedicated_set is not None:
        dedicated = base.cpulist('--cpu-dedicated-set', args.cpu_dedicated_set)
    return preparation.HostSettings(
        args.memory,
        args.huge_pages,
        dedicated,
        max_die_cores=args.max_die_cores,
        machine_type=args.machine_type,
    )


def prepare(
    host: model.Host,
    args: argparse.Namespace,
    requests: Sequence[Request],
) -> Ledger:
    return preparation.prepare(host, settings(args), requests)


def describe(empty: Ledger) -> str:
    """Describe the CPUs and memory of a host from ``prepare``."""
    memory, huge = preparation.memory_gib(empty)
    return (
        f'Dedicated CPUs {cpuset.to_text(empty.dedicated)}; {memory:.0f} '
        f'GiB of memory, {huge:.0f} of them in huge pages.'
    )
