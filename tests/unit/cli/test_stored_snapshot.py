# SPDX-License-Identifier: Apache-2.0
"""Snapshots as releases wrote them, which every later release must read."""

import json
import operator
import pathlib
import unittest

import hypothesis
from hypothesis import strategies as st

from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import snapshot
from tests.unit import strategies
from tests.unit.cli import shell
from tests.unit.cli import test_cloud

# Never write these files again: a new version gets a file of its own.
VERSION_1 = pathlib.Path(__file__).with_name('snapshot-version-1.json')
VERSION_2 = VERSION_1.with_name('snapshot-version-2.json')
VERSION_3 = VERSION_1.with_name('snapshot-version-3.json')


class TestCase(shell.Mixin, unittest.TestCase):
    def assert_holds(self, record, **expected):
        self.assertEqual(
            expected, {name: getattr(record, name) for name in expected}
        )


class Version1Test(TestCase):
    def test_it_opens_whole(self):
        cloud = snapshot.loads(VERSION_1.read_bytes())
        (flavor,) = cloud.flavors
        (host,) = cloud.hosts
        (guest,) = host.guests
        self.assert_holds(
            cloud,
            taken_at='2026-12-25T12:00:00+00:00',
            nova_version='34.0.0',
            filters=('EpycTopologyFilter',),
            unreachable_cells=('cell2',),
            knows_locks=False,
        )
        self.assert_holds(
            flavor,
            name='ccx.8',
            vcpus=8,
            memory_mib=8192,
            extra_specs={
                'hw:cpu_policy': 'dedicated',
                'hw:l3_pinning': 'ccx',
            },
        )
        self.assert_holds(
            host,
            node='a.example.com',
            cell='cell1',
            zone='az1',
            unavailable='disabled',
            barred_flavors={'ccx.8'},
        )
        self.assertIn('CUSTOM_EPYC_ROME', host.provider_tree.own_traits)
        self.assert_holds(
            guest,
            id='a-0',
            image=(('hw_machine_type', 'q35'),),
            task='migrating',
            move=inventory.Move.OUT,
            volume_backed=True,
            shape=(3, 2),
            cpu_model='EPYC-Rome',
            group=inventory.Group('g', 'anti-affinity', 2),
        )
        self.assertEqual(cpuset.parse('7,39'), guest.assignment.fence)
        self.assertEqual(
            dict(enumerate((4, 36, 5, 37, 6, 38))), guest.assignment.pins
        )

    def test_a_command_answers_from_it(self):
        host = self.rows('capacity', '--snapshot', VERSION_1)[0]
        counts = operator.itemgetter(
            'pinned', 'fenced', 'free', 'free_ccxs', 'free_1g_pages'
        )
        self.assertEqual((6, 2, 48, 6, 16), counts(host))

    def test_it_says_that_it_knows_no_devices(self):
        flavor = '--flavor=vcpus=1,pci_passthrough:alias=gpu:1'
        err = self.cli('capacity', '--snapshot', VERSION_1, flavor).err
        self.assertIn('does not follow pci_passthrough:alias', err)


class Version2Test(TestCase):
    def test_what_it_adds_opens_whole(self):
        cloud = snapshot.loads(VERSION_2.read_bytes())
        (host,) = cloud.hosts
        (shelved,) = cloud.unplaced
        tags = ('product_id', '20b5'), ('vendor_id', '10de')
        gpu = (tags,), 1, 'required', 'gpu', {'CUSTOM_GPU'}
        port = ((('physical_network', 'fast'),),), 1, 'socket', None, set()
        self.assertEqual({'gpu': gpu}, cloud.aliases)
        self.assertEqual((tags, 0, 3, 2, gpu[-1]), host.devices.pools[0])
        self.assertEqual(((0, 0),), host.devices.sockets)
        self.assert_holds(
            host.guests[0], zone='az1', device_requests=(gpu,), devices=(0,)
        )
        self.assert_holds(
            shelved,
            device_requests=(gpu, port),
            wanted_cells=((0xFF, 0xFF, 8192, None),),
            nova_cell='cell1',
        )

    def test_commands_answer_from_it(self):
        saved = f'--snapshot={VERSION_2}'
        typed = '--flavor=vcpus=1,name=new,pci_passthrough:alias=gpu:2'
        host = self.rows('capacity', saved, '--flavor=gpu.8', typed)[0]
        self.assertEqual((2, 1), (host['fits:gpu.8'], host['fits:new']))
        (answer,) = self.rows('explain', 's', saved, status=1)
        self.assertIn('SR-IOV port on fast', answer['reason'])
        for value, cause in (
            ('x:', 'NAME:COUNT'),
            ('gpu:1,hw:pci_numa_affinity_policy=x', 'must be one of'),
        ):
            flavor = f'vcpus=1,pci_passthrough:alias={value}'
            self.assertIn(cause, self.cli('explain', flavor, saved).err)


class Version3Test(TestCase):
    def test_what_it_adds_opens_whole(self):
        cloud = snapshot.loads(VERSION_3.read_bytes())
        (host,) = cloud.hosts
        self.assert_holds(
            cloud,
            available_filters=('nova.scheduler.filters.all_filters',),
            weight_classes=('nova_epyc.scheduler.weights.EpycWeigher',),
            scheduler_options=('image_metadata_prefilter',),
            project_names={'p': 'shop'},
            knows_locks=True,
        )
        self.assert_holds(host.guests[0], name='web', locked=True)
        self.assertTrue(cloud.unplaced[0].flavor.outdated)
        self.assert_holds(
            cloud.unplaced[0],
            group=('h', 'soft-anti-affinity', 1),
            has_sriov_ports=True,
        )
        since = '2026-12-01T08:00:00+00:00'
        self.assert_holds(
            host,
            shared=cpuset.parse('0-3,32-35'),
            provider='provider-a',
            lost=(('b', 'build', since, None), ('r', 'resize', since, 'm')),
            aggregates=('az1', 'licensed'),
            isolating_traits={'CUSTOM_LICENSED'},
            processor=('x86_64', 'AMD', 'EPYC-Rome', 64, '0,32 1,33'),
            given_map=host.map_text,
            hypervisor_version=10_001_000,
        )

    def test_the_latest_sample_is_what_this_release_writes(self):
        """A new field of a stored class needs a sample, and the manual."""
        data = VERSION_3.read_bytes()
        written = snapshot.dumps(snapshot.loads(data))
        self.assertEqual(json.loads(data), json.loads(written))

    def test_commands_answer_from_it(self):
        saved = f'--snapshot={VERSION_3}'
        rows = self.rows('audit', saved, '--host=a', status=1)
        self.assertEqual(['b', 'r'], [row['guest'] for row in rows])
        rows = self.rows('backout', 'check', saved, status=1)
        self.assertRegex(rows[-2]['fix'], 'trait set provider-a$')

    @strategies.seeded(100)
    @hypothesis.given(
        st.sampled_from(
            list(test_cloud.paths(json.loads(VERSION_3.read_text())))[1:]
        ),
        st.sampled_from([None, -1, 0, 999, 0.5, '', '9', [], {}]),
        st.sampled_from(
            [
                'explain s',
                'explain a-0 --live',
                'server show a-0',
                'host show a',
                'audit --project=p',
                'backout check',
                'capacity --flavor=gpu.8',
            ]
        ),
    )
    def test_any_wrong_value_is_answered_or_named(self, path, value, command):
        body = parent = json.loads(VERSION_3.read_text())
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = value
        saved = f'--snapshot={self.file(json.dumps(body))}'
        self.assertNotIn('--debug', self.cli(*command.split(), saved).err)
