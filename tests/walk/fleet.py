# SPDX-License-Identifier: Apache-2.0
"""The cloud that is walked: five small hosts, with chance taken out."""

import dataclasses
import logging
import math
import os
import random
import types
import uuid

from nova import exception
from nova.compute import claims
import nova.conf
from nova.scheduler import host_manager
from nova.scheduler.client import report
from nova.tests.fixtures import libvirt as fakelibvirt

from nova_epyc.testing import cloud
from nova_epyc.testing import machine
from nova_epyc.toolkit.readers import parts
from tests import oracle
from tests.functional import base
from tests.walk import bus
from tests.walk import flavors

PAGES_PER_NODE = 3
POLICIES = ('affinity', 'anti-affinity', 'soft-affinity', 'soft-anti-affinity')

_ROME, _MILAN = parts.Part('rome', 2, 2), parts.Part('milan', 3, 4)
# The part, sockets, shared CPUs, and the node of each PCI device.
_HOSTS = {
    'rome': (_ROME, 2, '0-1,8-9,16-17,24-25', ()),
    'milan': (_MILAN, 1, '0,12', (0,)),
    'gpus': (_ROME, 2, '0-1,8-9,16-17,24-25', (0, 0, 1)),
    'stock': (_ROME, 1, '0-1,8-9', ()),
    'far': (_ROME, 2, '0-1,8-9,16-17,24-25', ()),
}
_LOG_LEVELS = {
    'nova_epyc': logging.INFO,
    'nova.filters': logging.INFO,
    # It warns of the fake disks with each request.
    'nova.scheduler.host_manager': logging.ERROR,
}


@dataclasses.dataclass(frozen=True)
class Host:
    """What the oracles know of a host."""

    hardware: oracle.Hardware
    dedicated: frozenset
    has_our_driver: bool
    nova_cell: str


def _devices(nodes):
    found = fakelibvirt.HostPCIDevicesInfo(num_pfs=0, num_vfs=0)
    for slot, node in enumerate(nodes):
        found.add_device('PCI', 0x81, slot, 0, 40 + slot, node)
    return found


def _snapshot(driver, context, instance, image, update):
    update(task_state='image_pending_upload')
    update(task_state='image_uploading', expected_state='image_pending_upload')


class Fleet(cloud.Cloud):
    NUMBER_OF_CELLS = 2
    SHORTCUTS = True
    CAST_AS_CALL = False
    ADDITIONAL_FILTERS = ['PciPassthroughFilter']
    LOG_LEVEL = logging.WARNING
    FLAVORS = flavors.ALL

    def setUp(self):
        self._uuids = random.Random(0)
        #: The guest and the host of each claim that found no room.
        self.lost_claims = []
        self._save_time()
        super().setUp()
        for name, level in _LOG_LEVELS.items():
            logging.getLogger(name).setLevel(level)
            self.addCleanup(logging.getLogger(name).setLevel, logging.NOTSET)
        self._remove_chance()
        self._watch()
        self._patch('nova.virt.libvirt.LibvirtDriver.snapshot', _snapshot)
        self.hosts = {name: self._add(name, *_HOSTS[name]) for name in _HOSTS}
        self.flavor_ids = {
            each: self.flavor(each.vcpus, each.specs, each.memory_mib)
            for each in self.FLAVORS
        }
        self._image_ids = {}
        self.groups = {
            policy: self.api.post_server_groups(
                {'name': policy, 'policy': policy}
            )['id']
            for policy in POLICIES
        }

    def _save_time(self):
        # In one thread, nothing can happen while the scheduler waits.
        self._patch('nova_epyc.scheduler.search._SETTLING_SECONDS', 0)
        # Nothing here reads the notifications, or the events of an action.
        for name in (
            'nova.compute.utils.EventReporter.__enter__',
            'nova.compute.utils.EventReporter.__exit__',
            'nova.compute.utils.notify_about_instance_usage',
            'nova.compute.utils.notify_usage_exists',
            'nova.notifications.send_update',
            'nova.objects.InstanceActionEvent.event_finish',
        ):
            self._patch(name, lambda *args, **kwargs: None)

    def _setup_services(self):
        self.bus = self.useFixture(bus.Bus())
        base.offer_gpus(self)
        # One model for all hosts, so that any may take a live migration.
        self.flags(
            cpu_mode='custom', cpu_models=['EPYC-Rome'], group='libvirt'
        )
        # Nova's default, which its test case turns off.
        self.flags(
            build_failure_weight_multiplier=1e6, group='filter_scheduler'
        )
        # A move that may leave its Nova cell prefers to.
        self.flags(
            cross_cell_move_weight_multiplier=-1e6, group='filter_scheduler'
        )
        # The scheduler's cache of a host's guests goes stale until a periodic
        # task, and anti-affinity would refuse hosts meanwhile.
        self.flags(track_instance_changes=False, group='filter_scheduler')
        self.flags(driver='nova.quota.NoopQuotaDriver', group='quota')
        self.flags(notification_format='unversioned', group='notifications')
        # Shared CPUs, like small pages and disks, never run out.
        self.flags(cpu_allocation_ratio=64.0)
        # The real clock would decide which request to Placement is next.
        self.flags(resource_provider_association_refresh=0, group='compute')
        # Nova would wait two minutes for a domain that is already shut off.
        self.flags(wait_soft_reboot_seconds=1, group='libvirt')
        # No heartbeats: they would need threads.
        self.flags(report_interval=0, service_down_time=10**8)
        super()._setup_services()

    def _add(self, name, part, sockets, shared, devices):
        host = parts.synthetic(
            part,
            sockets=sockets,
            memory_gib=32 * sockets,
            huge_pages=PAGES_PER_NODE * sockets,
        )
        ours = self.EPYC_SCHEDULER and name != 'stock'
        nova_cell = 'cell2' if name == 'far' else 'cell1'
        libvirt = self.add_host(
            name,
            machine.of_host(host, shared).but(
                driver=machine.EPYC_DRIVER if ours else machine.STOCK_DRIVER,
                pci=_devices(devices),
            ),
            nova_cell,
        )
        hardware = oracle.Hardware(
            libvirt.getCapabilities(), 2 if part is _ROME else 1
        )
        cpus = frozenset().union(*hardware.cores)
        return Host(hardware, cpus - oracle.cpulist(shared), ours, nova_cell)

    def _remove_chance(self):
        self.addCleanup(random.setstate, random.getstate())
        self._patch(
            'uuid.uuid4',
            lambda: uuid.UUID(int=self._uuids.getrandbits(128), version=4),
        )
        nodes = {f'node_{name}': str(uuid.uuid4()) for name in _HOSTS}
        self._patch(
            'nova.tests.functional.libvirt.base.uuids',
            types.SimpleNamespace(**nodes),
        )
        # On a busy machine, the real clock would end the scheduler's retries.
        self._patch('nova_epyc.scheduler.search.RETRY_SECONDS', math.inf)
        # Nova lists hosts in hash order, and so breaks ties by it.
        states = host_manager.HostManager.get_host_states_by_uuids
        self.patch(
            host_manager.HostManager,
            'get_host_states_by_uuids',
            lambda *args: iter(sorted(states(*args), key=lambda h: h.host)),
        )

    def _watch(self):
        claim = claims.Claim.__init__
        allocate = report.SchedulerReportClient.claim_resources

        def note_loss(made, context, instance, node, *args, **kwargs):
            try:
                claim(made, context, instance, node, *args, **kwargs)
            except exception.ComputeResourcesUnavailable:
                self.lost_claims.append((instance.uuid, node))
                raise

        def overtaken(*args, **kwargs):
            self.bus.overtake()
            return allocate(*args, **kwargs)

        # The seams check the signatures of what they wrap.
        note_loss.__wrapped__, overtaken.__wrapped__ = claim, allocate
        self.patch(claims.Claim, '__init__', note_loss)
        self.patch(report.SchedulerReportClient, 'claim_resources', overtaken)

    def begin_step(self, seed):
        """Reseed Nova's own dice, and drop what the fixtures have recorded."""
        self._uuids.seed(f'uuids {seed}')
        random.seed(f'nova {seed}')
        self.lost_claims.clear()
        self.notifier.reset()
        self.stdlog.logger.reset_output()

    @property
    def log(self):
        """What Nova has logged in this step."""
        return self.stdlog.logger.output.lstrip('\0')

    def audit(self, name):
        """The periodic task, which logs its errors and goes on."""
        with self._in_cell(name) as context:
            manager = self.computes[name].manager
        manager.update_available_resource(context)

    def force_down(self, name, down):
        (service,) = self.api.get_services(host=name, binary='nova-compute')
        self.api.put_service(service['id'], {'forced_down': down})

    def allow_cross_cell(self, allowed):
        rule = {'compute:servers:resize:cross_cell': '@' if allowed else '!'}
        self.policy.set_rules(rule, overwrite=False)

    def image_id(self, image):
        if image not in self._image_ids:
            self._image_ids[image] = self.image(**image.properties)
        return self._image_ids[image]

    def edit_snapshot(self, image_id, image):
        """Give a snapshot another image's properties, as its owner may."""
        old = self.glance.show(None, image_id)['properties']
        kept = {k: v for k, v in old.items() if not k.startswith('hw_')}
        self.glance.images[image_id]['properties'] = kept | image.properties

    def uninstall(self):
        """Remove the package, and judge hosts and flavors as stock ones."""
        super().uninstall()
        self.hosts = {
            name: dataclasses.replace(host, has_our_driver=False)
            for name, host in self.hosts.items()
        }
        self.flavor_ids = {
            flavor.without_package(): flavor_id
            for flavor, flavor_id in self.flavor_ids.items()
        }
        self.FLAVORS = tuple(self.flavor_ids)

    def make_directory(self, server_id):
        """The simulated hosts make no disks, and so no directory for them."""
        path = os.path.join(nova.conf.CONF.instances_path, server_id)
        os.makedirs(path, exist_ok=True)


class StockFleet(Fleet):
    """The control: Nova with no patch, filter or driver of ours."""

    EPYC_INSTALLED = False
    FLAVORS = flavors.STOCK
