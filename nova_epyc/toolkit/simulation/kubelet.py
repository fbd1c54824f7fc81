# SPDX-License-Identifier: Apache-2.0
"""A model of kubelet's ``prefer-align-cpus-by-uncorecache`` option.

The least allocated host takes the guest. There it gets wholly free L3 domains
while it needs at least their size, then the fullest domain that holds the
rest, else any cores. Nothing holds it to one NUMA node or to a node's pages.
"""

from collections.abc import Sequence
import dataclasses
import math

from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import needs
from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import replay


def take(host: model.Host, free: Mask, need: int) -> list[int] | None:
    """Choose ``need`` of a host's free CPUs, or return None if too few."""
    if free.bit_count() < need:
        return None
    whole = 0
    for domain in host.l3_domains:
        size = domain.cpus.bit_count()
        if size <= need and domain.cpus & free == domain.cpus:
            whole |= domain.cpus
            need -= size
    free &= ~whole
    rooms = (domain.cpus & free for domain in host.l3_domains)
    room = min(
        (room for room in rooms if room.bit_count() >= need),
        key=int.bit_count,
        default=free,
    )
    # Whole cores first.
    cores = sorted(
        (core & room for core in host.cores if core & room),
        key=int.bit_count,
        reverse=True,
    )
    rest = [cpu for core in cores for cpu in cpuset.members(core)]
    return cpuset.members(whole) + rest[:need]


class Kubelet:
    def __init__(self, hosts: Sequence[fleet.SimulatedHost]) -> None:
        self._hosts = hosts
        self._loads = fleet.AnswerCache(hosts, _allocated_if_passed)

    def choose(self, new_guest: admission.NewGuest) -> replay.Choice | None:
        loads = self._loads.get(new_guest)
        if (least := min(loads)) == math.inf:
            return None
        host = self._hosts[loads.index(least)]
        cpus = take(host.topology, host.ledger.free, _need(new_guest))
        assert cpus is not None
        return host, _assignment(host, new_guest, cpus)

    def why_not(
        self, host: fleet.SimulatedHost, new_guest: admission.NewGuest
    ) -> Refusal:
        refusal = _refusal(host, new_guest)
        assert refusal
        return refusal


def _need(new_guest: admission.NewGuest) -> int:
    return (
        new_guest.request.pinned_vcpus
        + new_guest.request.numa.isolate_emulator
    )


def _refusal(
    host: fleet.SimulatedHost, new_guest: admission.NewGuest
) -> Refusal | None:
    if refusal := host.not_offered(new_guest):
        return refusal
    if host.ledger.free.bit_count() < _need(new_guest):
        return Refusal(Code.CORES, f'needs {_need(new_guest)} free CPUs', 0.5)
    if not _has_pages(host, new_guest):
        mib = new_guest.request.memory_mib
        return Refusal(Code.MEMORY, f'needs {mib} MiB of free pages', 0.5)
    return None


def _allocated_if_passed(
    host: fleet.SimulatedHost, new_guest: admission.NewGuest
) -> float:
    if _refusal(host, new_guest):
        return math.inf
    name = needs.PCPU if new_guest.request.pinned_vcpus else needs.VCPU
    provider_tree = host.ledger.provider_tree
    return 1 - provider_tree.free(name) / max(provider_tree.capacity(name), 1)


def _has_pages(
    host: fleet.SimulatedHost, new_guest: admission.NewGuest
) -> bool:
    """Say whether the host as a whole has the pages that a flavor names."""
    return all(
        sum(
            pool.free * pool.size_kib
            for node in host.ledger.nodes
            for pool in node.eligible_pools(cell.page_size)
        )
        >= new_guest.request.memory_mib * 1024
        for cell in new_guest.request.cells[:1]
        if cell.page_size
    )


def _assignment(
    host: fleet.SimulatedHost, new_guest: admission.NewGuest, cpus: list[int]
) -> Assignment:
    """Make the assignment of a guest that gets these CPUs."""
    if not new_guest.request.cells:
        return Assignment(needs=new_guest.request.needs)
    # All memory is booked on the first node, since only totals are read.
    node, left = host.ledger.nodes[0], iter(cpus)
    cells = []
    for cell in new_guest.request.cells:
        pools = [p for p in node.eligible_pools(cell.page_size) if p.total]
        cells.append(
            AssignedCell(
                node.id,
                cell.vcpus,
                cell.memory_mib,
                {vcpu: next(left) for vcpu in cpuset.members(cell.pinned)},
                page_size=pools[0].size_kib if pools else None,
            )
        )
    # What is left is the emulator thread's.
    cells[0] = dataclasses.replace(cells[0], fence=cpuset.of(left))
    request = new_guest.request
    return Assignment(
        tuple(cells), request.needs, request.numa.isolate_emulator
    )
