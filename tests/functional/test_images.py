# SPDX-License-Identifier: Apache-2.0
"""An image is a tenant's input, at boot, rebuild, rescue and every move."""

import os

import fixtures

from nova_epyc import conf
from nova_epyc.testing import machine
from tests.functional import base
from tests.functional import test_cli


class TestCase(test_cli.TestCase):
    def setUp(self):
        super().setUp()
        self.flags(allow_resize_to_same_host=False)

    def rescue(self, server, image=None):
        # The simulated host makes no disks, and so no directory for them.
        path = os.path.join(conf.CONF.instances_path, server['id'])
        os.makedirs(path, exist_ok=True)
        body = {'rescue_image_ref': image} if image else {}
        self.assertEqual('RESCUE', self.act(server, 'rescue', body)['status'])

    def rebuild(self, server, image):
        rebuilt = self.act(server, 'rebuild', {'imageRef': image})
        self.assertEqual('ACTIVE', rebuilt['status'])

    def evacuate(self, server):
        host = base.host_of(self.settled(server))
        service = self.api.get_services(host=host, binary='nova-compute')[0]
        self.api.put_service(service['id'], {'forced_down': True})
        self.assertEqual('done', self.move(server, 'evacuate', {})[1])
        self.restart_host(host)
        self.api.put_service(service['id'], {'forced_down': False})
        self.act(server, 'os-start')

    def cells(self, server):
        return [len(cell) for cell in self.domain(server).cells]


class CellsTest(TestCase):
    def test_an_image_gets_its_cells_only_if_they_cost_nothing(self):
        self.add_host('a', machine.named('2x9654', nps='4', memory_gib=64))
        eight = self.image(hw_numa_nodes='8')
        two = self.image(hw_numa_nodes='2')

        def manual(first, second):
            return self.image(
                **{
                    'hw_numa_nodes': '2',
                    'hw_numa_cpus.0': first,
                    'hw_numa_cpus.1': second,
                    'hw_numa_mem.0': '512',
                    'hw_numa_mem.1': '512',
                }
            )

        for vcpus, specs, image, cells, owned in (
            (16, base.l3('ccd'), eight, [16], 16),
            (8, base.l3('auto'), eight, [8], 8),
            (32, base.l3('ccd'), two, [16, 16], 32),
            (32, base.l3('ccx'), manual('0', '1-31'), [32], 32),
            (8, base.l3('core'), two, [4, 4], 8),
            (8, base.l3('thread'), eight, [1] * 8, 8),
            # These contradict our keys, and stock Nova boots them.
            (4, base.l3('core'), manual('0,2', '1,3'), [4], 4),
            (16, base.l3('core', l3_domains=2), eight, [16], 16),
            (16, base.l3('core', numa_max_nodes=2), eight, [16], 16),
        ):
            flavor = self.flavor(vcpus, specs)
            server = self.active(flavor, image)
            self.assertEqual(
                (cells, owned),
                (self.cells(server), len(self.owned(server))),
                specs,
            )
        self.assert_promises()
        self.assertEqual([], self.codes(*self.domain_options('a')))

    def test_no_later_step_gives_the_cells_back(self):
        for name in 'ab':
            self.add_host(name, base.milan())
        image = self.image(hw_numa_nodes='2')
        server = self.active(self.flavor(16, base.l3('ccd')), image)

        def check():
            self.assertEqual([16], self.cells(server))
            self.assertEqual(16, len(self.owned(server)))
            self.assert_promises()

        self.rebuild(server, self.image(hw_numa_nodes='2'))
        check()
        self.assertEqual('completed', self.live_migrate(server)[1])
        check()
        self.resize(server, self.flavor(16, base.l3('ccx')))
        self.finish_resize(server, 'confirmResize')
        check()
        self.evacuate(server)
        check()

    def test_a_guest_that_owns_more_already_can_still_move(self):
        for name in 'ab':
            self.add_host(name, base.rome())
        # Each node has 8 pages, so only the image's two cells hold it.
        flavor = self.flavor(4, base.l3('ccx') | base.HUGE, 10 * base.GIB)
        image = self.image(hw_numa_nodes='2')
        self.refused(flavor, image)
        with self.earlier_release():
            server = self.active(flavor, image)
        self.assertEqual(16, len(self.owned(server)))

        self.assertEqual('completed', self.live_migrate(server)[1])
        self.assertEqual('finished', self.move(server, 'migrate')[1])
        self.finish_resize(server, 'confirmResize')
        self.evacuate(server)
        self.assertEqual([2, 2], self.cells(server))
        self.assert_promises()

    def earlier_release(self):
        """Follow an image's cells whatever they cost, as c5aaeed did."""
        return fixtures.MonkeyPatch(
            'nova_epyc.core.flavor.reading._flavor_numa', lambda *_: None
        )


class ShapeTest(TestCase):
    def test_a_wish_is_followed_where_it_can_be_true(self):
        self.add_host('a', base.rome(kept=''))
        for vcpus, wishes, shape in (
            (16, {'sockets': 1}, (1, 2, 4, 2)),
            (16, {'sockets': 4, 'threads': 1}, (4, 1, 4, 1)),
            (16, {'max_cores': 4}, (2, 1, 4, 2)),
            (4, {'sockets': 2, 'cores': 4}, (2, 1, 1, 2)),
            (1, {'sockets': 2}, (1, 1, 1, 1)),
            (8, {'threads': 4}, (1, 1, 4, 2)),
            (8, {'max_sockets': 1, 'max_cores': 2}, (1, 1, 4, 2)),
        ):
            image = {f'hw_cpu_{k}': str(v) for k, v in wishes.items()}
            server = self.active(
                self.flavor(vcpus, base.l3('ccx')), self.image(**image)
            )
            self.assertEqual(shape, self.domain(server).shape, wishes)
            self.assertEqual(max(vcpus, 8), len(self.owned(server)))
            self.assert_promises()
            self.delete(server)

    def test_a_rebuild_leaves_a_guest_movable(self):
        for name in 'ab':
            self.add_host(name, base.rome())
        specs = base.l3('auto', static_memory='true') | base.HUGE
        server = self.active(self.flavor(8, specs))
        self.rebuild(
            server, self.image(hw_cpu_threads='4', hw_locked_memory='false')
        )
        self.assertEqual('completed', self.live_migrate(server)[1])
        self.evacuate(server)
        self.assertTrue(self.domain(server).has('memoryBacking/locked'))
        self.assert_promises()

    def test_a_rescue_leaves_the_record_of_the_running_guest(self):
        self.flags(cpu_mode='custom', cpu_models=['EPYC'], group='libvirt')
        self.add_host('rome', base.rome())
        self.add_host('milan', base.milan())
        q35 = self.image(hw_machine_type='q35')
        server = self.active(self.flavor(16, base.l3('ccx')), q35, host='rome')
        self.live_migrate(server, 'milan')
        self.rescue(server, self.plain_image)
        self.act(server, 'unrescue')
        instance = self.instance(server)
        self.assertEqual(4, instance.vcpu_model.topology.cores)
        self.assertEqual('q35', instance.image_meta.properties.hw_machine_type)
        self.assertEqual('completed', self.live_migrate(server, 'rome')[1])
        self.assert_promises()


class WideGuestTest(TestCase):
    def setUp(self):
        super().setUp()
        for name in 'ab':
            self.add_host(name, machine.named('2x9654', memory_gib=64))
        self.q35 = self.image(hw_machine_type='q35')

    def assert_runs(self, server, machine_type):
        self.assertIn(f'machine="{machine_type}"', self.xml(server))
        domain = self.domain(server)
        if not domain.has('devices/iommu[@model="intel"]'):
            # Each level takes whole bits of an APIC id.
            sockets, *inner = domain.shape
            highest = sockets - 1
            for count in inner:
                highest = highest << (count - 1).bit_length() | count - 1
            self.assertLess(highest, 255)
        self.assert_promises()

    def live_through(self, server, machine_type):
        self.rescue(server, self.plain_image)
        self.assert_runs(server, machine_type)
        self.act(server, 'unrescue')
        self.act(server, 'reboot', {'type': 'HARD'})
        self.assert_runs(server, 'q35')
        self.rebuild(server, self.plain_image)
        self.act(server, 'reboot', {'type': 'HARD'})
        self.assert_runs(server, machine_type)
        self.evacuate(server)
        self.assert_runs(server, machine_type)
        virtio = self.image(hw_machine_type='q35', hw_viommu_model='virtio')
        self.rebuild(server, virtio)
        self.assert_runs(server, 'q35')

    def test_gaps_in_the_apic_ids_close_without_q35(self):
        flavor = self.flavor(200, base.l3('ccx', numa_nodes=2, l3_domains=20))
        server = self.active(flavor, self.q35)
        self.assertEqual((2, 10, 5, 2), self.domain(server).shape)
        self.live_through(server, 'pc')

    def test_over_255_vcpus_keep_q35(self):
        flavor = self.flavor(256, base.l3('ccx', numa_nodes=2))
        self.refused(flavor)
        self.live_through(self.active(flavor, self.q35), 'q35')
