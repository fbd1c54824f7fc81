# SPDX-License-Identifier: Apache-2.0
"""Chooses a host node for each guest cell, without walking permutations.

Each node is tried as the *seed* that the other nodes must be near, and each
try is one assignment problem.
"""

from collections.abc import Iterable, Mapping, Sequence
import dataclasses
import functools
from typing import Any, NamedTuple

from nova_epyc.core.allocation import matching
from nova_epyc.core.allocation import rules

# Unequal cells cost cells^2 x nodes steps for each seed. Past this many steps
# only the best-fitting seeds are tried; a fit is still found if there is one.
_STEPS = 1000
# Where all nodes are equally far apart, each looks like a socket.
_MOST_SOCKETS = 4


class NodeCost(NamedTuple):
    """What a cell would cost on a node. Lower is better."""

    #: The node's free devices, if the guest asks for none.
    devices: int
    price: tuple[int, int]
    damage: tuple[int, ...]
    #: The node's place in Nova's order, which spreads guests or packs them.
    order: tuple[int, int]


Row = Sequence[NodeCost | None]


@dataclasses.dataclass(frozen=True)
class Affinity:
    """What PCI devices and networks ask of a guest's nodes."""

    required: rules.Rule | None = None
    #: A stricter rule, to be met where it can be.
    preferred: rules.Rule | None = None
    #: By node id, the free devices that this guest should leave room beside.
    spare: Mapping[int, int] = dataclasses.field(default_factory=dict)


class Problem(NamedTuple):
    """The input of ``choose``. Nodes are known by position in ``node_ids``."""

    node_ids: Sequence[int]
    #: For each kind of cell, its cost on each node.
    rows: Sequence[Row]
    #: For each cell, its index in ``rows``.
    row_of: Sequence[int]
    distances: Sequence[Sequence[int]]
    #: The distances between cells that a running guest was shown.
    wanted: Sequence[Sequence[int]] | None = None


#: The cost of one cell on one node: whether the node is optional, its free
#: devices, the price, the distance from the seed, and the rank of the fit.
_Terms = tuple[int, ...]


def choose(problem: Problem, affinity: Affinity) -> list[int] | None:
    """Return each cell's position in ``node_ids``, or None if none fits."""
    count = len(problem.row_of)
    checkers = [
        rules.Checker(rule, problem.node_ids)
        for rule in (affinity.preferred, affinity.required)
        if rule
    ]
    if count == 1:
        return _best_node(problem.rows[0], checkers)
    takes_every_node = count == len(problem.node_ids)
    if takes_every_node and len(problem.rows) == 1 and not problem.wanted:
        every = list(range(count))
        allowed = not checkers or checkers[-1].accepts(every)
        return every if all(problem.rows[0]) and allowed else None

    search = _Search(problem)
    best = search.best()
    if best is None or not checkers:
        return best.positions if best else None
    for checker in checkers:
        if checker.accepts(best.positions):
            return best.positions
        if choice := search.best_under(checker):
            return choice.positions
    return None


def _best_node(
    row: Row, checkers: Sequence[rules.Checker]
) -> list[int] | None:
    ranked = sorted((each, n) for n, each in enumerate(row) if each)
    if not checkers:
        return [ranked[0][1]] if ranked else None
    accepted = ([n] for c in checkers for _, n in ranked if c.accepts([n]))
    return next(accepted, None)


def _ranks(keys: Iterable[tuple[Any, ...]]) -> dict[tuple[Any, ...], int]:
    return {key: rank for rank, key in enumerate(sorted(set(keys)))}


class _Search:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        fits = {
            (each.devices, each.damage, each.order, position)
            for row in problem.rows
            for position, each in enumerate(row)
            if each
        }
        best_first = sorted(fits)
        #: The nodes that some cell can use, best fit first.
        self._usable = list(dict.fromkeys(fit[-1] for fit in best_first))
        # Unlike the fits themselves, their ranks can be added up.
        damages = _ranks(fit[:2] for fit in fits)
        orders = _ranks(fit[2] for fit in fits)
        # No sum of places in Nova's order may outweigh any damage.
        weight = len(orders) * len(problem.row_of)
        self._fit_ranks = [
            [
                damages[o.devices, o.damage] * weight + orders[o.order]
                if o
                else 0
                for o in row
            ]
            for row in problem.rows
        ]
        # Cells cost the same if they share a row and a distance from cell 0.
        targets = (
            problem.wanted[0] if problem.wanted else [0] * len(problem.row_of)
        )
        cells = list(zip(problem.row_of, targets, strict=True))
        self._cell_kinds = list(dict.fromkeys(cells))
        self._kind_of = [self._cell_kinds.index(cell) for cell in cells]

    def best(self) -> rules.Choice | None:
        """Return the best choice of nodes, ignoring any rule."""
        found = set()
        for seed in self._seeds():
            positions = matching.assign_by(self._costs(seed), self._kind_of)
            if positions is None:
                return None
            found.add(tuple(positions))
        return min(map(self._choice, found), default=None)

    def best_under(self, checker: rules.Checker) -> rules.Choice | None:
        """Return the cheapest choice of nodes that a rule accepts."""
        count, kinds = len(self._kind_of), self._node_kinds()
        found = []
        counted = [node for node in self._usable if any(checker.amounts[node])]
        for seed in self._one_per_socket(counted):
            costs = self._costs(seed)
            complete = functools.partial(self._complete, costs)
            order = self._cheapest_first(costs)
            search = rules.BranchSearch(checker, order, count, kinds, complete)
            if not (choice := search.cheapest()):
                return None
            found.append(choice)
        return min(found, default=None)

    def _seeds(self) -> Sequence[int]:
        problem = self._problem
        count, width = len(problem.row_of), len(problem.node_ids)
        if problem.wanted:
            return self._usable
        if count == len(self._usable):
            return self._usable[:1]
        if len(problem.rows) > 1:
            return self._usable[: max(1, _STEPS // (count * count * width))]
        if any(each and each.devices for each in problem.rows[0]):
            # Devices outrank distance, so more seeds would gain little.
            return self._one_per_socket(self._usable)
        return self._usable

    def _one_per_socket(self, nodes: Sequence[int]) -> Sequence[int]:
        """Return the first of these nodes in each socket, by distance."""
        seeds: dict[tuple[bool, ...], int] = {}
        for node in nodes:
            distances = self._problem.distances[node]
            farthest = max(distances)
            seeds.setdefault(tuple([d == farthest for d in distances]), node)
        return list(seeds.values())[:_MOST_SOCKETS]

    def _costs(self, seed: int) -> list[list[_Terms | None]]:
        """Return the cost of each kind of cell on each node, for a seed."""
        distances = self._problem.distances[seed]
        return [
            [
                each
                and (True, each.devices, *each.price, abs(d - target), fit)
                for each, d, fit in zip(
                    self._problem.rows[row],
                    distances,
                    self._fit_ranks[row],
                    strict=True,
                )
            ]
            for row, target in self._cell_kinds
        ]

    def _cheapest_first(self, costs: list[list[_Terms | None]]) -> list[int]:
        return sorted(
            self._usable,
            key=lambda node: min(filter(None, (row[node] for row in costs))),
        )

    def _node_kinds(self) -> list[int]:
        prices = [
            [each and (each.devices, each.price) for each in column]
            for column in zip(*self._problem.rows, strict=True)
        ]
        return [prices.index(each) for each in prices]

    def _complete(
        self,
        costs: list[list[_Terms | None]],
        taken: Sequence[int],
        barred: Sequence[int],
    ) -> rules.Choice | None:
        rows = [row.copy() for row in costs]
        for row in rows:
            for node in barred:
                row[node] = None
            for node in taken:
                if cost := row[node]:
                    row[node] = False, *cost[1:]
        positions = matching.assign_by(rows, self._kind_of)
        if positions is None or not set(taken) <= set(positions):
            return None
        return self._choice(positions)

    def _choice(self, positions: Sequence[int]) -> rules.Choice:
        problem = self._problem
        prices, fit = [], 0
        for row, position in zip(problem.row_of, positions, strict=True):
            cost = problem.rows[row][position]
            assert cost is not None
            prices.append((cost.devices, *cost.price))
            fit += self._fit_ranks[row][position]
        price = tuple(map(sum, zip(*prices, strict=True)))
        return rules.Choice(
            price, self._distance(positions), fit, list(positions)
        )

    def _distance(self, positions: Sequence[int]) -> int:
        """Sum the distances between the chosen nodes.

        For a running guest, sum how far they are from those that it was shown.
        """
        problem = self._problem
        table = [problem.distances[position] for position in positions]
        if not problem.wanted:
            return sum(sum(map(row.__getitem__, positions)) for row in table)
        return sum(
            abs(row[position] - target)
            for row, targets in zip(table, problem.wanted, strict=True)
            for position, target in zip(positions, targets, strict=True)
        )
