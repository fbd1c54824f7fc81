# SPDX-License-Identifier: Apache-2.0
"""``topology``, ``plan``, ``flavor check`` and ``host advise``."""

import json
import textwrap
import unittest

from oslo_config import cfg

from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit import picture
from nova_epyc.toolkit.readers import parts
from tests.unit.cli import samples
from tests.unit.cli import shell


class TestCase(shell.Mixin, unittest.TestCase):
    pass


class TopologyTest(TestCase):
    def test_rows(self):
        rows = self.rows('topology', '2x7742', '--nps=4')
        self.assertEqual(32, len(rows))
        self.assertEqual(
            [1, 7, 15, '124-127,252-255'],
            [rows[-1][key] for key in ('socket', 'node', 'ccd', 'cpus')],
        )
        self.assertEqual(
            self.rows('topology', '2x7742', '--nps=l3', '--no-smt'),
            self.rows('topology', '2x7742:l3numa:nosmt'),
        )

    def test_it_says_where_ccds_came_from(self):
        path = self.file(samples.lscpu_e())
        for options, counts, origin in (
            ([], '8 CCDs', 'assumed'),
            (['--generation=rome'], '4 CCDs', 'generation'),
            (['--ccx-per-ccd=4'], '2 CCDs', 'ccx_per_ccd'),
        ):
            lines = self.text('topology', path, *options).splitlines()
            self.assertIn(counts, lines[0])
            self.assertIn(origin, lines[1])
        self.assert_fails('not divide', 'topology', path, '--ccx-per-ccd=3')

    def test_omp_places(self):
        out = self.text('topology', '2x7742', '--omp-places')
        self.assertEqual('{0:4,128:4},{4:4,132:4},', out[:24])
        self.assertEqual(32, out.count('{'))

    def test_the_map(self):
        host = parts.synthetic(parts.Part('rome', 2, 2), sockets=1)
        guests = [
            picture.Occupant(
                'web', cpuset.parse('2-3,10'), cpuset.parse('11')
            ),
            picture.Occupant('db', cpuset.parse('3-4')),
        ]
        self.assertEqual(
            textwrap.dedent("""\
                socket 0
                  node 0 (256 GiB)
                    CCD 0  [-- --] [AA !+]  0-3,8-11
                    CCD 1  [B. ..] [.. ..]  4-7,12-15

                A web  2-3,10  fences 11
                B db   3-4
                . free  + fenced  - not dedicated  ! in two guests"""),
            picture.occupancy(host, guests, cpuset.parse('2-7,10-15')),
        )


class PlanTest(TestCase):
    def test_the_reference_guest(self):
        flavor = shell.flavor(
            240, 'ccx', 'ram=200G', 'hw:numa_nodes=2', 'hw:mem_page_size=1GB'
        )
        [row] = self.rows('plan', '2x7742', '--flavor', flavor)
        cores = [*range(4, 64), *range(68, 128)]
        self.assertEqual([c + t for c in cores for t in (0, 128)], row['pins'])
        self.assertEqual('2x15x4x2', row['shape'])
        self.assertIn('<sibling id="1" value="32"/>', row['xml'])

    def test_the_guest_that_does_not_fit_gets_the_reason(self):
        argv = (
            'plan',
            '2x7742',
            '--flavor',
            shell.flavor(16, 'ccd', 'count=99'),
        )
        rows = self.rows(*argv, status=1)
        self.assertEqual([True] * 14 + [False], [row['fits'] for row in rows])
        self.assertIn(
            'Guest 15 (ccd.16) does not fit: it needs 1 free CCD on one node',
            self.text(*argv, status=1),
        )

    def test_the_host_can_be_set_up(self):
        flavor = '--flavor', shell.flavor(8, 'ccx', 'hw:mem_page_size=1GB')
        [row] = self.rows(
            'plan', '1x7742', *flavor, '--cpu-dedicated-set=0-127'
        )
        self.assertEqual(0, row['pins'][0])
        [row] = self.rows(
            'plan', '1x7742', *flavor, '--huge-pages=7', status=1
        )
        self.assertEqual('free-memory', row['code'])
        self.assert_fails(
            'no CPUs 128',
            'plan',
            '1x7742',
            *flavor,
            '--cpu-dedicated-set=0-128',
        )

    def test_a_flavor_from_the_client_and_a_policy_from_the_image(self):
        shown = {
            'name': 'hpc',
            'vcpus': 8,
            'ram': 2048,
            'swap': '',
            'properties': {'hw:l3_pinning': 'ccx'},
        }
        path = self.file(json.dumps(shown).encode('utf-16'))
        argv = 'plan', '2x7742', '--flavor', path
        self.assert_fails('needs hw:cpu_policy', *argv)
        [row] = self.rows(*argv, '--image-property=hw_cpu_policy=dedicated')
        self.assertEqual(['hpc', '1x1x4x2'], [row['flavor'], row['shape']])

    def test_a_value_may_hold_commas(self):
        flavor = shell.flavor(
            4, 'core', 'hw:cpu_realtime_mask=0-3,^0', 'hw:cpu_realtime=yes'
        )
        [row] = self.rows('plan', '2x7742', '--flavor', flavor)
        self.assertIn('<emulatorpin cpuset="4"/>', row['xml'])

    def test_locked_memory_in_either_spelling(self):
        small = 'hw:mem_page_size=small'
        for locked, specs, options in (
            (False, [], []),
            (True, ['hw:locked_memory=true'], []),
            (True, [], ['--image-property=hw_locked_memory=true']),
        ):
            flavor = shell.flavor(4, 'core', small, *specs)
            [row] = self.rows('plan', '1x7742', '--flavor', flavor, *options)
            self.assertEqual(locked, '<locked/>' in row['xml'])
            self.assertNotIn('nosharepages', row['xml'])

    def test_an_iommu_is_wide_and_not_for_encrypted_memory(self):
        specs = 'hw:numa_nodes=2', 'hw:l3_domains=20'
        argv = 'plan', '2x9654', '--image-property=hw_machine_type=q35'
        [row] = self.rows(*argv, '--flavor', shell.flavor(240, 'ccx', *specs))
        self.assertIn('aw_bits="48"', row['xml'])
        for key in 'hw:sev=true', 'hw:mem_encryption=true':
            flavor = shell.flavor(240, 'ccx', *specs, key)
            [row] = self.rows(*argv, '--flavor', flavor)
            self.assertNotIn('<iommu', row['xml'])
            flavor = shell.flavor(280, 'ccx', *specs, key)
            [row] = self.rows(*argv, '--flavor', flavor, status=1)
            self.assertIn('encrypted memory', row['reason'])

    def test_bad_flavors(self):
        for cause, flavor in (
            ('no such file', 'm1.small'),
            ('needs vcpus', 'ram=1'),
            ('vcpus must be', 'vcpus=0'),
            ('ram must be', 'vcpus=1,ram=lots'),
            ('given twice', 'vcpus=1,vcpus=2'),
            ('cpus is neither', 'vcpus=1,cpus=2'),
            ('hw:l3_pinning must be', shell.flavor(2, 'die')),
            ('no hw:l3_pinning', 'vcpus=2'),
            ('16384 vCPUs', shell.flavor(999_999_999)),
            ('not a flavor', self.file('{"id": 1}')),
        ):
            self.assert_fails(cause, 'plan', '2x7742', '--flavor', flavor)


class FlavorCheckTest(TestCase):
    def test_ten_vcpus(self):
        rome, milan = self.rows(
            'flavor', 'check', shell.flavor(10), '2x7742', '2x7763'
        )
        keys = 'used', 'fenced', 'guests', 'shape', 'live_migrates_to'
        self.assertEqual(
            [10, 6, 14, '1x5x1x2', ['2x7742', '2x7763']],
            [rome[k] for k in keys],
        )
        self.assertEqual(
            [10, 6, 14, '1x1x5x2', ['2x7763']], [milan[k] for k in keys]
        )
        self.assertIn('show as 5 caches; take 12', rome['advice'][0])
        self.assertNotIn('caches', str(milan['advice']))

    def test_a_socket_that_spans_cells(self):
        for sockets, warned in (1, True), (2, False):
            specs = 'hw:numa_nodes=2', f'hw:cpu_sockets={sockets}'
            flavor = shell.flavor(16, 'ccx', *specs)
            [row] = self.rows('flavor', 'check', flavor, '2x7742')
            self.assertEqual(warned, 'spans NUMA cells' in str(row['advice']))

    def test_the_advice_on_migration_works(self):
        hosts = '2x7763', '2x7742'
        milan, _ = self.rows('flavor', 'check', shell.flavor(16), *hosts)
        self.assertIn(
            'to live-migrate to 2x7742, set [epyc] max_die_cores = 4 and '
            'hw:epyc_cpu_model=EPYC-Rome',
            milan['advice'],
        )
        flavor = shell.flavor(16, 'ccx', 'hw:epyc_cpu_model=EPYC-Rome')
        milan, _ = self.rows('flavor', 'check', flavor, *hosts)
        self.assertIn('running shape', milan['obstacles'][0])
        milan, _ = self.rows(
            'flavor', 'check', flavor, *hosts, '--max-die-cores=4'
        )
        self.assertEqual(list(hosts), milan['live_migrates_to'])

    def test_an_encrypted_guest_moves_live_nowhere(self):
        flavor = shell.flavor(8, 'ccx', 'hw:sev=true')
        [row] = self.rows('flavor', 'check', flavor, '2x7742')
        self.assertEqual(['2x7742: its memory is encrypted'], row['obstacles'])

    def test_a_flavor_too_large_for_a_node(self):
        argv = 'flavor', 'check', shell.flavor(48), '2x7742:nps4'
        text = self.text(*argv, status=1)
        self.assertIn('needs 6 free CCXs on one node', text)
        self.assertIn('would fit with hw:numa_nodes=2', text)


class AdviseTest(TestCase):
    def values(self, *argv):
        rows = self.rows('host', 'advise', *argv)
        return {row['name']: row['value'] for row in rows}

    def advise(self, *argv):
        row = self.values(*argv)
        return row['cpu_shared_set'], row['ccds_lost'], row['ccxs_lost']

    def test_the_reference_host_as_oslo_config_reads_it(self):
        conf = cfg.ConfigOpts()
        conf.register_opt(cfg.IntOpt('reserved_host_memory_mb'))
        for name in 'cpu_shared_set', 'cpu_dedicated_set':
            conf.register_opt(cfg.StrOpt(name), 'compute')
        text = self.text('host', 'advise', '2x7742')
        conf(['--config-file', str(self.file(text))])
        self.assertEqual(
            '0-3,64-67,128-131,192-195', conf.compute.cpu_shared_set
        )
        self.assertEqual(
            '4-63,68-127,132-191,196-255', conf.compute.cpu_dedicated_set
        )
        self.assertEqual(24 * 1024, conf.reserved_host_memory_mb)
        self.assertIn('hugepagesz=1G hugepages=232 ', text)
        self.assertIn('2 of 16 whole CCDs and 2 of 32 whole CCXs', text)

    def test_the_cost_of_a_core_on_each_node(self):
        host = '2x7763:nps4'
        self.assertEqual(
            ('0-7,64-71,128-135,192-199', 2, 2), self.advise(host)
        )
        self.assertEqual(8, self.advise(host, '--keep=core-per-node')[1])
        self.assertEqual(
            ('16-23,32,64-71,144-151,160,192-199', 3, 3),
            self.advise(host, '--io-node=1', '--io-node=2'),
        )

    def test_the_host_joins_what_dpdk_has_broken(self):
        row = self.values('2x7742', '--taken=8,72-75')
        self.assertEqual('8,72-75,136,200-203', row['taken_cpus'])
        self.assertEqual('9-11,76-79,137-139,204-207', row['cpu_shared_set'])
        self.assertEqual([2, 3], [row['ccds_lost'], row['ccxs_lost']])
        self.assertFalse(
            cpuset.parse(row['cpu_dedicated_set'])
            & cpuset.parse(f'{row["taken_cpus"]},{row["cpu_shared_set"]}')
        )

    def test_memory(self):
        row = self.values('2x7742', '--huge-pages=200')
        self.assertIn(' hugepages=200 ', row['command_line'])
        row = self.values('2x7742', '--huge-pages=0', '--no-sev')
        self.assertNotRegex(row['command_line'], 'hugepage|sev')
        files = samples.sysfs()
        files[f'{samples.SYSTEM}/node/node1/meminfo'] = 'MemTotal: 104857600'
        row = self.values(self.file(samples.tar(files)))
        self.assertIn(' hugepages=0:29,1:90 ', row['command_line'])

    def test_bad_options(self):
        for cause, option in (
            ('no CPUs 256', '--taken=256'),
            ('limit of', '--taken=0-4000000000'),
            ('too few free cores', '--taken=0-127'),
            ('no node 2', '--io-node=2'),
            ('do not fit', '--huge-pages=300'),
        ):
            self.assert_fails(cause, 'host', 'advise', '2x7742', option)
