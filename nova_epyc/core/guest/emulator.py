# SPDX-License-Identifier: Apache-2.0
"""Where an isolated emulator thread runs."""

from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask


def cpus(host: model.Host, cell: AssignedCell, realtime: Mask) -> Mask:
    """Return the CPUs of a cell's fence that disturb its vCPUs least.

    Nova would use the whole fence, siblings of realtime vCPUs included.
    """
    for avoided in (cpuset.of(cell.pins), realtime):
        if quiet := fence_away_from(host, cell, avoided):
            return quiet
    return cell.fence


def fence_away_from(host: model.Host, cell: AssignedCell, vcpus: Mask) -> Mask:
    """Return the CPUs of a cell's fence that share no core with some vCPUs."""
    return cell.fence & ~cpuset.union(
        host.core_of.get(cpu, 0)
        for vcpu, cpu in cell.pins.items()
        if vcpus >> vcpu & 1
    )
