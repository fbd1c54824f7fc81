# SPDX-License-Identifier: Apache-2.0
"""``hw:l3_pinning=thread`` and ``hw:numa_max_nodes``, against brute force."""

import dataclasses
import itertools
import unittest

import hypothesis
from hypothesis import strategies as st

from nova_epyc.core.allocation import state
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import nova_keys
from nova_epyc.core.guest import migration
from nova_epyc.core.guest import shapes
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.toolkit.readers import parts
from tests import oracle
from tests.unit import brute_force
from tests.unit import strategies


def ledger_of(host):
    host_map = host.host_map()
    nodes = state.idle(host_map.host, cpuset.of(host.dedicated))
    return Ledger(Allocator(host_map), nodes)


def request(vcpus, gib, **specs):
    specs = {'cpu_policy': 'dedicated', **specs}
    specs = {f'hw:{name}': str(value) for name, value in specs.items()}
    return nova_keys.parse(vcpus, gib * 1024, specs)


def best_threads(host, free, count):
    """The fewest L3 domains for so many CPUs, then whether a core is cut."""
    pairs, odd = divmod(count, host.threads)
    found = []
    for cpus in host.nodes.values():
        l3s = [l3 & free for l3 in host.l3s if l3 <= cpus]
        for span in range(1, len(l3s) + 1):
            for chosen in itertools.combinations(l3s, span):
                usable = set().union(*chosen)
                whole = sum(core <= usable for core in host.cores)
                halves = len(usable) - whole * host.threads
                cuts = bool(odd and not halves)
                if whole >= pairs + cuts:
                    found.append((span, cuts))
    return min(found, default=None)


class ThreadTest(unittest.TestCase):
    @strategies.seeded(150)
    @hypothesis.given(
        strategies.hosts(),
        st.lists(
            st.tuples(st.integers(1, 7), st.sampled_from([0, 0, 0, 1, 2])),
            min_size=4,
            max_size=12,
        ),
    )
    def test_arrivals_and_departures(self, host, events):
        ledger, free, guests = ledger_of(host), set(host.dedicated), []
        for vcpus, kind in events:
            if kind == 2 and guests:
                gone = guests.pop(vcpus % len(guests))
                ledger = ledger.release(gone)
                free |= set(cpuset.members(gone.owned))
                continue
            emulator = kind == 1
            more = {'emulator_threads_policy': 'isolate'} if emulator else {}
            wanted = request(vcpus, 1, l3_pinning='thread', **more)
            got = ledger.fit(wanted)
            best = best_threads(host, free, vcpus + emulator)
            if isinstance(got, Refusal):
                self.assertIsNone(best, got)
                self.assertEqual('free-cores', got.code)
                continue
            owned = set(cpuset.members(got.owned))
            self.assertEqual((vcpus + emulator, 0), (len(owned), got.fenced))
            self.assertLessEqual(owned, free)
            cuts = any(
                c <= free and c - owned for c in host.touched('core', owned)
            )
            self.assertEqual(best, (len(host.touched('ccx', owned)), cuts))
            pins = [got.pins[vcpu] for vcpu in range(vcpus)]
            for first in range(0, vcpus - host.threads + 1, host.threads):
                self.assertIn(
                    set(pins[first : first + host.threads]), host.cores
                )
            shown = shapes.of_pins(ledger.host_map, wanted, got)
            cpusets = {vcpu: {cpu} for vcpu, cpu in enumerate(pins)}
            self.assertEqual((1, 1), shown[:2])
            self.assertEqual([], oracle.lies(host, cpusets, shown, [], False))
            ledger, free = ledger.take(got), free - owned
            guests.append(got)

    def test_a_realtime_guests_emulator_is_on_another_core(self):
        host = parts.named('1x7502')
        idle = Ledger.idle(hostmap.HostMap(host), state.idle(host, host.cpus))
        got = idle.fit(
            request(
                3,
                1,
                l3_pinning='thread',
                cpu_realtime='yes',
                emulator_threads_policy='isolate',
            )
        )
        self.assertEqual(({0: 0, 1: 32, 2: 1}, 1 << 2), (got.pins, got.fence))

    def test_one_thread_per_core_fences_no_sibling(self):
        host = parts.named('1x7502')
        idle = Ledger.idle(hostmap.HostMap(host), state.idle(host, host.cpus))
        wanted = request(4, 1, l3_pinning='thread', cpu_threads=1)
        got = idle.fit(wanted)
        self.assertEqual(4, got.owned.bit_count())
        self.assertEqual(1, shapes.of_pins(idle.host_map, wanted, got).threads)


class MaxNodesTest(unittest.TestCase):
    @strategies.seeded(200)
    @hypothesis.given(
        strategies.hosts(max_nodes=4),
        st.sampled_from(['ccd', 'ccx', 'core', 'auto']),
        st.sampled_from([1, 4, 6, 8, 12, 16, 18, 24]),
        st.sampled_from([1, 2, 6, 12]),
        st.integers(1, 4),
    )
    def test_the_fewest_cells_that_fit(self, host, level, vcpus, gib, most):
        def fits(count):
            cells = [(vcpus // count, gib // count)] * count
            flavor = strategies.RandomFlavor(level, cells)
            return not (vcpus % count or gib % count) and brute_force.fits(
                host, flavor, host.dedicated, host.pages
            )

        ledger = ledger_of(host)
        wanted = request(
            vcpus,
            gib,
            l3_pinning=level,
            numa_max_nodes=most,
            mem_page_size='1GB',
        )
        got = ledger.fit(wanted)
        fewest = next(filter(fits, range(1, most + 1)), None)
        if fewest is None:
            self.assertIsInstance(got, Refusal)
            return
        self.assertEqual(
            [(vcpus // fewest, gib * 1024 // fewest)] * fewest,
            [(len(cell.pins), cell.memory_mib) for cell in got.cells],
        )
        self.assertEqual(list(range(vcpus)), list(got.pins))

        # A live migration keeps the count, even where fewer would do.
        live = migration.live_request(ledger.host_map, wanted, got)
        roomy = parts.named('2x7763', nps='2', huge_pages=64)
        host_map = hostmap.HostMap(roomy)
        moved = Ledger.idle(host_map, state.idle(roomy, roomy.cpus)).fit(live)
        self.assertEqual(fewest, len(moved.cells))

    def test_a_host_of_the_first_release_gets_neither_key(self):
        host = parts.named('2x7502')
        old = dataclasses.replace(hostmap.HostMap(host), features=frozenset())
        ledger = Ledger.idle(old, state.idle(host, host.cpus))
        for more in {'l3_pinning': 'thread'}, {'numa_max_nodes': 2}:
            wanted = request(2, 1, **{'l3_pinning': 'core', **more})
            self.assertEqual('old-release', ledger.fit(wanted).code)
