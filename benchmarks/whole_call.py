# SPDX-License-Identifier: Apache-2.0
"""The whole of ``select_destinations``, with its databases and Placement."""

from nova_epyc.core.flavor import needs

from nova_epyc.testing import cloud  # isort: skip

import collections
from collections.abc import Callable, Iterable, Iterator
import contextlib
import functools
import logging
import pkgutil
import statistics
import time
from typing import Any
from unittest import mock
import uuid

from nova import objects
import nova.conf
from nova.scheduler import manager
from nova.scheduler import request_filter
from nova.scheduler.client.report import SchedulerReportClient
from nova.scheduler.filters import numa_topology_filter
import sqlalchemy

from benchmarks import report
from benchmarks import timing
from benchmarks import workloads
from nova_epyc.core.topology import hostmap
from nova_epyc.scheduler import eligible_hosts
from nova_epyc.scheduler import filters
from nova_epyc.scheduler import weights
from nova_epyc.scheduler.patches import SEAMS
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import nova_view

HOSTS = 1000
REPEATS = 3


class Meter:
    """Adds up CPU time in our code, less the Nova code that it wraps."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._ours = False
        self._since = 0.0

    def _switch(self, ours: bool) -> bool:
        now, before = time.process_time(), self._ours
        self.seconds += (now - self._since) * before
        self._ours, self._since = ours, now
        return before

    def around(self, function: Callable[..., Any], ours: bool) -> Any:
        def metered(*args: Any, **kwargs: Any) -> Any:
            before = self._switch(ours)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(before)

        return metered


@contextlib.contextmanager
def seams(meter: Meter | None) -> Iterator[None]:
    """Put all our scheduler code on a meter or, without one, take it out."""
    ours = eligible_hosts.require_epyc_host
    checks = [f for f in request_filter.ALL_REQUEST_FILTERS if f is not ours]
    patches: list[Any] = []
    for point in (p for seam in SEAMS for p in seam.points):
        if point.wrapper:
            function = pkgutil.resolve_name(point.path).__wrapped__
            if meter:
                inner = meter.around(function, ours=False)
                seam = functools.partial(point.wrapper, inner)
                function = meter.around(seam, ours=True)
            patches.append(mock.patch(point.path.replace(':', '.'), function))
    if meter:
        checks.append(meter.around(ours, ours=True))
        for owner, name, mine in (
            (filters.EpycTopologyFilter, 'filter_all', True),
            (weights.EpycWeigher, 'weigh_objects', True),
            (weights.EpycWeigher, 'weight_multiplier', True),
            (numa_topology_filter.NUMATopologyFilter, 'host_passes', False),
        ):
            function = meter.around(getattr(owner, name), mine)
            patches.append(mock.patch.object(owner, name, function))
    patches.append(
        mock.patch.object(request_filter, 'ALL_REQUEST_FILTERS', checks)
    )
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


class Cloud(cloud.Cloud):
    """A cloud whose hosts are only records, with no compute service."""

    def setUp(self) -> None:
        super().setUp()
        #: The compute node's UUID, by host name.
        self.nodes: dict[str, str] = {}
        #: What compute services tell a scheduler about their instances.
        self.instance_info: dict[str, Any] = {}
        #: The last call's reads of Nova's databases and Placement requests.
        self.counts: collections.Counter[str] = collections.Counter()

    def add_records(
        self, hosts: Iterable[fleet.SimulatedHost], guests: int = 0
    ) -> None:
        """Write hosts into Nova's database and into Placement.

        :param guests: How many consumers share each host's used CPUs.
        """
        for trait in workloads.ROME.provider_tree.own_traits:
            if trait.startswith('CUSTOM_'):
                self._place('put', f'/traits/{trait}')
        for host in hosts:
            name = host.origin.name
            self._record(host, guests)
            tree = host.ledger.provider_tree
            used = tree.capacity(needs.PCPU) - tree.free(needs.PCPU)
            shares = [len(range(n, used, guests)) for n in range(guests)]
            self.instance_info[name] = {
                'instances': {
                    self.allocate(name, **({'PCPU': n} if n else {})): None
                    for n in shares
                },
                'updated': True,
            }

    def allocate(self, host: str, **resources: int) -> str:
        """Give a host a new consumer in Placement, and return its UUID."""
        consumer = str(uuid.uuid4())
        held = {'resources': resources or {'MEMORY_MB': 1}}
        self._place(
            'put',
            f'/allocations/{consumer}',
            allocations={self.nodes[host]: held},
            project_id='project',
            user_id='user',
        )
        return consumer

    def count_reads(self) -> None:
        """Start to fill ``counts``."""
        requests: list[str] = []
        # The services' heartbeats would count as reads.
        self.patch(objects.Service, 'save', lambda service: None)

        def counted(send: Callable[..., Any]) -> Callable[..., Any]:
            def request(client: Any, url: str, *args: Any, **kw: Any) -> Any:
                self.counts['placement'] += 1
                requests.append(url)
                try:
                    return send(client, url, *args, **kw)
                finally:
                    requests.pop()

            return request

        def query(_: Any, cursor: Any, sql: str, *args: Any) -> None:
            # Placement runs in this process, and its SQL is not Nova's.
            if not requests and sql.startswith('SELECT') and 'FROM' in sql:
                self.counts['database'] += 1

        for verb in 'get', 'put', 'post', 'delete':
            send = getattr(SchedulerReportClient, verb)
            self.patch(SchedulerReportClient, verb, counted(send))
        event = sqlalchemy.engine.Engine, 'before_cursor_execute', query
        sqlalchemy.event.listen(*event)
        self.addCleanup(sqlalchemy.event.remove, *event)

    def _record(self, host: fleet.SimulatedHost, guests: int) -> None:
        name, node_uuid = host.origin.name, str(uuid.uuid4())
        self.nodes[name] = node_uuid
        state = nova_view.HostView(host).state()
        objects.Service(self.ctxt, host=name, binary='nova-compute').create()
        objects.ComputeNode(
            self.ctxt,
            uuid=node_uuid,
            host=name,
            hypervisor_hostname=name,
            hypervisor_type='QEMU',
            hypervisor_version=10_000_000,
            cpu_info='{}',
            supported_hv_specs=[],
            vcpus=state.vcpus_total,
            vcpus_used=state.vcpus_used,
            memory_mb=state.free_ram_mb,
            memory_mb_used=0,
            free_ram_mb=state.free_ram_mb,
            local_gb=1000,
            local_gb_used=0,
            free_disk_gb=1000,
            cpu_allocation_ratio=state.cpu_allocation_ratio,
            ram_allocation_ratio=state.ram_allocation_ratio,
            disk_allocation_ratio=1.0,
            numa_topology=state.numa_topology._to_json(),
            stats={
                hostmap.STATS_KEY: host.origin.map_text,
                'num_instances': guests,
            },
        ).create()
        url = f'/resource_providers/{node_uuid}'
        [provider] = host.ledger.provider_tree.providers
        inventories = {
            resource: {'total': each.capacity, 'reserved': each.used}
            for resource, each in provider.inventories.items()
        }
        if guests:
            inventories[needs.PCPU]['reserved'] = 0
        self._place('post', '/resource_providers', name=name, uuid=node_uuid)
        for generation, (key, value) in enumerate(
            (
                ('inventories', inventories),
                ('traits', [*provider.traits, 'OWNER_NOVA']),
            )
        ):
            body = {key: value, 'resource_provider_generation': generation}
            self._place('put', f'{url}/{key}', **body)

    def _place(self, method: str, url: str, **body: Any) -> None:
        answer = getattr(self.placement, method)(url, body, version='1.20')
        assert answer.status < 300, answer.body

    def managers(self) -> tuple[Any, Any]:
        """A scheduler with our filter and weigher, and one with Nova's."""
        options = nova.conf.CONF.filter_scheduler
        self.flags(service_down_time=1 << 30)
        epyc = manager.SchedulerManager()
        self.flags(
            enabled_filters=[
                *options.enabled_filters[:-1],
                'NUMATopologyFilter',
            ],
            weight_classes=options.weight_classes[:-1],
            group='filter_scheduler',
        )
        return epyc, manager.SchedulerManager()

    def select(
        self, scheduler: Any, flavor: inventory.Flavor, count: int = 1
    ) -> float:
        """Schedule new servers, and return the CPU seconds that it took.

        The servers are then deleted.
        """
        spec = nova_view.request_spec(flavor)
        servers = [str(uuid.uuid4()) for _ in range(count)]
        spec.instance_uuid, spec.num_instances = servers[0], count
        for server in servers:
            objects.InstanceMapping(
                self.ctxt,
                instance_uuid=server,
                cell_mapping=None,
                project_id=spec.project_id,
                user_id=spec.user_id,
            ).create()
        scheduler.host_manager._instance_info = self.instance_info

        def call() -> None:
            scheduler.select_destinations(
                self.ctxt,
                spec_obj=spec,
                instance_uuids=servers,
                return_objects=True,
                return_alternates=True,
            )

        self.counts.clear()
        seconds = timing.seconds(call)
        counts = self.counts.copy()
        nothing = {
            'allocations': {},
            'project_id': spec.project_id,
            'user_id': spec.user_id,
        }
        self._place('post', '/allocations', **dict.fromkeys(servers, nothing))
        # Deleting them is no part of the call.
        self.counts = counts
        return seconds


def run() -> list[report.Table]:
    logging.disable(logging.INFO)
    table = report.Table(
        'whole-call', ('Flavor', 'Scheduler', 'Whole call', 'In our code')
    )
    with Cloud.running() as cloud:
        hosts = fleet.copies([workloads.ROME], HOSTS)
        cloud.add_records(workloads.part_full(hosts))
        epyc, stock = cloud.managers()
        cases = (
            ('Plain pinned', stock, workloads.PLAIN),
            ('auto', epyc, workloads.AUTO),
            ('Plain pinned', epyc, workloads.PLAIN),
            ('Unpinned', epyc, {'hw:cpu_policy': 'shared'}),
        )
        times: list[list[tuple[float, float]]] = [[] for _ in cases]
        with timing.settled_heap():
            for _ in range(REPEATS):
                for found, (_, scheduler, specs) in zip(
                    times, cases, strict=True
                ):
                    meter = Meter()
                    timing.forget()
                    with seams(meter if scheduler is epyc else None):
                        whole = cloud.select(
                            scheduler, workloads.flavor(16, specs)
                        )
                    found.append((whole, meter.seconds / whole))
    for found, (name, scheduler, _) in zip(times, cases, strict=True):
        whole, share = map(statistics.median, zip(*found, strict=True))
        table.add(
            name,
            'nova-epyc' if scheduler is epyc else 'stock Nova',
            f'{whole:.1f} s',
            f'{share:.1%}' if scheduler is epyc else '',
        )
    return [table]
