# SPDX-License-Identifier: Apache-2.0
"""The vCPUs that share a home, and what their past says of their needs.

libvirt gives only the mean load of an interval, which hides short bursts. But
bursts make that mean jump. If work comes at random times in pieces of ``w``
CPU-seconds, the mean over ``t`` seconds has a variance of ``load * w / t``. So
the jumps give ``w``: a few milliseconds for a guest that serves small
requests, and seconds for one that wakes all its vCPUs together.
"""

import dataclasses
import math

from nova_epyc.core.homes.activity import Activity
from nova_epyc.core.topology.cpuset import Mask

#: Less than this much of a CPU is not worth a change of home.
NEGLIGIBLE_CPUS = 0.1

# Seconds in which each figure forgets half of what it knew.
_JUMPS_HALF_LIFE, _USUAL_HALF_LIFE, _PEAK_HALF_LIFE = 60, 300, 1800
# A group waits if it loses this share of its demand.
_WAIT_SHARE = 0.05
# Nothing tells a long, narrow burst from a short, wide one. Each is taken to
# last only this many seconds, so that a mistake makes a home too wide.
_SHORT_BURST = 0.01


@dataclasses.dataclass(frozen=True)
class VcpuGroup:
    """The floating vCPUs of one cell, or of a guest that has no cells."""

    guest: str
    vcpus: int
    #: The CPUs that Nova gives these vCPUs.
    allowed: Mask
    #: The CPUs of the home, or 0 before the first one is chosen.
    home: Mask = 0
    #: The node of the first home, where the guest's memory is likely to be.
    node: int | None = None
    #: The activity in the last interval, or None before the first.
    activity: Activity | None = None
    #: The demand for CPU, as a slow average.
    usual: float = 0
    #: The most vCPUs that seem to have been busy at once. It fades slowly.
    peak: float = 0
    #: The variance of the demand between intervals, times their length.
    jumps: float = 0
    #: The times at which the home changed, within the last hour.
    changes: tuple[float, ...] = ()
    #: Seconds for which the vCPUs have been measured and have not waited.
    calm: float = 0

    @property
    def demand(self) -> float:
        return self.activity.demand if self.activity else 0

    @property
    def load(self) -> float:
        """The demand to expect: a rise counts at once, and a fall slowly."""
        return max(self.usual, self.demand)

    @property
    def burst(self) -> float:
        """The vCPUs that a burst would add to the expected demand."""
        return max(self.peak - self.load, 0)

    @property
    def variance(self) -> float:
        """The variance of the number of vCPUs that are busy at a moment."""
        # vCPUs wake either together, or each by itself.
        return self.load * max(self.burst, 1 - self.load / self.vcpus)

    @property
    def waits(self) -> bool:
        wait = (self.activity and self.activity.wait) or 0
        return wait >= max(NEGLIGIBLE_CPUS, _WAIT_SHARE * self.demand)

    def after(self, activity: Activity, seconds: float) -> 'VcpuGroup':
        """Return this group with one more interval measured."""

        def average(old: float, new: float, half_life: float) -> float:
            return new + (old - new) * math.pow(0.5, seconds / half_life)

        demand = activity.demand
        usual, jumps, burst = demand, 0.0, 0.0
        if self.activity:
            usual = average(self.usual, demand, _USUAL_HALF_LIFE)
            # The difference of two samples has twice the variance of one.
            jump = (demand - self.demand) ** 2 / 2 * seconds
            jumps = average(self.jumps, jump, _JUMPS_HALF_LIFE)
        if load := max(usual, demand):
            burst = jumps / load / _SHORT_BURST
        measured = dataclasses.replace(
            self,
            activity=activity,
            usual=usual,
            jumps=jumps,
            peak=max(
                min(demand + burst, self.vcpus),
                average(self.peak, 0, _PEAK_HALF_LIFE),
            ),
            calm=self.calm + seconds,
        )
        if measured.waits:
            return dataclasses.replace(measured, calm=0)
        return measured


def new_group(guest: str, vcpus: int, allowed: Mask) -> VcpuGroup:
    """Return a group that may use all its vCPUs, until it proves quiet."""
    return VcpuGroup(guest, vcpus, allowed, peak=vcpus)
