# SPDX-License-Identifier: Apache-2.0
"""Packing never costs a boot that stock Nova would make."""

import itertools
import uuid

from nova.compute import resource_tracker
from nova.compute import rpcapi
from nova.scheduler.client import report
from nova.tests.fixtures import libvirt as fakelibvirt

from nova_epyc.scheduler.in_flight import guests
from tests.functional import base
from tests.functional import bursts

#: Hosts with so many free CCXs.
ONE = base.rome(sockets=1, kept='0-11,16-27')
THREE = base.rome(sockets=1)
SEVEN = base.rome(kept='0-3,32-35')


class NoBootLostTest(bursts.TestCase):
    def three_guests_and_two_hosts(self):
        self.add_host('old', THREE)
        servers = self.boot_many(self.ccx(2), 3)
        # Placement has room for all three here, but only one fits.
        self.add_host('tight', ONE)
        self.add_host('roomy', THREE)
        return servers

    def one_host_nearly_full(self):
        self.add_host('tight', THREE)
        self.active(self.ccx(16))
        self.add_host('roomy', THREE)

    def burst(self, cast, servers, action, body=None):
        """Act on each server in turn, before any of them has claimed."""
        release = self.hold(rpcapi.ComputeAPI, cast)
        for server in servers:
            self.api.post_server_action(server['id'], {action: body})
        release()
        return [self.settled(server) for server in servers]

    def assert_all_moved(self, servers):
        self.assertLessEqual(set(self.outcomes(servers)), {'tight', 'roomy'})
        self.assertNotIn('Failed to claim', self.log)

    def test_evacuations(self):
        servers = self.three_guests_and_two_hosts()
        self.kill('old')
        self.burst('rebuild_instance', servers, 'evacuate', {})
        self.assert_all_moved(servers)

    def test_unshelves(self):
        servers = self.three_guests_and_two_hosts()
        for server in servers:
            self.act(server, 'shelve')
        self.disable('old')
        self.burst('unshelve_instance', servers, 'unshelve')
        self.assert_all_moved(servers)

    def test_an_affinity_group_in_one_request(self):
        self.one_host_nearly_full()
        servers = self.members(self.group('affinity'), self.ccx(6), 3)
        self.assertEqual(['roomy'] * 3, self.outcomes(servers))

    def test_an_affinity_group_one_member_at_a_time(self):
        self.one_host_nearly_full()
        group, flavor = self.group('affinity'), self.ccx(6)
        for _ in range(3):
            member = self.members(group, flavor)
            self.assertEqual(['roomy'], self.outcomes(member))

    def test_a_cut_off_list_of_candidates(self):
        self.flags(max_placement_results=1, group='scheduler')
        for name in 'abc':
            self.add_host(name, THREE)
        flavor = self.ccx(6)
        servers = [self.boot(flavor) for _ in range(9)]
        self.assertEqual({*'abc'}, set(self.outcomes(servers)))
        for server in servers:
            [held] = self._get_allocations_by_server_uuid(
                server['id']
            ).values()
            self.assertEqual(6, held['resources'].get('PCPU'))

    def test_devices_beside_an_orphaned_consumer(self):
        gpus = fakelibvirt.HostPCIDevicesInfo(num_pci=2, num_pfs=0, num_vfs=0)
        self.add_host('rome', base.rome().but(pci=gpus))
        orphan = {
            'allocations': {
                self.compute_rp_uuids['rome']: {'resources': {'MEMORY_MB': 1}}
            },
            'project_id': 'gone',
            'user_id': 'gone',
        }
        self.placement.put(
            f'/allocations/{uuid.uuid4()}', orphan, version='1.12'
        )
        flavor = self.ccx(24, **{'pci_passthrough:alias': 'gpu:1'})
        self.assertEqual(
            ['rome'] * 2, self.outcomes(self.boot_many(flavor, 2))
        )


class InFlightTest(bursts.TestCase):
    """Each sort of move holds its place while it is in flight."""

    def setUp(self):
        super().setUp()
        self.flags(max_attempts=1, group='scheduler')
        self.add_host('old', THREE)
        self.small = self.ccx(2)

    def overtaken(self, server, action, body, api, name):
        """Boot a guest just before a move makes some call."""
        self.add_host('tight', ONE)
        self.disable('old')
        send, late = getattr(api, name), []

        def overtake(*args, **kwargs):
            self.patch(api, name, send)
            late.append(self.boot(self.small))
            return send(*args, **kwargs)

        self.patch(api, name, overtake)
        server, _ = self.move(server, action, body)
        self.assertEqual('tight', base.host_of(server))
        self.assertEqual('ERROR', late[0]['status'])
        self.assertNotIn('Failed to claim', self.log)

    def test_a_cold_migration(self):
        server = self.active(self.small)
        self.overtaken(
            server, 'migrate', None, rpcapi.ComputeAPI, 'prep_resize'
        )

    def test_a_resize_counts_with_its_new_flavor(self):
        self.overtaken(
            self.active(self.flavor(1, {})),
            'resize',
            {'flavorRef': self.small},
            rpcapi.ComputeAPI,
            'prep_resize',
        )

    def test_a_live_migration(self):
        self.overtaken(
            self.active(self.small),
            'os-migrateLive',
            {'host': None, 'block_migration': 'auto'},
            rpcapi.ComputeAPI,
            'check_can_live_migrate_destination',
        )

    def test_a_claim_that_the_host_has_not_yet_saved(self):
        self.overtaken(
            self.active(self.small),
            'migrate',
            None,
            resource_tracker.ResourceTracker,
            '_update_usage_from_migration',
        )

    def test_a_resize_on_the_same_host(self):
        server = self.active(self.small)
        release = self.hold(rpcapi.ComputeAPI, 'prep_resize')
        resize = {'resize': {'flavorRef': self.ccx(10)}}
        self.api.post_server_action(server['id'], resize)
        self.refused(self.small)
        release()
        self.assertEqual('VERIFY_RESIZE', self.settled(server)['status'])

    def test_a_guest_that_is_leaving_is_not_counted_twice(self):
        leaving = self.active(self.ccx(10))
        self.add_host('new', THREE)
        release = self.hold(rpcapi.ComputeAPI, 'prep_resize')
        self.api.post_server_action(
            leaving['id'], {'migrate': {'host': 'new'}}
        )
        self.active(self.small, host='old')
        release()
        self.assertEqual('new', base.host_of(self.settled(leaving)))

    def test_a_lost_move_or_build_stops_counting(self):
        server = self.active(self.small)
        self.add_host('tight', ONE)
        self.hold(rpcapi.ComputeAPI, 'prep_resize')
        self.hold_builds()
        self.api.post_server_action(
            server['id'], {'migrate': {'host': 'tight'}}
        )
        self.assertRegex(
            self.refused(self.small, host='tight'),
            '^No valid host .* The server needs enough free L3 domains',
        )
        self.patch(guests, 'LOST_AFTER_SECONDS', 0)
        for _ in range(2):
            late = self.create(self.small, host='tight')
            self.assertEqual({'tight'}, self.providers(late))

    def test_a_plain_pinned_guest_leaves_room_for_ours(self):
        self.add_host('tight', ONE)
        release = self.hold_builds()
        ours = self.create(self.small, host='tight')
        plain = self.create(self.flavor(2, base.PINNED), host='tight')
        release(reversed)
        self.assertEqual(['tight', 'ERROR'], self.outcomes([ours, plain]))

    def test_a_device_in_flight(self):
        for name, host in (('tight', THREE), ('roomy', SEVEN)):
            gpu = fakelibvirt.HostPCIDevicesInfo(
                num_pci=1, num_pfs=0, num_vfs=0, numa_node=0
            )
            self.add_host(name, host.but(pci=gpu))
        flavor = self.ccx(2, **{'pci_passthrough:alias': 'gpu:1'})
        release = self.hold_builds()
        servers = [self.create(flavor), self.create(flavor)]
        release()
        self.assertCountEqual(['tight', 'roomy'], self.outcomes(servers))

    def test_members_of_an_anti_affinity_group(self):
        self.add_host('other', SEVEN)
        group = self.group('anti-affinity')
        release = self.hold_builds()
        servers = [self.members(group, self.small)[0] for _ in range(2)]
        release()
        self.assertCountEqual(['old', 'other'], self.outcomes(servers))

    def test_a_host_that_a_member_may_revert_to(self):
        group = self.group('anti-affinity')
        [first] = self.members(group, self.ccx(16))
        self.assertEqual(['old'], self.outcomes([first]))
        self.add_host('other', SEVEN)
        # It has only whole CCDs, so packing prefers old's last CCX.
        self.add_host('third', base.rome(kept='0-7,32-39'))
        self.move(first, 'migrate', {'host': 'other'})
        # As with track_instance_changes off, or after the next periodic sync.
        self.scheduler.manager.host_manager._instance_info.clear()
        self.flags(max_attempts=1, group='scheduler')
        second = self.members(group, self.small)
        self.assertEqual(['third'], self.outcomes(second))

    def test_a_delete_and_an_arrival_do_not_cancel_out(self):
        # The filter sees one guest, and Placement then one other consumer.
        leaving = self.active(self.small)
        release = self.hold_builds()
        manager, servers = self.scheduler.manager, []
        sort = manager._get_sorted_hosts

        def swap(*args):
            hosts = sort(*args)
            del manager._get_sorted_hosts
            self.delete(leaving)
            servers.append(self.create(self.ccx(18)))
            return hosts

        manager._get_sorted_hosts = swap
        servers.append(self.create(self.small))
        release()
        self.assertEqual(['old', 'ERROR'], self.outcomes(servers))
        self.assertNotIn('Failed to claim', self.log)


class SecondTryTest(bursts.TestCase):
    def test_a_plain_pinned_guest_behind_a_host_full_of_fences(self):
        for name in 'ab':
            self.add_host(name, THREE)
        self.flags(max_placement_results=1, group='scheduler')
        # Nova's second query, for VCPU, could name the other host.
        self.flags(disable_fallback_pcpu_query=True, group='workarounds')
        plain, small = self.flavor(2, base.PINNED), self.ccx(2)
        probe = self.active(plain)
        self.delete(probe)
        for _ in range(3):
            self.active(small, host=base.host_of(probe))
        self.active(plain)
        self.assertIn('Scheduling again, with more candidates', self.log)

    def test_a_group_passes_over_a_host_that_lacks_something_else(self):
        self.add_host('no-disk', SEVEN)
        self.add_host('able', THREE)
        hog = self._create_flavor(vcpu=1, memory_mb=64, disk=9998, ephemeral=0)
        self.active(hog, host='no-disk')
        servers = self.members(self.group('affinity'), self.ccx(2), 3)
        self.assertEqual(['able'] * 3, self.outcomes(servers))
        for server in servers:
            self.assertEqual({'able'}, self.providers(server))

    def test_a_doubt_is_waited_out_while_claims_go_on(self):
        self.add_host('doubtful', base.rome())
        large, small = self.ccx(24), self.ccx(2)
        release = self.hold_builds()
        ahead = [self.create(each) for each in (large, small)]
        client = report.SchedulerReportClient
        ask = client.get_allocation_candidates
        tries = itertools.count(1)

        def in_turn(held):
            for cast, server in zip(held, ahead, strict=True):
                yield cast
                self.settled(server)

        def claim_before_the_second_try(*args):
            if next(tries) == 2:
                release(in_turn)
            return ask(*args)

        self.patch(
            client, 'get_allocation_candidates', claim_before_the_second_try
        )
        self.active(small)
        self.assertNotIn('Scheduling again, with the hosts that', self.log)

    def test_a_host_in_doubt_comes_last_but_is_not_refused(self):
        self.flags(max_attempts=1, group='scheduler')
        self.add_host('doubtful', base.rome())
        large, small = self.ccx(24), self.ccx(2)
        release = self.hold_builds()
        # Were the small ones to claim first, they would break both nodes.
        servers = [self.create(each) for each in (large, small, small)]
        self.assertIn('Scheduling again, with the hosts that', self.log)
        self.add_host('sure', SEVEN)
        servers.append(self.create(small))

        def in_turn(held):
            for cast, server in zip(held, servers, strict=True):
                yield cast
                self.settled(server)

        release(in_turn)
        self.assertEqual([*['doubtful'] * 3, 'sure'], self.outcomes(servers))
