# SPDX-License-Identifier: Apache-2.0
"""The allocator: (host, free CPUs and pages, request) -> pins and fences.

The scheduler, the compute claim, the command line and the benchmarks all call
``fit``. It is pure and deterministic, and works in three steps:

1. ``selection`` finds, for each guest cell and each host node, the best units
   that would hold the cell.
2. ``cells`` gives each cell a node, together with pages and affinity.
3. ``pins`` finds the largest die that those units hold whole, and lays the
   vCPUs out so that the guest's dies are true.

Under ``auto`` that is tried with whole CCDs, then whole L3 domains, then
cores.
"""

from collections.abc import Mapping, Sequence
import functools
import math
from typing import NamedTuple

from nova_epyc.allocation import cells
from nova_epyc.allocation import hostmap
from nova_epyc.allocation import pins
from nova_epyc.allocation import refusals
from nova_epyc.allocation import selection
from nova_epyc.allocation import units
from nova_epyc.allocation.request import Request
from nova_epyc.allocation.result import CellPlacement
from nova_epyc.allocation.result import Code
from nova_epyc.allocation.result import Placement
from nova_epyc.allocation.result import Refusal
from nova_epyc.allocation.state import NodeState
from nova_epyc.allocation.vocabulary import Level
from nova_epyc.guest import addressing
from nova_epyc.guest import shape
from nova_epyc.topology import cpuset
from nova_epyc.topology import model

# More than any count of CPUs or L3 domains, summed over cells.
_MANY = 1 << 16


class _Rung(NamedTuple):
    level: Level
    demands: tuple[selection.Demand, ...]
    dies: Sequence[int]


class _Plan(NamedTuple):
    """What follows from a request and a kind of host, whatever is free."""

    host: model.Host
    units_of: Mapping[int, units.NodeUnits]
    per_core: int
    rungs: Sequence[_Rung]
    #: The pinned vCPUs of each cell.
    vcpus: Sequence[Sequence[int]]


def check(host_map: hostmap.HostMap, request: Request) -> Refusal | None:
    """Why a host can never serve a request, whether it pins L3 or not."""
    spec = request.spec
    if (
        spec.cpu_model not in ('auto', 'host')
        and host_map.cpu_models is not None
        and spec.cpu_model not in map(str.lower, host_map.cpu_models)
    ):
        return Refusal(
            Code.CPU_MODEL,
            f'needs hw:epyc_cpu_model={spec.cpu_model}; this host offers '
            f'{", ".join(host_map.cpu_models) or "no EPYC model"}',
        )
    if spec.level and not host_map.dedicated:
        return Refusal(
            Code.NO_DEDICATED_SET,
            'needs whole cores; this host has no [compute] cpu_dedicated_set',
        )
    if spec.level and not host_map.offers_l3:
        return Refusal(
            Code.NO_L3, 'needs L3 domains; libvirt reports none on this host'
        )
    return None


def fit(
    host_map: hostmap.HostMap,
    nodes: Sequence[NodeState],
    request: Request,
    affinity: cells.Affinity | None = None,
) -> Placement | Refusal:
    """Place a guest that has ``hw:l3_pinning``, or say why it cannot be."""
    plan = _plan(host_map, request)
    if isinstance(plan, Refusal):
        return plan
    nodes = [node for node in nodes if node.id in plan.units_of]
    if len(nodes) < len(request.cells):
        return Refusal(
            Code.NODES,
            f'needs {len(request.cells)} NUMA nodes; this host has '
            f'{len(nodes)}',
        )

    refusal = None
    for rung in plan.rungs:
        positions = cells.choose(
            _problem(plan, rung, nodes, request), affinity
        )
        if positions is not None:
            answer = _place(plan, rung, [nodes[n] for n in positions], request)
            if isinstance(answer, Refusal):
                refusal = answer
            else:
                return _check_apic_ids(host_map, request, answer) or answer
    return (
        refusal
        or refusals.diagnose(request, plan.units_of, nodes, rung.demands)
        or Refusal(
            Code.AFFINITY,
            'needs the nodes of its PCI devices and networks; it fits only '
            'on others',
            0.0,
        )
    )


@functools.lru_cache(maxsize=1024)
def _plan(host_map: hostmap.HostMap, request: Request) -> _Plan | Refusal:
    host, level = host_map.host, request.spec.level
    if level is None:
        raise ValueError('the request has no hw:l3_pinning')
    if refusal := check(host_map, request):
        return refusal
    assert host is not None
    threads = _threads(host, request)
    if isinstance(threads, Refusal):
        return threads

    per_core = request.vcpus_per_core(host.threads_per_core)
    most = (host_map.max_die_cores or math.inf) * per_core
    dies = pins.die_sizes(request, threads, most)
    die = 1
    if request.running and request.shows_l3 and level is not Level.AUTO:
        die = request.running.cores_per_die * threads
        if math.gcd(request.cell_size, request.share) % die:
            return Refusal(
                Code.RUNNING_SHAPE,
                f'needs dies that lie in one cell and one L3 domain; its '
                f'running ones have {die} vCPUs, so it must move cold',
            )
        dies = [die]

    cores = [_cores(request, n, per_core) for n in range(len(request.cells))]
    sizes = [cell.pinned.bit_count() for cell in request.cells]
    if die == 1 and not request.share:
        # Only cores matter then, and cells that ask alike share one search.
        sizes = [count * per_core for count in cores]

    index = units.index(host)
    rungs = []
    auto = level is Level.AUTO
    for each in (Level.CCD, Level.CCX, Level.CORE) if auto else (level,):
        whole = each is not Level.CORE
        demands = tuple(
            selection.Demand(
                level=each,
                vcpus=size,
                per_core=per_core,
                cores=count,
                die=die,
                share=request.share,
                exact=auto and whole,
                frugal=request.spec.max_fenced is not None,
            )
            for size, count in zip(sizes, cores, strict=True)
        )
        # Most guests fill no unit exactly, even on an empty host.
        if not (auto and whole) or all(
            any(selection.select(n, host.cpus, d) for n in index.values())
            for d in set(demands)
        ):
            rungs.append(_Rung(each, demands, dies if whole else [1]))
    vcpus = [cpuset.members(cell.pinned) for cell in request.cells]
    return _Plan(host, index, per_core, rungs, vcpus)


def _threads(host: model.Host, request: Request) -> int | Refusal:
    """The threads per core that the guest will be shown."""
    have = host.threads_per_core
    policy = request.numa.thread_policy
    if policy == ('isolate' if have > 1 else 'require'):
        return Refusal(
            Code.THREADS,
            f'needs a host {"without" if have > 1 else "with"} SMT for '
            f'hw:cpu_thread_policy={policy}',
        )
    most = math.gcd(have, request.most_threads)
    if request.running:
        if most % request.running.threads == 0:
            return request.running.threads
        return Refusal(
            Code.RUNNING_SHAPE,
            f'needs {request.running.threads} threads per core for its '
            f'running shape; this host can give it {most}',
        )
    if chosen := shape.choose(request, most, most):
        return chosen.threads
    return Refusal(
        Code.THREADS,
        f'needs more threads per core for its hw:cpu_threads, hw:cpu_cores '
        f'or hw:cpu_sockets keys; this host has {have}',
    )


def _cores(request: Request, number: int, per_core: int) -> int:
    vcpus = request.cells[number].pinned.bit_count()
    each = request.share or vcpus or 1
    cores = vcpus // each * selection.cores_for(each, per_core)
    if number == 0 and request.numa.isolate_emulator:
        cores += request.emulator_needs_core or cores * per_core == vcpus
    return cores


def _problem(
    plan: _Plan, rung: _Rung, nodes: Sequence[NodeState], request: Request
) -> cells.Problem:
    mixed = request.mixed
    # Cells that fit on the same nodes share a row, which speeds the search.
    rows: dict[object, list[cells.Option | None]] = {}
    options = []
    last = None
    for cell, demand in zip(request.cells, rung.demands, strict=True):
        wants = cell.memory_mib, cell.page_size
        if mixed or wants != last:
            last = wants
            roomy = tuple(
                [
                    node.page_size_for(cell) is not None
                    and (not mixed or node.has_shared_room(cell))
                    for node in nodes
                ]
            )
        row = rows.get((demand, roomy))
        if row is None:
            row = rows[demand, roomy] = []
            for node, has_memory in zip(nodes, roomy, strict=True):
                pick = has_memory and selection.select(
                    plan.units_of[node.id], node.free, demand
                )
                row.append(_option(pick, demand) if pick else None)
        options.append(row)
    ids = tuple(node.id for node in nodes)
    return cells.Problem(
        ids,
        options,
        units.distances(plan.host, ids),
        request.running.distances if request.running else None,
    )


def _option(
    pick: selection.Selection, demand: selection.Demand
) -> cells.Option:
    size = pick.owned.bit_count()
    # With a cap on the fence, the smallest one is the one that may pass.
    major, minor = (
        (size, pick.spread) if demand.frugal else (pick.spread, size)
    )
    return cells.Option(major * _MANY + minor, pick.damage)


def _place(
    plan: _Plan, rung: _Rung, nodes: Sequence[NodeState], request: Request
) -> Placement | Refusal:
    picks = [
        pick
        for node, demand in zip(nodes, rung.demands, strict=True)
        if (
            pick := selection.select(plan.units_of[node.id], node.free, demand)
        )
    ]
    owned = cpuset.union(pick.owned for pick in picks)
    fenced = (
        owned.bit_count()
        - request.pinned_vcpus
        - request.numa.isolate_emulator
    )
    allowed = request.spec.max_fenced
    if allowed is not None and fenced > allowed:
        return Refusal(
            Code.MAX_FENCED,
            f'would fence {fenced} CPUs; hw:l3_max_fenced allows {allowed}',
        )
    allotted = pins.allot(request, picks, plan.per_core, rung.dies)
    if allotted is None:
        return Refusal(
            Code.RUNNING_SHAPE,
            'needs a core for its emulator thread; its running dies would '
            'leave none',
        )

    placed = []
    span = 0
    for cell, vcpus, node, pick, counts in zip(
        request.cells, plan.vcpus, nodes, picks, allotted, strict=True
    ):
        pinned = pins.pin(
            plan.units_of[node.id], vcpus, pick, counts, plan.per_core
        )
        span += len(counts) - counts.count(0)
        placed.append(
            CellPlacement(
                node.id,
                pinned,
                pick.owned & ~cpuset.of(pinned.values()),
                node.page_size_for(cell) if cell.page_size else None,
            )
        )
    return Placement(tuple(placed), rung.level, span, fenced, owned)


def _check_apic_ids(
    host_map: hostmap.HostMap, request: Request, placement: Placement
) -> Refusal | None:
    machine_type = request.machine_type or host_map.machine_type
    if request.vcpus < addressing.FEWEST_X2APIC_VCPUS or request.running:
        return None
    shown = shape.of_pins(host_map, request, placement.cells)
    if reason := addressing.machine_type_fault(shown, machine_type):
        return Refusal(Code.MACHINE_TYPE, reason)
    return None
