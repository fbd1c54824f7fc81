# SPDX-License-Identifier: Apache-2.0
"""Gives each row its own column at the least total cost."""

from collections.abc import Sequence

Row = Sequence[int | None]


def assign(rows: Sequence[Row]) -> list[int] | None:
    """The column of each row, or None if they cannot all have one.

    A cost of None forbids the pair. Equal rows, the usual case, need only a
    sort. Otherwise this is the Hungarian method: O(rows^2 x columns).
    """
    first = rows[0]
    if all(row is first for row in rows):
        allowed = sorted((c, n) for n, c in enumerate(first) if c is not None)
        if len(allowed) < len(rows):
            return None
        return sorted(column for _, column in allowed[: len(rows)])

    width = len(first)
    row_price = [0] * len(rows)
    column_price = [0] * width
    holder: dict[int, int] = {}
    held: dict[int, int] = {}
    for newcomer in range(len(rows)):
        # Dijkstra over reduced costs, from the new row to a vacant column.
        reach: dict[int, int] = {}
        via: dict[int, int] = {}
        settled: dict[int, int] = {}
        scanned = set()
        frontier, base = [newcomer], 0
        while True:
            for row in frontier:
                # A row's twin, met later, can reach nothing more cheaply.
                if id(rows[row]) in scanned:
                    continue
                scanned.add(id(rows[row]))
                offset = base - row_price[row]
                for column, cost in enumerate(rows[row]):
                    if cost is not None and column not in settled:
                        cost += offset - column_price[column]
                        if column not in reach or cost < reach[column]:
                            reach[column], via[column] = cost, row
            if not reach:
                return None
            # Ties are the rule, so all the nearest are settled at once.
            base = min(reach.values())
            nearest = [n for n, length in reach.items() if length == base]
            if vacant := [n for n in nearest if n not in holder]:
                column = min(vacant)
                break
            for column in nearest:
                settled[column] = reach.pop(column)
            frontier = [holder[column] for column in nearest]

        row_price[newcomer] += base
        for other, length in settled.items():
            column_price[other] -= base - length
            row_price[holder[other]] += base - length
        while True:
            row = via[column]
            vacated = held.get(row, -1)
            holder[column], held[row] = row, column
            if row == newcomer:
                break
            column = vacated
    return [held[row] for row in range(len(rows))]
