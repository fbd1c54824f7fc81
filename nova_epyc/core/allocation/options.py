# SPDX-License-Identifier: Apache-2.0
"""What each of a guest's cells would cost on each node of one host."""

from collections.abc import Mapping, Sequence
import functools

from nova_epyc.core.allocation import cells
from nova_epyc.core.allocation import diagnosis
from nova_epyc.core.allocation import pins
from nova_epyc.core.allocation import selection
from nova_epyc.core.allocation import units
from nova_epyc.core.allocation.planning import Rung
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.allocation.state import NodeState
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest import distances

# So few are quicker to work out than to compare the nodes for.
_FEW_COSTS = 16
_ByDemand = Mapping[selection.Demand, cells.Row]
WRONG_NODES = Refusal(
    Code.AFFINITY,
    'needs the nodes of its PCI devices and networks; it fits only on others',
    0.0,
)


class Offer:
    """One host's nodes as they are now, for one request."""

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
        self._rows: dict[Rung, _ByDemand] = {}

    def devices_on(self, nodes: Sequence[NodeState]) -> int:
        """The free devices there that the guest does not need."""
        spare = self.affinity.spare
        return sum([spare.get(node.id, 0) for node in nodes]) if spare else 0

    def fewest_devices(self) -> int:
        each = sorted(self.devices_on([node]) for node in self.nodes)
        return sum(each[: len(self._request.cells)])

    def cheapest(self, rung: Rung) -> list[NodeState]:
        """The best node, if any, for a guest of one cell."""
        [demand], [cell] = rung.demands, self._request.cells
        ranked = sorted(
            [
                (option, position)
                for position, node in enumerate(self.nodes)
                if (option := self._option(node, demand))
            ]
        )
        for _, position in ranked:
            if self.nodes[position].has_room(cell, mixed=self._request.mixed):
                return [self.nodes[position]]
        return []

    def nodes_with_cpus(self, rung: Rung) -> int:
        """How many nodes have the CPUs for any of the cells."""
        return sum(map(any, zip(*self._by_cpus(rung).values(), strict=True)))

    def problem(self, rung: Rung, table: distances.Table) -> cells.Problem:
        # Cells of one demand that lack memory on the same nodes share a row.
        kinds: dict[tuple[selection.Demand, tuple[int, ...]], int] = {}
        row_of = [
            kinds.setdefault(kind, len(kinds))
            for kind in zip(rung.demands, self._cramped(), strict=True)
        ]
        rows = []
        for demand, cramped in kinds:
            row = list(self._by_cpus(rung)[demand])
            for position in cramped:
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
        self, rung: Rung, nodes: Sequence[NodeState]
    ) -> tuple[pins.Taken, ...]:
        """What each cell takes of the node that was chosen for it."""
        taken = []
        for cell, node, demand in zip(
            self._request.cells, nodes, rung.demands, strict=True
        ):
            pick = self._selectors[node.id].select(node.free, demand)
            assert pick is not None
            page_size = node.page_size_for(cell) if cell.page_size else None
            taken.append(
                pins.Taken(node.id, pick.owned, pick.rooms, page_size)
            )
        return tuple(taken)

    def why_not(self, rung: Rung) -> Refusal:
        by_cpus = self._by_cpus(rung)
        fits = [list(map(bool, by_cpus[demand])) for demand in rung.demands]
        units_of = {n: each.units for n, each in self._selectors.items()}
        return (
            diagnosis.diagnose(
                self._request, units_of, self.nodes, rung.demands, fits
            )
            or WRONG_NODES
        )

    def _option(
        self, node: NodeState, demand: selection.Demand
    ) -> cells.Option | None:
        pick = self._selectors[node.id].select(node.free, demand)
        if pick is None:
            return None
        devices = self.affinity.spare.get(node.id, 0)
        left = (node.free ^ pick.owned).bit_count()
        # Beside free devices the emptiest node is best, as in Nova: a node
        # that is packed full strands them.
        damage = (-left, *pick.damage) if devices else pick.damage
        order = node.nova_order(pack=self._pack)
        return cells.Option(devices, pick.price, damage, order)

    def _by_cpus(self, rung: Rung) -> _ByDemand:
        """What each demand would cost on each node, by CPUs alone."""
        if rung not in self._rows:
            demands = dict.fromkeys(rung.demands)
            count = len(self.nodes)
            many = len(demands) * count > _FEW_COSTS
            twins = self._twins if many else range(count)
            rows = {}
            for demand in demands:
                costs = {
                    n: self._option(self.nodes[n], demand) for n in set(twins)
                }
                rows[demand] = [costs[twin] for twin in twins]
            self._rows[rung] = rows
        return self._rows[rung]

    @functools.cached_property
    def _twins(self) -> list[int]:
        """For each node, the first on which any cell would cost the same."""
        seen: dict[object, int] = {}
        return [
            seen.setdefault(
                (
                    units.likeness(self._selectors[node.id].units, node.free),
                    self.devices_on([node]),
                    node.nova_order(pack=self._pack),
                ),
                position,
            )
            for position, node in enumerate(self.nodes)
        ]

    def _cramped(self) -> list[tuple[int, ...]]:
        """For each cell, the positions that lack its memory or shared CPUs."""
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
