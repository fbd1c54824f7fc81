# SPDX-License-Identifier: Apache-2.0
"""Remembers the moves that failed in a run, so that later plans avoid them."""

import collections
import enum
from typing import NamedTuple

from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.moving.planned import Method
from nova_epyc.toolkit.moving.planned import Step

#: After so many failures a guest, or a host, has had its turn.
TRIES = 3
#: The limit on a guest's tries, where the scheduler cannot be left to choose.
_MAX_TRIES = 20


class Failure(enum.Enum):
    #: The destination, or the scheduler, refused before anything moved.
    REFUSED = enum.auto()
    #: The migration began, and did not end well.
    ABORTED = enum.auto()
    #: The guest is not to be sent again, to any host.
    FINAL = enum.auto()
    #: Somebody else got to the guest first.
    BUSY = enum.auto()


class Outcome(NamedTuple):
    """How a move ended."""

    #: None if the guest arrived.
    failure: Failure | None
    reason: str = 'done'
    #: The destination that Nova chose, if it got so far.
    host: str | None = None


class _Try(NamedTuple):
    method: Method
    by_scheduler: bool
    outcome: Outcome


class FailureLog:
    def __init__(self) -> None:
        self._by_guest: dict[str, list[_Try]] = {}
        #: By host, the guests that it has not taken since it last took one.
        self._turned_away: dict[tuple[str, Method], list[inventory.Guest]] = (
            collections.defaultdict(list)
        )

    def __bool__(self) -> bool:
        return bool(self._by_guest)

    def add(self, step: Step, outcome: Outcome) -> None:
        host = step.destination or outcome.host
        if not outcome.failure:
            self._turned_away.pop((str(host), step.method), None)
            return
        self._by_guest.setdefault(step.guest.id, []).append(
            _Try(step.method, step.by_scheduler, outcome._replace(host=host))
        )
        if host and outcome.failure in (Failure.REFUSED, Failure.ABORTED):
            self._turned_away[host, step.method].append(step.guest)

    def _tries(self, guest: inventory.Guest, method: Method) -> list[_Try]:
        return [
            each
            for each in self._by_guest.get(guest.id, ())
            if each.method is method
            and each.outcome.failure is not Failure.BUSY
        ]

    def count(self, guest: inventory.Guest, method: Method) -> int:
        """Count a guest's failed moves by one method."""
        return len(self._tries(guest, method))

    def was_aborted(self, guest: inventory.Guest) -> bool:
        tries = self._by_guest.get(guest.id, ())
        return any(each.outcome.failure is Failure.ABORTED for each in tries)

    def hosts_tried(self, guest: inventory.Guest, method: Method) -> set[str]:
        tries = self._tries(guest, method)
        return {each.outcome.host for each in tries if each.outcome.host}

    def asked_scheduler(self, guest: inventory.Guest, method: Method) -> bool:
        return any(each.by_scheduler for each in self._tries(guest, method))

    def is_hopeless(self, guest: inventory.Guest, method: Method) -> bool:
        """Return whether no more moves of a guest are worth a try."""
        if guest.id not in self._by_guest:
            return False
        every = [each.outcome.failure for each in self._by_guest[guest.id]]
        if Failure.FINAL in every or every.count(Failure.BUSY) >= TRIES:
            return True
        tries = self._tries(guest, method)
        failures = [each.outcome.failure for each in tries]
        # A cold move that begins stops the guest, so one failure is enough.
        most = TRIES if method is Method.LIVE else 1
        return (
            len(tries) >= _MAX_TRIES
            or failures.count(Failure.ABORTED) >= most
            or any(
                each.by_scheduler and each.outcome.failure is Failure.REFUSED
                for each in tries
            )
        )

    def last_reason(self, guest: inventory.Guest) -> str | None:
        tries = self._by_guest.get(guest.id)
        return tries[-1].outcome.reason if tries else None

    def turned_away(self, host: str, method: Method) -> list[inventory.Guest]:
        """Return the guests that failed to reach a host since one last did."""
        return self._turned_away.get((host, method), [])

    def refuses_all(self, host: str, method: Method) -> bool:
        return len(self.turned_away(host, method)) >= TRIES
