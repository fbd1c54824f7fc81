# SPDX-License-Identifier: Apache-2.0
"""Chooses the CPUs and the memory that a host keeps for itself."""

from collections.abc import Collection, Mapping, Sequence
import enum
import math
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask

GIB_IN_KIB = 1024 * 1024
#: The least and the most of its memory that a host keeps, as fractions.
LEAST_KEPT, MOST_KEPT = 0.05, 0.10


class Keep(enum.StrEnum):
    CCX_PER_SOCKET = 'ccx-per-socket'
    CORE_PER_SOCKET = 'core-per-socket'
    CORE_PER_NODE = 'core-per-node'


class Cpus(NamedTuple):
    #: The CPUs for the host's own work.
    kept: Mask
    #: The whole cores that a program other than Nova uses.
    taken: Mask
    dedicated: Mask
    #: The CPUs for threads that are not pinned. On a pinned host, the kept
    #: CPUs.
    shared: Mask


class Cost(NamedTuple):
    """The numbers of CCDs and CCXs that no guest can own."""

    ccds: int
    ccxs: int


def cost(host: model.Host, dedicated: Mask) -> Cost:
    return Cost(
        sum(bool(ccd & ~dedicated) for ccd in host.ccds),
        sum(bool(domain.cpus & ~dedicated) for domain in host.l3_domains),
    )


def whole_cores(host: model.Host, cpus: Mask) -> Mask:
    """Return the given CPUs together with their siblings."""
    if unknown := cpus & ~host.cpus & ~host.offline:
        raise errors.InputError(
            f'this host has no CPUs {cpuset.to_text(unknown)}'
        )
    return cpus | cpuset.union(core for core in host.cores if core & cpus)


def node_regions(host: model.Host) -> list[Mask]:
    """Return the CPUs of each node, split by socket where a node spans two."""
    return [
        both
        for node in host.nodes
        for socket in host.sockets
        if (both := node.cpus & socket.cpus)
    ]


def cpus(
    host: model.Host,
    keep: Keep = Keep.CCX_PER_SOCKET,
    taken: Mask = 0,
    io_nodes: Collection[int] = (),
) -> Cpus:
    """Divide a pinned host's CPUs so that the fewest CCDs and CCXs break.

    :param taken: CPUs that another program uses, such as DPDK. Their siblings
        stay idle, since a guest there would slow a polling thread.
    :param io_nodes: Nodes with I/O devices. The host keeps a core on each.
    """
    for node in io_nodes:
        if node not in host.node_by_id:
            raise errors.InputError(f'this host has no node {node}')
    taken = whole_cores(host, taken)
    near_io = cpuset.union(host.node_by_id[node].cpus for node in io_nodes)
    kept = 0

    def spare_cores(region: Mask) -> Sequence[Mask]:
        """Return the free cores of a region's best L3 domain to break."""
        used = taken | kept
        offered = [d for d in host.l3_domains if d.cpus & region & ~used]
        best = min(
            offered,
            key=lambda domain: (
                bool(near_io & region) and not domain.cpus & near_io,
                not domain.cpus & used,
                not host.ccds[domain.ccd] & used,
            ),
            default=None,
        )
        room = best.cpus & region & ~used if best else 0
        return [core for core in host.cores if core & room]

    if keep is not Keep.CORE_PER_NODE:
        for socket in host.sockets:
            cores = spare_cores(socket.cpus)
            domains = sum(d.socket == socket.id for d in host.l3_domains)
            # One domain of two or three is too much to give up.
            whole = keep is Keep.CCX_PER_SOCKET and domains >= 4
            kept |= cpuset.union(cores if whole else cores[:1])
    for each in node_regions(host):
        wanted = keep is Keep.CORE_PER_NODE or each & near_io
        if wanted and not each & kept:
            kept |= cpuset.union(spare_cores(each)[:1])

    dedicated = host.cpus & ~kept & ~taken
    if not kept or not dedicated:
        raise errors.InputError(
            'this host has too few free cores for both itself and guests'
        )
    return Cpus(kept, taken, dedicated, shared=kept)


def huge_pages(
    host: model.Host, total: int | None = None, near: Mask = 0
) -> Mapping[int, int]:
    """Return the number of 1 GiB pages for each node with memory.

    :param total: The number on the whole host. By default, pages take all the
        memory that the host need not keep.
    :param near: Put that total only on the nodes of these CPUs.
    """
    pages = {node.id: 0 for node in host.nodes if node.memory_kib}
    # No guest has a cell on a node without CPUs, such as one of CXL memory.
    sizes = {
        node.id: node.memory_kib / GIB_IN_KIB
        for node in host.nodes
        if node.memory_kib and node.cpus
    }
    if total is None:
        return pages | {
            node: min(
                math.ceil(size * (1 - MOST_KEPT)),
                math.floor(size * (1 - LEAST_KEPT)),
            )
            for node, size in sizes.items()
        }
    nodes = [n for n in sizes if host.node_by_id[n].cpus & near] or list(sizes)
    # The kernel gives a page to each node in turn.
    each, extra = divmod(total, len(nodes) or 1)
    pages.update((node, each + (i < extra)) for i, node in enumerate(nodes))
    for node, count in pages.items():
        if count > sizes.get(node, 0):
            raise errors.InputError(
                f'{total} huge pages of 1 GiB do not fit: node {node} would '
                f'get {count}, and has {sizes[node]:.0f} GiB'
            )
    return pages


def memory_near_cpus_mib(host: model.Host) -> int:
    """Return the memory of the nodes that have CPUs."""
    return sum(node.memory_kib for node in host.nodes if node.cpus) // 1024


def memory_mib(host: model.Host) -> int:
    return sum(node.memory_kib for node in host.nodes) // 1024


def mostly_huge(host: model.Host, huge_mib: int) -> bool:
    """Return whether huge pages take over three quarters of the memory."""
    return huge_mib > memory_mib(host) * 3 // 4
