# SPDX-License-Identifier: Apache-2.0
from nova import exception

from nova_epyc.core.topology import cpuset
from nova_epyc.testing import machine
from tests import oracle
from tests.functional import base
from tests.functional import test_cli


class FenceTest(base.TestCase):
    def test_plain_guests_fill_the_rest_and_enter_no_fence(self):
        self.add_host('rome', base.rome())
        fenced = [
            self.active(self.flavor(6, base.l3('ccx'))),
            self.active(self.flavor(10, base.l3('ccd'))),
        ]
        self.assertEqual([8, 16], [len(self.owned(s)) for s in fenced])
        plain, one = self.flavor(4, base.PINNED), self.flavor(1, base.PINNED)

        # 48 dedicated CPUs, of which 24 are owned. Placement sees 32 free.
        servers = self.boot_many(plain, 3)
        self.restart_host('rome')
        self.audit_hosts()
        servers += self.boot_many(plain, 3)
        self.assertEqual(['ACTIVE'] * 6, [s['status'] for s in servers])
        self.assertIn('No valid host', self.refused(one))
        self.assertIn(
            'cannot fit', self.refused(one, availability_zone='nova:rome')
        )
        self.assert_promises_through_audit()

    def test_losing_a_fenced_cpu_stops_start_up(self):
        host = base.rome()
        self.add_host('rome', host)
        server = self.active(self.flavor(6, base.l3('ccx')), name='database')
        self.assertEqual(
            {7, 39}, self.instance(server).numa_topology.cpuset_reserved
        )

        self.restart_host('rome', dedicated=host.dedicated & ~cpuset.of([8]))
        error = self.assertRaises(
            exception.InvalidConfiguration,
            self.restart_host,
            'rome',
            dedicated=host.dedicated & ~cpuset.of([39]),
        )
        self.assertIn(f'{server["id"]} (database) owns CPUs 39', str(error))
        self.assertIn('cpu_dedicated_set', str(error))

    def test_a_unit_with_a_shared_cpu_is_not_offered(self):
        self.add_host('rome', base.rome(sockets=1, kept='0,4,8'))
        flavor = self.flavor(2, base.l3('ccx'))
        self.assertEqual([12, 28], self.domain(self.active(flavor)).pins)
        self.assertIn('No valid host', self.refused(flavor))

    def test_pack_unmarked_guests(self):
        host = base.rome(sockets=1, kept='')
        self.add_host('on', host.but(options={'pack_unmarked_guests': True}))
        self.add_host('off', host)
        three = self.flavor(3, base.PINNED)
        isolated = self.flavor(
            4, base.PINNED | {'hw:emulator_threads_policy': 'isolate'}
        )
        found = {}
        for name in ('on', 'off'):
            found[name] = [
                self.active(flavor, host=name)
                for flavor in (three, self.flavor(8, base.PINNED), isolated)
            ]
        on, off = (list(map(self.domain, found[n])) for n in ('on', 'off'))
        self.assertEqual([0, 16, 1], on[0].pins)
        self.assertEqual([4, 20, 5, 21, 6, 22, 7, 23], on[1].pins)
        self.assertEqual(([2, 18, 3, 19], {17}), (on[2].pins, on[2].emulator))
        self.assertLess(
            1, len(self.hardware['off'].touched('ccx', off[1].pins))
        )
        self.assertEqual([d.shape for d in off], [d.shape for d in on])
        self.assertEqual(3, len(self.owned(found['on'][0])))
        self.assert_promises_through_audit()


class ChangedCpusTest(test_cli.TestCase):
    """The CPUs of a host change under its guests."""

    OFF, ON = base.rome(smt=False), base.rome()

    def become(self, name, host, **changes):
        libvirt = self.hypervisors[name]
        libvirt.host_info.cpus = host.host.cpus.bit_length()
        sets = {'dedicated': host.dedicated, 'shared': host.shared}
        self.restart_host(name, host=host.host, **sets | changes)
        self.hardware[name] = oracle.Hardware(libvirt.getCapabilities(), 2)

    def pinned(self, name):
        cells = self.host_topology(name).cells
        return {cpu for cell in cells for cpu in cell.pinned_cpus}

    def test_fences_follow_smt(self):
        self.add_host('a', self.OFF)
        flavors = [
            self.flavor(2, base.l3('ccd')),
            self.flavor(3, base.l3('ccx')),
            self.flavor(1, base.l3('core', emulator_threads_policy='isolate')),
            self.flavor(2, base.l3('auto')),
            self.flavor(1, base.l3('thread')),
        ]
        servers = list(map(self.active, flavors))
        before = list(map(self.owned, servers))
        after = [cpus | {cpu + 32 for cpu in cpus} for cpus in before[:-1]]
        after.append(before[-1])

        self.become('a', self.ON)
        self.assertEqual(after, list(map(self.owned, servers)))
        self.assertEqual(set().union(*after), self.pinned('a'))
        self.act(servers[2], 'reboot', {'type': 'HARD'})
        others = [
            self.active(self.flavor(3, specs))
            for specs in (base.l3('thread'), base.PINNED)
        ]
        for other in others:
            self.assertFalse(self.owned(other) & set().union(*after))
        self.assertEqual([], self.codes(*self.domain_options('a')))
        self.delete(*others)
        self.restart_host('a', driver=machine.STOCK_DRIVER)
        self.assertEqual(set().union(*after), self.pinned('a'))

        self.become('a', self.OFF, driver=self.OFF.driver)
        self.assertEqual(before, list(map(self.owned, servers)))
        self.assertEqual(set().union(*before), self.pinned('a'))

    def test_both_sides_of_a_move_are_fenced(self):
        for name in 'a', 'b':
            self.add_host(name, self.OFF)
        flavor = self.flavor(4, base.l3('ccx'))
        reverted, confirmed = (self.active(flavor, host='a') for _ in 'ab')
        self.move(reverted, 'migrate', {'host': 'b'})
        self.disable('b')
        # Only its old CPUs are a unit.
        self.resize(confirmed, self.flavor(2, base.PINNED))
        for name in 'a', 'b':
            self.become(name, self.ON)
        self.assertEqual([18, 8], [len(self.pinned(name)) for name in 'ab'])
        self.assertEqual(self.pinned('b'), self.owned(reverted))
        self.finish_resize(reverted, 'revertResize')
        self.finish_resize(confirmed, 'confirmResize')
        self.assertEqual(8, len(self.owned(reverted)))
        self.assert_promises_through_audit()

    def test_siblings_that_cannot_be_fenced(self):
        self.add_host('a', self.OFF)
        owner = self.active(self.flavor(4, base.l3('ccx')))
        floating = [self.active(self.flavor(2, {}))]
        first = self.owned(owner)
        siblings = {cpu + 32 for cpu in first}
        mask = cpuset.of(siblings)
        rest = self.ON.dedicated & ~mask

        self.become('a', self.ON, dedicated=rest, shared=self.ON.shared | mask)
        floating.append(self.active(self.flavor(2, {})))
        for server in floating:
            self.assertFalse(self.domain(server).runs_on & siblings)
        error = self.assertRaises(
            exception.InvalidConfiguration, self.restart_host, 'a', shared=mask
        )
        self.assertIn('All of [compute] cpu_shared_set', str(error))

        # The stock driver gives one of them to another guest.
        taken = min(siblings)
        self.become(
            'a',
            self.ON,
            dedicated=cpuset.of({*first, taken}),
            driver=machine.STOCK_DRIVER,
        )
        other = self.active(self.flavor(1, base.PINNED))
        self.become(
            'a',
            self.ON,
            driver=self.ON.driver,
            dedicated=cpuset.of(first) | mask,
        )
        self.assertEqual(first | siblings - {taken}, self.owned(owner))
        self.assertIn('shared-unit', self.codes())
        self.delete(other)
        self.refused(self.flavor(1, base.l3('thread')))
        self.refused(self.flavor(1, base.PINNED))
        self.restart_host('a')
        self.assertEqual(first | siblings, self.owned(owner))

    def test_a_unit_grows_only_for_a_guest_that_had_all_of_it(self):
        host = base.rome(sockets=1)
        libvirt = self.add_host('a', host)
        late = cpuset.of([7, 23, 11, 27, 15, 31])
        libvirt.offline = late
        self.restart_host('a', dedicated=host.dedicated & ~late)
        owner, older = self.boot_many(self.flavor(2, base.l3('ccx')), 2)
        self.assertEqual(6, len(self.owned(owner)))
        # As stock Nova would have placed it.
        instance = self.instance(older)
        instance.numa_topology.cells[0].cpuset_reserved = None
        instance.numa_topology = instance.numa_topology
        instance.save()

        libvirt.offline = 0
        self.restart_host('a', dedicated=host.dedicated)
        self.assertEqual([8, 2], [len(self.owned(s)) for s in (owner, older)])
