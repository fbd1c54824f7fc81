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
        cores = cpuset.union(
            host.core_of.get(cpu, 0)
            for vcpu, cpu in cell.pins.items()
            if avoided >> vcpu & 1
        )
        if quiet := cell.fence & ~cores:
            return quiet
    return cell.fence
