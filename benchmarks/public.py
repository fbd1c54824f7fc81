# SPDX-License-Identifier: Apache-2.0
"""``thread`` and ``auto`` on the sizes of a public cloud, and on its trace."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
import itertools
import os
import pathlib

from benchmarks import packing
from benchmarks import report
from benchmarks import workloads
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import guest_defaults
from nova_epyc.toolkit.simulation import history
from nova_epyc.toolkit.simulation import kubelet
from nova_epyc.toolkit.simulation import outcomes
from nova_epyc.toolkit.simulation import replay
from nova_epyc.toolkit.simulation import schedulers
from nova_epyc.toolkit.simulation import traces

LOADS = (85, 95)
HOSTS = 6
#: The peers ignore ``hw:l3_pinning``.
COLUMNS: dict[str, tuple[replay.MakePolicy, Mapping[str, str]]] = {
    'thread': (schedulers.Epyc, workloads.THREAD),
    'auto': (schedulers.Epyc, workloads.AUTO),
    'kubelet': (kubelet.Kubelet, workloads.PLAIN),
    'stock Nova': (schedulers.StockNova, workloads.PLAIN),
}

#: Plays one fleet at one load, through a policy with some extra specs.
Play = Callable[
    [
        Sequence[inventory.ComputeNode],
        int,
        replay.MakePolicy,
        Mapping[str, str],
    ],
    outcomes.Outcome,
]


def play_sizes(
    kinds: Sequence[inventory.ComputeNode],
    load: int,
    policy: replay.MakePolicy,
    specs: Mapping[str, str],
) -> outcomes.Outcome:
    mix = workloads.mix(workloads.PUBLIC, specs)
    return packing.play(fleet.copies(kinds, HOSTS), policy, mix, load)


def trace_player(data: bytes) -> Play:
    def play(
        kinds: Sequence[inventory.ComputeNode],
        load: int,
        policy: replay.MakePolicy,
        specs: Mapping[str, str],
    ) -> outcomes.Outcome:
        assumed = guest_defaults.GuestDefaults(
            {'hw:l3_pinning': 'none', **specs}
        )
        events = history.read(data, assumed)
        hosts = _most_hosts(kinds, _peak(events) * 100 / load)
        limit = fleet.dedicated_cpus(hosts) * load // 100
        return replay.Replay(hosts, policy).play(
            event for event, _ in _demand(events, limit)
        )

    return play


def _demand(
    events: Sequence[traces.Event], limit: float = float('inf')
) -> Iterator[tuple[traces.Event, int]]:
    """Yield each event and the vCPUs after it. Skip arrivals over a limit."""
    present: dict[int, int] = {}
    vcpus = 0
    for event in events:
        if isinstance(event, traces.Departure):
            vcpus -= present.pop(event.guest, 0)
        elif vcpus + event.flavor.vcpus <= limit:
            present[event.guest] = event.flavor.vcpus
            vcpus += event.flavor.vcpus
        else:
            continue
        yield event, vcpus


def _peak(events: Sequence[traces.Event]) -> int:
    return max(vcpus for _, vcpus in _demand(events))


def _most_hosts(
    kinds: Sequence[inventory.ComputeNode], cpus: float
) -> list[inventory.ComputeNode]:
    """Return the largest fleet with at most so many dedicated CPUs."""
    count = 1
    while fleet.dedicated_cpus(fleet.copies(kinds, count + 1)) <= cpus:
        count += 1
    return fleet.copies(kinds, count)


def compare(name: str, play: Play, strategies: Iterable[str]) -> report.Table:
    table = report.Table(name, ('Nodes', 'Fleet', 'Load', *COLUMNS, 'Target'))
    for strategy, load, kind in itertools.product(
        strategies, LOADS, workloads.FLEETS
    ):
        counts = [
            play(workloads.STRATEGIES[strategy][kind], load, *column).total()
            for column in COLUMNS.values()
        ]
        thread, _, peer, stock = counts
        targets = {
            'kubelet': thread.aligned >= peer.aligned,
            '99.5%': load > 85 or thread.aligned >= 0.995 * thread.requests,
            'refusals': thread.refused <= stock.refused,
        }
        missed = ', '.join(each for each, met in targets.items() if not met)
        verdict = table.verdict(
            not missed,
            f'thread on {name}, {kind} at {load}%, {strategy}: {missed}',
        )
        table.add(
            strategy,
            kind,
            f'{load}%',
            *map(packing.shares, counts),
            f'{verdict}: {missed}' if missed else verdict,
        )
    return table


def run() -> list[report.Table]:
    tables = [compare('public-sizes', play_sizes, workloads.STRATEGIES)]
    if path := os.environ.get(report.TRACE):
        data = pathlib.Path(path).read_bytes()
        tables.append(compare('public-trace', trace_player(data), ['spread']))
    else:
        print('Skipping the table public-trace, which needs --trace FILE')
    return tables
