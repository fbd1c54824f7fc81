# SPDX-License-Identifier: Apache-2.0
"""The distances between a guest's cells."""

from collections.abc import Sequence

from nova_epyc.core.topology import model

Table = tuple[tuple[int, ...], ...]

_LOCAL = 10
_FARTHEST = 255


def table(host: model.Host, nodes: Sequence[int]) -> Table | None:
    """Return the distances between cells on some nodes, or None if unknown.

    libvirt takes 10 on the diagonal and nowhere else, whatever the host's
    firmware says.
    """

    def distance(cell: int, other: int) -> int:
        if cell == other:
            return _LOCAL
        reported = host.node_by_id[nodes[cell]].distances[nodes[other]]
        return min(max(reported, _LOCAL + 1), _FARTHEST)

    cells = range(len(nodes))
    try:
        return tuple(tuple(distance(a, b) for b in cells) for a in cells)
    except KeyError:
        return None
