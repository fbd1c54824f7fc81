# SPDX-License-Identifier: Apache-2.0
import io
import unittest
from unittest import mock

from nova_epyc.toolkit import progress


class ProgressTest(unittest.TestCase):
    def test_a_terminal_keeps_the_status_below_the_lines(self):
        stream = io.StringIO()
        stream.isatty = lambda: True
        screen = progress.Progress(stream)
        for _ in range(2):
            screen.status('web\x1b[2J')
        screen.say('done\r')
        self.assertEqual(
            '\rweb\\x1b[2J\x1b[K\r\x1b[Kdone\\r\n', stream.getvalue()
        )

    def test_a_log_gets_the_status_once_a_minute(self):
        stream = io.StringIO()
        with mock.patch.object(progress, 'time') as clock:
            clock.monotonic.return_value = 0
            screen = progress.Progress(stream)
            for now in 59, 60, 61, 4000:
                clock.monotonic.return_value = now
                screen.status(progress.duration(now))
        self.assertEqual('60 s\n1 h 7 min\n', stream.getvalue())
