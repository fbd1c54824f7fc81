# SPDX-License-Identifier: Apache-2.0
"""The sockets, dies, cores and threads that a guest is shown.

QEMU shows one L3 for each die, and all dies have one size. The shape is
worked out from the pins at every XML build and never stored, so it is true
even for a guest that was placed without us.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
import itertools
import math
from typing import NamedTuple

from nova_epyc.core.flavor.request import Hints
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.request import divisors
from nova_epyc.core.flavor.vocabulary import L3Topology
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model


class Shape(NamedTuple):
    sockets: int
    #: The dies of each socket.
    dies: int
    #: The cores of each die.
    cores: int
    threads: int

    @property
    def vcpus(self) -> int:
        return math.prod(self)

    def apic_id(self, vcpu: int) -> int:
        """Return a vCPU's APIC id, in which each level takes whole bits."""
        apic_id = shift = 0
        for count in reversed(self):
            vcpu, position = divmod(vcpu, count)
            apic_id |= position << shift
            shift += (count - 1).bit_length()
        return apic_id

    def without_dies(self) -> 'Shape':
        return Shape(self.sockets * self.dies, 1, self.cores, self.threads)

    def obeys(self, hints: Hints) -> bool:
        return hints.allow(self.sockets, self.dies * self.cores, self.threads)

    def rating(self, hints: Hints) -> tuple[int, int]:
        """Rate how well the shape meets an image's wishes. More is better."""
        return hints.rate(self.sockets, self.dies * self.cores, self.threads)


def choose(request: Request, threads: int, run: int) -> Shape | None:
    """Return the best shape that obeys the flavor, if there is one.

    :param threads: Aligned blocks of so many vCPUs are host siblings.
    :param run: Aligned blocks of so many may be shown as sharing an L3.
    """
    return next(_flavor_shapes(request, threads, run, math.inf), None)


def _flavor_shapes(
    request: Request, threads: int, run: int, most_per_die: float
) -> Iterator[Shape]:
    """Yield the shapes that obey the flavor's topology keys, best first."""
    if request.hints.explicit:
        shapes = _explicit_shapes(request, threads)
    else:
        shapes = _shapes_with_dies(request, threads, run, most_per_die)
    return (shape for shape in shapes if shape.obeys(request.hints))


def spans_cells(request: Request, shape: Shape) -> bool:
    """Tell whether a socket has vCPUs of more than one cell."""
    return request.cell_size % (shape.vcpus // shape.sockets) != 0


def _explicit_shapes(request: Request, threads: int) -> Iterator[Shape]:
    """Yield the shapes of one die for each socket, best first.

    To keep sockets within cells matters more than to show threads.
    """
    total = request.vcpus
    shapes = [
        Shape(total // socket, 1, socket // shown, shown)
        for shown in divisors(threads)
        for socket in divisors(total)
        if socket % shown == 0
    ]
    yield from sorted(shapes, key=lambda shape: spans_cells(request, shape))


def _shapes_with_dies(
    request: Request, threads: int, run: int, most_per_die: float
) -> Iterator[Shape]:
    """Yield shapes, best first: the most threads, then the largest die."""
    dies = [die for die in divisors(run) if die <= most_per_die]
    for shown, die in itertools.product(divisors(threads), dies):
        if die % shown == 0:
            for socket in _socket_sizes(request, die):
                sockets = request.vcpus // socket
                yield Shape(sockets, socket // die, die // shown, shown)


def _socket_sizes(request: Request, die: int) -> list[int]:
    """Return socket sizes, best first: a cell, a part of one, or several."""
    cell = request.cell_size
    sizes = sorted(
        (size for size in divisors(request.vcpus) if size % die == 0),
        key=lambda size: (cell % size != 0, abs(cell - size)),
    )
    return [die, *sizes] if request.spec.view is L3Topology.SOCKETS else sizes


def of_pins(
    host_map: hostmap.HostMap,
    request: Request,
    assignment: Assignment,
    usable: Callable[[Shape], bool] | None = None,
) -> Shape:
    """Return the best true shape of a guest that has these pins.

    :param usable: Tells the shapes that can boot. It is ignored if none can.
    """
    host = host_map.host
    pins, request = assignment.pins, request.with_cells(assignment.cells)
    threads, run, most = 1, request.cell_size, math.inf
    if host and len(pins) == request.vcpus:
        threads = math.gcd(request.most_threads, _run(pins, host.core_of.get))
        if host.l3_domains and shows_l3(host, request, assignment):
            run = math.gcd(run, _run(pins, host.l3_of.get))
            per_core = request.vcpus_per_core(host.threads_per_core)
            most = (host_map.max_die_cores or math.inf) * per_core
    shapes: Iterable[Shape] = itertools.chain(
        _flavor_shapes(request, threads, run, most),
        # Pins from elsewhere may not bear out the flavor's keys. Truth wins.
        _shapes_with_dies(request, threads, run, most),
    )
    if usable:
        shapes = list(shapes)
        shapes = list(filter(usable, shapes)) or shapes
    if wishes := request.image_hints:
        return max(shapes, key=lambda shape: shape.rating(wishes))
    return next(iter(shapes))


def of_cells(request: Request) -> Shape | None:
    """Return a shape of a socket for each cell, for floating vCPUs.

    None if the flavor or the image has its own shape, or allows no such one.
    Unequal cells get the largest sockets that fit them all.
    """
    hints = request.image_hints or request.hints
    size = request.cell_size or request.vcpus
    shape = Shape(request.vcpus // size, 1, size, 1)
    sockets = [((1 << size) - 1) << size * n for n in range(shape.sockets)]
    whole = all(
        socket & cell.vcpus in (0, socket)
        for socket in sockets
        for cell in request.cells
    )
    own = hints.explicit or hints.threads
    return shape if whole and shape.obeys(hints) and not own else None


def shows_l3(
    host: model.Host, request: Request, assignment: Assignment
) -> bool:
    """Tell whether the guest's dies stand for host L3 domains."""
    return request.shows_l3 and (
        request.spec.level is not Level.AUTO
        or owns(host, Level.CCX, assignment)
    )


def owns(host: model.Host, level: Level, assignment: Assignment) -> bool:
    """Tell whether a guest's pins and fences are whole units."""
    if level is Level.THREAD:
        return True
    owned = assignment.owned
    wholes = {
        Level.CCD: host.ccds,
        Level.CCX: tuple(domain.cpus for domain in host.l3_domains),
    }.get(level, host.cores)
    return cpuset.union(unit for unit in wholes if unit & owned) == owned


def dies_are_true(
    host: model.Host, assignment: Assignment, die_vcpus: int
) -> bool:
    """Tell whether each guest die of so many vCPUs lies in one L3 domain."""
    return _run(assignment.pins, host.l3_of.get) % die_vcpus == 0


def _run(pins: Mapping[int, int], group_of: Callable[[int], object]) -> int:
    """Return the largest aligned block of vCPUs that stays in one group."""
    groups = [group_of(pins[vcpu]) for vcpu in range(len(pins))]
    return math.gcd(
        len(groups),
        *(
            vcpu
            for vcpu in range(1, len(groups))
            if groups[vcpu] is None or groups[vcpu] != groups[vcpu - 1]
        ),
    )
