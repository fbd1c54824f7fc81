# SPDX-License-Identifier: Apache-2.0
"""Resizes and migrations into another Nova cell."""

from tests.functional import base
from tests.functional import test_cli


class CrossCellTest(test_cli.TestCase):
    NUMBER_OF_CELLS = 2

    def test_a_guest_starts_on_the_cpus_that_it_claimed(self):
        def snapshot(driver, context, instance, image, update):
            update(task_state='image_pending_upload')
            update(
                task_state='image_uploading',
                expected_state='image_pending_upload',
            )

        self._patch('nova.virt.libvirt.LibvirtDriver.snapshot', snapshot)
        self.policy.set_rules(
            {'compute:servers:resize:cross_cell': '@'}, overwrite=False
        )
        self.add_host('a', base.rome())
        self.add_host('b', base.rome(), 'cell2')
        flavor = self.flavor(8, base.l3('ccx'))
        first, second = (self.active(flavor, host='a') for _ in range(2))
        plain = self.active(self.flavor(2, base.PINNED), host='a')
        for _ in range(3):
            self.active(flavor, host='b')
        self.disable('a')

        def move(server, action, body, end):
            server, status = self.move(server, action, body)
            self.assertEqual(('b', 'finished'), (base.host_of(server), status))
            server = self.finish_resize(server, end)
            # Nova frees the CPUs in the other cell only at the next audit.
            self.audit_hosts()
            self.assert_promises()
            return server

        owned = self.owned(first)
        larger = {'flavorRef': self.flavor(12, base.l3('ccx'))}
        move(first, 'resize', larger, 'revertResize')
        self.assertEqual(owned, self.owned(first))
        move(second, 'migrate', None, 'confirmResize')
        move(plain, 'migrate', None, 'confirmResize')
        smaller = {'flavorRef': self.flavor(4, base.l3('ccx'))}
        move(first, 'resize', smaller, 'confirmResize')
        self.assertEqual(4, len(self.domain(first).cpusets))
        self.assertEqual([], self.codes())
