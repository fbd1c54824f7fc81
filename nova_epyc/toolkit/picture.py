# SPDX-License-Identifier: Apache-2.0
"""Draws a host, and the guests on it, as plain text."""

import collections
from collections.abc import Callable, Iterator, Sequence
import dataclasses
import itertools
import string

from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.core.words import count

_FREE, _FENCED, _NOT_DEDICATED, _IN_TWO_GUESTS = '.+-!'
_OWNED, _FULL, _BROKEN = '#=:'
STRIP_LEGEND = (
    f'A sign for each CCX: {_FREE} free  {_OWNED} one guest  {_FULL} full  '
    f'{_BROKEN} has stranded CPUs  {_NOT_DEDICATED} not dedicated'
)
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


@dataclasses.dataclass(frozen=True)
class Occupant:
    """The name and the CPUs of a guest in a picture."""

    name: str
    pinned: Mask
    fenced: Mask = 0


def summary(host: model.Host) -> str:
    """Return a line that counts a host's sockets, nodes, caches and CPUs."""
    nodes = count(len(host.nodes), 'node')
    if host.generation and host.nps:
        nodes += ' (L3 as NUMA)' if host.nps == 'l3' else f' (NPS{host.nps})'
    counts = (
        count(len(host.sockets), 'socket'),
        nodes,
        count(len(host.ccds), 'CCD'),
        count(len(host.l3_domains), 'CCX'),
        count(len(host.cores), 'core'),
        count(host.cpus.bit_count(), 'CPU'),
    )
    name = f'{host.generation.name.title()}: ' if host.generation else ''
    return name + ', '.join(counts)


def ccd_origin(host: model.Host) -> str:
    """Return a sentence on where a host's grouping into CCDs came from."""
    each = count(len(host.l3_domains) // len(host.ccds), 'CCX')
    return {
        model.CcdSource.OVERRIDE: f'CCDs are from ccx_per_ccd: {each} each.',
        model.CcdSource.DIE_ID: "CCDs are from the kernel's die_id.",
        model.CcdSource.GENERATION: (
            f'CCDs are from the CPU generation: {each} each.'
        ),
        model.CcdSource.ONE_L3_EACH: (
            'CCDs are assumed to be one CCX each: the source does not say.'
        ),
    }[host.ccd_source]


def topology(host: model.Host) -> str:
    """Draw sockets, nodes and CCDs, with the CPUs of each CCX in brackets."""
    width = max(len(cpuset.to_text(d.cpus)) for d in host.l3_domains)

    def draw(domains: Sequence[model.L3Domain]) -> str:
        boxes = (f'[{cpuset.to_text(domain.cpus)}]' for domain in domains)
        return ' '.join(box.ljust(width + 2) for box in boxes).rstrip()

    lines = [summary(host), ccd_origin(host), '', *_rows(host, draw)]
    lines += [f'{_node(host, n)}, no CPUs' for n in host.nodes if not n.cpus]
    return '\n'.join(lines)


def occupancy(
    host: model.Host,
    guests: Sequence[Occupant] = (),
    dedicated: Mask | None = None,
    *,
    legend: bool = True,
) -> str:
    """Draw a host's guests: a character for each CPU, by core and CCX.

    :param dedicated: The CPUs that guests may be pinned to; all by default.
    """
    not_dedicated = 0 if dedicated is None else host.cpus & ~dedicated
    marks = dict.fromkeys(cpuset.members(not_dedicated), _NOT_DEDICATED)
    key = []
    taken = 0
    width = max((len(guest.name) for guest in guests), default=0)
    for guest, letter in zip(guests, itertools.cycle(_LETTERS)):
        own = guest.pinned | guest.fenced
        marks.update(dict.fromkeys(cpuset.members(guest.fenced), _FENCED))
        marks.update(dict.fromkeys(cpuset.members(guest.pinned), letter))
        marks.update(
            dict.fromkeys(cpuset.members(own & taken), _IN_TWO_GUESTS)
        )
        taken |= own
        line = f'{letter} {guest.name:{width}}  {cpuset.to_text(guest.pinned)}'
        if guest.fenced:
            line += f'  fences {cpuset.to_text(guest.fenced)}'
        key.append(line)

    cores = collections.defaultdict(list)
    for core in host.cores:
        threads = cpuset.members(core)
        cores[host.l3_of[threads[0]]].append(
            ''.join(marks.get(cpu, _FREE) for cpu in threads)
        )
    gap = ' ' if host.threads_per_core > 1 else ''

    def draw(domains: Sequence[model.L3Domain]) -> str:
        boxes = ' '.join(f'[{gap.join(cores[each])}]' for each in domains)
        cpus = cpuset.union(domain.cpus for domain in domains)
        return f'{boxes}  {cpuset.to_text(cpus)}'

    lines = list(_rows(host, draw))
    if legend:
        signs = (
            f'{_FREE} free  {_FENCED} fenced  {_NOT_DEDICATED} not dedicated'
        )
        if _IN_TWO_GUESTS in marks.values():
            signs += f'  {_IN_TWO_GUESTS} in two guests'
        lines += ['', *key, signs]
    return '\n'.join(lines)


def strip(
    host: model.Host, owners: Sequence[Mask], dedicated: Mask, free: Mask
) -> str:
    """Draw a host as a character for each CCX, with spaces between nodes.

    :param owners: What each guest pins and fences.
    """

    def sign(domain: model.L3Domain) -> str:
        cpus = domain.cpus
        if not cpus & dedicated:
            return _NOT_DEDICATED
        if cpus & free:
            whole = len(domain.nodes) == 1 and not cpus & ~free
            return _FREE if whole else _BROKEN
        return _OWNED if any(not cpus & ~own for own in owners) else _FULL

    by_node = itertools.groupby(_in_order(host), lambda d: d.nodes)
    return ' '.join(''.join(map(sign, domains)) for _, domains in by_node)


def omp_places(host: model.Host) -> str:
    """Return a value for ``OMP_PLACES`` with a place for each L3 domain."""

    def place(domain: model.L3Domain) -> str:
        return ','.join(
            f'{first}:{last - first + 1}' if last > first else str(first)
            for first, last in cpuset.runs(domain.cpus)
        )

    return ','.join(f'{{{place(domain)}}}' for domain in host.l3_domains)


def _in_order(host: model.Host) -> list[model.L3Domain]:
    return sorted(host.l3_domains, key=lambda d: (d.socket, d.nodes, d.ccd))


def _rows(
    host: model.Host, draw: Callable[[Sequence[model.L3Domain]], str]
) -> Iterator[str]:
    digits = len(str(len(host.ccds) - 1))
    ordered = _in_order(host)
    for socket, in_socket in itertools.groupby(ordered, lambda d: d.socket):
        yield f'socket {socket}'
        for ids, in_node in itertools.groupby(in_socket, lambda d: d.nodes):
            yield '  ' + ' and '.join(
                _node(host, host.node_by_id[n]) for n in ids
            )
            for ccd, domains in itertools.groupby(in_node, lambda d: d.ccd):
                yield f'    CCD {ccd:{digits}}  {draw(list(domains))}'


def _node(host: model.Host, node: model.Node) -> str:
    if not any(each.memory_kib for each in host.nodes):
        return f'node {node.id}'
    if not node.memory_kib:
        return f'node {node.id} (no memory)'
    return f'node {node.id} ({node.memory_kib / (1 << 20):.0f} GiB)'
