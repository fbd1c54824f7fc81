# SPDX-License-Identifier: Apache-2.0
"""A cloud as it would be after some moves, and the rules for making one.

The destination's claim chooses a guest's pins. So a plan asks the same
allocator in the same order, and holds only if the steps that share a host are
made in that order. A step's guest leaves its source after it has its new CPUs.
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
    #: The guest is already moving, or is between two states.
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

    @property
    def wants_company(self) -> bool:
        """Return whether the guest is in a soft-affinity group."""
        group = self.record.group
        return bool(group and group.policy == 'soft-affinity')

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
            return self._as_running_guest
        return admission.NewGuest(self.record.flavor, self.record.request())

    @functools.cached_property
    def _as_running_guest(self) -> admission.NewGuest:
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

    def fellow_members(self, guest: PlannedGuest) -> int:
        """Count the other members of a guest's server group on this host."""
        if not (group := guest.record.group):
            return 0
        members = {
            each.record.id
            for each in self.guests
            if each.record.group and each.record.group.id == group.id
        }
        return len(members - {guest.record.id})

    def group_is_full(self, guest: PlannedGuest) -> bool:
        """Return whether a guest's anti-affinity group is full here."""
        group = guest.record.group
        if not (group and group.policy == 'anti-affinity'):
            return False
        return self.fellow_members(guest) >= group.max_per_host

    def soft_cost(self, guest: PlannedGuest, source: 'PlannedHost') -> int:
        """Return how much worse than a source this host suits a soft group."""
        group = guest.record.group
        if not (group and group.policy.startswith('soft-')):
            return 0
        more = self.fellow_members(guest) - source.fellow_members(guest)
        return -more if guest.wants_company else more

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
        source, target = guest.compute, self.compute
        if 0 < target.hypervisor_version < source.hypervisor_version:
            return f'the hypervisor is older than that of {source.name}'
        return live_migration.cpu_fault(
            record.cpu_model, source.known_map, target.known_map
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
    """One move of a plan, or a guest that stays."""

    planned_guest: PlannedGuest
    method: Method
    #: The destination before the step. None if the scheduler is to choose.
    target: PlannedHost | None = None
    claim: ExpectedClaim | None = None
    #: The source's free CPUs before the step.
    source_free: Mask | None = None
    #: How much worse the guest's soft server group is served afterwards.
    soft_cost: int = 0
    #: The next best destinations at this point of the plan.
    alternatives: tuple[str, ...] = ()
    #: Why the step is not a live migration.
    reason: str = ''
    #: The hosts that must still be disabled or down, if the scheduler chooses.
    closed_hosts: tuple[str, ...] = ()

    @property
    def guest(self) -> inventory.Guest:
        return self.planned_guest.record

    @property
    def source(self) -> str:
        return self.planned_guest.compute.name

    @property
    def destination(self) -> str | None:
        return self.target.name if self.target else None

    @property
    def hosts(self) -> tuple[str, ...]:
        """Return the source, and the destination if there is one."""
        return self.source, *filter(None, [self.destination])

    @property
    def is_move(self) -> bool:
        return self.method in (Method.LIVE, Method.COLD)

    @property
    def by_scheduler(self) -> bool:
        return self.is_move and not self.target

    @property
    def restarts(self) -> bool:
        return self.method is Method.COLD and self.guest.state != 'stopped'

    @property
    def copied_mib(self) -> int:
        """Return the memory that the step copies between hosts."""
        live = self.method is Method.LIVE
        return self.guest.flavor.memory_mib if live else 0

    @property
    def extra_cpus(self) -> int:
        """Count the CPUs that a larger fence would add to the guest's own."""
        if not self.claim:
            return 0
        after = self.claim.assignment.owned.bit_count()
        return max(after - self.guest.assignment.owned.bit_count(), 0)

    @property
    def changes_zone(self) -> bool:
        zone = self.planned_guest.compute.zone
        return bool(self.target and self.target.compute.zone != zone)

    @property
    def loss(self) -> str | None:
        """Describe the alignment that the guest may lose, or return None."""
        before = self.planned_guest.alignment
        if self.by_scheduler and before:
            return 'the scheduler may choose a host that aligns it worse'
        return self.claim and loss(before, self.claim.alignment)

    @property
    def warnings(self) -> list[str]:
        """Describe what the guest's owner may mind, apart from ``loss``."""
        if not self.is_move:
            return []
        guest, found = self.guest, []
        if guest.locked:
            found.append('it is locked')
        if guest.has_sriov_ports and self.method is Method.LIVE:
            found.append('Nova unplugs its SR-IOV ports while it moves')
        if extra := self.extra_cpus:
            owned = guest.assignment.owned.bit_count()
            found.append(
                f'with a larger fence it would own {owned + extra} CPUs, not '
                f'{owned}'
            )
        if self.by_scheduler and guest.flavor.spec.pins_l3:
            found.append('the scheduler may give it a larger fence')
        if self.soft_cost > 0 and not self.planned_guest.wants_company:
            found.append('it would join more of its soft-anti-affinity group')
        if self.target and self.changes_zone:
            found.append(f'it would be in zone {self.target.compute.zone}')
        return found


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
        source = self.hosts[guest.compute.name]
        return target.why_refused(guest, method, claim) or Step(
            guest,
            method,
            target,
            claim,
            source.ledger.free,
            target.soft_cost(guest, source),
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
