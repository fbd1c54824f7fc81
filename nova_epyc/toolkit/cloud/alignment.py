# SPDX-License-Identifier: Apache-2.0
"""Compares the L3 domains of a pinned guest with the fewest that it needs."""

from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.allocation import planning
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.guest import shapes
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from nova_epyc.toolkit.cloud import inventory


class Alignment(NamedTuple):
    #: How many L3 domains the guest's pinned vCPUs are in.
    l3_domains: int
    #: How many L3 domains the guest would need on the same host, if empty.
    fewest_l3_domains: int
    #: Whether the guest owns all of each L3 domain that it is in.
    owns: bool
    #: Whether the guest has ``hw:l3_pinning=auto``.
    auto: bool
    #: Whether an ``auto`` guest fills whole L3 domains, or is shown some.
    should_own: bool

    @property
    def extra_l3_domains(self) -> int:
        """Count the L3 domains beyond the fewest that the guest needs."""
        return max(self.l3_domains - self.fewest_l3_domains, 0)

    @property
    def aligned(self) -> bool:
        return not self.extra_l3_domains and (self.owns or not self.should_own)

    @property
    def misaligned(self) -> bool:
        """Tell whether a move could align an ``auto`` guest better."""
        return self.auto and not self.aligned

    def worse_than(self, before: 'Alignment') -> bool:
        """Tell whether a move from ``before`` costs the guest anything."""
        return (
            self.extra_l3_domains > before.extra_l3_domains
            or (before.aligned and not self.aligned)
            or (before.auto and before.owns and not self.owns)
        )


def of(
    host_map: hostmap.HostMap,
    request: Request,
    assignment: Assignment,
    shape: tuple[int, int] | None = None,
) -> Alignment | None:
    """Return a guest's alignment, or None without pins or known L3 domains.

    :param shape: The cores per die and threads that the guest runs with. The
        request of a live migration has them already.
    """
    host, pinned = host_map.host, assignment.pinned
    if not (host and host.l3_domains and pinned):
        return None
    request = request.with_cells(assignment.cells)
    if request.running:
        shape = request.running.cores_per_die, request.running.threads
    spanned = [each.cpus for each in host.l3_domains if each.cpus & pinned]
    auto = request.spec.level is Level.AUTO
    return Alignment(
        len(spanned),
        planning.fewest_domains(host, request),
        not sum(spanned) & ~assignment.owned,
        auto,
        auto
        and (
            _fills_l3_domains(host, assignment) or _is_shown_l3(request, shape)
        ),
    )


def of_guest(
    host: inventory.ComputeNode, guest: inventory.Guest
) -> Alignment | None:
    """Return a guest's alignment on its host; None too for a bad flavor."""
    try:
        request = guest.request()
    except errors.FlavorError:
        return None
    return of(host.known_map, request, guest.assignment, guest.shape)


def misaligned(host: inventory.ComputeNode) -> list[inventory.Guest]:
    return [
        guest
        for guest in host.guests
        if guest.flavor.spec.level is Level.AUTO
        and (found := of_guest(host, guest))
        and found.misaligned
    ]


def _fills_l3_domains(host: model.Host, assignment: Assignment) -> bool:
    size = max(each.cpus.bit_count() for each in host.l3_domains)
    return not any(cell.owned.bit_count() % size for cell in assignment.cells)


def _is_shown_l3(request: Request, shape: tuple[int, int] | None) -> bool:
    # Only a guest that started with whole L3 domains has smaller dies.
    if not (shape and request.shows_l3):
        return False
    cores, threads = shape
    flat = shapes.choose(request, threads, request.cell_size)
    return flat is not None and cores < flat.cores
