# SPDX-License-Identifier: Apache-2.0
"""Stock Nova as the control, and the proof that it is really stock."""

import contextlib
import sys
import threading
import unittest

from nova.api.validation.extra_specs import validators
from nova.scheduler import request_filter
from nova.scheduler.client import report

from nova_epyc.testing import threads
from tests.functional import base
from tests.functional import test_no_boot_lost

SERVICES = {'api', 'scheduler', 'virt'}


class StockControlTest(test_no_boot_lost.NoBootLostTest):
    """Stock Nova does make the boots that we must not lose."""

    EPYC_INSTALLED = False

    def setUp(self):
        super().setUp()
        # That query lets stock Nova book a pinned guest as VCPU.
        self.flags(disable_fallback_pcpu_query=True, group='workarounds')

    def assert_all_moved(self, servers):
        self.assertLessEqual(set(self.outcomes(servers)), {'tight', 'roomy'})


class StockCloud(base.TestCase):
    EPYC_INSTALLED = False


class StockScheduler(base.TestCase):
    EPYC_SCHEDULER = False


class UnpatchedTest(unittest.TestCase):
    """Watches which of our packages Python enters."""

    def setUp(self):
        self.called = set()

        def trace(frame, event, argument):
            module = frame.f_globals.get('__name__') or ''
            # Every import that fails passes through the loader.
            if module.startswith('nova_epyc.') and 'loader' not in module:
                self.called.add(module.split('.')[1])

        self.addCleanup(sys.settrace, sys.gettrace())
        sys.settrace(trace)
        if threads.native():
            self.addCleanup(threading.settrace, threading.gettrace())
            threading.settrace(trace)

    @contextlib.contextmanager
    def assert_runs(self, expected):
        self.called.clear()
        yield
        # All wrappers go through the seams package.
        expected = expected and {*expected, 'seams'}
        self.assertEqual(expected, self.called & {*SERVICES, 'seams'})

    def boot_in(self, kind):
        with kind.running() as cloud:
            cloud.add_host('a', base.rome(sockets=1))
            cloud.active(cloud.flavor(2, base.PINNED))

    def test_stock_clouds_after_a_patched_one(self):
        self.check_uninstalling()
        # Clean-up has put every patch back.
        self.assertIn('hw:l3_pinning', validators.VALIDATORS)
        self.assertIn(
            'nova_epyc', request_filter.ALL_REQUEST_FILTERS[-1].__module__
        )
        with self.assert_runs(set()):
            self.boot_in(StockCloud)
        with self.assert_runs({'api', 'virt'}):
            self.boot_in(StockScheduler)

    def check_uninstalling(self):
        with base.TestCase.running() as cloud:
            # A spy lies over one of our wrappers.
            client = report.SchedulerReportClient
            claim, claims = client.claim_resources, []
            cloud.patch(
                client,
                'claim_resources',
                lambda *a, **k: claims.append(a) or claim(*a, **k),
            )
            with self.assert_runs(SERVICES):
                cloud.add_host('a', base.rome(sockets=1))
                flavor = cloud.flavor(2, base.l3('ccx'))
                old = cloud.active(flavor)

            cloud.uninstall()
            with self.assert_runs(set()):
                new = cloud.active(flavor)
                cloud.act(old, 'reboot', {'type': 'HARD'})
                cloud.audit_hosts()
                refusal = cloud.rejected(400, cloud.flavor, 2, base.l3('ccx'))
            self.assertIn('not appear to be a valid extra spec', refusal)
            self.assertEqual(2, len(claims))
            self.assertEqual(
                [8, 2], [len(cloud.owned(each)) for each in (old, new)]
            )
