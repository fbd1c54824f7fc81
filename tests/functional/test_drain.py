# SPDX-License-Identifier: Apache-2.0
"""``drain --apply`` in a cloud that puts obstacles in its way."""

import json
import os
import random

import fixtures
from nova import exception

from nova_epyc.testing import machine
from nova_epyc.toolkit import progress
from tests.functional import base
from tests.functional import test_apply

SEEDS = range(int(os.environ.get('NOVA_EPYC_DRAINS', 2)))
DRAIN = 'drain', 'a', *test_apply.APPLY, '--yes'


class TestCase(test_apply.TestCase):
    # As in production, Nova answers before it has asked the scheduler.
    CAST_AS_CALL = False

    def start(self, names):
        for name in names:
            self.add_host(name, test_apply.small())
        self.core = self.flavor(2, base.l3('core'))

    def breaking(self, host, method, error):
        """Return a fixture under which a method of a host's driver fails."""

        def fail(*args, **kwargs):
            raise error

        return fixtures.MockPatchObject(
            self.computes[host].driver, method, fail
        )

    def refusing(self, host):
        error = exception.MigrationPreCheckError(reason=f'{host} says no')
        return self.breaking(host, 'check_can_live_migrate_destination', error)

    def aborting(self, host):
        error = exception.MigrationError(reason=f'{host} has no network')
        return self.breaking(host, 'pre_live_migration', error)

    def tries(self, *options, status=0):
        rows = self.rows(*DRAIN, *options, status=status)
        return [(r['destination'], r['result'] == 'done') for r in rows], rows


class RefusalTest(TestCase):
    def test_the_next_host_is_tried_and_a_bad_one_is_left(self):
        self.start('abc')
        servers = [self.active(self.core, host='a') for _ in range(2)]
        self.useFixture(self.refusing('b'))
        tries, rows = self.tries()
        self.assertEqual([('b', False), ('c', True), ('c', True)], tries)
        self.assertIn('b says no', rows[0]['result'])
        self.assertEqual(['c', 'c'], self.hosts_of(*servers))

    def test_the_scheduler_is_last_and_never_breaks_avoid(self):
        self.start('abc')
        server = self.active(self.core, host='a')
        self.useFixture(self.aborting('b'))
        _, out, err = self.cli(*DRAIN, '--avoid=c')
        self.assertIn('0 moves made, 1 failed', out)
        self.assertIn('b has no network', out)
        self.assertIn('it could choose c, which is not disabled', err)

        # The plan sees no host, but the conductor is set to skip a check.
        self.disable('b')
        self.hypervisors['c'].fakeVersion = 9_000_000
        self.audit_hosts()
        self.assertIn('0 can move live', self.text('drain', 'a'))
        self._patch(
            'nova.conductor.tasks.live_migrate.LiveMigrationTask.'
            '_check_compatible_with_source_hypervisor',
            lambda *_: None,
        )
        self.assertEqual([('c', True)], self.tries('--avoid=b')[0])
        self.assertEqual(['c'], self.hosts_of(server))

    def test_a_busy_guest_goes_last(self):
        self.start('ab')
        busy = self.active(self.flavor(8, base.l3('ccd')), host='a')
        idle = self.active(self.core, host='a')

        def set_task(task):
            instance = self.instance(busy)
            instance.task_state = task
            instance.save()

        set_task('image_uploading')
        options = '--exclude', idle['id'], '--timeout=1', '-c', 'guest'
        _, _, err = self.cli(*DRAIN, *options)
        self.assertRegex(err, 'Stopped: .* busy with image_uploading')

        def upload_ends(screen, status):
            if 'image_uploading' in status:
                set_task(None)

        self.patch(progress.Progress, 'status', upload_ends)
        self.assertEqual(
            [(idle['id'], 'done'), (busy['id'], 'done')],
            [(row['guest'], row['result']) for row in self.rows(*DRAIN)],
        )

    def test_soft_groups_and_isolated_aggregates(self):
        self.start('abcde')
        self.flags(enable_isolated_aggregate_filtering=True, group='scheduler')
        self.aggregate('own', 'c', **{'trait:CUSTOM_OWN': 'required'})
        group = self.api.post_server_groups(
            {'name': 'g', 'policy': 'soft-anti-affinity'}
        )
        members = [
            self.active(self.core, host=host, group=group['id'])
            for host in 'aab'
        ]
        self.assertEqual([('d', True), ('e', True)], self.tries()[0])
        self.assertCountEqual('bde', self.hosts_of(*members))

    def test_stock_hosts_with_a_given_topology(self):
        stock = test_apply.small().but(driver=machine.STOCK_DRIVER)
        self.add_host('a', stock)
        self.add_host('b', stock)
        self.active(self.flavor(4, base.PINNED), host='a')
        capabilities = self.file(self.hypervisors['a'].getCapabilities())
        topology = f'--topology=*={capabilities}'
        self.assertEqual([], self.rows('defragment', topology))
        tries, [row] = self.tries(topology)
        self.assertEqual([('b', True)], tries)
        self.assertTrue(row['l3_domains_before'])
        self.assertIn('Nova chooses its CPUs', row['alignment_loss'])


class RandomCloudTest(TestCase):
    """The control is a live migration of each guest, with no host named."""

    def obstacle(self, dice, host):
        kind = dice.choice(('old', 'refusing', 'aborting', 'full', 'full', ''))
        if kind == 'old':
            return fixtures.MockPatchObject(
                self.hypervisors[host], 'fakeVersion', 9_000_000
            )
        if kind == 'full':
            for _ in range(dice.randint(1, 3)):
                self.active(self.flavors[0], host=host)
        elif kind:
            return getattr(self, kind)(host)
        return fixtures.Fixture()

    def guests(self, dice):
        policy = dice.choice(('anti-affinity', 'soft-affinity'))
        group = self.api.post_server_groups({'name': 'g', 'policy': policy})
        for number in range(dice.randint(3, 4)):
            server = self.active(
                dice.choice(self.flavors),
                host='a',
                group=None if number else group['id'],
            )
            action = dice.choice((None, None, 'lock', 'pause'))
            yield self.act(server, action) if action else server

    def drain(self, seed, empty):
        """Build a seed's cloud, and try to empty host a. Say if it is."""
        dice = random.Random(seed)
        servers = list(self.guests(dice))
        with fixtures.CompoundFixture([self.obstacle(dice, h) for h in 'bcd']):
            self.audit_hosts()
            empty(servers)
            emptied = 'a' not in self.hosts_of(*servers)
        self.assert_promises_through_audit()
        self.delete(*self.api.get_servers(False))
        self.audit_hosts()
        return emptied

    def test_drain_empties_what_nova_alone_empties(self):
        self.start('abcd')
        self.flavors = [
            self.flavor(8, base.l3('ccd')),
            self.flavor(6, base.l3('auto')),
            self.flavor(4, base.PINNED),
            self.flavor(2, {}),
        ]
        rows = []

        def ours(servers):
            rows.extend(json.loads(self.cli(*DRAIN, '-f=json').out))

        def novas(servers):
            for server in servers:
                self.live_migrate(server)

        emptied = 0
        for seed in SEEDS:
            if self.drain(seed, ours):
                emptied += 1
            else:
                self.assertFalse(self.drain(seed, novas), f'seed {seed}')
        self.assertTrue(emptied)
        self.assertTrue([row for row in rows if row['result'] != 'done'])
