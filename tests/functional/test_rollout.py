# SPDX-License-Identifier: Apache-2.0
"""Switching the driver on and off under running guests."""

from nova_epyc.testing import machine
from tests import oracle
from tests.functional import base


class RolloutTest(base.TestCase):
    def setUp(self):
        super().setUp()
        self.add_host('rome', base.rome().but(driver=machine.STOCK_DRIVER))

    def test_switching_on_changes_no_guest(self):
        servers = [
            self.active(self.flavor(3, specs))
            for specs in ({}, base.PINNED, base.PINNED | base.HUGE)
        ]
        before = [(self.xml(s), self.domain(s).cpusets) for s in servers]
        self.restart_host('rome', driver=machine.EPYC_DRIVER)
        for server, (xml, cpusets) in zip(servers, before, strict=True):
            self.assertEqual(xml, self.xml(server))
            self.act(server, 'reboot', {'type': 'HARD'})
            self.assertEqual(cpusets, self.domain(server).cpusets)
            self.assertEqual((3, 1, 1, 1), self.domain(server).shape)

        self.resize(servers[1], self.flavor(6, base.l3('ccx')))
        self.finish_resize(servers[1], 'confirmResize')
        self.assertEqual((1, 1, 3, 2), self.domain(servers[1]).shape)
        self.assert_promises_through_audit()

    def test_a_guest_placed_without_us_is_told_the_truth(self):
        self.active(self.flavor(2, base.PINNED))
        self.active(self.flavor(2, base.PINNED))
        server = self.active(self.flavor(8, base.PINNED))
        instance = self.instance(server)
        instance.flavor.extra_specs['hw:l3_pinning'] = 'ccx'
        instance.save()
        pins = self.domain(server).pins

        self.restart_host('rome', driver=machine.EPYC_DRIVER)
        self.act(server, 'reboot', {'type': 'HARD'})
        domain, hardware = self.domain(server), self.hardware['rome']
        self.assertEqual(pins, domain.pins)
        self.assertLess(1, len(hardware.touched('ccx', pins)))
        self.assertEqual(
            [],
            oracle.lies(
                hardware, domain.cpusets, domain.shape, domain.cells, True
            ),
        )
        self.assertRegex(self.log, 'WARNING.*does not own whole units')

    def test_switching_off(self):
        self.restart_host('rome', driver=machine.EPYC_DRIVER)
        flavor = self.flavor(10, base.l3('ccd') | base.HUGE)
        server = self.active(flavor)
        pins = self.domain(server).pins

        self.restart_host('rome', driver=machine.STOCK_DRIVER)
        for action, body in (
            ('reboot', {'type': 'HARD'}),
            ('rebuild', {'imageRef': self.image()}),
        ):
            self.assertEqual(
                'ACTIVE', self.act(server, action, body)['status']
            )
            self.assertEqual(pins, self.domain(server).pins)

        # The trait outlives the driver.
        self.assertIn(
            'CUSTOM_EPYC_L3_PINNING',
            self._get_provider_traits(self.compute_rp_uuids['rome']),
        )
        self.refused(flavor)
        self.refused(flavor, availability_zone='nova:rome')
        self.active(self.flavor(24, base.PINNED))
        self.active(self.flavor(8, base.PINNED))
        self.refused(self.flavor(1, base.PINNED))
        self.assert_promises_through_audit()

        self.delete(server)
        self.assert_promises_through_audit()
