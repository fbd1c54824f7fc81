# SPDX-License-Identifier: Apache-2.0
import itertools
import unittest

import hypothesis
from hypothesis import strategies as st
from nova import exception
from nova import objects
from oslo_utils import strutils

from nova_epyc import errors
from nova_epyc.core.flavor import nova_keys
from nova_epyc.core.flavor import our_keys
from nova_epyc.core.flavor import vocabulary
from nova_epyc.seams import convert
from tests.unit import strategies

objects.register_all()


def specs(text):
    return dict(f'hw:{item}'.split('=') for item in text.split())


class SpecTest(unittest.TestCase):
    def test_spellings(self):
        for text, level in (
            ('CCD', 'ccd'),
            (' Auto ', 'auto'),
            ('True', 'ccx'),
            ('1', 'ccx'),
            ('None', None),
            ('off', None),
        ):
            self.assertEqual(
                level, our_keys.parse({'hw:l3_pinning': text}).level
            )
        self.assertEqual(strutils.TRUE_STRINGS, vocabulary.TRUE)
        self.assertEqual(strutils.FALSE_STRINGS, vocabulary.FALSE)

    def test_defaults(self):
        pinned = our_keys.parse(specs('l3_pinning=core'))
        self.assertEqual(
            (True, 'auto', None),
            (pinned.distances, pinned.cpu_model, pinned.static_memory),
        )
        self.assertFalse(our_keys.parse(specs('sev=true')).needs_driver)
        self.assertEqual(
            our_keys.PLAIN, our_keys.parse(specs('l3_pinning=none'))
        )

    def test_contradictions_name_their_keys(self):
        pinned = 'cpu_policy=dedicated l3_pinning=ccx'
        for text, names in (
            ('l3_pinning=ccx', 'l3_pinning cpu_policy'),
            ('l3_pinning=ccx cpu_policy=shared', 'l3_pinning cpu_policy'),
            ('l3_domains=2', 'l3_domains l3_pinning'),
            ('l3_max_fenced=0 l3_pinning=none', 'l3_max_fenced l3_pinning'),
            ('l3_topology=flat', 'l3_topology l3_pinning'),
            (
                f'{pinned} l3_pinning=auto l3_domains=2',
                'l3_domains l3_pinning',
            ),
            (f'{pinned} l3_domains=3', 'l3_domains'),
            (
                f'{pinned} l3_pinning=thread l3_domains=2',
                'l3_domains l3_pinning',
            ),
            ('numa_max_nodes=2', 'numa_max_nodes l3_pinning'),
            (
                f'{pinned} numa_max_nodes=2 numa_nodes=4',
                'numa_max_nodes numa_nodes',
            ),
            (
                f'{pinned} numa_max_nodes=2 numa_cpus.0=0-7 numa_mem.0=1024',
                'numa_max_nodes numa_cpus.0',
            ),
            (f'{pinned} l3_domains=1 numa_nodes=2', 'l3_domains numa_nodes'),
            (f'{pinned} l3_domains=8 cpu_threads=2', 'l3_domains cpu_threads'),
            (f'{pinned} cpu_sockets=3', 'l3_pinning cpu_sockets'),
            (
                f'{pinned} cpu_cores=8 cpu_max_cores=4',
                'cpu_cores cpu_max_cores',
            ),
            (
                f'{pinned} cpu_policy=mixed cpu_dedicated_mask=0 '
                f'cpu_threads=2',
                'cpu_policy cpu_threads',
            ),
            (
                f'{pinned} numa_nodes=2 numa_cpus.0=0,2-4 numa_cpus.1=1,5-7 '
                f'numa_mem.0=512 numa_mem.1=512',
                'l3_pinning numa_cpus.0',
            ),
            ('static_memory=yes', 'static_memory mem_page_size'),
            (
                'static_memory=yes mem_page_size=large locked_memory=no',
                'static_memory locked_memory',
            ),
            ('numa_distances=yes', 'numa_distances numa_nodes'),
            ('sev=false mem_encryption=true', 'sev mem_encryption'),
            (
                'sev=sev mem_encryption_model=amd-sev-es',
                'sev mem_encryption_model',
            ),
        ):
            with self.assertRaises(errors.FlavorError, msg=text) as caught:
                nova_keys.parse(8, 1024, specs(text))
            for name in names.split():
                self.assertIn(f'hw:{name}', str(caught.exception))


NOVA_KEYS = {
    'cpu_policy': ['dedicated', 'dedicated', 'mixed', 'shared'],
    'cpu_thread_policy': ['prefer', 'require', 'isolate'],
    'emulator_threads_policy': ['isolate', 'share'],
    'cpu_dedicated_mask': ['0-1', '^0', '0-7'],
    'cpu_realtime': ['yes', 'no'],
    'cpu_realtime_mask': ['^0', '2-3'],
    'numa_nodes': ['1', '2', '3'],
    'mem_page_size': ['small', 'large', 'any', '2048', '2MB', '1GB'],
    'cpu_threads': ['1', '2'],
    'l3_pinning': ['ccx', 'auto'],
}
PLACEMENT_KEYS = [
    *[{}] * 4,
    {'resources:PCPU': '4'},
    {'resources1:PCPU': '5'},
    {'resources:VCPU': '4'},
    {'resources:VCPU': '2', 'resources:PCPU': '4'},
    {'trait:HW_CPU_HYPERTHREADING': 'forbidden'},
    {'trait:HW_CPU_HYPERTHREADING': 'required'},
]
IMAGE_KEYS = {
    'hw_cpu_policy': ['dedicated', 'mixed', 'shared'],
    'hw_cpu_thread_policy': ['prefer', 'require', 'isolate'],
    'hw_cpu_realtime_mask': ['^0-1', '3'],
    'hw_cpu_sockets': ['2', '5'],
    'hw_mem_page_size': ['small', '2MB'],
    'hw_numa_nodes': ['1', '2', '3'],
    'trait:HW_CPU_HYPERTHREADING': ['required'],
}


class SameAsNovaTest(unittest.TestCase):
    """The command line reads Nova's keys without Nova."""

    def check(self, vcpus, memory, extra_specs, image=None):
        nova_flavor = objects.Flavor(
            name='f', vcpus=vcpus, memory_mb=memory, extra_specs=extra_specs
        )
        try:
            expected = convert.request_of(
                nova_flavor,
                objects.ImageMeta.from_dict({'properties': dict(image or {})}),
            )
        except (exception.NovaException, errors.FlavorError):
            with self.assertRaises(errors.FlavorError):
                nova_keys.parse(vcpus, memory, extra_specs, image)
        else:
            self.assertEqual(
                expected, nova_keys.parse(vcpus, memory, extra_specs, image)
            )

    @strategies.seeded(400)
    @hypothesis.given(
        st.sampled_from([4, 6, 8]),
        st.fixed_dictionaries(
            {},
            optional={
                f'hw:{name}': st.sampled_from(values)
                for name, values in NOVA_KEYS.items()
            },
        ),
        st.sampled_from(PLACEMENT_KEYS),
        st.just({})
        | st.fixed_dictionaries(
            {}, optional={k: st.sampled_from(v) for k, v in IMAGE_KEYS.items()}
        ),
    )
    def test_novas_keys(self, vcpus, extra_specs, more, image):
        self.check(vcpus, 6144, extra_specs | more, image)

    def test_every_way_to_give_a_policy(self):
        def each_or_none(name, values):
            return [{}, *({name: value} for value in dict.fromkeys(values))]

        mask = {'hw:cpu_dedicated_mask': '0-1'}
        for name in 'cpu_policy', 'cpu_thread_policy':
            for own, image, more, other in itertools.product(
                each_or_none(f'hw:{name}', NOVA_KEYS[name]),
                each_or_none(f'hw_{name}', IMAGE_KEYS[f'hw_{name}']),
                PLACEMENT_KEYS[3:],
                [{}, mask, {'hw:cpu_policy': 'dedicated'}],
            ):
                self.check(4, 4096, other | own | more, image)

    @strategies.seeded(100)
    @hypothesis.given(strategies.flavors())
    def test_explicit_cells(self, wanted):
        self.check(wanted.vcpus, wanted.memory_mib, wanted.specs)

    def test_an_images_own_cells(self):
        image = {
            'hw_numa_nodes': '2',
            'hw_numa_cpus.0': '0',
            'hw_numa_cpus.1': '1-3',
            'hw_numa_mem.0': '1024',
            'hw_numa_mem.1': '3072',
        }
        for text, change in itertools.product(
            ['', 'l3_pinning=ccx', 'numa_nodes=2', 'numa_cpus.0=0-3'],
            [{}, {'hw_numa_nodes': '1'}, {'hw_numa_cpus.1': '2-3'}],
        ):
            extra_specs = specs(f'cpu_policy=dedicated {text}')
            self.check(4, 4096, extra_specs, image | change)
