# SPDX-License-Identifier: Apache-2.0
"""Bursts of creates, unshelves and evacuations through several schedulers."""

from nova_epyc.testing import cloud  # isort: skip

import collections
from collections.abc import Callable, Iterable, Mapping
import itertools
import logging
import random
import time
from typing import Any
from unittest import mock

from lxml import etree
from nova.conductor import rpcapi as conductor
from nova.scheduler import manager as scheduler
from nova.tests import fixtures as nova_fixtures

from benchmarks import report
from nova_epyc.core.topology import cpuset
from nova_epyc.scheduler import search
from nova_epyc.testing import machine

GUESTS = 200
MOVED_GUESTS = 60
SCHEDULERS = 4
LOAD = 0.9
HOST = machine.reference()

#: Each burst's level, the weight of each size, and the CPUs in a unit.
BURSTS = {
    'auto': ({2: 25, 4: 30, 8: 25, 16: 15, 32: 5}, 2),
    'ccx': ({2: 10, 6: 45, 8: 20, 12: 20, 24: 5}, 8),
}


class _Cloud(cloud.Cloud):
    CAST_AS_CALL = False
    LOG_LEVEL = logging.WARNING


def _sizes(
    weights: Mapping[int, int], unit: int, guests: int
) -> tuple[list[int], int]:
    """A burst, and a number of hosts that it fills to just under ``LOAD``."""
    chance = random.Random(0)
    sizes = chance.choices(list(weights), list(weights.values()), k=guests)
    room = HOST.dedicated.bit_count() * LOAD
    hosts = round(_owned(sizes, unit) / room)
    # Redraw single guests until the total is within one unit of the aim.
    while not 0 <= (gap := hosts * room - _owned(sizes, unit)) < unit:
        index = chance.randrange(guests)
        (size,) = chance.choices(list(weights), list(weights.values()))
        if (size > sizes[index]) == (gap > 0):
            sizes[index] = size
    return sizes, hosts


def _owned(sizes: list[int], unit: int) -> int:
    return sum(size + -size % unit for size in sizes)


class _Burst:
    def __init__(self, nova: _Cloud) -> None:
        self.nova = nova
        self.rescheduled: set[str] = set()
        self.schedulers: set[int] = set()
        # Nova's own default, which its test fixtures turn off.
        nova.flags(
            build_failure_weight_multiplier=1e6, group='filter_scheduler'
        )
        # One process does the work of a whole cloud, slowly.
        nova.flags(
            rpc_response_timeout=3600,
            long_rpc_timeout=3600,
            service_down_time=3600,
        )
        nova.patch(search, 'RETRY_SECONDS', 3600)
        names = ['scheduler', *(f'other-{n}' for n in range(1, SCHEDULERS))]
        for name in names[1:]:
            nova.useFixture(nova_fixtures.ServiceFixture('scheduler', name))
        # A real broker deals requests out; the fake one feeds a single reader.
        turns = itertools.cycle(names)
        client = nova.conductor.manager.compute_task_mgr.query_client
        rpc = client.scheduler_rpcapi.client
        prepare = rpc.prepare

        def deal(**kwargs: Any) -> Any:
            # A mere check of the version has no timeout.
            server = next(turns) if 'timeout' in kwargs else None
            return prepare(server=server, **kwargs)

        rpc.prepare = deal

        select = scheduler.SchedulerManager._select_destinations
        reschedule = conductor.ComputeTaskAPI.build_instances

        def selecting(manager: Any, *args: Any) -> Any:
            self.schedulers.add(id(manager))
            return select(manager, *args)

        def rescheduling(api: Any, context: Any, **kwargs: Any) -> None:
            self.rescheduled.update(each.uuid for each in kwargs['instances'])
            reschedule(api, context, **kwargs)

        nova.patch(
            scheduler.SchedulerManager, '_select_destinations', selecting
        )
        nova.patch(conductor.ComputeTaskAPI, 'build_instances', rescheduling)

    def add_hosts(self, prefix: str, count: int) -> list[str]:
        names = [f'{prefix}-{number}' for number in range(count)]
        for name in names:
            self.nova.add_host(name, HOST)
        return names

    def at_once(
        self, cast: str, request: Callable[[str], Any], items: Iterable[str]
    ) -> list[Any]:
        """Make a request for each item, and wait until all have ended.

        The API is slow here. So that it does not pace the burst, the
        conductor hears of all the requests at once.
        """
        held = []
        send = getattr(conductor.ComputeTaskAPI, cast)
        with mock.patch.object(
            conductor.ComputeTaskAPI,
            cast,
            lambda *args, **kwargs: held.append((args, kwargs)),
        ):
            answers = [request(item) for item in items]
        for args, kwargs in held:
            send(*args, **kwargs)
        self.wait()
        return answers

    def wait(self) -> None:
        deadline = time.monotonic() + 3600
        while self._busy():
            if time.monotonic() > deadline:
                raise TimeoutError('the burst never ended')
            time.sleep(10)

    def _busy(self) -> bool:
        api = self.nova.api
        return bool(
            api.get_servers(False, {'status': 'BUILD', 'limit': 1})
            # An evacuation changes its server's host after its last task.
            or any(
                move['status'] not in ('done', 'error', 'failed')
                for move in api.get_migrations()
            )
            or any(s['OS-EXT-STS:task_state'] for s in api.get_servers())
        )

    def create(self, flavors: list[str]) -> dict[str, str]:
        """Create servers, and return the flavor of each that failed."""
        servers = self.at_once(
            'schedule_and_build_instances', self.nova.create, flavors
        )
        active = self.settled_on(self.nova.hypervisors)
        return {
            server['id']: flavor
            for server, flavor in zip(servers, flavors, strict=True)
            if server['id'] not in active
        }

    def settled_on(self, hosts: Iterable[str]) -> list[str]:
        return [
            server['id']
            for server in self.nova.api.get_servers()
            # An evacuation leaves its server stopped.
            if server['status'] in ('ACTIVE', 'SHUTOFF')
            and server['OS-EXT-SRV-ATTR:host'] in hosts
        ]

    def overlaps(self, hosts: Iterable[str]) -> int:
        """The CPUs that two guests pin, in their XML, or fence."""
        holders: collections.Counter[tuple[str, int]] = collections.Counter()
        for name in hosts:
            for uuid, xml in self.nova.hypervisors[name].domains().items():
                pins = etree.XML(xml).iterfind('cputune/vcpupin')
                cpus = [int(pin.attrib['cpuset']) for pin in pins]
                record = self.nova.instance({'id': uuid}).numa_topology
                holders.update(
                    (name, c) for c in [*cpus, *record.cpuset_reserved]
                )
        return sum(count > 1 for count in holders.values())

    def shunned(self) -> int:
        self.nova.audit_hosts()
        return sum(
            self.nova.compute_node(name).stats['failed_builds'] != '0'
            for name in self.nova.hypervisors
        )


def _measure(table: report.Table, level: str, *, counted: bool) -> None:
    weights, unit = BURSTS[level]
    sizes, hosts = _sizes(weights, unit, GUESTS)
    with _Cloud.running() as nova:
        burst = _Burst(nova)
        names = burst.add_hosts('host', hosts)
        nova.flags(avoid_races=counted, group='epyc')
        failed = burst.create(_flavors(nova, level, sizes))
        rescheduled, schedulers = len(burst.rescheduled), len(burst.schedulers)
        overlaps, shunned = burst.overlaps(names), burst.shunned()
        # Nothing was deleted, so what boots now had room then.
        fitting = {
            flavor for flavor in set(failed.values()) if _boots(nova, flavor)
        }
    wrongly = sum(flavor in fitting for flavor in failed.values())
    met = schedulers == SCHEDULERS and not (
        overlaps or wrongly or shunned or rescheduled >= 0.02 * GUESTS
    )
    table.add(
        level if counted else f'{level}, avoid_races off',
        hosts,
        report.percent(
            _owned(sizes, unit), hosts * len(cpuset.members(HOST.dedicated))
        ),
        schedulers,
        overlaps,
        len(failed),
        wrongly,
        report.percent(rescheduled, GUESTS),
        shunned,
        table.verdict(met, f'races under {level}') if counted else 'control',
    )


def _measure_moves(table: report.Table, *, counted: bool) -> None:
    """Unshelve a burst onto empty hosts, then evacuate it to as many."""
    weights, unit = BURSTS['ccx']
    sizes, hosts = _sizes(weights, unit, MOVED_GUESTS)
    load = report.percent(
        _owned(sizes, unit), hosts * HOST.dedicated.bit_count()
    )
    with _Cloud.running() as nova:
        burst = _Burst(nova)

        def measure(
            body: cloud.Json, cast: str, servers: list[str], onto: list[str]
        ) -> list[str]:
            [action] = body
            nova.flags(avoid_races=counted, group='epyc')
            burst.at_once(
                cast,
                lambda uuid: nova.api.post_server_action(uuid, body),
                servers,
            )
            moved = burst.settled_on(onto)
            lost, overlaps = len(servers) - len(moved), burst.overlaps(onto)
            met = not (lost or overlaps)
            table.add(
                action if counted else f'{action}, avoid_races off',
                len(servers),
                hosts,
                load if len(servers) == len(sizes) else 'less',
                overlaps,
                lost,
                table.verdict(met, f'{action} burst')
                if counted
                else 'control',
            )
            return moved

        first = burst.add_hosts('host', hosts)
        burst.create(_flavors(nova, 'ccx', sizes))
        servers = burst.settled_on(first)
        for uuid in servers:
            nova.api.post_server_action(uuid, {'shelve': None})
        burst.wait()
        servers = measure(
            {'unshelve': None}, 'unshelve_instance', servers, first
        )

        second = burst.add_hosts('spare', hosts)
        for name in first:
            [service] = nova.api.get_services(host=name, binary='nova-compute')
            nova.api.put_service(service['id'], {'forced_down': True})
        measure({'evacuate': {}}, 'rebuild_instance', servers, second)


def _flavors(nova: _Cloud, level: str, sizes: list[int]) -> list[str]:
    specs = {'hw:cpu_policy': 'dedicated', 'hw:l3_pinning': level}
    flavors = {size: nova.flavor(size, specs) for size in set(sizes)}
    return [flavors[size] for size in sizes]


def _boots(nova: _Cloud, flavor: str) -> bool:
    server = nova.boot(flavor)
    nova.delete(server)
    return bool(server['status'] == 'ACTIVE')


def run() -> list[report.Table]:
    table = report.Table(
        'races',
        (
            'Burst',
            'Hosts',
            'Load',
            'Schedulers',
            'Overlaps',
            'In ERROR',
            'Of those, with room',
            'Rescheduled',
            'Hosts shunned',
            'Target',
        ),
    )
    for level in BURSTS:
        _measure(table, level, counted=True)
    _measure(table, 'ccx', counted=False)
    moves = report.Table(
        'move-races',
        ('Burst', 'Guests', 'Hosts', 'Load', 'Overlaps', 'Lost', 'Target'),
    )
    for counted in True, False:
        _measure_moves(moves, counted=counted)
    return [table, moves]
