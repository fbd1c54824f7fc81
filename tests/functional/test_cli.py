# SPDX-License-Identifier: Apache-2.0
"""The command line's answers, against what Nova then does."""

import contextlib
import json
import threading

from lxml import etree
from nova import objects
from nova.scheduler import utils as scheduler_utils
from oslo_db import exception as db_exception
import sqlalchemy

from nova_epyc.cmd import clouds
from nova_epyc.testing import machine
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud.collect import collector
from nova_epyc.toolkit.cloud.collect import database
from tests.functional import base
from tests.unit.cli import shell


class TestCase(shell.Mixin, base.TestCase):
    def snapshot(self, *options, status=0):
        path = self.folder() / 'cloud.json'
        self.text('snapshot', path, *options, status=status)
        return path

    def aggregate(self, name, host, **metadata):
        made = self.api.post_aggregate({'aggregate': {'name': name}})
        self.api.add_host_to_aggregate(made['id'], host)
        if metadata:
            self.api.api_post(
                f'/os-aggregates/{made["id"]}/action',
                {'set_metadata': {'metadata': metadata}},
            )

    @contextlib.contextmanager
    def only_reading(self):
        """Check that a block sends the databases nothing but SELECT."""
        verbs, ours = set(), threading.get_ident()

        def record(connection, cursor, statement, *_):
            # Nova's own threads write meanwhile.
            if threading.get_ident() == ours:
                verbs.add(statement.split()[0].upper())

        event = sqlalchemy.engine.Engine, 'before_cursor_execute', record
        sqlalchemy.event.listen(*event)
        try:
            yield
        finally:
            sqlalchemy.event.remove(*event)
        self.assertEqual({'SELECT'}, verbs - {'BEGIN', 'PRAGMA'})

    def fits(self, flavor):
        [row] = self.rows('capacity', '--scope=cloud', '--flavor', flavor)
        [count] = [v for key, v in row.items() if key.startswith('fits:')]
        return count

    def codes(self, *argv):
        status, out, _ = self.cli('audit', '-f', 'json', *argv)
        found = sorted({row['code'] for row in json.loads(out)})
        self.assertEqual(int(bool(found)), status)
        return found

    def domain_options(self, host, edit=lambda xml: xml):
        files = [
            self.file(edit(xml))
            for xml in self.hypervisors[host].domains().values()
        ]
        return ['--host', host, *(f'--domain-xml={path}' for path in files)]


class CapacityTest(TestCase):
    def assert_boots(self, expected, flavor):
        self.assertEqual(expected, self.fits(flavor))
        for _ in range(expected):
            self.active(flavor)
        self.assertEqual(0, self.fits(flavor))
        self.text('explain', flavor, status=1)
        self.refused(flavor)

    def leave(self, resource, amount):
        """Reserve all but so much of it in Placement, on every host."""
        for provider in self._get_all_providers():
            path = f'/resource_providers/{provider["uuid"]}/inventories'
            body = self.placement.get(path).body
            inventory = body['inventories'].get(resource)
            if inventory and inventory['total'] > amount:
                inventory['reserved'] = inventory['total'] - amount
                self.assertEqual(200, self.placement.put(path, body).status)

    def test_cpus_and_pages_bound_the_count(self):
        self.add_host('rome', base.rome())
        self.add_host('stock', base.rome().but(driver=machine.STOCK_DRIVER))
        self.add_host('off', base.rome())
        self.disable('off')
        self.active(self.flavor(6, base.l3('ccx')))
        self.active(self.flavor(2, base.l3('core')))
        [row] = [r for r in self.rows('capacity') if r['name'] == 'rome']
        self.assertEqual(
            [2, 8, 2, 6, 32, 4, 16],
            [
                row[key]
                for key in (
                    'guests',
                    'pinned',
                    'fenced',
                    'stranded',
                    'free',
                    'free_ccxs',
                    'free_1g_pages',
                )
            ],
        )
        paged = {**base.l3('ccx'), **base.HUGE}
        self.assert_boots(2, self.flavor(8, paged, 5 * base.GIB))
        self.assert_boots(2, self.flavor(8, base.l3('ccx')))
        self.assert_boots(1, self.flavor(4, base.l3('auto')))

    def test_two_cells_and_plain_flavors(self):
        self.add_host('rome', base.rome())
        self.assert_boots(1, self.flavor(20, base.l3('ccx', numa_nodes=2)))
        self.assert_boots(2, self.flavor(5, base.PINNED))
        self.assert_boots(2, self.flavor(1, {}, 24 * base.GIB))

    def test_placement_and_traits_bound_the_count(self):
        self.add_host('rome', base.rome())
        self.add_host('milan', base.milan())
        self.leave('DISK_GB', 2)
        specs = {**base.l3('ccx'), 'trait:CUSTOM_EPYC_ROME': 'required'}
        flavor = self.flavor(8, specs)
        self.assert_boots(2, flavor)
        self.assertEqual(
            [('rome', 'resources'), ('milan', 'trait')],
            [
                (row['host'], row['code'])
                for row in self.rows('explain', flavor, status=1)
            ],
        )

    def test_a_host_with_no_memory_left_is_still_read(self):
        self.add_host('rome', base.rome())
        self.active(self.flavor(1, {}, 64 * base.GIB - 512))
        [host] = json.loads(self.snapshot().read_text())['hosts']
        memory = host['providers'][0]['inventories']['MEMORY_MB']
        self.assertEqual([65024, 65024], [memory['capacity'], memory['used']])
        self.assertIn('CUSTOM_EPYC_ROME', host['providers'][0]['traits'])

    def test_encryption_slots_bound_the_count(self):
        self.add_host('sev', base.rome().but(sev=('sev',)))
        self.add_host('plain', base.rome())
        self.leave('MEM_ENCRYPTION_CONTEXT', 1)
        self.plain_image = self.image(
            hw_firmware_type='uefi', hw_machine_type='q35'
        )
        self.assert_boots(1, self.flavor(2, base.l3('core', sev='true')))

    def test_needs_are_what_nova_asks_of_placement(self):
        for specs in (
            {},
            {'resources:CUSTOM_A': '2', 'resources:DISK_GB': '0'},
            {'resources:PCPU': '4', 'trait:CUSTOM_B': 'forbidden'},
            {**base.PINNED, 'hw:emulator_threads_policy': 'isolate'},
            {**base.PINNED, 'hw:cpu_thread_policy': 'isolate'},
            {**base.PINNED, 'hw:cpu_thread_policy': 'require'},
            {'hw:cpu_policy': 'mixed', 'hw:cpu_dedicated_mask': '1-3'},
        ):
            flavor = inventory.Flavor('f', 4, 2048, specs, 10, 3)
            needs = flavor.request().needs
            spec = objects.RequestSpec(
                flavor=objects.Flavor(
                    vcpus=4,
                    memory_mb=2048,
                    root_gb=10,
                    ephemeral_gb=2,
                    swap=512,
                    extra_specs=specs,
                ),
                is_bfv=False,
            )
            asked = scheduler_utils.ResourceRequest.from_request_spec(spec)
            group = asked.get_request_group(None)
            self.assertEqual(
                (
                    group.resources,
                    group.required_traits,
                    group.forbidden_traits,
                ),
                (dict(needs.amounts), *needs[1:3]),
            )


class AggregateTest(TestCase):
    ADDITIONAL_FILTERS = ['AggregateInstanceExtraSpecsFilter']

    def test_metadata_bars_hosts_and_stays_out_of_the_snapshot(self):
        self.add_host('in', base.rome())
        self.add_host('out', base.rome())
        self.aggregate('hpc', 'in', tier='hunter2')
        specs = {'aggregate_instance_extra_specs:tier': 'hunter2'}
        flavor = self.flavor(8, {**base.l3('ccx'), **specs})
        server = self.active(
            flavor,
            name='hunter2',
            metadata={'password': 'hunter2'},
            user_data='aHVudGVyMg==',
        )
        self.assertEqual('in', base.host_of(server))
        path = self.snapshot()
        self.assertEqual(0o600, path.stat().st_mode & 0o777)
        for secret in 'hunter2', 'aHVudGVyMg', '://':
            self.assertNotIn(secret, path.read_text())
        self.assertEqual(
            [('in', 'fits'), ('out', 'aggregate')],
            [
                (row['host'], row['code'])
                for row in self.rows('explain', flavor, '--snapshot', path)
            ],
        )


class IsolatedAggregateTest(TestCase):
    def test_nova_agrees(self):
        self.add_host('in', base.rome())
        self.add_host('out', base.rome())
        self.disable('out')
        key = 'trait:CUSTOM_EPYC_L3_PINNING'
        self.aggregate('isolated', 'in', **{key: 'required'})
        plain = self.flavor(8, base.l3('ccx'))
        self.assertEqual(6, self.fits(plain))

        self.flags(enable_isolated_aggregate_filtering=True, group='scheduler')
        self.assertEqual(0, self.fits(plain))
        rows = self.rows('explain', plain, status=1)
        self.assertEqual(
            ['aggregate', 'unavailable'], [r['code'] for r in rows]
        )
        self.refused(plain)
        asking = self.flavor(8, {**base.l3('ccx'), key: 'required'})
        self.assertEqual(6, self.fits(asking))
        self.active(asking)

        self.flags(image_metadata_prefilter=True, group='scheduler')
        self.assertIn(
            'does not follow image_metadata_prefilter\n',
            self.cli('explain', asking).err,
        )


class ReadHostsTest(TestCase):
    def test_some_hosts_read_as_in_the_whole_cloud(self):
        for name in 'abc':
            self.add_host(name, base.rome())
        self.aggregate('rack', 'b', availability_zone='nova')
        group = self.api.post_server_groups(
            {'name': 'apart', 'policy': 'soft-anti-affinity'}
        )
        flavor = self.flavor(6, base.l3('ccx'))
        server = self.active(flavor, host='a', name='db', group=group['id'])
        before = collector.read()
        self.active(flavor, host='c')
        self.move(server, 'migrate', {'host': 'b'})
        self.api.post_server_action(server['id'], {'lock': None})

        now = collector.read()
        for name, move in ('a', 'out'), ('b', 'in'):
            again = clouds.read_hosts(before, [name])
            self.assertEqual(now.host(name), again.host(name))
            self.assertIs(before.host('c'), again.host('c'))
            [guest] = again.host(name).guests
            self.assertEqual(
                ('db', True, move, 'soft-anti-affinity'),
                (guest.name, guest.locked, guest.move, guest.group.policy),
            )
        self.assertEqual(['b'], [host.name for host in now.hosts_in('rack')])


class CellsTest(TestCase):
    NUMBER_OF_CELLS = 2

    def test_every_cell_is_read_and_none_is_written(self):
        self.add_host('one', base.rome(), 'cell1')
        self.add_host('two', base.rome(), 'cell2')
        flavor = self.flavor(6, base.l3('ccx'))
        for host in 'one', 'two':
            self.active(flavor, host=host)
        with self.only_reading():
            path = self.snapshot()

        rows = self.rows('capacity', '--snapshot', path)
        self.assertEqual(rows, self.rows('capacity'))
        self.assertEqual(
            [
                ('host', 1, 2),
                ('host', 1, 2),
                ('project', 2, 4),
                ('cloud', 2, 4),
            ],
            [(row['scope'], row['guests'], row['fenced']) for row in rows],
        )
        [step] = self.rows('drain', 'one', status=1)
        self.assertIn('no other host is in its cell', step['reason'])

    def test_a_cell_that_is_down_is_named(self):
        self.add_host('one', base.rome(), 'cell1')
        self.add_host('two', base.rome(), 'cell2')
        read = database.cell

        def cell(context, hosts):
            if context.cell_uuid == self.cell_mappings['cell2'].uuid:
                raise db_exception.DBConnectionError('no route to host')
            return read(context, hosts)

        self._patch('nova_epyc.toolkit.cloud.collect.database.cell', cell)
        path = self.snapshot(status=1)
        _, out, err = self.cli('capacity', '--snapshot', path)
        self.assertIn('one', out)
        self.assertIn('lacks cell cell2', err)
        self.assertEqual(['unreachable-cell'], self.codes('--snapshot', path))


class DrainTest(TestCase):
    def test_nova_agrees_with_the_plan(self):
        self.add_host('milan', base.milan())
        self.add_host('rome', base.rome())
        model = {'epyc_cpu_model': 'EPYC-Rome'}
        small, wide, huge = (
            self.active(
                self.flavor(vcpus, base.l3('ccx', **model)), host='milan'
            )
            for vcpus in (8, 16, 32)
        )
        steps = {s['guest']: s for s in self.rows('drain', 'milan', status=1)}
        self.assertEqual(
            [('live', 'rome'), ('cold', 'rome'), ('none', None)],
            [
                (steps[each['id']]['method'], steps[each['id']]['destination'])
                for each in (small, wide, huge)
            ],
        )
        self.assertIn('running shape', steps[wide['id']]['reason'])
        self.assertEqual(
            [], self.api.api_get('/os-migrations').body['migrations']
        )

        self.assertEqual('completed', self.live_migrate(small)[1])
        self.assertEqual('error', self.live_migrate(wide)[1])
        self.assertEqual('finished', self.move(wide, 'migrate')[1])
        self.assertEqual('error', self.move(huge, 'migrate')[1])

    def test_anti_affinity_is_kept(self):
        self.add_host('a', base.rome())
        self.add_host('b', base.rome())
        group = self.api.post_server_groups(
            {'name': 'apart', 'policy': 'anti-affinity'}
        )
        for _ in range(2):
            self.boot(self.flavor(2, base.l3('core')), group=group['id'])
        [step] = self.rows('drain', 'a', status=1)
        self.assertIn('anti-affinity', step['reason'])


class AuditTest(TestCase):
    def test_edited_pins(self):
        self.add_host('rome', base.rome())
        specs = base.l3('ccx', emulator_threads_policy='isolate')
        owner = self.active(self.flavor(6, specs))
        other = self.active(self.flavor(2, base.PINNED))
        self.active(self.flavor(2, {}))
        self.assertEqual([], self.codes(*self.domain_options('rome')))

        def repin(server, cpu):
            def edit(xml):
                root = etree.XML(xml)
                if root.findtext('uuid') == server['id']:
                    root.find('cputune/vcpupin').set('cpuset', str(cpu))
                return etree.tostring(root)

            return self.codes(*self.domain_options('rome', edit))

        self.assertEqual(['pin-differs'], repin(owner, 0))
        fenced = min(self.instance(owner).numa_topology.cpuset_reserved)
        self.assertEqual(['pin-differs', 'shared-unit'], repin(other, fenced))

        record = self.instance(other)
        [cell] = record.numa_topology.cells
        cell.cpu_pinning = {**cell.cpu_pinning, 0: fenced}
        record.save()
        self.assertEqual(['shared-unit'], self.codes())

    def test_a_guest_forced_onto_a_stock_host(self):
        self.add_host('ours', base.rome())
        self.add_host('stock', base.rome().but(driver=machine.STOCK_DRIVER))
        server = self.active(self.flavor(8, base.l3('ccx')))
        service = self.api.get_services(host='ours', binary='nova-compute')[0]
        self.api.put_service(service['id'], {'forced_down': True})
        # The last microversion that can force.
        self.api.microversion = '2.67'
        self.move(server, 'evacuate', {'host': 'stock', 'force': True})
        [finding] = self.rows('audit', status=1)
        self.assertEqual(
            ['stock-host', 'stock', server['id']],
            [finding[key] for key in ('code', 'host', 'guest')],
        )

    def test_a_trait_left_without_a_map(self):
        self.add_host('rome', base.rome())
        self.assertEqual([], self.codes())
        self.restart_host('rome', driver=machine.STOCK_DRIVER)
        self.assertEqual(['trait-without-map'], self.codes())

    def test_moves_in_progress_are_no_finding(self):
        self.add_host('a', base.rome())
        server = self.active(self.flavor(6, base.l3('ccx')))
        self.resize(server, self.flavor(12, base.l3('ccx')))
        self.assertEqual([], self.codes(*self.domain_options('a')))
        [row] = self.rows('capacity', '--scope=project')
        self.assertEqual(
            [1, 18, 6], [row['guests'], row['pinned'], row['fenced']]
        )
        self.assertEqual('wait', self.rows('drain', 'a')[0]['method'])
        self.finish_resize(server, 'revertResize')

        self.add_host('b', base.rome())
        driver, during = self.computes['b'].driver, []

        # The domain now runs on b, and Nova's record still says a.
        def arrived(*args, **kwargs):
            during.append(self.cli('audit', *self.domain_options('b')))

        driver.post_live_migration_at_destination = arrived
        self.assertEqual('completed', self.live_migrate(server)[1])
        [audit] = during
        self.assertEqual(0, audit.status, audit)
        self.assertIn('1 guest in mid-move.\nChecked 1 domain', audit.out)
        self.assertIn('0 findings in 1 guest', self.text('audit'))


class PlanTest(TestCase):
    PATHS = (
        'cputune/vcpupin',
        'cputune/emulatorpin',
        'numatune/*',
        'memoryBacking//*',
        'cpu/topology',
        'cpu/feature',
        'cpu/numa//*',
        'devices/iommu//*',
    )

    def tuning(self, xml):
        root = etree.XML(xml)
        return {
            path: sorted(
                (e.tag, sorted(kv for kv in e.items() if kv[0] != 'memAccess'))
                for e in root.iterfind(path)
            )
            for path in self.PATHS
        }

    def test_the_xml_is_the_drivers(self):
        self.flags(cpu_mode='host-model', group='libvirt')
        self.add_host('rome', machine.named('2x7402', huge_pages=16))
        realtime = {'cpu_realtime': 'yes', 'cpu_realtime_mask': '^0'}
        mixed = {'cpu_policy': 'mixed', 'cpu_dedicated_mask': '1-3'}
        flavors = [
            (16, base.l3('ccx', numa_nodes=2, mem_page_size='1GB')),
            (4, base.l3('ccd', emulator_threads_policy='isolate')),
            (4, base.l3('core', **realtime)),
            (4, base.l3('ccx', **mixed)),
            (2, base.l3('auto', emulator_threads_policy='share')),
        ]
        options = [
            f'--flavor=vcpus={vcpus},ram=2G,'
            + ','.join(f'{key}={value}' for key, value in specs.items())
            for vcpus, specs in flavors
        ]
        rows = self.rows('plan', '2x7402', '--huge-pages=16', *options)
        for (vcpus, specs), row in zip(flavors, rows, strict=True):
            server = self.active(self.flavor(vcpus, specs, 2 * base.GIB))
            self.assertEqual(
                self.tuning(self.xml(server)), self.tuning(row['xml'])
            )
