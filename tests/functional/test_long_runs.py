# SPDX-License-Identifier: Apache-2.0
"""``--apply`` with an API that fails, beside other runs, and in parallel."""

import json
import os
import signal
import threading

from nova.api.openstack import wsgi
import webob.exc

from nova_epyc.testing import hypervisor
from nova_epyc.toolkit import progress
from nova_epyc.toolkit.cloud.collect import database
from nova_epyc.toolkit.moving import mover
from tests.functional import test_apply
from tests.functional import test_drain
from tests.functional.test_drain import DRAIN


class ApiTest(test_drain.TestCase):
    def intercept(self, handle):
        """Pass each request of the command to ``handle(request, answer)``."""
        dispatch = wsgi.Resource.dispatch

        def intercepted(resource, method, request, args):
            def answer():
                return dispatch(resource, method, request, args)

            ours = 'nova-epyc' in (request.user_agent or '')
            return handle(request, answer) if ours else answer()

        self.patch(wsgi.Resource, 'dispatch', intercepted)

    def test_a_fault_costs_one_guest_at_most_and_no_move_is_sent_twice(self):
        self.start('ab')
        self.patch(mover, 'LOST_REQUEST_SECONDS', 0)
        for _ in range(3):
            self.active(self.core, host='a')
        posts, reads = [], []

        def handle(request, answer):
            if request.method == 'GET':
                reads.append(request.path)
                if len(reads) == 2:
                    raise webob.exc.HTTPServiceUnavailable()
                return answer()
            posts.append(request.path)
            if len(posts) == 1:
                raise webob.exc.HTTPForbidden(explanation='Not this one')
            if len(posts) == 3:
                answer()
            raise webob.exc.HTTPServiceUnavailable()

        self.intercept(handle)
        forbidden, lost, unanswered = self.rows(*DRAIN, status=1)
        self.assertEqual('Not this one', forbidden['result'])
        self.assertIn('is not sent again', lost['result'])
        self.assertEqual('done', unanswered['result'])
        self.assertEqual((3, ['completed']), (len(posts), self.migrations()))

    def test_the_rows_are_printed_however_the_run_ends(self):
        self.start('ab')
        for _ in range(3):
            self.active(self.core, host='a')
        prepare, calls = mover.Mover.prepare, []

        def second_fails(*args):
            calls.append(args)
            if len(calls) == 2:
                raise RuntimeError('a bug')
            if len(calls) == 4:
                os.kill(os.getpid(), signal.SIGTERM)
                threading.Event().wait(10)
            return prepare(*args)

        self.patch(mover.Mover, 'prepare', second_fails)
        for status in 2, 130:
            [row] = self.rows(*DRAIN, status=status)
            self.assertEqual('done', row['result'])


class ManyMovesTest(test_drain.TestCase):
    def hold_migrations(self, wait):
        migrate = hypervisor.Domain.migrateToURI3

        def held(*args, **kwargs):
            wait()
            return migrate(*args, **kwargs)

        self.patch(hypervisor.Domain, 'migrateToURI3', held)

    def test_moves_that_share_no_host_run_at_once_as_planned(self):
        # The hosts of one process share one pool of threads.
        self.flags(max_concurrent_live_migrations=2)
        self.start('abcde')
        for host in 'aabb':
            self.active(self.core, host=host)
        options = 'drain', 'a', 'b', '--parallel=2'
        planned = self.rows(*options)
        # A migration ends only if another has begun too.
        self.hold_migrations(threading.Barrier(2, timeout=60).wait)
        cell, read = database.cell, []
        self.patch(database, 'cell', lambda c, h: read.append(h) or cell(c, h))
        status, out, err = self.cli(
            *options, *test_apply.APPLY, '--yes', '-f=json'
        )
        self.assertEqual(0, status, err)
        self.assertNotIn('Planning again', err)
        self.assertRegex(err, r'; about \d+ s left')
        self.assertCountEqual(
            [{**row, 'result': 'done'} for row in planned], json.loads(out)
        )
        # The whole cloud is read once, and then never more than two hosts.
        later = read[len(self.cell_mappings) :]
        self.assertEqual({2}, {len(hosts or 'abcde') for hosts in later})
        self.assert_promises_through_audit()

    def test_two_runs_keep_to_their_own_notes_and_hosts(self):
        self.start('abc')
        self.active(self.core, host='a')
        servers = [self.active(self.core, host=host) for host in 'ab']
        go_on, second = threading.Event(), []
        self.addCleanup(go_on.set)
        self.hold_migrations(lambda: go_on.wait(60))
        other = 'drain', 'b', *test_apply.APPLY, '--yes'

        def meanwhile(*_):
            if not second:
                second.append(None)
                second[:] = self.cli(*DRAIN), self.cli(*other, '--timeout=1')
                go_on.set()

        self.patch(progress.Progress, 'status', meanwhile)
        self.text(*DRAIN, '--avoid=b')
        same_host, same_destination = second
        self.assertIn('another run is draining a', same_host.err)
        self.assertIn('for another run to finish', same_destination.out)
        self.assertNotIn('earlier run', same_destination.err)
        self.assertEqual(['c', 'b'], self.hosts_of(*servers))
        self.assertEqual(['completed'] * 2, self.migrations())
