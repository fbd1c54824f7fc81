# SPDX-License-Identifier: Apache-2.0
"""Chooses a host node for each guest cell, without walking permutations.

The order of preference is: the smallest price (the L3 domains spanned and the
CPUs fenced), the nearest nodes, the best fit, the lowest node. Each node is
tried as the seed that the others must be near, and each try is one
assignment problem.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
import dataclasses
import itertools
from typing import NamedTuple

from nova_epyc.allocation import matching

# One cost is anchor, price, distance and fit, as digits in this base.
_DIGIT = 1 << 20
# Unequal cells cost cells^2 x nodes steps for each seed. Past this many steps
# only the best-fitting seeds are tried; a fit is still found if there is one.
_STEPS = 1000

Accepts = Callable[[frozenset[int]], bool]


class Option(NamedTuple):
    """What a cell would cost on a node."""

    price: int
    damage: tuple[int, ...]
    #: The node's free CPUs afterwards.
    left: int


@dataclasses.dataclass(frozen=True)
class Affinity:
    """A rule on the set of nodes, such as Nova's for PCI and physnets.

    Adding a node to an accepted set must leave it accepted.
    """

    accepts: Accepts
    #: By node id. The rule cannot tell nodes of one kind apart.
    kinds: Mapping[int, Hashable]
    #: A stricter rule, to be met where it can be.
    prefers: Accepts | None = None


class Problem(NamedTuple):
    node_ids: Sequence[int]
    #: By cell, then by node. Equal cells share one row object.
    options: Sequence[Sequence[Option | None]]
    #: By position in ``node_ids``.
    distances: Sequence[Sequence[int]]
    #: The distances between cells that a running guest was shown.
    wanted: Sequence[Sequence[int]] | None = None


class _Choice(NamedTuple):
    price: int
    distance: int
    fit: int
    positions: list[int]


def choose(problem: Problem, affinity: Affinity | None) -> list[int] | None:
    """Each cell's position in ``node_ids``, or None if there is no fit."""
    row, count = problem.options[0], len(problem.options)
    if (
        affinity is None
        and count == len(row)
        and not problem.wanted
        and all(each is row for each in problem.options)
    ):
        return list(range(count)) if all(row) else None

    search = _Search(problem)
    best = search.best(())
    if best is None or affinity is None:
        return best and best.positions
    for accepts in filter(None, (affinity.prefers, affinity.accepts)):
        if accepts(frozenset(problem.node_ids[n] for n in best.positions)):
            return best.positions
        anchored = (
            search.best(anchors)
            for anchors in _anchor_sets(search, accepts, affinity.kinds)
        )
        if choice := min(filter(None, anchored), default=None):
            return choice.positions
    return None


class _Search:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        rows = {id(row): row for row in problem.options}
        options = [
            (option[1:], position)
            for row in rows.values()
            for position, option in enumerate(row)
            if option
        ]
        ranks = {d: n for n, d in enumerate(sorted({d for d, _ in options}))}
        #: The nodes that some cell can use, best fit first.
        self.usable = list(dict.fromkeys(n for _, n in sorted(options)))
        self.costs = {
            key: [
                each and each.price * _DIGIT**2 + ranks[each[1:]]
                for each in row
            ]
            for key, row in rows.items()
        }

    def best(self, anchors: Sequence[int]) -> _Choice | None:
        """The best choice that includes these positions."""
        problem = self.problem
        count, width = len(problem.options), len(problem.node_ids)
        seeds = anchors or self.usable
        if count in (1, len(self.usable)) and not problem.wanted:
            seeds = seeds[:1]
        elif len(self.costs) > 1 and not problem.wanted:
            seeds = seeds[: max(1, _STEPS // (count * count * width))]
        choices: dict[tuple[int, ...], _Choice] = {}
        for seed in seeds:
            positions = matching.assign(self._rows(seed, anchors))
            if positions is None or not set(anchors) <= set(positions):
                return None
            if tuple(positions) not in choices:
                choices[tuple(positions)] = self._judge(positions)
        return min(choices.values(), default=None)

    def _rows(self, seed: int, anchors: Sequence[int]) -> list[matching.Row]:
        problem = self.problem
        made: dict[tuple[int, int], matching.Row] = {}
        rows = []
        for cell, options in enumerate(problem.options):
            aim = problem.wanted[0][cell] if problem.wanted else 0
            key = id(options), aim
            if key not in made:
                row = [
                    None if cost is None else cost + abs(far - aim) * _DIGIT
                    for cost, far in zip(
                        self.costs[id(options)],
                        problem.distances[seed],
                        strict=True,
                    )
                ]
                for anchor in anchors:
                    if (cost := row[anchor]) is not None:
                        row[anchor] = cost - _DIGIT**5
                made[key] = row
            rows.append(made[key])
        return rows

    def _judge(self, positions: list[int]) -> _Choice:
        problem = self.problem
        total = sum(
            self.costs[id(row)][position] or 0
            for row, position in zip(problem.options, positions, strict=True)
        )
        table = [problem.distances[position] for position in positions]
        if problem.wanted:
            distance = sum(
                abs(row[position] - aim)
                for row, aims in zip(table, problem.wanted, strict=True)
                for position, aim in zip(positions, aims, strict=True)
            )
        else:
            distance = sum(sum(map(r.__getitem__, positions)) for r in table)
        price, fit = divmod(total, _DIGIT**2)
        return _Choice(price, distance, fit, positions)


def _anchor_sets(
    search: _Search, accepts: Accepts, kinds: Mapping[int, Hashable]
) -> Iterator[Sequence[int]]:
    """The smallest sets of positions that satisfy a rule by themselves."""
    node_ids = search.problem.node_ids
    by_kind: dict[Hashable, list[int]] = {}
    for position in search.usable:
        by_kind.setdefault(kinds[node_ids[position]], []).append(position)

    def accepted(group: Sequence[Hashable]) -> bool:
        return accepts(frozenset(node_ids[by_kind[k][0]] for k in group))

    if not accepted(list(by_kind)):
        return
    minimal: list[set[Hashable]] = []
    for size in range(1, len(search.problem.options) + 1):
        for group in itertools.combinations(by_kind, size):
            if not any(m <= set(group) for m in minimal) and accepted(group):
                minimal.append(set(group))
                yield from itertools.product(*(by_kind[k] for k in group))
