# SPDX-License-Identifier: Apache-2.0
"""Random images on random hosts. The same flavor alone is the control."""

import unittest

import hypothesis
from hypothesis import strategies as st

from nova_epyc import errors
from nova_epyc.core.allocation import state
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import nova_keys
from nova_epyc.core.flavor.request import Running
from nova_epyc.core.guest import migration
from nova_epyc.core.guest import shapes
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.toolkit.readers import parts
from tests import oracle
from tests.unit import strategies

MEMORY = 6144


def some_of(**choices):
    optional = {
        name.replace('__', ':'): st.sampled_from(values.split())
        for name, values in choices.items()
    }
    return st.fixed_dictionaries({}, optional=optional)


def fit(host_map, dedicated, request):
    nodes = state.idle(host_map.host, dedicated)
    return Allocator(host_map).fit(nodes, request)


class ImageTest(unittest.TestCase):
    @strategies.seeded(300)
    @hypothesis.given(
        strategies.hosts(),
        st.sampled_from([6, 12, 6, 2, 3]),
        st.sampled_from(['ccd', 'ccx', 'core', 'auto', 'thread']),
        some_of(
            hw__emulator_threads_policy='isolate',
            hw__cpu_threads='1',
            hw__numa_max_nodes='2',
        ),
        st.sampled_from([2, 3, 1]),
        some_of(
            hw_cpu_sockets='1 2 5',
            hw_cpu_cores='1 3',
            hw_cpu_threads='1 2 4',
            hw_cpu_max_sockets='1 2',
        ),
    )
    def test_an_image_costs_nothing_and_is_not_lied_to(
        self, host, vcpus, level, specs, cells, wishes
    ):
        specs |= {'hw:cpu_policy': 'dedicated', 'hw:l3_pinning': level}
        host_map, dedicated = host.host_map(), cpuset.of(host.dedicated)

        def place(image):
            request = nova_keys.parse(vcpus, MEMORY, specs, image)
            return request, fit(host_map, dedicated, request)

        _, alone = place({})
        self.assertEqual(alone, place(wishes)[1])
        hypothesis.assume(vcpus % cells == 0)
        request, got = place({'hw_numa_nodes': str(cells), **wishes})
        if isinstance(got, Refusal):
            return
        if not isinstance(alone, Refusal):
            self.assertLessEqual(
                got.owned.bit_count(), alone.owned.bit_count()
            )
        lies = oracle.lies(
            host,
            {vcpu: {cpu} for vcpu, cpu in got.pins.items()},
            shapes.of_pins(host_map, request, got),
            [set(cell.pins) for cell in got.cells],
            claims_l3=level in ('ccd', 'ccx'),
        )
        self.assertEqual([], lies)

    def rome(self, vcpus, specs, image):
        host_map = hostmap.HostMap(parts.named('2x7742'))
        specs = {f'hw:{key}': value for key, value in specs.items()}
        request = nova_keys.parse(vcpus, MEMORY, specs, image)
        return host_map, request, fit(host_map, host_map.host.cpus, request)

    def test_a_realtime_mask_gains_no_units(self):
        specs = {'l3_pinning': 'ccx', 'cpu_realtime': 'yes', 'numa_nodes': '2'}
        mixed = specs | {'cpu_policy': 'mixed', 'cpu_realtime_mask': '0-1'}
        host_map = hostmap.HostMap(parts.named('2x7742'))
        request = nova_keys.parse(
            8,
            MEMORY,
            {f'hw:{key}': value for key, value in mixed.items()},
            {'hw_cpu_realtime_mask': '0,4'},
        )
        refusal = fit(host_map, cpuset.parse('4-63,68-127'), request)
        self.assertEqual(Code.MAX_FENCED, refusal.code)
        self.assertIn('hw_cpu_realtime_mask', refusal.message)

        # A realtime vCPU in cell 0 would give the emulator thread a core.
        isolated = specs | {
            'cpu_policy': 'dedicated',
            'cpu_realtime_mask': '13',
            'emulator_threads_policy': 'isolate',
        }
        for image in {}, {'hw_cpu_realtime_mask': '0'}:
            _, _, got = self.rome(14, isolated, image)
            self.assertEqual(16, got.owned.bit_count())

    def test_a_flavors_own_contradiction_is_still_an_error(self):
        specs = {'cpu_policy': 'dedicated', 'l3_pinning': 'ccx'}
        with self.assertRaisesRegex(errors.FlavorError, 'hw:l3_domains=3'):
            self.rome(8, specs | {'l3_domains': '3'}, {'hw_numa_nodes': '2'})

    def test_a_socket_that_an_earlier_release_showed_binds_no_move(self):
        host_map, request, got = self.rome(
            16,
            {'cpu_policy': 'dedicated', 'l3_pinning': 'ccx'},
            {'hw_cpu_sockets': '1'},
        )
        for shown, kept in ((8, 2), (1, 2)), ((4, 2), (4, 2)):
            live = migration.live_request(host_map, request, got, shown)
            self.assertEqual(Running(*kept), live.running)
