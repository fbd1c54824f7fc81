# SPDX-License-Identifier: Apache-2.0
"""Times the command line, on one host and on a snapshot of 1,000."""

from collections.abc import Callable
import dataclasses
import os
import pathlib
import random
import subprocess
import sys
import tempfile

from benchmarks import report
from nova_epyc.core.allocation import state
from nova_epyc.core.flavor import traits
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.stock.placement import ProviderTree
from nova_epyc.core.topology import hostmap
from nova_epyc.toolkit.advice import reservation
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import snapshot
from nova_epyc.toolkit.readers import parts
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import stock_fit

HOSTS = 1000
KINDS = (('2x7742', '1'), ('2x7763', '4'), ('2x9654', '1'), ('2x9754', '2'))

_MAIN = 'import sys; from nova_epyc.cmd import main; sys.exit(main.main())'
_FLAVOR = 'vcpus=10,hw:cpu_policy=dedicated,hw:l3_pinning=ccx'
_ONE_HOST = {
    'topology': ['topology', '2x9754'],
    'flavor check': ['flavor', 'check', _FLAVOR],
}
_CLOUD = (
    'capacity --flavor core.2',
    'capacity --prometheus /dev/null',
    'explain ccx.24',
    'explain SERVER --live-migration',
    'server list',
    'server show SERVER',
    'host show',
    'drain h3',
    'audit',
    'audit --project p7',
)

#: Returns what a guest gets on a host, or else anything but an assignment.
_Fit = Callable[[fleet.SimulatedHost, admission.NewGuest], object]


def _new_guest(vcpus: int, level: str | None) -> admission.NewGuest:
    specs = {'hw:cpu_policy': 'dedicated', 'hw:mem_page_size': '1GB'}
    if level:
        specs['hw:l3_pinning'] = level
    name = f'{level or "plain"}.{vcpus}'
    flavor = inventory.Flavor(name, vcpus, vcpus * 1024, specs)
    return admission.NewGuest(flavor, flavor.request())


def _empty(part: str, nps: str) -> inventory.ComputeNode:
    layout = parts.named(part, nps=nps, memory_gib=1024, huge_pages=920)
    cpus, host_map = reservation.cpus(layout), hostmap.HostMap(layout)
    nodes = state.idle(layout, cpus.dedicated, cpus.kept)
    return fleet.idle_host(Ledger.idle(host_map, nodes))


def _used(
    host: inventory.ComputeNode,
    new_guests: list[admission.NewGuest],
    fit: _Fit,
    chance: random.Random,
) -> inventory.ComputeNode:
    """Return a host after guests have come, and three in ten have gone."""
    filling, arrived, guests = fleet.SimulatedHost(host), [], []
    for new_guest in chance.choices(new_guests, k=chance.randint(20, 120)):
        if isinstance(got := fit(filling, new_guest), Assignment):
            filling.ledger = filling.ledger.take(got)
            arrived.append((new_guest, got))
    ledger = filling.ledger
    for number, (new_guest, got) in enumerate(arrived):
        if chance.random() < 0.3:
            ledger = ledger.release(got)
            continue
        name, project = f'{host.name}-{number}', f'p{chance.randrange(200)}'
        guests.append(
            inventory.Guest(name, project, new_guest.flavor, got.cells)
        )
    return dataclasses.replace(
        host,
        nodes=tuple(ledger.nodes),
        provider_tree=ledger.provider_tree,
        guests=tuple(guests),
    )


def cloud(
    levels: tuple[str | None, ...] = ('core', 'ccx', 'auto'),
    fit: _Fit = lambda host, new_guest: host.ledger.fit(new_guest.request),
) -> inventory.CloudSnapshot:
    chance = random.Random(1)
    new_guests = [
        _new_guest(vcpus, level)
        for vcpus in (2, 4, 8, 16, 24)
        for level in levels
    ]
    kinds = [_empty(*kind) for kind in KINDS]
    empty = (
        dataclasses.replace(kinds[n % len(kinds)], name=f'h{n}')
        for n in range(HOSTS)
    )
    return inventory.CloudSnapshot(
        [_used(host, new_guests, fit, chance) for host in empty],
        [new_guest.flavor for new_guest in new_guests],
    )


def stock_cloud() -> inventory.CloudSnapshot:
    """Return the same hosts on the stock driver, with plain pinned guests."""
    filled = cloud((None,), stock_fit.StockFit().fit)
    hosts = [
        dataclasses.replace(
            host,
            name=f'{KINDS[n % len(KINDS)][0]}-{n}',
            map_text=None,
            provider_tree=ProviderTree(
                tuple(
                    each._replace(traits=each.traits - traits.ALL)
                    for each in host.provider_tree.providers
                )
            ),
        )
        for n, host in enumerate(filled.hosts)
    ]
    return dataclasses.replace(filled, hosts=hosts)


def measure(argv: list[str]) -> tuple[float, int]:
    """Return the CPU seconds and the peak MiB of one run."""
    with subprocess.Popen(
        [sys.executable, '-c', _MAIN, *argv], stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise RuntimeError(f'nova-epyc {" ".join(argv)} failed')
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10


def run() -> list[report.Table]:
    table = report.Table(
        'commands', ('Command', 'Input', 'CPU s', 'Peak MiB', 'Target')
    )

    def add(name: str, argv: list[str], given: str, limit: int) -> None:
        seconds, mib = measure(argv)
        met = seconds < limit and mib < 1000
        verdict = table.verdict(met, f'{name} within {limit} s and 1 GB')
        table.add(name, given, f'{seconds:.1f}', mib, f'{limit} s: {verdict}')

    # First, since a child's peak memory starts from its parent's.
    for name, argv in _ONE_HOST.items():
        add(name, argv, 'named parts', 1)
    large = cloud()
    guests = sum(len(host.guests) for host in large.hosts)
    server = large.host('h3').guests[0].id
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, 'cloud.json')
        path.write_text(snapshot.dumps(large))
        for command in _CLOUD:
            words = command.replace('SERVER', server).split()
            argv = [*words, f'--snapshot={path}']
            add(command, argv, f'{HOSTS:,} hosts, {guests:,} guests', 10)
        large = stock_cloud()
        guests = sum(len(host.guests) for host in large.hosts)
        path.write_text(snapshot.dumps(large))
        given = [f'--topology={part}-*={part}:nps{n}' for part, n in KINDS]
        argv = ['assess', f'--snapshot={path}', *given]
        add('assess', argv, f'{HOSTS:,} stock hosts, {guests:,} guests', 30)
    return [table]
