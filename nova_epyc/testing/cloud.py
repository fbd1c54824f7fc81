# SPDX-License-Identifier: Apache-2.0
"""Nova's API, conductor, scheduler, Placement and computes, in one process.

Import this before anything else of Nova: as in Nova's own functional tests,
that settles whether the process runs on eventlet or on native threads.
"""

import nova.tests.functional  # isort: skip

from collections.abc import Callable, Iterator, Mapping
import contextlib
import copy
import functools
import logging
import pathlib
import sys
import threading
import time
from typing import Any, Self, TypeVar
import uuid

import fixtures
from nova import objects
import nova.conf
import nova.context
from nova.db.main import api as main_db
from nova.db.main import models
from nova.scheduler.client import report
from nova.tests.functional.libvirt import base

from nova_epyc import conf
from nova_epyc.core.topology import cpuset
from nova_epyc.testing import hypervisor
from nova_epyc.testing import machine
from nova_epyc.testing import speed
from nova_epyc.testing import threads
from nova_epyc.testing import unpatch
from nova_epyc.testing.machine import STOCK_DRIVER

T = TypeVar('T')
#: A server or a flavor, as the REST API shows it.
Json = dict[str, Any]

FILTER = 'nova_epyc.scheduler.filters.EpycTopologyFilter'
WEIGHER = 'nova_epyc.scheduler.weights.EpycWeigher'

# Seconds until a wait fails. Sixty builds at once take minutes on a busy CPU.
_TIMEOUT = 400
_SCHEDULER_OPTIONS = ('avoid_races', 'weight_multiplier')
# The driver's methods that read a host's CPU sets after its service starts.
_READS_CPU_SETS = (
    '_get_guest_config',
    '_get_live_migrate_numa_info',
    'check_can_live_migrate_destination',
    'get_available_resource',
    'update_provider_tree',
)


def use_wheel_paste_config(case: Any) -> None:
    """Point a test case at the api-paste.ini of the installed Nova."""
    # Nova's fixtures look for the file only in a source tree.
    roots = pathlib.Path(sys.prefix), pathlib.Path(nova.__path__[0]).parent
    for root in roots:
        if (path := root / 'etc/nova/api-paste.ini').exists():
            case.flags(api_paste_config=str(path), group='wsgi')


_all_allocations = (
    report.SchedulerReportClient.get_allocations_for_provider_tree
)


def _allocations_if_needed(client: Any, context: Any, node: str) -> Any:
    """Return a node's allocations, or none if Nova will not read them.

    Each claim would send Placement one request for each guest on the host.
    Nova reads the answers only to reshape, or to track PCI devices there.
    """
    if nova.conf.CONF.pci.report_in_placement:
        return _all_allocations(client, context, node)
    return {}


@main_db.pick_context_manager_reader  # type: ignore[untyped-decorator]
def _has_task(context: Any, server_id: str) -> bool:
    query = context.session.query(models.Instance.task_state)
    # A move between Nova cells leaves a hidden copy, which keeps its task.
    visible = query.filter_by(uuid=server_id, deleted=0, hidden=False)
    return bool(visible.scalar())


class Cloud(base.ServersTestBase):
    """A test case that is a cloud. It starts with no compute node."""

    ADMIN_API = True
    microversion = 'latest'
    #: False gives the scheduler Nova's filter, and none of our patches.
    EPYC_SCHEDULER = True
    #: False gives stock Nova: no service has any patch, validator or filter of
    #: ours, and every host runs the stock driver.
    EPYC_INSTALLED = True
    #: Whether to speed up Nova's libraries. That would distort a benchmark.
    SHORTCUTS = False
    LOG_LEVEL = logging.INFO
    scheduler: Any

    @classmethod
    @contextlib.contextmanager
    def running(cls) -> Iterator[Self]:
        """Start a cloud outside a test runner, and stop it afterwards."""
        cloud = cls('setUp')
        try:
            cloud.setUp()
            yield cloud
        finally:
            cloud.doCleanups()

    def setUp(self) -> None:
        self.hypervisors: dict[str, hypervisor.Hypervisor] = {}
        self._conf_lock = threading.RLock()
        self._configured: machine.Machine | None = None
        speed.keep_warm(self)
        if self.SHORTCUTS:
            speed.take_shortcuts(self)
        if not self.EPYC_INSTALLED:
            self.EPYC_SCHEDULER = False
        if not self.EPYC_SCHEDULER:
            # A host that runs our driver installs the driver's patches again.
            unpatch.remove(self, keep_api=self.EPYC_INSTALLED)
        super().setUp()
        self.ctxt = nova.context.get_admin_context()
        self.flags(instances=-1, cores=-1, ram=-1, group='quota')
        self.flags(allow_resize_to_same_host=True)
        # Nova's fixture turns casts into calls, which wait for a whole build.
        self.flags(rpc_response_timeout=_TIMEOUT)
        self._patch(
            'nova.virt.libvirt.LibvirtDriver._get_local_gb_info',
            lambda *_: {'total': 10000, 'used': 0, 'free': 10000},
        )
        self._patch(
            'nova.virt.libvirt.LibvirtDriver.get_host_uptime',
            lambda _: ' 12:00:00 up 1 day,  0 users,  load average: 0, 0, 0',
        )
        self._patch(
            'nova.virt.libvirt.LibvirtDriver.migrate_disk_and_power_off',
            lambda driver, context, instance, *args, **kwargs: (
                driver.power_off(instance) or '[]'
            ),
        )
        self._patch(
            'nova.virt.libvirt.host.Host.get_online_cpus',
            lambda host: {
                cpu
                for cpu, up in enumerate(host.get_connection().getCPUMap()[1])
                if up
            },
        )
        self._patch(
            'nova.scheduler.client.report.SchedulerReportClient.'
            'get_allocations_for_provider_tree',
            _allocations_if_needed,
        )
        # Tests run the balancer by hand, so its timer must never fire.
        self._patch('nova_epyc.virt.homes.balancer.Balancer.interval', 86400)

    def tearDown(self) -> None:
        # A build that outlives its test may call a service that has stopped.
        self.flags(rpc_response_timeout=2)
        super().tearDown()

    def _patch(self, name: str, value: object) -> None:
        self.useFixture(fixtures.MonkeyPatch(name, value))

    def _setup_services(self) -> None:
        # Formatting Nova's debug log would take most of the time.
        logging.getLogger().setLevel(self.LOG_LEVEL)
        threads.prepare(self)
        use_wheel_paste_config(self)
        super()._setup_services()

    def _setup_scheduler_service(self) -> Any:
        options = nova.conf.CONF.filter_scheduler
        enabled = [*options.enabled_filters, *self.ADDITIONAL_FILTERS]
        if self.EPYC_SCHEDULER:
            self.flags(
                available_filters=[*options.available_filters, FILTER],
                weight_classes=[*options.weight_classes, WEIGHER],
                group='filter_scheduler',
            )
            enabled.append('EpycTopologyFilter')
        else:
            enabled.append('NUMATopologyFilter')
        self.flags(
            enabled_filters=list(dict.fromkeys(enabled)),
            group='filter_scheduler',
        )
        return self.start_service('scheduler')

    def uninstall(self) -> None:
        """Remove nova-epyc from every service, as an operator would.

        The scheduler and the running computes restart with Nova's own filter
        and driver. Guests, flavors and Placement are left as they are.
        """
        self.EPYC_INSTALLED = self.EPYC_SCHEDULER = False
        self.scheduler.stop()
        unpatch.remove(self)
        options = nova.conf.CONF.filter_scheduler
        ours = FILTER, WEIGHER, 'EpycTopologyFilter'
        for name in 'available_filters', 'enabled_filters', 'weight_classes':
            stock = [each for each in options[name] if each not in ours]
            self.flags(**{name: stock}, group='filter_scheduler')
        # Nova's test case refuses to start a second scheduler.
        self._service_fixture_count['scheduler'] = 0
        self.scheduler = self._setup_scheduler_service()
        self.addCleanup(self.scheduler.stop)
        for name in list(self.computes):
            self.restart_host(name)

    # Hosts

    def add_host(
        self, name: str, machine: machine.Machine, cell: str | None = None
    ) -> hypervisor.Hypervisor:
        """Start nova-compute on a machine, and return its fake libvirt."""
        self.hypervisors[name] = hypervisor.Hypervisor(
            name, machine, self.hypervisors
        )
        self._start(name, cell)
        return self.hypervisors[name]

    def restart_host(self, name: str, **changes: Any) -> None:
        """Restart nova-compute, with changes to its ``Machine``."""
        if name in self.computes:
            self.computes.pop(name).stop()
            del self.compute_rp_uuids[name]
        connection = self.hypervisors[name]
        connection.machine = connection.machine.but(**changes)
        self._start(name, self.host_mappings[name].cell_mapping.name)

    def _start(self, name: str, cell: str | None) -> None:
        connection = self.hypervisors[name]
        if not self.EPYC_INSTALLED:
            connection.machine = connection.machine.but(driver=STOCK_DRIVER)
        machine = connection.machine
        core = functools.partial(hypervisor.Core, connection)
        self.flags(compute_driver=machine.driver)
        self.flags(
            **{
                opt.dest: machine.options.get(opt.dest, opt.default)
                for opt in conf.OPTS
                if opt.dest not in _SCHEDULER_OPTIONS
            },
            group='epyc',
        )

        def sev(_: Any, model: str = 'sev') -> bool:
            return model in machine.sev

        with (
            self._configured_as(machine),
            fixtures.MonkeyPatch('nova.virt.libvirt.cpu.api.API.core', core),
            fixtures.MonkeyPatch(
                'nova.virt.libvirt.host.Host._kernel_supports_amd_sev', sev
            ),
        ):
            self.start_compute(name, cell_name=cell, connection=connection)
        driver = self.computes[name].driver
        driver.cpu_api.core = core
        driver._host._kernel_supports_amd_sev = functools.partial(sev, None)
        for method in _READS_CPU_SETS:
            bound = self._configured_as(machine)(getattr(driver, method))
            setattr(driver, method, bound)

        def cleanup_resize(*args: Any) -> None:
            # Nova reads this option to tell a same-host resize from a move.
            with self._conf_lock:
                self.flags(host=name)
                type(driver)._cleanup_resize(driver, *args)

        driver._cleanup_resize = cleanup_resize

    @contextlib.contextmanager
    def _configured_as(self, machine: machine.Machine) -> Iterator[None]:
        """Put a machine's CPU sets in the nova.conf that computes share."""
        with self._conf_lock:
            last, self._configured = self._configured, machine
            sets = machine.dedicated, machine.shared
            if last is None or (last.dedicated, last.shared) != sets:
                self.flags(
                    cpu_dedicated_set=cpuset.to_text(sets[0]) or None,
                    cpu_shared_set=cpuset.to_text(sets[1]) or None,
                    group='compute',
                )
            yield

    def audit_hosts(self) -> None:
        """Run the resource tracker's periodic audit, and raise its errors."""
        for name, service in self.computes.items():
            with self._in_cell(name) as context:
                service.manager.rt.update_available_resource(context, name)

    def _in_cell(self, name: str) -> Any:
        cell = self.host_mappings[name].cell_mapping
        return nova.context.target_cell(self.ctxt, cell)

    def compute_node(self, name: str) -> Any:
        with self._in_cell(name) as context:
            return objects.ComputeNode.get_by_host_and_nodename(
                context, name, name
            )

    def host_topology(self, name: str) -> Any:
        """Return Nova's accounting of a host, as a ``NUMATopology``."""
        stored = self.compute_node(name).numa_topology
        return objects.NUMATopology.obj_from_db_obj(stored)

    # Flavors, images and servers

    def flavor(
        self, vcpus: int, specs: Mapping[str, object], memory_mib: int = 1024
    ) -> str:
        """Create a flavor, and return its id."""
        flavor_id: str = self._create_flavor(
            vcpu=vcpus,
            memory_mb=memory_mib,
            disk=1,
            ephemeral=0,
            extra_spec={key: str(value) for key, value in specs.items()},
        )
        return flavor_id

    def image(self, **properties: str) -> str:
        """Create an image, and return its id."""
        image = copy.deepcopy(self.glance.image1)
        image['id'] = image_id = str(uuid.uuid4())
        image['properties'] = {'architecture': 'x86_64', **properties}
        image['disk_format'], image['container_format'] = 'raw', 'bare'
        self.glance.create(None, image)
        return image_id

    @functools.cached_property
    def plain_image(self) -> str:
        return self.image()

    def create(
        self,
        flavor: str,
        image: str | None = None,
        *,
        group: str | None = None,
        **fields: Any,
    ) -> Json:
        """Ask for a server, without waiting for it.

        :param group: The id of a server group for it to join.
        """
        server = {
            'name': 'guest',
            'flavorRef': flavor,
            'imageRef': image or self.plain_image,
            'networks': 'none',
            **fields,
        }
        hints = {'os:scheduler_hints': {'group': group}} if group else {}
        created: Json = self.api.post_server({'server': server, **hints})
        return created

    def boot(
        self, flavor: str, image: str | None = None, **fields: Any
    ) -> Json:
        """Create a server, and return it once it is ACTIVE or in ERROR."""
        return self.settled(self.create(flavor, image, **fields))

    def boot_many(
        self, flavor: str, count: int, image: str | None = None, **fields: Any
    ) -> list[Json]:
        """Create servers in one request, and return them once settled."""
        reservation = self.create(
            flavor,
            image,
            min_count=count,
            max_count=count,
            return_reservation_id=True,
            **fields,
        )
        query = {'reservation_id': reservation['reservation_id']}
        return [self.settled(s) for s in self.api.get_servers(False, query)]

    def settled(self, server: Json) -> Json:
        """Wait until a server has no task, and return it."""

        def poll() -> Json | None:
            if self._is_busy(server['id']):
                return None
            found: Json = self.api.get_server(server['id'])
            busy = found['OS-EXT-STS:task_state'] or found['status'] == 'BUILD'
            return None if busy else found

        return self.wait_for(poll, f'server {server["id"]} to settle')

    def _is_busy(self, server_id: str) -> bool:
        # This costs a small part of what asking the API does.
        for cell in self.cell_mappings.values():
            with nova.context.target_cell(self.ctxt, cell) as context:
                if _has_task(context, server_id):
                    return True
        return False

    def wait_for(self, poll: Callable[[], T | None], what: str) -> T:
        """Call ``poll`` until it returns a true value, and return that."""
        deadline = time.monotonic() + _TIMEOUT
        pause = 0.05
        while not (found := poll()):
            if time.monotonic() > deadline:
                raise TimeoutError(f'waited too long for {what}')
            time.sleep(pause)
            pause = min(pause * 1.5, 0.5)
        return found

    def act(self, server: Json, action: str, body: Json | None = None) -> Json:
        """Post a server action, and return the server once it has settled."""
        self.api.post_server_action(server['id'], {action: body})
        return self.settled(server)

    def delete(self, *servers: Json) -> None:
        for server in servers:
            self.api.delete_server(server['id'])
        ids = {server['id'] for server in servers}
        self.wait_for(
            lambda: ids.isdisjoint(
                s['id'] for s in self.api.get_servers(False)
            ),
            'servers to be deleted',
        )

    def instance(self, server: Json) -> Any:
        """Return the ``Instance`` that Nova stores for a server."""
        mapping = objects.InstanceMapping.get_by_instance_uuid(
            self.ctxt, server['id']
        )
        with nova.context.target_cell(self.ctxt, mapping.cell_mapping) as cell:
            return objects.Instance.get_by_uuid(
                cell, server['id'], ['flavor', 'numa_topology', 'vcpu_model']
            )

    def xml(self, server: Json) -> str:
        """Return the XML that libvirt was last given for a server."""
        host = self.api.get_server(server['id'])['OS-EXT-SRV-ATTR:host']
        return self.hypervisors[host].domains()[server['id']]
