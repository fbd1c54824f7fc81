# SPDX-License-Identifier: Apache-2.0
"""Whether a pinned guest lies as well in its host's L3 domains as it could."""

from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.allocation import planning
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.guest import shapes
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from nova_epyc.toolkit.cloud import estate


class Alignment(NamedTuple):
    #: Those that its pinned vCPUs are in.
    l3_domains: int
    #: Those that they would be in on the same host with no guests.
    fewest_l3_domains: int
    #: Whether every one of them is wholly its own.
    owns: bool
    #: Whether it has ``hw:l3_pinning=auto``, which promises neither.
    auto: bool
    #: Whether it is such a guest, and fills L3 domains or is shown some.
    should_own: bool

    @property
    def needless(self) -> int:
        return max(self.l3_domains - self.fewest_l3_domains, 0)

    @property
    def aligned(self) -> bool:
        return not self.needless and (self.owns or not self.should_own)

    @property
    def misaligned(self) -> bool:
        """Whether it is an ``auto`` guest that a move could do better by."""
        return self.auto and not self.aligned

    def worse_than(self, before: 'Alignment') -> bool:
        """Whether a move from there to here costs the guest anything."""
        return (
            self.needless > before.needless
            or (before.aligned and not self.aligned)
            or (before.auto and before.owns and not self.owns)
        )


def of(
    host_map: hostmap.HostMap,
    request: Request,
    assignment: Assignment,
    shape: tuple[int, int] | None = None,
) -> Alignment | None:
    """None for a guest with no pins, or where L3 domains are not known.

    :param shape: The cores per die and threads that it is running with. The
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
        auto and (_fills(host, assignment) or _is_shown_l3(request, shape)),
    )


def of_guest(host: estate.Compute, guest: estate.Guest) -> Alignment | None:
    """The same for a guest where it is. None too if its flavor is bad."""
    try:
        request = guest.request()
    except errors.FlavorError:
        return None
    return of(host.host_map, request, guest.assignment, guest.shape)


def misaligned(host: estate.Compute) -> list[estate.Guest]:
    return [
        guest
        for guest in host.guests
        if guest.flavor.spec.level is Level.AUTO
        and (found := of_guest(host, guest))
        and found.misaligned
    ]


def _fills(host: model.Host, assignment: Assignment) -> bool:
    size = max(each.cpus.bit_count() for each in host.l3_domains)
    return not any(cell.owned.bit_count() % size for cell in assignment.cells)


def _is_shown_l3(request: Request, shape: tuple[int, int] | None) -> bool:
    """Only a guest that started with whole L3 domains has smaller dies."""
    if not (shape and request.shows_l3):
        return False
    cores, threads = shape
    flat = shapes.choose(request, threads, request.cell_size)
    return flat is not None and cores < flat.cores
