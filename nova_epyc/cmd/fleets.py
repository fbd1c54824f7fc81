# SPDX-License-Identifier: Apache-2.0
"""``--fleet``: so many hosts of one kind, with settings of their own."""

import argparse
from collections.abc import Sequence
import copy
import dataclasses
import re
from typing import NamedTuple, NoReturn

from nova_epyc import errors
from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.cmd import hosts
from nova_epyc.core import words
from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.stock.placement import DEFAULT_CPU_RATIO
from nova_epyc.toolkit.advice import preparation
from nova_epyc.toolkit.advice.roles import Role
from nova_epyc.toolkit.simulation import fleet

DEFAULT = '20:2x7742'
HELP = (
    f'so many idle hosts (default: {DEFAULT}); can be repeated. SOURCE is '
    f'{hosts.SOURCE_HELP}. Any host option below can follow, for these hosts '
    f'alone: 10:2x7763,memory=1024,role=mixed'
)

# A value may hold commas, as a cpulist does.
_BETWEEN = re.compile(r',\s*(?=[A-Za-z-][\w-]*\s*=)')


class HostGroup(NamedTuple):
    size: int
    source: str
    empty: Ledger

    def describe(self) -> str:
        capacity = self.empty.provider_tree.capacity
        memory, huge = preparation.memory_gib(self.empty)
        return (
            f'{self.size} x {self.source}: '
            f'{words.count(capacity(needs.PCPU), "dedicated CPU")}, '
            f'{words.count(capacity(needs.VCPU), "shared vCPU")}, '
            f'{memory:.0f} GiB ({huge:.0f} in huge pages)'
            + (
                ', packing NUMA nodes'
                if self.empty.host_map.pack_nodes
                else ''
            )
        )


class _Settings(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        add_options(self)

    def error(self, message: str) -> NoReturn:
        raise errors.InputError(message)


def add_options(parser: argparse.ArgumentParser) -> None:
    hosts.add_options(parser)
    hosts.add_preparation(parser)
    hosts.add_numa_strategy(parser)
    group = parser.add_argument_group('hosts for shared guests')
    arguments.add_role(
        group, 'take the CPU sets from `host advise --role` (default: pinned)'
    )
    group.add_argument(
        '--cpu-shared-set',
        metavar='CPUS',
        help='without --cpu-dedicated-set, no CPU is dedicated',
    )
    group.add_argument(
        '--cpu-allocation-ratio',
        type=base.decimal(0.01, 1000),
        metavar='N',
        help=f'vCPUs for each shared CPU (default: {DEFAULT_CPU_RATIO:g})',
    )


def option_names() -> list[str]:
    """Return the names of the host options that have no default."""
    defaults = vars(_Settings().parse_args([]))
    return [name for name, value in defaults.items() if value is None]


def counted(text: str) -> tuple[int | None, str]:
    """Split ``COUNT:REST`` into the count, or None, and the rest."""
    match = re.fullmatch(r'([0-9]{1,9}):(.+)', text)
    return (int(match[1]), match[2]) if match else (None, text)


def groups(
    args: argparse.Namespace, requests: Sequence[Request]
) -> list[HostGroup]:
    found: list[HostGroup] = []
    for text in args.fleet or [DEFAULT]:
        size, rest = counted(text)
        if not size or size + sum(g.size for g in found) > fleet.MOST_HOSTS:
            raise errors.InputError(
                f'--fleet {text[:40]!r} must be COUNT:SOURCE, such as '
                f'{DEFAULT}, with 1 to {fleet.MOST_HOSTS} hosts in all'
            )
        source, *pairs = _BETWEEN.split(rest)
        with base.about(f'--fleet {size}:{source}'):
            own = _overridden(args, pairs)
        host, _ = hosts.load(source, own)
        with base.about(f'--fleet {size}:{source}'):
            empty = preparation.prepare(host, _settings(own), requests)
        empty = hosts.with_numa_strategy(empty, own)
        found.append(HostGroup(size, source, empty))
    return found


def _overridden(
    args: argparse.Namespace, pairs: Sequence[str]
) -> argparse.Namespace:
    parser, given = _Settings(), {}
    # --smt takes no value; a part's :nosmt says the same.
    known = vars(parser.parse_args([])).keys() - {'smt'}
    for pair in pairs:
        key, _, value = (part.strip() for part in pair.partition('='))
        name = key.lstrip('-').replace('-', '_')
        if name not in known:
            raise errors.InputError(
                f'{key} is not one of '
                + ', '.join(sorted(known)).replace('_', '-')
            )
        if name in given:
            raise errors.InputError(f'{key} is given twice')
        given[name] = f'--{name.replace("_", "-")}={value}'
    own = copy.copy(args)
    if given.keys() & {'role', 'cpu_dedicated_set', 'cpu_shared_set'}:
        # These three say one thing, so they are overridden together.
        own.role = own.cpu_dedicated_set = own.cpu_shared_set = None
    return parser.parse_args(list(given.values()), own)


def _settings(args: argparse.Namespace) -> preparation.HostSettings:
    shared = None
    if args.cpu_shared_set is not None:
        shared = base.cpulist('--cpu-shared-set', args.cpu_shared_set)
    return dataclasses.replace(
        hosts.settings(args),
        shared=shared,
        role=Role(args.role or Role.PINNED),
        cpu_ratio=args.cpu_allocation_ratio,
    )
