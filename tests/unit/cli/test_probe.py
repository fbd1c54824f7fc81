# SPDX-License-Identifier: Apache-2.0
import itertools
import os
import pathlib
import pty
import random
import shutil
import subprocess
import unittest
from unittest import mock

from lxml import etree

from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.probe import groups
from nova_epyc.toolkit.probe import program
from nova_epyc.toolkit.probe import runs
from tests import shared
from tests.unit.cli import shell

LATENCY = shared.HOSTS.parent / 'latency'
VERSION_1 = pathlib.Path(__file__).with_name('probe-run-version-1.txt')


class Model:
    """A machine whose CPUs sit on given cores, with noisy latencies."""

    def __init__(self, cores, per_l3, seed=0, near=25, far=120):
        self.cores, self.per_l3 = list(cores), per_l3
        self.near, self.far = near, far
        self.random = random.Random(seed)

    def ns(self, one, other):
        a, b = self.cores[one], self.cores[other]
        if a == b:
            level = 9
        elif a // self.per_l3 == b // self.per_l3:
            level = self.near
        else:
            level = self.far * (1 if a // 16 == b // 16 else 2.2)
        return level * self.random.uniform(0.85, 1.15)

    def groups(self):
        found = {}
        for cpu, core in enumerate(self.cores):
            found.setdefault(core // self.per_l3, []).append(cpu)
        return [cpuset.to_text(cpuset.of(cpus)) for cpus in found.values()]

    def csv(self, scale=1):
        count = len(self.cores)
        return ''.join(
            ','.join(
                f'{scale * self.ns(i, j):.2f}' if j < i else ''
                for j in range(count)
            )
            + '\n'
            for i in range(count)
        )

    def output(self, passes=5, before_pass=lambda number: None):
        cpus = range(len(self.cores))
        lines = [
            'nova-epyc probe 1\nemulated 0\namd 1\nmemory 115',
            f'cpus {" ".join(map(str, cpus))}',
        ]
        for number in range(passes):
            before_pass(number)
            lines += [
                f'{i} {j} {self.ns(i, j):.3f}'
                for i, j in itertools.combinations(cpus, 2)
            ]
        return '\n'.join([*lines, 'end 3.0\n'])


def smt(cores):
    return [*range(cores)] * 2


class TestCase(shell.Mixin, unittest.TestCase):
    def probe(self, text, *more, status=0):
        argv = 'probe', '--from', self.file(text), *more
        return self.rows(*argv, status=status)

    def cpus(self, text, *more):
        return [row['cpus'] for row in self.probe(text, *more)]

    def assert_refuses(self, cause, text, *more):
        self.assert_fails(cause, 'probe', '--from', self.file(text), *more)


class RealMachinesTest(TestCase):
    def test_groups(self):
        if not LATENCY.is_dir():
            self.skipTest(
                f'the latencies of real machines are not in {LATENCY}'
            )
        for name, cores, per_l3 in (
            ('epyc-7773x', 64, 8),
            ('epyc-2x7742', 128, 4),
            ('threadripper-1950x', 16, 4),
            ('xeon-8375c', 64, 32),
        ):
            with self.subTest(name):
                rows = self.probe((LATENCY / f'{name}.csv').read_text())
                self.assertEqual(
                    Model(smt(cores), per_l3).groups(),
                    [row['cpus'] for row in rows],
                )
                for row in rows:
                    self.assertLess(20, row['inside_ns'])
                    self.assertLess(2 * row['inside_ns'], row['outside_ns'])


class GroupsTest(TestCase):
    def test_any_shape_numbering_and_speed(self):
        for seed in range(40):
            pick = random.Random(seed)
            per_l3 = pick.choice([3, 4, 6, 8])
            cores = [*range(per_l3 * pick.randint(2, 5))] * pick.randint(1, 2)
            pick.shuffle(cores)
            model = Model(cores, per_l3, seed)
            for text in model.csv(pick.uniform(0.5, 3)), model.output(3):
                found = groups.find(runs.parse(text))
                self.assertEqual(
                    model.groups(),
                    [cpuset.to_text(group.cpus) for group in found],
                    seed,
                )

    def test_outliers_in_the_step_do_not_hide_it(self):
        model = Model(smt(32), 8)
        rows = [line.split(',') for line in model.csv().splitlines()]
        for cpu, ns in enumerate((33, 39, 46, 55, 66, 80, 95), 1):
            rows[cpu][0] = str(ns)
        text = '\n'.join(map(','.join, rows))
        self.assertEqual(model.groups(), self.cpus(text))

    def test_memory_tells_one_l3_from_none(self):
        [row] = self.probe(Model(range(4), 4).output())
        self.assertEqual(('0-3', None), (row['cpus'], row['outside_ns']))
        self.assertEqual(list('0123'), self.cpus(Model(range(4), 1).output()))
        self.assertEqual(['0-7'], self.cpus(Model(smt(4), 4).csv()))
        self.assert_refuses('one L3 or none', Model(range(4), 1).csv())
        unclear = Model(range(4), 1, far=84).output()
        self.assert_refuses('neither clearly faster than memory', unclear)

    def test_a_socket_is_not_taken_for_an_l3(self):
        scattered = Model([0, 4, 8, 16, 20], 4)
        self.assertEqual(list('01234'), self.cpus(scattered.output()))
        self.assert_refuses('one L3 or none', scattered.csv())
        slow = Model(smt(16), 4)
        self.assertEqual(slow.groups(), self.cpus(slow.csv(scale=5)))

    def test_a_slow_l3_of_another_vendor_is_not_taken_for_several(self):
        output = Model(range(4), 1, far=100).output()
        self.assertEqual(list('0123'), self.cpus(output))
        self.assert_refuses('neither', output.replace('amd 1', 'amd 0'))

    def test_small_l3s_are_not_taken_for_cores(self):
        one_core = Model(smt(20), 1)
        self.assertEqual(one_core.groups(), self.cpus(one_core.output()))
        self.assert_refuses('may have an L3 of its own', one_core.csv())
        two_cores = Model(range(32), 2)
        self.assertEqual(two_cores.groups(), self.cpus(two_cores.output()))
        self.assert_refuses('one L3 or none', two_cores.csv())
        self.assertEqual(
            two_cores.groups(),
            self.cpus(two_cores.csv(), '--topology=2x7302:nosmt'),
        )

    def test_floating_cpus_and_their_share_of_time(self):
        model = Model([0, 1, 2, 8, 9], 4)

        def move(number):
            model.cores[4] = 9 if number % 10 < 3 else 12

        pinned, floating = self.probe(model.output(50, move))
        keys = 'cpus', 'floating', 'shared_time'
        self.assertEqual(['0-2', False, 1], [pinned[key] for key in keys])
        self.assertEqual(['3-4', True, 0.3], [floating[key] for key in keys])
        self.assertAlmostEqual(25, floating['inside_ns'], delta=3)
        self.assertAlmostEqual(120, floating['outside_ns'], delta=10)

    def test_nothing_is_said_of_pinning_without_evidence(self):
        [row] = self.probe(Model(smt(4), 4).csv())
        self.assertEqual((None, None), (row['floating'], row['shared_time']))
        for per_l3 in 1, 2:
            path = self.file(Model(range(4), per_l3).output())
            text = self.text('probe', '--from', path)
            self.assertEqual(per_l3 > 1, 'as pinned CPUs do' in text, text)

    def test_a_floating_guest_breaks_its_claim(self):
        model = Model(range(8), 8)

        def move(_):
            model.cores = model.random.sample(range(64), 8)

        path = self.file(model.output(60, move))
        argv = 'probe', '--from', path, '--topology=1x7763'
        [row] = self.rows(*argv, status=1)
        self.assertAlmostEqual(7 / 63, row['shared_time'], delta=0.03)
        self.assertIn('L3, but float', self.text(*argv, status=1))

    def test_claims(self):
        path = self.file(Model(smt(64), 4).csv())
        argv = 'probe', '--from', path, '--topology'
        self.assertIn('do share one', self.text(*argv, '1x7742'))
        self.assertIn(
            'CPUs 0-7,64-71 are said to share an L3, but are in 2 groups',
            self.text(*argv, '1x7763', status=1),
        )
        self.assert_fails('which the topology lacks', *argv, '1x7302')
        path.write_text(Model(smt(64), 8).csv())
        self.assertIn('but are not said to', self.text(*argv, '1x7742'))

    def test_no_answer(self):
        model = Model(range(8), 4)
        good = model.output()
        self.assert_refuses('emulated', good.replace('ted 0', 'ted 1'))
        self.assert_refuses(
            'too busy', good.replace('end', '0 1 0\n' * 200 + 'end')
        )
        self.assert_refuses(
            'too few samples', good.replace('cpus 0', 'cpus 9 0')
        )
        model.ns = lambda i, j: 25 if abs(i - j) < 3 else 120
        self.assert_refuses('only some of CPUs 0-7', model.csv())
        model.ns = lambda i, j: 15 * 30 ** model.random.random()
        model.cores = range(24)
        self.assert_refuses('no answer', model.csv())
        self.assert_refuses('no answer', model.output())

    def test_heat_maps(self):
        svg = self.folder() / 'map.svg'
        path = self.file(Model([0, 4, 1, 5, 2, 6], 4).csv())
        lines = self.text('probe', '--from', path, '--svg', svg).splitlines()
        self.assertEqual('0 |  ####......|', lines[0])
        self.assertEqual('5 |......####  |', lines[5])
        root = etree.parse(svg).getroot()
        paths = [each.get('d') for each in root.iterfind('.//{*}path')]
        self.assertEqual(30, ''.join(paths).count('M'))
        self.assertIn('1,3,5', list(root.itertext()))


class FilesTest(TestCase):
    def test_version_1(self):
        self.assertEqual(
            # CPUs 0 and 4 have too few samples to count.
            [('0-1', 24.8, 118.0), ('4', None, 118.0)],
            [
                (row['cpus'], row['inside_ns'], row['outside_ns'])
                for row in self.probe(VERSION_1.read_text())
            ],
        )

    def test_files_as_people_save_them(self):
        text = Model(smt(8), 4).csv()
        rows = [line.split(',') for line in text.splitlines()]
        full = [
            [rows[max(i, j)][min(i, j)] or '0' for j in range(16)]
            for i in range(16)
        ]
        labelled = [['', *map(str, range(16))]]
        labelled += [[str(cpu), *row] for cpu, row in enumerate(rows)]
        for variant in (
            text.replace('\n', '\r\n').encode('utf-16'),
            text.replace(',', ';').replace('.', ',').encode('utf-8-sig'),
            text.replace(',', '\t'),
            f'$ cat run.csv\nLatency, 2026\n\n{text}\n\n$ ',
            '\n'.join(line.rstrip(',') for line in text.splitlines()).strip(),
            '\n'.join(','.join(f'"{cell}"' for cell in row) for row in rows),
            '\n'.join(map(','.join, full)),
            '\n'.join(map(','.join, labelled)),
        ):
            self.assertEqual(self.probe(text), self.probe(variant), variant)
        saved = VERSION_1.read_text()
        pasted = f'$ ./probe\n{saved}$ exit\n'.replace('\n', '\r\n')
        self.assertEqual(self.probe(saved), self.probe(pasted))

    def test_bad_files(self):
        saved = VERSION_1.read_text()
        for cause, text in (
            ('found neither', ''),
            ('line 3 has 2 numbers', '20\n20,20\n20,20\n'),
            ("line 3: '-5' is not", '20\n20,20\n20,-5,20\n'),
            ('latency of 0', '20\n20,0\n'),
            ('line 3 has 2 numbers', '9,20,90\n20,9,90\n,90,9\n'),
            ('CPUs from 1', ',1,2,3\n1,,20,90\n2,20,,90\n3,90,90,\n'),
            ('limit is 2048', '5,' * 3000),
            ('cut short', saved[: saved.index('end')]),
            ("'0 7 1' is not a line", saved.replace('0 1 24.100', '0 7 1')),
            ('not version 2', saved.replace('probe 1', 'probe 2')),
        ):
            self.assert_refuses(cause, text)


@unittest.skipUnless(shutil.which('cc'), 'there is no C compiler')
class ProgramTest(TestCase):
    def setUp(self):
        if len(os.sched_getaffinity(0)) < 2:
            self.skipTest('the probe needs two CPUs')

    def source(self, old='', new=''):
        """Return the probe's source, with a short run and one edit."""
        source = self.text('probe', '--source')
        self.assertIn(old, source)
        for seconds in '(3 * SECOND)', '(45 * SECOND)':
            source = source.replace(seconds, f'({seconds} / 15)')
        return source.replace(old, new)

    def test_a_real_run_reads_back_and_shows_progress(self):
        terminal, stderr = pty.openpty()
        self.addCleanup(os.close, terminal)
        self.addCleanup(os.close, stderr)
        with program.compiled(self.source(), '-Wall', '-Werror') as path:
            output = subprocess.check_output([path], stderr=stderr, text=True)
        run = runs.parse(output)
        self.assertEqual(sorted(os.sched_getaffinity(0)), run.cpus)
        self.assertLess(10, run.memory_ns)
        cpuinfo = pathlib.Path('/proc/cpuinfo').read_text()
        self.assertEqual('AuthenticAMD' in cpuinfo, run.amd)
        self.assertIn(b'% measured', os.read(terminal, 100))

    def test_two_cpus_that_are_one_give_no_answer(self):
        pin = 'void pin(long process, int cpu)\n{'
        source = self.source(pin, f'{pin} cpu = cpus[0];')
        saved = self.folder() / 'run.txt'
        with mock.patch.object(program, 'probe_source', lambda: source):
            argv = 'probe', '--save', saved, '--topology=2x9754'
            self.assert_fails('share a host CPU', *argv)
        self.assertFalse(runs.parse(saved.read_text()).samples)

    def test_one_cpu(self):
        allowed = os.sched_getaffinity(0)
        self.addCleanup(os.sched_setaffinity, 0, allowed)
        os.sched_setaffinity(0, {min(allowed)})
        self.assert_fails('needs two CPUs', 'probe')

    def test_sampling_finds_the_groups_of_512_cpus(self):
        """Run the real choice of pairs against a model of the hardware."""
        cores = smt(256)
        random.Random(1).shuffle(cores)
        hardware = f"""
            static int core[] = {{{','.join(map(str, cores))}}};
            static double clock_ns;
            static double model(int a, int b) {{
                clock_ns += 400 * US;
                return core[a] == core[b] ? 9 + a % 2 :
                    core[a] / 8 == core[b] / 8 ? 24 + a % 5 : 110 + b % 30;
            }}
            #define between(a, b, what) model(a, b)
            #define find_cpus() for (; cpu_count < 512; cpu_count++) \\
                cpus[cpu_count] = cpu_count
            #define memory_latency() 115
            #define is_amd() 1
            #define is_emulated() 0
            #define now() clock_ns
            #define pin(process, cpu)
            #define start_partner()
        """
        include = '#include "pairs.h"\n'
        source = program.read('probe.c').replace(include, include + hardware)
        with program.compiled(program.with_header(source)) as path:
            run = runs.parse(program.run(path))
        self.assertLess(run.seconds, 46)
        self.assertLess(len(run.samples), 512 * 511 / 2 / 3)
        self.assertEqual(
            Model(cores, 8).groups(),
            [cpuset.to_text(group.cpus) for group in groups.find(run)],
        )

    def test_without_a_compiler(self):
        with mock.patch.dict(os.environ, CC=str(self.folder() / 'cc')):
            self.assert_fails('apt install gcc', 'probe')
        with mock.patch.dict(os.environ, CC='false'):
            self.assert_fails('false failed', 'probe')
