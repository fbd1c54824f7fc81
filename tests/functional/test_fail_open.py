# SPDX-License-Identifier: Apache-2.0
"""When a patch's own work fails, Nova goes on as it would have."""

import traceback
from unittest import mock

from nova import objects
from nova.compute import rpcapi
from nova.scheduler.client import report
from nova.tests.fixtures import libvirt as fakelibvirt
from oslo_db import exception as db_exception

from nova_epyc.seams import moving_guests
from tests.functional import base
from tests.functional import bursts

CLIENT = report.SchedulerReportClient


class SchedulerTest(bursts.TestCase):
    def setUp(self):
        super().setUp()
        self.flags(max_attempts=1, group='scheduler')
        self.add_host('tight', base.rome(sockets=1, kept='0-11,16-27'))
        self.add_host('roomy', base.rome(sockets=1))
        self.small = self.ccx(2)

    def overtake(self):
        """Have a build allocate on the tight host just before the next."""
        allocate = CLIENT.claim_resources

        def overtake(*args, **kwargs):
            self.patch(CLIENT, 'claim_resources', allocate)
            self.create(self.small, host='tight')
            return allocate(*args, **kwargs)

        self.patch(CLIENT, 'claim_resources', overtake)

    def test_a_read_that_fails(self):
        # On an empty host there would be nothing to read.
        self.active(self.flavor(1, {}), host='tight')
        for owner, name in (
            (objects.InstanceMappingList, 'get_by_instance_uuids'),
            (CLIENT, 'get_allocations_for_resource_provider'),
        ):
            with mock.patch.object(
                owner, name, side_effect=db_exception.DBConnectionError
            ) as failing:
                servers = self.boot_many(self.small, 2)
            failing.assert_called()
            self.assertNotIn('ERROR', self.outcomes(servers))
            self.delete(*servers)

    def test_a_back_off_that_fails_keeps_one_host(self):
        self.hold_builds()
        self.overtake()
        with mock.patch.object(
            CLIENT, 'delete_allocation_for_instance', return_value=None
        ) as delete:
            server = self.create(self.small)
        delete.assert_called_once()
        self.assertEqual({'tight'}, self.providers(server))

    def test_an_evacuation_that_backs_off_keeps_its_source(self):
        self.add_host('old', base.rome())
        server = self.active(self.small, host='old')
        self.kill('old')
        release = self.hold_builds()
        self.hold(rpcapi.ComputeAPI, 'rebuild_instance')
        self.overtake()
        self.api.post_server_action(server['id'], {'evacuate': {}})
        release()
        self.assertEqual({'old', 'roomy'}, self.providers(server))

    def test_novas_own_allocation_is_sent_once(self):
        with mock.patch.object(
            CLIENT, 'claim_resources', side_effect=RuntimeError
        ) as allocate:
            self.refused(self.small)
        allocate.assert_called_once()

    def test_the_option_turns_the_counting_off(self):
        self.flags(avoid_races=False, group='epyc')
        release = self.hold_builds()
        servers = [self.create(self.small) for _ in range(2)]
        self.assertEqual([{'tight'}] * 2, [*map(self.providers, servers)])
        release()

    def test_the_option_leaves_nova_its_alternates(self):
        self.add_host('empty', base.rome(kept=''))
        self.flags(max_attempts=2, group='scheduler')
        self.hypervisors['tight'].fail_starts = True
        self.flags(build_failure_weight_multiplier=0, group='filter_scheduler')
        for avoid, alternate in ((True, 'empty'), (False, 'roomy')):
            self.flags(avoid_races=avoid, group='epyc')
            server = self.active(self.small)
            self.assertEqual(alternate, base.host_of(server))
            self.delete(server)


class ComputeTest(base.TestCase):
    def setUp(self):
        super().setUp()
        for name in 'ab':
            self.add_host(name, base.rome())
        self.server = self.active(self.flavor(4, base.l3('ccx')), host='a')

    def test_a_live_migration_without_the_map_of_its_source(self):
        self.patch(moving_guests, 'objects', mock.Mock(wraps=objects))
        failing = moving_guests.objects.ComputeNode.get_by_host_and_nodename
        failing.side_effect = db_exception.DBConnectionError
        self.assertEqual('completed', self.live_migrate(self.server)[1])
        failing.assert_called()
        self.assert_promises()

    def test_an_unshelve_that_cannot_read_what_the_guest_owned(self):
        flavor = self.flavor(4, base.l3('ccx'))
        server = self.active(flavor, self.image(hw_numa_nodes='2'))
        self.act(server, 'shelve')
        load = objects.Instance._load_numa_topology

        def fail_for_our_read(*args, **kwargs):
            stack = traceback.extract_stack()
            if any(f.name == 'with_owned_cpus' for f in stack):
                raise db_exception.DBConnectionError
            return load(*args, **kwargs)

        self.patch(objects.Instance, '_load_numa_topology', fail_for_our_read)
        self.assertEqual('ACTIVE', self.act(server, 'unshelve')['status'])
        self.assertIn('Cannot read what the guest owns', self.log)
        self.assert_promises()

    def test_a_host_reboot_that_cannot_save_the_shape(self):
        self.flags(resume_guests_state_on_host_boot=True)
        self.hypervisors['a'].lookupByUUIDString(self.server['id']).destroy()
        save = objects.Instance.save

        def fail_for_the_shape(instance, *args, **kwargs):
            if 'vcpu_model' in instance.obj_what_changed():
                raise db_exception.DBConnectionError
            return save(instance, *args, **kwargs)

        with mock.patch.object(objects.Instance, 'save', fail_for_the_shape):
            self.restart_host('a')
        self.assertIn('Cannot save the shape', self.log)
        self.assertEqual('ACTIVE', self.settled(self.server)['status'])


class LostClaimTest(bursts.TestCase):
    def failed_builds(self, first, second):
        """What a host counts when two builds race, and the second loses."""
        gpu = fakelibvirt.HostPCIDevicesInfo(
            num_pci=1, num_pfs=0, num_vfs=0, numa_node=0
        )
        self.add_host('rome', base.rome(sockets=1).but(pci=gpu))
        self.flags(avoid_races=False, group='epyc')
        release = self.hold_builds()
        winner, loser = self.create(first), self.create(second)

        def in_turn(held):
            yield held[0]
            self.settled(winner)
            yield held[1]

        release(in_turn)
        self.assertEqual(['rome', 'ERROR'], self.outcomes([winner, loser]))
        self.assertIn('Failed to claim', self.log)
        self.wait_for(lambda: not self.providers(loser), 'its allocation')
        return self.stats('rome')['failed_builds']

    def test_a_lost_race_for_cpus_is_excused(self):
        self.assertEqual('0', self.failed_builds(self.ccx(18), self.ccx(2)))

    def test_a_plain_pinned_guest_is_excused_too(self):
        plain = self.flavor(2, base.PINNED)
        self.assertEqual('0', self.failed_builds(self.ccx(18), plain))

    def test_a_lost_race_for_pages_is_excused(self):
        flavor = self.flavor(2, base.l3('ccx') | base.HUGE, 9 * base.GIB)
        self.assertEqual('0', self.failed_builds(flavor, flavor))

    def test_a_missing_device_is_not(self):
        flavor = self.ccx(2, **{'pci_passthrough:alias': 'gpu:1'})
        self.assertEqual('1', self.failed_builds(flavor, flavor))
