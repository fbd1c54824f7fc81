# SPDX-License-Identifier: Apache-2.0
"""Counts the uses of a cloud's CPUs, and how many more guests fit."""

import collections
from collections.abc import Iterable, Mapping
import dataclasses

from nova_epyc.core.allocation import units
from nova_epyc.core.counting import FitCounter
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory


@dataclasses.dataclass
class Usage:
    """The use of CPUs and pages by a host, a project or the cloud.

    On a host, pinned, fenced, stranded and free add up to its dedicated CPUs.
    """

    guests: int = 0
    #: Running vCPUs and isolated emulator threads: what Placement counts.
    pinned: int = 0
    #: Owned by a guest, and idle.
    fenced: int = 0
    #: Unused, but in an L3 domain that no guest can own whole.
    stranded: int = 0
    free: int = 0
    free_ccds: int = 0
    free_ccxs: int = 0
    #: The hosts that add nothing to the stranded CPUs, CCDs and CCXs,
    #: as their caches are unknown.
    unknown_hosts: int = 0
    #: The size of ``cpu_shared_set``, and the vCPUs that float on it.
    shared_cpus: int = 0
    shared_vcpus: int = 0
    #: Free huge pages, by their size in KiB.
    free_pages: collections.Counter[int] = dataclasses.field(
        default_factory=collections.Counter
    )
    #: By flavor name, how many more guests of that flavor alone would boot.
    fits: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )

    @property
    def overcommit(self) -> float | None:
        """Return the floating vCPUs for each shared CPU, if there is one."""
        return (
            self.shared_vcpus / self.shared_cpus if self.shared_cpus else None
        )


def of_host(
    host: inventory.ComputeNode,
    counters: Mapping[admission.NewGuest, FitCounter],
) -> Usage:
    usage = Usage(
        guests=len({guest.id for guest in host.guests}),
        fenced=sum(guest.assignment.fenced for guest in host.guests),
        unknown_hosts=int(host.caches_unknown),
        shared_cpus=sum(node.shared_cpus for node in host.nodes),
        # A node's own count leaves out guests that have no NUMA topology.
        shared_vcpus=sum(guest.floating for guest in host.guests),
    )
    index = host.known_allocator.units_of
    for node in host.nodes:
        usage.pinned += (node.dedicated & ~node.free).bit_count()
        unused = whole = node.free.bit_count()
        if inside := index.get(node.id):
            ccxs = units.free_units(inside.whole_ccxs, node.free)
            whole = sum(ccx.cpus.bit_count() for ccx in ccxs)
            usage.free_ccxs += len(ccxs)
            usage.free_ccds += len(
                units.free_units(inside.whole_ccds, node.free)
            )
        usage.free += whole
        usage.stranded += unused - whole
        for pool in node.pools[1:]:
            usage.free_pages[pool.size_kib] += max(pool.free, 0)
    # Nova counts a fence as pinned, a moment after it records the guest.
    usage.fenced = min(usage.fenced, usage.pinned)
    usage.pinned -= usage.fenced
    for (flavor, request), counter in counters.items():
        closed = admission.host_refusal(host, flavor, request)
        usage.fits[flavor.name] = 0 if closed else counter.count(host.ledger)
    return usage


def of_projects(hosts: Iterable[inventory.ComputeNode]) -> dict[str, Usage]:
    """Return the usage by project. A moving guest has CPUs on two hosts."""
    projects: dict[str, Usage] = collections.defaultdict(Usage)
    seen = set()
    for host in hosts:
        for guest in host.guests:
            usage = projects[guest.project]
            usage.guests += guest.id not in seen
            usage.pinned += guest.pinned
            usage.fenced += guest.assignment.fenced
            usage.shared_vcpus += guest.floating
            seen.add(guest.id)
    return dict(sorted(projects.items()))


def total(hosts: Iterable[Usage], projects: Iterable[Usage]) -> Usage:
    cloud = Usage(guests=sum(project.guests for project in projects))
    for host in hosts:
        cloud.pinned += host.pinned
        cloud.fenced += host.fenced
        cloud.stranded += host.stranded
        cloud.free += host.free
        cloud.free_ccds += host.free_ccds
        cloud.free_ccxs += host.free_ccxs
        cloud.unknown_hosts += host.unknown_hosts
        cloud.shared_cpus += host.shared_cpus
        cloud.shared_vcpus += host.shared_vcpus
        cloud.free_pages.update(host.free_pages)
        cloud.fits.update(host.fits)
    return cloud
