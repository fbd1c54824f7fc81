# SPDX-License-Identifier: Apache-2.0
"""Pinned, shared and mixed hosts: the advice, and the checks' fixes."""

import collections
import dataclasses
import random
import re
import unittest

from nova_epyc import errors
from nova_epyc.cmd import host_advise
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.toolkit.advice import checks
from nova_epyc.toolkit.advice import findings
from nova_epyc.toolkit.advice import novaconf
from nova_epyc.toolkit.readers import parts
from nova_epyc.toolkit.readers import trees
from tests.unit.cli import samples
from tests.unit.cli import shell

GIB = 1 << 20
CPU = f'{samples.SYSTEM}/cpu'
CPU_CHECKS = 'cpu-sets', 'l3-boundaries', 'kept-cpus'


class Files(trees.Tree):
    def __init__(self, files):
        self.files = files

    def _read(self, path):
        return str(self.files[path]).encode() if path in self.files else None

    def _names(self, path):
        inside = (p for p in self.files if p.startswith(f'{path}/'))
        return {p[len(path) + 1 :].split('/')[0] for p in inside}


def devices(nodes):
    return {
        f'sys/bus/pci/devices/{node}/{name}': value
        for node in nodes
        for name, value in (('class', '0x020000'), ('numa_node', node))
    }


def boot(host, command_line):
    """The host and its files, as a kernel with untuned defaults has them."""
    given = dict(word.split('=', 1) for word in command_line.split())
    pages, counts = collections.Counter(), given.get('hugepages', '0')
    if ':' in counts:
        for node, count in (each.split(':') for each in counts.split(',')):
            pages[int(node)] = int(count)
    else:
        pages.update(n % len(host.nodes) for n in range(int(counts)))
    nodes = tuple(
        dataclasses.replace(n, pages=(model.PagePool(GIB, pages[n.id]),))
        for n in host.nodes
    )
    thp = given.get('transparent_hugepage', 'always')
    governor = given.get('cpufreq.default_governor', 'schedutil')
    deepest = given.get('processor.max_cstate', 3)
    return dataclasses.replace(host, nodes=nodes), {
        'proc/cmdline': command_line,
        'proc/sys/kernel/numa_balancing': int('numa_balancing' not in given),
        'sys/kernel/mm/transparent_hugepage/enabled': f'[{thp}]',
        'sys/module/kvm_amd/parameters/npt': given.get('kvm_amd.npt', 0),
        f'{CPU}/cpufreq/policy0/scaling_governor': governor,
        f'{CPU}/cpu0/cpuidle/state{deepest}/name': 'C',
    }


def any_host(rng, part):
    """Its name on the command line, and the host."""
    modes = ['0', '1', '2', 'l3'] + ['4'] * (parts.PARTS[part].ccds % 4 == 0)
    name, nps = f'{rng.choice("12")}x{part}', rng.choice(modes)
    smt, memory = rng.random() < 0.8, rng.choice((64, 256, 377, 1536))
    argv = [
        name,
        f'--nps={nps}',
        f'--memory={memory}',
        *['--no-smt'] * (not smt),
    ]
    return argv, parts.named(name, nps=nps, smt=smt, memory_gib=memory)


def some(rng, items, most):
    return rng.sample(items, min(len(items), rng.randint(0, most)))


def cores_of(host, cpus):
    return cpuset.union(host.core_of[cpu] for cpu in cpus)


def check(host, text, files, taken):
    conf = novaconf.read({'nova.conf': text})
    return checks.run(findings.HostFacts(host, Files(files), conf, taken))


def warnings(results, names=checks.CHECKS):
    return {n: results[n] for n in names if results[n].status == 'warning'}


def sets_in(text):
    found = dict(re.findall(r'cpu_(\w+)_set = ([-0-9,]+)', text))
    return [cpuset.parse(found.get(k, '')) for k in ('dedicated', 'shared')]


def conf(dedicated, shared):
    return (
        f'[compute]\ncpu_dedicated_set = {dedicated}\n'
        f'cpu_shared_set = {shared}\n'
    )


class PropertyTest(unittest.TestCase):
    ROUNDS = 2

    def test_whatever_is_advised_passes_the_checks(self):
        rng = random.Random(1)
        command = host_advise.HostAdvise(None, None)
        parser = command.get_parser('host advise')
        cases = [
            (part, role)
            for part in parts.PARTS
            for role in ('pinned', 'shared', 'mixed')
        ] * self.ROUNDS
        refused = 0
        for part, role in cases:
            argv, host = any_host(rng, part)
            taken = some(rng, cpuset.members(host.cpus), rng.choice((0, 6)))
            io_nodes = some(rng, [node.id for node in host.nodes], 2)
            argv += [f'--role={role}', f'--taken={",".join(map(str, taken))}']
            argv += [f'--io-node={node}' for node in io_nodes]
            keep = rng.choice(
                ('ccx-per-socket', 'core-per-socket', 'core-per-node')
            )
            pages = rng.choice((0, 1, 5, 50, 60, 62, 200, 243, 250))
            options = [
                f'--keep={keep}',
                f'--huge-pages={pages}',
                f'--dpdk-pages={rng.randint(1, 3)}',
                '--no-sev',
                '--passthrough',
                *['--realtime'] * (role != 'shared'),
                *[f'--shared-percent={rng.randint(1, 99)}']
                * (role == 'mixed'),
            ]
            argv += [each for each in options if rng.random() < 0.4]
            try:
                text = command.report(parser.parse_args(argv)).text
            except errors.InputError:
                refused += 1
                continue
            host, files = boot(host, text.splitlines()[-1].lstrip('# '))
            files |= devices(io_nodes)
            results = check(host, text, files, cores_of(host, taken))
            self.assertEqual({}, warnings(results), ' '.join(argv))
            unseen = {n for n, r in results.items() if r.status == 'unknown'}
            # The advice says nothing of these.
            self.assertEqual(
                {'numad', 'ksm', 'tuned', 'mitigations', 'interrupts'},
                unseen - {'avic', 'sched-cache'},
            )
        self.assertLess(refused, len(cases) / 4)

    def test_a_fix_ends_every_warning_about_the_cpu_sets(self):
        rng, fixed = random.Random(2), 0
        for part in list(parts.PARTS) * self.ROUNDS:
            argv, host = any_host(rng, part)
            cpus = cpuset.members(host.cpus)
            first, last = sorted(rng.sample(range(len(cpus)), 2))
            dedicated = cpuset.of(cpus[first : last + 1])
            if rng.random() < 0.7:
                dedicated = cores_of(host, cpuset.members(dedicated))
            shared = host.cpus & ~dedicated ^ cpuset.of(some(rng, cpus, 2))
            taken = cores_of(host, some(rng, cpus, 2))
            files = devices(some(rng, [node.id for node in host.nodes], 2))
            text = conf(cpuset.to_text(dedicated), cpuset.to_text(shared))
            found = warnings(check(host, text, files, taken), CPU_CHECKS)
            for fix in {result.fix for result in found.values()}:
                if 'host advise' not in fix:
                    fixed += 1
                    mended = conf(*map(cpuset.to_text, sets_in(fix)))
                    results = check(host, mended, files, taken)
                    self.assertEqual(
                        {}, warnings(results, CPU_CHECKS), (argv, text, fix)
                    )
                    self.assertFalse(cpuset.union(sets_in(fix)) & taken)
        self.assertGreater(fixed, len(parts.PARTS))


class AdviseTest(shell.Mixin, unittest.TestCase):
    def advise(self, line):
        found = collections.defaultdict(str)
        for row in self.rows('host', 'advise', *line.split()):
            found[row['name']] = f'{found[row["name"]]} {row["value"]}'.strip()
        return found

    def test_a_shared_host(self):
        found = self.advise('2x7763 --role=shared')
        self.assertEqual(
            '1-63,65-127,129-191,193-255', found['cpu_shared_set']
        )
        self.assertEqual('', found['cpu_dedicated_set'])
        self.assertEqual('', found['ram_allocation_ratio'])
        self.assertNotRegex(found['command_line'], 'hugepage|numa_bal|irq')

    def test_a_mixed_host_is_split_on_ccds_on_every_node(self):
        for line, dedicated, pages in (
            ('2x7763 --shared-percent=60%', '40-63,104-127', '88'),
            ('1x7742:nps2 --shared-percent=70', '24-31,56-63', '58'),
            (
                '1x7763:nps4 --shared-percent=99',
                '8-15,24-31,40-47,56-63',
                '117',
            ),
            # Here a node is one CCD, and cannot be split.
            ('1x7513:nps4 --role=mixed', '16-31', '0:0,1:0,2:58,3:58'),
        ):
            found = self.advise(f'{line} --no-smt')
            self.assertEqual(dedicated, found['cpu_dedicated_set'])
            self.assertRegex(found['command_line'], f'hugepages={pages} ')
            self.assertNotIn('never', found['command_line'])

    def test_nfv(self):
        found = self.advise(
            '2x7313:nosmt --role=mixed --taken=1,17 --dpdk-pages=2 --realtime'
        )
        self.assertEqual(
            'node:0,size:1GB,count:2 node:1,size:1GB,count:2',
            found['reserved_huge_pages'],
        )
        self.assertEqual(str(26214 + 4096), found['reserved_host_memory_mb'])
        self.assertIn(
            'irqaffinity=0,2-7,16,18-23 '
            'isolcpus=managed_irq,domain,1,8-15,17,24-31 '
            'nohz_full=1,8-15,17,24-31 rcu_nocbs=1,8-15,17,24-31 iommu=pt ',
            found['command_line'],
        )
        kernel = self.advise('1x7313 --passthrough')['command_line']
        self.assertIn('iommu=pt', kernel)
        self.assertNotIn('isolcpus', kernel)

    def test_what_cannot_be_done(self):
        for cause, line in (
            ('need dedicated CPUs', '--role=shared --realtime'),
            ('for --role mixed', '--role=pinned --shared-percent=5'),
            ('too few free CCDs', '--role=mixed --taken=0-11'),
            ('would have 1', '--huge-pages=1 --dpdk-pages=2'),
            ('at most 243', '--huge-pages=250'),
        ):
            self.assert_fails(cause, 'host', 'advise', '1x7313', *line.split())


class FixTest(shell.Mixin, unittest.TestCase):
    def test_the_fix_is_the_smallest_change(self):
        # Each CCX is 8 cores, and the second socket starts at 32.
        for before, taken, after in (
            (('18-31,48-63', '1-17,33-47'), '', ('16-31,48-63', '1-15,33-47')),
            (('22-31,48-63', '1-21,33-47'), '', ('24-31,48-63', '1-23,33-47')),
            (('20-31,48-63', '1-19,33-47'), '', ('16-31,48-63', '1-15,33-47')),
            # The cores of a mixed host that are in neither set stay so.
            (('2-15', '16-63'), '', ('8-15', '2-7,16-63')),
            (('8-63', '0-5'), '6-7', ('8-31,33-63', '0-5,32')),
            (
                ('8-31,40-63', '0-7,32-39'),
                '2,9',
                ('8,10-31,40-63', '0-1,3-7,32-39'),
            ),
            (('', '0-63'), '2', ('', '0-1,3-63')),
            (('0-63', '0,32'), '', ('1-31,33-63', '0,32')),
        ):
            self.assertEqual(after, self.fix('2x7513:nosmt', before, taken))

    def test_sets_that_split_every_core_keep_their_sizes(self):
        self.assertEqual(
            ('8-15,24-31', '0-7,16-23'), self.fix('1x7313', ('0-15', '16-31'))
        )

    def fix(self, host, before, taken=''):
        option = f'--config-file={self.file(conf(*before))}'
        rows = self.rows(
            'host', 'check', host, option, '--taken', taken, status=1
        )
        [fix] = {row['fix'] for row in rows if row['status'] == 'warning'}
        return tuple(map(cpuset.to_text, sets_in(fix)))
