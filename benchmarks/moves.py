# SPDX-License-Identifier: Apache-2.0
"""``drain --apply`` through Nova's REST API: in parallel, and at scale.

The cloud is one process over a fake libvirt, whose migrations just sleep.
"""

from nova_epyc.testing import cloud  # isort: skip

from collections.abc import Sequence
import io
import json
import logging
import time
from typing import Any
import uuid

import fixtures
from nova.db.main import api as main_db
from nova.db.main import models
import sqlalchemy as sa

from benchmarks import report
from benchmarks import workloads
from nova_epyc.cmd import main
from nova_epyc.testing import credentials
from nova_epyc.testing import hypervisor
from nova_epyc.testing import machine
from nova_epyc.toolkit.moving import compute_api
from nova_epyc.toolkit.readers import parts

PARALLEL = 8
GUESTS_PER_HOST = 2
#: Long beside the second or two that Nova itself spends on a move, since here
#: all its services share one CPU.
MIGRATION_SECONDS = 20
#: The hosts that are added for the large cloud, and the guests of each.
MORE_HOSTS, MORE_GUESTS = 1000, 10


class _Cloud(cloud.Cloud):
    # As in production, the API answers before the scheduler has.
    CAST_AS_CALL = False
    SHORTCUTS = True

    def drain(self, hosts: Sequence[str], *options: str) -> tuple[int, float]:
        """Empty hosts, and return the number of moves and the seconds."""
        out, err = io.StringIO(), io.StringIO()
        argv = ['drain', *hosts, '--apply', '--yes', '--os-cloud=test']
        start = time.monotonic()
        status = main.Shell(out, err).run([*argv, '-f=json', *options])
        seconds = time.monotonic() - start
        # A guest that got other CPUs than planned would cause a new plan.
        assert not status and 'Planning again' not in err.getvalue(), (
            err.getvalue()
        )
        return len(json.loads(out.getvalue())), seconds

    def cost_of_a_move(self, hosts: Sequence[str]) -> float:
        """Return the command's CPU time from one request to move to the next.

        The API answers on the caller's thread, so its time counts too.
        """
        sent, migrate = [], compute_api.ComputeApi.migrate

        def timed(*args: Any, **kwargs: Any) -> Any:
            sent.append(time.thread_time())
            return migrate(*args, **kwargs)

        with fixtures.MockPatchObject(
            compute_api.ComputeApi, 'migrate', timed
        ):
            self.drain(hosts)
        return (sent[-1] - sent[0]) / (len(sent) - 1)

    def occupied(self) -> list[str]:
        servers = self.api.get_servers()
        return sorted({each['OS-EXT-SRV-ATTR:host'] for each in servers})

    def add_records(self, host: str) -> None:
        """Copy a host's row, and a guest's, to make the database large."""
        with (
            self._in_cell(host) as context,
            main_db.get_context_manager(context).writer.using(context),
        ):
            tables = [
                model.__table__
                for model in (
                    models.ComputeNode,
                    models.Instance,
                    models.InstanceExtra,
                )
            ]
            node, instance, extra = (
                {**context.session.execute(sa.select(t)).mappings().first()}
                | {'id': None}
                for t in tables
            )
            for number in range(MORE_HOSTS):
                name = f'copy-{number}'
                named = {'host': name, 'hypervisor_hostname': name}
                placed = {'host': name, 'node': name, 'project_id': 'other'}
                ids = [str(uuid.uuid4()) for _ in range(MORE_GUESTS)]
                copies = (
                    [node | named | {'uuid': str(uuid.uuid4())}],
                    [instance | placed | {'uuid': each} for each in ids],
                    [extra | {'instance_uuid': each} for each in ids],
                )
                for table, rows in zip(tables, copies, strict=True):
                    context.session.execute(table.insert(), rows)


def _in_parallel(running: _Cloud) -> report.Table:
    migrate = hypervisor.Domain.migrateToURI3

    def slow(*args: Any, **kwargs: Any) -> None:
        time.sleep(MIGRATION_SECONDS)
        migrate(*args, **kwargs)

    with fixtures.MockPatchObject(hypervisor.Domain, 'migrateToURI3', slow):
        moves, many = running.drain(
            running.occupied(), f'--parallel={PARALLEL}'
        )
        _, one = running.drain(running.occupied())
    table = report.Table(
        'moves-parallel',
        ('At once', 'Moves', 'Seconds', 'Times as fast', 'Target'),
    )
    table.add(1, moves, f'{one:.0f}', '1.0', '')
    verdict = table.verdict(one / many >= 5, 'five times as fast in parallel')
    table.add(
        PARALLEL, moves, f'{many:.0f}', f'{one / many:.1f}', f'5: {verdict}'
    )
    return table


def _by_size(running: _Cloud) -> report.Table:
    hosts, guests = 2 * PARALLEL, PARALLEL * GUESTS_PER_HOST
    small = running.cost_of_a_move(running.occupied())
    running.add_records(running.occupied()[0])
    large = running.cost_of_a_move(running.occupied())
    table = report.Table(
        'moves-cost',
        ('Hosts', 'Guests', 'CPU for a move (ms)', 'Ratio', 'Target'),
    )
    table.add(hosts, guests, f'{1000 * small:.0f}', '1.00', '')
    verdict = table.verdict(large <= 1.25 * small, 'a move in a large cloud')
    table.add(
        f'{hosts + MORE_HOSTS:,}',
        f'{guests + MORE_HOSTS * MORE_GUESTS:,}',
        f'{1000 * large:.0f}',
        f'{large / small:.2f}',
        f'1.25: {verdict}',
    )
    return table


def run() -> list[report.Table]:
    logging.disable(logging.INFO)
    layout = parts.synthetic(parts.Part('milan', 3, 4), memory_gib=64)
    with _Cloud.running() as running:
        credentials.provide(running)
        # The hosts of one process share one pool of threads.
        running.flags(max_concurrent_live_migrations=PARALLEL)
        specs = {**workloads.PLAIN, 'hw:l3_pinning': 'ccd'}
        flavor = running.flavor(8, specs)
        for number in range(2 * PARALLEL):
            running.add_host(f'host-{number}', machine.of_host(layout))
        for number in range(PARALLEL * GUESTS_PER_HOST):
            running.boot(flavor, host=f'host-{number % PARALLEL}')
        return [_in_parallel(running), _by_size(running)]
