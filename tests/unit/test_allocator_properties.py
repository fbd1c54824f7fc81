# SPDX-License-Identifier: Apache-2.0
import dataclasses
import itertools
import unittest

import hypothesis
from hypothesis import strategies as st

from nova_epyc.core.allocation import cells
from nova_epyc.core.allocation import matching
from nova_epyc.core.allocation import rules
from nova_epyc.core.allocation import state
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import nova_keys
from nova_epyc.core.guest import emulator
from nova_epyc.core.guest import migration
from nova_epyc.core.guest import shapes
from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology import cpuset
from tests import oracle
from tests.unit import brute_force
from tests.unit import strategies


def request_of(flavor):
    return nova_keys.parse(flavor.vcpus, flavor.memory_mib, flavor.specs)


def idle(host, host_map):
    return state.idle(host_map.host, cpuset.of(host.dedicated))


class PromisesTest(unittest.TestCase):
    def check(self, host, flavor, placement, free, shown, moved=False):
        """Judge one placement, and return the CPUs that it owns."""
        owned, cpusets, guest_cells = set(), {}, []
        for cell in placement.cells:
            pins, fence = set(cell.pins.values()), cpuset.members(cell.fence)
            self.assertEqual(len(cell.pins) + len(fence), len({*pins, *fence}))
            self.assertLessEqual({*pins, *fence}, host.nodes[cell.node] & free)
            owned.update(pins, fence)
            cpusets.update({v: {cpu} for v, cpu in cell.pins.items()})
            guest_cells.append(set(cell.pins))
        pins = set().union(*cpusets.values())
        self.assertEqual(
            [vcpus for vcpus, _ in flavor.cells], list(map(len, guest_cells))
        )
        self.assertEqual(
            len(flavor.cells), len({cell.node for cell in placement.cells})
        )
        self.assertEqual(
            owned, set().union(*host.touched(flavor.level, owned))
        )
        self.assertEqual(
            len(host.touched('ccx', pins)),
            placement.span(host.host_map().host),
        )
        self.assertEqual(len(owned - pins) - flavor.emulator, placement.fenced)

        claims_l3 = flavor.view != 'flat' and (
            flavor.level in ('ccd', 'ccx')
            or (
                flavor.level == 'auto'
                and placement.level != 'core'
                and not moved
            )
        )
        self.assertEqual(
            [], oracle.lies(host, cpusets, shown, guest_cells, claims_l3)
        )
        if claims_l3 and host.max_die_cores and not moved:
            die = set().union(
                *(cpusets[v] for v in range(shown.cores * shown.threads))
            )
            self.assertLessEqual(len(host.touched('core', die)), 2)
        if flavor.domains:
            self.assertEqual(
                [flavor.vcpus // flavor.domains] * flavor.domains,
                [len(l3 & pins) for l3 in host.touched('ccx', pins)],
            )
        if flavor.one_per_core:
            self.assertEqual(flavor.vcpus, len(host.touched('core', pins)))
        elif flavor.level == 'auto' and not flavor.emulator:
            self.assertLessEqual(placement.fenced, len(flavor.cells))
        if flavor.emulator:
            quiet = cpuset.members(
                emulator.cpus(host.host_map().host, placement.cells[0], 0)
            )
            self.assertTrue(quiet)
            if flavor.realtime:
                for core in host.touched('core', quiet):
                    self.assertFalse(core & pins)
        return owned

    @strategies.seeded(300)
    @hypothesis.given(
        strategies.hosts(),
        st.lists(
            strategies.flavors() | st.integers(0, 5), min_size=3, max_size=10
        ),
    )
    def test_arrivals_and_departures(self, host, events):
        host_map = host.host_map()
        nodes = idle(host, host_map)
        free, pages, guests = set(host.dedicated), dict(host.pages), []
        for event in events:
            if isinstance(event, int):
                if guests:
                    flavor, placement, owned = guests.pop(event % len(guests))
                    nodes = [node.after(placement, -1) for node in nodes]
                    free |= owned
                    for cell, (_, gib) in zip(
                        placement.cells, flavor.cells, strict=True
                    ):
                        pages[cell.node] += gib
                continue

            flavor, request = event, request_of(event)
            placement = Allocator(host_map).fit(nodes, request)
            possible = brute_force.fits(host, flavor, free, pages)
            if isinstance(placement, Refusal):
                self.assertEqual([], possible, placement)
                self.assertNotEqual(Code.AFFINITY, placement.code)
                continue
            self.assertTrue(possible)
            shown = shapes.of_pins(host_map, request, placement)
            owned = self.check(host, flavor, placement, free, shown)
            if flavor.max_fenced is None and not flavor.domains:
                level = 'ccd' if flavor.level == 'ccd' else 'ccx'
                if flavor.level != 'auto' or placement.level == 'core':
                    self.assertEqual(
                        min(possible), len(host.touched(level, owned))
                    )
            nodes = tuple(n.after(placement) for n in nodes)
            free -= owned
            for cell, (_, gib) in zip(
                placement.cells, flavor.cells, strict=True
            ):
                pages[cell.node] -= gib
            guests.append((flavor, placement, owned))

    @strategies.seeded(300)
    @hypothesis.given(
        strategies.hosts(), strategies.hosts(), strategies.flavors()
    )
    def test_live_migration_keeps_the_shape_true(self, source, target, flavor):
        request, here = request_of(flavor), source.host_map()
        born = Allocator(here).fit(idle(source, here), request)
        hypothesis.assume(isinstance(born, Assignment))
        shown = shapes.of_pins(here, request, born)
        live = migration.live_request(here, request, born)
        self.assertIsInstance(
            Allocator(here).fit(idle(source, here), live), Assignment
        )
        there = target.host_map()
        moved = Allocator(there).fit(idle(target, there), live)
        if isinstance(moved, Assignment):
            self.check(target, flavor, moved, target.dedicated, shown, True)

    @strategies.seeded(200)
    @hypothesis.given(
        strategies.hosts(max_nodes=5, max_ccds=1),
        strategies.flavors(),
        st.lists(st.sets(st.sampled_from(range(0, 10, 2))), max_size=3),
    )
    def test_affinity_never_loses_a_fit(self, host, flavor, networks):
        def accepts(nodes):
            return all(nodes & local for local in networks if local)

        resources = [
            rules.NodeResource(dict.fromkeys(local, 1), 1, 1)
            for local in networks
            if local
        ]
        host_map = host.host_map()
        placement = Allocator(host_map).fit(
            idle(host, host_map),
            request_of(flavor),
            cells.Affinity(rules.Rule(accepts, resources)),
        )
        possible = brute_force.fits(
            host, flavor, host.dedicated, host.pages, accepts
        )
        self.assertEqual(
            bool(possible), isinstance(placement, Assignment), placement
        )
        if possible:
            self.assertTrue(accepts({cell.node for cell in placement.cells}))

    @strategies.seeded(100)
    @hypothesis.given(strategies.hosts(), st.integers(1, 12), st.booleans())
    def test_unmarked_guests_take_only_free_cpus(self, host, count, strays):
        free = host.dedicated & host.nodes[0]
        hypothesis.assume(count <= len(free))
        host_map = dataclasses.replace(host.host_map(), pack_unmarked=True)
        pins = dict(enumerate(sorted(free)[-count:]))
        novas = Assignment((AssignedCell(0, cpuset.of(pins), 1, pins),))
        got = Ledger(Allocator(host_map), idle(host, host_map)).repacked(
            novas, None if strays else 'require'
        )
        cpus = set(got.pins.values())
        self.assertEqual((count, 0), (len(cpus), got.fence))
        self.assertLessEqual(cpus, free)
        if count <= sum(len(core) for core in host.cores if core <= free):
            halves = [c for c in host.touched('core', cpus) if not c <= cpus]
            self.assertLessEqual(len(halves), 1)


class MatchingTest(unittest.TestCase):
    @strategies.seeded(300)
    @hypothesis.given(
        st.lists(
            st.lists(st.none() | st.integers(-9, 9), min_size=5, max_size=5),
            min_size=1,
            max_size=5,
        )
    )
    def test_finds_the_cheapest(self, rows):
        def cost(columns):
            costs = [row[n] for row, n in zip(rows, columns, strict=True)]
            return None if None in costs else sum(costs)

        costs = map(cost, itertools.permutations(range(5), len(rows)))
        cheapest = min((c for c in costs if c is not None), default=None)
        columns = matching.assign(rows)
        self.assertEqual(cheapest, columns and cost(columns))
        if columns:
            self.assertEqual(len(rows), len(set(columns)))
