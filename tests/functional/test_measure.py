# SPDX-License-Identifier: Apache-2.0
"""``measure`` through openstacksdk and Nova. Only the console log is faked."""

import base64
import os
import random
import shutil
import signal

import fixtures
from lxml import etree

from nova_epyc.testing import machine
from nova_epyc.toolkit.measure import experiment
from nova_epyc.toolkit.measure import ratios
from nova_epyc.toolkit.measure import servers_api
from tests.functional import base
from tests.functional import test_apply

MEASURE = 'measure', '--os-cloud=test'


class MeasureTest(test_apply.TestCase):
    def setUp(self):
        super().setUp()
        if not shutil.which('cc'):
            self.skipTest('there is no C compiler')
        self.patch(experiment, '_POLL_SECONDS', 0.1)
        self._patch(
            'nova.virt.libvirt.LibvirtDriver.get_console_output',
            lambda driver, context, instance: self.console(instance),
        )
        self.add_host('a', test_apply.small())
        self.plain = self.flavor(2, base.PINNED)
        self.ccx = self.flavor(2, base.l3('ccx'))
        self.cirros = self.plain_image
        self.glance.images[self.cirros]['name'] = 'cirros-0.6.3-x86_64-disk'
        self.argv = *MEASURE, self.plain, self.ccx, '--rounds=2'
        self.random = random.Random(0)
        self.emulated = 0
        #: The servers whose consoles were read, by id.
        self.seen = {}

    def console(self, instance):
        """Return a log in which ccx has a quarter of the latency."""
        self.seen[instance.uuid] = instance
        script = base64.b64decode(instance.user_data).decode()
        if 'say thrashing' in script:
            return 'nova-epyc-measure: thrashing :end\n'
        figures = {
            metric.name: self.random.uniform(100, 101)
            for metric in ratios.METRICS[:-1]
        }
        ccx = instance.flavor.flavorid == self.ccx
        figures['vcpu_latency'] = 25 if ccx else 100
        figures['emulated'] = self.emulated
        line = ''.join(f'{name}={x:.3f} ' for name, x in figures.items())
        if 'unpack workload' in script:
            line += f'workload={"OQ==" if ccx else "Ng=="}'
        return f'login: nova-epyc-measure: figures {line} :end\n'

    def servers(self):
        return {server['id'] for server in self.api.get_servers(False)}

    def after(self, method, action):
        """Call ``action`` after each call to a method of the API client."""
        real = getattr(servers_api.ServersApi, method)

        def wrapper(*args):
            result = real(*args)
            action()
            return result

        return fixtures.MockPatchObject(
            servers_api.ServersApi, method, wrapper
        )

    def test_a_whole_run(self):
        # Nova prefers this larger host, which refuses ccx.
        larger = base.rome(memory_gib=128)
        self.add_host('b', larger.but(driver=machine.STOCK_DRIVER))
        bystander = self.active(self.plain, name='nova-epyc-measure-1-1')
        noisy = self.flavor(1, base.PINNED)
        svg = self.folder() / 'plot.svg'
        self.assertEqual('b', base.host_of(bystander))
        self.answer('y\n')
        rows = self.rows(
            *(*self.argv, f'--neighbour={noisy}', '--neighbour-count=1'),
            *('--run', self.file('echo 1\r\n'), '--svg', svg),
        )

        guests = list(self.seen.values())
        self.assertEqual(
            [noisy, self.ccx, self.plain, self.plain, self.ccx],
            [guest.flavor.flavorid for guest in guests],
        )
        self.assertEqual(
            {('a', self.cirros, True)},
            {(g.host, g.image_ref, bool(g.config_drive)) for g in guests},
        )
        found = {
            row['metric']: (round(row['ratio'], 6), row['verdict'])
            for row in rows
            if row['verdict'] != 'no difference found'
        }
        self.assertEqual(
            {'vcpu_latency': (0.25, 'better'), 'workload': (1.5, 'higher')},
            found,
        )
        self.assertEqual(
            [('a', False)] * 7, [(r['host'], r['emulated']) for r in rows]
        )
        self.assertIn('0.25  better', etree.parse(svg).getroot().itertext())
        self.assertEqual({bystander['id']}, self.servers())
        self.assert_promises()

    def test_an_emulated_flavor_against_itself_stopped_by_an_error(self):
        self.emulated = 1
        self.flags(reclaim_instance_interval=3600)
        console = self.console
        self.console = lambda instance: (
            'nova-epyc-measure: failed b29wcw== :end'
            if instance.display_name.endswith('-5')
            else console(instance)
        )
        status, out, err = self.cli(*MEASURE, self.ccx, self.ccx, '--yes')
        self.assertEqual(2, status, err)
        self.assertIn('Stopped after 2 rounds: in the guest, oops', err)
        self.assertTrue(out.startswith('EMULATED'), out)
        self.assertEqual(6, out.count('no difference found'), out)
        # A soft-deleted server would still hold its CPUs.
        self.assertFalse(
            any(cell.pinned_cpus for cell in self.host_topology('a').cells)
        )

    def test_nothing_boots_without_consent_or_with_bad_input(self):
        for answer in 'n\n', '':
            self.answer(answer)
            status, out, err = self.cli(*self.argv)
            self.assertEqual((1, 'Nothing was booted.\n'), (status, out))
            self.assertRegex(err, r'2 servers of \S+ \(2 vCPUs, 1024 MiB\)')
        argv = *self.argv, '--yes'
        self.assert_fails('two flavors', *MEASURE, self.plain)
        self.assert_fails("no flavor 'x'", *MEASURE, self.plain, 'x')
        self.assert_fails("no image 'x'", *argv, '--image=x')
        self.assert_fails('give an id', *argv, '--image=fakeimage123456')
        self.assert_fails('no column', *argv, '-c', 'x')
        self.assert_fails('not a script', *argv, '--run', self.file(''))
        self.assert_fails(
            'cannot write', *argv, '--svg', self.folder() / 'a/b'
        )
        self.assert_fails('--os-cloud', *argv, '--os-cloud=other')
        self.glance.images[self.cirros]['name'] = 'cirros-0.6.3-uec-kernel'
        self.assert_fails('no CirrOS', *argv)
        self.assertEqual(set(), self.servers())

    def test_servers_are_deleted_however_a_run_ends(self):
        def ends(status, message, *more):
            outcome = self.cli(*self.argv, '--yes', *more)
            self.assertEqual(status, outcome.status, outcome)
            self.assertIn(message, outcome.err)
            self.assertEqual(set(), self.servers())

        def interrupt():
            raise KeyboardInterrupt

        def lose_the_answer():
            raise servers_api.UnreachableError('timed out')

        ends(2, 'nowhere', '--host=nowhere')
        huge = self.flavor(64, base.PINNED)
        ends(2, 'No valid host', f'--neighbour={huge}')
        with self.after('create', interrupt):
            ends(130, 'Round 1')
        with self.after('create', lose_the_answer):
            ends(2, 'timed out')
        with self.after(
            'console', lambda: os.kill(os.getpid(), signal.SIGTERM)
        ):
            ends(
                130,
                'neighbour',
                f'--neighbour={self.plain}',
                '--neighbour-count=1',
            )
        self.console = lambda instance: 'login:'
        ends(2, '(--timeout)', '--timeout=5')

    def test_clean_after_a_kill(self):
        def interrupt():
            raise KeyboardInterrupt

        bystanders = {
            self.active(self.plain, **fields)['id']
            for fields in (
                {'name': 'nova-epyc-measure-1-1'},
                {'name': 'mine', 'tags': [experiment.TAG]},
            )
        }
        with (
            self.after('console', interrupt),
            fixtures.MockPatchObject(experiment.Experiment, 'clean_up'),
        ):
            self.cli(*self.argv, '--yes')
        [left] = self.servers() - bystanders

        self.answer('no\n')
        self.text(*MEASURE, '--clean', status=1)
        self.assertIn(left, self.servers())
        [row] = self.rows(*MEASURE, '--clean', '--yes')
        self.assertEqual((left, bystanders), (row['id'], self.servers()))
        self.assertIn('No server', self.text(*MEASURE, '--clean'))
