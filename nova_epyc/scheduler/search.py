# SPDX-License-Identifier: Apache-2.0
"""One request's search for hosts, which may take several tries.

Nova hands each of its steps only a part of the request, so the patches of
those steps share what they know through ``CURRENT``.

Placement cannot see a fence. A host that is full of fences still shows free
``PCPU``, so it can crowd a host that has room out of a cut-off list of
candidates. And a host can look full of guests in flight that are about to
withdraw. A refusal with any other cause is final, as on stock Nova.
"""

import collections
from collections.abc import Hashable, Sequence
import contextvars
import dataclasses
import functools
import time
from typing import Any

from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor import our_keys
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler.in_flight.room import PendingGuest
from nova_epyc.scheduler.in_flight.room import Room

#: The search gives up so many seconds after its first try has failed.
RETRY_SECONDS = 60.0
#: Each wider query asks Placement for so many times more candidates.
_LIMIT_STEP = 4
_MOST_LIMIT_FACTOR = 64
#: How many hosts may fail to hold an affinity group before it is refused.
_MOST_GROUP_HOSTS = 10
#: How many tries in a row may be lost to guests in flight.
_MOST_RACES = 10
#: About how long a guest in flight takes to claim or to withdraw.
_SETTLING_SECONDS = 1.0


@dataclasses.dataclass
class Try:
    """What one pass through Nova's scheduler found. Hosts are by UUID."""

    #: How many allocation candidates Placement gave. None is no answer yet.
    candidates: int | None = None
    #: Whether Placement's list of candidates reached its limit.
    cut_off: bool = False
    #: Placement's provider summaries.
    providers: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: The ``HostState`` of each host that passed the filters.
    passed: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: The ``HostState`` of each host that our filter refused.
    refused: list[Any] = dataclasses.field(default_factory=list)
    #: The refusal of the nearest miss, if our filter left no host.
    nearest_miss: Refusal | None = None
    #: How many guests of the request are allocated on each host.
    placed: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )
    #: The ``HostAllocator`` of each host that Nova has tried to allocate on.
    allocators: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: The hosts that were lost to guests in flight. The value changes when
    #: one of those guests claims or withdraws.
    lost: dict[str, Hashable] = dataclasses.field(default_factory=dict)
    #: Whether a guest with ``hw:l3_pinning`` was in flight to a lost host.
    fence_in_flight: bool = False
    #: Whether the guest and another request withdrew for each other.
    collided: bool = False
    #: Whether a host was skipped although the guest might have fitted there.
    doubted: bool = False
    #: Whether a host was skipped as too small for a new affinity group.
    group_too_large: bool = False

    def free_in_placement(self, provider: str, resource: str) -> int:
        """Return how much of a resource was free when the try began."""
        resources = self.providers.get(provider, {}).get('resources', {})
        found = resources.get(resource)
        return int(found['capacity'] - found['used']) if found else 0

    def cpus_in_placement(self, provider: str) -> int | None:
        """Return the CPUs that were allocated when the try began, if known."""
        if provider not in self.providers:
            return None
        resources = self.providers[provider]['resources']
        return sum(
            resources[name]['used']
            for name in (needs.PCPU, needs.VCPU)
            if name in resources
        )


@dataclasses.dataclass
class Search:
    #: The request's ``RequestSpec``, as it was before the first try.
    spec_obj: Any
    #: The UUIDs of the request's guests.
    uuids: Sequence[str]
    #: Whether the guests have dedicated CPUs. No others are tried again.
    pinned: bool
    #: Whether Nova tries an alternate if the host's claim fails.
    can_reschedule: bool = False
    #: The multiple of ``max_placement_results`` to ask Placement for.
    limit_factor: int = 1
    accept_doubtful_hosts: bool = False
    #: Whether any try has lost a host to guests in flight.
    contended: bool = False
    #: The UUIDs of the hosts that could not hold the whole affinity group.
    failed_group_hosts: set[str] = dataclasses.field(default_factory=set)
    latest: Try = dataclasses.field(default_factory=Try)
    _races: list[dict[str, Hashable]] = dataclasses.field(default_factory=list)
    _deadline: float | None = None

    @functools.cached_property
    def guest(self) -> PendingGuest:
        """Return what each guest of the request asks of a host."""
        return PendingGuest.of_spec(self.spec_obj)

    @property
    def starts_affinity_group(self) -> bool:
        """Say whether the first guest's host decides the host of the rest."""
        return (
            len(self.uuids) > 1
            and fitting.group_policy(self.spec_obj) == 'affinity'
            and not self.spec_obj.instance_group.hosts
        )

    def prepare_retry(self) -> str | None:
        """Set up another try and say what it changes, if one could help."""
        if change := self.pinned and self._change(self.latest):
            self.latest = Try()
        return change or None

    def _change(self, failed: Try) -> str | None:
        self._deadline = self._deadline or time.monotonic() + RETRY_SECONDS
        in_time = time.monotonic() < self._deadline
        if (
            in_time
            and failed.cut_off
            and self.limit_factor < _MOST_LIMIT_FACTOR
            and self._fences_hide_room(failed)
        ):
            self.limit_factor *= _LIMIT_STEP
            return 'with more candidates from Placement'
        if not self._lost_hosts_would_do(failed):
            return None
        # A burst moves from host to host, so each looks full in turn. And a
        # doubt ends once the guests in flight have claimed.
        moved_on = failed.collided or failed.lost not in self._races
        if in_time and moved_on and len(self._races) < _MOST_RACES:
            self._races.append(failed.lost)
            time.sleep(_SETTLING_SECONDS)
            return 'as other requests may have claimed or withdrawn'
        # Stock Nova would have used these hosts, so it is never too late.
        if failed.doubted:
            self.accept_doubtful_hosts, self._races = True, [failed.lost]
            return 'with the hosts that other requests may fill first'
        if (
            in_time
            and failed.placed
            and self.starts_affinity_group
            and len(self.failed_group_hosts) < _MOST_GROUP_HOSTS
        ):
            self.failed_group_hosts.update(failed.placed)
            return 'with another host for the affinity group'
        return None

    def _fences_hide_room(self, failed: Try) -> bool:
        """Say whether a candidate was useless only because of our keys."""
        lost = [failed.passed[uuid] for uuid in failed.lost]
        return failed.fence_in_flight or any(
            self._fences_fill(host, failed) for host in failed.refused + lost
        )

    def _fences_fill(self, host: Any, failed: Try) -> bool:
        request = self.guest.request
        ledger = fitting.ledger_of(host, host.numa_topology)
        pcpus = dict(request.needs.amounts).get(needs.PCPU, 0)
        offered = failed.free_in_placement(host.uuid, needs.PCPU)
        offered -= pcpus * failed.placed[host.uuid]
        if offered < pcpus:
            return False
        if ledger.host_map.offers_l3 and offered > ledger.free.bit_count():
            # The host has fences. Would the guest fit it without any?
            ledger = ledger.emptied()
        elif not request.spec.needs_driver:
            return False
        # Placement cannot see the guest's own need for whole units either.
        return any(
            not isinstance(ledger.fit(without_keys), Refusal)
            for without_keys in (
                dataclasses.replace(split, spec=our_keys.PLAIN)
                for split in request.splits
            )
        )

    def _lost_hosts_would_do(self, failed: Try) -> bool:
        """Say whether the request would fit with no guests in flight."""
        missing = len(self.uuids) - failed.placed.total()
        for uuid in failed.lost:
            # The filter has shown that each of them holds one more guest.
            room = Room.of_host_state(failed.passed[uuid])
            missing -= max(1, room.count(self.guest, missing))
            if missing <= 0:
                return True
        return False


#: Set while the scheduler works on guests that are pinned or need our driver.
CURRENT: contextvars.ContextVar[Search | None] = contextvars.ContextVar(
    'search', default=None
)
