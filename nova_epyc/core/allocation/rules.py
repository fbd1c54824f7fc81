# SPDX-License-Identifier: Apache-2.0
"""Finds the cheapest nodes that a rule accepts, and asks the rule seldom.

Nova's rule for PCI devices is slow, and a host of 16 nodes has 12,870 sets of
8. Nor does a larger set always do better: Nova may refuse a guest whose nodes
have the wrong devices, and accept one whose nodes have none. So a rule lists
the *resources* that it depends on, such as the GPUs on each node.

The search takes or bars one node at a time, the best first. It leaves a branch
that cannot reach enough of a resource, cannot be cheaper than what it has
found, or differs from an earlier one in neither resources nor price.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
import functools
import math
import operator
from typing import NamedTuple

_Totals = tuple[int, ...]


class NodeResource(NamedTuple):
    """A resource that a rule adds up over a guest's nodes."""

    #: The amount on each node, by node id.
    amounts: Mapping[int, int]
    #: The rule refuses a smaller total.
    least: int
    #: The rule treats a larger total like this one.
    most: int


class Rule(NamedTuple):
    """Says which sets of node ids a guest may have."""

    accepts: Callable[[frozenset[int]], bool]
    #: Sets that have the same totals must get the same answer.
    resources: Sequence[NodeResource]


class Choice(NamedTuple):
    """A node for each cell. Lower is better."""

    #: The sums of ``cells.NodeCost.devices`` and ``price``.
    price: tuple[int, ...]
    distance: int
    fit: int
    positions: list[int]


#: Returns the best choice with all the first positions and none of the second.
Complete = Callable[[Sequence[int], Sequence[int]], Choice | None]


class Checker:
    """A rule applied to one host, whose nodes are known by their position."""

    def __init__(self, rule: Rule, node_ids: Sequence[int]) -> None:
        self._rule = rule
        self._node_ids = node_ids
        self.amounts = [
            tuple(
                [resource.amounts.get(node, 0) for resource in rule.resources]
            )
            for node in node_ids
        ]
        self.nothing = (0,) * len(rule.resources)
        self._least = [resource.least for resource in rule.resources]
        self._most = [resource.most for resource in rule.resources]
        self._refused: set[_Totals] = set()

    def add(self, totals: _Totals, position: int) -> _Totals:
        sums = map(operator.add, totals, self.amounts[position])
        return tuple(map(min, sums, self._most))

    def missing(self, totals: _Totals) -> _Totals:
        return _less(self._least, totals)

    def accepts(self, positions: Sequence[int]) -> bool:
        """Say whether the rule accepts the nodes at these positions."""
        totals = functools.reduce(self.add, positions, self.nothing)
        if totals in self._refused or any(self.missing(totals)):
            return False
        # Totals can only refuse. The rule itself sees every set that passes.
        if self._rule.accepts(frozenset(self._node_ids[n] for n in positions)):
            return True
        self._refused.add(totals)
        return False


class BranchSearch:
    """A branch-and-bound search over the nodes, in one order.

    :param count: How many nodes the guest needs.
    :param kinds: By position. Each cell has one price on nodes of one kind.
    """

    def __init__(
        self,
        checker: Checker,
        order: Sequence[int],
        count: int,
        kinds: Sequence[int],
        complete: Complete,
    ) -> None:
        self._judge = checker
        self._order = [n for n in order if any(checker.amounts[n])]
        self._count = count
        self._kinds = kinds
        self._complete = complete
        self._best: Choice | None = None
        self._visited: set[Hashable] = set()
        self._fewest_known: dict[tuple[int, _Totals], float] = {}

    def cheapest(self) -> Choice | None:
        """Return the cheapest choice that the rule accepts, if any."""
        self._visit(0, self._judge.nothing, (), (), None)
        return self._best

    def _visit(
        self,
        step: int,
        totals: _Totals,
        taken: tuple[int, ...],
        barred: tuple[int, ...],
        choice: Choice | None,
    ) -> None:
        """Search one branch.

        :param choice: The best completion, where it is already known.
        """
        checker = self._judge
        step = self._next_that_counts(step, totals)
        room = self._count - len(taken)
        if self._fewest(step, checker.missing(totals)) > room:
            return
        branch = step, totals, self._kinds_of(taken), self._kinds_of(barred)
        if branch in self._visited:
            return
        self._visited.add(branch)

        choice = choice or self._complete(taken, barred)
        if not choice or (self._best and choice.price >= self._best.price):
            return
        if checker.accepts(choice.positions):
            self._best = choice
        elif room and step < len(self._order):
            node = self._order[step]
            with_it, without = (
                (choice, None) if node in choice.positions else (None, choice)
            )
            more = checker.add(totals, node)
            self._visit(step + 1, more, (*taken, node), barred, with_it)
            self._visit(step + 1, totals, taken, (*barred, node), without)

    def _next_that_counts(self, step: int, totals: _Totals) -> int:
        """Return the next step whose node would change a total."""
        for later in range(step, len(self._order)):
            if self._judge.add(totals, self._order[later]) != totals:
                return later
        return len(self._order)

    def _fewest(self, step: int, missing: _Totals) -> float:
        """Count the fewest nodes, from a step on, that have these amounts."""
        if not any(missing):
            return 0
        if step == len(self._order):
            return math.inf
        if (step, missing) not in self._fewest_known:
            rest = _less(missing, self._judge.amounts[self._order[step]])
            self._fewest_known[step, missing] = min(
                self._fewest(step + 1, missing),
                1 + self._fewest(step + 1, rest),
            )
        return self._fewest_known[step, missing]

    def _kinds_of(self, positions: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted([self._kinds[n] for n in positions]))


def _less(wanted: Sequence[int], got: Sequence[int]) -> _Totals:
    pairs = zip(wanted, got, strict=True)
    return tuple([a - b if a > b else 0 for a, b in pairs])
