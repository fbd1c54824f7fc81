# SPDX-License-Identifier: Apache-2.0
"""The scheduler's shortcuts give the answers of the long way round."""

from concurrent import futures
import copy
import sys
import unittest

import nova.scheduler.weights
from nova.virt import hardware

from benchmarks import workloads
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.ledger import Ledger
from nova_epyc.scheduler import fault_message
from nova_epyc.scheduler import filters
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler import search
from nova_epyc.scheduler import weights
from nova_epyc.scheduler.in_flight import forecast
from nova_epyc.scheduler.in_flight import room
from nova_epyc.seams import convert
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import nova_view


class FittingTest(unittest.TestCase):
    def setUp(self):
        kind = workloads.host('2x7502', huge_pages=8)
        [self.host] = workloads.part_full(fleet.copies([kind], 1))
        self.state = nova_view.HostView(self.host).state()

    def test_node_states_with_and_without_reserved_pages(self):
        topology = self.state.numa_topology
        self.assertEqual(self.host.ledger.nodes, convert.node_states(topology))
        # Older compute nodes leave the field unset.
        del topology.cells[0].mempages[0].reserved
        self.assertEqual(self.host.ledger.nodes, convert.node_states(topology))
        for cell in topology.cells:
            cell.mempages[2].reserved, cell.mempages[2].used = 1, 2
        self.assertEqual(
            [(1 << 20, 3, 1)] * 2,
            [node.pools[2] for node in convert.node_states(topology)],
        )

    def test_reading_less_changes_no_fit(self):
        # Two of the four nodes are wholly dedicated, and two are not.
        kind = workloads.host('2x7502', nps='2', huge_pages=8)
        for host in workloads.part_full(fleet.copies([kind], 10)):
            state = nova_view.HostView(host).state()
            for pages in ({}, {'hw:mem_page_size': '1GB'}):
                for vcpus in (1, 2, 8):
                    flavor = workloads.flavor(vcpus, workloads.AUTO | pages)
                    spec = nova_view.request_spec(flavor)
                    request = fitting.request_of(spec)
                    found = fitting.Fitter(spec, request).fit(state)
                    self.assertEqual(
                        Ledger(host.ledger.allocator, host.ledger.nodes).fit(
                            request
                        ),
                        getattr(found, 'assignment', found),
                    )

    def test_a_fit_lasts_until_the_host_is_consumed_from(self):
        spec = nova_view.request_spec(workloads.flavor(4, workloads.AUTO))
        request = fitting.request_of(spec)
        first = fitting.Fitter(spec, request).fit(self.state)
        self.assertIs(first, fitting.Fitter(spec, request).fit(self.state))
        self.state.numa_topology = hardware.numa_usage_from_instance_numa(
            self.state.numa_topology,
            convert.instance_topology(spec.flavor, None, first.assignment),
        )
        second = fitting.Fitter(spec, request).fit(self.state)
        self.assertFalse(first.assignment.owned & second.assignment.owned)

    def test_a_new_flavor_is_read_anew(self):
        spec, other = (
            nova_view.request_spec(workloads.flavor(n, workloads.AUTO))
            for n in (4, 8)
        )
        self.assertEqual(4, fitting.request_of(spec).vcpus)
        spec.flavor = other.flavor
        self.assertEqual(8, fitting.request_of(spec).vcpus)

    def test_other_flavors_get_novas_verdict(self):
        passes = filters.EpycTopologyFilter().host_passes
        for vcpus, specs, expected in (
            (200, {}, True),
            (2, workloads.PLAIN, True),
            (200, workloads.PLAIN, False),
        ):
            spec = nova_view.request_spec(workloads.flavor(vcpus, specs))
            self.assertEqual(expected, passes(self.state, spec))


class ThreadsTest(unittest.TestCase):
    """nova-scheduler shares one filter and one weigher between requests."""

    def test_threads_get_the_answers_of_one_thread(self):
        kinds = [workloads.host('1x7502'), workloads.host('2x7513', nps='2')]
        states = [
            nova_view.HostView(host).state()
            for host in workloads.part_full(fleet.copies(kinds, 12))
        ]
        flavors = [
            workloads.flavor(
                vcpus,
                {
                    **workloads.PLAIN,
                    'hw:l3_pinning': level,
                    'hw:numa_nodes': n,
                },
            )
            for vcpus in (2, 8, 12)
            for level in ('auto', 'ccx')
            for n in '12'
        ] * 4
        host_filter, weigher = (
            filters.EpycTopologyFilter(),
            weights.EpycWeigher(),
        )

        def schedule(spec):
            hosts = [copy.copy(state) for state in states]
            passed = host_filter.filter_all(hosts, spec)
            weighed = [
                nova.scheduler.weights.WeighedHost(h, 0) for h in passed
            ]
            fitter = fitting.Fitter(spec, fitting.request_of(spec))
            return [
                (host.host, weight, fitter.fit(host).assignment)
                for host, weight in zip(
                    passed, weigher.weigh_objects(weighed, spec), strict=True
                )
            ]

        alone = [schedule(nova_view.request_spec(each)) for each in flavors]
        specs = [nova_view.request_spec(each) for each in flavors]
        fitting.ALLOCATORS.of.cache_clear()
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1e-5)
        with futures.ThreadPoolExecutor(8) as pool:
            self.assertEqual(alone, list(pool.map(schedule, specs)))
        self.assertTrue(all(alone))

        # Threads are handed the same assignment, so none may change it.
        [cell] = alone[0][0][2].cells
        with self.assertRaises(TypeError):
            cell.pins[0] = 1


class ForecastTest(unittest.TestCase):
    def test_thousands_of_guests_in_flight(self):
        [kind] = fleet.copies([workloads.ROME], 1)
        state = nova_view.HostView(fleet.SimulatedHost(kind)).state()
        floating, small, large = (
            room.PendingGuest.of_spec(
                nova_view.request_spec(workloads.flavor(vcpus, specs))
            )
            for vcpus, specs in (
                (1, {}),
                (2, workloads.AUTO),
                (100, workloads.AUTO),
            )
        )
        for ahead, guest, expected in (
            ([floating] * 5000, small, 'FITS'),
            ([small] * 100, large, 'FULL'),
            ([small] * 450, large, 'FULL'),
        ):
            host = forecast.ClaimForecast(
                room.Room.of_host_state(state), ahead
            )
            self.assertEqual(expected, host.predict(guest).name)


class FaultMessageTest(unittest.TestCase):
    def test_every_message_is_short_and_describes_no_host(self):
        tries = [
            search.Try(candidates=0),
            search.Try(candidates=1, lost={'secret': None}),
            search.Try(candidates=1, group_too_large=True),
            *(
                search.Try(candidates=1, nearest_miss=Refusal(code, 'secret'))
                for code in fault_message._MISSING
            ),
        ]
        novas = (
            'No valid host was found. There are not enough hosts available. '
        )
        for level in 'ccd', 'ccx', 'core', 'auto', 'thread':
            specs = {**workloads.PLAIN, 'hw:l3_pinning': level}
            spec = nova_view.request_spec(workloads.flavor(2, specs))
            for failed in tries:
                text = fault_message.of(fitting.request_of(spec), failed)
                self.assertLessEqual(len(novas + text), 255)
                self.assertNotRegex(text, r'secret|(?<!L)\d')
