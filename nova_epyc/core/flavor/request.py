# SPDX-License-Identifier: Apache-2.0
"""The request: all that a flavor and an image ask of a host."""

from collections.abc import Sequence
import dataclasses
import enum
import functools
import math
from typing import NamedTuple, Protocol

from nova_epyc.core.flavor import our_keys
from nova_epyc.core.flavor import pci
from nova_epyc.core.flavor import vocabulary
from nova_epyc.core.flavor.needs import Needs
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask

_UNBOUNDED = 65536


class AnyPage(enum.IntEnum):
    """The page sizes that the host chooses, numbered as Nova does."""

    SMALL = -1
    LARGE = -2
    ANY = -3


class Cell(NamedTuple):
    """A guest NUMA cell. ``vcpus`` and ``pinned`` are masks of vCPUs."""

    vcpus: Mask
    pinned: Mask
    memory_mib: int
    #: In KiB, or an ``AnyPage``, or None where the flavor names none.
    page_size: int | None = None


class RecordedCell(Protocol):
    """A guest NUMA cell as Nova has recorded it."""

    @property
    def vcpus(self) -> Mask: ...

    @property
    def memory_mib(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class Numa:
    """The NUMA topology that Nova's own keys ask for."""

    cells: tuple[Cell, ...] = ()
    thread_policy: str | None = None
    isolate_emulator: bool = False
    realtime: Mask = 0

    @property
    def pinned_vcpus(self) -> int:
        return sum(cell.pinned.bit_count() for cell in self.cells)

    @property
    def pinned(self) -> Mask:
        return cpuset.union(cell.pinned for cell in self.cells)

    @property
    def sizes(self) -> list[tuple[Mask, int]]:
        """The vCPUs and the memory of each cell."""
        return [(cell.vcpus, cell.memory_mib) for cell in self.cells]

    def divided(
        self, sizes: Sequence[tuple[Mask, int]], pinned: Mask | None = None
    ) -> 'Numa':
        """Return a copy with cells of these vCPUs and this memory."""
        pinned = self.pinned if pinned is None else pinned
        cells = tuple(
            Cell(vcpus, vcpus & pinned, memory, self.cells[0].page_size)
            for vcpus, memory in sizes
        )
        return dataclasses.replace(self, cells=cells)


class Hints(NamedTuple):
    """Nova's CPU topology keys. Zero means unset."""

    sockets: int = 0
    cores: int = 0
    threads: int = 0
    max_sockets: int = _UNBOUNDED
    max_cores: int = _UNBOUNDED
    max_threads: int = _UNBOUNDED

    @property
    def explicit(self) -> bool:
        return bool(self.sockets or self.cores)

    def allow(self, sockets: int, cores: int, threads: int) -> bool:
        """Tell whether a shape obeys the keys. ``cores`` is per socket."""
        return (
            self.sockets in (0, sockets)
            and self.cores in (0, cores)
            and self.threads in (0, threads)
            and self.within_limits(sockets, cores, threads)
        )

    def within_limits(self, sockets: int, cores: int, threads: int) -> bool:
        return (
            sockets <= self.max_sockets
            and cores <= self.max_cores
            and threads <= self.max_threads
        )

    def rate(self, sockets: int, cores: int, threads: int) -> tuple[int, int]:
        """Rate a shape as Nova does: the limits, then the wishes it meets."""
        shape = sockets, cores, threads
        met = sum(a == b for a, b in zip(shape, self[:3], strict=True))
        return self.within_limits(*shape), met


@dataclasses.dataclass(frozen=True)
class Running:
    """What a running guest was shown, which a live migration must keep."""

    cores_per_die: int
    threads: int
    #: The distances between the guest's cells, where they are known.
    distances: tuple[tuple[int, ...], ...] | None = None


@dataclasses.dataclass(frozen=True)
class Request:
    spec: our_keys.Spec
    vcpus: int
    memory_mib: int
    numa: Numa
    needs: Needs
    #: The flavor's CPU topology keys. A host must be able to follow them.
    hints: Hints = dataclasses.field(default_factory=Hints)
    #: The image's CPU topology keys over the flavor's, if the image has any.
    #: They choose among the true shapes, and never change the pins.
    image_hints: Hints | None = None
    #: What the flavor alone gives, if the image changed ``numa``.
    flavor_numa: Numa | None = None
    #: How many CPUs the guest owns already, if it moves with the same flavor.
    owned_now: int = 0
    one_vcpu_per_core: bool = False
    #: The image's ``hw_machine_type``, if it has one.
    machine_type: str | None = None
    running: Running | None = None
    #: The PCI requests. Only commands fill this in; the services ask Nova.
    device_requests: tuple[pci.DeviceRequest, ...] = ()

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.spec, self.numa, self.hints, self.running))

    @property
    def cells(self) -> tuple[Cell, ...]:
        return self.numa.cells

    @functools.cached_property
    def pinned_vcpus(self) -> int:
        return self.numa.pinned_vcpus

    @property
    def encrypted(self) -> bool:
        return self.needs.encryption is not None

    @property
    def mixed(self) -> bool:
        return self.pinned_vcpus < self.vcpus

    @functools.cached_property
    def cell_size(self) -> int:
        """The longest run of vCPUs that tiles every cell."""
        return math.gcd(*(cell.vcpus.bit_count() for cell in self.cells))

    @property
    def share(self) -> int:
        """The vCPUs in each L3 domain under ``hw:l3_domains``, or 0."""
        domains = self.spec.domains
        return self.pinned_vcpus // domains if domains else 0

    @property
    def most_threads(self) -> int:
        """A number that the threads shown for each core must divide."""
        if self.mixed or self.one_vcpu_per_core:
            return 1
        return math.gcd(self.cell_size, self.share)

    @property
    def shows_l3(self) -> bool:
        """Whether the shape claims L3 boundaries, given whole domains."""
        return not (
            self.mixed
            or self.hints.explicit
            or self.spec.view is vocabulary.L3Topology.FLAT
            or self.spec.level in (Level.CORE, Level.THREAD)
        )

    @property
    def emulator_needs_core(self) -> bool:
        """Whether a spare sibling will not do for the emulator thread."""
        return self.numa.isolate_emulator and bool(
            self.numa.realtime & self.cells[0].pinned
        )

    @property
    def shares_divide(self) -> bool:
        """Whether ``hw:l3_domains`` divides evenly into every cell."""
        share = self.share or 1
        return all(cell.pinned.bit_count() % share == 0 for cell in self.cells)

    @property
    def has_shape(self) -> bool:
        """Whether any true CPU topology obeys the flavor's keys."""
        return any(
            self.hints.allow(sockets, cores // sockets, threads)
            for threads in divisors(self.most_threads)
            for cores in [self.vcpus // threads]
            for sockets in divisors(cores)
        )

    @functools.cached_property
    def splits(self) -> tuple['Request', ...]:
        """The request with each allowed number of cells, fewest first."""
        most = min(self.spec.max_nodes or 0, self.vcpus)
        if self.running:
            return (self,)
        more = (self._split(n) for n in range(len(self.cells) + 1, most + 1))
        return self, *filter(None, more)

    def with_cells(self, cells: Sequence[RecordedCell]) -> 'Request':
        """Return the request of a guest that a host has given these cells."""
        sizes = [(cell.vcpus, cell.memory_mib) for cell in cells]
        if not (sizes and self.cells) or sizes == self.numa.sizes:
            return self
        return self.with_numa(self.numa.divided(sizes))

    def with_numa(self, numa: Numa) -> 'Request':
        return dataclasses.replace(self, numa=numa, flavor_numa=None)

    def with_flavor_cells(self) -> 'Request':
        """Return the request without the cells that the image asks for."""
        own = self.flavor_numa or self.numa
        # Placement has counted the vCPUs that the image pins, so those stay.
        return self.with_numa(own.divided(own.sizes, self.numa.pinned))

    def _split(self, count: int) -> 'Request | None':
        page_size = self.cells[0].page_size
        whole_kib = count * max(page_size or 0, 1)
        if (
            self.vcpus % count
            or self.memory_mib % count
            or self.memory_mib * 1024 % whole_kib
        ):
            return None
        sizes = equal_cells(self.vcpus, self.memory_mib, count)
        split = self.with_numa(self.numa.divided(sizes))
        return split if split.shares_divide and split.has_shape else None

    def vcpus_per_core(self, host_threads: int) -> int:
        return 1 if self.one_vcpu_per_core else host_threads

    def live(self, running: Running, pages: list[int | None]) -> 'Request':
        """Return the request of a live migration, given each page size."""
        cells = tuple(
            cell._replace(page_size=size)
            for cell, size in zip(self.cells, pages, strict=True)
        )
        numa = dataclasses.replace(self.numa, cells=cells)
        return dataclasses.replace(self.with_numa(numa), running=running)


def equal_cells(
    vcpus: int, memory_mib: int, count: int
) -> list[tuple[Mask, int]]:
    """Return each cell's vCPUs and memory, as Nova divides them."""
    size = vcpus // count
    return [
        (((1 << size) - 1) << (size * index), memory_mib // count)
        for index in range(count)
    ]


def divisors(number: int) -> list[int]:
    """Return the divisors of a number, largest first."""
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)}, reverse=True)
