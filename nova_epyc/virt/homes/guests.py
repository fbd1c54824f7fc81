# SPDX-License-Identifier: Apache-2.0
"""What nova-compute remembers of a guest whose floating threads it pins.

None of it needs to outlive the process: libvirt has the homes.
"""

from collections.abc import Mapping
import dataclasses
import threading
from typing import Any

from nova.objects import fields
from oslo_log import log as logging

from nova_epyc.core.homes import activity
from nova_epyc.core.homes.bounds import Bounds
from nova_epyc.core.homes.bounds import CpuRoles
from nova_epyc.core.homes.groups import VcpuGroup
from nova_epyc.core.homes.groups import new_group
from nova_epyc.core.homes.thread_pins import ThreadPins
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.seams import convert

LOG = logging.getLogger(__name__)


def bounds_of(instance: Any, topology: Any, sets: CpuRoles) -> Bounds:
    emulator = convert.field(topology, 'emulator_threads_policy')
    return Bounds(
        sets,
        convert.assignment_of(topology),
        instance.flavor.vcpus,
        shared_emulator=emulator == fields.CPUEmulatorThreadsPolicy.SHARE,
    )


class FloatingGuest:
    def __init__(
        self, uuid: str, bounds: Bounds, serial: int, *, has_home: bool
    ) -> None:
        self.uuid, self.bounds = uuid, bounds
        #: Higher for a guest that the balancer heard of later.
        self.serial = serial
        #: A group for each of ``bounds.floating``, if the guest gets a home.
        self.groups = [
            new_group(uuid, vcpus.bit_count(), allowed)
            for vcpus, allowed in bounds.floating
            if has_home
        ]
        #: Whether the guest's load counts, as it does while the guest starts.
        self.running = True
        self.starting = False
        #: Whether the guest's pins may be outside its bounds.
        self.needs_check = False
        #: The dedicated CPUs on which the guest's floating threads may run.
        self.withheld: Mask = 0
        #: Held while the guest's pins change.
        self.lock = threading.Lock()
        self._sample: tuple[Mapping[str, Any], float] | None = None

    @property
    def measured(self) -> bool:
        return all(each.activity for each in self.groups)

    def move(self, groups: list[VcpuGroup]) -> None:
        self.groups = groups
        LOG.debug(
            'The home of this guest is now CPUs %s.',
            '; '.join(cpuset.to_text(each.home) for each in groups),
            instance_uuid=self.uuid,
        )

    def observe(
        self, pins: ThreadPins, statistics: Mapping[str, Any], now: float
    ) -> None:
        """Update each group's home from the pins, and its measured load."""
        for index, (vcpus, allowed) in enumerate(self.bounds.floating):
            group = self.groups[index]
            home = pins.of(vcpus) & self.bounds.sets.cpus
            if home == allowed != group.home:
                home = 0
            group = dataclasses.replace(group, home=home)
            if self._sample and (seconds := now - self._sample[1]) > 0:
                busy = activity.between(
                    self._sample[0], statistics, cpuset.members(vcpus), seconds
                )
                group = group.after(busy, seconds) if busy else group
            self.groups[index] = group
        # Under KVM libvirt adds dozens of other counters for each vCPU.
        kept = {
            key: value
            for key, value in statistics.items()
            if key.endswith(('.time', '.delay'))
        }
        self._sample = kept, now
