# SPDX-License-Identifier: Apache-2.0
"""Says why no node could be found for a guest's cells."""

from collections.abc import Mapping, Sequence

from nova_epyc.core import words
from nova_epyc.core.allocation import matching
from nova_epyc.core.allocation import selection
from nova_epyc.core.allocation import state
from nova_epyc.core.allocation import units
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.request import AnyPage
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.vocabulary import Level

_NODES_SHOWN = 8


def diagnose(
    request: Request,
    index: Mapping[int, units.NodeUnits],
    nodes: Sequence[state.NodeState],
    demands: Sequence[selection.Demand],
    by_cpus: list[list[bool]],
) -> Refusal | None:
    """Return the first shortage, or None if CPUs and memory suffice.

    :param by_cpus: For each cell, whether each node has CPUs for it.
    """
    if not _matchable(by_cpus):
        return _short_of_cpus(request, index, nodes, demands)

    by_memory = [
        [node.page_size_for(cell) is not None for node in nodes]
        for cell in request.cells
    ]
    if not _matchable(by_memory):
        return _short_of_memory(request, nodes)

    both = _both(by_cpus, by_memory)
    if not _matchable(both):
        return Refusal(
            Code.CPUS_AND_MEMORY,
            f'needs free CPUs and memory on the same node; the CPUs are on '
            f'{_nodes(nodes, by_cpus[0])} and the memory on '
            f'{_nodes(nodes, by_memory[0])}',
            0.0,
        )
    if request.mixed:
        shared = [
            [node.has_shared_room(cell) for node in nodes]
            for cell in request.cells
        ]
        if not _matchable(_both(both, shared)):
            floating = request.vcpus - request.pinned_vcpus
            return Refusal(
                Code.SHARED_CPUS,
                f'needs shared CPUs for {words.count(floating, "vCPU")} '
                f'beside its dedicated ones; '
                + _have(
                    {
                        node.id: f'{node.shared_cpus} with '
                        f'{words.count(node.shared_used, "vCPU")} on them'
                        for node in nodes
                    }
                ),
                0.5,
            )
    return None


def _both(a: list[list[bool]], b: list[list[bool]]) -> list[list[bool]]:
    return [list(map(min, x, y)) for x, y in zip(a, b, strict=True)]


def _matchable(table: list[list[bool]]) -> bool:
    if min(map(sum, table)) >= len(table):
        return True
    if max(map(sum, table)) < len(table):
        return False
    rows = [[0 if fits else None for fits in row] for row in table]
    return matching.assign(rows) is not None


def _nodes(nodes: Sequence[state.NodeState], chosen: list[bool]) -> str:
    ids = [str(n.id) for n, yes in zip(nodes, chosen, strict=True) if yes]
    return f'node{"s" * (len(ids) > 1)} {", ".join(ids)}'


def _have(amounts: Mapping[int, object]) -> str:
    shown = [f'node {node} has {amount}' for node, amount in amounts.items()]
    if len(shown) > _NODES_SHOWN:
        shown[_NODES_SHOWN:] = [f'and {len(shown) - _NODES_SHOWN} more']
    return ', '.join(shown)


def _shortage(
    code: Code,
    needs: Sequence[int],
    noun: str,
    have: Mapping[int, int],
    suffix: str = '',
) -> Refusal:
    first = words.count(needs[0], noun) + suffix
    if len(needs) == 1:
        what = f'{first} on one node'
    elif len(set(needs)) == 1:
        what = f'{first} on each of {len(needs)} nodes'
    else:
        what = (
            f'{" + ".join(map(str, needs))} {noun}s{suffix} on separate nodes'
        )
    if len(have) > _NODES_SHOWN:
        have = dict(sorted(have.items(), key=lambda item: -item[1]))
    missing = sum(
        max(0, need - had)
        for need, had in zip(
            sorted(needs, reverse=True),
            sorted(have.values(), reverse=True),
            strict=False,
        )
    )
    return Refusal(
        code, f'needs {what}; {_have(have)}', missing / (sum(needs) + 1)
    )


def _short_of_cpus(
    request: Request,
    index: Mapping[int, units.NodeUnits],
    nodes: Sequence[state.NodeState],
    demands: Sequence[selection.Demand],
) -> Refusal:
    first = demands[0]
    if not first.level.owns_l3:
        cores = {
            n.id: [len(units.free_cores(c, n.free)) for c in index[n.id].ccxs]
            for n in nodes
        }
        have = {node: sum(counts) for node, counts in cores.items()}
        needs = [demand.cores for demand in demands]
        if first.lone and max(have.values()) >= max(needs):
            cpus = {node.id: node.free.bit_count() for node in nodes}
            sizes = [demand.vcpus for demand in demands]
            return _shortage(Code.CORES, sizes, 'free CPU', cpus)
        if not first.share or max(have.values()) < max(needs):
            return _shortage(Code.CORES, needs, 'free core', have)
        each = selection.cores_for(first.share, first.per_core)
        return _shortage(
            Code.CORES,
            [demand.vcpus // first.share for demand in demands],
            'L3 domain',
            {n: sum(c >= each for c in cs) for n, cs in cores.items()},
            f' with {words.count(each, "free core")}',
        )

    ccd = first.level is Level.CCD
    offered = {
        n.id: index[n.id].whole_ccds if ccd else index[n.id].whole_ccxs
        for n in nodes
    }
    every = [unit for inside in offered.values() for unit in inside]
    code, noun = (Code.CCDS, 'CCD') if ccd else (Code.CCXS, 'CCX')
    if not every:
        return Refusal(
            Code.CCD_SPANS_NODES if ccd else code,
            f'needs a whole {noun} on one node; every {noun} of this host '
            f'spans nodes',
        )
    largest = max(unit.size for unit in every)
    holds = selection.holds(largest, first)
    if not holds:
        cores_per_l3 = max(largest.ccx_cores)
        wanted = selection.cores_for(first.share or first.die, first.per_core)
        why = 'hw:l3_domains' if first.share else 'its running shape'
        return Refusal(
            code if first.share else Code.RUNNING_SHAPE,
            f'needs L3 domains of {wanted} cores for {why}; those of this '
            f'host have {cores_per_l3}',
        )
    return _shortage(
        code,
        [
            max(-(-demand.vcpus // holds), -(-demand.cores // largest.cores))
            for demand in demands
        ],
        f'free {noun}',
        {n.id: len(units.free_units(offered[n.id], n.free)) for n in nodes},
    )


def _short_of_memory(
    request: Request, nodes: Sequence[state.NodeState]
) -> Refusal:
    size = request.cells[0].page_size
    needs = [cell.memory_mib for cell in request.cells]
    if size and size > 0 and any(need * 1024 % size for need in needs):
        return Refusal(
            Code.MEMORY,
            f'needs cells of {", ".join(map(str, needs))} MiB, which pages of '
            f'{size} KiB do not divide',
        )

    def free_mib(node: state.NodeState) -> int:
        if not node.pools and not size:
            return node.memory_mib - node.memory_used_mib
        pools = node.eligible_pools(size)
        return max((p.free * p.size_kib // 1024 for p in pools), default=0)

    if size and size > 0:
        unit = f'{size // 1024} MiB' if size >= 1024 else f'{size} KiB'
        return _shortage(
            Code.MEMORY,
            [need * 1024 // size for need in needs],
            'free page',
            {node.id: free_mib(node) * 1024 // size for node in nodes},
            f' of {unit}',
        )
    kind = AnyPage(size or AnyPage.SMALL).name.lower()
    return _shortage(
        Code.MEMORY,
        needs,
        'free mebibyte',
        {node.id: free_mib(node) for node in nodes},
        f' in {kind} pages',
    )
