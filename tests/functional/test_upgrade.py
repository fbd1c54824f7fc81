# SPDX-License-Identifier: Apache-2.0
"""Today's code, on the guests and the host maps that old releases stored."""

import json
import pathlib

from lxml import etree
from nova import objects
from nova.objects.base import NovaObject

from nova_epyc.testing import machine
from nova_epyc.toolkit.readers import parts
from tests import oracle
from tests.functional import base
from tests.functional import test_cli

RECORDS = pathlib.Path(__file__).parents[1] / 'upgrade'


def stored(guest, name):
    return guest[name] and NovaObject.obj_from_primitive(
        json.loads(guest[name])
    )


class UpgradeCases:
    """The tests of one release, whose record is ``tests/upgrade/RELEASE``."""

    RELEASE = None
    #: The recorded host has two sockets of so many Rome CCDs.
    CCDS = None
    #: Its shared CPUs, and those of a host where guests need other pins.
    OLD_SHARED = NEW_SHARED = None

    def setUp(self):
        super().setUp()
        self.record = json.loads((RECORDS / self.RELEASE).read_text())
        self.guests = self.record['guests']
        self.flags(cpu_mode='host-passthrough', group='libvirt')
        self.add_rome('old', self.OLD_SHARED)

    def add_rome(self, name, shared):
        part = parts.Part('rome', self.CCDS, 4)
        host = parts.synthetic(part, memory_gib=64, huge_pages=16)
        self.add_host(name, machine.of_host(host, shared).but(sev=('sev',)))

    def test_old_guests_reboot_and_migrate(self):
        # In reverse, so that no server has the old pins by chance.
        guests = reversed(self.guests.values())
        servers = [(self.boot_like(guest), guest) for guest in guests]
        self._make_old(servers)
        self.restart_host('old')
        self.assert_sound('old')

        for server, guest in servers:
            self.check_reboot(server, guest)
        self.assert_sound('old')

        self.add_rome('new', self.NEW_SHARED)
        self._make_old(servers)
        for server, guest in servers:
            self._check_cold_migration(server, guest)
        self.assert_promises_through_audit()
        for server, _ in servers:
            self.finish_resize(server, 'revertResize')

        self._make_old(servers)
        for server, guest in servers:
            # Nova refuses to live-migrate an encrypted guest.
            if not oracle.Domain(guest['xml']).has('launchSecurity'):
                self._check_live_migration(server, guest)
        self.assert_sound('new')

    def boot_like(self, guest):
        """Boot a new server from a flavor as the old release stored it."""
        old = stored(guest, 'flavor')
        flavor_id = self.flavor(old.vcpus, {}, old.memory_mb)
        flavor = objects.Flavor.get_by_flavor_id(self.ctxt, flavor_id)
        flavor.extra_specs = guest.get('stored_specs', old.extra_specs)
        flavor.save()
        # An old guest may have cells that no image can ask for today.
        image = {**guest.get('image', {})}
        image.pop('hw_numa_nodes', None)
        server = self.active(flavor_id, self.image(**image))
        self._assert_same_encryption(server, guest)
        return server

    def _make_old(self, servers):
        """Replace the servers' records and domains with the recorded ones."""
        for server, guest in servers:
            instance = self.instance(server)
            instance.flavor.extra_specs = stored(guest, 'flavor').extra_specs
            instance.numa_topology = stored(guest, 'numa_topology')
            instance.vcpu_model = stored(guest, 'vcpu_model')
            for name, value in guest.get('image', {}).items():
                instance.system_metadata[f'image_{name}'] = value
                self.glance.images[instance.image_ref]['properties'][name] = (
                    value
                )
            instance.save()

            spec = objects.RequestSpec.get_by_instance_uuid(
                self.ctxt, instance.uuid
            )
            spec.flavor = instance.flavor.obj_clone()
            if 'requested_specs' in guest:
                spec.flavor.extra_specs = guest['requested_specs']
            spec.image = instance.image_meta
            spec.numa_topology = stored(guest, 'requested_topology')
            spec.save()

            xml, root = guest['xml'], etree.XML(guest['xml'])
            for tag in ('uuid', 'name'):
                xml = xml.replace(root.findtext(tag), getattr(instance, tag))
            self.hypervisors['old'].defineXML(xml).run()

    def assert_sound(self, host):
        self.assert_promises_through_audit()
        self.assertEqual([], self.codes(*self.domain_options(host)))

    def _assert_same(self, server, guest, *parts):
        old, new = oracle.Domain(guest['xml']), self.domain(server)
        for part in parts:
            self.assertEqual(getattr(old, part), getattr(new, part), part)

    def _assert_same_encryption(self, server, guest):
        self.assertEqual(
            oracle.Domain(guest['xml']).has('launchSecurity'),
            self.domain(server).has('launchSecurity'),
        )

    def _assert_same_kind(self, server, guest):
        """Check that a guest still has its encryption, CPU model and home."""
        self._assert_same_encryption(server, guest)
        old, new = oracle.Domain(guest['xml']), self.domain(server)
        specs = stored(guest, 'flavor').extra_specs
        if model := specs.get('hw:epyc_cpu_model'):
            self.assertEqual(model, new.root.findtext('cpu/model'))
        if 'hw:l3_affinity' in specs:
            hardware = self.hardware[base.host_of(server)]
            for vcpu in old.cpusets:
                home = hardware.touched('ccx', new.cpusets[vcpu])
                self.assertEqual(1, len(home))

    def check_reboot(self, server, guest):
        server = self.act(server, 'reboot', {'type': 'HARD'})
        self.assertEqual('ACTIVE', server['status'])
        self._assert_same_kind(server, guest)
        self._assert_same(server, guest, 'nodes', 'shape')
        if topology := stored(guest, 'numa_topology'):
            self._assert_same(server, guest, 'cpusets', 'emulator')
            self.assertEqual(
                topology.cpuset_reserved,
                self.instance(server).numa_topology.cpuset_reserved,
            )

    def _check_cold_migration(self, server, guest):
        server, status = self.move(server, 'migrate', {'host': 'new'})
        self.assertEqual(('finished', 'new'), (status, base.host_of(server)))
        self._assert_same_kind(server, guest)

    def _check_live_migration(self, server, guest):
        server, status = self.live_migrate(server)
        self.assertEqual(('completed', 'new'), (status, base.host_of(server)))
        self._assert_same(
            server, guest, 'shape', 'cells', 'distances', 'features'
        )
        old, new = oracle.Domain(guest['xml']), self.domain(server)
        self.assertEqual(
            old.root.findtext('cpu/model'), new.root.findtext('cpu/model')
        )
        if not guest['numa_topology']:
            # Its home stays behind, and the new host chooses another later.
            self.assertLessEqual(new.runs_on, oracle.cpulist(self.NEW_SHARED))

    def publish_old_map(self):
        self._publish_as_old(self.computes['old'].driver)
        self.assertEqual(
            self.record['host_map'], self.stats('old')['epyc_host_map']
        )

    def _publish_as_old(self, driver):
        read, update = (
            driver.get_available_resource,
            driver.update_provider_tree,
        )

        def old_traits(tree, node, **kwargs):
            update(tree, node, **kwargs)
            ours = {t for t in tree.data(node).traits if 'CUSTOM_EPYC' in t}
            tree.remove_traits(node, *ours)
            tree.add_traits(node, *self.record['traits'])

        driver.update_provider_tree = old_traits
        driver.get_available_resource = lambda node: {
            **read(node),
            'stats': {'epyc_host_map': self.record['host_map']},
        }


class From0102c30Test(UpgradeCases, test_cli.TestCase):
    RELEASE = '0102c30.json'
    CCDS = 4
    NEW_SHARED = '24-31,56-63,88-95,120-127'

    def check_reboot(self, server, guest):
        super().check_reboot(server, guest)
        old = oracle.Domain(guest['xml'])
        self.assertEqual('require', old.features['topoext'])
        self.assertNotIn('topoext', self.domain(server).features)

    def test_the_scheduler_fills_a_host_with_the_old_map(self):
        self.publish_old_map()
        for guest in self.guests.values():
            self._assert_same(self.boot_like(guest), guest, 'shape')
        # Those took 8 of the 14 dedicated CCXs.
        flavor = self.flavor(2, base.l3('ccx'))
        self.assertEqual(6, self.fits(flavor))
        statuses = [each['status'] for each in self.boot_many(flavor, 6)]
        self.assertEqual(['ACTIVE'] * 6, statuses)
        self.assertIn('No valid host', self.refused(flavor))
        self.assert_sound('old')


class FromC5aaeedTest(UpgradeCases, test_cli.TestCase):
    RELEASE = 'c5aaeed.json'
    CCDS = 6
    OLD_SHARED = '0-7,48-55,96-103,144-151'
    NEW_SHARED = '40-47,88-95,136-143,184-191'

    def test_the_scheduler_uses_a_host_with_the_old_map(self):
        self.publish_old_map()
        for name in 'ccx-model', 'thread', 'max-nodes':
            guest = self.guests[name]
            self._assert_same(self.boot_like(guest), guest, 'cells')
        self.assert_sound('old')

    def test_the_old_snapshot_opens(self):
        path = self.file(self.record['snapshot'])
        self.assertEqual([], self.codes('--snapshot', path))
        [host] = [
            row
            for row in self.rows('capacity', '--snapshot', path)
            if row['name'] == 'old'
        ]
        topologies = [stored(g, 'numa_topology') for g in self.guests.values()]
        pinned = [topology for topology in topologies if topology]
        self.assertEqual(
            (
                sum(len(each.cpu_pinning) for each in pinned),
                sum(len(each.cpuset_reserved) for each in pinned),
            ),
            (host['pinned'], host['fenced']),
        )
