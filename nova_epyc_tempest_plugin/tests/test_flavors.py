# SPDX-License-Identifier: Apache-2.0
"""The API validates our extra specs. These tests need no special hardware."""

from tempest.lib import decorators
from tempest.lib import exceptions

from nova_epyc_tempest_plugin.tests import base


class ExtraSpecsTest(base.BaseEpycTest):
    @decorators.idempotent_id('ad6a43ea-8c0b-4755-860c-4da913f868cc')
    def test_good_values_are_stored(self) -> None:
        specs = {
            'hw:cpu_policy': 'dedicated',
            'hw:l3_pinning': 'ccx',
            'hw:l3_domains': '2',
            'hw:l3_max_fenced': '16',
            'hw:l3_topology': 'sockets',
            'hw:l3_affinity': 'false',
            'hw:numa_max_nodes': '2',
            'hw:numa_distances': 'false',
            'hw:epyc_cpu_model': 'EPYC-Rome',
            'hw:epyc_low_latency': 'true',
            'hw:epyc_io_thread': 'true',
            'hw:epyc_device_nodes': 'true',
            'hw:static_memory': 'false',
            'hw:sev': 'false',
        }
        flavor = self.flavor(4, specs)
        stored = self.admin_flavors_client.list_flavor_extra_specs(flavor)
        self.assertEqual(specs, stored['extra_specs'])

    @decorators.attr(type=['negative'])
    @decorators.idempotent_id('78941061-5dfd-4617-87ee-18853175dd60')
    def test_bad_values_are_refused(self) -> None:
        # Nova without us refuses the keys themselves, and fails here.
        flavor = self.flavor(2, {'hw:l3_pinning': 'core'})
        for key, value in (
            ('hw:l3_pinning', 'socket'),
            ('hw:l3_pining', 'ccx'),
            ('hw:l3_domains', '0'),
            ('hw:l3_max_fenced', '-1'),
            ('hw:l3_affinity', 'loose'),
            ('hw:numa_max_nodes', '0'),
            ('hw:epyc_low_latency', 'lowest'),
            ('hw:epyc_io_thread', '2'),
            ('hw:epyc_device_nodes', 'near'),
            ('hw:sev', 'maybe'),
        ):
            error = self.assertRaises(
                exceptions.BadRequest,
                self.admin_flavors_client.set_flavor_extra_spec,
                flavor,
                **{key: value},
            )
            self.assertIn(key, str(error))

    @decorators.attr(type=['negative'])
    @decorators.idempotent_id('c6f0a3d4-51b7-4e0c-9d2a-8e74b1f5a390')
    def test_keys_without_effect_refuse_a_server(self) -> None:
        for key in (
            'hw:epyc_low_latency',
            'hw:epyc_io_thread',
            'hw:epyc_device_nodes',
        ):
            error = self.assertRaises(
                exceptions.BadRequest,
                self.create_test_server,
                flavor=self.flavor(
                    1, {'hw:cpu_policy': 'shared', key: 'true'}
                ),
                networks='none',
            )
            self.assertIn(f'{key} needs', str(error))
