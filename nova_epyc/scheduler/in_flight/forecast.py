# SPDX-License-Identifier: Apache-2.0
"""Judges whether a guest will fit once the guests in flight have claimed.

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


class Prediction(enum.Enum):
    FITS = enum.auto()
    #: The guest fits in some orders of claims. Any other host is better.
    DOUBTFUL = enum.auto()
    FULL = enum.auto()


class ClaimForecast:
    """Plays the claims that one host is about to make."""

    def __init__(self, room: Room, ahead: Sequence[PendingGuest]) -> None:
        """:param ahead: Other requests' guests in flight, oldest first."""
        self._room, self._ahead = room, tuple(ahead)
        # Cached, because each guest of a multi-create replays the claims of
        # those before it.
        self._after = functools.cache(Room.after)

    def predict(self, guest: PendingGuest, earlier: int = 0) -> Prediction:
        """Say whether a guest fits without displacing a guest ahead of it.

        :param earlier: How many guests of the same request go there too.
        """
        ahead = (*self._ahead, *[guest] * earlier)
        everyone = (*ahead, guest)

        def harmless(order: _Order) -> bool:
            failed = self._failed_claims(order)
            if not failed or guest in failed:
                return not failed
            return all(
                len(failed) <= len(self._failed_claims(without))
                for without in _orders(ahead)
            )

        if not any(each.request.spec.pins_l3 for each in everyone):
            # Only fences make this worse than on stock Nova, which would try.
            fits = harmless(everyone)
            return Prediction.FITS if fits else Prediction.DOUBTFUL
        results = {harmless(order) for order in _orders(everyone)}
        if results == {True}:
            return Prediction.FITS
        return Prediction.DOUBTFUL if True in results else Prediction.FULL

    def _failed_claims(self, order: _Order) -> list[PendingGuest]:
        room, failed = self._room, []
        for guest in order:
            if left := self._after(room, guest):
                room = left
            else:
                failed.append(guest)
        return failed


def _orders(guests: _Order) -> set[_Order]:
    """Return the likeliest order of claims, and the extreme orders."""

    def size(guest: PendingGuest) -> int:
        return guest.request.pinned_vcpus

    return {
        guests,
        guests[::-1],
        tuple(sorted(guests, key=size)),
        tuple(sorted(guests, key=size, reverse=True)),
    }
