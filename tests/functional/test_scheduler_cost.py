# SPDX-License-Identifier: Apache-2.0
"""The work of a scheduling call, on hosts that are only records."""

import datetime
import itertools
from unittest import mock

from nova import objects
from nova.scheduler.client import report
import oslo_messaging
from oslo_utils import timeutils

from benchmarks import whole_call
from benchmarks import workloads
from nova_epyc.core.guest.assignment import LOST_AFTER_SECONDS
from nova_epyc.scheduler import fitting
from nova_epyc.scheduler import search
from nova_epyc.scheduler.in_flight import room
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import nova_view

CCX = {**workloads.PLAIN, 'hw:l3_pinning': 'ccx'}
#: Seven CCXs of 8 CPUs, on one node.
SMALL = workloads.host('1x7502')


def plain(vcpus):
    return workloads.flavor(vcpus, workloads.PLAIN)


def ccx(vcpus, **specs):
    return workloads.flavor(vcpus, CCX | specs)


def fill(host, flavor, count):
    request = fitting.request_of(nova_view.request_spec(flavor))
    for _ in range(count):
        host.ledger = host.ledger.take(host.ledger.fit(request))
    return host


class TestCase(whole_call.Cloud):
    def start(self, hosts, guests=0):
        self.add_records(hosts, guests)
        self.epyc, self.stock = self.managers()
        self.patch(search, '_SETTLING_SECONDS', 0)
        #: The limit of each try's query for PCPU.
        self.limits = []
        self.before_try = lambda: None
        ask = report.SchedulerReportClient.get_allocation_candidates

        def note(client, context, resources):
            pinned = resources.cpu_pinning_requested
            answer = ask(client, context, resources)
            if pinned:
                self.limits.append(resources._limit)
                self.before_try()
            return answer

        note.__wrapped__ = ask.__wrapped__
        self.patch(
            report.SchedulerReportClient, 'get_allocation_candidates', note
        )

    def refusal(self, flavor, count=1):
        self.limits.clear()
        error = self.assertRaises(
            oslo_messaging.ExpectedException,
            self.select,
            self.epyc,
            flavor,
            count,
        )
        return error.exc_info[1].format_message()

    def build_in_flight(self, host, flavor, age=0):
        """Leave a build as it is between the scheduler and the conductor."""
        spec = nova_view.request_spec(flavor)
        spec.instance_uuid = self.allocate(host, PCPU=flavor.vcpus)
        spec._context = self.ctxt
        spec.create()
        began = timeutils.utcnow() - datetime.timedelta(seconds=age)
        objects.InstanceMapping._create_in_db(
            self.ctxt,
            {
                'instance_uuid': spec.instance_uuid,
                'project_id': 'project',
                'user_id': 'user',
                'created_at': began,
            },
        )
        return spec.instance_uuid


class CostTest(TestCase):
    def work(self, scheduler, flavor, count):
        """Return one call's database reads, Placement requests and fits."""
        fit = room.Room._fit

        def counted(*args):
            self.counts['fits'] += 1
            return fit(*args)

        with mock.patch.object(room.Room, '_fit', counted):
            self.select(scheduler, flavor, count)
        return tuple(self.counts[k] for k in ('database', 'placement', 'fits'))

    def test_reads_and_fits(self):
        self.start(map(fleet.SimulatedHost, fleet.copies([SMALL], 1)), 2)
        self.count_reads()
        # The first call also fills Nova's cache of cells.
        self.select(self.epyc, plain(2))
        for count, added in (1, 0), (4, 5):
            with whole_call.seams(None):
                reads, requests, _ = self.work(self.stock, plain(2), count)
            self.assertGreater(reads, 0)
            self.assertEqual(
                (reads, requests + added, 0),
                self.work(self.epyc, plain(2), count),
            )

        quiet = self.work(self.epyc, plain(2), 1)
        self.build_in_flight('host0', ccx(2))
        self.assertGreater(self.work(self.epyc, plain(2), 1), quiet)
        for flavor in plain(2), ccx(2):
            few, more, most = (
                self.work(self.epyc, flavor, count) for count in (2, 4, 6)
            )
            self.assertEqual(few[0], most[0])
            for kind in 1, 2:
                self.assertGreater(more[kind], few[kind])
                self.assertEqual(
                    more[kind] - few[kind], most[kind] - more[kind]
                )

    def test_a_multi_create_sees_a_build_that_comes_midway(self):
        self.start(map(fleet.SimulatedHost, fleet.copies([SMALL], 1)))
        client, claims = report.SchedulerReportClient, itertools.count(1)
        claim = client.claim_resources

        def overtake(*args, **kwargs):
            if next(claims) == 4:
                self.build_in_flight('host0', ccx(32))
            return claim(*args, **kwargs)

        self.patch(client, 'claim_resources', overtake)
        self.assertIn('no other server', self.refusal(ccx(2), 4))


class RetryTest(TestCase):
    def test_only_guests_in_flight_are_waited_for(self):
        [host] = map(fleet.SimulatedHost, fleet.copies([SMALL], 1))
        self.start([fill(host, ccx(8), 6)])

        # Placement has room for one of the two, and other guests come.
        hog = self.allocate('host0', PCPU=5)
        self.before_try = lambda: self.allocate('host0')
        self.assertEqual(
            'No valid host was found. There are not enough hosts available.',
            self.refusal(plain(2), 2),
        )
        self.assertEqual(1, len(self.limits))
        self.placement.delete(f'/allocations/{hog}')

        lost = LOST_AFTER_SECONDS + 60
        self.build_in_flight('host0', ccx(2), age=lost)
        for flavor in plain(2), ccx(2):
            self.select(self.epyc, flavor)

        self.build_in_flight('host0', ccx(2), age=LOST_AFTER_SECONDS - 600)
        self.assertIn('no other server is about to', self.refusal(ccx(2)))
        self.assertEqual(2, len(self.limits))
        # These would not fit even if that build withdrew.
        self.refusal(ccx(2), 2)
        self.assertEqual(1, len(self.limits))
        self.patch(search, 'RETRY_SECONDS', 0)
        self.refusal(ccx(2))
        self.assertEqual(1, len(self.limits))

    def test_only_fences_widen_the_query(self):
        self.flags(max_placement_results=1, group='scheduler')
        self.patch(search, '_MOST_LIMIT_FACTOR', 4)
        hosts = map(fleet.SimulatedHost, fleet.copies([SMALL], 5))
        self.start([fill(host, ccx(2), 7) for host in hosts])
        for flavor in plain(2), ccx(2):
            message = self.refusal(flavor)
            self.assertEqual([1, 4], self.limits)
        self.assertEqual(
            'No valid host was found. There are not enough hosts available. '
            'The server needs enough free L3 domains.',
            message,
        )
        # Without fences, these would still need a second node.
        cells = {'hw:numa_nodes': '2'}
        for specs in workloads.PLAIN, CCX:
            message = self.refusal(workloads.flavor(2, specs | cells))
            self.assertEqual([1], self.limits)
        self.assertIn('a NUMA node for each of its NUMA cells', message)
        self.assertIn('L3 domains, memory and disk', self.refusal(ccx(64)))
