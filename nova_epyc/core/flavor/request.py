# SPDX-License-Identifier: Apache-2.0
"""The request: all that a flavor and an image ask of a host."""

from collections.abc import Mapping, Sequence
import dataclasses
import enum
import functools
import math
from typing import NamedTuple, Protocol

from nova_epyc import errors
from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor import our_keys
from nova_epyc.core.flavor import pci
from nova_epyc.core.flavor import vocabulary
from nova_epyc.core.flavor.needs import Needs
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask

#: The image properties that ``make_request`` reads.
IMAGE_PROPERTIES = (
    'hw_cpu_sockets',
    'hw_cpu_cores',
    'hw_cpu_threads',
    'hw_cpu_max_sockets',
    'hw_cpu_max_cores',
    'hw_cpu_max_threads',
    'hw_cpu_realtime_mask',
    'hw_locked_memory',
    'hw_machine_type',
    'hw_mem_encryption',
    'hw_mem_encryption_model',
)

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
        return split if _shares_divide(split) and _has_shape(split) else None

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


def make_request(
    vcpus: int,
    memory_mib: int,
    extra_specs: Mapping[str, str],
    image: Mapping[str, str],
    numa: Numa,
    disk_gib: int = 0,
) -> Request:
    """Make a request, and check our keys against Nova's.

    :param image: Image properties; see ``IMAGE_PROPERTIES``.
    :raises FlavorError: naming the keys that contradict each other.
    """
    spec = _with_memory(our_keys.parse(extra_specs), extra_specs, image, numa)
    sizes = {
        needs.PCPU: numa.pinned_vcpus + numa.isolate_emulator,
        needs.VCPU: vcpus - numa.pinned_vcpus,
        needs.MEMORY: memory_mib,
        needs.DISK: disk_gib,
    }
    request = Request(
        spec,
        vcpus,
        memory_mib,
        numa,
        needs.of(
            spec,
            extra_specs,
            image,
            sizes=sizes,
            thread_policy=numa.thread_policy,
        ),
        machine_type=image.get('hw_machine_type'),
    )
    if not spec.pins_l3:
        if spec.distances and not numa.cells:
            raise errors.FlavorError(
                'hw:numa_distances needs a guest with a NUMA topology: set '
                'hw:numa_nodes, hw:mem_page_size or hw:cpu_policy=dedicated'
            )
        if not spec.affinity:
            return request

    hints, said = read_hints(extra_specs, {})
    with_image, _ = read_hints(extra_specs, image)
    request = dataclasses.replace(
        request,
        hints=hints,
        image_hints=None if with_image == hints else with_image,
    )
    if not spec.pins_l3:
        return request

    request = dataclasses.replace(
        request,
        one_vcpu_per_core=hints.threads == 1
        and spec.level is not Level.THREAD,
        flavor_numa=_flavor_numa(request, extra_specs, image),
    )
    try:
        _check_layout(request, said)
    except errors.FlavorError:
        if not request.flavor_numa:
            raise
        # Stock Nova boots such an image, so it gets the flavor's cells.
        request = dataclasses.replace(
            request.with_flavor_cells(), flavor_numa=request.flavor_numa
        )
        _check_layout(request, said)
    return request


def vcpu_mask(specs: Mapping[str, str], name: str, everything: Mask) -> Mask:
    """Read a key that names some vCPUs, such as ``^0-1``.

    :raises FlavorError: if it names none, or one outside ``everything``.
    """
    text = specs[name].strip()
    if text.startswith('^'):
        text = f'{cpuset.to_text(everything)},{text}'
    try:
        mask = cpuset.parse(text)
    except errors.TopologyError as error:
        raise errors.FlavorError(f'{name}: {error}') from None
    if not mask or mask & ~everything:
        raise errors.FlavorError(
            f'{name} must name some of vCPUs {cpuset.to_text(everything)}'
        )
    return mask


def _flavor_numa(
    request: Request, extra_specs: Mapping[str, str], image: Mapping[str, str]
) -> Numa | None:
    """Return the flavor's own NUMA topology, or None if the image keeps it."""
    numa, everything = request.numa, (1 << request.vcpus) - 1
    if not numa.cells:
        return None
    sizes, pinned, realtime = numa.sizes, numa.pinned, numa.realtime
    count = _number('hw:numa_nodes', extra_specs) or 1
    if not (
        'hw:numa_cpus.0' in extra_specs
        or request.vcpus % count
        or request.memory_mib % count
    ):
        sizes = equal_cells(request.vcpus, request.memory_mib, count)
    if realtime and image.get('hw_cpu_realtime_mask'):
        realtime, name = everything, 'hw:cpu_realtime_mask'
        if extra_specs.get(name):
            realtime = vcpu_mask(extra_specs, name, everything)
        if request.mixed:
            pinned = realtime
    own = dataclasses.replace(numa.divided(sizes, pinned), realtime=realtime)
    return None if own == numa else own


def _with_memory(
    spec: our_keys.Spec,
    extra_specs: Mapping[str, str],
    image: Mapping[str, str],
    numa: Numa,
) -> our_keys.Spec:
    if spec.static_memory is False:
        return spec
    if spec.static_memory and not any(cell.page_size for cell in numa.cells):
        raise errors.FlavorError('hw:static_memory needs hw:mem_page_size')
    name = 'hw:locked_memory'
    unlocked = vocabulary.boolean(name).get(extra_specs) is False
    if spec.static_memory:
        if unlocked:
            raise errors.FlavorError(
                f'hw:static_memory contradicts {name}={extra_specs[name]}'
            )
    elif (
        unlocked or vocabulary.boolean('hw_locked_memory').get(image) is False
    ):
        return dataclasses.replace(spec, static_memory=False)
    return spec


def _number(name: str, source: Mapping[str, str]) -> int:
    return vocabulary.integer(name, 0).get(source) or 0


def read_hints(
    extra_specs: Mapping[str, str], image: Mapping[str, str]
) -> tuple[Hints, list[str]]:
    """Return the CPU topology keys, and each as it was written."""
    found: dict[str, tuple[str, int]] = {}
    for prefix, source in (('hw:cpu_', extra_specs), ('hw_cpu_', image)):
        given = {
            field: (prefix + field, value)
            for field in Hints._fields
            if (value := _number(prefix + field, source))
        }
        # As in Nova, an image's shape replaces the flavor's whole.
        if any(not field.startswith('max_') for field in given):
            found = {k: v for k, v in found.items() if k.startswith('max_')}
        found |= given
    return (
        Hints(**{field: value for field, (_, value) in found.items()}),
        [f'{name}={value}' for name, value in found.values()],
    )


def _check_layout(request: Request, hint_keys: list[str]) -> None:
    _check_cells(request)
    _check_shape(request, list(hint_keys))
    _check_max_nodes(request)


def _check_cells(request: Request) -> None:
    if not request.pinned_vcpus:
        raise errors.FlavorError(
            'hw:l3_pinning needs hw:cpu_policy=dedicated or mixed, from the '
            'flavor or the image'
        )
    for index, cell in enumerate(request.cells):
        run = cell.vcpus >> cpuset.lowest(cell.vcpus) if cell.vcpus else 0
        if not run or run & (run + 1):
            raise errors.FlavorError(
                f'hw:l3_pinning needs hw:numa_cpus.{index} to be one '
                f'contiguous range, not {cpuset.to_text(cell.vcpus)!r}'
            )
    if domains := request.spec.domains:
        sizes = [cell.pinned.bit_count() for cell in request.cells]
        if request.pinned_vcpus % domains:
            raise errors.FlavorError(
                f'hw:l3_domains={domains} does not divide evenly into the '
                f'{request.pinned_vcpus} vCPUs that hw:cpu_policy pins'
            )
        if not _shares_divide(request):
            raise errors.FlavorError(
                f'hw:l3_domains={domains} does not divide evenly into the '
                f'cells of hw:numa_nodes={len(sizes)}, which pin '
                f'{", ".join(map(str, sizes))} vCPUs'
            )


def _shares_divide(request: Request) -> bool:
    share = request.share or 1
    return all(cell.pinned.bit_count() % share == 0 for cell in request.cells)


def _check_max_nodes(request: Request) -> None:
    # our_keys has checked the flavor's own keys, so these are the image's.
    most, count = request.spec.max_nodes, len(request.cells)
    if most and count > most:
        raise errors.FlavorError(
            f'hw:numa_max_nodes={most} contradicts hw_numa_nodes={count}'
        )
    equal = equal_cells(request.vcpus, request.memory_mib, count)
    if most and request.numa.sizes != equal:
        raise errors.FlavorError(
            'hw:numa_max_nodes contradicts hw_numa_cpus.N and hw_numa_mem.N'
        )


def _has_shape(request: Request) -> bool:
    return any(
        request.hints.allow(sockets, cores // sockets, threads)
        for threads in divisors(request.most_threads)
        for cores in [request.vcpus // threads]
        for sockets in divisors(cores)
    )


def _check_shape(request: Request, said: list[str]) -> None:
    if _has_shape(request):
        return
    if request.mixed:
        said.append('hw:cpu_policy=mixed')
    if request.one_vcpu_per_core and 'hw:cpu_threads=1' not in said:
        said.append('hw:cpu_threads=1')
    if request.spec.domains:
        said.append(f'hw:l3_domains={request.spec.domains}')
    if len(request.cells) > 1:
        said.append(f'hw:numa_nodes={len(request.cells)}')
    raise errors.FlavorError(
        f'hw:l3_pinning has no true CPU topology for {request.vcpus} vCPUs '
        f'with {", ".join(said)}'
    )
