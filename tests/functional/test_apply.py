# SPDX-License-Identifier: Apache-2.0
"""``drain`` and ``defragment`` with ``--apply``, through openstacksdk."""

import io
import json
import threading

import fixtures

from nova_epyc.testing import credentials
from nova_epyc.testing import hypervisor
from nova_epyc.testing import machine
from nova_epyc.toolkit.moving import compute_api
from nova_epyc.toolkit.readers import parts
from tests.functional import base
from tests.functional import test_cli

APPLY = '--apply', '--os-cloud=test'
PACKS = {'pack_unmarked_guests': True}


def small():
    """Two nodes, each with two dedicated CCDs of four cores."""
    part = parts.Part('milan', 3, 4)
    return machine.of_host(parts.synthetic(part, memory_gib=64))


class TestCase(test_cli.TestCase):
    def setUp(self):
        super().setUp()
        self.roles = credentials.provide(self)

    def hosts_of(self, *servers):
        return [base.host_of(self.settled(server)) for server in servers]

    def migrations(self):
        moves = self.api.api_get('/os-migrations').body['migrations']
        return [m['status'] for m in sorted(moves, key=lambda m: m['id'])]

    def answer(self, text):
        self._patch('sys.stdin', io.StringIO(text))

    def interrupted(self, *argv):
        """Run until Nova has the first request. Nothing is tidied up."""
        migrate = compute_api.ComputeApi.migrate

        def last_words(*args, **kwargs):
            migrate(*args, **kwargs)
            raise KeyboardInterrupt

        with fixtures.MockPatchObject(
            compute_api.ComputeApi, 'migrate', last_words
        ):
            status, out, err = self.cli(*argv, '-f=json')
        self.assertEqual(130, status, err)
        self.assertEqual('its end was not seen', json.loads(out)[-1]['result'])
        self.assertIn('again to carry on', err)


class DefragmentTest(TestCase):
    def fragment(self, vcpus, options):
        """Boot plain guests until no CCDs are free for so many vCPUs."""
        for name in 'ab':
            self.add_host(name, small().but(options=options))
        self.whole = self.flavor(vcpus, base.l3('ccd'))
        plain = self.flavor(6, base.PINNED)
        while self.fits(self.whole):
            self.active(plain)
        self.refused(self.whole)
        self.goal = 'defragment', '--flavor', self.whole, '--count=2'

    def assert_boots(self, count):
        for _ in range(count):
            self.active(self.whole)
        self.refused(self.whole)
        self.assert_promises()

    def test_nova_boots_as_many_as_foretold(self):
        self.fragment(8, {})
        self.assertRegex(
            self.text(*self.goal, status=1),
            r'pack_unmarked_guests. With that option on .* room for 2',
        )
        for name in 'ab':
            self.restart_host(name, options=PACKS)
        planned = self.rows(*self.goal)
        self.assertIn('would give room for 2 ', self.text(*self.goal))
        self.answer('n\n')
        self.assertIn('not approved', self.text(*self.goal, *APPLY, status=1))
        self.assertEqual([], self.migrations())

        self.answer('y\n')
        status, out, err = self.cli(*self.goal, *APPLY, '-f=json')
        self.assertEqual(0, status, err)
        # So every guest got the CPUs that the plan foretold.
        self.assertNotIn('Planning again', err)
        self.assertEqual(
            [{**r, 'result': 'done'} for r in planned], json.loads(out)
        )
        self.assertEqual(['completed'] * len(planned), self.migrations())
        self.assert_boots(2)

    def test_a_migration_fails_in_the_middle(self):
        self.fragment(16, PACKS)
        calls, migrate = [], hypervisor.Domain.migrateToURI3

        def second_fails(domain, *args, **kwargs):
            calls.append(domain)
            if len(calls) == 2:
                return domain.fail_job()
            return migrate(domain, *args, **kwargs)

        self.patch(hypervisor.Domain, 'migrateToURI3', second_fails)
        status, out, err = self.cli(*self.goal, *APPLY, '--yes', '-f=json')
        first, failed, *_ = json.loads(out)
        self.assertEqual('done', first['result'])
        self.assertIn('ended as', failed['result'])
        self.assertIn('Planning again, because a move failed', err)
        server = self.api.get_server(failed['guest'])
        self.assertEqual(
            ('ACTIVE', failed['source']),
            (server['status'], base.host_of(server)),
        )
        if status:
            self.text(*self.goal, *APPLY, '--yes')
        self.assert_boots(2)


class DrainTest(TestCase):
    DRAIN = 'drain', 'a', *APPLY, '--yes'

    def setUp(self):
        super().setUp()
        for name in 'ab':
            self.add_host(name, small())
        self.core = self.flavor(2, base.l3('core'))

    def stopped(self):
        server = self.active(self.core, host='a')
        return self.act(server, 'os-stop')

    def test_a_stopped_guest_needs_no_leave_and_survives_a_kill(self):
        cold = self.stopped()
        self.interrupted(*self.DRAIN)
        self.assertEqual('VERIFY_RESIZE', self.settled(cold)['status'])
        self.assertIn('a has no guests', self.text(*self.DRAIN))
        self.assertEqual(['confirmed'], self.migrations())
        self.assertEqual('SHUTOFF', self.settled(cold)['status'])

    def test_a_restart_needs_leave(self):
        server = self.active(self.core, host='a')
        self.hypervisors['b'].fakeVersion = 9_000_000
        self.audit_hosts()
        status, out, err = self.cli(*self.DRAIN)
        self.assertEqual(1, status)
        self.assertIn('hypervisor is older', err)
        self.assertIn('--allow-cold', err)
        self.assertIn('No valid host', out)
        self.assertIn(f'Left behind: guest ({server["id"]})', out)
        self.text(*self.DRAIN, '--allow-cold')
        self.assertEqual(['error', 'confirmed'], self.migrations())

    def test_the_resize_of_somebody_else_is_never_confirmed(self):
        server = self.stopped()
        self.interrupted(*self.DRAIN)
        self.finish_resize(self.settled(server), 'revertResize')
        self.move(server, 'migrate', {'host': 'b'})
        self.text(*self.DRAIN, status=1)
        self.assertEqual(['reverted', 'finished'], self.migrations())

    def test_a_second_run_waits_for_the_migration_of_the_first(self):
        servers = [self.active(self.core, host='a') for _ in range(2)]
        go_on, migrate = threading.Event(), hypervisor.Domain.migrateToURI3
        self.addCleanup(go_on.set)

        def slow(*args, **kwargs):
            go_on.wait(60)
            return migrate(*args, **kwargs)

        self.patch(hypervisor.Domain, 'migrateToURI3', slow)
        self.interrupted(*self.DRAIN)
        out = self.text(*self.DRAIN, '--timeout=1', status=1)
        self.assertIn('still moving after 1 second', out)
        self.assertEqual(1, len(self.migrations()))
        go_on.set()
        self.text(*self.DRAIN)
        self.assertEqual(['completed'] * 2, self.migrations())
        self.assertEqual(['b', 'b'], self.hosts_of(*servers))

    def test_it_plans_again_if_the_cloud_changes(self):
        large = self.flavor(8, base.l3('ccd'))
        servers = [self.active(f, host='a') for f in (large, self.core)]
        migrate = compute_api.ComputeApi.migrate

        def then_a_tenant_boots(*args, **kwargs):
            rejection = migrate(*args, **kwargs)
            if len(self.migrations()) == 1:
                self.active(self.core, host='b')
            return rejection

        self.patch(compute_api.ComputeApi, 'migrate', then_a_tenant_boots)
        status, _, err = self.cli(*self.DRAIN)
        self.assertEqual(0, status, err)
        self.assertIn('Planning again, because b has changed', err)
        self.assertEqual(['b', 'b'], self.hosts_of(*servers))

    def test_what_stops_it_before_any_move(self):
        server = self.active(self.core, host='a')
        self.assert_fails(
            '--snapshot', *self.DRAIN, '--snapshot', self.snapshot()
        )
        self.assert_fails('--os-cloud', *self.DRAIN, '--os-cloud=other')
        self.answer('')
        self.assertIn('--yes', self.cli('drain', 'a', *APPLY).err)

        self.roles.remove('admin')
        self.assertIn("an administrator's", self.cli(*self.DRAIN).err)
        self.roles.append('admin')

        # The API of another cloud knows none of these servers.
        with fixtures.MockPatchObject(
            compute_api, '_path', lambda _: f'/servers/{self.plain_image}'
        ):
            status, _, err = self.cli(*self.DRAIN)
        self.assertEqual(2, status)
        self.assertIn('must be of the same cloud', err)
        self.assertEqual(
            (['a'], []), (self.hosts_of(server), self.migrations())
        )

    def test_nova_holds_even_the_only_member_of_an_affinity_group(self):
        group = self.api.post_server_groups(
            {'name': 'g', 'policy': 'affinity'}
        )
        server = self.boot(self.core, host='a', group=group['id'])
        [step] = self.rows('drain', 'a', status=1)
        self.assertIn('affinity group', step['reason'])
        self.assertEqual('error', self.live_migrate(server, 'b')[1])
