# SPDX-License-Identifier: Apache-2.0
"""Keeps running guests' CPUs online through a restart of nova-compute.

With ``cpu_power_management`` Nova starts by taking every dedicated CPU
offline, in use or not. The kernel then drops the pins of their threads, which
are free to run in other guests' units.
"""

from collections.abc import Callable, Iterable
from typing import Any

from nova.compute import vm_states
from nova.virt import hardware
from nova.virt.libvirt.cpu import api

from nova_epyc import conf
from nova_epyc.virt.holdings import Holding


class PowerApi(api.API):
    #: Reads what the instances hold of this host. The driver sets it.
    holdings: Callable[[], Iterable[Holding]] = tuple

    def power_down_all_dedicated_cpus(self, *args: Any, **kwargs: Any) -> None:
        if not conf.CONF.libvirt.cpu_power_management:
            return
        idle = set(hardware.get_cpu_dedicated_set() or ())
        for instance, topology, _ in self.holdings():
            if topology and instance.vm_state != vm_states.STOPPED:
                idle -= topology.cpu_pinning | topology.cpuset_reserved
        self._power_down(idle)
