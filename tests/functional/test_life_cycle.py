# SPDX-License-Identifier: Apache-2.0
"""The promises, after everything that an operator does to a guest."""

import os

import fixtures

from nova_epyc import conf
from tests.functional import base

SPECS = base.l3('ccx', numa_nodes=2) | base.HUGE


class TwoHosts(base.TestCase):
    def setUp(self):
        super().setUp()
        self.configure()
        self.add_host('a', base.rome())
        self.add_host('b', base.rome())
        # A neighbour takes, on b, the CPUs that the guest has on a.
        self.active(self.flavor(4, SPECS, 2 * base.GIB), host='b')
        self.server = self.active(
            self.flavor(12, SPECS, 2 * base.GIB), host='a'
        )
        self.born = self.domain(self.server)

    def configure(self):
        pass

    def assert_on(self, host, shape=(2, 1, 3, 2), status='ACTIVE'):
        server = self.settled(self.server)
        self.assertEqual(
            (host, status), (base.host_of(server), server['status'])
        )
        self.assertEqual(shape, self.domain(server).shape)
        self.assert_promises_through_audit()

    def assert_unchanged(self, status='ACTIVE'):
        self.assert_on('a', status=status)
        domain = self.domain(self.server)
        self.assertEqual(self.born.pins, domain.pins)
        self.assertEqual([[10, 32], [32, 10]], domain.distances)

    def assert_moved(self, status='ACTIVE'):
        self.assert_on('b', status=status)
        self.assertNotEqual(self.born.pins, self.domain(self.server).pins)


class LiveMigrationCases:
    def test_live_migration(self):
        self.assertEqual('completed', self.live_migrate(self.server)[1])
        self.assert_moved()

    def test_live_migration_rollback(self):
        self.hypervisors['a'].fail_migrations = True
        self.assertIn(self.live_migrate(self.server)[1], ('error', 'failed'))
        self.assert_unchanged()


class LifeCycleCases(LiveMigrationCases):
    def test_in_place(self):
        self.act(self.server, 'reboot', {'type': 'HARD'})
        self.assert_unchanged()

        self.act(self.server, 'os-stop')
        self.assert_unchanged('SHUTOFF')
        self.act(self.server, 'os-start')
        self.assert_unchanged()

        self.act(self.server, 'rebuild', {'imageRef': self.image()})
        self.assert_unchanged()

    def test_rescue(self):
        # The simulated host makes no disks, and so no directory for them.
        os.makedirs(
            os.path.join(conf.CONF.instances_path, self.server['id']),
            exist_ok=True,
        )
        body = {'rescue_image_ref': self.image(hw_cpu_sockets='12')}
        self.act(self.server, 'rescue', body)
        self.assert_unchanged('RESCUE')
        self.act(self.server, 'unrescue')
        self.assert_unchanged()

    def test_resize_on_the_same_host(self):
        self.disable('b')
        larger = self.flavor(10, base.l3('ccd') | base.HUGE)
        self.resize(self.server, larger)
        self.assert_on('a', (1, 5, 1, 2), 'VERIFY_RESIZE')
        self.finish_resize(self.server, 'revertResize')
        self.assert_unchanged()

        self.resize(self.server, larger)
        self.finish_resize(self.server, 'confirmResize')
        self.assert_on('a', (1, 5, 1, 2))

    def test_resize_to_and_from_a_plain_flavor(self):
        self.flags(allow_resize_to_same_host=False)
        plain = self.flavor(4, base.PINNED)
        self.resize(self.server, plain)
        self.assert_on('b', (4, 1, 1, 1), 'VERIFY_RESIZE')
        self.finish_resize(self.server, 'revertResize')
        self.assert_unchanged()

        self.resize(self.server, plain)
        self.finish_resize(self.server, 'confirmResize')
        self.assertEqual(4, len(self.owned(self.server)))

        self.resize(self.server, self.flavor(24, base.l3('ccx')))
        self.finish_resize(self.server, 'confirmResize')
        self.assert_on('a', (1, 3, 4, 2))

    def test_cold_migration_through_restarts(self):
        self.assertEqual('finished', self.move(self.server, 'migrate')[1])
        self.restart_host('a')
        self.restart_host('b')
        self.assert_moved('VERIFY_RESIZE')
        self.finish_resize(self.server, 'confirmResize')
        self.assert_moved()

    def test_shelve_and_unshelve(self):
        self.useFixture(
            fixtures.MockPatch('nova.virt.libvirt.LibvirtDriver.snapshot')
        )
        self.api.post_server_action(self.server['id'], {'shelve': None})
        self._wait_for_state_change(self.server, 'SHELVED_OFFLOADED', 100)
        self.assert_promises_through_audit()
        self.act(self.server, 'unshelve', {'host': 'b'})
        self.assert_moved()

    def test_evacuation(self):
        service = self.api.get_services(host='a', binary='nova-compute')[0]
        self.api.put_service(service['id'], {'forced_down': True})
        self.assertEqual('done', self.move(self.server, 'evacuate', {})[1])
        self.restart_host('a')
        self.act(self.server, 'os-start')
        self.assert_moved()
        self.assertEqual({}, self.hypervisors['a'].domains())

    def test_a_failed_spawn_is_rescheduled(self):
        self.delete(self.server)
        flavor = self.flavor(12, SPECS, 2 * base.GIB)
        probe = self.active(flavor)
        self.delete(probe)
        first = base.host_of(probe)

        self.hypervisors[first].fail_starts = True
        self.server = self.active(flavor)
        self.assertEqual('1', self.stats(first)['failed_builds'])
        self.assert_on('a' if first == 'b' else 'b')


class LifeCycleTest(LifeCycleCases, TwoHosts):
    def test_restart_in_the_middle_of_a_live_migration(self):
        domain = self.hypervisors['a'].lookupByUUIDString(self.server['id'])
        migrate = domain.migrateToURI3

        def restart_then_migrate(*args, **kwargs):
            self.restart_host('b')
            self.held = sum(
                len(cell.pinned_cpus) for cell in self.host_topology('b').cells
            )
            migrate(*args, **kwargs)

        domain.migrateToURI3 = restart_then_migrate
        self.assertEqual('completed', self.live_migrate(self.server)[1])
        self.assertEqual(32, self.held)
        self.assert_moved()


class PowerManagementTest(LifeCycleCases, TwoHosts):
    def configure(self):
        self.flags(cpu_power_management=True, group='libvirt')

    def assert_on(self, host, shape=(2, 1, 3, 2), status='ACTIVE'):
        super().assert_on(host, shape, status)
        offline = self.hypervisors[host].offline
        self.assertTrue(offline)
        if status != 'SHUTOFF':
            for cpu in self.domain(self.server).runs_on:
                self.assertFalse(offline >> cpu & 1, f'CPU {cpu} is offline')


class MixedFleetTest(base.TestCase):
    def fleet(self, **options):
        self.flags(
            cpu_mode='custom', cpu_models=['EPYC-Rome'], group='libvirt'
        )
        self.add_host('rome', base.rome().but(options=options))
        self.add_host('milan', base.milan().but(options=options))

    def test_rome_to_milan_and_back(self):
        self.fleet()
        for vcpus, shape, owned in (
            (24, (1, 3, 4, 2), 32),
            (12, (1, 2, 3, 2), 16),
        ):
            server = self.active(
                self.flavor(vcpus, base.l3('ccx')), host='rome'
            )
            server, status = self.live_migrate(server)
            self.assertEqual(
                ('completed', 'milan'), (status, base.host_of(server))
            )
            self.assertEqual(shape, self.domain(server).shape)
            self.assertEqual(owned, len(self.owned(server)))
            self.assert_promises()
        self.assertEqual('completed', self.live_migrate(server)[1])
        self.assert_promises()

    def test_milan_to_rome_must_move_cold(self):
        self.fleet()
        server = self.active(self.flavor(16, base.l3('ccx')), host='milan')
        before = self.xml(server)
        server, status = self.live_migrate(server)
        self.assertEqual(('error', 'ACTIVE'), (status, server['status']))
        self.assertEqual(before, self.xml(server))
        self.assertIn('needs L3 domains of 8 cores for its running', self.log)
        self.assert_promises()

        self.move(server, 'migrate')
        self.finish_resize(server, 'confirmResize')
        self.assertEqual((1, 2, 4, 2), self.domain(server).shape)
        self.assert_promises()

    def test_the_next_host_is_tried(self):
        self.add_host('source', base.milan())
        self.add_host('smt', base.milan())
        self.add_host('no-smt', base.milan(smt=False))
        server = self.active(self.flavor(8, base.l3('ccx')), host='source')
        # Without SMT it would fence nothing, so that host is offered first.
        self.assertEqual('smt', base.host_of(self.live_migrate(server)[0]))
        self.assertIn('needs 2 threads per core for its running', self.log)
        self.assert_promises()

    def test_milan_to_rome_under_max_die_cores(self):
        self.fleet(max_die_cores=4)
        server = self.active(self.flavor(16, base.l3('ccx')), host='milan')
        self.assertEqual((1, 2, 4, 2), self.domain(server).shape)
        self.assertEqual('completed', self.live_migrate(server)[1])
        self.assert_promises()

    def test_auto_may_lose_its_alignment(self):
        self.fleet()
        server = self.active(self.flavor(16, base.l3('auto')), host='milan')
        self.assertEqual('completed', self.live_migrate(server)[1])
        self.assertEqual((1, 1, 8, 2), self.domain(server).shape)
        self.assert_promises()

    def test_a_host_reboot_records_the_new_shape(self):
        self.fleet()
        server = self.active(self.flavor(16, base.l3('ccx')), host='rome')
        self.live_migrate(server)
        self.flags(resume_guests_state_on_host_boot=True)
        self.hypervisors['milan'].lookupByUUIDString(server['id']).destroy()
        self.restart_host('milan')
        self.assertEqual((1, 1, 8, 2), self.domain(server).shape)
        self.assertEqual('error', self.live_migrate(server)[1])

    def test_live_migration_prefers_the_same_distances(self):
        self.add_host('two-nodes', base.milan())
        self.add_host('eight-nodes', base.milan(nps='4'))
        flavor = self.flavor(4, base.l3('ccx', numa_nodes=2))
        server = self.active(flavor, host='two-nodes')
        self.assertEqual('completed', self.live_migrate(server)[1])
        nodes = tuple(self.domain(server).nodes)
        self.assertEqual(32, self.hardware['eight-nodes'].distances[nodes])
