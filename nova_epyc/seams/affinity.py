# SPDX-License-Identifier: Apache-2.0
"""Asks Nova's own PCI and network rules which sets of nodes will do."""

from collections.abc import Hashable, Sequence
import copy
import functools
from typing import Any

from nova import objects
from nova.virt import hardware

from nova_epyc.allocation import cells
from nova_epyc.seams import base
from nova_epyc.seams.objects import field

SEAM = base.Seam(
    'affinity',
    (
        base.Point(
            'nova.virt.hardware:_numa_cells_support_network_metadata',
            'host_topology chosen_host_cells network_metadata',
        ),
        base.Point(
            'nova.pci.stats:PciDeviceStats.support_requests',
            'self requests provider_mapping numa_cells',
        ),
    ),
)


def of(
    host_topology: Any,
    networks: Any,
    pci_requests: Sequence[Any],
    pci_stats: Any,
    provider_mapping: Any = None,
) -> cells.Affinity | None:
    """The rule for a guest, or None if any nodes will do.

    :param networks: The guest's ``NetworkMetadata``, or None.
    """
    if not (field(networks, 'physnets') or field(networks, 'tunneled')):
        networks = None
    if pci_stats is None:
        pci_requests = ()
    if not (networks or pci_requests) or not host_topology:
        return None
    if pci_requests:
        # Nova deep-copies this for every question. Only the socket policy
        # reads the topology, which is most of it.
        pci_stats = copy.copy(pci_stats)
        pci_stats.numa_topology = objects.NUMATopology(
            cells=[
                objects.NUMACell(id=cell.id, socket=field(cell, 'socket'))
                for cell in host_topology.cells
            ]
        )

    def rule(requests: Sequence[Any]) -> cells.Accepts:
        @functools.cache
        def accepts(nodes: frozenset[int]) -> bool:
            chosen = [c for c in host_topology.cells if c.id in nodes]
            if not hardware._numa_cells_support_network_metadata(
                host_topology, chosen, networks
            ):
                return False
            return not requests or bool(
                pci_stats.support_requests(
                    requests,
                    provider_mapping,
                    [objects.InstanceNUMACell(id=c.id) for c in chosen],
                )
            )

        return accepts

    with_devices = (
        {pool.get('numa_node') for pool in pci_stats.pools}
        if pci_requests
        else set()
    )

    def kind(cell: Any) -> Hashable:
        local = field(cell, 'network_metadata') if networks else None
        return (
            cell.id if cell.id in with_devices else None,
            field(cell, 'socket') if pci_requests else None,
            frozenset(field(local, 'physnets') or ()),
            field(local, 'tunneled'),
        )

    local = [_local(request) for request in pci_requests]
    lenient = any(a is not b for a, b in zip(local, pci_requests, strict=True))
    return cells.Affinity(
        accepts=rule(pci_requests),
        kinds={cell.id: kind(cell) for cell in host_topology.cells},
        prefers=rule(local) if lenient else None,
    )


def _local(request: Any) -> Any:
    """The same request, content only with a device on the guest's nodes."""
    if field(request, 'numa_policy') not in ('preferred', 'socket'):
        return request
    strict = request.obj_clone()
    strict.numa_policy = 'required'
    return strict
