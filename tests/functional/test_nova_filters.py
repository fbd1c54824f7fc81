# SPDX-License-Identifier: Apache-2.0
"""The commands follow each of Nova's filters, or say that they do not."""

from nova.scheduler import filters
from nova.scheduler import request_filter

from tests.functional import base
from tests.functional import test_cli

#: Each request filter, with the key or option by which the commands name it.
#: One with None is followed.
REQUEST_FILTERS = {
    'accelerators_filter': 'accel:device_profile',
    'compute_status_filter': None,
    'ephemeral_encryption_filter': 'hw:ephemeral_encryption',
    'isolate_aggregates': None,
    'map_az_to_placement_aggregate': None,
    # It asks for a trait only once every host has it.
    'owner_nova_filter': None,
    'packed_virtqueue_filter': 'hw:virtio_packed_ring',
    # The port's PCI request asks the same of a host's devices.
    'remote_managed_ports_filter': None,
    'require_epyc_host': None,
    'require_image_type_support': 'query_placement_for_image_type_support',
    'require_tenant_aggregate': 'limit_tenants_to_placement_aggregate',
    'routed_networks_filter': 'query_placement_for_routed_network_aggregates',
    'tpm_secret_security_filter': 'hw:tpm_version',
    'transform_image_metadata': 'image_metadata_prefilter',
    'virtio_sound_filter': 'hw:sound_model',
}


class FilterTest(test_cli.TestCase):
    ADDITIONAL_FILTERS = ['AggregateInstanceExtraSpecsFilter']

    def setUp(self):
        super().setUp()
        self.add_host('a', base.rome())
        self.plain = self.flavor(2, base.l3('core'))

    def named(self, *argv):
        """Return what ``explain`` says that it does not follow."""
        err = self.cli('explain', *argv).err
        return err.partition('does not follow ')[2].strip().split(', ')

    def test_every_request_filter_and_filter_is_accounted_for(self):
        self.assertEqual([''], self.named(self.plain))
        listed = {each.__name__ for each in request_filter.ALL_REQUEST_FILTERS}
        self.assertEqual(set(), listed - REQUEST_FILTERS.keys())
        causes = set(filter(None, REQUEST_FILTERS.values()))
        causes.add('hw:maxphysaddr_bits')
        keys = {each for each in causes if ':' in each}
        self.flags(**dict.fromkeys(causes - keys, True), group='scheduler')
        every = {
            each.__name__
            for each in filters.all_filters()
            if each.__module__.startswith('nova.')
        }
        self.flags(enabled_filters=sorted(every), group='filter_scheduler')
        typed = ','.join(['vcpus=2', *(f'{key}=1' for key in keys)])
        named = {each.split()[0] for each in self.named(typed)}
        self.assertLessEqual(causes, named)
        self.assertEqual(
            {
                'AllHostsFilter',
                'ComputeCapabilitiesFilter',
                'ComputeFilter',
                'ImagePropertiesFilter',
                'NUMATopologyFilter',
                'PciPassthroughFilter',
                'ServerGroupAffinityFilter',
                'ServerGroupAntiAffinityFilter',
            },
            every - named,
        )

    def test_what_nova_refuses_is_named(self):
        for key, value in {
            'capabilities:cpu_info:vendor': 'Intel',
            'hw:tpm_version': '2.0',
            'nodename': 'b',
        }.items():
            flavor = self.flavor(2, {key: value})
            self.assertIn('No valid host', self.refused(flavor), key)
            self.assertEqual([key], self.named(flavor))
        for key, value in {
            'hw_architecture': 'ppc64',
            'img_hv_type': 'vmware',
        }.items():
            server = self.boot(self.plain, self.image(**{key: value}))
            self.assertEqual('ERROR', server['status'], key)
            self.assertIn(key, self.named(server['id']))

    def test_a_stale_disabled_trait_closes_a_host(self):
        [root] = self._get_all_providers()
        traits = self._get_provider_traits(root['uuid'])
        self._set_provider_traits(
            root['uuid'], [*traits, 'COMPUTE_STATUS_DISABLED']
        )
        self.refused(self.plain)
        [row] = self.rows('explain', self.plain, status=1)
        self.assertIn('COMPUTE_STATUS_DISABLED', row['reason'])

    def test_a_guest_whose_flavor_has_changed_or_gone(self):
        self.add_host('b', base.rome())
        self.aggregate('fast', 'a', tier='fast')
        key = 'aggregate_instance_extra_specs:tier'
        flavor = self.flavor(2, {key: 'fast'})
        server = self.active(flavor)['id']
        self.text('explain', server, status=1)
        self.assertEqual([''], self.named(server))
        for path in f'{flavor}/os-extra_specs/{key}', flavor:
            self.api.api_delete(f'/flavors/{path}')
            [named] = self.named(server, '--snapshot', self.snapshot())
            self.assertIn('AggregateInstanceExtraSpecsFilter for', named)

    def test_an_image_lets_a_guest_into_an_isolated_aggregate(self):
        self.add_host('b', base.rome())
        key = 'trait:CUSTOM_EPYC_ROME'
        self.aggregate('isolated', 'b', **{key: 'required'})
        self.flags(enable_isolated_aggregate_filtering=True, group='scheduler')
        barred = self.active(self.plain)
        image = self.image(**{key: 'required'})
        welcome = self.active(self.plain, image, host='a')
        self.assertEqual(
            {barred['id']: None, welcome['id']: 'b'},
            {
                row['guest']: row['destination']
                for row in self.rows('drain', 'a', status=1)
            },
        )
        room = 'defragment', '--within=b', '--flavor', self.plain
        self.text(*room, status=1)
        self.text(*room, f'--image-property={key}=required')
        self.refused(self.plain, host='b')
        self.active(self.plain, image, host='b')
