# SPDX-License-Identifier: Apache-2.0
"""Homes for floating guests, through the REST API."""

import contextlib
import re
from unittest import mock

from nova import objects

from nova_epyc.core.topology import cpuset
from nova_epyc.testing import machine
from nova_epyc.virt import holdings
from nova_epyc.virt.homes import repinning
from tests import oracle
from tests.functional import base
from tests.functional import test_cli

HOME = {'hw:l3_affinity': 'true'}
ALL, OFF = {'l3_affinity': 'all'}, {'l3_affinity': 'off'}
#: Three of each socket's four CCXs.
LOW, HIGH = '0-11,16-27,32-43,48-59', '4-15,20-31,36-47,52-63'


class TestCase(test_cli.TestCase):
    now = 0

    def balance(self, host, passes=1, busy=()):
        """:param busy: Servers, each with its vCPUs' load and wait."""
        balancer = self.computes[host].driver.epyc_balancer
        balancer.clock = lambda: self.now
        for _ in range(passes):
            self.now += 10
            for server, load, wait in busy:
                self.libvirt_domain(host, server).spend(10, load, wait)
            balancer.balance()

    def libvirt_domain(self, host, server):
        return self.hypervisors[host].lookupByUUIDString(server['id'])

    def home(self, server, vcpu=None):
        """The CPUs of a vCPU, or those that all its vCPUs have."""
        domain = self.domain(server)
        default = oracle.cpulist(domain.root.find('vcpu').get('cpuset', ''))
        vcpus = range(domain.vcpus) if vcpu is None else [vcpu]
        [cpus] = {frozenset(domain.cpusets.get(v, default)) for v in vcpus}
        return cpus

    def width(self, server, host='a', vcpu=None):
        home = self.home(server, vcpu)
        domains = self.hardware[host].touched('ccx', home)
        self.assertEqual(home, set().union(*domains))
        return len(domains)


class HomesTest(TestCase):
    def test_guests_start_with_their_homes(self):
        libvirt = self.add_host('a', base.rome(kept=LOW))
        nodes = self.hardware['a'].nodes
        plain = self.active(self.flavor(2, {}))
        self.assertFalse(self.domain(plain).has('cputune'))
        self.assertNotIn('nova-epyc', self.xml(plain))
        self.assertIsNone(self.computes['a'].driver.epyc_balancer._thread)

        servers = self.boot_many(self.flavor(4, HOME), 3)
        self.assertEqual([1] * 3, list(map(self.width, servers)))
        self.assertEqual(3, len(set(map(self.home, servers))))
        self.assertEqual((1, 1, 4, 1), self.domain(servers[0]).shape)

        cells = self.active(self.flavor(20, {**HOME, 'hw:numa_nodes': 2}))
        self.assertEqual((2, 1, 10, 1), self.domain(cells).shape)
        for vcpu, node in zip((0, 10), self.domain(cells).nodes, strict=True):
            home = self.home(cells, vcpu)
            self.assertLessEqual(home, nodes[node] & oracle.cpulist(LOW))
            self.assertGreaterEqual(len(home), 10)

        specs = {'hw:cpu_policy': 'mixed', 'hw:cpu_dedicated_mask': '0-1'}
        mixed = self.active(
            self.flavor(4, {**HOME, **specs, 'hw:l3_pinning': 'core'})
        )
        self.assertLess(self.home(mixed, 0), self.owned(mixed))
        self.assertLess(self.home(mixed, 3), oracle.cpulist(LOW))
        self.assertLess(self.width(mixed, vcpu=3), 3)

        shaped = self.active(self.flavor(4, {**HOME, 'hw:cpu_sockets': 2}))
        self.assertEqual(2, self.domain(shaped).shape[0])
        self.assertEqual(0, libvirt.changes)
        self.assert_promises()
        self.assert_valid_xml(self.xml(shaped))

    def test_one_option_adopts_and_releases_running_guests(self):
        libvirt = self.add_host('a', base.rome(kept=LOW))
        plain, by_hand, cell, never = (
            self.active(self.flavor(2, specs))
            for specs in (
                {},
                {},
                {'hw:numa_nodes': 1},
                {'hw:l3_affinity': 'false'},
            )
        )
        before = {s['id']: self.home(s) for s in (plain, cell)}
        untouched = self.xml(never)
        for options in OFF, {}:
            self.restart_host('a', options=ALL)
            self.balance('a', 2)
            self.assertEqual([1, 1], [self.width(plain), self.width(cell)])
            self.assertLess(self.home(cell), before[cell['id']])
            self.assertEqual((2, 1, 1, 1), self.domain(plain).shape)
            changes, home = libvirt.changes, self.home(plain)
            self.restart_host('a')
            self.balance('a', 3)
            self.assertEqual(
                (changes, home), (libvirt.changes, self.home(plain))
            )

            self.restart_host('a', options=options)
            for server in plain, cell:
                self.assertEqual(before[server['id']], self.home(server))
        self.assertEqual(untouched, self.xml(never))

        # An operator's own pin is none of ours, though it looks like a home.
        self.act(by_hand, 'reboot', {'type': 'HARD'})
        ccx = [cpu % 32 < 4 for cpu in range(64)]
        for vcpu in 0, 1:
            self.libvirt_domain('a', by_hand).pinVcpuFlags(vcpu, ccx, 1)
        self.restart_host('a')
        self.assertEqual(1, self.width(by_hand))

    def test_a_home_follows_the_wait(self):
        libvirt = self.add_host('a', base.rome(kept=LOW))
        server = self.active(self.flavor(4, HOME))
        nodes = self.hardware['a'].nodes.values()
        [node] = [cpus for cpus in nodes if cpus & self.home(server)]
        waiting = [(server, 0.5, 0.5)]
        self.balance('a')

        instance = self.instance(server)
        instance.task_state = 'migrating'
        instance.save()
        self.balance('a', 1, waiting)
        self.assertEqual(0, libvirt.changes)
        instance.task_state = None
        instance.save()

        # The pass is cut short after one vCPU, and nova-compute restarts.
        libvirt.changes_left = 1
        self.balance('a', 1, waiting)
        self.assertNotEqual(self.home(server, 0), self.home(server, 1))
        self.assertLessEqual(self.domain(server).runs_on, oracle.cpulist(LOW))
        libvirt.changes_left = 1000
        self.restart_host('a')
        self.balance('a', 2)
        self.assertEqual(2, self.width(server))

        self.balance('a', 3, waiting)
        self.assertEqual(3, self.width(server))
        self.assertLess(self.home(server), node)
        self.balance('a', 100, [(server, 0.1, 0)])
        self.assertEqual(1, self.width(server))

        libvirt.fail_statistics = True
        self.balance('a', 3)
        self.assertEqual(3, self.width(server))
        self.assertEqual(1, self.log.count('libvirt gives no statistics'))
        self.delete(server)
        self.balance('a')
        self.assertEqual({}, self.computes['a'].driver.epyc_balancer._guests)

    def test_a_guest_wider_than_a_node_gets_a_core_for_each_vcpu(self):
        self.add_host('a', base.rome(kept=LOW))
        server = self.active(self.flavor(20, HOME))
        # A node has 12 shared cores, and so a thread for each vCPU.
        self.assertEqual(5, self.width(server))

        # It gets its cores back, though none of its vCPUs waits.
        node = self.hardware['a'].nodes[0] & oracle.cpulist(LOW)
        cpumap = [cpu in node for cpu in range(64)]
        for vcpu in range(20):
            self.libvirt_domain('a', server).pinVcpuFlags(vcpu, cpumap, 1)
        self.balance('a', 2, [(server, 1, 0)])
        self.assertEqual(5, self.width(server))
        self.assertLess(node, self.home(server))

    def test_a_failing_policy_stops_no_boot(self):
        self.add_host('a', base.rome(kept=LOW))
        self.stub_out('nova_epyc.core.homes.policy.place', None)
        server = self.active(self.flavor(2, HOME))
        self.assertEqual(oracle.cpulist(LOW), self.home(server))
        self.assertIn('Cannot give the guest a home', self.log)


class HintTest(TestCase):
    def test_it_prefers_our_hosts_and_needs_none(self):
        # Nova's own weighers prefer the stock host, which is the largest.
        stock = base.rome(kept=LOW, memory_gib=256)
        self.add_host('stock', stock.but(driver=machine.STOCK_DRIVER))
        for name in 'a', 'b':
            self.add_host(name, base.rome())
        flavor = self.flavor(2, HOME)

        def hosts(count, policy=None):
            group = policy and self.api.post_server_groups(
                {'name': 'g', 'policy': policy}
            )
            servers = self.boot_many(
                flavor, count, group=group and group['id']
            )
            return sorted(map(base.host_of, servers))

        self.assertEqual(
            'stock', base.host_of(self.active(self.flavor(2, {})))
        )
        self.assertEqual(['a', 'b'], hosts(2))
        self.assertEqual(['a', 'b', 'stock'], hosts(3, 'soft-anti-affinity'))
        self.assertIn(hosts(2, 'soft-affinity'), (['a', 'a'], ['b', 'b']))
        self.flags(weight_multiplier=-10000, group='epyc')
        self.assertNotIn('stock', hosts(1))
        self.flags(weight_multiplier=10000, group='epyc')

        forced = self.active(flavor, availability_zone='nova:stock')
        self.assertEqual((2, 1, 1, 1), self.domain(forced).shape)
        moved = self.active(flavor, host='a')
        self.assertEqual('completed', self.live_migrate(moved, 'stock')[1])
        self.assertEqual(oracle.cpulist(LOW), self.home(moved))
        for host in 'a', 'stock':
            self.move(forced, 'migrate', {'host': host})
            forced = self.finish_resize(forced, 'confirmResize')
            self.assertEqual(host, base.host_of(forced))
            self.assertEqual(host == 'a', 'nova-epyc' in self.xml(forced))
        self.assertEqual([], self.codes())

        group = self.api.post_server_groups(
            {'name': 'g', 'policy': 'soft-affinity'}
        )['id']
        self.active(flavor, group=group, host='stock')
        self.assertEqual(
            'stock', base.host_of(self.active(flavor, group=group))
        )
        for name in 'a', 'b':
            self.disable(name)
        self.assertEqual(['stock'], hosts(1))
        pinned = self.flavor(2, HOME | base.PINNED)
        self.assertIn(
            'no vCPU floats', self.rejected(400, self.create, pinned)
        )


class MovesTest(TestCase):
    def test_a_home_stays_behind(self):
        self.add_host('a', base.rome(kept=LOW).but(options=ALL))
        self.add_host('b', base.rome(kept=HIGH).but(options=ALL))
        self.add_host('c', base.rome().but(driver=machine.STOCK_DRIVER))
        for specs in {}, {'hw:numa_nodes': 1}:
            server = self.active(self.flavor(2, specs), host='a')
            for host, shared in ('b', HIGH), ('c', '0-3,16-19,32-35,48-51'):
                self.assertEqual(1, self.width(server))
                self.assertEqual(
                    'completed', self.live_migrate(server, host)[1]
                )
                self.assertLessEqual(
                    self.domain(server).runs_on, oracle.cpulist(shared)
                )
                self.assertEqual(
                    bool(specs), self.domain(server).has('cputune/vcpupin')
                )
                self.assertNotIn('nova-epyc', self.xml(server))
                self.balance('b', 2)

    def test_a_soft_reboot_in_a_pass_leaves_no_unmarked_pins(self):
        libvirt = self.add_host('a', base.rome(kept=LOW))
        self.add_host('stock', base.rome().but(driver=machine.STOCK_DRIVER))
        # It comes just before the first change of the pass, or the third.
        servers = {
            n: self.active(self.flavor(8, {}), host='a') for n in (0, 2)
        }
        self.restart_host('a', options=ALL)
        self.balance('a', 2, [(s, 0.1, 0) for s in servers.values()])
        for delay, server in servers.items():
            domain = self.libvirt_domain('a', server)

            def count(at=libvirt.changes + delay, domain=domain):
                if libvirt.changes == at:
                    domain.destroy()
                    domain.createWithFlags(0)
                libvirt.changes += 1

            before = libvirt.changes
            with mock.patch.object(libvirt, 'count_change', count):
                self.balance('a', 1, [(server, 0.5, 0.5)])
            self.assertGreater(libvirt.changes, before + delay)
            self.assertTrue(self.domain(server).has('cputune/vcpupin'))
            self.assertIn('nova-epyc', self.xml(server))
            self.assertEqual(
                'completed', self.live_migrate(server, 'stock')[1]
            )
            self.assertFalse(self.domain(server).has('cputune/vcpupin'))

    def test_what_a_stock_source_leaves_is_found_and_corrected(self):
        self.add_host('a', base.rome(kept=LOW).but(options=ALL))
        self.add_host('b', base.rome(kept=HIGH))
        server = self.active(self.flavor(2, {}), host='a')
        self.assertEqual([], self.codes(*self.domain_options('a')))
        # The last CCX of each socket is now neither shared nor dedicated.
        self.restart_host('a', dedicated=0)
        astray = self.domain_options(
            'a', lambda xml: re.sub('(vcpupin.*?cpuset=")', r'\g<1>12,', xml)
        )
        self.assertEqual(['outside-shared-set'], self.codes(*astray))
        self.restart_host('a', options=OFF)
        self.restart_host('a', driver=machine.STOCK_DRIVER)
        self.assertIn('leftover-home', self.codes(*self.domain_options('a')))

        self.assertEqual('completed', self.live_migrate(server, 'b')[1])
        stored = oracle.Domain(self.libvirt_domain('b', server).stored)
        for domain in self.domain(server), stored:
            self.assertEqual(oracle.cpulist(HIGH), domain.runs_on)


class OwnedMeansOwnedTest(TestCase):
    def dedicate(self, shared):
        mask = cpuset.parse(shared)
        self.restart_host('a', shared=mask, dedicated=(1 << 64) - 1 & ~mask)

    def test_floating_threads_leave_cpus_that_become_dedicated(self):
        self.add_host('a', base.rome(kept=LOW))
        share = {**base.PINNED, 'hw:emulator_threads_policy': 'share'}
        servers = [
            self.active(self.flavor(2, specs))
            for specs in (HOME, {'hw:numa_nodes': 1}, share, {}, {}, {}, {})
        ]
        paused, suspended, stopped, rescued = servers[-4:]
        self.act(paused, 'pause')
        self.act(suspended, 'suspend')
        self.act(stopped, 'os-stop')
        put_aside = self.xml(rescued)

        left = '8-11,24-27,40-43,56-59'
        self.dedicate(left)
        self.act(suspended, 'resume')
        # Unrescue starts a guest from the XML that it had before.
        driver = self.computes['a'].driver
        driver._create_guest(self.ctxt, put_aside, self.instance(rescued))
        for server in servers:
            stored = oracle.Domain(self.libvirt_domain('a', server).stored)
            own = self.owned(server) if server is servers[2] else set()
            for domain in self.domain(server), stored:
                used = domain.runs_on
                if domain.has('cputune/emulatorpin'):
                    # Every thread has a pin, which overrides <vcpu cpuset>.
                    domain.root.find('vcpu').set('cpuset', '')
                    self.assertEqual(2, len(domain.cpusets))
                    self.assertEqual(
                        domain.has('iothreads'),
                        domain.has('cputune/iothreadpin'),
                    )
                    used = domain.runs_on
                self.assertLessEqual(used - own, oracle.cpulist(left))
        self.active(self.flavor(16, base.l3('ccx')))
        self.assertEqual([], self.codes(*self.domain_options('a')))

    def withheld(self, host='a'):
        balancer = self.computes[host].driver.epyc_balancer
        return set(cpuset.members(balancer.cpus_to_withhold))

    def test_an_error_at_start_up_is_tried_again(self):
        libvirt = self.add_host('a', base.rome(kept='0-63'))
        running, suspended = self.boot_many(self.flavor(2, {}), 2)
        self.act(suspended, 'suspend')
        flavor = self.flavor(8, base.l3('ccx'))
        with mock.patch.object(holdings, 'of_domains', side_effect=OSError):
            self.dedicate(LOW)
            self.balance('a')
            self.assertEqual('ERROR', self.boot(flavor)['status'])
            self.delete(self.active(self.flavor(2, base.PINNED)))
            self.act(suspended, 'resume')
        self.balance('a')
        self.assertEqual(set(), self.withheld())
        self.active(flavor)
        self.assertEqual([], self.codes(*self.domain_options('a')))

        domain = self.libvirt_domain('a', running)
        for shared, broken, method in (
            ('0-7,16-23,32-39,48-55', domain, 'XMLDesc'),
            # A soft reboot would bring back the old CPUs.
            ('0-3,16-23,32-35,48-55', libvirt, 'defineXML'),
            ('0-3,16-19,32-35,48-51', objects.InstanceList, 'get_by_filters'),
        ):
            left = self.home(running) - oracle.cpulist(shared)
            libvirt.changes_left = 0
            self.dedicate(shared)
            libvirt.changes_left = 1000
            with mock.patch.object(broken, method, side_effect=OSError):
                for _ in range(2):
                    with contextlib.suppress(OSError):
                        self.balance('a')
                    self.assertLessEqual(left, self.withheld(), method)
            self.balance('a')
            self.assertEqual(set(), self.withheld())
            self.assertEqual(oracle.cpulist(shared), self.home(running))

    def test_an_error_after_a_live_migration_is_tried_again(self):
        self.add_host('a', base.rome(kept=LOW).but(options=ALL))
        libvirt = self.add_host('b', base.rome(kept=HIGH))
        server = self.active(self.flavor(20, {}), host='a')
        # The stock driver lets the pins of a home follow the guest.
        self.restart_host('a', driver=machine.STOCK_DRIVER)
        with mock.patch.object(libvirt, 'listAllDomains', side_effect=OSError):
            body = {'host': 'b', 'block_migration': 'auto'}
            _, status = self.move(server, 'os-migrateLive', body)
        self.assertEqual('completed', status)
        outside = self.home(server) - oracle.cpulist(HIGH)
        self.assertTrue(outside)
        self.assertLessEqual(outside, self.withheld('b'))
        self.balance('b')
        self.assertEqual(oracle.cpulist(HIGH), self.home(server))
        self.assertEqual(set(), self.withheld('b'))

    def test_cpus_are_held_back_until_the_threads_have_left(self):
        libvirt = self.add_host('a', base.rome(kept='0-63'))
        server = self.active(self.flavor(2, {}))
        libvirt.changes_left = 0
        self.dedicate(LOW)
        self.assertEqual(
            ['outside-shared-set'], self.codes(*self.domain_options('a'))
        )
        flavor = self.flavor(8, base.l3('ccx'))
        self.assertEqual('ERROR', self.boot(flavor)['status'])

        # A start of the guest frees them at no moment, even if our part fails.
        balancer = self.computes['a'].driver.epyc_balancer
        instance, held, seen = self.instance(server), self.withheld(), []

        def corrected(*args, **kwargs):
            seen.append(self.withheld())
            raise OSError

        for broken, name in (repinning, 'corrected'), (balancer, '_new_guest'):
            with mock.patch.object(broken, name, corrected):
                with balancer.starting(instance, self.xml(server)):
                    seen.append(self.withheld())
                seen.append(self.withheld())
        self.assertEqual([held] * len(seen), seen)
        libvirt.changes_left = 1000
        self.balance('a')
        self.active(flavor)
        self.assertEqual([], self.codes(*self.domain_options('a')))
