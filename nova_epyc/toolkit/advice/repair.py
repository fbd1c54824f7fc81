# SPDX-License-Identifier: Apache-2.0
"""Finds faults in a host's CPU sets, and the least change that fixes them."""

from collections.abc import Iterable
import dataclasses

from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.advice import reservation
from nova_epyc.toolkit.advice import roles


@dataclasses.dataclass(frozen=True)
class CpuSets:
    host: model.Host
    dedicated: Mask
    shared: Mask
    taken: Mask
    io_nodes: frozenset[int]

    @property
    def for_host(self) -> Mask:
        """Return the cores on which the host's own work can run."""
        busy = self.dedicated | self.taken
        return cpuset.union(c for c in self.host.cores if not c & busy)

    @property
    def unlisted(self) -> Mask:
        return self.host.cpus & ~(self.dedicated | self.shared | self.taken)

    def split(self, units: Iterable[Mask]) -> list[Mask]:
        """Return those of the CPU masks that are only partly dedicated."""
        return [u for u in units if u & self.dedicated and u & ~self.dedicated]

    def places_for_host_cores(self) -> dict[str, Mask]:
        """Return each node or socket where the host needs a core, by name."""
        nodes = self.host.node_by_id
        places = {
            f'node {node}, which has I/O devices': nodes[node].cpus
            for node in sorted(self.io_nodes)
        }
        return places | {f'socket {s.id}': s.cpus for s in self.host.sockets}

    def places_without_host_core(self) -> dict[str, Mask]:
        for_host = self.for_host
        return {
            name: place
            for name, place in self.places_for_host_cores().items()
            if place & self.dedicated and not place & for_host
        }

    def avoidable_splits(self) -> list[Mask]:
        """Return the split L3 domains that no taken or kept core explains."""
        for_host = self.for_host
        places = list(self.places_for_host_cores().values())
        places += [
            each
            for each in reservation.node_regions(self.host)
            if (each & for_host).bit_count() <= self.host.threads_per_core
        ]
        last_cores = [each & for_host for each in places if each & for_host]
        return [
            domain
            for domain in self.split(d.cpus for d in self.host.l3_domains)
            if not domain & self.taken
            and all(cores & ~domain for cores in last_cores)
        ]

    def dedicate(self, cpus: Mask) -> 'CpuSets':
        return dataclasses.replace(
            self, dedicated=self.dedicated | cpus, shared=self.shared & ~cpus
        )

    def release(self, cpus: Mask) -> 'CpuSets':
        """Return sets with CPUs no longer dedicated, but shared if any are."""
        shared = self.shared and self.shared | cpus & self.dedicated
        return dataclasses.replace(
            self, dedicated=self.dedicated & ~cpus, shared=shared
        )


def repaired(sets: CpuSets, absent: Mask) -> CpuSets:
    """Return CPU sets that pass the checks, and differ little from ``sets``.

    :param absent: CPUs in the sets that Nova would not find.
    """
    usable = ~(absent | sets.taken)
    dedicated, shared = sets.dedicated & usable, sets.shared & usable
    # A CPU in both sets stays dedicated, unless none would be left to share.
    if shared & ~dedicated:
        shared &= ~dedicated
    sets = dataclasses.replace(
        sets, dedicated=dedicated & ~shared, shared=shared
    )
    sets = _join_cores(sets)
    while places := sets.places_without_host_core():
        sets = _keep_a_core(sets, next(iter(places.values())))
    # Where dedicated CPUs are offline, the L3 domains are not all seen.
    while not sets.dedicated & ~sets.host.cpus and (
        domains := sets.avoidable_splits()
    ):
        sets = _join_domain(sets, domains[-1])
    return sets


def _join_cores(sets: CpuSets) -> CpuSets:
    """Give half of the split cores to each set, so that neither shrinks."""
    for place in reservation.node_regions(sets.host):
        cores = [core for core in sets.split(sets.host.cores) if core & place]
        in_both = [core for core in cores if core & sets.shared]
        released = cpuset.union(in_both[: (len(in_both) + 1) // 2])
        sets = sets.release(released).dedicate(cpuset.union(cores) & ~released)
    return sets


def _keep_a_core(sets: CpuSets, place: Mask) -> CpuSets:
    """Give the host a core in ``place``, from a broken CCX if possible."""

    def breaks_units(core: Mask) -> tuple[bool, bool]:
        domain = sets.host.l3_of.get(cpuset.lowest(core))
        ccx, ccd = (
            (domain.cpus, sets.host.ccds[domain.ccd]) if domain else (0, 0)
        )
        return not ccx & ~sets.dedicated, not ccd & ~sets.dedicated

    cores = [core for core in sets.host.cores if core & place & sets.dedicated]
    return sets.release(min(cores, key=breaks_units))


def _join_domain(sets: CpuSets, domain: Mask) -> CpuSets:
    """Move the smaller part of a split L3 domain to the side of the other.

    In a tie the dedicated set grows, so that no pinned guest loses a CPU.
    """
    grown = sets.dedicate(domain)
    role = roles.of(sets.host, sets.dedicated, sets.shared)
    mostly_dedicated = (
        domain & sets.dedicated
    ).bit_count() * 2 >= domain.bit_count()
    harmless = (
        not grown.places_without_host_core()
        and bool(grown.shared) == bool(sets.shared)
        # A mixed host's own cores are in neither set.
        and not (domain & sets.unlisted and role is roles.Role.MIXED)
    )
    return grown if mostly_dedicated and harmless else sets.release(domain)
