# SPDX-License-Identifier: Apache-2.0
"""What became of the requests of a replay."""

import collections
from collections.abc import Iterable
import dataclasses
from typing import NamedTuple

from nova_epyc.core.flavor import needs
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.toolkit.cloud import admission


@dataclasses.dataclass
class RequestCounts:
    requests: int = 0
    #: The requests pinned in the fewest L3 domains that their host allows.
    aligned: int = 0
    refused: int = 0

    @classmethod
    def sum(cls, counts: Iterable['RequestCounts']) -> 'RequestCounts':
        columns = zip(*map(dataclasses.astuple, counts), strict=True)
        return cls(*map(sum, columns))


class Use(NamedTuple):
    """The CPUs in use in a whole fleet.

    Guests that a snapshot already had count as pinned, fences and all.
    """

    pinned: float = 0
    fenced: float = 0
    #: The vCPUs on shared CPUs.
    floating: float = 0

    def after(self, assignment: Assignment, guests: int) -> 'Use':
        pinned = assignment.owned.bit_count() - assignment.fenced
        floating = dict(assignment.needs.amounts).get(needs.VCPU, 0)
        return Use(
            self.pinned + guests * pinned,
            self.fenced + guests * assignment.fenced,
            self.floating + guests * floating,
        )


class Reason(NamedTuple):
    flavor: str
    #: A refusal code, with the resource class if Placement refused.
    cause: str


class Outcome:
    """The counts of requests and refusals of one or more replays."""

    def __init__(self) -> None:
        #: By the name of a flavor: the requests that pin CPUs, and the rest.
        self.pinned = collections.defaultdict[str, RequestCounts](
            RequestCounts
        )
        self.shared = collections.defaultdict[str, RequestCounts](
            RequestCounts
        )
        self.reasons = collections.Counter[Reason]()
        #: The first message of each reason.
        self.examples: dict[Reason, str] = {}
        self._uses: list[Use] = []

    def placed(
        self, new_guest: admission.NewGuest, use: Use, aligned: bool
    ) -> None:
        self._count(new_guest, use).aligned += aligned

    def refused(
        self, new_guest: admission.NewGuest, use: Use, cause: str, message: str
    ) -> None:
        self._count(new_guest, use).refused += 1
        reason = Reason(new_guest.flavor.name, cause)
        self.reasons[reason] += 1
        self.examples.setdefault(reason, message)

    def total(self, names: Iterable[str] | None = None) -> RequestCounts:
        """Sum the pinned requests of the named flavors, or of all."""
        return RequestCounts.sum(self.pinned[n] for n in names or self.pinned)

    def shared_total(self) -> RequestCounts:
        return RequestCounts.sum(self.shared.values())

    def mean_use(self) -> Use:
        """Average the fleet's use after each counted request."""
        columns = zip(*self._uses, strict=True)
        return Use(*(sum(each) / len(each) for each in columns))

    def _count(self, new_guest: admission.NewGuest, use: Use) -> RequestCounts:
        self._uses.append(use)
        kind = self.pinned if new_guest.request.pinned_vcpus else self.shared
        counts = kind[new_guest.flavor.name]
        counts.requests += 1
        return counts
