# SPDX-License-Identifier: Apache-2.0
"""Translates between Nova's objects and the allocator's."""

from collections.abc import Mapping, Sequence
from typing import Any

from nova import objects
from nova.virt import hardware

from nova_epyc.core.allocation import state
from nova_epyc.core.flavor import chosen_cells
from nova_epyc.core.flavor import our_keys
from nova_epyc.core.flavor.reading import IMAGE_PROPERTIES
from nova_epyc.core.flavor.reading import make_request
from nova_epyc.core.flavor.request import Cell
from nova_epyc.core.flavor.request import Numa
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.seams import base

_SMALL_PAGE_KIB = 4


def field(obj: Any, name: str) -> Any:
    """Return a field of a Nova object, or None if it is unset."""
    return getattr(obj, name) if obj is not None and name in obj else None


def extra_specs(flavor: Any) -> Mapping[str, str]:
    """Return a flavor's extra specs, less nova-epyc's unusable ones."""
    return our_keys.usable(field(flavor, 'extra_specs') or {})


def spec_of(flavor: Any) -> our_keys.Spec:
    """Return what a flavor asks of nova-epyc."""
    return our_keys.read(field(flavor, 'extra_specs') or {})


def _image(image_meta: Any) -> Any:
    # Nova passes None, or an object without properties, for no image.
    if field(image_meta, 'properties') is None:
        return objects.ImageMeta(properties=objects.ImageMetaProps())
    return image_meta


def request_of(flavor: Any, image_meta: Any) -> Request:
    """Make a request from a flavor and an image alone.

    The NUMA topology on an instance or a request spec is no source for it:
    that can carry the pins, fences and page sizes of an earlier host.
    """
    image_meta = _image(image_meta)
    wanted = wanted_topology(flavor, image_meta)
    numa = Numa()
    if wanted:
        realtime = hardware.get_realtime_cpu_constraint(flavor, image_meta)
        numa = Numa(
            cells=tuple(
                Cell(
                    cpuset.of(cell.total_cpus),
                    cpuset.of(cell.pcpuset),
                    cell.memory,
                    cell.pagesize,
                )
                for cell in wanted.cells
            ),
            thread_policy=wanted.cells[0].cpu_thread_policy,
            isolate_emulator=wanted.emulator_threads_isolated,
            realtime=cpuset.of(realtime or ()),
        )
    image = {
        name: str(value)
        for name in IMAGE_PROPERTIES
        if (value := field(image_meta.properties, name)) is not None
    }
    for trait in field(image_meta.properties, 'traits_required') or ():
        image[f'trait:{trait}'] = 'required'
    return make_request(
        flavor.vcpus, flavor.memory_mb, extra_specs(flavor), image, numa
    )


def pins_cpus(instance_topology: Any) -> bool:
    return any(
        cell.pcpuset for cell in field(instance_topology, 'cells') or ()
    )


def host_topology(compute_node: Any) -> Any:
    """Return the ``NUMATopology`` of a ``ComputeNode``, or None."""
    stored = field(compute_node, 'numa_topology')
    return objects.NUMATopology.obj_from_db_obj(stored) if stored else None


def node_states(
    host_topology: Any,
    cpu_ratio: float | None = None,
    ram_ratio: float | None = None,
) -> tuple[state.NodeState, ...]:
    """Return what is free on each node of a ``NUMATopology``."""
    return tuple(
        state.NodeState(
            cell.id,
            dedicated := cpuset.of(cell.pcpuset),
            dedicated & ~cpuset.of(cell.pinned_cpus),
            cell.memory,
            cell.memory_usage,
            tuple(sorted(map(_pool, cell.mempages))),
            len(cell.cpuset),
            cell.cpu_usage,
            cpu_ratio,
            ram_ratio,
        )
        for cell in field(host_topology, 'cells') or ()
    )


def pinnable_states(
    host_topology: Any, host: model.Host, *, huge_pages: bool
) -> list[state.NodeState] | None:
    """Only what decides where a guest with no floating vCPUs goes.

    Reading Nova's objects is half of the scheduler's work on each host. This
    gives None for a host that reports no pages.
    """
    cells = host_topology.cells
    if not (cells and cells[0].mempages):
        return None
    unpinned = ~cpuset.of_many([cell.pinned_cpus for cell in cells], host.cpus)
    nodes = []
    for cell in cells:
        if node := host.node_by_id.get(cell.id):
            dedicated = node.subset(cell.pcpuset)
            free = dedicated & unpinned
            pools = _UnreadPools(cell, huge_pages)
            nodes.append(
                state.NodeState(node.id, dedicated, free, 0, 0, pools)
            )
    return nodes


class _UnreadPools(Sequence[state.Pool]):
    """A node's pools, read only if the allocator looks at them."""

    __slots__ = '_cell', '_huge_pages', '_pools'

    def __init__(self, cell: Any, huge_pages: bool) -> None:
        self._cell, self._huge_pages = cell, huge_pages
        self._pools: tuple[state.Pool, ...] | None = None

    def __len__(self) -> int:
        return len(self._pools or self._read())

    def __getitem__(self, index: Any) -> Any:
        return (self._pools or self._read())[index]

    def _read(self) -> tuple[state.Pool, ...]:
        pages = self._cell.mempages
        first = _pool(pages[0]) if pages and not self._huge_pages else None
        if first and first.size_kib == _SMALL_PAGE_KIB:
            self._pools = (first,)
        else:
            self._pools = tuple(sorted(map(_pool, pages)))
        return self._pools


def _pool(pages: Any) -> state.Pool:
    try:
        total = pages.total - pages.reserved
    except NotImplementedError:  # Old compute nodes leave it unset.
        total = pages.total
    return state.Pool(pages.size_kb, total, total - pages.used)


def wanted_topology(flavor: Any, image_meta: Any) -> Any:
    """Return the ``InstanceNUMATopology`` that a guest asks for, or None."""
    return hardware.numa_get_constraints(
        without_chosen_cells(flavor), _image(image_meta)
    )


def without_chosen_cells(flavor: Any) -> Any:
    """Return an instance's flavor with the flavor's own ``hw:numa_nodes``."""
    if chosen_cells.KEY not in (field(flavor, 'extra_specs') or {}):
        return flavor
    flavor = flavor.obj_clone()
    flavor.extra_specs = chosen_cells.remove(flavor.extra_specs)
    return flavor


def instance_topology(
    flavor: Any, image_meta: Any, assignment: Assignment
) -> Any:
    """Convert an assignment to an ``InstanceNUMATopology``."""
    topology = wanted_topology(flavor, image_meta)
    # The policies are the same in every cell.
    pattern = topology.cells[0]
    topology.cells = [pattern.obj_clone() for _ in assignment.cells]
    write(assignment, topology)
    return topology


def write(assignment: Assignment, topology: Any) -> None:
    """Put an assignment in an ``InstanceNUMATopology`` of as many cells."""
    for assigned, cell in zip(assignment.cells, topology.cells, strict=True):
        cell.id = assigned.node
        cell.cpuset = set(cpuset.members(assigned.floating))
        cell.pcpuset = set(assigned.pins)
        cell.memory = assigned.memory_mib
        cell.pagesize = assigned.page_size
        cell.cpu_pinning = dict(assigned.pins)
        cell.cpuset_reserved = set(cpuset.members(assigned.fence)) or None


def assignment_of(topology: Any) -> Assignment:
    """Convert an ``InstanceNUMATopology``, or None, to an assignment."""
    if not topology:
        return Assignment()
    cells = tuple(
        AssignedCell(
            cell.id,
            cpuset.of(cell.total_cpus),
            cell.memory,
            cell.cpu_pinning or {},
            cpuset.of(cell.cpuset_reserved or ()),
            cell.pagesize,
        )
        for cell in topology.cells
    )
    return Assignment(
        cells, isolated_emulator=topology.emulator_threads_isolated
    )


SEAM = base.Seam(
    'objects',
    (
        base.Point(
            'nova.virt.hardware:numa_get_constraints', 'flavor image_meta'
        ),
        base.Point(
            'nova.virt.hardware:get_realtime_cpu_constraint',
            'flavor image_meta',
        ),
    ),
)
