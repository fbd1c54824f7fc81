# SPDX-License-Identifier: Apache-2.0
"""What the commands say of servers and devices, against what Nova does."""

import json

from nova.tests.fixtures import libvirt as fakelibvirt
from nova.tests.functional.libvirt.base import LibvirtNeutronFixture

from tests.functional import base
from tests.functional import test_cli

GPU = {'pci_passthrough:alias': 'gpu:1'}


class TestCase(test_cli.TestCase):
    def answers(self, server, *options, status=0):
        saved = f'--snapshot={self.snapshot()}'
        rows = self.rows(
            'explain', server['id'], saved, *options, status=status
        )
        return {row['host']: row['code'] for row in rows}


class ServerTest(TestCase):
    def test_a_refused_server_has_its_own_image_and_zone(self):
        self.add_host('zoned', base.rome())
        self.add_host('other', base.rome())
        aggregate = self.api.post_aggregate(
            {'aggregate': {'name': 'a', 'availability_zone': 'z'}}
        )
        self.api.add_host_to_aggregate(aggregate['id'], 'zoned')
        flavor = self.flavor(12, base.l3('ccx'))
        zoned = self.active(
            self.flavor(24, base.l3('ccx')), availability_zone='z'
        )
        two = self.image(hw_numa_nodes='2')
        refused = self.boot(flavor, two, availability_zone='z')
        self.assertEqual('ERROR', refused['status'])
        self.assertEqual(
            {'zoned': 'free-ccxs', 'other': 'availability-zone'},
            self.answers(refused, status=1),
        )
        # Neither the image nor the zone alone is to blame.
        free = self.active(flavor, host='zoned')
        self.assertEqual('fits', self.answers(free)['other'])
        self.assertEqual(
            'availability-zone', self.answers(zoned, status=1)['other']
        )
        [row] = self.rows('server', 'show', refused['id'])
        self.assertEqual((None, 'error'), (row['host'], row['state']))

        bill = self.rows('server', 'list')
        [project] = self.rows('capacity', '--scope=project')
        self.assertEqual(
            [(36, 4)] * 2,
            [
                (project['pinned'], project['fenced']),
                tuple(
                    sum(r[key] for r in bill) for key in ('pinned', 'fenced')
                ),
            ],
        )

    def test_live_migrations_are_foretold(self):
        self.add_host('milan', base.milan())
        self.add_host('rome', base.rome())
        specs = base.l3('ccx', epyc_cpu_model='EPYC-Rome')
        small, wide = (
            self.active(self.flavor(vcpus, specs), host='milan')
            for vcpus in (8, 16)
        )
        live = '--live-migration'
        self.assertEqual(
            'running-shape', self.answers(wide, live, status=1)['rome']
        )
        self.assertEqual('error', self.live_migrate(wide)[1])
        self.assertEqual('fits', self.answers(small, live)['rome'])
        self.assertEqual('completed', self.live_migrate(small)[1])

    def test_a_lone_member_of_an_affinity_group(self):
        self.add_host('a', base.rome())
        group = self.api.post_server_groups(
            {'name': 'g', 'policy': 'affinity'}
        )
        server = self.boot(self.flavor(2, base.l3('core')), group=group['id'])
        self.add_host('b', base.rome())
        self.assertEqual('error', self.live_migrate(server)[1])
        self.assertEqual('server-group', self.answers(server, status=1)['b'])

    def test_a_live_migration_that_costs_a_guest_its_l3_domains(self):
        self.add_host('rome', base.rome())
        server = self.active(self.flavor(24, base.l3('auto')))
        self.assertEqual([], self.rows('server', 'list', '--misaligned'))
        self.add_host('milan', base.milan())
        self.assertEqual('completed', self.live_migrate(server)[1])
        [row] = self.rows('server', 'list', '--misaligned')
        self.assertEqual(('milan', '3x4x2'), (row['host'], row['shape']))


class DeviceTest(TestCase):
    ADDITIONAL_FILTERS = ['PciPassthroughFilter']
    IDS = {
        'vendor_id': fakelibvirt.PCI_VEND_ID,
        'product_id': fakelibvirt.PCI_PROD_ID,
    }

    def start(self, spec, alias, **counts):
        self.flags(
            device_spec=[json.dumps(spec)],
            alias=[json.dumps({'name': 'gpu', **alias})],
            group='pci',
        )
        counts = {'num_pfs': 0, 'num_vfs': 0, **counts}
        devices = fakelibvirt.HostPCIDevicesInfo(numa_node=0, **counts)
        self.add_host('devices', base.rome().but(pci=devices))
        self.add_host('none', base.rome())

    def test_gpus_and_their_node_bound_the_count(self):
        self.start(
            self.IDS, {**self.IDS, 'device_type': 'type-PCI'}, num_pci=2
        )
        large = self.flavor(16, base.l3('ccx') | GPU)
        anywhere = (
            'vcpus=16,hw:cpu_policy=dedicated,pci_passthrough:alias=gpu:1'
        )
        self.assertEqual(1, self.fits(large))
        self.assertEqual(1, self.fits(anywhere))
        self.assertEqual(
            2, self.fits(f'{anywhere},hw:pci_numa_affinity_policy=preferred')
        )
        by_image = '--image-property=hw_pci_numa_affinity_policy=preferred'
        flavor = f'--flavor={anywhere},name=x'
        [row] = self.rows('capacity', '--scope=cloud', flavor, by_image)
        self.assertEqual(2, row['fits:x'])
        holder = self.active(large)
        self.assertEqual(
            {'devices': 'pci-or-network-affinity', 'none': 'free-pci-devices'},
            self.answers(self.boot(large), status=1),
        )
        [step] = self.rows('drain', 'devices', status=1)
        self.assertIn('PCI device for alias gpu', step['reason'])

        floating = self.flavor(1, GPU)
        self.assertEqual(1, self.fits(floating))
        self.active(floating)
        self.refused(floating)
        # Nova forgets its empty pools.
        self.restart_host('devices')
        self.assertEqual(
            [('devices', True), ('none', False)],
            [
                (row['host'], row['shortfall'] < 1)
                for row in self.rows('explain', floating, status=1)
            ],
        )
        [row] = self.rows('server', 'show', holder['id'])
        self.assertEqual(1, row['pci_devices'])
        self.assertNotIn('0000:81', self.snapshot().read_text())

    def test_sriov_ports(self):
        ids = {**self.IDS, 'product_id': fakelibvirt.VF_PROD_ID}
        self.start(
            {**ids, 'physical_network': 'physnet4'}, ids, num_pfs=1, num_vfs=1
        )
        flavor, servers = self.flavor(2, base.l3('core')), []
        neutron = self.useFixture(LibvirtNeutronFixture(self))
        for port in neutron.network_4_port_1, neutron.network_4_port_2:
            neutron.create_port({'port': port})
            servers.append(self.boot(flavor, networks=[{'port': port['id']}]))
        self.assertEqual(['ACTIVE', 'ERROR'], [s['status'] for s in servers])
        near, hopeless = self.rows('explain', servers[1]['id'], status=1)
        self.assertEqual(
            'needs 1 PCI device for an SR-IOV port on physnet4; '
            'this host has 0 free',
            near['reason'],
        )
        self.assertEqual(
            ('none', 1), (hopeless['host'], hopeless['shortfall'])
        )
        self.delete(servers[0])
        self.assertEqual('fits', self.answers(servers[1])['devices'])

    def test_pci_in_placement(self):
        self.flags(report_in_placement=True, group='pci')
        self.flags(pci_in_placement=True, group='filter_scheduler')
        named = {'resource_class': 'gpu', 'traits': 'fast'}
        self.start(self.IDS | named, named, num_pci=2)
        flavor = self.flavor(2, base.l3('core') | GPU)
        for left in 2, 1:
            self.assertEqual(left, self.fits(flavor))
            self.active(flavor)
        self.assertEqual(0, self.fits(flavor))
        self.refused(flavor)
