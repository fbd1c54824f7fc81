# SPDX-License-Identifier: Apache-2.0
import unittest

from nova_epyc.core.allocation import state
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.flavor import nova_keys
from nova_epyc.core.guest import shapes
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.toolkit.readers import parts

ROME = parts.named('2x7742', huge_pages=200)
MILAN = parts.named('2x7763', huge_pages=200)
KEPT = '0-3,64-67,128-131,192-195'


def request(vcpus, level, gib=1, **specs):
    specs = {'cpu_policy': 'dedicated', 'l3_pinning': level, **specs}
    return nova_keys.parse(
        vcpus, gib * 1024, {f'hw:{k}': str(v) for k, v in specs.items()}
    )


def fit(host, wanted, free_cores=None, pack=False, used_mib=()):
    """``free_cores`` names each free core by its first thread."""
    free = host.cpus
    if free_cores is not None:
        firsts = cpuset.members(cpuset.parse(free_cores))
        free = cpuset.union(host.core_of[cpu] for cpu in firsts)
    nodes = [
        node._replace(
            free=node.free & free,
            memory_used_mib=dict(used_mib).get(node.id, 0),
        )
        for node in state.idle(host, host.cpus)
    ]
    return Allocator(hostmap.HostMap(host, pack_nodes=pack)).fit(nodes, wanted)


def cores(host, placement):
    return cpuset.to_text(placement.owned & (1 << len(host.cores)) - 1)


class BestFitTest(unittest.TestCase):
    def test_rome(self):
        for why, vcpus, level, free, expected in (
            ('ties go to the lowest CPU', 8, 'ccx', '0-127', '0-3'),
            ('a broken CCD first', 8, 'ccx', '0-7,20-23', '20-23'),
            ('on whichever node it is', 8, 'ccx', '0-7,68-79', '68-71'),
            ('whole CCDs first', 16, 'ccx', '4-11,16-23', '16-23'),
            ('then a broken one', 24, 'ccx', '0-15,28-31', '0-7,28-31'),
            ('halves if need be', 16, 'ccx', '4-11', '4-11'),
            ('the fullest L3 with room', 4, 'core', '0-6,9-10,12', '9-10'),
            (
                'one whole L3 over two broken',
                6,
                'core',
                '0-1,4-5,8-11',
                '8-10',
            ),
            ('broken L3s over whole', 12, 'core', '0-6,8-10', '4-6,8-10'),
            ('auto takes a CCD', 16, 'auto', '4-11,16-23', '16-23'),
            ('or falls to CCXs', 16, 'auto', '0-2,4-11', '4-11'),
            ('or to cores', 8, 'auto', '0-2,5', '0-2,5'),
        ):
            placement = fit(ROME, request(vcpus, level), free)
            self.assertEqual(expected, cores(ROME, placement), why)

    def test_the_reference_table(self):
        host_map = hostmap.HostMap(ROME)
        for count, vcpus, level in (
            (2, 120, 'ccx'),
            (4, 56, 'ccx'),
            (10, 24, 'ccx'),
            (14, 16, 'ccd'),
            (30, 8, 'ccx'),
            (60, 4, 'core'),
            (120, 2, 'core'),
            (120, 1, 'core'),
        ):
            wanted = request(vcpus, level, mem_page_size='1GB')
            nodes = state.idle(ROME, ROME.cpus & ~cpuset.parse(KEPT))
            placed = 0
            while isinstance(
                found := Allocator(host_map).fit(nodes, wanted),
                Assignment,
            ):
                nodes = tuple(n.after(found) for n in nodes)
                placed += 1
            self.assertEqual(count, placed, vcpus)

    def test_cells_go_on_the_nearest_nodes(self):
        host = parts.named('2x7763', nps='4')
        wanted = request(4, 'ccx', 2, numa_nodes=2)
        for pack in False, True:
            placement = fit(host, wanted, '0-7,64-79,112-127', pack)
            self.assertEqual([4, 7], [cell.node for cell in placement.cells])

    def test_32_cells(self):
        host = parts.named('2x7742', nps='l3')
        placement = fit(host, request(256, 'ccx', 32, numa_nodes=32), '0-127')
        self.assertIn('APIC ids reach 255', placement.message)
        placement = fit(host, request(64, 'core', 32, numa_nodes=32), '0-127')
        self.assertEqual(list(range(32)), [c.node for c in placement.cells])

    def test_page_sizes(self):
        for size, gib, expected in (
            ('large', 2, 1048576),
            ('any', 2, 1048576),
            ('small', 2, 4),
            ('1048576', 2, 1048576),
        ):
            placement = fit(ROME, request(2, 'core', gib, mem_page_size=size))
            self.assertEqual(expected, placement.cells[0].page_size)

    def test_shapes(self):
        for host, wanted, expected in (
            (ROME, request(24, 'ccx'), (1, 3, 4, 2)),
            (ROME, request(12, 'ccx'), (1, 2, 3, 2)),
            (ROME, request(10, 'ccx'), (1, 5, 1, 2)),
            (ROME, request(18, 'ccd'), (1, 3, 3, 2)),
            (MILAN, request(24, 'ccx'), (1, 2, 6, 2)),
            (ROME, request(24, 'core'), (1, 1, 12, 2)),
            (ROME, request(16, 'ccx', cpu_max_threads=1), (1, 2, 8, 1)),
            (
                ROME,
                request(32, 'ccx', 2, numa_nodes=2, cpu_max_sockets=1),
                (1, 4, 4, 2),
            ),
        ):
            got = fit(host, wanted)
            self.assertEqual(
                expected, shapes.of_pins(hostmap.HostMap(host), wanted, got)
            )


class NodeOrderTest(unittest.TestCase):
    def test_spreading_and_packing(self):
        # Eight nodes of 16 cores, in L3 domains of 8.
        host = parts.named('2x7763', nps='4')
        one, two = request(16, 'ccx'), request(32, 'ccx', 2, numa_nodes=2)
        small, pair = request(4, 'core'), request(8, 'core', 2, numa_nodes=2)
        for why, wanted, free, used, spread, packed in (
            ('a tie', one, '0-127', {}, [0], [0]),
            ('CPUs', one, '0-7,16-31', {}, [1], [0]),
            ('CPUs', one, '0-23', {}, [0], [1]),
            ('memory', one, '0-31', {0: 1}, [1], [0]),
            ('memory', one, '0-31', {1: 1}, [0], [1]),
            ('CPUs before memory', one, '0-23', {0: 1}, [0], [1]),
            ('a broken domain first', small, '0-9,16-31', {}, [0], [0]),
            ('a broken domain first', small, '0-7,16-25', {}, [1], [1]),
            ('two cells', two, '0-7,16-39,48-63', {}, [1, 3], [0, 2]),
            ('two cells', two, '0-63', {0: 1, 3: 2}, [1, 2], [0, 3]),
            ('either socket', two, '8-23,64-95', {}, [4, 5], [0, 1]),
            (
                'a broken domain, though the other socket is emptier',
                pair,
                '0-1,16-23,64-127',
                {4: 1, 5: 2, 6: 3, 7: 4},
                [0, 1],
                [0, 1],
            ),
        ):
            with self.subTest(why, free=free):
                found = [
                    list(fit(host, wanted, free, pack, used).nodes)
                    for pack in (False, True)
                ]
                self.assertEqual([spread, packed], found)


class RefusalTest(unittest.TestCase):
    def test_messages(self):
        for wanted, free, code, message in (
            (
                request(24, 'ccx'),
                '0-7,64-67',
                'free-ccxs',
                'needs 3 free CCXs on one node; node 0 has 2, node 1 has 1',
            ),
            (
                request(4, 'ccd', 2, numa_nodes=2),
                '0-7,64-70',
                'free-ccds',
                'needs 1 free CCD on each of 2 nodes; node 0 has 1, node 1 '
                'has 0',
            ),
            (
                request(5, 'auto'),
                '0,4,64',
                'free-cores',
                'needs 3 free cores on one node; node 0 has 2, node 1 has 1',
            ),
            (
                request(2, 'core', 101, mem_page_size='1GB'),
                None,
                'free-memory',
                'needs 101 free pages of 1024 MiB on one node; node 0 has '
                '100, node 1 has 100',
            ),
            (
                request(20, 'ccx', l3_domains=2),
                None,
                'free-ccxs',
                'needs L3 domains of 5 cores for hw:l3_domains; those of this '
                'host have 4',
            ),
            (
                request(3, 'core', 3, numa_nodes=3),
                None,
                'too-few-nodes',
                'needs 3 NUMA nodes; this host has 2',
            ),
        ):
            self.assertEqual((code, message), fit(ROME, wanted, free)[:2])
