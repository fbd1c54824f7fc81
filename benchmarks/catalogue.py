# SPDX-License-Identifier: Apache-2.0
"""Whether one catalogue under ``hw:numa_max_nodes`` boots where it has room.

Room is judged by counting each node's free cores and memory, with none of the
allocator's code.
"""

from collections.abc import Iterator
import itertools

from benchmarks import report
from benchmarks import workloads
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.simulation import fleet

SIZES = range(1, 129)
MAX_NODES = 8
GIB_PER_VCPU = 2
#: Pairs of the share of CPUs in use, and the number of such hosts.
SHARES = ((0.0, 1), (0.25, 5), (0.5, 5), (0.75, 5))


def cells_with_room(
    host: fleet.SimulatedHost, vcpus: int, level: str
) -> int | None:
    """Return the fewest equal cells that fit, each on a node of its own."""
    rooms = []
    for node in host.ledger.nodes:
        free = set(cpuset.members(node.free))
        if level != 'thread':
            cores = map(set, map(cpuset.members, host.topology.cores))
            free = set().union(*(core for core in cores if core <= free))
        gib = node.pools[0].free * node.pools[0].size_kib / 2**20
        rooms.append(min(len(free), gib // GIB_PER_VCPU))
    for count in range(1, MAX_NODES + 1):
        size, rest = divmod(vcpus, count)
        if not rest and sum(room >= size for room in rooms) >= count:
            return count
    return None


def _hosts(name: str) -> Iterator[fleet.SimulatedHost]:
    for share, count in SHARES:
        hosts = fleet.copies(workloads.FLEETS[name], count)
        yield from workloads.part_full(hosts, share)


def run() -> list[report.Table]:
    table = report.Table(
        'catalogue',
        (
            'Host',
            'Level',
            'Had room',
            'Placed in the fewest cells',
            'Placed without room',
            'Sizes that cannot divide on an idle host',
            'Target',
        ),
    )
    names = [
        name for name, kinds in workloads.FLEETS.items() if len(kinds) == 1
    ]
    for name, level in itertools.product(names, ('thread', 'auto')):
        specs = {
            **workloads.PLAIN,
            'hw:l3_pinning': level,
            'hw:numa_max_nodes': str(MAX_NODES),
        }
        hosts = list(_hosts(name))
        roomy = placed = wrong = 0
        for vcpus in SIZES:
            request = workloads.flavor(vcpus, specs, GIB_PER_VCPU).request()
            for host in hosts:
                got = host.ledger.fit(request)
                cells = len(got.cells) if isinstance(got, Assignment) else None
                if expected := cells_with_room(host, vcpus, level):
                    roomy += 1
                    placed += cells == expected
                else:
                    wrong += cells is not None
        never = [n for n in SIZES if not cells_with_room(hosts[0], n, level)]
        verdict = table.verdict(
            placed == roomy and not wrong, f'every {level} size on {name}'
        )
        listed = ', '.join(map(str, never)) or 'none'
        table.add(name, level, roomy, placed, wrong, listed, verdict)
    return [table]
