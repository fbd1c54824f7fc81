# SPDX-License-Identifier: Apache-2.0
"""In nova-scheduler: keeps concurrent requests from racing for one unit.

Placement is the one record that all schedulers share. So a request lists a
host's other consumers after it allocates there, and withdraws if they leave
no room. Of two that allocate at once, at least one sees the other.

The host's claim has the last word, so whatever fails here leaves the request
to go on as it would on stock Nova.
"""

from collections.abc import Callable, Collection, Hashable
import functools
import random
import time
from typing import Any

from oslo_log import log as logging

from nova_epyc import conf
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler import multi_create
from nova_epyc.scheduler import search
from nova_epyc.scheduler.in_flight import guests
from nova_epyc.scheduler.in_flight.forecast import ClaimForecast
from nova_epyc.scheduler.in_flight.forecast import Prediction
from nova_epyc.scheduler.in_flight.room import PendingGuest
from nova_epyc.seams import base
from nova_epyc.seams import convert

LOG = logging.getLogger(__name__)

_ATTEMPTS = 3
_SECONDS_APART = 0.5


def _claim_resources(
    original: Callable[..., Any],
    /,
    ctx: Any,
    client: Any,
    spec_obj: Any,
    instance_uuid: str,
    alloc_req: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def claim() -> Any:
        return original(
            ctx, client, spec_obj, instance_uuid, alloc_req, *args, **kwargs
        )

    current = search.CURRENT.get()
    if current is None or not current.pinned:
        return claim()

    host = allocator = None
    with base.failing_open('read the request'):
        providers, passed = alloc_req['allocations'], current.latest.passed
        host = next(passed[uuid] for uuid in providers if uuid in passed)
        if not multi_create.holds_group(current, host, alloc_req):
            return False
        allocator = _allocator_for(ctx, client, current, host)
    if allocator:
        answer = allocator.allocate(instance_uuid, providers, claim)
    else:
        answer = claim()
    if answer and host:
        current.latest.placed[host.uuid] += 1
    return answer


def _allocator_for(
    context: Any, client: Any, current: search.Search, host: Any
) -> 'HostAllocator | None':
    """Return the try's allocator for a host, or None to leave it to Nova."""
    if not (
        conf.CONF.epyc.avoid_races
        and fitting.allocator_of(host).host_map.offers_l3
    ):
        return None
    if _is_quiet_plain_build(current, host):
        return None
    known: dict[str, HostAllocator] = current.latest.allocators
    if host.uuid not in known:
        known[host.uuid] = HostAllocator(context, client, current, host)
    return known[host.uuid]


def _is_quiet_plain_build(current: search.Search, host: Any) -> bool:
    """Say whether one plain guest goes where nothing was in flight.

    Such a guest pays nothing for fences. It can still meet a request of the
    same moment, as on stock Nova, and Nova then reschedules it.
    """
    if (
        not current.can_reschedule
        or len(current.uuids) > 1
        or current.contended
        or convert.spec_of(current.spec_obj.flavor).pins_l3
    ):
        return False
    # A guest in flight counts in Placement, but not yet on its host.
    allocated = current.latest.cpus_in_placement(host.uuid)
    return bool(allocated == host.vcpus_used)


class HostAllocator:
    """Allocates a request's guests on one host, during one try.

    It keeps what it has read, so a multi-create reads the databases again
    only when another request comes to the host.
    """

    def __init__(
        self, context: Any, client: Any, current: search.Search, host: Any
    ) -> None:
        self._context, self._client = context, client
        self._search, self._try, self._host = current, current.latest, host
        self._own = set(current.uuids)
        self._plain = not convert.spec_of(current.spec_obj.flavor).pins_l3
        # As the filter saw the host, before this request consumed from it.
        self._filtered_topology = host.numa_topology
        self._filtered_instances = host.num_instances
        #: The other consumers that the last read took into account.
        self._counted: set[str] = set()
        #: None while the filter's view of the host is all there is to know.
        self._found: guests.HostGuests | None = None
        self._forecast: ClaimForecast | None = None
        self._group_members = 0
        #: The provider's generation after this request's last allocation.
        self._generation: int | None = None
        self._skipped = self._placement_refused = False

    def allocate(
        self, uuid: str, providers: Collection[str], claim: Callable[[], Any]
    ) -> Any:
        """Allocate a guest, unless the guests in flight leave no room.

        :param claim: Nova's own allocation, whose answer is returned.
        """
        if self._skipped:
            return False
        for attempt in range(_ATTEMPTS):
            began = time.monotonic()
            looked = bool(attempt) or self._must_look_first()
            if looked:
                self._read(self._other_consumers())
                if not self._has_room():
                    break
            if not (answer := claim()):
                self._note_refusal_by_placement()
                return answer
            if self._only_we_allocated():
                return answer
            others = self._other_consumers()
            if others <= self._counted:
                return answer
            self._read(others)
            if self._has_room():
                return answer
            if not self._withdraw(uuid, providers):
                # Nova would add its next host to an allocation that is left,
                # so the guest stays. Asking again mends a half-done DELETE.
                return claim() is not False
            if looked and attempt + 1 < _ATTEMPTS:
                # The other may be backing off too. Then the quicker one wins,
                # if they part by about as long as an attempt takes.
                apart = max(time.monotonic() - began, _SECONDS_APART)
                time.sleep(random.uniform(0, apart))
        else:
            self._try.collided = True
        self._skipped = True
        self._try.doubted |= self._predict() is Prediction.DOUBTFUL
        self._note_loss()
        LOG.info(
            'Skipping host %s: guests that are on their way there leave no '
            'room.',
            self._host.host,
            instance_uuid=uuid,
        )
        return False

    def _must_look_first(self) -> bool:
        """Say whether to read the host before allocating, as well as after."""
        if self._try.placed[self._host.uuid] or self._counted:
            return not self._has_room()
        # Looking first only saves a withdrawal. Nova spreads plain guests, so
        # they seldom meet another request, and they should not pay for it.
        return not self._plain or self._search.contended

    def _only_we_allocated(self) -> bool:
        """Say whether no other request came since our last guest did."""
        # A list of consumers grows with each guest of a multi-create. The
        # generation costs less, and every allocation raises it by one.
        if not self._try.placed[self._host.uuid]:
            return False
        last, self._generation = self._generation, None
        with base.failing_open(f'read the provider of {self._host.host}'):
            answer = self._client.get(
                f'/resource_providers/{self._host.uuid}',
                global_request_id=self._context.global_id,
            )
            self._generation = answer.json()['generation']
        return last is not None and self._generation == last + 1

    def _other_consumers(self) -> set[str]:
        with base.failing_open(f'list the guests of host {self._host.host}'):
            found = self._client.get_allocations_for_resource_provider(
                self._context, self._host.uuid
            )
            return set(found.allocations) - self._own
        return set()

    def _read(self, others: set[str]) -> None:
        """Find out which of a host's other consumers are in flight."""
        self._counted, self._group_members = others, 0
        self._found = self._forecast = None
        with base.failing_open(f'count the guests of {self._host.host}'):
            if not others or (self._plain and self._filter_saw(others)):
                return
            found = guests.read(self._context, self._host, others)
            self._found = found
            if not (self._plain and self._adds_nothing(found)):
                ahead = list(found.in_flight.values())
                self._forecast = ClaimForecast(found.room, ahead)
            self._group_members = self._count_members(others - found.lost)

    def _filter_saw(self, others: set[str]) -> bool:
        """Say whether the filter's view of the host had just these guests."""
        return bool(
            len(others) == self._filtered_instances
            and others <= self._host.instances.keys()
        )

    def _adds_nothing(self, found: guests.HostGuests) -> bool:
        """Say whether a forecast would only repeat Nova's slow NUMA fit."""
        filtered = fitting.ledger_of(self._host, self._filtered_topology)
        return (
            not (found.in_flight or self._search.guest.devices)
            and found.room.ledger.nodes == filtered.nodes
        )

    def _count_members(self, others: set[str]) -> int:
        # Nova's anti-affinity filter misses a member that is in flight, or
        # that may revert. The compute node then refuses the second member,
        # and packing is what sends both to one host.
        spec_obj = self._search.spec_obj
        if fitting.group_policy(spec_obj) != 'anti-affinity':
            return 0
        there = others | guests.moving(self._context, self._host)
        return len(there & set(spec_obj.instance_group.members) - self._own)

    def _predict(self) -> Prediction:
        earlier = self._try.placed[self._host.uuid]
        with base.failing_open(f'count the guests of {self._host.host}'):
            if self._forecast:
                found = self._forecast.predict(self._search.guest, earlier)
                if found is not Prediction.FITS:
                    return found
            if self._group_members:
                rules = self._search.spec_obj.instance_group.rules
                most = int(rules.get('max_server_per_host', 1))
                if self._group_members + earlier >= most:
                    return Prediction.DOUBTFUL
        return Prediction.FITS

    def _has_room(self) -> bool:
        prediction = self._predict()
        if prediction is Prediction.DOUBTFUL:
            return self._search.accept_doubtful_hosts
        return prediction is Prediction.FITS

    def _note_refusal_by_placement(self) -> None:
        # Nova asks again for each later guest of a multi-create.
        if self._placement_refused:
            return
        self._placement_refused = True
        if not (others := self._other_consumers()) <= self._counted:
            self._read(others)
        # Only a pinned guest ever withdraws.
        if any(guest.request.pinned_vcpus for guest in self._ahead()):
            self._note_loss()

    def _ahead(self) -> list[PendingGuest]:
        return list(self._found.in_flight.values()) if self._found else []

    def _note_loss(self) -> None:
        progress: Hashable = None
        if found := self._found:
            progress = frozenset(found.in_flight), found.room.ledger.free
        self._try.lost[self._host.uuid] = progress
        self._try.fence_in_flight |= any(
            guest.request.spec.pins_l3 for guest in self._ahead()
        )
        self._search.contended = True

    def _withdraw(self, uuid: str, providers: Collection[str]) -> bool:
        context, client = self._context, self._client
        with base.failing_open(f'withdraw from host {self._host.host}'):
            held = client.get_allocs_for_consumer(context, uuid)
            undo = functools.partial(
                client.delete_allocation_for_instance, force=True
            )
            if held['allocations'].keys() - providers:
                # An evacuation holds its source too, under the same consumer.
                undo = functools.partial(
                    client.remove_provider_tree_from_instance_allocation,
                    root_rp_uuid=self._host.uuid,
                )
            return bool(undo(context, uuid))
        return False


SEAM = base.Seam(
    'races',
    (
        base.Point(
            'nova.scheduler.manager:utils.claim_resources',
            'ctx client spec_obj instance_uuid alloc_req',
            _claim_resources,
        ),
        base.Point(
            f'{base.PLACEMENT}.delete_allocation_for_instance',
            'self context uuid consumer_type force',
        ),
        base.Point(
            f'{base.PLACEMENT}.get_allocations_for_resource_provider',
            'self context rp_uuid',
        ),
        base.Point(
            f'{base.PLACEMENT}.get', 'self url version global_request_id'
        ),
        base.Point(
            f'{base.PLACEMENT}.get_allocs_for_consumer',
            'self context consumer',
        ),
        base.Point(
            f'{base.PLACEMENT}.remove_provider_tree_from_instance_allocation',
            'self context consumer_uuid root_rp_uuid',
        ),
    ),
)
