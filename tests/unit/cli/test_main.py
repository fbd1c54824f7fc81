# SPDX-License-Identifier: Apache-2.0
import csv
import io
import os
import pathlib
import subprocess
import sys
import tomllib
import unittest

import yaml

from nova_epyc.cmd import main
from tests.unit.cli import samples
from tests.unit.cli import shell

PYPROJECT = pathlib.Path(__file__).parents[3] / 'pyproject.toml'
_MAIN = 'import sys; from nova_epyc.cmd import main; sys.exit(main.main())'


def spawn(*argv, **kwargs):
    kwargs.setdefault('stdout', subprocess.PIPE)
    return subprocess.run(
        [sys.executable, *argv], stderr=subprocess.PIPE, text=True, **kwargs
    )


class MainTest(shell.Mixin, unittest.TestCase):
    def test_no_command_loads_nova_to_start(self):
        done = spawn(
            '-c',
            'import sys\n'
            'from nova_epyc.cmd import main\n'
            'main.main(["host", "advise", "2x7742"])\n'
            'print(*sys.modules)',
        )
        loaded = set(done.stdout.splitlines()[-1].split())
        self.assertIn('nova_epyc.cmd.audit', loaded)
        heavy = {'nova', 'oslo_context', 'urllib3', 'eventlet'}
        self.assertEqual(set(), loaded & heavy)

    def test_every_command_has_help(self):
        project = tomllib.loads(PYPROJECT.read_text())['project']
        for key in project['entry-points'][main.COMMANDS]:
            name = key.replace('_', ' ')
            self.assertIn(
                f'nova-epyc {name}', self.text('help', *name.split())
            )

    def test_help_on_an_unknown_command_suggests_others(self):
        self.assertEqual(self.cli('capacty'), self.cli('capacty', '--help'))

    def test_a_closed_pipe_is_quiet(self):
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        done = spawn('-c', _MAIN, 'topology', '2x7742', stdout=writer)
        self.assertEqual((141, ''), (done.returncode, done.stderr))

    def test_standard_input(self):
        done = spawn('-c', _MAIN, 'topology', '-', input=samples.lscpu_e())
        self.assertIn('8 CCXs', done.stdout)

    def test_the_live_cloud_needs_its_configuration(self):
        for cause, content in (
            ('no [api_database] connection', ''),
            ('not a valid configuration', '[api_database]\nhunter2\n'),
        ):
            path = self.file(content)
            done = spawn('-c', _MAIN, 'snapshot', '--config-file', path)
            self.assertEqual(main.FAILED, done.returncode)
            [line] = done.stderr.splitlines()
            self.assertIn(cause, line)
            self.assertNotIn('hunter2', done.stderr)

    def test_formats_agree(self):
        argv = 'topology', '2x7302', '-c', 'cpus', '-c', 'socket'
        rows = self.rows(*argv)
        self.assertEqual({'socket': 0, 'cpus': '0-1,32-33'}, rows[0])
        self.assertEqual(rows, yaml.safe_load(self.text(*argv, '-f', 'yaml')))
        table = csv.DictReader(io.StringIO(self.text(*argv, '-f', 'csv')))
        self.assertEqual([r['cpus'] for r in rows], [r['cpus'] for r in table])
        self.assertIn('|      0 | 0-1,32-33 ', self.text(*argv))

    def test_errors_are_one_line(self):
        self.assert_fails('a b: No such file', 'topology', 'a\nb')
        self.assert_fails('not a known part', 'topology', '2x1234')
        self.assert_fails("'fast' is not one of", 'topology', '2x7742:fast')
        self.assert_fails('named part', 'topology', '--nps=4', self.file(''))
        self.assert_fails('column', 'topology', '2x7742', '-c', 'nope')
