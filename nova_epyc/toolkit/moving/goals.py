# SPDX-License-Identifier: Apache-2.0
"""What ``defragment`` aims for, and the moves that it may use."""

from collections.abc import Collection, Iterable
import dataclasses
import functools

from nova_epyc.core.allocation import units
from nova_epyc.core.counting import FitCounter
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.moving import failures
from nova_epyc.toolkit.moving.planned import Method
from nova_epyc.toolkit.moving.planned import PlannedCloud
from nova_epyc.toolkit.moving.planned import PlannedGuest
from nova_epyc.toolkit.moving.planned import PlannedHost
from nova_epyc.toolkit.moving.planned import Step


@dataclasses.dataclass(frozen=True)
class Goal:
    """The aim of a plan: room for ``count`` guests of one flavor.

    With no flavor, the aim is the most free CCDs, and then the most aligned
    guests.
    """

    #: The limit on moves, or None for no limit.
    budget: int | None
    new_guest: admission.NewGuest | None = None
    count: int = 1
    #: Whether a guest that cannot move live may be restarted.
    cold: bool = False
    #: The ids of guests that must stay.
    excluded: Collection[str] = ()
    #: How many moves will be made at once.
    parallel: int = 1
    failed: failures.FailureLog = dataclasses.field(
        default_factory=failures.FailureLog
    )

    def room(self, host: inventory.ComputeNode, ledger: Ledger) -> int:
        """Count a host's free CCDs, or the guests of the flavor that fit."""
        if self.new_guest:
            closed = admission.host_refusal(host, *self.new_guest)
            return 0 if closed else self._counter.count(ledger)
        if host.unavailable:
            return 0
        index = ledger.allocator.units_of
        return sum(
            len(units.free_units(index[node.id].whole_ccds, node.free))
            for node in ledger.nodes
            if node.id in index
        )

    @functools.cached_property
    def _counter(self) -> FitCounter:
        assert self.new_guest
        return FitCounter(self.new_guest.request)

    def total(self, cloud: PlannedCloud) -> int:
        return sum(
            self.room(h.compute, h.ledger) for h in cloud.hosts.values()
        )

    def affords(self, moves: int) -> bool:
        return self.budget is None or moves <= self.budget

    def is_met(self, room: int) -> bool:
        return bool(self.new_guest) and room >= self.count

    def score(self, room: int, realigned: int) -> tuple[int, int]:
        """Return a sort key for a plan's result. Higher is better."""
        return (
            (min(room, self.count), 0) if self.new_guest else (room, realigned)
        )

    def methods(self, guest: PlannedGuest) -> list[Method]:
        """Return the ways in which a guest may move, best first."""
        record = guest.record
        if (
            record.task
            or record.locked
            or record.has_sriov_ports
            or record.id in self.excluded
            or guest.compute.unavailable
            or guest.restarted
            or self.failed.was_aborted(record)
        ):
            return []
        # With no known alignment, a move could make it worse unnoticed.
        if record.assignment.pinned and not guest.alignment:
            return []
        allowed = (Method.LIVE, Method.COLD) if self.cold else (Method.LIVE,)
        methods = [each for each in allowed if not guest.obstacle(each)]
        if any(
            self.failed.is_hopeless(record, each)
            or self.failed.count(record, each) >= failures.TRIES
            for each in methods
        ):
            return []
        # That Nova refused a live migration is no reason to restart a guest.
        return methods[:1] if self.failed.last_reason(record) else methods

    def may_send(self, guest: PlannedGuest, method: Method, host: str) -> bool:
        """Return whether a host is still worth a try for a guest."""
        return not self.failed or not (
            self.failed.refuses_all(host, method)
            or host in self.failed.hosts_tried(guest.record, method)
        )

    def unit_cpus(self, host: PlannedHost) -> list[list[Mask]]:
        """Return the CPUs of each CCD or CCX worth emptying, by node."""
        level = self.new_guest and self.new_guest.request.spec.level
        by_ccx = self.new_guest and level is not Level.CCD
        return [
            [u.cpus for u in (node.whole_ccxs if by_ccx else node.whole_ccds)]
            for node in host.ledger.allocator.units_of.values()
        ]


def is_safe(step: Step) -> bool:
    """Return whether a step's pins are known, and its guest loses nothing."""
    return bool(step.claim and step.claim.pins_known) and not (
        step.loss or step.extra_cpus or step.soft_cost > 0
    )


def memory(steps: Iterable[Step]) -> int:
    """Return the MiB of the guests that move, however they do."""
    return sum(step.guest.flavor.memory_mib for step in steps)


def realigned(step: Step) -> int:
    """Return 1 if a step aligns a guest that was not aligned, or else 0."""
    before = step.planned_guest.alignment
    after = step.claim and step.claim.alignment
    return int(bool(before and after and after.aligned and not before.aligned))
