# SPDX-License-Identifier: Apache-2.0
"""The statistics of ``measure``, and its user data in a real shell."""

import base64
import collections
import math
import os
import random
import shutil
import signal
import subprocess
import unittest
from unittest import mock

from nova_epyc import errors
from nova_epyc.toolkit.measure import ratios
from nova_epyc.toolkit.measure import user_data
from tests.unit.cli import shell

NAMES = [metric.name for metric in ratios.METRICS]


class StatisticsTest(unittest.TestCase):
    def test_students_t_is_as_in_the_tables(self):
        for confidence, degrees, t in (
            (0.95, 1, 12.706),
            (0.95, 2, 4.303),
            (0.95, 5, 2.571),
            (0.99, 7, 3.499),
            (0.999, 10, 4.587),
            (0.95, 120, 1.980),
        ):
            found = ratios.student_t(confidence, degrees)
            self.assertAlmostEqual(t, found, places=3)

    def test_students_own_sample(self):
        # The hours of sleep gained, in his paper of 1908.
        gains = 1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4
        ratio = ratios.paired_ratio([1] * 10, [*map(math.exp, gains)], 0.95)
        self.assertEqual(
            [1.58, 0.70, 2.46], [round(math.log(x), 2) for x in ratio]
        )

    def rounds(self, pick, count, gain):
        """Return noisy rounds on a host whose speed drifts."""
        return [
            tuple(
                {n: drift * k * pick.lognormvariate(0, 0.05) for n in NAMES}
                for k in (1, gain)
            )
            for drift in (pick.uniform(1, 3) for _ in range(count))
        ]

    def test_a_flavor_against_itself_shows_no_difference(self):
        pick = random.Random(1)
        for count in 2, 8:
            false_alarms = sum(
                any(
                    each.verdict != 'no difference found'
                    for each in ratios.compare(self.rounds(pick, count, 1))
                )
                for _ in range(400)
            )
            # 4 are expected, and 27 without the correction for seven rows.
            self.assertLessEqual(false_alarms, 10)

    def test_a_gain_is_found_and_has_a_direction(self):
        found = ratios.compare(self.rounds(random.Random(2), 8, 1.3))
        for each in found:
            self.assertLess(each.ratio.low, 1.3)
            self.assertLess(1.3, each.ratio.high)
        verdicts = collections.Counter(each.verdict for each in found)
        self.assertEqual({'worse': 4, 'better': 2, 'higher': 1}, verdicts)

    def test_missing_figures_and_wild_ones(self):
        missing, wild = ratios.compare(
            [
                (
                    {'wake_time': a, 'l3_access': 1},
                    {'wake_time': 2, 'l3_access': b},
                )
                for a, b in ((0, 1e-3), (1, 1e6))
            ]
        )
        self.assertEqual('not measured', missing.verdict)
        self.assertEqual('no difference found', wild.verdict)
        self.assertTrue(math.isfinite(wild.ratio.high))


@unittest.skipUnless(shutil.which('cc'), 'there is no C compiler')
class UserDataTest(shell.Mixin, unittest.TestCase):
    def setUp(self):
        # The scripts run on this machine, whose consoles are not ours.
        self.enterContext(mock.patch.object(user_data, '_CONSOLES', ''))

    def start(self, data):
        """Run user data, with only BusyBox's tools if it is installed."""
        tools, environment = self.folder(), None
        if busybox := shutil.which('busybox'):
            subprocess.check_call([busybox, '--install', '-s', tools])
            environment = {'PATH': str(tools)}
        return subprocess.Popen(
            ['sh', self.file(base64.b64decode(data))],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def console(self, workload):
        with self.start(user_data.for_measuring(4, 0.01, workload)) as guest:
            return guest.stdout.read()

    def test_figures_and_the_workloads_number(self):
        console = self.console('echo 3 threads\necho "p99: 12.5ms"\necho\n')
        broken = console.replace('l3_access', '[ 4.1] kernel\nl3_access')
        self.assertIsNone(user_data.read_figures(f'login: {broken}'))
        figures = user_data.read_figures(f'{broken}cloud-init[1]: {console}')
        self.assertEqual({'emulated', *NAMES}, set(figures))
        self.assertEqual(12.5, figures['workload'])
        for name in 'l3_access', 'random_access', 'memory_bandwidth':
            self.assertLess(0, figures[name])

        for line in '1,234 ops', '0', '-3', 'done', '':
            encoded = base64.b64encode(line.encode()).decode()
            other = (
                f'{console.partition("workload")[0]}workload={encoded} :end'
            )
            with self.assertRaisesRegex(errors.InputError, 'one number'):
                user_data.read_figures(other)

    def test_a_failing_workload(self):
        console = self.console('echo \'no "$db"\' >&2\nexit 3\n')
        with self.assertRaisesRegex(errors.InputError, r'3: no "\$db"'):
            user_data.read_figures(console)

    def test_a_neighbour_says_when_it_thrashes(self):
        with self.start(user_data.for_neighbour(4)) as guest:
            try:
                line = guest.stdout.readline()
                self.assertIsNone(guest.poll())
            finally:
                os.killpg(guest.pid, signal.SIGKILL)
        self.assertTrue(user_data.is_thrashing(line), line)

    def test_too_long_a_script(self):
        script = random.Random(0).randbytes(40000).hex()
        with self.assertRaisesRegex(errors.InputError, 'Nova takes 65535'):
            user_data.for_measuring(4, 1, script)
