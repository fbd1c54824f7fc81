# SPDX-License-Identifier: Apache-2.0
"""Makes a request from a flavor where Nova is not installed.

Nova's services use Nova's own reading of its keys (``seams.convert``). This
is for the command line, and a property test holds the two equal.
"""

from collections.abc import Mapping
import re

from nova_epyc import errors
from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor import vocabulary
from nova_epyc.core.flavor.reading import IMAGE_PROPERTIES
from nova_epyc.core.flavor.reading import make_request
from nova_epyc.core.flavor.reading import vcpu_mask
from nova_epyc.core.flavor.request import AnyPage
from nova_epyc.core.flavor.request import Cell
from nova_epyc.core.flavor.request import Numa
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.request import equal_cells
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask

#: The image properties that ``parse`` reads. ``N`` is the number of a cell.
IMAGE_KEYS = (
    *IMAGE_PROPERTIES,
    'hw_cpu_policy',
    'hw_cpu_thread_policy',
    'hw_mem_page_size',
    'hw_numa_nodes',
    'hw_numa_cpus.N',
    'hw_numa_mem.N',
    'trait:NAME',
)
#: How the names start that have a number or a trait in them.
IMAGE_KEY_PREFIXES = ('hw_numa_cpus.', 'hw_numa_mem.', 'trait:')
_POLICIES = 'dedicated', 'mixed', 'shared'
_THREAD_POLICIES = 'prefer', 'isolate', 'require'
#: The flavor's policy, and an image's that would pin more than it allows.
_IMAGE_MAY_NOT = (
    ('mixed', 'dedicated'),
    ('shared', 'dedicated'),
    ('shared', 'mixed'),
)
_KIB_PER = {'k': 1, 'm': 1024, 'g': 1024**2}


def reads_image_key(name: str) -> bool:
    return name in IMAGE_KEYS or name.startswith(IMAGE_KEY_PREFIXES)


def parse(
    vcpus: int,
    memory_mib: int,
    extra_specs: Mapping[str, str],
    image: Mapping[str, str] | None = None,
    disk_gib: int = 0,
) -> Request:
    """Make a request from a flavor's size and extra specs, and an image.

    :param image: Image properties; see ``IMAGE_KEYS``.
    :raises FlavorError: if a key is unreadable or contradicts another.
    """
    if not 0 < vcpus <= cpuset.MAX_CPUS or memory_mib <= 0:
        raise errors.FlavorError(
            f'a flavor needs some memory and 1 to {cpuset.MAX_CPUS} vCPUs'
        )
    image = image or {}
    specs = {
        **extra_specs,
        **_policies(extra_specs, image),
        **_image_overrides(extra_specs, image),
    }
    numa = _numa(vcpus, memory_mib, specs)
    return make_request(vcpus, memory_mib, extra_specs, image, numa, disk_gib)


def _policies(
    specs: Mapping[str, str], image: Mapping[str, str]
) -> dict[str, str]:
    """Return the CPU and thread policies of a flavor and an image together."""
    own = _choice(specs, 'hw:cpu_policy', *_POLICIES)
    images = _choice(image, 'hw_cpu_policy', *_POLICIES)
    if (own, images) in _IMAGE_MAY_NOT:
        raise errors.FlavorError(
            f'hw:cpu_policy={own} contradicts hw_cpu_policy={images}'
        )
    policy = own or images

    own = _choice(specs, 'hw:cpu_thread_policy', *_THREAD_POLICIES)
    images = _choice(image, 'hw_cpu_thread_policy', *_THREAD_POLICIES)
    if own in ('isolate', 'require') and images not in (None, own):
        raise errors.FlavorError(
            f'hw:cpu_thread_policy={own} contradicts '
            f'hw_cpu_thread_policy={images}'
        )
    return {
        'hw:cpu_policy': policy or '',
        'hw:cpu_thread_policy': own or images or '',
    }


def _choice(specs: Mapping[str, str], name: str, *values: str) -> str | None:
    value = specs.get(name) or None
    if value and value not in values:
        raise errors.FlavorError(
            f'{name} must be one of {", ".join(values)}, not {value!r}'
        )
    return value


def _image_overrides(
    specs: Mapping[str, str], image: Mapping[str, str]
) -> dict[str, str]:
    """Spell an image's NUMA, page and realtime properties as extra specs."""
    found = {
        name.replace('hw_', 'hw:', 1): value
        for name, value in image.items()
        if value
        and name.startswith(
            ('hw_numa_', 'hw_mem_page_size', 'hw_cpu_realtime_mask')
        )
    }
    for name in 'hw:numa_nodes', 'hw:numa_cpus.0', 'hw:numa_mem.0':
        if name in found and specs.get(name):
            raise errors.FlavorError(
                f'{name} forbids {name.replace(":", "_")} on the image'
            )
    name = 'hw:mem_page_size'
    if name in found and specs.get(name) not in ('large', 'any'):
        raise errors.FlavorError(
            f'hw_mem_page_size on the image needs {name}=large or any'
        )
    trait = f'trait:{needs.SMT}'
    if image.get(trait) == 'required' and trait not in specs:
        found[trait] = 'required'
    return found


def _page_size(specs: Mapping[str, str]) -> int | None:
    text = specs.get('hw:mem_page_size')
    if not text:
        return None
    if text in ('small', 'large', 'any'):
        return AnyPage[text.upper()]
    match = re.fullmatch(r'([0-9]{1,12})(?:([KMG])i?B)?', text)
    if not match:
        raise errors.FlavorError(
            f'hw:mem_page_size must be small, large, any or a size such as '
            f'2MB or 1GB, not {text!r}'
        )
    return int(match[1]) * _KIB_PER[(match[2] or 'k').lower()]


def _cpu_policy(cpus: int, specs: Mapping[str, str]) -> str:
    """Return the CPU policy, which ``resources:PCPU`` can also give."""
    amounts, _ = needs.stated(specs)
    pcpus, shared = amounts.get(needs.PCPU), amounts.get(needs.VCPU)
    if sum(map(bool, (specs['hw:cpu_policy'], pcpus, shared))) > 1:
        raise errors.FlavorError(
            'give only one of hw:cpu_policy (or hw_cpu_policy), '
            'resources:PCPU and resources:VCPU'
        )
    if pcpus and pcpus != cpus:
        raise errors.FlavorError(f'resources:PCPU must be {cpus}, not {pcpus}')
    return 'dedicated' if pcpus else specs['hw:cpu_policy']


def _thread_policy(specs: Mapping[str, str]) -> str | None:
    """Return the thread policy, which the SMT trait can also give."""
    policy, trait = specs['hw:cpu_thread_policy'], f'trait:{needs.SMT}'
    by_trait = {'forbidden': 'isolate', 'required': 'require'}.get(
        specs.get(trait, '')
    )
    if policy and by_trait:
        raise errors.FlavorError(
            f'give only one of hw:cpu_thread_policy and {trait}'
        )
    return policy or by_trait


def _numa(vcpus: int, memory_mib: int, specs: Mapping[str, str]) -> Numa:
    everything = (1 << vcpus) - 1
    emulator = _choice(specs, 'hw:emulator_threads_policy', 'isolate', 'share')
    thread_policy = _thread_policy(specs)
    realtime = 0
    if vocabulary.boolean('hw:cpu_realtime').get(specs):
        realtime = everything
        if specs.get('hw:cpu_realtime_mask'):
            realtime = vcpu_mask(specs, 'hw:cpu_realtime_mask', everything)
        if realtime == everything and not emulator:
            raise errors.FlavorError(
                'hw:cpu_realtime needs hw:cpu_realtime_mask to leave a vCPU '
                'out, or hw:emulator_threads_policy'
            )

    policy = _cpu_policy(vcpus + (emulator == 'isolate'), specs)
    pinned = everything if policy == 'dedicated' else 0
    if specs.get('hw:cpu_dedicated_mask'):
        pinned = vcpu_mask(specs, 'hw:cpu_dedicated_mask', everything)
        if policy != 'mixed' or realtime or pinned == everything:
            raise errors.FlavorError(
                'hw:cpu_dedicated_mask must leave a vCPU out, and needs '
                'hw:cpu_policy=mixed without hw:cpu_realtime'
            )
    elif policy == 'mixed':
        if not realtime:
            raise errors.FlavorError(
                'hw:cpu_policy=mixed needs hw:cpu_dedicated_mask or '
                'hw:cpu_realtime_mask'
            )
        pinned = realtime
    if not pinned and (realtime or thread_policy or emulator == 'isolate'):
        raise errors.FlavorError(
            'hw:cpu_realtime, hw:cpu_thread_policy and '
            'hw:emulator_threads_policy=isolate need hw:cpu_policy=dedicated '
            'or mixed'
        )

    count = vocabulary.integer('hw:numa_nodes', 1).get(specs)
    page_size = _page_size(specs)
    if not (count or page_size or pinned):
        return Numa()
    cells = tuple(
        Cell(mask, mask & pinned, memory, page_size)
        for mask, memory in _split(vcpus, memory_mib, count or 1, specs)
    )
    return Numa(cells, thread_policy, emulator == 'isolate', realtime)


def _split(
    vcpus: int, memory_mib: int, count: int, specs: Mapping[str, str]
) -> list[tuple[Mask, int]]:
    """Return each cell's vCPUs and memory."""
    if 'hw:numa_cpus.0' not in specs and 'hw:numa_mem.0' not in specs:
        if vcpus % count or memory_mib % count:
            raise errors.FlavorError(
                f'hw:numa_nodes={count} does not divide evenly into {vcpus} '
                f'vCPUs and {memory_mib} MiB'
            )
        return equal_cells(vcpus, memory_mib, count)
    for name in f'hw:numa_cpus.{count}', f'hw:numa_mem.{count}':
        if name in specs:
            raise errors.FlavorError(f'hw:numa_nodes={count} has no {name}')
    everything = (1 << vcpus) - 1
    cells = []
    for index in range(count):
        name = f'hw:numa_cpus.{index}'
        memory = vocabulary.integer(f'hw:numa_mem.{index}', 1).get(specs)
        if name not in specs or memory is None:
            raise errors.FlavorError(
                f'hw:numa_nodes={count} needs both {name} and '
                f'hw:numa_mem.{index}'
            )
        cells.append((vcpu_mask(specs, name, everything), memory))
    masks, sizes = zip(*cells, strict=True)
    if sum(masks) != everything or cpuset.union(masks) != everything:
        raise errors.FlavorError('hw:numa_cpus.N must name every vCPU once')
    if sum(sizes) != memory_mib:
        raise errors.FlavorError(
            f'hw:numa_mem.N add up to {sum(sizes)} MiB, not {memory_mib}'
        )
    return cells
