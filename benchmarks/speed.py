# SPDX-License-Identifier: Apache-2.0
"""Our filter and weigher against ``NUMATopologyFilter``, on the same hosts."""

from collections.abc import Callable, Iterator, Sequence
import copy
import dataclasses
import itertools
import statistics
import time
import tracemalloc
from typing import Any

from nova.scheduler import weights as nova_weights
from nova.scheduler.filters import numa_topology_filter

from benchmarks import report
from benchmarks import timing
from benchmarks import workloads
from nova_epyc.scheduler import filters
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler import weights
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.readers import parts
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import nova_view

REPEATS = 5
#: A shared machine's speed drifts by a tenth between one pass and the next.
RACES = 15


@dataclasses.dataclass
class Pass:
    """One request's way through a filter and some weighers."""

    filter: Any
    weighers: Sequence[Any] = ()
    #: How many hosts passed the last time.
    passed: int = 0

    def prepared(
        self, states: Sequence[Any], flavor: inventory.Flavor
    ) -> Callable[[], object]:
        """Copy the hosts: the scheduler makes them anew for each request."""
        spec = nova_view.request_spec(flavor)
        hosts = [copy.copy(state) for state in states]
        for host in hosts:
            host.limits = {}
        handler = nova_weights.HostWeightHandler()

        def work() -> object:
            passed = list(self.filter.filter_all(hosts, spec))
            self.passed = len(passed)
            return handler.get_weighed_objects(self.weighers, passed, spec)

        return work

    def seconds(
        self, states: Sequence[Any], flavor: inventory.Flavor
    ) -> float:
        work = self.prepared(states, flavor)
        timing.forget()
        return timing.seconds(work)


def ours() -> Pass:
    return Pass(filters.EpycTopologyFilter(), [weights.EpycWeigher()])


def novas() -> Pass:
    return Pass(numa_topology_filter.NUMATopologyFilter())


def states_of(
    kinds: Sequence[inventory.ComputeNode], count: int, share: float = 0.5
) -> list[Any]:
    hosts = workloads.part_full(fleet.copies(kinds, count), share)
    return [nova_view.HostView(host).state() for host in hosts]


def _race(
    states: Sequence[Any], flavor: inventory.Flavor
) -> tuple[float, float]:
    """Nova's seconds and ours."""
    plain = dataclasses.replace(
        flavor,
        extra_specs={
            key: value
            for key, value in flavor.extra_specs.items()
            if key != 'hw:l3_pinning'
        },
    )
    nova, epyc = novas(), ours()
    with timing.settled_heap():
        pairs = [
            (nova.seconds(states, plain), epyc.seconds(states, flavor))
            for _ in range(RACES)
        ]
    theirs, mine = map(statistics.median, zip(*pairs, strict=True))
    # A refusal is cheaper than a fit, and must not be what is timed.
    assert epyc.passed > 0.95 * len(states)
    return theirs, mine


def against_nova() -> report.Table:
    table = report.Table(
        'speed',
        ('Hosts', 'Flavor', 'Nova', 'nova-epyc', 'Ratio', '8x'),
    )
    ccx = {**workloads.PLAIN, 'hw:l3_pinning': 'ccx'}
    for name, kinds in workloads.FLEETS.items():
        if len(kinds) > 1:
            continue
        states = states_of(kinds, 1000)
        cases = [('16 vCPUs, auto', 16, workloads.AUTO)]
        if name == 'Rome':
            cases += [
                ('4 vCPUs, auto', 4, workloads.AUTO),
                ('16 vCPUs, ccx', 16, ccx),
                (
                    '32 vCPUs, auto, 2 cells',
                    32,
                    {**workloads.AUTO, 'hw:numa_nodes': '2'},
                ),
            ]
        for label, vcpus, specs in cases:
            theirs, mine = _race(states, workloads.flavor(vcpus, specs))
            table.add(
                name,
                label,
                f'{theirs * 1e3:,.0f} ms',
                f'{mine * 1e3:,.0f} ms',
                f'{theirs / mine:.1f}',
                table.verdict(theirs >= 8 * mine, f'8x for {label} on {name}'),
            )
    return table


def one_host(
    state: Any, flavor: inventory.Flavor
) -> tuple[float, float, bool]:
    """Seconds to read a flavor and to judge a host, and whether it passed.

    The flavor is read once for a request, however many hosts there are. Only
    the caches that describe a kind of host are warm.
    """
    epyc = ours()
    # Nova does not weigh a lone host, so that is asked for here.
    weighed = [nova_weights.WeighedHost(copy.copy(state), 0.0)]
    spec = nova_view.request_spec(flavor)
    # There is no database in which to look up a guest of over 255 vCPUs.
    del spec.instance_uuid
    timing.forget_requests(state)
    start = time.process_time()
    fitting.request_of(spec)
    read = time.process_time()
    if passed := epyc.filter.host_passes(weighed[0].obj, spec):
        epyc.weighers[0].weigh_objects(weighed, spec)
    return read - start, time.process_time() - read, passed


def _refusal(table: report.Table) -> None:
    # The host keeps two of its 32 L3 domains, and three more have room.
    host = fleet.SimulatedHost(workloads.host('2x7742', nps='l3'))
    nodes = [node for node in host.ledger.nodes if node.dedicated]
    few = (*nodes[:3], *(node._replace(free=0) for node in nodes[3:]))
    host.ledger = dataclasses.replace(host.ledger, nodes=few)
    state, cells = nova_view.HostView(host).state(), {'hw:numa_nodes': '4'}
    plain = workloads.flavor(32, workloads.PLAIN | cells)
    flavor = workloads.flavor(32, workloads.AUTO | cells)
    nova = novas()
    with timing.settled_heap():
        theirs = min(nova.seconds([state], plain) for _ in range(REPEATS))
        rounds = [one_host(state, flavor) for _ in range(REPEATS)]
    reading, mine, _ = map(min, zip(*rounds, strict=True))
    assert len(nodes) == 30 and not nova.passed and not rounds[0][-1]
    what = 'Refusing a 4-cell guest on a 30-cell host'
    table.add(
        what,
        f'{theirs / mine:,.0f} times faster: {mine * 1e3:.2f} ms against '
        f'{theirs * 1e3:,.0f} ms. With reading the flavor, '
        f'{theirs / (mine + reading):,.0f} times',
        '1,000 times',
        table.verdict(theirs >= 1000 * mine, what),
    )


def _cell_sizes(most: int) -> Iterator[tuple[str, list[int]]]:
    for count in (1, 2, 4, 16, 24, 32):
        for size in (2, most):
            yield f'{count} cells of {size}', [size] * count
        if count > 1:
            sizes = itertools.cycle(range(1, most + 1))
            yield (
                f'{count} unequal cells',
                list(itertools.islice(sizes, count)),
            )


def hard_requests(most: int) -> Iterator[tuple[str, inventory.Flavor]]:
    """:param most: The CPUs of a host node."""
    for (name, sizes), level, isolate in itertools.product(
        _cell_sizes(most), ('auto', 'ccx', 'core'), (False, True)
    ):
        specs = {**workloads.PLAIN, 'hw:l3_pinning': level}
        specs['hw:numa_nodes'] = str(len(sizes))
        memory = [1024 * size for size in sizes]
        if len(set(sizes)) > 1:
            # No two cells are alike, so that no work can be shared.
            memory = [mib + 2 * n for n, mib in enumerate(memory)]
            for n, end in enumerate(itertools.accumulate(sizes)):
                specs[f'hw:numa_cpus.{n}'] = f'{end - sizes[n]}-{end - 1}'
                specs[f'hw:numa_mem.{n}'] = str(memory[n])
        if isolate:
            specs['hw:emulator_threads_policy'] = 'isolate'
        label = f'{name}, {level}{", isolated emulator" * isolate}'
        yield label, inventory.Flavor(label, sum(sizes), sum(memory), specs)


def _any_request(table: report.Table, part: str) -> None:
    kind = workloads.host(part, kept='', nps='l3')
    assert len(kind.nodes) == 32
    requests = hard_requests(kind.nodes[0].dedicated.bit_count())
    states = [states_of([kind], 1, share)[0] for share in (0, 0.15, 0.6)]
    cases = list(itertools.product(requests, states))
    # A shared machine has slow seconds, so a case's repeats are far apart.
    with timing.settled_heap():
        rounds = [
            [one_host(state, flavor) for (_, flavor), state in cases]
            for _ in range(REPEATS)
        ]
    times = []
    for ((label, _), _), *repeats in zip(cases, *rounds, strict=True):
        reading, judging, _ = map(min, zip(*repeats, strict=True))
        times.append((judging, reading + judging, label))
    worst, _, label = max(times)
    what = f'The slowest of {len(times)} requests on a 32-cell {part}'
    table.add(
        what,
        f'{worst * 1e3:.1f} ms ({label}). With reading the flavor, '
        f'{max(total for _, total, _ in times) * 1e3:.1f} ms',
        'under 5 ms',
        table.verdict(worst < 0.005, what),
    )


def _other_flavors(table: report.Table) -> None:
    stock = [cls() for cls in nova_weights.all_weighers()]
    without = Pass(novas().filter, stock)
    enabled = Pass(ours().filter, [*stock, *ours().weighers])
    states = states_of([workloads.ROME], 1000)
    flavor = workloads.flavor(16, workloads.PLAIN)
    # The difference is far below the drift of a shared machine, so the two
    # take turns on small batches, and take turns at going first.
    ratios = []
    with timing.settled_heap():
        for turn, start in enumerate([*range(0, 1000, 25)] * 2):
            batch = states[start : start + 25]
            took = {
                id(each): each.seconds(batch, flavor)
                for each in (without, enabled)[:: (-1) ** turn]
            }
            ratios.append(took[id(enabled)] / took[id(without)])
    extra = statistics.median(ratios) - 1
    what = 'Filtering and weighing a plain pinned flavor, with us enabled'
    table.add(
        what, f'{extra:+.1%}', 'under 3%', table.verdict(extra < 0.03, what)
    )


def _growth(table: report.Table) -> None:
    states = states_of([workloads.ROME], 10_000)
    flavor, epyc = workloads.flavor(16, workloads.AUTO), ours()

    def peak(hosts: Sequence[Any]) -> int:
        work = epyc.prepared(hosts, flavor)
        timing.forget()
        tracemalloc.start()
        work()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    with timing.settled_heap():
        pairs = [
            (epyc.seconds(states[:1000], flavor), epyc.seconds(states, flavor))
            for _ in range(REPEATS)
        ]
        few, many = map(statistics.median, zip(*pairs, strict=True))
        small, large = peak(states[:1000]), peak(states)
    for what, ratio, figures in (
        ('Time', many / few, f'{few * 1e3:,.0f} to {many * 1e3:,.0f} ms'),
        (
            'Memory',
            large / small,
            f'{small / 1e6:.1f} to {large / 1e6:.1f} MB',
        ),
    ):
        what = f'{what} from 1,000 to 10,000 hosts'
        table.add(
            what,
            f'{ratio:.1f} times: {figures}',
            'linear (under 12 times)',
            table.verdict(ratio < 12, what),
        )


def _sizes(table: report.Table) -> None:
    size, part = max(
        (len(workloads.host(f'2x{part}', nps=nps).map_text or ''), part)
        for part in parts.PARTS
        for nps in ('1', '4', 'l3')
        if nps != '4' or parts.PARTS[part].ccds % 4 == 0
    )
    what = 'The largest host map of any known part'
    table.add(
        what,
        f'{size:,} bytes (2 x {part})',
        'under 2 KB',
        table.verdict(size < 2000, what),
    )


def run() -> list[report.Table]:
    table = report.Table('limits', ('Measure', 'Result', 'Target', 'Verdict'))
    _refusal(table)
    for part in ('2x7742', '2x9755'):
        _any_request(table, part)
    _other_flavors(table)
    _growth(table)
    _sizes(table)
    return [against_nova(), table]
