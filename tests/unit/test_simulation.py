# SPDX-License-Identifier: Apache-2.0
import codecs
import dataclasses
import datetime
import random
import unittest

from benchmarks import packing
from benchmarks import workloads
from nova_epyc import errors
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.readers import parts
from nova_epyc.toolkit.simulation import clock
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import guest_defaults
from nova_epyc.toolkit.simulation import history
from nova_epyc.toolkit.simulation import kubelet
from nova_epyc.toolkit.simulation import nova_view
from nova_epyc.toolkit.simulation import outcomes
from nova_epyc.toolkit.simulation import replay
from nova_epyc.toolkit.simulation import schedulers
from nova_epyc.toolkit.simulation import sizing
from nova_epyc.toolkit.simulation import stock_fit
from nova_epyc.toolkit.simulation import traces
from tests.unit import real_scheduler

# Four L3 domains of 8 CPUs on each of two nodes, with nothing kept.
SMALL = workloads.host('1x7502', kept='', nps='2')
MIX = workloads.mix({2: 25, 4: 30, 6: 10, 8: 25, 16: 10})


def arrivals(*flavors):
    return [traces.Arrival(n, flavor) for n, flavor in enumerate(flavors)]


def choices(hosts, policy, events):
    played = replay.Replay(hosts, policy)
    played.play(events)
    return {
        guest: (host.origin.name, placement.owned)
        for guest, (host, placement) in played.guests.items()
    }


class GeneratorTest(unittest.TestCase):
    def test_it_holds_the_load_and_counts_after_warming_up(self):
        present, counted, first_departure = {}, [], None
        for event in traces.generate(MIX, 400, 300, seed=1):
            if isinstance(event, traces.Departure):
                del present[event.guest]
                first_departure = first_departure or len(present) + 1
                continue
            present[event.guest] = event.flavor.vcpus
            self.assertLessEqual(sum(present.values()), 400)
            if event.counted:
                counted.append((event.guest, sum(present.values())))
        self.assertEqual(300, len(counted))
        self.assertEqual(2 * first_departure, counted[0][0])
        self.assertGreater(sum(load for _, load in counted) / 300, 390)

    def test_shared_guests_have_a_load_of_their_own(self):
        mix = [*MIX, (inventory.Flavor('shared', 4, 512), 20)]
        present = {}
        for event in traces.generate(mix, 400, 100, 1, shared_vcpus=200):
            if isinstance(event, traces.Departure):
                del present[event.guest]
            else:
                present[event.guest] = event.flavor
        sizes = [f.vcpus for f in present.values() if f.name != 'shared']
        self.assertEqual(50, len(present) - len(sizes))
        self.assertTrue(400 - 16 < sum(sizes) <= 400)

    def test_the_seed_decides(self):
        a, b, c = (list(traces.generate(MIX, 99, 50, n)) for n in (1, 1, 2))
        self.assertEqual(a, b)
        self.assertNotEqual(a, c)


class KubeletTest(unittest.TestCase):
    def test_the_rule(self):
        host = parts.named('1x7502', smt=False)
        for free, need, expected in (
            # Whole domains, then the fullest that holds the rest.
            ('0-2,4-7,10-11,12-15', 6, '4-7,10-11'),
            ('0-2,4-7,10-11,12-15', 8, '4-7,12-15'),
            ('0-2,4-7,10-11', 3, '0-2'),
            # No domain holds it.
            ('0,4-5,8', 3, '0,4-5'),
        ):
            taken = kubelet.take(host, cpuset.parse(free), need)
            self.assertEqual(expected, cpuset.to_text(cpuset.of(taken)))
        self.assertIsNone(kubelet.take(host, cpuset.parse('0-2'), 4))

    def test_it_spreads_and_may_cross_nodes(self):
        guest = workloads.flavor(24, workloads.AUTO)
        placed = choices(
            fleet.copies([SMALL], 2), kubelet.Kubelet, arrivals(*[guest] * 5)
        )
        self.assertEqual(
            [
                ('host0', '0-11,32-43'),
                ('host1', '0-11,32-43'),
                ('host0', '12-23,44-55'),
                ('host1', '12-23,44-55'),
            ],
            [(host, cpuset.to_text(cpus)) for host, cpus in placed.values()],
        )


class ReplayTest(unittest.TestCase):
    def test_it_counts_misses_refusals_and_fences(self):
        ccx = workloads.flavor(6, {**workloads.AUTO, 'hw:l3_pinning': 'ccx'})
        six, four = (workloads.flavor(n, workloads.AUTO) for n in (6, 4))
        # Eight domains: one is owned, and seven are left with a core each.
        events = arrivals(ccx, *[six] * 7, four, ccx)
        events += [traces.Departure(9), traces.Departure(0)]
        events += [traces.Arrival(10, four)]
        outcome = replay.Replay(
            fleet.copies([SMALL], 1), schedulers.Epyc
        ).play(events)
        self.assertEqual(
            {
                ccx.name: outcomes.RequestCounts(2, aligned=1, refused=1),
                six.name: outcomes.RequestCounts(7, aligned=7, refused=0),
                four.name: outcomes.RequestCounts(2, aligned=1, refused=0),
            },
            outcome.pinned,
        )
        self.assertAlmostEqual(2 * 10 / 11, outcome.mean_use().fenced)
        self.assertEqual({(ccx.name, 'free-ccxs'): 1}, outcome.reasons)

    def test_a_host_is_idle_again_once_every_guest_has_left(self):
        hosts = fleet.copies([workloads.host('1x7502', huge_pages=64)], 2)
        paged = {**workloads.AUTO, 'hw:mem_page_size': 'large'}
        mix = [*MIX, *workloads.mix({8: 20}, paged | {'hw:numa_nodes': '1'})]
        events = traces.at_load(hosts, mix, 95, 40, seed=1)
        for policy in packing.POLICIES.values():
            played = replay.Replay(hosts, policy)
            played.play(events)
            self.assertNotEqual(hosts[0].nodes, played.hosts[0].ledger.nodes)
            played.play(list(map(traces.Departure, played.guests)))
            for host in played.hosts:
                self.assertEqual(host.origin.nodes, host.ledger.nodes)
                self.assertEqual(
                    host.origin.provider_tree, host.ledger.provider_tree
                )

    def test_a_busy_mixed_fleet_stays_aligned(self):
        hosts = fleet.copies(workloads.FLEETS['Mixed'], 3)
        mix = workloads.mix(workloads.WIDE)
        events = traces.at_load(hosts, mix, 85, 400, seed=7)
        ours, peer, stock = (
            replay.Replay(hosts, policy).play(events).total()
            for policy in packing.POLICIES.values()
        )
        self.assertGreaterEqual(ours.aligned, 0.98 * 400)
        self.assertGreater(ours.aligned, peer.aligned)
        self.assertLess(stock.aligned, 0.4 * 400)
        self.assertLessEqual(ours.refused, stock.refused)

    def test_packing_unmarked_guests_aligns_them(self):
        hosts = fleet.copies([SMALL], 1)
        events = arrivals(*[workloads.flavor(8, workloads.PLAIN)] * 4)
        off, on = (
            replay.Replay(each, schedulers.Epyc).play(events).total().aligned
            for each in (hosts, list(map(fleet.packing_unmarked, hosts)))
        )
        self.assertEqual((0, 4), (off, on))

    def test_shared_guests_take_memory_and_are_counted_apart(self):
        hog = inventory.Flavor('hog', 1, 1024 * 1024)
        events = arrivals(hog, workloads.flavor(2, workloads.AUTO))
        hosts = fleet.copies([workloads.ROME], 1)
        for policy in packing.POLICIES.values():
            outcome = replay.Replay(hosts, policy).play(events)
            self.assertEqual(outcomes.RequestCounts(1, 0, 1), outcome.total())
            self.assertEqual(outcomes.RequestCounts(1), outcome.shared_total())

    def test_a_shared_guest_is_not_overcommitted_against_itself(self):
        events = arrivals(
            *(inventory.Flavor(str(n), n, 512) for n in (17, 16))
        )
        played = replay.Replay([workloads.ROME], schedulers.Epyc)
        self.assertEqual(
            {('17', 'resources:VCPU'): 1}, played.play(events).reasons
        )


class AgainstNovaTest(unittest.TestCase):
    def test_the_policies_choose_as_the_real_filters_and_weighers(self):
        hosts = fleet.copies(
            [
                workloads.host('1x7502', nps='2', memory_gib=160),
                workloads.host('1x7513', memory_gib=128),
            ],
            4,
        )
        split = {**workloads.THREAD, 'hw:numa_max_nodes': '2'}
        mix = [
            *MIX,
            *workloads.mix({1: 30, 3: 10}, workloads.THREAD),
            *workloads.mix({28: 5}, split),
            *workloads.mix({4: 10}, workloads.PLAIN, gib=4),
            *workloads.mix({2: 5}, {**workloads.PLAIN, 'hw:numa_nodes': '2'}),
            (inventory.Flavor('shared', 8, 4096), 30),
        ]
        events = traces.at_load(hosts, mix, 95, 20, seed=1)
        even = [
            e
            for e in events
            if not getattr(e, 'flavor', 0) or e.flavor.vcpus % 2 == 0
        ]
        for real, ours, played in (
            (real_scheduler.WithEpyc, schedulers.Epyc, events),
            # Which thread of a core Nova takes first is left to chance.
            (real_scheduler.Stock, schedulers.StockNova, even),
        ):
            self.assertEqual(
                choices(hosts, real, played), choices(hosts, ours, played)
            )

    def test_the_model_takes_the_cores_that_nova_takes(self):
        chance, fitted = random.Random(1), 0
        paged = {**workloads.PLAIN, 'hw:mem_page_size': 'large'}
        kinds = [
            workloads.host('1x7502', nps='2', huge_pages=24, smt=smt)
            for smt in (True, False)
        ]
        kinds += list(map(fleet.packing_nodes, kinds))
        for _ in range(120):
            host = fleet.SimulatedHost(chance.choice(kinds))
            nodes = [
                node._replace(
                    free=node.free & chance.getrandbits(64),
                    memory_used_mib=chance.randrange(2),
                )
                for node in host.ledger.nodes
            ]
            host.ledger = dataclasses.replace(host.ledger, nodes=nodes)
            specs = chance.choice([workloads.PLAIN, paged])
            flavor = workloads.flavor(chance.randint(1, 16), specs, gib=1)
            ask = admission.NewGuest(flavor, flavor.request())
            ours, novas = (
                got
                and [
                    (got.nodes, got.cells[0].page_size),
                    *(host.topology.core_of[cpu] for cpu in got.pins.values()),
                ]
                for got in (
                    stock_fit.StockFit().fit(host, ask),
                    nova_view.NovasFit().fit(host, flavor),
                )
            )
            self.assertEqual(novas, ours)
            self.assertEqual(bool(novas), stock_fit.passes(host, ask.request))
            fitted += bool(novas)
        self.assertTrue(40 < fitted < 110, fitted)


class SizingTest(unittest.TestCase):
    def fewest(self, hosts, events, percent):
        trial = sizing.Sizer(hosts, events, percent).fewest(schedulers.Epyc)
        return trial and [fleet.dedicated_cpus([h]) for h in trial.hosts]

    def test_it_shrinks_and_grows(self):
        events = arrivals(*[workloads.flavor(32, workloads.AUTO)] * 10)
        for given in 1, 5, 20:
            hosts = fleet.copies([SMALL], given)
            self.assertEqual([64] * 5, self.fewest(hosts, events, 0))
            self.assertEqual([64] * 5, self.fewest(hosts, events, 19.9))
            self.assertEqual([64] * 4, self.fewest(hosts, events, 20))

    def test_it_keeps_the_proportions(self):
        events = arrivals(*[workloads.flavor(8, workloads.AUTO)] * 92)
        hosts = fleet.copies([SMALL, SMALL, workloads.ROME], 3)
        self.assertEqual([64] * 4 + [240] * 2, self.fewest(hosts, events, 0))

    def test_shared_guests_do_not_hide_pinned_refusals(self):
        events = arrivals(
            *[workloads.flavor(120, workloads.AUTO)] * 3,
            *[inventory.Flavor('shared', 1, 512)] * 50,
        )
        self.assertEqual([240] * 2, self.fewest([workloads.ROME], events, 5))

    def test_no_number_is_enough_for_a_guest_that_fits_nowhere(self):
        events = arrivals(
            *(workloads.flavor(n, workloads.AUTO) for n in (2, 40))
        )
        self.assertIsNone(self.fewest([SMALL], events, 49))
        self.assertEqual([64], self.fewest([SMALL], events, 50))


CSV = """\
start,end,vcpus,memory_mib
2025-01-13 08:00:00,2025-01-14 09:30:00,16,8192
2025-01-14T10:30:00+01:00,,4,
2025-01-13 09:00:00,2025-01-13 09:00:00,8,2048
"""
STORY = ['+16/8192', '+8/2048', '-8/2048', '-16/8192', '+4/2048']


class HistoryTest(unittest.TestCase):
    def read(self, data):
        big = inventory.Flavor('big', 32, 1024, workloads.PLAIN)
        return history.read(
            data if isinstance(data, bytes) else data.encode(),
            guest_defaults.GuestDefaults(),
            {'big': big}.get,
        )

    def story(self, data):
        sizes, told = {}, []
        for event in self.read(data):
            if isinstance(event, traces.Arrival):
                flavor = event.flavor
                sizes[event.guest] = f'{flavor.vcpus}/{flavor.memory_mib}'
            sign = '+' if isinstance(event, traces.Arrival) else '-'
            told.append(sign + sizes[event.guest])
        return told

    def test_files_as_people_save_them(self):
        header, *rows = CSV.splitlines()
        boxed = [f'| {row.replace(",", " | ")} |' for row in (header, *rows)]
        rule = '+---+---+'
        for data in (
            CSV,
            CSV.replace('\n', '\r\n').encode('utf-16'),
            codecs.BOM_UTF8 + CSV.encode(),
            CSV.replace(',', ';'),
            CSV.replace(',', '\t').replace('\t\t', '\tNULL\t'),
            CSV.replace(header, 'Created At,deleted_at,vCPUs,memory_mb'),
            CSV.replace(',16,', ',"16.0",') + ',,,\n',
            f'$ cat guests.csv\n{CSV}me@ctl:~$ ',
            '\n'.join([rule, boxed[0], rule, *boxed[1:], rule]),
        ):
            with self.subTest(data):
                self.assertEqual(STORY, self.story(data))

    def test_flavors_and_extra_specs(self):
        events = self.read(
            'start,end,flavor,vcpus,hw:l3_pinning\n'
            '1,,big,,\n2,,old,6,ccx\n3,,,2,none\n'
        )
        self.assertEqual(
            [('big', 32, None), ('old', 6, 'ccx'), ('2', 2, None)],
            [
                (e.flavor.name, e.flavor.vcpus, e.flavor.request().spec.level)
                for e in events
            ],
        )

    def test_dates_as_people_write_them(self):
        noon = datetime.datetime(2025, 1, 3, 12, tzinfo=datetime.UTC)
        for text, *others in (
            ('2025/01/03 12:00:00',),
            ('2025/1/3 12:00',),
            ('2025.01.03. 12:00',),
            ('2025\u5e741\u67083\u65e5 12:00',),
            ('2025-01-03 12:00:00.000000 UTC',),
            ('2025-01-03T130000+0100',),
            ('2025-01-03 13:00 UTC+01:00',),
            ('2025-01-03 7:00 AM -05:00',),
            ('3 Jan 2025 12:00 pm',),
            ('January 3, 2025, 12:00',),
            ('03.01.2025 12:00', '14.01.2025'),
            ('1/3/2025 12:00 PM', '1/14/2025'),
        ):
            with self.subTest(text):
                self.assertEqual(
                    noon.timestamp(),
                    clock.Clock([text, *others]).seconds('start', text),
                )

    def test_a_row_that_is_shared_is_given_no_pinning(self):
        def kinds(text, **properties):
            assumed = guest_defaults.GuestDefaults(properties)
            return [
                (bool(request.pinned_vcpus), request.spec.level)
                for event in history.read(text.encode(), assumed)
                for request in [event.flavor.request()]
            ]

        shared, plain, auto = (False, None), (True, None), (True, 'auto')
        head = 'start\tend\tvcpus\t'
        whole = (
            f'{head}extra_specs\n1\t\t2\t{{}}\n'
            '2\t\t2\t{"hw:cpu_policy": "dedicated", "a": 1}\n'
            '3\t\t2\t{"resources:PCPU": "2"}\n'
        )
        self.assertEqual([shared, plain, plain], kinds(whole))
        self.assertEqual(
            [shared, *[(True, 'thread')] * 2],
            kinds(whole, **{'hw:l3_pinning': 'thread'}),
        )
        for columns, cells, expected in (
            ('hw:cpu_policy', 'shared', shared),
            ('hw:cpu_policy', 'NULL', shared),
            ('hw:cpu_policy', 'dedicated', auto),
            ('resources:VCPU', '2', shared),
            ('hw:l3_pinning', '', auto),
            ('hw:cpu_policy\thw:l3_pinning', 'dedicated\t', plain),
            ('hw:cpu_policy\thw:l3_pinning', '\tauto', auto),
        ):
            text = f'{head}{columns}\n1\t\t2\t{cells}\n'
            self.assertEqual([expected], kinds(text), text)

    def test_errors_name_the_line_and_the_cause(self):
        head = 'start,end,vcpus\n'
        for data, cause in (
            ('', 'needs a header'),
            (head, 'no guests'),
            ('start,stop,vcpus\n1,2,4', 'line 1: needs a column named end'),
            ('start,end,vcpus,vCPUs\n', 'line 1: two columns give vcpus'),
            (head + '\n5,4,2', 'line 3: its end is before its start'),
            (head + '01/02/2025,,2', "line 2: start '01/02/2025' may have"),
            (head + '13/01/2025,01/14/2025,2', 'day or the month first'),
            (head + '25/01/13 8:00,,2', "start must be .*'25/01/13 8:00'"),
            (head + '2025-01-13 08:00 CET,,2', 'line 2: start must be'),
            ('start,end,vcpus,extra_specs\n1,,2,[]', 'line 2: extra_specs'),
            (head + '08:00,,2', 'line 2: start must be'),
            (head + 'Jan 2025,,2', 'line 2: start must be'),
            (head + '3 Mon 2025,,2', 'line 2: start must be'),
            (head + '3 Jan 25,,2', 'line 2: start must be'),
            (head + '2025-13-01,,2', 'line 2: start must be'),
            (head + '1,2025-01-01,2', 'all numbers or all dates'),
            (head + '1,,1.024', "line 2: vcpus must be .*'1.024'"),
            (head + '1,,0', 'line 2: vcpus must be'),
            (head + '1,5,2,2', 'line 2 has more cells'),
            ('start,end,flavor\n1,,tiny', "line 2: flavor 'tiny' is not"),
            ('start,end,vcpus,hw:l3_pinning\n1,,2,x', 'line 2: .*l3_pinning'),
        ):
            with (
                self.subTest(data),
                self.assertRaisesRegex(errors.InputError, cause),
            ):
                self.read(data)
