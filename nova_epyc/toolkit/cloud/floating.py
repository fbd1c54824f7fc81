# SPDX-License-Identifier: Apache-2.0
"""What ``audit`` asks of a domain's floating threads. A home is no fault."""

from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.cloud import domain_xml
from nova_epyc.toolkit.cloud import inventory


def cpus_outside_shared_set(
    host: inventory.ComputeNode,
    guest: inventory.Guest,
    domain: domain_xml.Domain,
) -> Mask:
    """Return the CPUs, not shared, that a guest's floating threads may use.

    Of a guest that nova-epyc never pinned, only dedicated CPUs count, and
    only under our driver: the rest is for Nova and the operator to say.
    """
    assignment, layout = guest.assignment, host.host_map.host
    pinned = assignment.pins
    used = domain.helpers | cpuset.union(
        cpus for vcpu, cpus in domain.vcpus.items() if vcpu not in pinned
    )
    barred = host.ledger.dedicated if host.host_map.dedicated else 0
    if domain.marked and layout and host.shared:
        barred = layout.cpus & ~host.shared
    return used & barred & ~assignment.owned if layout else 0


def has_leftover_home(
    host: inventory.ComputeNode, domain: domain_xml.Domain
) -> bool:
    """Say whether a domain has pins of ours that a migration would keep."""
    return domain.marked and not domain.has_cells and host.map_text is None
