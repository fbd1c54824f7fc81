# SPDX-License-Identifier: Apache-2.0
"""Every format, as tools write it and as people mangle it."""

import contextlib
import gzip
import io
import json
import os
import re
import shutil
import tarfile
import unittest

import hypothesis
from hypothesis import strategies as st

from nova_epyc import errors
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.readers import parts
from nova_epyc.toolkit.readers import pasted
from nova_epyc.toolkit.readers import sources
from nova_epyc.toolkit.readers import sysfs
from nova_epyc.toolkit.readers import trees
from tests import shared
from tests.unit import strategies
from tests.unit.cli import samples
from tests.unit.cli import shell

LAYOUT = samples.layout(samples.HOST)


def from_tar(data):
    return sysfs.read(trees.Archive(trees.unpacked(data)))


class RealMachinesTest(shell.Mixin, unittest.TestCase):
    def test_each_reads_as_expected(self):
        machines = json.loads(shared.read(self, 'expected.json'))
        self.assertTrue(machines)
        for name, expected in machines.items():
            with self.subTest(name):
                host, _ = sources.load(str(shared.HOSTS / name))
                found = {
                    'sockets': len(host.sockets),
                    'numa_nodes': len(host.nodes),
                    'logical_cpus': host.cpus.bit_count(),
                    'threads_per_core': host.threads_per_core,
                    'l3_domains': [
                        cpuset.to_text(each.cpus) for each in host.l3_domains
                    ],
                }
                known = {k: v for k, v in expected.items() if v is not None}
                self.assertEqual(known, {key: found[key] for key in known})
                if not host.l3_domains:
                    self.assert_fails(
                        'capture', 'topology', shared.HOSTS / name
                    )

    def test_ccds_and_distances(self):
        shared.read(self, 'expected.json')
        for name, source, ccds, distance in (
            ('hwloc-naples-2x7551-v1.xml', 'generation', 8, 16),
            ('hwloc-turin-2x9555-nps4.xml', 'die_id', 16, 12),
            ('sysfs-sparse-genoa-2x9354.tar.gz', 'die_id', 16, None),
            ('sysfs-sparse-rome-2x7742.tar.gz', 'generation', 16, None),
            ('lscpu-e-rome-2x7742-nps4.txt', 'one-l3-each', 32, None),
        ):
            host, _ = sources.load(str(shared.HOSTS / name))
            self.assertEqual(
                (source, ccds, distance),
                (
                    host.ccd_source,
                    len(host.ccds),
                    host.nodes[0].distances.get(1),
                ),
            )

    def test_files_of_the_wrong_kind_say_what_to_capture(self):
        for name, capture in (
            ('derived-lscpu-J-summary-naples-2x7451.json', 'lscpu -J -e'),
            ('domcaps-rome-nosev.xml', 'virsh capabilities'),
        ):
            self.assert_fails(
                capture, 'topology', self.file(shared.read(self, name))
            )


class TextTest(shell.Mixin, unittest.TestCase):
    def test_saving_and_pasting_change_nothing(self):
        changes = {
            'as is': str.encode,
            'CRLF': lambda t: t.replace('\n', '\r\n').encode(),
            'CR': lambda t: t.replace('\n', '\r').encode(),
            'BOM': lambda t: t.encode('utf-8-sig'),
            'UTF-16': lambda t: t.replace('\n', '\r\n').encode('utf-16'),
            'UTF-16BE': lambda t: t.encode('utf-16-be'),
            'blank lines': lambda t: f'\n{t}'.replace('\n', '\n \n').encode(),
            'no last newline': lambda t: t.strip().encode(),
            'prompts': lambda t: (
                f'[root@cpu-1 ~]# lscpu -e=CPU,NODE\n{t}[root@cpu-1 ~]# '
            ).encode(),
            'clock prompts': lambda t: (
                f'10:02 a@b $ x\n{t}10:03 a@b $'.encode()
            ),
            'colour': lambda t: f'\x1b[1;32m$\x1b[0m cat x\n{t}'.encode(),
            'fenced': lambda t: f'```\n{t}```\n'.encode(),
            'gzip': lambda t: gzip.compress(t.encode()),
        }
        for name, write in samples.TEXTS.items():
            for change, apply in changes.items():
                with self.subTest(name, change=change):
                    host = sources.from_bytes(apply(write()))
                    self.assertEqual(LAYOUT, samples.layout(host))

    def test_lscpu_columns_in_any_order(self):
        lines = [line.split()[::-1] for line in samples.lscpu_e().splitlines()]
        data = '\n'.join(map(' '.join, lines)).encode()
        self.assertEqual(LAYOUT, samples.layout(sources.from_bytes(data)))

    def test_a_missing_node_column_is_assumed_aloud(self):
        table = re.sub(r'(?m)^(\s*\S+) +\S+', r'\1', samples.lscpu_e())
        status, out, err = self.cli('topology', self.file(table))
        self.assertEqual(0, status)
        self.assertIn('2 nodes', out)
        self.assertIn('no NODE column', err)

    def test_a_missing_row_is_assumed_offline_aloud(self):
        table = re.sub(r'(?m)^5,.*', '', samples.lscpu_p())
        self.assertIn(
            'out CPUs 5:', self.cli('topology', self.file(table)).err
        )

    def test_offline_cpus(self):
        for table, last in (
            (samples.lscpu_e(), ' 31    -      -    - -        no'),
            (samples.lscpu_p(), '31,,,,,'),
        ):
            lines = [*table.splitlines()[:-1], last]
            host = sources.from_bytes('\n'.join(lines).encode())
            self.assertEqual('0-30', cpuset.to_text(host.cpus))

    def test_truncation_is_named(self):
        for name, write in samples.TEXTS.items():
            whole = write()
            lines = whole.splitlines(keepends=True)
            for cut in whole[: len(whole) * 2 // 3], ''.join(lines[:-3]):
                with self.subTest(name):
                    self.assert_fails('truncated', 'topology', self.file(cut))

    def test_contradictions_are_named(self):
        table, xml = samples.lscpu_p(), samples.capabilities()
        for cause, content in (
            ('CPU 0 is listed twice', table + '0,0,0,0,,0,0,0,0\n'),
            ('more than one L3', table.replace('0,0,0,0\n', '0,0,0,1\n', 1)),
            ('more than one NUMA', table.replace('16,0,0,0', '16,0,0,1')),
            ("CPU is 'n/a'", table.replace('16,0,0,0', 'n/a,0,0,0')),
            ("CORE is 'x'", table.replace('16,0,0,0', '16,x,0,0')),
            ('in two L3', xml.replace('cpus="0-1,', 'cpus="0-2,')),
            (
                'no PU',
                re.sub('<object type="PU".*', '', samples.hwloc(), count=1),
            ),
            ('version', samples.hwloc(version='4.0')),
            ('empty', '\n'),
            ('not a known format', b'\x7fELF\x02\x01\x01\0\0\0'),
            ('lscpu -e', 'Architecture:  x86_64\nCPU(s):  256\n'),
            ('not a known format', 'hello\n'),
        ):
            with self.subTest(cause):
                self.assert_fails(cause, 'topology', self.file(content))

    def test_limits(self):
        xml = samples.capabilities()
        for content in (
            xml.replace('cpus="0-1,', 'cpus="0-4000000000,'),
            xml.replace('<cpu id="0"', '<cpu id="4000000000"'),
            samples.lscpu_p() + '16384,0,0,0,,0,0,0,0\n',
            samples.lscpu_p() + '\n' * 100_000,
            samples.lscpu_p() + '1,' * 1000,
            '{"cpus": [' + '{},' * 600_000 + '{}]}',
            xml.replace('<cache>', '<cache>' + '<bank level="3"/>' * 20_000),
            xml.replace('<cache>', '<cache>' + '<a/>' * 600_000),
            samples.hwloc().replace('cpuset="', 'cpuset="0x1' + ',' * 600),
            gzip.compress(b' ' * (pasted.MAX_BYTES + 1), 1),
        ):
            self.assert_fails('limit of', 'topology', self.file(content))
        self.assert_fails('limit of 64 MiB', 'topology', '/dev/zero')

    def test_entities_are_not_expanded(self):
        secret = self.file('hunter2')
        for entity in '"0-1"', f'SYSTEM "file://{secret}"':
            xml = f'<!DOCTYPE capabilities [<!ENTITY e {entity}>]>\n' + (
                samples.capabilities().replace('x86_64', '&e;')
            )
            self.assert_fails('declares entities', 'topology', self.file(xml))


class SysfsTest(shell.Mixin, unittest.TestCase):
    def test_a_tree_or_an_archive_from_any_depth(self):
        files = samples.sysfs()
        root = samples.write(files, self.folder())
        self.assertEqual(samples.HOST, sources.load(str(root))[0])
        inner = {
            p.removeprefix(f'{samples.SYSTEM}/'): v for p, v in files.items()
        }
        for source in (
            root / 'sys',
            root / samples.SYSTEM,
            self.file(samples.tar(files, 'w')),
            self.file(samples.tar(files, 'w:bz2', './')),
            self.file(samples.tar(files, 'w:xz', 'compute-1/')),
            self.file(samples.tar(inner)),
        ):
            host, _ = sources.load(str(source))
            self.assertEqual(LAYOUT, samples.layout(host))

    def test_the_generation_needs_no_cpuinfo(self):
        alias = 'cpu:type:x86,ven0002fam0019mod00A0:feature:,0000'
        files = samples.sysfs() | {
            'proc/cpuinfo': '',
            f'{samples.SYSTEM}/cpu/modalias': alias,
        }
        self.assertEqual(
            'bergamo', from_tar(samples.tar(files)).generation.name
        )

    def test_an_archive_is_not_extracted(self):
        folder = self.folder()
        files = {**samples.sysfs(), f'../../../..{folder}/escaped': 'x'}
        with contextlib.chdir(folder):
            self.text('topology', self.file(samples.tar(files)))
        self.assertEqual([], os.listdir(folder))

    def test_incomplete_copies_are_named(self):
        files = samples.sysfs()
        for cause, lost in (
            ('CPU 31 is online', '/cpu31/'),
            ('node 1 is online', '/node1/'),
            ('holds no CPU', '/cpu/'),
            ('capture', '/cache/'),
        ):
            rest = {path: v for path, v in files.items() if lost not in path}
            self.assert_fails(cause, 'topology', self.file(samples.tar(rest)))
        plain, packed = samples.tar(files, 'w'), samples.tar(files)
        for cut in (
            plain[: 100 * 1024],
            packed[:-4],
            packed[: len(packed) // 2],
        ):
            self.assert_fails('truncated', 'topology', self.file(cut))

    def test_a_claimed_size_is_refused_unread(self):
        member = tarfile.TarInfo('sys/big')
        member.size = 1 << 32
        self.assert_fails('limit of', 'topology', self.file(member.tobuf()))

    def test_this_machine(self):
        if not os.path.isdir('/sys/devices/system/cpu/cpu0/topology'):
            self.skipTest('this machine has no sysfs')
        host, _ = sources.load('/')
        self.assertEqual(
            os.sysconf('SC_NPROCESSORS_ONLN'), host.cpus.bit_count()
        )

    def test_a_libvirt_uri(self):
        if not shutil.which('virsh'):
            self.skipTest('virsh is not installed')
        # libvirt's built-in test driver, which needs no daemon.
        host, _ = sources.load('test:///default')
        self.assertEqual((2, 16), (len(host.nodes), host.cpus.bit_count()))
        self.assert_fails(
            'libvirt: ', 'topology', f'test://{self.folder()}/no'
        )


@st.composite
def hosts(draw):
    part = parts.Part(
        draw(st.sampled_from(['rome', 'milan'])),
        draw(st.sampled_from([2, 4])),
        draw(st.integers(1, 3)),
    )
    return parts.synthetic(
        part,
        sockets=draw(st.integers(1, 2)),
        nps=draw(st.sampled_from(['0', '1', '2', 'l3'])),
        smt=draw(st.booleans()),
    )


_JUNK = st.sampled_from(
    [
        *b'-1 0 7 1e999 nan 0-4000000000 null [] {}'.split(),
        b'9' * 20,
        *(bytes([byte]) for byte in b',:-"<>\n\0\xff'),
        '\N{SUPERSCRIPT TWO}'.encode(),
        b'',
    ]
)


@st.composite
def mangled(draw, data):
    """The data, with a few of its numbers or runs of bytes replaced."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.integers(0, 40))
        number = re.compile(b'[0-9]+').search(data, start)
        if number and draw(st.booleans()):
            start, end = number.span()
        data = data[:start] + draw(_JUNK) + data[end:]
    return data


class PropertyTest(unittest.TestCase):
    def assert_sound(self, read, data):
        """It is read as a consistent host, or refused in one line."""
        try:
            host = read(data)
        except errors.Error as error:
            self.assertRegex(str(error), r'\A\S.*\Z')
            return
        self.assertEqual(host.cpus, sum(host.cores))
        self.assertEqual(host.cpus, sum(node.cpus for node in host.nodes))
        self.assertIn(sum(d.cpus for d in host.l3_domains), (0, host.cpus))

    @strategies.seeded(25)
    @hypothesis.given(hosts())
    def test_all_formats_agree(self, host):
        found = [from_tar(samples.tar(samples.sysfs(host), 'w'))]
        for write in samples.TEXTS.values():
            found.append(sources.from_bytes(write(host).encode()))
        for each in found:
            self.assertEqual(samples.layout(host), samples.layout(each))

    @strategies.seeded(900)
    @hypothesis.given(
        st.one_of([mangled(w().encode()) for w in samples.TEXTS.values()])
    )
    def test_mangled_text(self, data):
        self.assert_sound(sources.from_bytes, data)

    @strategies.seeded(60)
    @hypothesis.given(mangled(samples.tar(samples.sysfs(), 'w')))
    def test_mangled_archives(self, data):
        self.assert_sound(from_tar, data)

    @strategies.seeded(100)
    @hypothesis.given(st.sampled_from(list(samples.sysfs())[::-1]), _JUNK)
    def test_mangled_sysfs_files(self, path, junk):
        files = {**samples.sysfs(), path: junk.decode(errors='replace')}
        self.assert_sound(from_tar, samples.tar(files, 'w'))

    @strategies.seeded(100)
    @hypothesis.given(st.sets(st.integers(0, 300)))
    def test_cpulists_and_masks(self, cpus):
        mask = cpuset.of(cpus)
        self.assertEqual(mask, cpuset.parse(cpuset.to_text(mask)))
        words = re.findall('.{8}', f'{mask:080x}')
        self.assertEqual(mask, cpuset.from_hex(','.join(words)))


class StreamTest(unittest.TestCase):
    def test_a_stream_at_the_limit_is_read(self):
        self.assertEqual(b'abc', pasted.read(io.BytesIO(b'abc'), 3))
        self.assertRaises(
            errors.InputError, pasted.read, io.BytesIO(b'abcd'), 3
        )
