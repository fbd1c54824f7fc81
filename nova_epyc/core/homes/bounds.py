# SPDX-License-Identifier: Apache-2.0
"""The CPUs that Nova would give a guest's floating threads today.

Nova works them out only when it writes a guest's XML. A guest that has run
since before a change of the host's CPU sets still has the old ones.
"""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import NamedTuple

from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.homes.thread_pins import ThreadPins
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask


class CpuRoles(NamedTuple):
    """A host's shared and dedicated CPUs."""

    shared: Mask
    dedicated: Mask
    #: All the CPUs of each NUMA node.
    nodes: Mapping[int, Mask]

    @property
    def cpus(self) -> Mask:
        return self.shared | self.dedicated | cpuset.union(self.nodes.values())


class FloatingVcpus(NamedTuple):
    """The floating vCPUs of a cell, or all of a guest that has no cells."""

    vcpus: Mask
    allowed: Mask


@dataclasses.dataclass(frozen=True)
class Bounds:
    """Where Nova would let the floating threads of one guest run."""

    sets: CpuRoles
    assignment: Assignment
    vcpus: int
    #: Whether the guest has ``hw:emulator_threads_policy=share``.
    shared_emulator: bool = False

    @property
    def floating(self) -> list[FloatingVcpus]:
        shared, _, nodes = self.sets
        if not self.assignment.cells:
            return [FloatingVcpus((1 << self.vcpus) - 1, shared)]
        # Far memory is better than another guest's cores.
        return [
            FloatingVcpus(
                cell.floating, shared & nodes.get(cell.node, 0) or shared
            )
            for cell in self.assignment.cells
            if cell.floating
        ]

    def dedicated_cpus_in_use(self, pins: ThreadPins) -> Mask:
        """Return the dedicated CPUs in these pins that are not the guest's."""
        vcpus = cpuset.union(each.vcpus for each in self.floating)
        used = pins.of(vcpus) | pins.helpers
        return used & self.sets.dedicated & ~self.assignment.owned

    def confined(self, pins: ThreadPins) -> ThreadPins:
        """Return the pins with each stray thread where Nova would put it."""
        shared, owned = self.sets.shared, self.assignment.owned
        if not shared:
            return pins
        vcpus = dict(pins.vcpus)
        for group, allowed in self.floating:
            for vcpu, cpus in pins.vcpus.items():
                if group >> vcpu & 1 and cpus & self.sets.cpus & ~allowed:
                    vcpus[vcpu] = allowed
        outside = ~(shared | owned) & self.sets.cpus
        emulator = pins.emulator
        if emulator & outside:
            beside_vcpus = emulator & owned | cpuset.union(
                each.allowed for each in self.floating
            )
            emulator = (
                shared if self.shared_emulator else beside_vcpus or shared
            )
        iothreads = {
            thread: emulator if cpus & outside else cpus
            for thread, cpus in pins.iothreads.items()
        }
        return ThreadPins(vcpus, emulator, iothreads)

    def at_home(self, pins: ThreadPins, homes: Sequence[Mask]) -> ThreadPins:
        """Return the pins with each entry of ``floating`` in its home."""
        vcpus = dict(pins.vcpus)
        for each, home in zip(self.floating, homes, strict=True):
            vcpus |= {v: home for v in vcpus if each.vcpus >> v & 1}
        return self.confined(pins._replace(vcpus=vcpus))

    def released(self, pins: ThreadPins) -> ThreadPins:
        """Return the pins with no homes: each vCPU has all Nova allows it."""
        homes = [each.allowed for each in self.floating]
        return self.at_home(pins, homes) if self.sets.shared else pins
