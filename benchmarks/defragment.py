# SPDX-License-Identifier: Apache-2.0
"""Measures what ``defragment`` wins back in fleets that stock Nova filled."""

from collections.abc import Sequence
import dataclasses
import pathlib
import random
import statistics
import tempfile

from nova.virt import hardware

from benchmarks import commands
from benchmarks import report
from benchmarks import workloads
from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.topology import cpuset
from nova_epyc.seams import convert
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import snapshot
from nova_epyc.toolkit.moving import defragment
from nova_epyc.toolkit.moving import goals
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import nova_view

LOADS = (70, 85)
#: The budgets, as shares of the guests.
PERCENTS = (0, 1, 3, 5, 10, 20)
#: The hosts that Nova's own fit fills, at each load.
FILLED = 20
HOSTS = 100
_CCD = 'vcpus=16,hw:cpu_policy=dedicated,hw:l3_pinning=ccd'


def _filled(
    idle: inventory.ComputeNode, load: int, chance: random.Random
) -> list[inventory.Guest]:
    """Fill a host with plain guests, then replace half of them."""
    host = fleet.SimulatedHost(idle)
    view = nova_view.HostView(host)
    flavors, weights = zip(
        *workloads.mix(workloads.POWERS, workloads.PLAIN), strict=True
    )
    specs = {flavor: nova_view.request_spec(flavor) for flavor in flavors}
    guests: list[inventory.Guest] = []
    left = idle.ledger.dedicated.bit_count() * load / 100

    def fill() -> None:
        nonlocal left
        # As many hosts end above the load as below it.
        while (flavor := chance.choices(flavors, weights)[0]).vcpus < 2 * left:
            if fitted := hardware.numa_fit_instance_to_host(
                view.state().numa_topology,
                specs[flavor].numa_topology.obj_clone(),
                provider_mapping=None,
            ):
                cells = convert.assignment_of(fitted).cells
                guests.append(inventory.Guest('', 'p', flavor, cells))
                host.ledger = host.ledger.take(
                    guests[-1].assignment_with_needs()
                )
                left -= flavor.vcpus

    fill()
    chance.shuffle(guests)
    for _ in range(len(guests) // 2):
        gone = guests.pop()
        host.ledger = host.ledger.release(gone.assignment_with_needs())
        left += gone.flavor.vcpus
    fill()
    return guests


def _shuffled(
    idle: inventory.ComputeNode,
    guests: Sequence[inventory.Guest],
    name: str,
    chance: random.Random,
) -> inventory.ComputeNode:
    """Renumber each node's cores, so that no two hosts are alike."""
    layout, ledger = idle.host_map.host, idle.ledger
    assert layout
    renamed: dict[int, int] = {}
    for node in idle.nodes:
        cores = [cpuset.members(c) for c in layout.cores if c & node.dedicated]
        for old, new in zip(
            cores, chance.sample(cores, len(cores)), strict=True
        ):
            renamed.update(zip(old, new, strict=True))

    def moved(cell: AssignedCell) -> AssignedCell:
        pins = {vcpu: renamed[cpu] for vcpu, cpu in cell.pins.items()}
        return dataclasses.replace(cell, pins=pins)

    placed = [
        dataclasses.replace(
            guest, id=f'{name}-{number}', cells=tuple(map(moved, guest.cells))
        )
        for number, guest in enumerate(guests)
    ]
    for guest in placed:
        ledger = ledger.take(guest.assignment_with_needs())
    return dataclasses.replace(
        idle,
        name=name,
        nodes=tuple(ledger.nodes),
        provider_tree=ledger.provider_tree,
        guests=tuple(placed),
    )


class _Fleet:
    def __init__(self, load: int) -> None:
        chance = random.Random(load)
        kinds = [
            fleet.packing_unmarked(kind)
            for kind in (workloads.ROME, workloads.MILAN)
        ]
        self._models = [
            (idle, _filled(idle, load, chance))
            for idle in fleet.copies(kinds, FILLED)
        ]

    def of(self, hosts: int) -> inventory.CloudSnapshot:
        chance = random.Random(hosts)
        return inventory.CloudSnapshot(
            [
                _shuffled(*self._models[n % FILLED], f'host{n}', chance)
                for n in range(hosts)
            ]
        )


def _gains(fleets: dict[int, _Fleet]) -> report.Table:
    table = report.Table(
        'defragment',
        ('Load', 'Budget', 'Moves', 'Free CCDs', 'Aligned guests'),
    )
    for load, made in fleets.items():
        cloud = made.of(HOSTS)
        for percent in PERCENTS:
            goal = goals.Goal(defragment.count_guests(cloud) * percent // 100)
            steps, _, after = defragment.plan(cloud, goal)
            table.add(
                f'{load}%',
                f'{percent}%',
                len(steps),
                after.free_ccds,
                report.percent(after.aligned, after.pinned),
            )
    return table


def _measure(argv: list[str]) -> tuple[float, int]:
    """Return the median CPU seconds of three runs, and their peak MiB."""
    runs = [commands.measure(argv) for _ in range(3)]
    seconds, peaks = zip(*runs, strict=True)
    return statistics.median(seconds), max(peaks)


def _cost(fleets: dict[int, _Fleet], path: pathlib.Path) -> report.Table:
    table = report.Table(
        'defragment-speed',
        (
            'Load',
            'Goal',
            f'CPU s, {HOSTS} hosts',
            f'CPU s, {10 * HOSTS:,} hosts',
            'Ratio',
            'Peak MiB',
            'Target',
        ),
    )
    start_up, _ = _measure(['topology', '2x7742'])
    for load, made in fleets.items():
        seconds: dict[str, list[float]] = {}
        peak = {}
        for hosts in HOSTS, 10 * HOSTS:
            path.write_text(snapshot.dumps(made.of(hosts)))
            for goal, options in {
                'free CCDs': [],
                'a flavor': [f'--flavor={_CCD}', f'--count={hosts // 4}'],
            }.items():
                took, peak[goal] = _measure(
                    ['defragment', f'--snapshot={path}', *options]
                )
                seconds.setdefault(goal, []).append(took)
        for goal, (small, large) in seconds.items():
            ratio = (large - start_up) / (small - start_up)
            verdict = table.verdict(
                large < 30 and peak[goal] < 1000 and ratio <= 15,
                f'defragment for {goal} at {load}%: 30 s, 1 GB and 15 times',
            )
            figures = (f'{each:.1f}' for each in (small, large, ratio))
            table.add(f'{load}%', goal, *figures, peak[goal], verdict)
    return table


def run() -> list[report.Table]:
    fleets = {load: _Fleet(load) for load in LOADS}
    with tempfile.TemporaryDirectory() as folder:
        cost = _cost(fleets, pathlib.Path(folder, 'cloud.json'))
    return [_gains(fleets), cost]
