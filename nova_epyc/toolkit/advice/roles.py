# SPDX-License-Identifier: Apache-2.0
"""Divides a host's CPUs and memory between pinned and shared guests."""

from collections.abc import Collection, Iterator, Mapping
import enum

from nova_epyc import errors
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.advice import reservation

SHARED_PERCENT = 50


class Role(enum.StrEnum):
    PINNED = 'pinned'
    SHARED = 'shared'
    MIXED = 'mixed'


def of(host: model.Host, dedicated: Mask, shared: Mask) -> Role:
    """Return the role that a host's CPU sets give it."""
    if not dedicated:
        return Role.SHARED
    # A pinned host shares only what it keeps: at most a CCX on each socket,
    # and a core on each other node.
    ccx = max((d.cpus.bit_count() for d in host.l3_domains), default=0)
    others = len(reservation.node_regions(host)) - len(host.sockets)
    most = len(host.sockets) * ccx + others * host.threads_per_core
    return Role.MIXED if shared.bit_count() > most else Role.PINNED


def cpus(
    host: model.Host,
    role: Role,
    *,
    keep: reservation.Keep | None = None,
    taken: Mask = 0,
    io_nodes: Collection[int] = (),
    shared_percent: int = SHARED_PERCENT,
) -> reservation.Cpus:
    """Give each CPU to the host, to shared guests or to pinned guests."""
    if role is Role.PINNED:
        keep = keep or reservation.Keep.CCX_PER_SOCKET
        return reservation.cpus(host, keep, taken, io_nodes)
    # The host's own work can also run on shared CPUs, so it keeps less.
    keep = keep or reservation.Keep.CORE_PER_SOCKET
    kept, taken, free, _ = reservation.cpus(host, keep, taken, io_nodes)
    if role is Role.SHARED:
        return reservation.Cpus(kept, taken, dedicated=0, shared=free)

    shared = 0
    for ccds in _groups_to_split(host):
        # No pinned guest could own a CCD that is broken already.
        ccds.sort(key=lambda ccd: (not ccd & kept, not ccd & taken))
        offered = [ccd & free for ccd in ccds if ccd & free]
        shared |= _nearest_share(offered, shared_percent)
    if not shared or shared == free:
        raise errors.InputError(
            'this host has too few free CCDs for both shared and pinned guests'
        )
    return reservation.Cpus(kept, taken, free & ~shared, shared)


def _groups_to_split(host: model.Host) -> Iterator[list[Mask]]:
    """Yield the CCDs of each node, or of a socket with very small nodes."""
    for socket in host.sockets:
        ccds = [ccd for ccd in host.ccds if ccd & socket.cpus]
        by_node = [
            [ccd for ccd in ccds if not ccd & ~node.cpus]
            for node in host.nodes
            if node.cpus & socket.cpus
        ]
        whole = sum(map(len, by_node)) == len(ccds)
        yield from by_node if whole and min(map(len, by_node)) > 1 else [ccds]


def _nearest_share(ccds: list[Mask], percent: int) -> Mask:
    """Return the CPUs of the first few CCDs that come nearest a percentage.

    The result is never none or all of the CCDs, unless there is only one.
    """
    wanted = cpuset.union(ccds).bit_count() * percent / 100
    counts = range(1, len(ccds)) or (0, 1)
    return min(
        (cpuset.union(ccds[:count]) for count in counts),
        key=lambda shared: abs(shared.bit_count() - wanted),
    )


def huge_pages(
    host: model.Host, role: Role, dedicated: Mask, shared: Mask
) -> Mapping[int, int]:
    """Return each node's 1 GiB pages: the pinned guests' share of memory."""
    most = reservation.huge_pages(host)
    if role is Role.PINNED:
        return most
    pages = {}
    for node, count in most.items():
        inside = host.node_by_id[node].cpus
        guests = (inside & (dedicated | shared)).bit_count()
        pages[node] = count * (inside & dedicated).bit_count() // (guests or 1)
    return pages
