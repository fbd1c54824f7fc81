# SPDX-License-Identifier: Apache-2.0
"""The commands that ``backout check`` and ``audit`` print, on real Nova."""

import datetime
import io
import json

import fixtures
from nova import objects
from nova.cmd import manage
from nova.compute import rpcapi
from nova.conductor import api as conductor_api
import nova.conf
from nova.scheduler import utils as scheduler_utils
from oslo_utils import timeutils

from nova_epyc.core.flavor import traits
from nova_epyc.core.guest.assignment import LOST_AFTER_SECONDS
from nova_epyc.toolkit.cloud import snapshot
from nova_epyc.toolkit.cloud.collect import collector
from tests.functional import base
from tests.functional import test_cli
from tests.unit.cli import test_backout

CONF = nova.conf.CONF


class TestCase(test_cli.TestCase):
    def follow(self, fix, **variables):
        """Do to the cloud what a line of shell would do."""
        for argv in test_backout.commands(fix, **variables):
            match argv:
                case ['openstack', 'flavor', *rest]:
                    self._flavor_command(*rest)
                case ['openstack', 'server', *rest]:
                    self._server_command(*rest)
                case ['openstack', 'resource', 'provider', *rest]:
                    self._provider_command(*rest)
                case ['ssh', '-n', host, remote]:
                    edit, restart = test_backout.commands(remote)
                    self.assertEqual('compute_driver', edit[-2])
                    self.assertEqual('nova-compute', restart[-1])
                    self.restart_host(host, driver=edit[-1])
                case ['crudini', '--set', _, group, name, text]:
                    self.flags(**{name: text.split(',')}, group=group)
                case ['sed', '-i', script, _]:
                    self._sed(script)
                case ['systemctl', 'restart', 'nova-scheduler']:
                    self.scheduler.stop()
                    self.scheduler = self.start_service('scheduler')
                case ['nova-manage', _, 'heal_allocations', _, uuid]:
                    with fixtures.MonkeyPatch('sys.stdout', io.StringIO()):
                        status = manage.PlacementCommands().heal_allocations(
                            instance_uuid=uuid
                        )
                    self.assertEqual(0, status)
                case _:
                    self.fail(f'unknown command {argv}')

    def _sed(self, script):
        lines = [
            f'available_filters = {path}'
            for path in CONF.filter_scheduler.available_filters
        ]
        kept = test_backout.run(['sed', script], input='\n'.join(lines))
        paths = [line.split()[-1] for line in kept.splitlines()]
        self.flags(available_filters=paths, group='filter_scheduler')

    def _flavor_command(self, *argv):
        match argv:
            case ['delete', flavor]:
                self.api.delete_flavor(flavor)
            case ['set', *options, flavor]:
                specs = dict(each.split('=')[1:] for each in options)
                self.api.post_extra_spec(flavor, {'extra_specs': specs})
            case _:
                self.fail(f'unknown command {argv}')

    def _server_command(self, *argv):
        server = {'id': argv[-1]}
        match argv[:-1]:
            case ['resize', '--wait', option]:
                self.resize(server, option.removeprefix('--flavor='))
            case ['resize', 'confirm']:
                self.finish_resize(server, 'confirmResize')
            case ['unshelve', '--wait']:
                self.act(server, 'unshelve')
            case ['reboot', '--hard', '--wait']:
                self.act(server, 'reboot', {'type': 'HARD'})
            case ['set', '--state', state]:
                self.act(server, 'os-resetState', {'state': state})
            case ['delete']:
                self.delete(server)
            case _:
                self.fail(f'unknown command {argv}')

    def _provider_command(self, *argv):
        match argv:
            case ['trait', 'set', *options, provider]:
                names = [each.removeprefix('--trait=') for each in options]
                self._set_provider_traits(provider, names)
            case ['allocation', 'delete', consumer]:
                answer = self.placement.delete(f'/allocations/{consumer}')
                self.assertEqual(204, answer.status)
            case _:
                self.fail(f'unknown command {argv}')


class WayOutTest(TestCase):
    def check(self, *options):
        status, out, err = self.cli('backout', 'check', '-fjson', *options)
        rows = json.loads(out)
        self.assertEqual(int(bool(rows)), status, err)
        return rows

    def test_following_the_commands_leaves_nothing_in_the_way(self):
        self.add_host('a', base.rome().but(sev=('sev',)))
        provider = self.compute_rp_uuids['a']
        self._create_trait('CUSTOM_EPYC_RACK_7')
        before = [*self._get_provider_traits(provider), 'CUSTOM_EPYC_RACK_7']
        self._set_provider_traits(provider, before)

        # As an earlier release, or Ansible, leaves it.
        sev = self.flavor(1, {'hw:sev': 'true'})
        self.api.api_delete(f'/flavors/{sev}/os-extra_specs/hw:mem_encryption')
        twin = self.flavor(4, base.PINNED)
        ccx = self.flavor(4, base.l3('ccx'))
        rome = self.flavor(1, {'trait:CUSTOM_EPYC_ROME': 'required'})
        plain = self.active(self.flavor(1, {}))
        owner, shelved, picky = map(self.active, (ccx, ccx, rome))
        self.act(shelved, 'shelve')
        homed = self.active(self.flavor(2, {'hw:l3_affinity': 'true'}))
        marked = self.check(*self.domain_options('a'))

        rows = self.check()
        saved = self.snapshot('--names')
        self.assertEqual(rows, self.check('--snapshot', saved))
        self.assertEqual(
            [
                ('flavor-needs-driver', None),
                ('flavor-needs-trait', None),
                ('flavor-unencrypted', None),
                ('guest-needs-driver', owner['id']),
                ('guest-needs-driver', shelved['id']),
                ('guest-needs-trait', picky['id']),
                ('host-driver', None),
                ('floating-pins', homed['id']),
                ('host-traits', None),
                ('scheduler', None),
            ],
            [(row['code'], row['guest']) for row in rows],
        )
        self.assertEqual([row for row in rows if row['host']], marked)

        for row in rows:
            self.follow(row['fix'])
            if row['code'] == 'host-driver':
                # Now libvirt alone knows of the pins.
                left = self.check(*self.domain_options('a'))
                self.assertEqual(rows[7:9], left)
        self.assertEqual([], self.check())
        self.assertEqual([], self.check(*self.domain_options('a')))
        self.assertEqual([], self.codes(*self.domain_options('a')))

        self.assertEqual(
            set(before) - traits.ALL, set(self._get_provider_traits(provider))
        )
        options = CONF.filter_scheduler
        self.assertIn('NUMATopologyFilter', options.enabled_filters)
        self.assertNotIn(
            'epyc', str([*options.available_filters, *options.weight_classes])
        )
        for server in plain, owner, shelved, picky, homed:
            self.assertEqual('ACTIVE', self.settled(server)['status'])
        self.assertEqual(twin, self.instance(owner).flavor.flavorid)
        self.assertFalse(self.domain(homed).has('cputune/vcpupin'))

        # Without the package, nothing expands hw:sev at boot.
        self._patch('nova_epyc.seams.encryption.expanded', lambda f: f)
        uefi = self.image(hw_firmware_type='uefi', hw_machine_type='q35')
        self.assertTrue(
            self.domain(self.active(sev, uefi)).has('launchSecurity')
        )

    def test_cells_that_a_stock_host_would_record_wrongly(self):
        self.add_host('a', base.rome())
        uneven = {
            'hw_numa_nodes': '2',
            'hw_numa_cpus.0': '0-1',
            'hw_numa_cpus.1': '2-5',
            'hw_numa_mem.0': '256',
            'hw_numa_mem.1': '768',
        }
        by_image = self.active(
            self.flavor(6, base.l3('core')), self.image(**uneven)
        )
        wide = self.active(self.flavor(32, base.l3('core', numa_max_nodes=2)))
        self.assertEqual([], self.codes(*self.domain_options('a')))

        cloud = snapshot.loads(self.snapshot().read_bytes())
        [(_, guest)] = cloud.server(by_image['id'])
        self.assertLessEqual(set(uneven.items()), set(guest.image))
        [(_, guest)] = cloud.server(wide['id'])
        self.assertEqual('', guest.flavor.extra_specs['epyc:numa_nodes'])
        self.assertEqual(
            ['guest-needs-driver'] * 2,
            [row['code'] for row in self.check() if row['guest']],
        )

        # As an earlier release recorded it.
        instance = self.instance(wide)
        instance.flavor.extra_specs = base.l3('core', numa_max_nodes='2')
        instance.save()
        found = {row['guest']: row for row in self.check()}
        self.assertEqual('guest-cells', found[wide['id']]['code'])

        # What a stock host makes of it in a live migration.
        instance = self.instance(wide)
        right = instance.numa_topology.obj_clone()
        instance.numa_topology = objects.InstanceNUMATopology(
            cells=right.obj_clone().cells[:1]
        )
        instance.save()
        self.assertIn('cells-differ', self.codes(*self.domain_options('a')))
        instance.numa_topology = right
        instance.save()

        self.follow(found[wide['id']]['fix'], FLAVOR=self.flavor(2, {}))
        self.assertNotIn(wide['id'], [row['guest'] for row in self.check()])


class LostTest(TestCase):
    def lose(self, api, name, start):
        """Call ``start``, and drop the message that Nova then sends."""
        with fixtures.MockPatchObject(api, name) as dropped:
            server = start()
            self.wait_for(lambda: dropped.mock.called, 'the message')
        return server

    def later(self, seconds):
        """The findings of an audit at a later time."""
        now = timeutils.utcnow() + datetime.timedelta(seconds=seconds)
        # For the collector alone: a service would save a future heartbeat.
        with fixtures.MockPatchObject(collector, 'timeutils') as clock:
            clock.mock.utcnow.return_value = now
            path = self.snapshot()
        return json.loads(self.cli('audit', '-fjson', '--snapshot', path).out)

    def holders(self):
        """The consumers of each host."""
        return {
            name: set(
                self.placement.get(
                    f'/resource_providers/{uuid}/allocations'
                ).body['allocations']
            )
            for name, uuid in self.compute_rp_uuids.items()
        }

    def assert_named_and_mended(self, server, operation, host):
        self.assertEqual([], self.later(LOST_AFTER_SECONDS - 600))
        [row] = self.later(LOST_AFTER_SECONDS + 1)
        self.assertEqual(
            ['lost-allocation', server['id'], host],
            [row[key] for key in ('code', 'guest', 'host')],
        )
        self.assertIn(f'its {operation} of ', row['message'])
        self.follow(row['fix'])
        self.assertEqual([], self.later(LOST_AFTER_SECONDS + 1))

    def test_builds(self):
        self.add_host('a', base.rome())
        flavor = self.flavor(2, base.l3('ccx'))
        build = rpcapi.ComputeAPI, 'build_and_run_instance'
        old = self.lose(*build, lambda: self.create(flavor))
        self.assert_named_and_mended(old, 'build', 'a')

        # The conductor died once the scheduler had answered.
        schedule = conductor_api.ComputeTaskAPI, 'schedule_and_build_instances'
        old = self.lose(*schedule, lambda: self.create(flavor))
        self.assertEqual([], self.later(LOST_AFTER_SECONDS + 1))
        spec = objects.RequestSpec.get_by_instance_uuid(self.ctxt, old['id'])
        held = {self.compute_rp_uuids['a']: {'resources': {'PCPU': 2}}}
        self.assertTrue(
            scheduler_utils.claim_resources(
                self.ctxt,
                self.scheduler.manager.placement_client,
                spec,
                old['id'],
                {'allocations': held},
                '1.28',
            )
        )
        self.assert_named_and_mended(old, 'build', 'a')
        self.assertEqual({'a': set()}, self.holders())

    def test_moves(self):
        self.flags(allow_resize_to_same_host=False)
        self.add_host('a', base.rome())
        self.add_host('b', base.rome())
        server = self.active(self.flavor(2, {}), host='a')

        def lose(cast, action, body):
            def start():
                self.api.post_server_action(server['id'], {action: body})

            self.lose(rpcapi.ComputeAPI, cast, start)

        def force_down(down):
            [service] = self.api.get_services(host='a', binary='nova-compute')
            self.api.put_service(service['id'], {'forced_down': down})

        at_home = {'a': {server['id']}, 'b': set()}
        lose('prep_resize', 'migrate', {'host': 'b'})
        self.assert_named_and_mended(server, 'resize', 'b')
        self.assertEqual(at_home, self.holders())

        live = {'host': None, 'block_migration': 'auto'}
        lose('live_migration', 'os-migrateLive', live)
        self.assert_named_and_mended(server, 'live migration', 'b')
        self.assertEqual(at_home, self.holders())

        force_down(True)
        lose('rebuild_instance', 'evacuate', {})
        self.assert_named_and_mended(server, 'evacuation', 'b')
        self.assertEqual(at_home, self.holders())
        force_down(False)

        self.act(server, 'shelve')
        lose('unshelve_instance', 'unshelve', {'host': 'b'})
        self.assert_named_and_mended(server, 'unshelve', 'b')
        self.assertEqual({'a': set(), 'b': set()}, self.holders())
