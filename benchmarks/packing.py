# SPDX-License-Identifier: Apache-2.0
"""How many guests each policy aligns, on the same traces."""

from collections.abc import Sequence
import itertools

from benchmarks import report
from benchmarks import workloads
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import kubelet
from nova_epyc.toolkit.simulation import outcomes
from nova_epyc.toolkit.simulation import replay
from nova_epyc.toolkit.simulation import schedulers
from nova_epyc.toolkit.simulation import traces

SEEDS = (1, 2, 3)
REQUESTS = 1000
#: Hosts, load, and the percentage that must be aligned.
TARGETS = ((20, 85, 99.5), (20, 95, 98.0), (3, 85, 98.0))

POLICIES: dict[str, replay.MakePolicy] = {
    'nova-epyc': schedulers.Epyc,
    'kubelet': kubelet.Kubelet,
    'stock Nova': schedulers.StockNova,
}


def play(
    hosts: Sequence[inventory.ComputeNode],
    policy: replay.MakePolicy,
    mix: traces.Mix,
    load: int,
    seeds: Sequence[int] = SEEDS,
) -> outcomes.Outcome:
    outcome = outcomes.Outcome()
    for seed in seeds:
        events = traces.at_load(hosts, mix, load, REQUESTS, seed)
        replay.Replay(hosts, policy, outcome).play(events)
    return outcome


def shares(counts: outcomes.RequestCounts) -> str:
    """Format the share aligned, with the share refused in brackets."""
    return (
        f'{report.percent(counts.aligned, counts.requests, 2)} '
        f'({report.percent(counts.refused, counts.requests, 2)})'
    )


def strategies() -> report.Table:
    """Compare spreading guests over NUMA nodes with packing the nodes."""
    columns = list(
        itertools.product(('nova-epyc', 'stock Nova'), workloads.STRATEGIES)
    )
    table = report.Table(
        'packing-strategies', ('Fleet', 'Sizes', *map(', '.join, columns))
    )
    for name, sizes in itertools.product(workloads.FLEETS, workloads.SIZES):
        mix, cells = workloads.mix(workloads.SIZES[sizes]), []
        for policy, strategy in columns:
            hosts = fleet.copies(workloads.STRATEGIES[strategy][name], 20)
            outcome = play(hosts, POLICIES[policy], mix, 95, SEEDS[:1])
            cells.append(shares(outcome.total()))
        table.add(name, sizes, *cells)
    return table


def run() -> list[report.Table]:
    tables = []
    for count, load, target in TARGETS:
        table = report.Table(
            f'packing-{count}-{load}', ('Fleet', 'Sizes', *POLICIES, 'Target')
        )
        for name, sizes in itertools.product(
            workloads.FLEETS, workloads.SIZES
        ):
            hosts = fleet.copies(workloads.FLEETS[name], count)
            mix = workloads.mix(workloads.SIZES[sizes])
            ours, peer, stock = (
                play(hosts, policy, mix, load).total()
                for policy in POLICIES.values()
            )
            met = 100 * ours.aligned >= target * ours.requests
            table.add(
                name,
                sizes,
                *map(shares, (ours, peer, stock)),
                table.verdict(
                    met and ours.refused <= stock.refused,
                    f'{target}% on {count} {name} hosts at {load}%, {sizes}',
                ),
            )
        tables.append(table)
    return [*tables, strategies()]
