# SPDX-License-Identifier: Apache-2.0
"""Floating guests get homes, lose them, and never leave the shared CPUs."""

import contextlib
import dataclasses
import json
import os
import pathlib
import time

import libvirt
from lxml import etree

from lab import cloud
from lab import cpulist
from lab import errors
from lab import hosts
from lab import machines
from lab import processes
from lab import records
from lab import threads

_SHARED = dataclasses.replace(machines.METAL, dedicated=frozenset())
_HOMES = dataclasses.replace(_SHARED, l3_affinity='all')
_SECONDS = 3


def run() -> None:
    """Migrate between simulated hosts, then use the real CPUs."""
    errors.require(len(_SHARED.cpus) == 2, 'this scenario needs two real CPUs')
    hosts.restart_compute(_SHARED)
    try:
        with cloud.workspace() as space:
            migrated = _migrate(space)
            _wait_for_inventory(_SHARED)
            flavor = space.flavor('plain', 1, {})
            servers = space.boot(
                flavor, _SHARED, image=cloud.BUSY_IMAGE, count=2
            )
            vcpus = [threads.vcpus(server)[0] for server in servers]
            _renice(vcpus, 10)
            _adopt(servers, vcpus)
            # Rome's balancer has measured its guest in the meantime.
            _require_new_home(migrated)
            _part(servers, vcpus)
            _release(vcpus)
            _dedicate(servers)
    finally:
        hosts.restart_compute(machines.METAL)
        _wait_for_inventory(machines.METAL)


def _wait_for_inventory(machine: machines.Machine) -> None:
    totals = {'VCPU': len(machine.shared), 'PCPU': len(machine.dedicated)}
    expected = {name: total for name, total in totals.items() if total}
    processes.wait_for(
        f'{machine.name} to report {expected}',
        lambda: records.cpu_inventory(machine) == expected,
        daemon=hosts.compute_daemon(machine),
    )


def _migrate(space: cloud.Workspace) -> str:
    """Move a guest from Milan to Rome, where half its home is dedicated."""
    flavor = space.flavor('homed', 2, {'hw:l3_affinity': 'true'})
    [server] = space.boot(flavor, machines.MILAN)
    _require_home(server, machines.MILAN)
    cloud.openstack(
        *('server', 'migrate', server, '--live-migration'),
        f'--host={machines.ROME.name}',
    )
    cloud.wait_for_state(server, 'active')
    # Its first home there waits for a measurement. A pin that had come along
    # would be there by now, corrected or not.
    errors.require_equal('pins on arrival', _pins(server, machines.ROME), [])
    return server


def _require_new_home(server: str) -> None:
    processes.wait_for(
        'a home on rome', lambda: _pins(server, machines.ROME), timeout=60
    )
    _require_home(server, machines.ROME)


def _pins(server: str, machine: machines.Machine) -> list[frozenset[int]]:
    with contextlib.closing(hosts.connect(machine)) as connection:
        root = etree.XML(connection.lookupByUUIDString(server).XMLDesc())
    pins = root.xpath('cputune/vcpupin/@cpuset')
    return list(map(cpulist.parse, pins)) if len(pins) == 2 else []


def _require_home(server: str, machine: machines.Machine) -> None:
    pins = _pins(server, machine)
    errors.require(pins, f'the guest has no home on {machine.name}')
    home = machine.sharing('l3', [min(pins[0])])
    errors.require_equal('pins', pins, [home, home])
    errors.require(home < machine.shared, f'{home} is not shared')
    processes.say(f'its home on {machine.name}: {cpulist.unparse(home)}')


def _allowed(vcpus: list[int]) -> list[list[int]]:
    return sorted(sorted(threads.allowed_cpus(thread)) for thread in vcpus)


def _wait_until_apart(vcpus: list[int]) -> None:
    apart = [[cpu] for cpu in sorted(_SHARED.cpus)]
    processes.wait_for(
        'a home for each guest', lambda: _allowed(vcpus) == apart, timeout=120
    )


def _adopt(servers: list[str], vcpus: list[int]) -> None:
    errors.require_equal('CPUs', _allowed(vcpus), [sorted(_SHARED.cpus)] * 2)
    hosts.restart_compute(_HOMES)
    _wait_until_apart(vcpus)
    with contextlib.closing(hosts.connect(_HOMES)) as connection:
        for server in servers:
            domain = connection.lookupByUUIDString(server)
            for flags in 0, libvirt.VIR_DOMAIN_XML_INACTIVE:
                root = etree.XML(domain.XMLDesc(flags))
                errors.require(
                    root.xpath('metadata/*[local-name()="pins"]'),
                    f'{server} lacks our mark in its XML with flags {flags}',
                )
    processes.say(f'adopted: the same threads now run on {_allowed(vcpus)}')


def _part(servers: list[str], vcpus: list[int]) -> None:
    processes.kill(hosts.compute_daemon(_HOMES))
    first = min(_SHARED.cpus)
    with contextlib.closing(hosts.connect(_HOMES)) as connection:
        for server in servers:
            connection.lookupByUUIDString(server).pinVcpuFlags(
                0, (False,) * first + (True,), libvirt.VIR_DOMAIN_AFFECT_LIVE
            )
    together = _wait(vcpus)
    command = 'nova-epyc', 'host', 'load', '--seconds=1', '--format=json'
    rows = json.loads(processes.run([*hosts.command_prefix(_HOMES), *command]))
    errors.require_equal(
        'guests by L3', [row['guests'] for row in rows], [sorted(servers), []]
    )
    errors.require(rows[0]['wait'] > 0.5, f'host load shows no wait: {rows}')

    hosts.restart_compute(_HOMES)
    _wait_until_apart(vcpus)
    apart = _wait(vcpus)
    processes.say(
        f'parted: their wait fell from {together:.0%} to {apart:.0%}'
    )
    errors.require(
        together > 0.4 and apart < together / 2, 'that is too little'
    )


def _wait(vcpus: list[int]) -> float:
    """Return the share of the time for which the vCPUs wait for each other."""
    # For this moment they come before whatever else the machine is doing.
    _renice(vcpus, -20)
    try:
        before, began = (
            sum(map(threads.run_queue_seconds, vcpus)),
            time.monotonic(),
        )
        time.sleep(_SECONDS)
        waited = sum(map(threads.run_queue_seconds, vcpus)) - before
        return waited / (time.monotonic() - began) / len(vcpus)
    finally:
        _renice(vcpus, 10)


def _renice(vcpus: list[int], nice: int) -> None:
    for thread in vcpus:
        os.setpriority(os.PRIO_PROCESS, thread, nice)
        # Where the kernel shares CPUs out by session, this is what counts.
        if (group := pathlib.Path(f'/proc/{thread}/autogroup')).exists():
            group.write_text(str(nice))


def _release(vcpus: list[int]) -> None:
    hosts.restart_compute(dataclasses.replace(_SHARED, l3_affinity='off'))
    processes.wait_for(
        'both guests to get both CPUs back',
        lambda: _allowed(vcpus) == [sorted(_SHARED.cpus)] * 2,
        timeout=120,
    )
    processes.say(f'released: they run on {_allowed(vcpus)}')


def _dedicate(servers: list[str]) -> None:
    """Dedicate a CPU under one running guest and one suspended guest."""
    cloud.openstack('server', 'suspend', servers[0])
    cloud.wait_for_state(servers[0], 'suspended')
    mixed = dataclasses.replace(
        _SHARED, dedicated=frozenset([max(_SHARED.cpus)])
    )
    hosts.restart_compute(mixed)
    _wait_for_inventory(mixed)
    cloud.openstack('server', 'resume', servers[0])
    cloud.wait_for_state(servers[0], 'active')
    for server in servers:
        for thread in (
            threads.qemu(server),
            *threads.vcpus(server).values(),
            *threads.iothreads(server).values(),
        ):
            errors.require_equal(
                f'CPUs of thread {thread} of {server}',
                threads.allowed_cpus(thread),
                mixed.shared,
            )
    processes.say('their threads have left the CPU that became dedicated')
