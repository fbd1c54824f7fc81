# SPDX-License-Identifier: Apache-2.0
"""The hosts and the flavors that the benchmarks share."""

from collections.abc import Iterator, Mapping, Sequence
import dataclasses
import random
from typing import Any

from nova_epyc.core.allocation import state
from nova_epyc.core.flavor import needs
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.testing import machine
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import traces

PLAIN = {'hw:cpu_policy': 'dedicated'}
AUTO = {**PLAIN, 'hw:l3_pinning': 'auto'}
THREAD = {**PLAIN, 'hw:l3_pinning': 'thread'}

POWERS = {2: 25, 4: 30, 8: 25, 16: 15, 32: 5}
WIDE = {**POWERS, 6: 10, 12: 10, 24: 5}
SIZES = {'powers': POWERS, 'wide': WIDE}
#: The weight of each size among the 410,276 VMs of Microsoft's Azure Public
#: Dataset V1 (Cortez et al., SOSP 2017; CC BY 4.0), as binned in
#: huaweicloud/trace_generation_rnn.
PUBLIC = {1: 561, 2: 202, 4: 102, 8: 134}


def host(
    part: str, kept: str | None = None, **kwargs: Any
) -> inventory.ComputeNode:
    """Make an idle host. By default it keeps an L3 domain of each socket."""
    made = machine.named(part, kept, **{'memory_gib': 1024, **kwargs})
    host_map = hostmap.HostMap(made.host, machine_type='q35')
    nodes = state.idle(made.host, made.dedicated, made.shared)
    return fleet.idle_host(Ledger.idle(host_map, nodes))


PARTS: dict[str, dict[str, Any]] = {
    '2x7742': {'memory_gib': 1024},
    '2x7763': {'memory_gib': 1024},
    '2x9654': {'memory_gib': 1536, 'nps': '4'},
}
ROME, MILAN, GENOA = (host(part, **more) for part, more in PARTS.items())
FLEETS = {
    'Rome': [ROME],
    'Milan': [MILAN],
    'Genoa NPS4': [GENOA],
    'Mixed': [ROME, MILAN, GENOA],
}


#: The values of ``[compute] packing_host_numa_cells_allocation_strategy``,
#: Nova's default first, and the fleets under each.
STRATEGIES = {
    'spread': FLEETS,
    'pack': {
        name: list(map(fleet.packing_nodes, kinds))
        for name, kinds in FLEETS.items()
    },
}


def flavor(
    vcpus: int, specs: Mapping[str, str], gib: int = 2
) -> inventory.Flavor:
    """Make a flavor with ``gib`` GiB of memory for each vCPU."""
    kind = specs.get('hw:l3_pinning', 'plain')
    name = f'{kind}.{vcpus}c.{vcpus * gib}g'
    return inventory.Flavor(name, vcpus, vcpus * gib * 1024, specs)


def mix(
    sizes: Mapping[int, int], specs: Mapping[str, str] = AUTO, gib: int = 2
) -> traces.Mix:
    return [(flavor(n, specs, gib), weight) for n, weight in sizes.items()]


def part_full(
    hosts: Sequence[inventory.ComputeNode], share: float = 0.5, seed: int = 0
) -> Iterator[fleet.SimulatedHost]:
    """Yield hosts that are each filled differently, so caches cannot help.

    Their cores are cut into runs of the sizes in ``WIDE``, whatever the L3
    boundaries, and about ``share`` of the runs are taken.
    """
    rng = random.Random(seed)
    sizes, weights = zip(*WIDE.items(), strict=True)
    for origin in hosts:
        made = fleet.SimulatedHost(origin)
        cores, taken = list(made.topology.cores), 0
        while cores:
            (vcpus,) = rng.choices(sizes, weights)
            count = vcpus // made.topology.threads_per_core
            if rng.random() < share:
                taken |= cpuset.union(cores[:count])
            del cores[:count]
        idle = made.ledger
        held = needs.Needs(((needs.PCPU, (idle.free & taken).bit_count()),))
        made.ledger = dataclasses.replace(
            idle,
            nodes=tuple(_used(node, taken) for node in idle.nodes),
            provider_tree=idle.provider_tree.after(held),
        )
        yield made


def _used(node: state.NodeState, cpus: int) -> state.NodeState:
    mib = (node.free & cpus).bit_count() * 2048
    small, *huge = node.pools
    left = small.free - mib * 1024 // small.size_kib
    return node._replace(
        free=node.free & ~cpus,
        memory_used_mib=mib,
        pools=(small._replace(free=left), *huge),
    )
