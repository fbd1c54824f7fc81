# SPDX-License-Identifier: Apache-2.0
import json
import unittest

from lxml import etree

from nova_epyc import errors
from nova_epyc.core.topology import builder
from nova_epyc.core.topology import capabilities
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import generations
from nova_epyc.testing import machine
from nova_epyc.toolkit.readers import parts
from tests import shared


def xml_of(host, offline=0):
    root = etree.Element('capabilities')
    root.append(machine.host_element(machine.Machine(host), offline))
    return etree.tostring(root, encoding='unicode')


class RealCapabilitiesTest(unittest.TestCase):
    def test_every_dump(self):
        expected = json.loads(shared.read(self, 'expected.json'))
        names = [name for name in expected if name.startswith('caps-')]
        self.assertTrue(names)
        for name in names:
            host = capabilities.read(shared.read(self, name))
            found = {
                'sockets': len(host.sockets),
                'numa_nodes': len(host.nodes),
                'logical_cpus': host.cpus.bit_count(),
                'threads_per_core': host.threads_per_core,
                'l3_domains': [
                    cpuset.to_text(d.cpus) for d in host.l3_domains
                ],
            }
            self.assertEqual(expected[name], found, name)

    def test_dies_pages_and_distances(self):
        genoa = capabilities.read(
            shared.read(self, 'caps-genoa-2x16c-libvirt-resctrl-amd.xml')
        )
        self.assertEqual(('die_id', 8), (genoa.ccd_source, len(genoa.ccds)))
        self.assertEqual(
            [(4, 2048), (2048, 4096), (1048576, 6144)],
            [(pool.size_kib, pool.total) for pool in genoa.nodes[0].pages],
        )
        intel = capabilities.read(
            shared.read(self, 'caps-ctl-intel-4s-l2banks.xml')
        )
        self.assertEqual(
            {0: 20, 1: 10, 2: 20, 3: 20}, intel.nodes[1].distances
        )


class GenerationsTest(unittest.TestCase):
    def test_ccds_in_every_mode(self):
        for name, generation, l3s, first_ccd in (
            ('2x7451', 'naples', 16, '0-5'),
            ('2x7742', 'rome', 32, '0-7'),
            ('2x7763', 'milan', 16, '0-7'),
            ('2x9654', 'genoa', 24, '0-7'),
            ('2x9754', 'bergamo', 32, '0-15'),
            ('2x9755', 'turin', 32, '0-7'),
            ('2x9965', 'turin-dense', 24, '0-15'),
        ):
            for nps in parts.NPS_MODES:
                host = capabilities.read(
                    xml_of(parts.named(name, nps=nps, smt=False))
                )
                self.assertEqual(
                    (generation, l3s, first_ccd, nps, 'generation'),
                    (
                        host.generation.name,
                        len(host.l3_domains),
                        cpuset.to_text(host.ccds[0]),
                        host.nps,
                        host.ccd_source,
                    ),
                )

    def test_cpuid_models_match_by_range(self):
        for family, number, name in (
            (0x17, 0x01, 'naples'),
            (0x17, 0x31, 'rome'),
            (0x19, 0x01, 'milan'),
            (0x19, 0x11, 'genoa'),
            (0x19, 0x1F, 'genoa'),
            (0x19, 0xA0, 'bergamo'),
            (0x1A, 0x02, 'turin'),
            (0x1A, 0x11, 'turin-dense'),
            (0x1A, 0x50, 'zen6'),
            (0x1A, 0xAF, 'zen6'),
            (0x1A, 0xC0, 'zen6'),
            (0x1A, 0xD8, 'zen6'),
            (0x1A, 0xEF, 'zen6'),
            # Desktop and mobile parts.
            (0x1A, 0xD7, None),
            (0x17, 0x60, None),
            (0x19, 0x61, None),
            (0x1A, 0x24, None),
            (0x1A, 0x60, None),
        ):
            found = generations.identify(family, number)
            self.assertEqual(name, found and found.name, (family, number))

    def test_only_the_kernel_groups_zen_6_into_ccds(self):
        zen6 = generations.BY_NAME['zen6']
        for per_die, source, ccds in (4, 'one-l3-each', 4), (2, 'die_id', 2):
            host = builder.build(
                [builder.Cpu(n, 0, 0, 0, n // per_die) for n in range(4)],
                [1 << n for n in range(4)],
                generation=zen6,
            )
            self.assertEqual((source, ccds), (host.ccd_source, len(host.ccds)))

    def test_an_unknown_cpu_has_one_l3_per_ccd_unless_told(self):
        xml = xml_of(parts.named('1x7742')).replace('model="49"', 'model="96"')
        for override, ccds, source in (
            (None, 16, 'one-l3-each'),
            (2, 8, 'ccx_per_ccd'),
        ):
            host = capabilities.read(xml, override)
            self.assertEqual((ccds, source), (len(host.ccds), host.ccd_source))

    def test_offline_cpus_are_left_out(self):
        xml = xml_of(parts.named('1x7302'), cpuset.parse('1,16'))
        host = capabilities.read(
            xml.replace('</cpus>', '<cpu id="1"/></cpus>')
        )
        self.assertEqual('0,17', cpuset.to_text(host.l3_domains[0].cpus))

    def test_contradictions(self):
        xml = xml_of(parts.named('1x7302'))
        for old, new, why in (
            ('cpus="0-1,16-17"', 'cpus="0-2,16-18"', 'CPU 2 is in two L3'),
            ('cpus="0-1,16-17"', 'cpus="0,16"', 'CPUs 1,17 are in no L3'),
            ('cpus="0-1,16-17"', 'cpus="0-4000000000"', 'limit'),
            ('socket_id="0"', 'socket_id="x"', 'needs a number'),
            ('</capabilities>', '', 'truncated'),
        ):
            with self.assertRaisesRegex(errors.TopologyError, why):
                capabilities.read(xml.replace(old, new))
