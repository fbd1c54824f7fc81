# SPDX-License-Identifier: Apache-2.0
"""The load that all homes put on a host, and which domains are emptiest."""

import collections
from collections.abc import Sequence
import math
import zlib

from nova_epyc.core.homes import crowding
from nova_epyc.core.homes.crowding import Domains
from nova_epyc.core.homes.crowding import SharedDomain
from nova_epyc.core.homes.groups import NEGLIGIBLE_CPUS
from nova_epyc.core.homes.groups import VcpuGroup

# What a vCPU counts for beyond its load, so that idle guests spread out too.
_IDLE_VCPU = 0.05
# The load of a burst is this many standard deviations above the mean.
_DEVIATIONS = 3


class HostLoad:
    """Each domain's share of the figures of the groups that may run in it."""

    def __init__(
        self, domains: Sequence[SharedDomain], groups: Sequence[VcpuGroup]
    ) -> None:
        self.domains = domains
        self.nodes: dict[int, Domains] = collections.defaultdict(list)
        for domain in domains:
            self.nodes[domain.node].append(domain)
        self.demand = crowding.DomainTotals(domains)
        self.usual = crowding.DomainTotals(domains)
        self.variance = crowding.DomainTotals(domains)
        self.vcpus = crowding.DomainTotals(domains)
        for each in groups:
            self.count(each, 1)

    def count(self, group: VcpuGroup, sign: int) -> None:
        """Add a group's figures if ``sign`` is 1, or remove them if -1."""
        home, variance = group.home or group.allowed, group.variance
        for domain, share in crowding.shares(self.domains, home):
            part = sign * share
            self.demand.amounts[domain] += part * group.demand
            self.usual.amounts[domain] += part * group.usual
            self.variance.amounts[domain] += part * variance
            self.vcpus.amounts[domain] += part * group.vcpus

    def expected(self, domains: Domains) -> float:
        """Return the mean number of busy vCPUs to expect in some domains."""
        return max(self.usual.total(domains), self.demand.total(domains))

    def in_bursts(self, domains: Domains) -> float:
        """Return the number of busy vCPUs that some domains seldom exceed."""
        # Adding and removing groups can leave a variance a little below zero.
        variance = max(self.variance.total(domains), 0)
        return self.expected(domains) + _DEVIATIONS * math.sqrt(variance)

    def has_threads(self, group: VcpuGroup, domains: Domains) -> bool:
        """Tell whether some domains have idle threads for a group's demand."""
        return self.demand.idle(domains) + NEGLIGIBLE_CPUS >= group.demand

    def level(self, domains: Domains) -> float:
        """Return how crowded some domains are, now and on average."""
        load = cores = 0.0
        for each in domains:
            load += (self.demand.amounts[each] + self.usual.amounts[each]) / 2
            load += _IDLE_VCPU * self.vcpus.amounts[each]
            cores += each.cores
        return load / cores

    def emptiest_first(self, group: VcpuGroup, domains: Domains) -> Domains:
        # Ties fall differently for each guest. Homes that were all the same
        # pairs of domains would give the kernel no way from pair to pair.
        return sorted(
            domains,
            key=lambda domain: (
                round(self.level([domain]), 6),
                zlib.crc32(f'{domain.cpus} {group.guest}'.encode()) % 251,
            ),
        )

    def off_node(
        self, group: VcpuGroup, node: int, domains: Domains
    ) -> Domains:
        """Return the domains that are not on a node, in the order to take.

        Those of the group's home come first, then the rest of their nodes,
        then the other nodes of the same socket.
        """
        socket = self.nodes[node][0].socket
        ranks = {
            n: (
                not crowding.cpus_of(others) & group.home,
                others[0].socket != socket,
                self.level(others),
                n,
            )
            for n, others in self.nodes.items()
            if n != node
        }
        far = [domain for domain in domains if domain.node != node]
        return sorted(
            self.emptiest_first(group, far),
            key=lambda domain: (
                not domain.cpus & group.home,
                ranks[domain.node],
            ),
        )
