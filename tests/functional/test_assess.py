# SPDX-License-Identifier: Apache-2.0
"""Assessing a cloud that has nothing of ours installed."""

from lxml import etree

from tests.functional import base
from tests.functional import test_cli
from tests.unit.cli import samples
from tests.unit.cli import test_assess


class StockCloudTest(test_cli.TestCase):
    EPYC_INSTALLED = False

    def pins(self, server):
        found = etree.XML(self.xml(server)).iterfind('cputune/vcpupin')
        return [int(pin.get('cpuset')) for pin in found]

    def test_the_page_agrees_with_the_domains(self):
        rome, milan = base.rome(), base.milan()
        self.add_host('rome-1', rome)
        self.add_host('milan-1', milan)
        flavor = self.flavor(8, base.PINNED)
        spans = {}
        for name, host, machine in (
            ('db', 'rome-1', rome),
            ('web', 'rome-1', rome),
            ('cache', 'milan-1', milan),
        ):
            server = self.active(flavor, host=host, name=name)
            l3_of = machine.host.l3_of
            spans[name] = len({l3_of[cpu] for cpu in self.pins(server)})
        self.assertGreater(max(spans.values()), 1)

        page = self.text('assess')
        self.assertIn('AMD EPYC-Rome, 2 sockets, 2 NUMA nodes, 64 CPUs', page)
        self.assertIn('--topology milan-1=milan-1.xml', page)

        caps = self.file(samples.capabilities(rome.host))
        lscpu = self.file(samples.lscpu_e(milan.host))
        given = f'--topology=*={caps}', f'--topology=*={lscpu}'
        with self.only_reading():
            found = test_assess.figures(self.rows('assess', *given))
        self.assertEqual(
            sum(span > 1 for span in spans.values()),
            found['all']['scattered_guests'],
        )
        self.assert_fails(
            "contradicts Nova's record of milan-1", 'assess', given[0]
        )

        # The snapshot keeps the topologies, and the hosts stay stock hosts.
        path = self.folder() / 'cloud.json'
        self.text('snapshot', path, '--names', *given)
        rows = self.rows('server', 'list', '--snapshot', path)
        self.assertEqual(spans, {r['name']: r['l3_domains'] for r in rows})
        self.assertEqual([], self.codes('--snapshot', path))
        [row] = self.rows('server', 'show', 'db')
        self.assertEqual(('db', None), (row['name'], row['l3_domains']))
