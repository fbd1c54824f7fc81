# SPDX-License-Identifier: Apache-2.0
"""How much vCPUs ran and waited, from libvirt's domain statistics."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

#: Arguments of ``getAllDomainStats`` that ask for the vCPU counters of running
#: domains, and do not wait for a domain that is busy with a job.
STATISTICS, FLAGS = 8, 1 | 1 << 29

_NANOSECONDS = 1e9


class Activity(NamedTuple):
    """Mean load and wait, in CPUs. Each is None if libvirt omits it."""

    load: float | None = None
    #: Time in the kernel's run queue. The guest sees this as steal time.
    wait: float | None = None

    @property
    def demand(self) -> float:
        return (self.load or 0) + (self.wait or 0)


def between(
    earlier: Mapping[str, Any],
    later: Mapping[str, Any],
    vcpus: Iterable[int],
    seconds: float,
) -> Activity | None:
    """Return the total activity of some vCPUs between two samples.

    The result is None if the guest started again between them.
    """
    vcpus, rates = list(vcpus), []
    left = float(len(vcpus))
    for counter in 'time', 'delay':
        keys = [f'vcpu.{vcpu}.{counter}' for vcpu in vcpus]
        rate = None
        if all(key in earlier and key in later for key in keys):
            spent = sum(later[key] - earlier[key] for key in keys)
            if spent < 0:
                return None
            # The kernel adds a wait only when it ends, so one can overshoot.
            rate = min(spent / _NANOSECONDS / seconds, left)
            left -= rate
        rates.append(rate)
    return Activity(*rates)
