# SPDX-License-Identifier: Apache-2.0
"""Predicts when moves start, if all take equally long.

Moves that share a host run in the plan's order, and others run at once.
"""

from collections.abc import Iterable


class Rounds:
    def __init__(self, parallel: int) -> None:
        self._parallel = parallel
        #: By host, the first round in which it has no move.
        self._free_from: dict[str, int] = {}
        self._moves = 0
        #: How many rounds the moves so far take.
        self.total = 0

    def earliest(self, *hosts: str) -> int:
        """Return the round in which a next move between hosts would start."""
        return max(
            self._moves // self._parallel,
            *(self._free_from.get(host, 0) for host in hosts),
        )

    def add(self, hosts: Iterable[str]) -> None:
        names = tuple(hosts)
        end = self.earliest(*names) + 1
        self._free_from.update(dict.fromkeys(names, end))
        self._moves += 1
        self.total = max(self.total, end)
