# SPDX-License-Identifier: Apache-2.0
"""What one host has left.

The scheduler, the claim and every command ask a ledger, and keep no arithmetic
of their own. A ledger is immutable: ``take`` and ``release`` return the next
one.
"""

from collections.abc import Sequence
import dataclasses

from nova_epyc.core.allocation import cells
from nova_epyc.core.allocation import pins
from nova_epyc.core.allocation import scoring
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.allocation.refusals import WRONG_NODES
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.allocation.state import NodeState
from nova_epyc.core.flavor.needs import MEMORY
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.stock import nova_fit
from nova_epyc.core.stock.pci_devices import Devices
from nova_epyc.core.stock.placement import UNLIMITED_PROVIDERS
from nova_epyc.core.stock.placement import ProviderTree
from nova_epyc.core.stock.placement import of_idle
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology.cpuset import Mask


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Ledger:
    allocator: Allocator
    nodes: Sequence[NodeState]
    provider_tree: ProviderTree = UNLIMITED_PROVIDERS
    #: The PCI devices, or None if they are unknown or the caller asks Nova.
    devices: Devices | None = None

    @classmethod
    def idle(
        cls, host_map: hostmap.HostMap, nodes: Sequence[NodeState]
    ) -> 'Ledger':
        """Make the ledger of an imagined host from its empty nodes."""
        return cls(Allocator(host_map), nodes, of_idle(host_map, nodes))

    @property
    def host_map(self) -> hostmap.HostMap:
        return self.allocator.host_map

    @property
    def dedicated(self) -> Mask:
        return cpuset.union(node.dedicated for node in self.nodes)

    @property
    def free(self) -> Mask:
        """The dedicated CPUs that are neither pinned nor fenced."""
        return cpuset.union([node.free for node in self.nodes])

    def never_fits(self, request: Request) -> Refusal | None:
        """Return why the host would refuse a guest even when empty, if so."""
        return self.allocator.check(
            request
        ) or self.provider_tree.trait_refusal(request.needs)

    def fit(
        self, request: Request, affinity: cells.Affinity | None = None
    ) -> Assignment | Refusal:
        """Return what a guest of any flavor would get, or why it cannot."""
        if refusal := self.never_fits(request):
            return refusal
        own = None
        if self.devices:
            if refusal := self.devices.shortage(request.device_requests):
                return refusal
            own = self.devices.affinity(request.device_requests)
        if request.spec.pins_l3:
            answer = self.allocator.fit(self.nodes, request, affinity or own)
        else:
            answer = nova_fit.fit(self.host_map, self.nodes, request, own)
            if isinstance(answer, Assignment):
                answer = self.repacked(answer, request.numa.thread_policy)
        if isinstance(answer, Refusal):
            return answer
        if self.devices and request.device_requests:
            picked = self.devices.pick(request.device_requests, answer.nodes)
            if picked is None:
                return WRONG_NODES
            answer = dataclasses.replace(answer, devices=picked)
        # Last, since the reasons above are the more exact.
        return self.provider_tree.shortage(request.needs) or answer

    def repacked(
        self, novas: Assignment, thread_policy: str | None
    ) -> Assignment:
        """Apply ``[epyc] pack_unmarked_guests`` to Nova's own choice."""
        if not (self.host_map.pack_unmarked and self.host_map.offers_l3):
            return novas
        selectors, free = self.allocator.selectors, self.free
        packed = (
            pins.repack(
                selectors[cell.node],
                free,
                cell,
                may_share_core=thread_policy != 'require',
            )
            if cell.node in selectors
            else cell
            for cell in novas.cells
        )
        return dataclasses.replace(novas, cells=tuple(packed))

    def score(
        self,
        request: Request,
        assignment: Assignment,
        affinity: cells.Affinity | None = None,
    ) -> scoring.Score:
        """Score an answer of ``fit``, to compare it with other hosts'."""
        if request.spec.pins_l3:
            if self.devices and not affinity:
                affinity = self.devices.affinity(request.device_requests)
            return self.allocator.score(
                self.nodes, request, assignment, affinity
            )
        # Nova's own weighers spread other guests, by memory above all.
        return scoring.Score((), (-self.provider_tree.free(MEMORY),))

    def take(self, assignment: Assignment) -> 'Ledger':
        return self._after(assignment, 1)

    def release(self, assignment: Assignment) -> 'Ledger':
        return self._after(assignment, -1)

    def emptied(self) -> 'Ledger':
        """Return the ledger of the same host with no guests."""
        return Ledger(
            self.allocator,
            tuple([node.emptied() for node in self.nodes]),
            self.provider_tree.emptied(),
            self.devices and self.devices.emptied(),
        )

    def _after(self, assignment: Assignment, guests: int) -> 'Ledger':
        return Ledger(
            self.allocator,
            tuple([node.after(assignment, guests) for node in self.nodes]),
            self.provider_tree.after(assignment.needs, guests),
            self.devices and self.devices.after(assignment.devices, guests),
        )
