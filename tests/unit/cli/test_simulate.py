# SPDX-License-Identifier: Apache-2.0
import dataclasses
import pathlib
import re
import textwrap
import unittest

from benchmarks import workloads
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import snapshot
from nova_epyc.toolkit.simulation import fleet
from tests import shared
from tests.unit.cli import shell

SMALL = 'simulate', '--fleet', '2:1x7502', '--requests', '40'


class SimulateTest(shell.Mixin, unittest.TestCase):
    def snapshot(self):
        """A full host, one that is down, and a stock one."""
        full, down, stock = fleet.copies([workloads.host('1x7502')], 3)
        hosts = [
            dataclasses.replace(
                full, nodes=tuple(n._replace(free=0) for n in full.nodes)
            ),
            dataclasses.replace(down, unavailable='its service is down'),
            dataclasses.replace(stock, map_text=None),
        ]
        flavors = [inventory.Flavor('hpc', 16, 4096, workloads.AUTO)]
        return self.file(
            snapshot.dumps(inventory.CloudSnapshot(hosts, flavors))
        )

    def test_three_policies_play_one_trace(self):
        ours, peer, stock = self.rows(*SMALL, '--sizes', '4:2,8', '--load', 70)
        self.assertEqual(
            [('epyc', 40), ('kubelet', 40), ('nova', 40)],
            [(row['policy'], row['requests']) for row in (ours, peer, stock)],
        )
        self.assertEqual((40, 0), (ours['aligned'], ours['refused']))
        self.assertLess(stock['aligned'], 20)
        self.assertEqual(ours['pinned_cpus'], stock['pinned_cpus'])

    def test_numa_strategy(self):
        # Two guests of half a node, and then one of a whole node.
        trace = self.file('start,end,vcpus\n1,,16\n2,,16\n3,,32\n')
        whole = '1:1x7502:nps2,cpu-dedicated-set=0-63'
        for arguments, refused in (
            ((whole,), 1),
            ((whole, '--numa-strategy', 'pack'), 0),
            ((f'{whole},numa-strategy=pack',), 0),
            ((f'{whole},numa-strategy=spread', '--numa-strategy', 'pack'), 1),
        ):
            ours, _, stock = self.rows(
                'simulate', '--trace', trace, '--fleet', *arguments
            )
            self.assertEqual(
                (refused, refused), (ours['refused'], stock['refused'])
            )

    def test_plan_takes_the_numa_strategy_too(self):
        flavor = 'vcpus=16,hw:cpu_policy=dedicated,hw:l3_pinning=ccd,count=2'
        for arguments, nodes in (
            ((), [[0], [1]]),
            (('--numa-strategy', 'pack'), [[0], [0]]),
        ):
            rows = self.rows('plan', '2x7763', '--flavor', flavor, *arguments)
            self.assertEqual(nodes, [row['nodes'] for row in rows])

    def test_fences_are_reported_and_cause_refusals(self):
        [row] = self.rows(
            *SMALL,
            *('--policy', 'epyc', '--sizes', '4'),
            *('--property', 'hw:l3_pinning=ccx'),
        )
        self.assertEqual(row['pinned_cpus'], row['fenced_cpus'])
        self.assertGreater(row['refused'], 0)
        self.assertEqual(40, row['aligned'] + row['refused'])

    def test_text_by_flavor(self):
        trace = self.file('start,end,vcpus\n1,,8\n2,,4\n3,,100\n')
        self.assertEqual(
            '1 host with 64 dedicated CPUs; 3 requests\n'
            '  1 x 1x7502: 64 dedicated CPUs, 0 shared vCPUs, 256 GiB (0 in '
            'huge pages)\n'
            'Assumed:\n'
            '  512 MiB for each vCPU (3 rows)\n'
            '  hw:cpu_policy=dedicated (3 rows)\n'
            '  hw:l3_pinning=auto (3 rows)\n\n'
            'policy  flavor  aligned  refused   pinned  fenced CPUs\n'
            'epyc    all       66.7%    33.3%    16.7%          0.0\n'
            'epyc    4        100.0%     0.0%\n'
            'epyc    8        100.0%     0.0%\n'
            'epyc    100        0.0%   100.0%\n\n'
            'Refused by epyc:\n'
            '  1 of flavor 100 (free-cores)\n'
            '    first: on host0 it needs 50 free cores on one node; node 0 '
            'has 32, even with no guests\n',
            self.text(
                *('simulate', '--fleet', '1:1x7502', '--trace', trace),
                *('--cpu-dedicated-set', '0-63'),
                *('--policy', 'epyc', '--by-flavor'),
            ),
        )

    def test_a_snapshot_keeps_its_guests_unless_emptied(self):
        trace = self.file('start,end,flavor\n1,,hpc\n2,,hpc\n')
        argv = 'simulate', '--snapshot', self.snapshot(), '--trace', trace
        self.assertIn('Leaving out 2 of 3 hosts', self.cli(*argv).err)
        for more, refused in ((), 2), (('--empty',), 0):
            self.assertEqual(
                [refused] * 3, [r['refused'] for r in self.rows(*argv, *more)]
            )

    def test_a_snapshots_flavors_can_be_generated(self):
        rows = self.rows(
            *('simulate', '--snapshot', self.snapshot(), '--empty'),
            *('--flavor', '3:hpc', '--flavor', shell.flavor(8)),
            *('--requests', 40, '--policy', 'epyc', '--by-flavor'),
        )
        self.assertEqual([None, 'ccx.8', 'hpc'], [r['flavor'] for r in rows])
        self.assertLess(rows[1]['requests'], rows[2]['requests'])

    def test_a_flavor_that_can_never_fit_is_named(self):
        paged = '--property', 'hw:mem_page_size=1GB'
        err = self.cli(
            *SMALL, '--policy', 'epyc', '--sizes', '1,2', *paged
        ).err
        self.assertRegex(err, r'^Flavor 1 fits on no host.*512 MiB.*\n$')

    def test_each_fleet_has_its_own_settings(self):
        out = self.text(
            *('simulate', '--trace', self.file('start,end,vcpus\n1,,8\n')),
            *('--memory', 100, '--cpu-dedicated-set', '8-31,40-63'),
            '--fleet=1:1x7502',
            '--fleet=2:1x7502,memory=64,huge_pages=8,role=mixed',
            '--fleet=3:1x7502,cpu-shared-set=0-3,32-35,cpu-allocation-ratio=1.5',
        )
        self.assertEqual(
            [
                ['1', '48', '64', '100', '0'],
                ['2', '32', '120', '64', '8'],
                ['3', '0', '12', '100', '0'],
            ],
            [re.findall(r'\b\d+\b', line) for line in out.splitlines()[1:4]],
        )

    def test_shared_guests_are_reported_beside_pinned_ones(self):
        trace = self.file(
            'start,end,vcpus,hw:cpu_policy\n1,,8,dedicated\n'
            + '2,,8,shared\n' * 5
        )
        argv = 'simulate', '--fleet', '1:1x7502', '--trace', trace
        for row in self.rows(*argv):
            keys = 'requests', 'refused', 'shared_requests', 'shared_refused'
            self.assertEqual([1, 0, 5, 1], [row[key] for key in keys])
            [reason] = row['reasons']
            self.assertEqual('resources:VCPU', reason['cause'])
        self.assertRegex(self.text(*argv), r'shared used\n.* 20.0% +58.4%')

    def test_the_shared_cases(self):
        for name, counts in (
            ('year-slashes', [1, 0]),
            ('mostly-shared', [10, 30]),
        ):
            trace = self.file(shared.read(self, f'../cases/trace-{name}.csv'))
            for row in self.rows('simulate', '--trace', trace):
                self.assertEqual(
                    [*counts, []],
                    [
                        row[k]
                        for k in ('requests', 'shared_requests', 'reasons')
                    ],
                )

    def test_the_fewest_hosts(self):
        trace = self.file('start,end,vcpus\n' + '1,,32\n' * 7)
        argv = 'simulate', '--trace', trace, '--max-refused', '0%'
        # A node of 120 CPUs holds three, and only kubelet's rule spans two.
        self.assertEqual([2, 1, 2], [r['hosts'] for r in self.rows(*argv)])
        out = self.text(*argv, '--fleet', '1:1x7502:nps4', status=1)
        self.assertIn('No number of these hosts is enough for nova', out)

    def test_a_snapshots_busy_hosts_stay_and_idle_ones_are_added(self):
        trace = self.file('start,end,flavor\n1,,hpc\n')
        argv = '--snapshot', self.snapshot(), '--trace', trace
        rows = self.rows('simulate', *argv, '--max-refused', 0)
        self.assertEqual([2] * 3, [row['hosts'] for row in rows])

    def test_the_manuals_example(self):
        page = pathlib.Path(__file__).parents[3] / 'doc/source/simulate.rst'
        block = re.search(r'console\n\n((?:   .*\n|\n)+)', page.read_text())
        text = textwrap.dedent(block[1]).replace('\\\n', '').rstrip()
        command, _, shown = text.partition('\n')
        self.assertEqual(f'{shown}\n', self.text(*command.split()[2:]))

    def test_bad_input(self):
        trace = self.file('start,end,vcpus\n1,,x\n', 'guests.csv')
        for cause, *argv in (
            ('COUNT:SOURCE', '--fleet', '2x7742'),
            ('--sizes: a size', '--sizes', '2,x'),
            ('every weight is 0', '--sizes', '2:0'),
            ('pins 900 CPUs', '--fleet', '1:2x7742', '--sizes', '900'),
            ('0 for new', '--flavor=vcpus=2', '--cpu-dedicated-set=0-255'),
            ('1:2x7742: ram is not one of', '--fleet', '1:2x7742,ram=1'),
            ('--memory', '--fleet', '1:2x7742,memory=1T'),
            ('memory is given twice', '--fleet=1:2x7742,memory=1,memory=2'),
            ('no CPUs 64', '--fleet=1:1x7502,cpu-shared-set=0-64'),
            (
                'CPUs 3 are both',
                '--fleet=1:1x7502,cpu-shared-set=0-3,cpu-dedicated-set=3-9',
            ),
            ('hw:l3_pinning', '--property', 'hw:l3_pinning=cxx'),
            ('not an extra spec', '--property', 'ccx'),
            ('guests.csv: line 2: vcpus', '--trace', trace),
            ('--load is for generated', '--trace', trace, '--load', 5),
            ('--empty is for --snapshot', '--empty'),
            (
                '--nps is for --fleet',
                '--snapshot',
                self.snapshot(),
                '--nps',
                4,
            ),
        ):
            with self.subTest(cause):
                self.assert_fails(cause, 'simulate', *argv)
        outcome = self.cli('simulate', '--snapshot', self.snapshot())
        self.assertEqual(2, outcome.status)
        self.assertIn('already hold 56 CPUs', outcome.err)
