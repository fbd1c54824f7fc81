# SPDX-License-Identifier: Apache-2.0
"""Predicts the claims that a compute node will make, one after another."""

from collections.abc import Sequence
import copy
import dataclasses
from typing import Any, Self

from nova import exception
from nova import objects
from nova.virt import hardware

from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.scheduler import fitting
from nova_epyc.seams import convert
from nova_epyc.seams import pci_affinity
from nova_epyc.seams import usage


@dataclasses.dataclass(frozen=True, eq=False)
class PendingGuest:
    """A guest that is yet to be claimed on a host."""

    request: Request
    #: The ``InstanceNUMATopology`` that Nova would fit, or None.
    topology: Any
    devices: Sequence[Any] = ()
    networks: Any = None

    @classmethod
    def of(
        cls,
        flavor: Any,
        image: Any,
        devices: Sequence[Any],
        networks: Any = None,
    ) -> Self:
        return cls(
            convert.request_of(flavor, image),
            convert.wanted_topology(flavor, image),
            [_from_any_provider(each) for each in devices],
            networks,
        )

    @classmethod
    def of_spec(cls, spec_obj: Any) -> Self:
        return cls.of(
            spec_obj.flavor,
            convert.field(spec_obj, 'image'),
            fitting.pci_requests(spec_obj),
            convert.field(spec_obj, 'network_metadata'),
        )


def _from_any_provider(pci_request: Any) -> Any:
    # A guest that moves still names the PCI providers of its last host.
    loose = pci_request.obj_clone()
    loose.spec = [
        {key: value for key, value in spec.items() if key != 'rp_uuids'}
        for spec in loose.spec
    ]
    return loose


@dataclasses.dataclass(frozen=True, eq=False)
class Room:
    """The CPUs, pages and PCI devices that a host has left."""

    ledger: Ledger
    #: The host's ``NUMATopology``. Its usage is ignored; the ledger has that.
    topology: Any
    pci_stats: Any

    @classmethod
    def of_host_state(cls, host: Any) -> Self:
        topology = host.numa_topology
        return cls(fitting.ledger_of(host, topology), topology, host.pci_stats)

    def after(self, guest: PendingGuest) -> 'Room | None':
        """Return what is left after a guest's claim, or None if that fails."""
        assignment = self._fit(guest)
        if assignment is None:
            return None
        left = dataclasses.replace(self, ledger=self.ledger.take(assignment))
        return left.without_devices(guest.devices, assignment.nodes)

    def count(self, guest: PendingGuest, most: int) -> int:
        """Return how many such guests fit, but count no more than ``most``."""
        room, count = self, 0
        while count < most and (left := room.after(guest)):
            room, count = left, count + 1
        return count

    def without_devices(
        self, devices: Sequence[Any], node_ids: Sequence[int]
    ) -> 'Room | None':
        """Take PCI devices near some nodes, or return None if too few."""
        if not devices:
            return self
        stats = copy.copy(self.pci_stats)
        stats.pools = [dict(pool) for pool in stats.pools]
        cells = [objects.InstanceNUMACell(id=node) for node in node_ids]
        try:
            stats.apply_requests(devices, None, cells or None)
        except exception.PciDeviceRequestFailed:
            return None
        return dataclasses.replace(self, pci_stats=stats)

    def _fit(self, guest: PendingGuest) -> Assignment | None:
        if not guest.request.spec.pins_l3:
            return self._nova_fit(guest)
        rule = pci_affinity.of(
            self.topology, guest.networks, guest.devices, self.pci_stats
        )
        found = self.ledger.fit(guest.request, rule)
        return None if isinstance(found, Refusal) else found

    def _nova_fit(self, guest: PendingGuest) -> Assignment | None:
        if not guest.topology:
            return Assignment()
        nodes = self.ledger.nodes
        limits = objects.NUMATopologyLimits(
            cpu_allocation_ratio=nodes[0].cpu_ratio,
            ram_allocation_ratio=nodes[0].ram_ratio,
        )
        if guest.networks:
            limits.network_metadata = guest.networks
        fitted = hardware.numa_fit_instance_to_host(
            usage.topology_with(self.topology, nodes),
            # The fit writes its pins into this.
            guest.topology.obj_clone(),
            provider_mapping=None,
            limits=limits,
            pci_requests=guest.devices,
            pci_stats=self.pci_stats,
        )
        if not fitted:
            return None
        return self.ledger.repacked(
            convert.assignment_of(fitted), guest.request.numa.thread_policy
        )
