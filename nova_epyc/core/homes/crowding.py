# SPDX-License-Identifier: Apache-2.0
"""How much load the shared CPUs of each L3 domain carry.

Nothing says where a floating vCPU ran. Its load is taken to lie evenly on all
the CPUs that it may use.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask


class SharedDomain(NamedTuple):
    """The shared CPUs of one L3 domain, on one NUMA node."""

    cpus: Mask
    cores: int
    node: int
    socket: int

    @property
    def threads(self) -> int:
        return self.cpus.bit_count()


Domains = list[SharedDomain]


def cpus_of(domains: Iterable[SharedDomain]) -> Mask:
    return cpuset.union(domain.cpus for domain in domains)


def cores_of(domains: Iterable[SharedDomain]) -> int:
    return sum(domain.cores for domain in domains)


def shared_domains(host: model.Host, shared: Mask) -> Domains:
    return [
        SharedDomain(
            cpus,
            sum(bool(core & cpus) for core in host.cores),
            node,
            domain.socket,
        )
        for domain in host.l3_domains
        for node in domain.nodes
        if (cpus := domain.cpus & host.node_by_id[node].cpus & shared)
    ]


def within(domains: Iterable[SharedDomain], cpus: Mask) -> Domains:
    return [domain for domain in domains if domain.cpus & cpus]


def shares(
    domains: Iterable[SharedDomain], cpus: Mask
) -> list[tuple[SharedDomain, float]]:
    """Return each domain that has some of these CPUs, with its share."""
    return [
        (domain, (domain.cpus & cpus).bit_count() / cpus.bit_count())
        for domain in within(domains, cpus)
    ]


class DomainTotals:
    """An amount for each L3 domain, such as a number of busy CPUs."""

    def __init__(self, domains: Sequence[SharedDomain]) -> None:
        self.amounts = dict.fromkeys(domains, 0.0)

    def add(self, cpus: Mask, amount: float) -> None:
        for domain, share in shares(self.amounts, cpus):
            self.amounts[domain] += amount * share

    def total(self, domains: Iterable[SharedDomain]) -> float:
        return sum(self.amounts[domain] for domain in domains)

    def per_core(self, domains: Sequence[SharedDomain]) -> float:
        return self.total(domains) / cores_of(domains)

    def idle(self, domains: Iterable[SharedDomain]) -> float:
        """Return how many threads of these domains are not busy."""
        return sum(max(d.threads - self.amounts[d], 0) for d in domains)
