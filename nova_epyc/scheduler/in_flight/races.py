# SPDX-License-Identifier: Apache-2.0
"""In nova-scheduler: keeps concurrent requests from racing for one unit.

Placement is the one record that all schedulers share. So a request looks at a
host's other consumers before it allocates there, and again afterwards. Of two
that allocate at once, at least one sees the other.

The host's claim has the last word, so whatever fails here leaves the request
to go on as it would on stock Nova.
"""

from collections.abc import Callable
import dataclasses
import functools
import random
import time
from typing import Any

from oslo_log import log as logging

from nova_epyc import conf
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler import search
from nova_epyc.scheduler.in_flight import forecast
from nova_epyc.scheduler.in_flight import guests
from nova_epyc.scheduler.in_flight import room
from nova_epyc.scheduler.in_flight.forecast import Verdict
from nova_epyc.seams import base
from nova_epyc.seams import convert

LOG = logging.getLogger(__name__)

_ATTEMPTS = 3
_SECONDS_APART = 0.5


def _claim_resources(
    original: Callable[..., Any],
    context: Any,
    client: Any,
    spec_obj: Any,
    instance_uuid: str,
    alloc_req: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def allocate() -> Any:
        return original(
            context,
            client,
            spec_obj,
            instance_uuid,
            alloc_req,
            *args,
            **kwargs,
        )

    bid = None
    with base.failing_open('read the request'):
        bid = _bid(context, client, spec_obj, instance_uuid, alloc_req)
    return bid.make(allocate) if bid else allocate()


@dataclasses.dataclass
class _Bid:
    """One guest's wish for one host."""

    context: Any
    client: Any
    search: search.Search
    uuid: str
    guest: room.PendingGuest
    group: Any
    host: Any
    #: The resource providers that it would allocate from.
    providers: set[str]
    #: How many guests were yet to claim there, at the last look.
    ahead: int = 0

    def make(self, allocate: Callable[[], Any]) -> Any:
        """Allocate on the host, unless guests in flight leave no room."""
        for _ in range(_ATTEMPTS):
            began = time.monotonic()
            others = before = self._others()
            if not self._has_room(before):
                break
            if not (answer := allocate()):
                self._lose_to(others)
                return answer
            others = self._others()
            if before is None or others is None or others <= before:
                return answer
            if self._has_room(others):
                return answer
            if not self._withdraw():
                # Nova would add its next host to an allocation that is left,
                # so the guest stays. Asking again mends a half-done DELETE.
                return allocate() is not False
            # The other may be backing off too. Then the quicker one wins, if
            # they part by about as long as an attempt takes.
            apart = max(time.monotonic() - began, _SECONDS_APART)
            time.sleep(random.uniform(0, apart))
        else:
            self.search.latest.collided = True
        self._lose_to(others)
        LOG.info(
            'Skipping host %s: guests that are on their way there leave no '
            'room.',
            self.host.host,
            instance_uuid=self.uuid,
        )
        return False

    def _lose_to(self, others: set[str] | None) -> None:
        if rivals := (others or set()) - set(self.search.guests):
            self.search.latest.rivals[self.host.uuid] = rivals, self.ahead

    def _others(self) -> set[str] | None:
        with base.failing_open(f'list the guests of host {self.host.host}'):
            found = self.client.get_allocations_for_resource_provider(
                self.context, self.host.uuid
            )
            return set(found.allocations) - {self.uuid}
        return None

    def _has_room(self, others: set[str] | None) -> bool:
        verdict = Verdict.ROOM
        if others:
            with base.failing_open(f'count the guests of {self.host.host}'):
                verdict = self._verdict(others)
        if verdict is Verdict.DOUBT and not self.search.accept_doubtful_hosts:
            self.search.latest.doubted = True
            return False
        return verdict is not Verdict.FULL

    def _verdict(self, others: set[str]) -> Verdict:
        siblings = dict.fromkeys(self.search.guests, self.guest)
        left, ahead = guests.read(self.context, self.host, others, siblings)
        self.ahead = len(ahead)
        verdict = forecast.verdict(left, ahead, self.guest)
        if verdict is Verdict.ROOM and self._crowds_group(others):
            return Verdict.DOUBT
        return verdict

    def _crowds_group(self, others: set[str]) -> bool:
        """Nova's filter misses a member that is in flight, or may revert.

        The compute node then refuses the second member, and packing is what
        sends both to one host.
        """
        if convert.field(self.group, 'policy') != 'anti-affinity':
            return False
        most = int(self.group.rules.get('max_server_per_host', 1))
        there = others | guests.moving(self.context, self.host)
        return len(there & set(self.group.members) - {self.uuid}) >= most

    def _withdraw(self) -> bool:
        with base.failing_open(f'withdraw from host {self.host.host}'):
            held = self.client.get_allocs_for_consumer(self.context, self.uuid)
            undo = functools.partial(
                self.client.delete_allocation_for_instance, force=True
            )
            if held['allocations'].keys() - self.providers:
                # An evacuation holds its source too, under the same consumer.
                undo = functools.partial(
                    self.client.remove_provider_tree_from_instance_allocation,
                    root_rp_uuid=self.host.uuid,
                )
            return bool(undo(self.context, self.uuid))
        return False


def _bid(
    context: Any, client: Any, spec_obj: Any, uuid: str, alloc_req: Any
) -> _Bid | None:
    """None where there is no race of ours to avoid."""
    current = search.CURRENT.get()
    if current is None or not conf.CONF.epyc.avoid_races:
        return None
    providers = set(alloc_req['allocations'])
    host = next(h for h in current.latest.hosts if h.uuid in providers)
    guest = room.PendingGuest.of_spec(spec_obj)
    allocator = fitting.allocator_of(host)
    if allocator.check(guest.request) or not allocator.host_map.offers_l3:
        return None
    group = convert.field(spec_obj, 'instance_group')
    return _Bid(context, client, current, uuid, guest, group, host, providers)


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
            f'{base.PLACEMENT}.get_allocs_for_consumer',
            'self context consumer',
        ),
        base.Point(
            f'{base.PLACEMENT}.remove_provider_tree_from_instance_allocation',
            'self context consumer_uuid root_rp_uuid',
        ),
    ),
)
