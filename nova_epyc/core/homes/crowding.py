# SPDX-License-Identifier: Apache-2.0
"""How much load the shared CPUs of each L3 domain carry.

Nothing says where a floating vCPU ran. Its load is taken to lie evenly on all
the CPUs that it may use.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask


class SharedDomain(NamedTuple):
    """The shared CPUs of one L3 domain, on one NUMA node."""

    cpus: Mask
    cores: int
    node: int

    @property
    def threads(self) -> int:
        return self.cpus.bit_count()


def shared_domains(host: model.Host, shared: Mask) -> list[SharedDomain]:
    return [
        SharedDomain(cpus, sum(bool(core & cpus) for core in host.cores), node)
        for domain in host.l3_domains
        for node in domain.nodes
        if (cpus := domain.cpus & host.node_by_id[node].cpus & shared)
    ]


def within(domains: Iterable[SharedDomain], cpus: Mask) -> list[SharedDomain]:
    return [domain for domain in domains if domain.cpus & cpus]


class DomainTotals:
    """An amount for each L3 domain, such as a number of busy CPUs."""

    def __init__(self, domains: Sequence[SharedDomain]) -> None:
        self.amounts = dict.fromkeys(domains, 0.0)

    def add(self, cpus: Mask, amount: float) -> None:
        for domain in within(self.amounts, cpus):
            share = (domain.cpus & cpus).bit_count() / cpus.bit_count()
            self.amounts[domain] += amount * share

    def total(self, domains: Iterable[SharedDomain]) -> float:
        return sum(self.amounts[domain] for domain in domains)

    def per_core(self, domains: Sequence[SharedDomain]) -> float:
        return self.total(domains) / sum(domain.cores for domain in domains)

    def idle(self, domains: Iterable[SharedDomain]) -> float:
        """Return how many threads of these domains are not busy."""
        return sum(max(d.threads - self.amounts[d], 0) for d in domains)
