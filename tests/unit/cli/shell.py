# SPDX-License-Identifier: Apache-2.0
"""Runs ``nova-epyc`` in this process."""

import io
import json
import pathlib
import tempfile
from typing import NamedTuple

from nova_epyc.cmd import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def flavor(vcpus, level='ccx', *more):
    """Return a pinned flavor, as the command line takes it."""
    specs = 'hw:cpu_policy=dedicated', f'hw:l3_pinning={level}'
    return ','.join((f'vcpus={vcpus}', *specs, *more))


class Mixin:
    def cli(self, *argv, err=None):
        out, err = io.StringIO(), err or io.StringIO()
        status = main.Shell(out, err).run(list(map(str, argv)))
        return Outcome(status, out.getvalue(), err.getvalue())

    def text(self, *argv, status=0):
        outcome = self.cli(*argv)
        self.assertEqual(status, outcome.status, outcome)
        return outcome.out

    def rows(self, *argv, status=0):
        return json.loads(self.text(*argv, '-f', 'json', status=status))

    def assert_fails(self, cause, *argv):
        """Check that a command fails with one line, which names the cause."""
        status, out, err = self.cli(*argv)
        self.assertEqual((main.FAILED, ''), (status, out), err)
        self.assertEqual(1, len(err.splitlines()), err)
        self.assertIn(cause, err)
        self.assertNotIn('--debug', err)
        return err

    def folder(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        return pathlib.Path(folder.name)

    def file(self, content, name='file'):
        path = self.folder() / name
        path.write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return path
