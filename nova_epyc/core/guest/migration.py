# SPDX-License-Identifier: Apache-2.0
"""What a live migration asks of its destination."""

import math

from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.request import Running
from nova_epyc.core.guest import distances
from nova_epyc.core.guest import shapes
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import hostmap


def live_request(
    source: hostmap.HostMap,
    request: Request,
    assignment: Assignment,
    shown: tuple[int, int] | None = None,
) -> Request:
    """Return the request of a guest that must keep what it was shown.

    :param assignment: What the guest has on the source host.
    :param shown: The cores per die and the threads, if Nova recorded them.
    """
    if not request.spec.pins_l3:
        return request
    request = request.with_cells(assignment.cells)
    if shown is None:
        shape = shapes.of_pins(source, request, assignment)
        shown = shape.cores, shape.threads
    elif _has_image_dies(source, request, assignment, math.prod(shown)):
        shown = 1, shown[1]
    table = None
    if source.host and request.spec.distances and len(assignment.cells) > 1:
        table = distances.table(source.host, assignment.nodes)
    return request.live(
        Running(*shown, table), [cell.page_size for cell in assignment.cells]
    )


def _has_image_dies(
    source: hostmap.HostMap, request: Request, assignment: Assignment, die: int
) -> bool:
    """Tell whether a guest's dies are its image's sockets, and no L3 domains.

    Earlier releases started such guests. A destination need not keep those
    dies whole, since the source does not.
    """
    if request.mixed or not (request.image_hints or request.hints).explicit:
        return False
    host = source.host
    return not (host and shapes.dies_are_true(host, assignment, die))
