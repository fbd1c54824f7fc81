# SPDX-License-Identifier: Apache-2.0
"""Judges whether a guest will fit once those in flight have claimed.

Placement cannot reserve a CCX, so without this every request of a burst would
be sent to the same last free one. The guests may claim in any order, and the
order can decide who fits: small guests can break the units that a large one
needs.
"""

from collections.abc import Sequence
import enum
import functools

from nova_epyc.scheduler.in_flight.room import PendingGuest
from nova_epyc.scheduler.in_flight.room import Room

_Order = tuple[PendingGuest, ...]


class Verdict(enum.Enum):
    ROOM = enum.auto()
    #: It depends on who claims first. Any other host is better.
    DOUBT = enum.auto()
    FULL = enum.auto()


def verdict(
    room: Room, ahead: Sequence[PendingGuest], guest: PendingGuest
) -> Verdict:
    """Whether a guest fits without taking the place of one ahead of it."""

    @functools.cache
    def claimed(order: _Order) -> tuple[Room, _Order]:
        """What is left, and whose claims failed."""
        if not order:
            return room, ()
        left, lost = claimed(order[:-1])
        after = left.after(order[-1])
        return (after, lost) if after else (left, (*lost, order[-1]))

    def harmless(order: _Order) -> bool:
        _, lost = claimed(order)
        return not lost or (
            guest not in lost
            and all(len(lost) <= len(claimed(o)[1]) for o in _orders(ahead))
        )

    everyone = (*ahead, guest)
    if not any(each.request.spec.pins_l3 for each in everyone):
        # Only fences make this worse than on stock Nova, which would try.
        return Verdict.ROOM if harmless(everyone) else Verdict.DOUBT
    verdicts = {harmless(order) for order in _orders(everyone)}
    if verdicts == {True}:
        return Verdict.ROOM
    return Verdict.DOUBT if True in verdicts else Verdict.FULL


def _orders(guests: Sequence[PendingGuest]) -> set[_Order]:
    """The likeliest order of claims, and the extremes."""

    def size(guest: PendingGuest) -> int:
        return guest.request.pinned_vcpus

    return {
        tuple(guests),
        tuple(reversed(guests)),
        tuple(sorted(guests, key=size)),
        tuple(sorted(guests, key=size, reverse=True)),
    }
