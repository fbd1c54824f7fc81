# SPDX-License-Identifier: Apache-2.0
"""Writes a ledger's usage of a host into a ``NUMATopology``."""

from collections.abc import Sequence
from typing import Any

from nova import objects

from nova_epyc.core.allocation import state
from nova_epyc.core.topology import cpuset


def topology_with(topology: Any, nodes: Sequence[state.NodeState]) -> Any:
    """Return a copy of a ``NUMATopology`` with the usage of these nodes."""
    return objects.NUMATopology(
        cells=[
            _cell_with(cell, node)
            for cell, node in zip(topology.cells, nodes, strict=True)
        ]
    )


def _cell_with(cell: Any, node: state.NodeState) -> Any:
    fields = {n: getattr(cell, n) for n in cell.fields if n in cell}
    fields.update(
        pinned_cpus=set(cpuset.members(node.dedicated & ~node.free)),
        cpu_usage=node.shared_used,
        memory_usage=node.memory_used_mib,
        mempages=[
            objects.NUMAPagesTopology(
                size_kb=pool.size_kib,
                total=pool.total,
                used=pool.total - pool.free,
                reserved=0,
            )
            for pool in node.pools
        ],
    )
    return objects.NUMACell(**fields)
