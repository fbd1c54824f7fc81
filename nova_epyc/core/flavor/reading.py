# SPDX-License-Identifier: Apache-2.0
"""Makes a request from a flavor and an image, and finds contradictions."""

from collections.abc import Mapping
import dataclasses

from nova_epyc import errors
from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor import our_keys
from nova_epyc.core.flavor import vocabulary
from nova_epyc.core.flavor.request import Hints
from nova_epyc.core.flavor.request import Numa
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.request import equal_cells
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
        if not request.shares_divide:
            raise errors.FlavorError(
                f'hw:l3_domains={domains} does not divide evenly into the '
                f'cells of hw:numa_nodes={len(sizes)}, which pin '
                f'{", ".join(map(str, sizes))} vCPUs'
            )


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


def _check_shape(request: Request, said: list[str]) -> None:
    if request.has_shape:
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
