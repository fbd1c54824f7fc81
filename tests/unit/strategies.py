# SPDX-License-Identifier: Apache-2.0
"""Random hosts and flavors, described in plain sets for the oracle's sake."""

import dataclasses
import os

import hypothesis
from hypothesis import strategies as st

from nova_epyc.core.topology import builder
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from tests import oracle

#: ``tools/test --unit`` tries fewer examples.
QUICK = bool(os.environ.get('NOVA_EPYC_QUICK'))


def seeded(examples):
    return hypothesis.settings(
        max_examples=examples // 4 if QUICK else examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


@dataclasses.dataclass(repr=False)
class RandomHost(oracle.Hardware):
    threads: int
    cores: list
    l3s: list
    ccds: list
    nodes: dict
    dedicated: set
    pages: dict
    max_die_cores: int | None

    def __repr__(self):
        return repr(vars(self))

    def host_map(self):
        def index(groups, cpu):
            return next(n for n, group in groups if cpu in group)

        host = builder.build(
            [
                builder.Cpu(
                    cpu,
                    0,
                    index(self.nodes.items(), cpu),
                    cpuset.of(core),
                    index(enumerate(self.ccds), cpu),
                )
                for core in self.cores
                for cpu in core
            ],
            map(cpuset.of, self.l3s),
            [
                model.Node(
                    node,
                    memory_kib=1 << 30,
                    pages=(
                        model.PagePool(4, 1 << 24),
                        model.PagePool(1 << 20, self.pages[node]),
                    ),
                    distances={
                        other: 10 + abs(node - other) for other in self.nodes
                    },
                )
                for node in self.nodes
            ],
            ccx_per_ccd=len(self.l3s) if len(self.ccds) == 1 else None,
        )
        return hostmap.HostMap(host, max_die_cores=self.max_die_cores)


@st.composite
def hosts(draw, max_nodes=3, max_ccds=2):
    threads = draw(st.sampled_from([2, 2, 1]))
    l3s_per_ccd = draw(st.sampled_from([2, 1]))
    usual = draw(st.integers(1, 4))
    sizes = draw(st.sampled_from([st.just(usual), st.integers(1, 4)]))
    stride = draw(st.sampled_from([1, 500]))
    host = RandomHost(threads, [], [], [], {}, set(), {}, None)
    for node in range(0, 2 * draw(st.integers(1, max_nodes)), 2):
        host.nodes[node] = set()
        host.pages[node] = draw(st.sampled_from([64, 64, 4, 1]))
        for _ in range(draw(st.integers(1, max_ccds))):
            for _ in range(l3s_per_ccd):
                size = draw(sizes)
                for _ in range(size):
                    first = len(host.cores) * (threads if stride == 1 else 1)
                    host.cores.append(
                        frozenset(first + t * stride for t in range(threads))
                    )
                host.l3s.append(frozenset().union(*host.cores[-size:]))
            host.ccds.append(frozenset().union(*host.l3s[-l3s_per_ccd:]))
            host.nodes[node] |= host.ccds[-1]
    cpus = sorted(set().union(*host.cores))
    host.dedicated = set(cpus) - draw(
        st.sets(st.sampled_from(cpus), max_size=3)
    )
    host.max_die_cores = draw(st.sampled_from([None, None, 2]))
    return host


@dataclasses.dataclass
class RandomFlavor:
    level: str
    #: The vCPUs and the GiB of each cell.
    cells: list
    one_per_core: bool = False
    emulator: bool = False
    realtime: bool = False
    domains: int | None = None
    max_fenced: int | None = None
    view: str = 'dies'

    @property
    def vcpus(self):
        return sum(vcpus for vcpus, _ in self.cells)

    @property
    def memory_mib(self):
        return sum(gib for _, gib in self.cells) * 1024

    @property
    def specs(self):
        specs = {
            'hw:cpu_policy': 'dedicated',
            'hw:l3_pinning': self.level,
            'hw:l3_topology': self.view,
            'hw:mem_page_size': '1GB',
            'hw:numa_nodes': len(self.cells),
            'hw:l3_domains': self.domains,
            'hw:l3_max_fenced': self.max_fenced,
            'hw:cpu_threads': 1 if self.one_per_core else None,
            'hw:emulator_threads_policy': 'isolate' if self.emulator else None,
            'hw:cpu_realtime': 'yes' if self.realtime else None,
        }
        first = 0
        for n, (vcpus, gib) in enumerate(self.cells):
            specs[f'hw:numa_cpus.{n}'] = f'{first}-{first + vcpus - 1}'
            specs[f'hw:numa_mem.{n}'] = gib * 1024
            first += vcpus
        return {k: str(v) for k, v in specs.items() if v is not None}


@st.composite
def flavors(draw):
    rarely = st.sampled_from([False, False, False, True])
    level = draw(st.sampled_from(['ccx', 'ccd', 'core', 'auto']))
    count = draw(st.sampled_from([1, 1, 2, 2, 3]))
    share = draw(st.integers(1, 4)) if level != 'auto' and draw(rarely) else 0
    size = st.integers(1, 3) if share else st.integers(1, 10)
    cell = st.tuples(size.map(lambda n: n * (share or 1)), st.integers(1, 3))
    if draw(st.booleans()):
        cell = st.just(draw(cell))
    flavor = RandomFlavor(level, [draw(cell) for _ in range(count)])
    flavor.domains = flavor.vcpus // share if share else None
    flavor.one_per_core = draw(rarely)
    flavor.emulator = draw(rarely)
    flavor.realtime = flavor.emulator and draw(st.booleans())
    flavor.max_fenced = draw(st.integers(0, 6)) if draw(rarely) else None
    flavor.view = draw(st.sampled_from(['dies', 'dies', 'sockets', 'flat']))
    return flavor
