# SPDX-License-Identifier: Apache-2.0
"""One request's search for hosts, which may take several tries.

Nova hands each of its steps only a part of the request, so the patches of
those steps share what they know through this.
"""

from collections.abc import Sequence
import contextvars
import dataclasses
import time
from typing import Any

#: How many hosts may fail to hold an affinity group before it is refused.
_MOST_PASSED_OVER = 10
#: How many tries in a row may be lost to guests that come and go.
_MOST_RACES = 10
#: About how long a guest in flight takes to claim or to withdraw.
_SETTLING_SECONDS = 1.0

#: By a host's UUID: its other consumers, and how many are yet to claim.
Rivals = dict[str, tuple[set[str], int]]


@dataclasses.dataclass
class Try:
    """What one pass through Nova's scheduler found."""

    #: The ``HostState`` objects for the next guest, best first.
    hosts: Sequence[Any] = ()
    #: Placement's list of candidates reached ``max_placement_results``.
    cut_off: bool = False
    #: The hosts that passed the filters, and were then lost to other guests.
    rivals: Rivals = dataclasses.field(default_factory=dict)
    #: On one of them, the guest and its rivals withdrew for each other.
    collided: bool = False
    #: A host was skipped although the guest might have fitted there.
    doubted: bool = False
    #: The UUID of the host that a new affinity group was started on.
    group_host: str | None = None


@dataclasses.dataclass
class Search:
    #: The UUIDs of the request's guests.
    guests: Sequence[str]
    #: Ask Placement for every candidate.
    unlimited: bool = False
    #: Take a host even where the guest's claim is in doubt.
    accept_doubtful_hosts: bool = False
    #: The UUIDs of the hosts that could not hold the whole group.
    passed_over: set[str] = dataclasses.field(default_factory=set)
    #: Whom earlier tries lost to.
    races: list[Rivals] = dataclasses.field(default_factory=list)
    latest: Try = dataclasses.field(default_factory=Try)

    def widen(self) -> str | None:
        """Prepare another try and say what it changes, if one could help."""
        failed, self.latest = self.latest, Try()
        if failed.cut_off:
            self.unlimited = True
            return 'with every candidate that Placement has'
        new_rivals = failed.rivals and failed.rivals not in self.races
        if (new_rivals or failed.collided) and len(self.races) < _MOST_RACES:
            # A burst moves from host to host, so each looks full in turn.
            # And a doubt ends once the guests in flight have claimed.
            self.races.append(failed.rivals)
            time.sleep(_SETTLING_SECONDS)
            return 'as other requests may have claimed or withdrawn'
        if failed.doubted:
            self.accept_doubtful_hosts, self.races = True, [failed.rivals]
            return 'with the hosts that other requests may fill first'
        if failed.group_host and len(self.passed_over) < _MOST_PASSED_OVER:
            self.passed_over.add(failed.group_host)
            return 'with another host for the affinity group'
        return None


#: Set while the scheduler works on a request for pinned guests.
CURRENT: contextvars.ContextVar[Search | None] = contextvars.ContextVar(
    'search', default=None
)
