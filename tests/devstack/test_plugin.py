# SPDX-License-Identifier: Apache-2.0
"""The devstack plugin's phases, and the files that they leave."""

import os
import pathlib
import shutil
import subprocess
import tempfile
import unittest

from oslo_config import cfg
from oslo_utils import importutils

from nova_epyc.core.flavor import vocabulary
from nova_epyc_tempest_plugin import hosts

ROOT = pathlib.Path(__file__).resolve().parents[2]
STACK = (
    'stack pre-install',
    'write nova.conf',
    'stack install',
    'stack post-config',
    'start nova',
    'stack extra',
    'stack test-config',
)
CONTROLLER = 'n-api,n-sch,n-cond,g-api,tempest'
SUBNODE = 'n-cpu,placement-client'
ALL_IN_ONE = f'{CONTROLLER},{SUBNODE}'

ALL_FILTERS = 'nova.scheduler.filters.all_filters'
FILTER = 'nova_epyc.scheduler.filters.EpycTopologyFilter'
ALL_WEIGHERS = 'nova.scheduler.weights.all_weighers'
WEIGHER = 'nova_epyc.scheduler.weights.EpycWeigher'

RECORDER = """#!/bin/bash
echo "${0##*/} $*" >> "$DEST/calls"
[[ $* != *"flavor show"* || -n $FLAVORS_EXIST ]]
"""


class PluginTest(unittest.TestCase):
    def setUp(self):
        self.dest = pathlib.Path(
            self.enterContext(tempfile.TemporaryDirectory())
        )
        (self.dest / 'nova-epyc').symlink_to(ROOT)
        (self.dest / 'calls').touch()
        (self.dest / 'bin').mkdir()
        for name in ('openstack', 'glance-manage', 'python3'):
            (self.dest / 'bin' / name).write_text(RECORDER)
            (self.dest / 'bin' / name).chmod(0o755)

    def machine(self, cpus, per_l3, threads=2):
        """Describe CPUs whose siblings are adjacent."""
        shutil.rmtree(self.dest / 'sys', ignore_errors=True)
        for cpu in range(cpus):
            sizes = {'topology/thread_siblings_list': threads}
            if per_l3:
                sizes['cache/index3/shared_cpu_list'] = per_l3
            for name, size in sizes.items():
                path = self.dest / f'sys/devices/system/cpu/cpu{cpu}' / name
                path.parent.mkdir(parents=True)
                first = cpu - cpu % size
                last = f'-{first + size - 1}' if size > 1 else ''
                path.write_text(f'{first}{last}\n')

    def run_phases(self, services, *phases, status=0, **settings):
        env = {
            'PATH': f'{self.dest}/bin:{os.defpath}',
            'DEVSTACK_DIR': os.environ.get('DEVSTACK_DIR', ''),
            'DEST': self.dest,
            'DEVSTACK_VENV': self.dest,
            'ENABLED_SERVICES': services,
            'GLANCE_API_CONF': 'glance-api.conf',
            'GLANCE_BIN_DIR': self.dest / 'bin',
            'NOVA_CONF': self.dest / 'nova.conf',
            'NOVA_CPU_CONF': self.dest / 'nova-cpu.conf',
            'NOVA_EPYC_LINK': self.dest / 'nova-epyc-link',
            'NOVA_EPYC_SYSFS': self.dest / 'sys',
            'NOVA_FILTERS': 'ComputeFilter',
            'REGION_NAME': 'RegionOne',
            'TEMPEST_CONFIG': self.dest / 'tempest.conf',
            'VIRT_DRIVER': 'libvirt',
            **settings,
        }
        result = subprocess.run(
            ['bash', ROOT / 'tests/devstack/devstack.sh', *phases],
            env=env,
            capture_output=True,
            text=True,
        )
        output = result.stdout + result.stderr
        self.assertEqual(status, result.returncode, output)
        return output

    def option(self, section, name, file='nova.conf'):
        """Return every value of an option, as oslo.config reads them."""
        sections = {}
        cfg.ConfigParser(str(self.dest / file), sections).parse()
        return sections.get(section, {}).get(name, [])

    def cpu_sets(self):
        return [
            self.option('compute', f'cpu_{kind}_set', 'nova-cpu.conf')
            for kind in ('shared', 'dedicated')
        ]

    def calls(self, fragment=''):
        lines = (self.dest / 'calls').read_text().splitlines()
        return [line for line in lines if fragment in line]

    def assert_scheduler(self, filters, weighers):
        for name, expected in (
            ('available_filters', filters),
            ('enabled_filters', ['ComputeFilter,EpycTopologyFilter']),
            ('weight_classes', [','.join(weighers)]),
        ):
            self.assertEqual(expected, self.option('filter_scheduler', name))

    def assert_tempest(self, hosts):
        for name, expected in ('require_pinning', ['True']), ('hosts', hosts):
            self.assertEqual(
                expected, self.option('epyc', name, 'tempest.conf')
            )

    def test_all_in_one(self):
        self.machine(cpus=32, per_l3=4)
        self.run_phases(ALL_IN_ONE, *STACK)
        self.assertEqual(
            [f'setup_develop {self.dest}/nova-epyc'], self.calls('setup_')
        )
        self.assert_scheduler([ALL_FILTERS, FILTER], [ALL_WEIGHERS, WEIGHER])
        self.assertEqual(
            ['epyc.EpycDriver'],
            self.option('DEFAULT', 'compute_driver', 'nova-cpu.conf'),
        )
        self.assertEqual(
            [['0-3,4-7'], ['8-11,12-15,16-19,20-23,24-27,28-31']],
            self.cpu_sets(),
        )
        self.assertEqual(['password'], self.option('neutron', 'auth_type'))
        [load] = self.calls('load_metadefs')
        self.assertTrue(list(pathlib.Path(load.split()[-1]).glob('*.json')))

    def test_configured_classes_exist(self):
        for name in (FILTER, WEIGHER):
            self.assertIsInstance(importutils.import_class(name), type)

    def test_controller_without_compute(self):
        self.run_phases(CONTROLLER, *STACK, VIRT_DRIVER='ironic')
        self.assert_scheduler([ALL_FILTERS, FILTER], [ALL_WEIGHERS, WEIGHER])
        self.assertEqual([[], []], self.cpu_sets())
        self.assert_tempest(hosts=[])

    def test_subnode(self):
        self.machine(cpus=8, per_l3=4)
        self.run_phases(SUBNODE, *STACK)
        self.assertEqual(
            ['epyc.EpycDriver'],
            self.option('DEFAULT', 'compute_driver', 'nova-cpu.conf'),
        )
        self.assertEqual([['0-3'], ['4-7']], self.cpu_sets())
        self.assertEqual([], self.option('filter_scheduler', 'weight_classes'))
        self.assertEqual(self.calls('setup_develop'), self.calls())

    def test_node_without_nova_gets_no_nova_conf(self):
        self.run_phases('tempest', 'stack post-config', 'stack test-config')
        self.assertEqual([], list(self.dest.glob('nova*.conf')))

    def test_default_cpu_sets_of_small_machines(self):
        # CPUs, CPUs in an L3 domain, threads; shared, dedicated, L3 domains.
        for *shape, shared, dedicated, domains in (
            (8, 1, 1, '0,1,2,3', '4,5,6,7', '0 1 2 3 4 5 6 7'),
            (8, 8, 1, '0,1,2,3', '4,5,6,7', '0-7'),
            (8, 8, 2, '0-1,2-3', '4-5,6-7', '0-7'),
            (12, 12, 2, '0-1,2-3', '4-5,6-7,8-9,10-11', '0-11'),
            (4, 4, 1, '0,1', '2,3', '0-3'),
            (2, 2, 1, '0', '1', '0-1'),
        ):
            self.machine(*shape)
            self.run_phases(f'{SUBNODE},tempest', *STACK)
            self.assertEqual([[shared], [dedicated]], self.cpu_sets(), shape)
            self.assert_tempest(hosts=[f'default {dedicated} {domains}'])

    def test_single_core_stays_shared(self):
        self.machine(cpus=2, per_l3=None)
        self.run_phases(ALL_IN_ONE, *STACK)
        self.assertEqual([['0-1'], []], self.cpu_sets())
        self.assert_tempest(hosts=[])

    def test_given_cpu_set_reaches_nova_and_tempest(self):
        self.machine(cpus=16, per_l3=4)
        self.run_phases(
            ALL_IN_ONE, *STACK, NOVA_EPYC_CPU_DEDICATED_SET='4-15, ^9'
        )
        self.assertEqual([[], ['4-15, ^9']], self.cpu_sets())
        self.assertEqual(
            {'default': [{4, 5, 6, 7}, {12, 13, 14, 15}]},
            hosts.parse(self.option('epyc', 'hosts', 'tempest.conf')),
        )

    def test_keeps_what_other_plugins_set_and_adds_itself_once(self):
        (self.dest / 'nova.conf').write_text(
            '[filter_scheduler]\n'
            f'available_filters = {ALL_FILTERS}\n'
            'available_filters = other.Filter\n'
            'weight_classes = other.Weigher\n'
        )
        self.run_phases(CONTROLLER, *STACK, 'source', *STACK)
        self.assert_scheduler(
            [ALL_FILTERS, 'other.Filter', FILTER], ['other.Weigher', WEIGHER]
        )

    def test_other_hypervisor_is_refused(self):
        output = self.run_phases(SUBNODE, *STACK, status=1, VIRT_DRIVER='fake')
        self.assertIn('needs VIRT_DRIVER=libvirt, not fake', output)
        self.assertEqual([], self.calls())

    def test_example_flavors_are_valid(self):
        self.run_phases(CONTROLLER, *STACK)
        self.assertEqual(5, len(self.calls('flavor create epyc.')))
        self.assertEqual(5, len(self.calls('flavor set epyc.')))
        keys = {key.name: key for key in vocabulary.KEYS}
        for call in self.calls('flavor set'):
            specs = dict(
                word.split('=')[1:]
                for word in call.split()
                if word.startswith('--property=')
            )
            self.assertEqual('dedicated', specs.pop('hw:cpu_policy'))
            self.assertIn('hw:l3_pinning', specs)
            for name, value in specs.items():
                self.assertIsNotNone(keys[name].parse(value))

    def test_flavors_are_not_created_twice(self):
        self.run_phases(CONTROLLER, *STACK, FLAVORS_EXIST='yes')
        self.assertEqual([], self.calls('flavor create'))

    def test_flavors_can_be_left_out(self):
        self.run_phases(CONTROLLER, *STACK, NOVA_EPYC_CREATE_FLAVORS='False')
        self.assertEqual([], self.calls('flavor'))

    def test_unstack_leaves_stock_settings(self):
        self.machine(cpus=8, per_l3=4)
        self.run_phases(ALL_IN_ONE, *STACK, 'unstack')
        for file in ('nova.conf', 'nova-cpu.conf'):
            self.assertNotIn('epyc', (self.dest / file).read_text().lower())
            self.assertEqual(
                ['libvirt.LibvirtDriver'],
                self.option('DEFAULT', 'compute_driver', file),
            )
        self.assertEqual(
            [ALL_FILTERS], self.option('filter_scheduler', 'available_filters')
        )

    def test_command_is_linked_until_clean(self):
        link = self.dest / 'nova-epyc-link'
        self.run_phases(SUBNODE, 'stack install', GLOBAL_VENV='True')
        self.assertEqual(self.dest / 'bin/nova-epyc', link.readlink())
        self.run_phases(SUBNODE, 'unstack', 'clean', GLOBAL_VENV='True')
        self.assertFalse(link.is_symlink())

    def test_command_that_pip_put_on_the_path_is_left_to_pip(self):
        script = self.dest / 'nova-epyc-link'
        script.write_text('from pip')
        self.run_phases(SUBNODE, 'stack install', 'clean', GLOBAL_VENV='False')
        self.assertEqual('from pip', script.read_text())

    def test_clean_uninstalls_even_if_never_stacked(self):
        self.run_phases(ALL_IN_ONE, 'unstack', 'clean', GLOBAL_VENV='True')
        self.run_phases(ALL_IN_ONE, 'unstack', 'clean', GLOBAL_VENV='False')
        self.assertEqual(
            [
                'python3 -m pip uninstall --yes nova-epyc',
                'pip_uninstall nova-epyc',
            ],
            self.calls(),
        )
