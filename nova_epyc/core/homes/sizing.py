# SPDX-License-Identifier: Apache-2.0
"""How wide a home must be, so that its guest is as fast as a floating one.

libvirt's CPU sets are hard, and a pass comes too late for a burst, so a home
has to be wide enough beforehand. It always has a core for each vCPU: two vCPUs
on one core are slow, and no counter shows it. Where other guests use the same
cores, the home also has room for its guest's peak beside their bursts. That
room has a limit, because homes overlap, and the kernel moves the neighbours
aside within their own homes.
"""

import dataclasses
import math

from nova_epyc.core.homes.crowding import Domains
from nova_epyc.core.homes.crowding import SharedDomain
from nova_epyc.core.homes.crowding import cores_of
from nova_epyc.core.homes.groups import NEGLIGIBLE_CPUS
from nova_epyc.core.homes.groups import VcpuGroup
from nova_epyc.core.homes.loads import HostLoad

# The limit of the room is the largest of: cores for each vCPU of a burst,
# domains beyond the peak, and cores for each vCPU that the guest has.
_CORES_PER_BURST_VCPU, _SPARE_DOMAINS, _CORES_PER_VCPU = 2.5, 1.75, 1.25
# A guest with less load than this, in CPUs, gets no overflow to another node.
_QUIET = 0.25
# The share of a guest's vCPUs that may be without a core of their own.
_TOLERANCE = 0.02
# Neighbours' load is not as even as it is counted. Allow for this much more.
_UNEVEN = 1.15
# The least by which a wait widens a home, where there is room.
_GROWTH = 1.5
# Without figures for the wait, nothing would tell of a home that is too tight.
_UNMEASURED_DOMAINS = 3


@dataclasses.dataclass(frozen=True)
class Sizer:
    """Widens a home until it meets one group's needs."""

    #: The load of all other groups.
    host: HostLoad
    group: VcpuGroup
    #: The domains of the group's own NUMA node.
    node: Domains
    #: The factor by which to overstate all loads.
    margin: float = 1

    def width(self, order: Domains) -> int:
        """Return how many domains from the start of ``order`` a home needs."""
        host, group, limit = self.host, self.group, self._most_cores()
        unmeasured = group.activity and group.activity.wait is None
        least = min(_UNMEASURED_DOMAINS, len(self.node)) if unmeasured else 1
        cores = 0
        for width, domain in enumerate(order, 1):
            cores += domain.cores
            if width < least or cores < group.vcpus:
                continue
            home = order[:width]
            needed = max(
                group.vcpus * (1 - _TOLERANCE)
                + host.expected(home) * self.margin,
                (group.peak + host.in_bursts(home)) * self.margin,
            )
            vcpus = group.vcpus + host.vcpus.total(home)
            if cores + NEGLIGIBLE_CPUS >= min(needed, vcpus, limit):
                return width
        return len(order)

    def _most_cores(self) -> float:
        """Return the most cores that room for neighbours may call for."""
        group, cores = self.group, cores_of(self.node)
        # Guests that have no homes yet seem to be everywhere. If the node has
        # cores for them all, they will get homes apart from this one.
        vcpus = group.vcpus + self.host.vcpus.total(self.node)
        if not group.home and vcpus <= cores + NEGLIGIBLE_CPUS:
            return 0
        spare = _SPARE_DOMAINS * cores / len(self.node)
        on_node = max(
            group.peak * self.margin + spare, _CORES_PER_VCPU * group.vcpus
        )
        # Only a burst is worth far memory.
        return max(
            min(on_node, cores),
            group.load + _CORES_PER_BURST_VCPU * group.burst * self.margin,
        )

    def with_idle_cores(self, home: Domains, candidates: Domains) -> Domains:
        """Return a home widened until each busy vCPU has an idle core."""
        # The kernel makes room for less than a CPU by moving a neighbour.
        if self.group.demand * self.margin < 1 - NEGLIGIBLE_CPUS:
            return home
        wider = list(home)
        for domain in candidates:
            if not self._lacks_cores(wider):
                break
            idle = domain.cores - self.host.demand.amounts[domain]
            if (
                domain not in wider
                and idle >= NEGLIGIBLE_CPUS
                and self._is_emptier(domain, wider)
                and (domain in self.node or self._lacks_cores(self.node))
            ):
                wider.append(domain)
        return wider

    def _lacks_cores(self, domains: Domains) -> bool:
        busy = self.host.demand.total(domains) * _UNEVEN + self.group.demand
        busy *= self.margin * (1 - _TOLERANCE)
        return busy > cores_of(domains) + NEGLIGIBLE_CPUS

    def _is_emptier(self, domain: SharedDomain, home: Domains) -> bool:
        """Tell whether a domain is emptier than the group's home."""
        demand = self.host.demand
        crowded = (demand.total(home) + self.group.demand) / cores_of(home)
        return demand.per_core([domain]) < crowded - NEGLIGIBLE_CPUS

    def with_overflow(self, home: Domains, far: Domains) -> Domains:
        """Return a home with room for a burst elsewhere, if its node may fill.

        However wide they are, homes that all end at the edge of a node give
        the kernel no way to the idle cores of the next one.
        """
        host, group, node = self.host, self.group, self.node
        busiest = min(
            (group.peak + host.in_bursts(node)) * self.margin,
            group.vcpus + host.vcpus.total(node),
        )
        if (
            group.load * self.margin < _QUIET
            or busiest <= cores_of(node) + NEGLIGIBLE_CPUS
        ):
            return home
        wider, wanted = list(home), max(group.burst, 1)
        for domain in far:
            if cores_of(d for d in wider if d not in node) >= wanted:
                break
            if (
                domain not in wider
                and host.usual.amounts[domain] < domain.threads
            ):
                wider.append(domain)
        return wider

    def with_less_wait(
        self, home: Domains, others: Domains, far: Domains
    ) -> Domains:
        """Return a home widened so that a waiting group would wait less.

        :param others: The domains of the group's node outside its home.
        :param far: Those of other nodes outside its home.
        """
        host, group, demand = self.host, self.group, self.host.demand
        # Where all is as full as its home, a wider one would not help.
        helpful = [
            domain
            for domain in others
            if self._is_emptier(domain, home) or demand.idle([domain]) >= 1
        ]
        if helpful:
            return (home + helpful)[: math.ceil(len(home) * _GROWTH)]
        free = [domain for domain in far if demand.idle([domain]) >= 1]
        if not free or host.has_threads(group, home + others):
            return home
        wider = home + others
        for domain in free:
            if not host.has_threads(group, wider):
                wider.append(domain)
        return wider
