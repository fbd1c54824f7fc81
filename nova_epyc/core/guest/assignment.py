# SPDX-License-Identifier: Apache-2.0
"""The assignment: all that a guest got on its host."""

from collections.abc import Mapping
import dataclasses
import functools
import types

from nova_epyc.core.flavor.needs import NOTHING
from nova_epyc.core.flavor.needs import Needs
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask

#: A build or a move that no host has claimed after so many seconds is lost.
LOST_AFTER_SECONDS = 3600


@dataclasses.dataclass(frozen=True)
class AssignedCell:
    """A guest NUMA cell, on its host node."""

    node: int
    vcpus: Mask
    memory_mib: int
    #: The host CPU of each pinned vCPU.
    pins: Mapping[int, int] = dataclasses.field(hash=False)
    #: The rest of what the cell owns; Nova's ``cpuset_reserved``.
    fence: Mask = 0
    #: In KiB, or None where the flavor names no page size.
    page_size: int | None = None

    def __post_init__(self) -> None:
        read_only = types.MappingProxyType(dict(self.pins))
        object.__setattr__(self, 'pins', read_only)

    @property
    def floating(self) -> Mask:
        """The cell's vCPUs that run on the node's shared CPUs."""
        return self.vcpus & ~cpuset.of(self.pins)

    @property
    def pinned(self) -> Mask:
        """The host CPUs of the cell's pinned vCPUs."""
        return cpuset.of(self.pins.values())

    @property
    def owned(self) -> Mask:
        return self.pinned | self.fence


@dataclasses.dataclass(frozen=True)
class Assignment:
    """The nodes, CPUs, memory and devices that a guest has on one host."""

    #: The guest's NUMA cells, if it has a NUMA topology.
    cells: tuple[AssignedCell, ...] = ()
    #: What the guest holds in Placement.
    needs: Needs = NOTHING
    #: Whether a CPU of the fence runs the emulator thread.
    isolated_emulator: bool = False
    #: The unit that the allocator gave the guest, never ``auto``. None where
    #: Nova chose the CPUs, or where they are read from Nova's record.
    level: Level | None = None
    #: For each PCI device, the index of its pool on the host.
    devices: tuple[int, ...] = ()

    @property
    def nodes(self) -> list[int]:
        return [cell.node for cell in self.cells]

    @property
    def pins(self) -> dict[int, int]:
        return {v: cpu for cell in self.cells for v, cpu in cell.pins.items()}

    @functools.cached_property
    def pinned(self) -> Mask:
        return cpuset.union(cell.pinned for cell in self.cells)

    @functools.cached_property
    def fence(self) -> Mask:
        return cpuset.union(cell.fence for cell in self.cells)

    @property
    def owned(self) -> Mask:
        return self.pinned | self.fence

    @property
    def fenced(self) -> int:
        """How many CPUs the guest leaves idle."""
        return max(self.fence.bit_count() - self.isolated_emulator, 0)

    def span(self, host: model.Host) -> int:
        """Count the L3 domains that the guest's pinned vCPUs are in."""
        pinned = self.pinned
        return len([d for d in host.l3_domains if d.cpus & pinned])
