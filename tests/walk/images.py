# SPDX-License-Identifier: Apache-2.0
"""Images that a tenant could upload, and the cells that they give a guest."""

import dataclasses
import math

from tests import oracle
from tests.walk import flavors

# Nova itself fails a guest if an image limits sockets, cores and threads.
_SHAPES = (
    {},
    {'sockets': 1},
    {'sockets': 2},
    {'sockets': 64},
    {'cores': 1},
    {'cores': 3},
    {'threads': 1},
    {'threads': 4},
    {'sockets': 1, 'cores': 8, 'threads': 1},
    {'sockets': 2, 'cores': 4, 'threads': 2},
    {'max_sockets': 1},
    {'max_threads': 1},
    {'max_sockets': 1, 'max_cores': 1},
    {'max_cores': 2, 'threads': 2},
)


@dataclasses.dataclass(frozen=True)
class Image:
    #: Pairs of a property's name and its value.
    pairs: tuple = ()

    @classmethod
    def of(cls, properties):
        return cls(tuple(sorted((k, str(v)) for k, v in properties.items())))

    @property
    def properties(self):
        return dict(self.pairs)

    @property
    def locks_memory(self):
        return self.properties.get('hw_locked_memory') == 'true'

    def __str__(self):
        pairs = (f'{name[3:]}={value}' for name, value in self.pairs)
        return f'[{" ".join(pairs)}]'

    def with_cells_of(self, other):
        """Return this image, with another one's NUMA properties added."""
        cells = {k: v for k, v in other.pairs if k.startswith('hw_numa')}
        return self.of(self.properties | cells)

    def layout(self, flavor):
        """Return the cells that the image asks for, or () if it does not."""
        found = self.properties
        count = int(found.get('hw_numa_nodes', 0))
        if 'hw_numa_cpus.0' not in found:
            return flavor.equal_cells(count)
        return tuple(
            flavors.Cell(
                oracle.cpulist(found[f'hw_numa_cpus.{n}']),
                int(found[f'hw_numa_mem.{n}']),
            )
            for n in range(count)
        )

    def suits(self, flavor):
        """Say whether stock Nova takes the image with a flavor."""
        if self.locks_memory and not flavor.pages:
            return False
        cells = self.layout(flavor)
        return not cells or (
            flavor.cells == 1
            and sum(len(cell.vcpus) for cell in cells) == flavor.vcpus
            and sum(cell.memory_mib for cell in cells) == flavor.memory_mib
            and not (flavor.pages and any(c.memory_mib % 1024 for c in cells))
        )


PLAIN = Image()


def roll(dice, flavor, layouts=()):
    """Return a random image.

    :param layouts: The NUMA properties that it may have.
    """
    found = {f'hw_cpu_{k}': v for k, v in dice.choice(_SHAPES).items()}
    if dice.random() < 0.5:
        found['hw_machine_type'] = dice.choice(('q35', 'pc'))
    if dice.random() < 0.3:
        # A plain guest's locked memory would look like our doing.
        locks = flavor.pages and flavor.level and dice.random() < 0.5
        found['hw_locked_memory'] = 'true' if locks else 'false'
    if layouts and dice.random() < 0.7:
        found |= dice.choice(layouts)
    return Image.of(found)


def equal_layouts():
    return [{'hw_numa_nodes': 2}, {'hw_numa_nodes': 2}, {'hw_numa_nodes': 4}]


def manual_layouts(flavor):
    """Return NUMA properties for a lopsided guest and an interleaved one."""
    vcpus = list(map(str, range(flavor.vcpus)))
    return [
        {
            'hw_numa_nodes': 2,
            'hw_numa_cpus.0': ','.join(first),
            'hw_numa_cpus.1': ','.join(second),
            'hw_numa_mem.0': flavor.memory_mib // 2,
            'hw_numa_mem.1': flavor.memory_mib // 2,
        }
        for first, second in (
            (vcpus[:1], vcpus[1:]),
            (vcpus[::2], vcpus[1::2]),
        )
        if second
    ]


def cpus_owned(flavor, layout, hardware):
    """Count the CPUs that a pinned guest with these cells owns on a host."""
    size = len(next(iter(hardware.units(flavor.level or 'thread'))))
    cpus = [len(cell.vcpus) for cell in layout]
    cpus[0] += flavor.emulator
    return sum(math.ceil(each / size) * size for each in cpus)


def layouts_on(hardware, flavor, image):
    """Return the cells that a new guest may get on a host, by the manual."""
    asked, own = image.layout(flavor), flavor.layouts
    if not flavor.level:
        return [asked or own[0]]
    if (
        asked
        and all(max(c.vcpus) - min(c.vcpus) < len(c.vcpus) for c in asked)
        and (asked in own or not flavor.most_cells)
        and cpus_owned(flavor, asked, hardware)
        <= cpus_owned(flavor, own[0], hardware)
    ):
        return [asked]
    return own
