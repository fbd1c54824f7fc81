# SPDX-License-Identifier: Apache-2.0
"""``hw:numa_max_nodes``, through the REST API."""

import fixtures

from nova_epyc.testing import machine
from tests.functional import base
from tests.functional import test_cli

SPECS = base.l3('ccx', numa_max_nodes=4) | base.HUGE


class MaxNodesTest(test_cli.TestCase):
    """A node of ``small`` holds 24 vCPUs, and one of ``large`` 48."""

    # As OpenStack-Ansible has it.
    ADDITIONAL_FILTERS = ['NUMATopologyFilter']

    def setUp(self):
        super().setUp()
        self.add_host('small', base.rome())

    def assert_cells(self, server, host, sizes):
        self.assertEqual(host, base.host_of(self.settled(server)))
        self.assertEqual(sizes, list(map(len, self.domain(server).cells)))
        shown = self.api.api_get(f'/servers/{server["id"]}/topology').body
        self.assertEqual(sizes, [len(n['vcpu_set']) for n in shown['nodes']])
        self.assertEqual(len(sizes), self.domain(server).shape[0])
        self.assert_promises_through_audit()

    def test_the_life_cycle(self):
        flavor = self.flavor(32, SPECS, 4 * base.GIB)
        server = self.active(flavor)
        self.assert_cells(server, 'small', [16, 16])
        self.assert_valid_xml(self.xml(server))
        self.assertEqual([], self.codes(*self.domain_options('small')))
        self.restart_host('small')
        self.act(server, 'reboot', {'type': 'HARD'})
        self.act(server, 'rebuild', {'imageRef': self.image()})
        self.assert_cells(server, 'small', [16, 16])

        self.add_host('large', base.milan())
        self.assertEqual('live', self.rows('drain', 'small')[0]['method'])
        self.assertEqual('completed', self.live_migrate(server)[1])
        self.act(server, 'reboot', {'type': 'HARD'})
        self.assert_cells(server, 'large', [16, 16])

        # A cold move chooses again, and the weigher takes the fewest cells.
        self.useFixture(
            fixtures.MockPatch('nova.virt.libvirt.LibvirtDriver.snapshot')
        )
        self.api.post_server_action(server['id'], {'shelve': None})
        self._wait_for_state_change(server, 'SHELVED_OFFLOADED', 100)
        self.act(server, 'unshelve')
        self.assert_cells(server, 'large', [32])
        self.assertEqual('error', self.live_migrate(server)[1])
        self.assertEqual('finished', self.move(server, 'migrate')[1])
        self.assert_cells(server, 'small', [16, 16])
        self.finish_resize(server, 'revertResize')
        self.assert_cells(server, 'large', [32])

        service = self.api.get_services(host='large', binary='nova-compute')[0]
        self.api.put_service(service['id'], {'forced_down': True})
        self.assertEqual('done', self.move(server, 'evacuate', {})[1])
        self.restart_host('large')
        self.act(server, 'os-start')
        self.assert_cells(server, 'small', [16, 16])

    def test_memory_gains_cells_too_where_its_pages_divide(self):
        # Each node has 8 pages.
        self.refused(self.flavor(4, SPECS, 9 * base.GIB))
        flavor = self.flavor(4, SPECS, 10 * base.GIB)
        self.assertEqual(1, self.fits(flavor))
        self.assert_cells(self.active(flavor), 'small', [2, 2])

    def test_a_multi_create_counts_each_guests_own_cells(self):
        servers = self.boot_many(self.flavor(16, SPECS, 2 * base.GIB), 3)
        self.assertEqual(
            [1, 1, 2], sorted(len(self.domain(s).cells) for s in servers)
        )
        self.assert_promises()

    def test_an_image_does_not_fix_the_cells(self):
        image = self.image(
            **{
                'hw_numa_nodes': '2',
                'hw_numa_cpus.0': '0',
                'hw_numa_cpus.1': '1-3',
                'hw_numa_mem.0': '1024',
                'hw_numa_mem.1': '1024',
            }
        )
        flavor = self.flavor(4, SPECS, 2 * base.GIB)
        self.assert_cells(self.active(flavor, image), 'small', [4])

    def test_a_stock_host_counts_the_chosen_cells(self):
        flavor = self.flavor(32, SPECS, 4 * base.GIB)
        server = self.active(flavor)
        stock = base.milan().but(driver=machine.STOCK_DRIVER)
        self.add_host('stock', stock)
        self.restart_host('small', driver=machine.STOCK_DRIVER)
        # Before 2.68 an administrator may skip the scheduler.
        self.api.microversion = '2.67'
        body = {'host': 'stock', 'block_migration': 'auto', 'force': True}
        status = self.move(server, 'os-migrateLive', body)[1]
        self.assertEqual('completed', status)
        self.audit_hosts()
        self.assertEqual(2, len(self.instance(server).numa_topology.cells))
        self.assertEqual(
            [2 * base.GIB] * 2,
            [cell.memory_usage for cell in self.host_topology('stock').cells],
        )
        stored = self.api.get_flavor(flavor)['extra_specs']
        self.assertNotIn('hw:numa_nodes', stored)
