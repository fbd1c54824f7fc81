# SPDX-License-Identifier: Apache-2.0
import collections
import pathlib
import unittest

from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.topology import generations
from nova_epyc.toolkit.readers import parts
from tests.unit.cli import shell

SOURCE = pathlib.Path(__file__).resolve().parents[2] / 'doc' / 'source'


class DocsTest(shell.Mixin, unittest.TestCase):
    def test_the_cookbooks_flavors_fence_what_it_says(self):
        page = SOURCE / 'cookbook.rst'
        table = page.read_text().split(':header-rows: 2')[1].strip()
        titles, hosts, *said = (
            line.strip().split(', ') for line in table.splitlines()
        )
        known = {part.generation for part in parts.PARTS.values()}
        names = [name for name in generations.BY_NAME if name in known]
        self.assertEqual(
            [name.title().replace('-', ' ') for name in names], titles[1:]
        )
        self.assertEqual(
            names,
            [parts.named(host).generation.name for host in hosts[1:]],
        )
        found = collections.defaultdict(list)
        argv = 'flavor', 'check', page, *hosts[1:], '--memory=1024'
        for row in self.rows(*argv):
            found[row['flavor']].append(row['fenced'] if row['fits'] else 'no')
        self.assertEqual(
            said, [[name, *map(str, each)] for name, each in found.items()]
        )

    def test_every_refusal_code_is_explained(self):
        text = (SOURCE / 'reference.rst').read_text()
        self.assertEqual(
            [], [code for code in Code if f'``{code}``' not in text]
        )
