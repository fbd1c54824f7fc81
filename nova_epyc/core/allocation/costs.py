# SPDX-License-Identifier: Apache-2.0
"""What each of a guest's cells would cost on each node of one host."""

from collections.abc import Mapping, Sequence

from nova_epyc.core.allocation import cells
from nova_epyc.core.allocation import diagnosis
from nova_epyc.core.allocation import pins
from nova_epyc.core.allocation import selection
from nova_epyc.core.allocation.planning import Attempt
from nova_epyc.core.allocation.refusals import WRONG_NODES
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.allocation.state import NodeState
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest import distances

_ByDemand = Mapping[selection.Demand, cells.Row]


class CostTable:
    """The cost of each cell of one request on each node of one host."""

    def __init__(
        self,
        request: Request,
        selectors: Mapping[int, selection.Selector],
        nodes: Sequence[NodeState],
        affinity: cells.Affinity,
        *,
        pack: bool,
    ) -> None:
        self._pack = pack
        self.nodes, self.affinity = nodes, affinity
        self._request, self._selectors = request, selectors
        self._rows: dict[Attempt, _ByDemand] = {}

    def devices_on(self, nodes: Sequence[NodeState]) -> int:
        """Count the free devices on some nodes that the guest won't use."""
        spare = self.affinity.spare
        return sum([spare.get(node.id, 0) for node in nodes]) if spare else 0

    def fewest_devices(self) -> int:
        each = sorted(self.devices_on([node]) for node in self.nodes)
        return sum(each[: len(self._request.cells)])

    def cheapest(self, attempt: Attempt) -> list[NodeState]:
        """Return a list of the best node for a one-cell guest, or []."""
        [demand], [cell] = attempt.demands, self._request.cells
        ranked = sorted(
            [
                (cost, position)
                for position, node in enumerate(self.nodes)
                if (cost := self._cost(node, demand))
            ]
        )
        for _, position in ranked:
            if self.nodes[position].has_room(cell, mixed=self._request.mixed):
                return [self.nodes[position]]
        return []

    def nodes_with_cpus(self, attempt: Attempt) -> int:
        """Count the nodes that have the CPUs for any of the cells."""
        return sum(
            map(any, zip(*self._by_cpus(attempt).values(), strict=True))
        )

    def problem(
        self, attempt: Attempt, table: distances.Table
    ) -> cells.Problem:
        # Cells of one demand that lack memory on the same nodes share a row.
        kinds: dict[tuple[selection.Demand, tuple[int, ...]], int] = {}
        row_of = [
            kinds.setdefault(kind, len(kinds))
            for kind in zip(
                attempt.demands, self._nodes_without_room(), strict=True
            )
        ]
        rows = []
        for demand, without_room in kinds:
            row = list(self._by_cpus(attempt)[demand])
            for position in without_room:
                row[position] = None
            rows.append(row)
        running = self._request.running
        return cells.Problem(
            [node.id for node in self.nodes],
            rows,
            row_of,
            table,
            running.distances if running else None,
        )

    def taken(
        self, attempt: Attempt, nodes: Sequence[NodeState]
    ) -> tuple[pins.Taken, ...]:
        """Return what each cell takes of the node that it was given."""
        taken = []
        for cell, node, demand in zip(
            self._request.cells, nodes, attempt.demands, strict=True
        ):
            pick = self._selectors[node.id].select(node.free, demand)
            assert pick is not None
            page_size = node.page_size_for(cell) if cell.page_size else None
            taken.append(
                pins.Taken(node.id, pick.owned, pick.core_groups, page_size)
            )
        return tuple(taken)

    def why_not(self, attempt: Attempt) -> Refusal:
        by_cpus = self._by_cpus(attempt)
        fits = [list(map(bool, by_cpus[demand])) for demand in attempt.demands]
        units_of = {n: each.units for n, each in self._selectors.items()}
        return (
            diagnosis.diagnose(
                self._request, units_of, self.nodes, attempt.demands, fits
            )
            or WRONG_NODES
        )

    def _cost(
        self, node: NodeState, demand: selection.Demand
    ) -> cells.NodeCost | None:
        pick = self._selectors[node.id].select(node.free, demand)
        if pick is None:
            return None
        devices = self.affinity.spare.get(node.id, 0)
        left = (node.free ^ pick.owned).bit_count()
        # Beside free devices the emptiest node is best, as in Nova: a node
        # that is packed full strands them.
        damage = (-left, *pick.damage) if devices else pick.damage
        order = node.nova_order(pack=self._pack)
        return cells.NodeCost(devices, pick.price, damage, order)

    def _by_cpus(self, attempt: Attempt) -> _ByDemand:
        """Return each demand's cost on each node, ignoring memory."""
        if attempt not in self._rows:
            self._rows[attempt] = {
                demand: [self._cost(node, demand) for node in self.nodes]
                for demand in dict.fromkeys(attempt.demands)
            }
        return self._rows[attempt]

    def _nodes_without_room(self) -> list[tuple[int, ...]]:
        """List, by cell, the nodes that lack its memory or shared CPUs."""
        mixed = self._request.mixed
        known: dict[object, tuple[int, ...]] = {}
        found = []
        for cell in self._request.cells:
            needs = cell if mixed else (cell.memory_mib, cell.page_size)
            if needs not in known:
                known[needs] = tuple(
                    [
                        position
                        for position, node in enumerate(self.nodes)
                        if not node.has_room(cell, mixed=mixed)
                    ]
                )
            found.append(known[needs])
        return found
