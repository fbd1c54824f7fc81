# SPDX-License-Identifier: Apache-2.0
"""Gives each row its own column at the least total cost."""

from collections.abc import Sequence
import operator

Row = Sequence[int | None]
#: A row whose costs have several terms, the main one first. None is negative.
RowOfTerms = Sequence[tuple[int, ...] | None]


def assign(rows: Sequence[Row]) -> list[int] | None:
    """Return a column for each row, or None if they cannot all have one.

    A cost of None forbids the pair.
    """
    return _hungarian(rows, range(len(rows)))


def assign_by(
    kinds: Sequence[RowOfTerms], kind_of: Sequence[int]
) -> list[int] | None:
    """Do as ``assign``, for costs of several terms and rows that repeat.

    :param kinds: The rows that differ.
    :param kind_of: For each row, its index in ``kinds``.
    """
    count = len(kind_of)
    if len(kinds) > 1:
        return _hungarian(_as_numbers(kinds, count), kind_of)
    # Equal rows, the usual case, need only a sort.
    allowed = sorted([(cost, n) for n, cost in enumerate(kinds[0]) if cost])
    if len(allowed) < count:
        return None
    return sorted([column for _, column in allowed[:count]])


def _as_numbers(kinds: Sequence[RowOfTerms], count: int) -> list[Row]:
    """Weigh the terms so that no sum of lesser ones outweighs a greater."""
    costs = {cost for row in kinds for cost in row if cost}
    # Two paths that the search compares add or subtract two costs a row each.
    ratio = 4 * count * max(map(max, costs), default=0) + 1
    terms = max(map(len, costs), default=0)
    weights = [ratio**power for power in reversed(range(terms))]
    numbers = {cost: sum(map(operator.mul, cost, weights)) for cost in costs}
    return [[numbers[cost] if cost else None for cost in row] for row in kinds]


def _hungarian(
    kinds: Sequence[Row], kind_of: Sequence[int]
) -> list[int] | None:
    """Solve by the Hungarian method, in O(rows^2 x columns) steps."""
    rows = [kinds[kind] for kind in kind_of]
    width = len(rows[0])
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
                # An equal row, met later, can reach nothing more cheaply.
                if kind_of[row] in scanned:
                    continue
                scanned.add(kind_of[row])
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
