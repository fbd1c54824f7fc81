# SPDX-License-Identifier: Apache-2.0
"""Explains why each host takes or refuses a flavor or a server."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core import words
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.guest import migration
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import alignment
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import live_migration

FITS = 'fits'
#: The codes of hosts that were never candidates, and so explain nothing.
_NOT_CANDIDATES = (Code.SOURCE, Code.CELL, Code.ZONE)


class Answer(NamedTuple):
    host: str
    #: ``FITS``, or the refusal's code.
    code: str
    reason: str
    #: None if the guest fits; 0 is a near miss and 1 is hopeless.
    shortfall: float | None


class Question:
    """Where a new guest of a flavor could boot."""

    def __init__(self, new_guest: admission.NewGuest) -> None:
        self.new_guest = new_guest

    def answers(self, hosts: Iterable[inventory.ComputeNode]) -> list[Answer]:
        """Return each host's answer: fits first, then the nearest misses."""
        found = []
        for host in hosts:
            answer = self._admit(host)
            if isinstance(answer, Refusal):
                code, reason, shortfall = answer
                found.append(Answer(host.name, str(code), reason, shortfall))
            else:
                reason = self._describe(host, answer)
                found.append(Answer(host.name, FITS, reason, None))
        return sorted(
            found, key=lambda a: (a.code != FITS, a.shortfall or 0, a.host)
        )

    def _admit(self, host: inventory.ComputeNode) -> Assignment | Refusal:
        return admission.admit(host, self.new_guest)

    def _describe(self, host: inventory.ComputeNode, got: Assignment) -> str:
        layout = host.host_map.host
        if not (self.new_guest.request.spec.pins_l3 and layout):
            return 'has room; Nova chooses the CPUs'
        return (
            f'would own CPUs {cpuset.to_text(got.owned)}, in '
            f'{words.count(got.span(layout), "CCX")}, and fence {got.fenced}'
        )


class ServerQuestion(Question):
    """Where a server could go, with its own image, zone, group and devices.

    :param source: The server's host, if it has one.
    """

    def __init__(
        self,
        cloud: inventory.CloudSnapshot,
        source: inventory.ComputeNode | None,
        guest: inventory.Guest,
    ) -> None:
        super().__init__(admission.NewGuest(guest.flavor, guest.request()))
        self._source, self._guest = source, guest
        self._members = collections.Counter(
            host.name
            for host in cloud.hosts
            for each in host.guests
            if guest.group
            and each.group == guest.group
            and each.move is not inventory.Move.IN
        )

    def _admit(self, host: inventory.ComputeNode) -> Assignment | Refusal:
        if refusal := next(self._refusals(host), None):
            return refusal
        answer = super()._admit(host)
        if isinstance(answer, Refusal) and answer.shortfall == 1:
            return answer
        return self._group_refusal(host) or answer

    def _refusals(self, host: inventory.ComputeNode) -> Iterator[Refusal]:
        source, guest = self._source, self._guest
        if host is source:
            yield Refusal(Code.SOURCE, 'the server is here now')
        cell = source.cell if source else guest.nova_cell
        if cell not in (None, host.cell):
            yield Refusal(
                Code.CELL, f'needs cell {cell}; this host is in {host.cell}'
            )
        if guest.zone not in (None, host.zone):
            yield Refusal(
                Code.ZONE,
                f'needs availability zone {guest.zone}; this host is in '
                f'{host.zone}',
            )

    def _group_refusal(self, host: inventory.ComputeNode) -> Refusal | None:
        group, here = self._guest.group, self._members[host.name]
        if group is None:
            return None
        if group.policy == 'anti-affinity' and here >= group.max_per_host:
            return Refusal(
                Code.GROUP,
                f'its anti-affinity group has '
                f'{words.count(here, "server")} here already',
            )
        # Nova counts the server itself, so even a lone member cannot leave.
        if group.policy == 'affinity' and self._members and not here:
            return Refusal(
                Code.GROUP, f'its affinity group is on {min(self._members)}'
            )
        return None

    def _describe(self, host: inventory.ComputeNode, got: Assignment) -> str:
        said = super()._describe(host, got)
        before = self._source and alignment.of_guest(self._source, self._guest)
        after = alignment.of(host.host_map, self.new_guest.request, got)
        if before and after and before.auto and after.worse_than(before):
            return f'{said}; it would be worse aligned than now'
        return said


class LiveQuestion(ServerQuestion):
    """Where a server could go without a restart."""

    def __init__(
        self,
        cloud: inventory.CloudSnapshot,
        source: inventory.ComputeNode | None,
        guest: inventory.Guest,
    ) -> None:
        if source is None or guest.state not in ('active', 'paused'):
            raise errors.InputError(
                f'only a running server can be live-migrated, and the state '
                f'of this one is {guest.state}'
            )
        super().__init__(cloud, source, guest)
        self._source_map = source.host_map
        self._obstacle = live_migration.obstacle(
            guest.flavor, self.new_guest.request
        )
        request = migration.live_request(
            source.host_map,
            self.new_guest.request,
            guest.assignment,
            guest.shape,
        )
        self.new_guest = admission.NewGuest(guest.flavor, request)

    def _refusals(self, host: inventory.ComputeNode) -> Iterator[Refusal]:
        yield from super()._refusals(host)
        if why := self._obstacle or live_migration.cpu_fault(
            self._guest.cpu_model, self._source_map, host.host_map
        ):
            yield Refusal(Code.NOT_LIVE, why)


def main_obstacle(answers: Iterable[Answer]) -> Answer | None:
    """Return the most telling refusal that no free space would lift.

    A host that is out of service, or was never in question, comes last.
    """
    hopeless = [a for a in answers if a.shortfall == 1]
    counts = collections.Counter((a.code, a.reason) for a in hopeless)
    return min(
        hopeless,
        key=lambda a: (
            a.code == Code.SOURCE,
            a.code in _NOT_CANDIDATES,
            a.code in (Code.UNAVAILABLE, Code.AGGREGATE, Code.NO_MAP),
            a.code not in (Code.RUNNING_SHAPE, Code.NOT_LIVE, Code.GROUP),
            -counts[a.code, a.reason],
        ),
        default=None,
    )
