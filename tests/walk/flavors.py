# SPDX-License-Identifier: Apache-2.0
"""The walk's flavors, in terms that its oracles can read."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Cell:
    """A guest's NUMA cell."""

    vcpus: frozenset
    memory_mib: int


@dataclasses.dataclass(frozen=True)
class Flavor:
    name: str
    vcpus: int
    #: ``hw:l3_pinning``, for one of ours.
    level: str | None = None
    pinned: bool = True
    cells: int = 1
    #: ``hw:numa_max_nodes``.
    most_cells: int = 0
    #: Huge pages of 1 GiB.
    pages: int = 0
    devices: int = 0
    #: The CPUs for an isolated emulator thread.
    emulator: int = 0
    #: Whether it has the keys for latency, I/O thread and devices.
    tuned: bool = False
    #: Whether it has ``hw:l3_pinning``, in a cloud that now ignores the key.
    abandoned: bool = False

    @property
    def memory_mib(self):
        return 1024 * self.pages or 256 * self.cells

    @property
    def has_numa(self):
        return bool(self.pinned or self.pages)

    @property
    def layouts(self):
        """The cells that the flavor allows, the fewest first."""
        most = max(self.cells, self.most_cells)
        return [self.equal_cells(n) for n in range(self.cells, most + 1)]

    def equal_cells(self, count):
        size = count and self.vcpus // count
        return tuple(
            Cell(
                frozenset(range(n * size, (n + 1) * size)),
                self.memory_mib // count,
            )
            for n in range(count)
        )

    def without_package(self):
        """Return what stock Nova makes of the flavor."""
        return dataclasses.replace(
            self, level=None, abandoned=bool(self.level)
        )

    @property
    def specs(self):
        specs = {
            'hw:cpu_policy': self.pinned and 'dedicated',
            'hw:l3_pinning': self.level,
            'hw:numa_nodes': self.cells > 1 and self.cells,
            'hw:numa_max_nodes': self.most_cells,
            'hw:mem_page_size': self.pages and '1GB',
            'hw:emulator_threads_policy': self.emulator and 'isolate',
            'hw:epyc_low_latency': self.tuned and 'true',
            'hw:epyc_io_thread': self.tuned and 'true',
            'hw:epyc_device_nodes': self.tuned and 'true',
            'pci_passthrough:alias': self.devices and f'gpu:{self.devices}',
        }
        return {key: value for key, value in specs.items() if value}


ALL = (
    Flavor('ccd', 6, 'ccd', tuned=True),
    Flavor('ccx-small', 2, 'ccx', tuned=True),
    Flavor('ccx-odd', 3, 'ccx', pages=1),
    Flavor('ccx-large', 8, 'ccx', pages=2, tuned=True),
    Flavor('ccx-wide', 4, 'ccx', cells=2, pages=2),
    Flavor('ccx-emulator', 4, 'ccx', emulator=1, tuned=True),
    Flavor('ccx-gpu', 2, 'ccx', devices=1, tuned=True),
    Flavor('ccx-elastic', 8, 'ccx', most_cells=2),
    # On Rome these two always get two cells: for CCDs, and for pages.
    Flavor('ccd-elastic', 12, 'ccd', most_cells=2, pages=2, tuned=True),
    Flavor('ccx-elastic-huge', 4, 'ccx', most_cells=2, pages=4),
    Flavor('thread', 3, 'thread', tuned=True),
    Flavor('core', 3, 'core'),
    Flavor('core-gpus', 2, 'core', devices=2),
    Flavor('core-wide-gpus', 4, 'core', cells=2, devices=2, tuned=True),
    Flavor('auto', 4, 'auto'),
    Flavor('auto-wide', 12, 'auto', cells=2),
    Flavor('pinned', 3),
    Flavor('pinned-huge', 4, pages=2),
    Flavor('pinned-gpu', 2, devices=1),
    Flavor('shared', 2, pinned=False),
    Flavor('shared-huge', 1, pinned=False, pages=1),
)
#: The same sizes, for the control on stock Nova.
STOCK = tuple(
    dataclasses.replace(flavor, level=None, most_cells=0, tuned=False)
    for flavor in ALL
)


def named(name, among=ALL):
    return next(each for each in among if each.name == name)
