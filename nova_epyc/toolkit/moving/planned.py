# SPDX-License-Identifier: Apache-2.0
"""A cloud as it would be after some moves, and the rules for making one.

The destination's claim chooses a guest's pins. So a plan asks the same
allocator in the same order, and holds only if its steps are made one at a
time. A step's guest leaves its source after it has its new CPUs.
"""

from collections.abc import Collection, Iterable, Mapping
import dataclasses
import enum
import functools
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.allocation import selection
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.guest import migration
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import alignment
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import live_migration
from nova_epyc.toolkit.cloud.alignment import Alignment


class Method(enum.StrEnum):
    LIVE = 'live'
    COLD = 'cold'
    #: The guest is already moving.
    WAIT = 'wait'
    #: No host can take the guest.
    NONE = 'none'


class ExpectedClaim(NamedTuple):
    """What a destination would give a guest."""

    assignment: Assignment
    #: False if Nova chooses the CPUs. Only their number is then right.
    pins_known: bool
    #: The guest's alignment there, or None if the pins are not known.
    alignment: Alignment | None


@dataclasses.dataclass(frozen=True, eq=False)
class PlannedGuest:
    """A guest on one host, at one point of a plan."""

    record: inventory.Guest
    compute: inventory.ComputeNode
    #: What a planned move gave the guest here, or None if it has not moved.
    claim: ExpectedClaim | None = None
    #: Whether that planned move was a cold one.
    restarted: bool = False

    @functools.cached_property
    def assignment(self) -> Assignment:
        """Return what the host gets back if this movable guest leaves."""
        return (
            self.claim.assignment
            if self.claim
            else self.record.assignment_with_needs()
        )

    @functools.cached_property
    def alignment(self) -> Alignment | None:
        if self.claim:
            return self.claim.alignment
        return alignment.of_guest(self.compute, self.record)

    def obstacle(self, method: Method) -> str | None:
        """Return why the guest can move to no host by a method, or None."""
        record = self.record
        if record.move:
            return 'a move is in progress'
        if record.group and record.group.policy == 'affinity':
            # Nova counts the guest itself among the members to stay with.
            return 'its affinity group holds it here'
        try:
            request = record.request()
        except errors.FlavorError as error:
            return str(error)
        live = method is Method.LIVE
        if record.state not in ('active', 'paused' if live else 'stopped'):
            return f'it is {record.state}'
        return (
            live_migration.obstacle(record.flavor, request) if live else None
        )

    def as_new_guest(self, method: Method) -> admission.NewGuest:
        if method is Method.LIVE:
            return self._live_ask
        return admission.NewGuest(self.record.flavor, self.record.request())

    @functools.cached_property
    def _live_ask(self) -> admission.NewGuest:
        record = self.record
        request = migration.live_request(
            self.compute.host_map,
            record.request(),
            record.assignment,
            record.shape,
        )
        return admission.NewGuest(record.flavor, request)


@dataclasses.dataclass(frozen=True, eq=False)
class PlannedHost:
    """A host at one point of a plan."""

    compute: inventory.ComputeNode
    ledger: Ledger
    guests: tuple[PlannedGuest, ...]
    #: Whether a guest has arrived on CPUs that the plan cannot know.
    has_unknown_pins: bool = False

    @classmethod
    def of(cls, host: inventory.ComputeNode) -> 'PlannedHost':
        guests = tuple(PlannedGuest(guest, host) for guest in host.guests)
        return cls(host, host.ledger, guests)

    @property
    def name(self) -> str:
        return self.compute.name

    def expected_claim(
        self, new_guest: admission.NewGuest
    ) -> ExpectedClaim | Refusal:
        if new_guest not in self._claims:
            self._claims[new_guest] = self._admit(new_guest)
        return self._claims[new_guest]

    @functools.cached_property
    def _claims(self) -> dict[admission.NewGuest, ExpectedClaim | Refusal]:
        # Cached, because guests share flavors and a step changes two hosts.
        return {}

    def _admit(self, new_guest: admission.NewGuest) -> ExpectedClaim | Refusal:
        got = admission.admit(self.compute, new_guest, self.ledger)
        if isinstance(got, Refusal):
            return got
        if got.pinned and (
            self.has_unknown_pins
            or not self._allocator_chooses(new_guest, got)
        ):
            return ExpectedClaim(got, False, None)
        host_map = self.ledger.host_map
        return ExpectedClaim(
            got, True, alignment.of(host_map, new_guest.request, got)
        )

    def _allocator_chooses(
        self, new_guest: admission.NewGuest, got: Assignment
    ) -> bool:
        """Return whether our allocator, and not Nova, picks the CPUs."""
        if new_guest.request.spec.pins_l3:
            return True
        host_map = self.ledger.host_map
        if not (host_map.pack_unmarked and host_map.offers_l3):
            return False
        # Where whole cores cannot hold a cell, Nova's own choice stands.
        assert host_map.host
        core_of = host_map.host.core_of
        threads = host_map.host.threads_per_core
        return all(
            len({core_of[cpu] for cpu in cpuset.members(cell.owned)})
            == selection.cores_for(cell.owned.bit_count(), threads)
            for cell in got.cells
        )

    def group_is_full(self, guest: PlannedGuest) -> bool:
        """Return whether a guest's anti-affinity group is full here."""
        group = guest.record.group
        if not (group and group.policy == 'anti-affinity'):
            return False
        members = {
            each.record.id
            for each in self.guests
            if each.record.group and each.record.group.id == group.id
        }
        return len(members) >= group.max_per_host

    def why_refused(
        self, guest: PlannedGuest, method: Method, claim: ExpectedClaim
    ) -> str | None:
        """Return why Nova would refuse a move here despite room, or None."""
        if self.group_is_full(guest):
            return 'its anti-affinity group is already there'
        if method is not Method.LIVE:
            return None
        record = guest.record
        cells = zip(record.cells, claim.assignment.cells, strict=False)
        if any(a.page_size and a.page_size != b.page_size for a, b in cells):
            return 'its memory would get pages of another size'
        return live_migration.cpu_fault(
            record.cpu_model, guest.compute.host_map, self.ledger.host_map
        )

    def without(self, guest: PlannedGuest) -> 'PlannedHost':
        gone = guest.record.id
        others = tuple(g for g in self.guests if g.record.id != gone)
        ledger = self.ledger.release(guest.assignment)
        return PlannedHost(self.compute, ledger, others, self.has_unknown_pins)

    def with_arrival(
        self, guest: PlannedGuest, method: Method, claim: ExpectedClaim
    ) -> 'PlannedHost':
        got = claim.assignment
        record = dataclasses.replace(guest.record, cells=got.cells)
        return PlannedHost(
            self.compute,
            self.ledger.take(got),
            (
                *self.guests,
                PlannedGuest(
                    record, self.compute, claim, method is Method.COLD
                ),
            ),
            self.has_unknown_pins or not claim.pins_known,
        )


class Step(NamedTuple):
    """One move of a plan or, with no destination, a guest that stays."""

    planned_guest: PlannedGuest
    method: Method
    destination: str | None = None
    claim: ExpectedClaim | None = None
    #: The source's free CPUs before the step.
    source_free: Mask | None = None
    #: The next best destinations at this point of the plan.
    alternatives: tuple[str, ...] = ()
    #: Why the step is not a live migration.
    reason: str = ''

    @property
    def guest(self) -> inventory.Guest:
        return self.planned_guest.record

    @property
    def source(self) -> str:
        return self.planned_guest.compute.name

    @property
    def loss(self) -> str | None:
        """Describe the alignment that the guest may lose, or return None."""
        return self.claim and loss(
            self.planned_guest.alignment, self.claim.alignment
        )


def loss(before: Alignment | None, after: Alignment | None) -> str | None:
    """Describe how a guest's alignment gets worse, or return None.

    :param after: None if the new pins are not known.
    """
    if not before:
        return None
    if not after:
        return 'Nova chooses its CPUs, and may scatter them'
    # On a host with smaller L3 domains it may be aligned, and still the worse.
    if after.l3_domains > before.l3_domains:
        return (
            f'it would span {after.l3_domains} L3 domains, not '
            f'{before.l3_domains}'
        )
    if not after.worse_than(before):
        return None
    if after.extra_l3_domains > before.extra_l3_domains:
        return 'it would span more L3 domains than it needs'
    return 'it would no longer have its L3 domains to itself'


@dataclasses.dataclass(frozen=True, eq=False)
class PlannedCloud:
    hosts: Mapping[str, PlannedHost]
    #: The hosts that are to receive nothing.
    avoided: Collection[str] = ()

    @classmethod
    def of(
        cls,
        hosts: Iterable[inventory.ComputeNode],
        avoided: Collection[str] = (),
    ) -> 'PlannedCloud':
        return cls(
            {host.name: PlannedHost.of(host) for host in hosts}, avoided
        )

    def region(self, host: PlannedHost) -> tuple[str, str] | None:
        """Return a host's cell and zone, or None if the host is avoided."""
        return None if host.name in self.avoided else region_of(host.compute)

    def targets(self, guest: PlannedGuest) -> list[PlannedHost]:
        here = region_of(guest.compute)
        return [
            host
            for host in self.hosts.values()
            if self.region(host) == here and host.name != guest.compute.name
        ]

    def step(
        self, guest: PlannedGuest, method: Method, target: PlannedHost
    ) -> Step | str:
        """Return a guest's move to a target, or why Nova would refuse it."""
        claim = target.expected_claim(guest.as_new_guest(method))
        if isinstance(claim, Refusal):
            return claim.message
        free = self.hosts[guest.compute.name].ledger.free
        return target.why_refused(guest, method, claim) or Step(
            guest, method, target.name, claim, free
        )

    def changes(self, step: Step) -> dict[str, PlannedHost]:
        """Return a step's source and destination after the move, by name."""
        assert step.destination and step.claim
        source, target = self.hosts[step.source], self.hosts[step.destination]
        return {
            target.name: target.with_arrival(
                step.planned_guest, step.method, step.claim
            ),
            source.name: source.without(step.planned_guest),
        }

    def after(self, steps: Iterable[Step]) -> 'PlannedCloud':
        hosts = dict(self.hosts)
        later = PlannedCloud(hosts, self.avoided)
        for step in steps:
            hosts.update(later.changes(step))
        return later


def region_of(host: inventory.ComputeNode) -> tuple[str, str]:
    """Return a host's cell and zone, which a move never leaves."""
    return host.cell, host.zone
