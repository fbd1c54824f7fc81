# SPDX-License-Identifier: Apache-2.0
"""The cloud commands, on snapshots that no real Nova would be led to make."""

import dataclasses
import io
import json
import unittest

import hypothesis
from hypothesis import strategies as st
from prometheus_client import parser

from nova_epyc.cmd import flavors
from nova_epyc.cmd import main
from nova_epyc.core.allocation import state
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.counting import FitCounter
from nova_epyc.core.flavor import traits
from nova_epyc.core.stock import placement
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.toolkit.advice import reservation
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import snapshot
from nova_epyc.toolkit.readers import parts
from tests.unit import strategies
from tests.unit.cli import shell


def ask(text):
    flavor = flavors.parse(text).flavor
    return admission.NewGuest(flavor, flavor.request())


def host(name, *guests, part='1x7502', **fields):
    """A host with a guest of each flavor. It has 7 dedicated CCXs of 8."""
    layout = parts.named(part, huge_pages=16)
    cpus = reservation.cpus(layout)
    host_map = hostmap.HostMap(layout)
    inventories = {
        resource: placement.Inventory(1 << 20)
        for resource in ('PCPU', 'VCPU', 'MEMORY_MB', 'DISK_GB')
    }
    empty = inventory.ComputeNode(
        name,
        state.idle(layout, cpus.dedicated, cpus.kept),
        hostmap.encode(host_map),
        placement.ProviderTree(
            (
                placement.Provider(
                    frozenset(traits.of_host(host_map)), inventories
                ),
            )
        ),
    )
    ledger, placed = empty.ledger, []
    for each in map(ask, guests):
        got = ledger.fit(each.request)
        ledger = ledger.take(got)
        placed.append(
            inventory.Guest(
                f'{name}-{len(placed)}', 'p', each.flavor, got.cells
            )
        )
    return dataclasses.replace(
        empty, nodes=ledger.nodes, guests=tuple(placed), **fields
    )


def edit_guest(of, **changes):
    first = dataclasses.replace(of.guests[0], **changes)
    return dataclasses.replace(of, guests=(first, *of.guests[1:]))


class Terminal(io.StringIO):
    def isatty(self):
        return True


class TestCase(shell.Mixin, unittest.TestCase):
    def saved(self, *hosts, **fields):
        path = self.file(
            snapshot.dumps(inventory.CloudSnapshot(hosts, **fields))
        )
        return f'--snapshot={path}'


CLOUD = inventory.CloudSnapshot(
    (
        edit_guest(
            host('a', shell.flavor(6), 'vcpus=2'),
            shape=(3, 2),
            cpu_model='EPYC-Rome',
            image=(('hw_machine_type', 'q35'),),
            group=inventory.Group('g', 'anti-affinity'),
        ),
        edit_guest(host('b', shell.flavor(2, 'core')), move=inventory.Move.IN),
    ),
    [ask(shell.flavor(8)).flavor],
)


def paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        keys = value if isinstance(value, dict) else range(len(value))
        for key in keys:
            yield from paths(value[key], (*path, key))


class SnapshotTest(TestCase):
    def test_it_round_trips_however_it_was_saved(self):
        text = snapshot.dumps(CLOUD)
        pretty = json.dumps({**json.loads(text), 'a later key': 1}, indent=1)
        for data in (
            text.encode(),
            f'$ cat x\r\n{pretty}\r\n$'.encode('utf-16'),
        ):
            self.assertEqual(CLOUD, snapshot.loads(data))

    def test_bad_files(self):
        text = snapshot.dumps(CLOUD)
        for cause, content in (
            ('truncated', text[:-20]),
            ('more JSON', text + text),
            ('not a JSON object', ''),
            ('not a file from', '{"hosts": []}'),
            ('has version 4', text.replace('"version":3', '"version":4')),
            ('listed twice', text.replace('"name":"b"', '"name":"a"')),
            (
                'hosts[0]: guests[0]: cells[0]: CPU 4000000000',
                text.replace('"fence":"', '"fence":"0-4000000000,'),
            ),
            (
                "$.hosts[0].guests[0].id: it is not of type 'string'",
                text.replace('"id":"a-0"', '"id":["a-0"]'),
            ),
            ('malformed', '{"a":' + '[' * 100_000),
        ):
            self.assert_fails(cause, 'audit', '--snapshot', self.file(content))

    @strategies.seeded(120)
    @hypothesis.given(
        st.sampled_from(list(paths(json.loads(snapshot.dumps(CLOUD))))[1:]),
        st.sampled_from([None, -1, 0, 1, 999, 10**30, 0.5, '', '9', [], {}]),
        st.sampled_from(
            [['audit'], ['drain', 'a'], ['capacity', '--flavor=vcpus=1']]
        ),
    )
    def test_any_wrong_value_is_answered_or_named(self, path, value, argv):
        body = parent = json.loads(snapshot.dumps(CLOUD))
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = value
        outcome = self.cli(*argv, '--snapshot', self.file(json.dumps(body)))
        self.assertNotIn('--debug', outcome.err)
        self.assertEqual(outcome.status == main.FAILED, not outcome.out)


class CapacityTest(TestCase):
    def test_an_emulator_thread_is_pinned_and_not_fenced(self):
        guest = shell.flavor(8, 'ccx', 'hw:emulator_threads_policy=isolate')
        rows = self.rows('capacity', self.saved(host('a', guest)))
        self.assertEqual(
            [(9, 7, 40), (9, 7, None), (9, 7, 40)],
            [(row['pinned'], row['fenced'], row['free']) for row in rows],
        )

    @strategies.seeded(80)
    @hypothesis.given(
        st.lists(st.integers(1, 6), max_size=4),
        st.integers(1, 12),
        st.sampled_from(['ccd', 'ccx', 'core', 'auto', 'none']),
        st.sampled_from(
            [
                'ram=1G',
                'ram=30G',
                'hw:mem_page_size=1GB',
                'hw:mem_page_size=large',
                'ram=7G,hw:mem_page_size=any',
                'hw:emulator_threads_policy=isolate',
            ]
        ),
    )
    def test_the_count_is_that_of_one_boot_after_another(
        self, present, vcpus, level, memory
    ):
        guests = [shell.flavor(each, 'core') for each in present]
        ledger = host('a', *guests, part='2x7402').ledger
        wanted = ask(shell.flavor(vcpus, level, memory))
        count, booted = FitCounter(wanted.request).count(ledger), 0
        while not isinstance(answer := ledger.fit(wanted.request), Refusal):
            ledger = ledger.take(answer)
            booted += 1
        self.assertEqual(booted, count)

    def test_prometheus_keeps_names_as_text(self):
        name = 'a"} 1\n\\b'
        path = self.folder() / 'epyc.prom'
        cloud = self.saved(host(name, shell.flavor(6)))
        self.text(
            'capacity',
            cloud,
            '--flavor',
            shell.flavor(8),
            '--prometheus',
            path,
        )
        found = {
            (sample.name, *sorted(sample.labels.values())): sample.value
            for family in parser.text_string_to_metric_families(
                path.read_text()
            )
            for sample in family.samples
        }
        self.assertEqual(2, found['nova_epyc_host_cpus', name, 'fenced'])
        self.assertEqual(6, found['nova_epyc_host_flavor_fits', name, 'ccx.8'])
        self.assertEqual([path], list(path.parent.iterdir()))
        self.assertEqual(0o644, path.stat().st_mode & 0o777)
        self.assert_fails(
            'cannot write', 'capacity', cloud, '--prometheus', path / 'below'
        )

    def test_what_it_cannot_follow_is_said(self):
        cloud = self.saved(host('a'), filters=('ComputeFilter', 'IoOpsFilter'))
        flavor = 'vcpus=1,pci_passthrough:alias=gpu:1'
        err = self.cli('capacity', cloud, '--flavor', flavor).err
        self.assertIn('follow IoOpsFilter, pci_passthrough:alias', err)

    def test_progress_shows_on_a_terminal_alone(self):
        argv = 'capacity', self.saved(host('a'), host('b'))
        self.assertIn('\r1 of 2 hosts', self.cli(*argv, err=Terminal()).err)
        self.assertEqual('', self.cli(*argv).err)


class ExplainTest(TestCase):
    def test_the_nearest_misses_come_first(self):
        cloud = self.saved(
            host('full', shell.flavor(56)),
            host('off', unavailable='its compute service is disabled'),
            host('stock', map_text=None),
            host('tight', shell.flavor(40)),
        )
        rows = self.rows('explain', shell.flavor(24), cloud, status=1)
        self.assertEqual(
            ['free-ccxs', 'free-ccxs', 'unavailable', 'no-host-map'],
            [row['code'] for row in rows],
        )
        self.assertEqual(
            'needs 3 free CCXs on one node; node 0 has 2', rows[0]['reason']
        )
        text = self.text('explain', shell.flavor(24), cloud, status=1)
        self.assertIn('Nearest misses: tight, full.', text)
        self.assertIn(
            '1 of 4 hosts', self.text('explain', shell.flavor(16), cloud)
        )
        self.assert_fails("no flavor 'big'", 'explain', 'big', cloud)


class DrainTest(TestCase):
    def drain(self, *hosts, status=0):
        rows = self.rows('drain', 'a', self.saved(*hosts), status=status)
        return [(row['method'], row['destination']) for row in rows]

    def test_the_moves_fit_together(self):
        self.assertEqual(
            [('live', 'b'), ('none', None), ('live', 'b')],
            self.drain(
                host('a', 'vcpus=1', shell.flavor(16), shell.flavor(16)),
                host('b', shell.flavor(32)),
                host('elsewhere', zone='other'),
                status=1,
            ),
        )

    def test_what_needs_a_cold_move(self):
        rome = host('a', shell.flavor(8))
        for source in (
            edit_guest(rome, state='stopped'),
            edit_guest(rome, cpu_model='EPYC-Milan'),
            host('a', shell.flavor(8, 'ccx', 'pci_passthrough:alias=gpu:1')),
            host('a', shell.flavor(8), part='1x7763'),
        ):
            self.assertEqual([('cold', 'b')], self.drain(source, host('b')))
        self.assertEqual([('live', 'b')], self.drain(rome, host('b')))

    def test_an_image_that_asks_for_encryption_needs_a_host_with_sev(self):
        image = (('hw_mem_encryption', 'True'),)
        source = edit_guest(host('a', shell.flavor(8)), image=image)
        slots = placement.Provider(
            frozenset({'HW_CPU_X86_AMD_SEV'}),
            {'MEM_ENCRYPTION_CONTEXT': placement.Inventory(1)},
        )
        able = placement.ProviderTree(
            (*host('c').provider_tree.providers, slots)
        )
        able = dataclasses.replace(host('c'), provider_tree=able)
        self.assertEqual([('cold', 'c')], self.drain(source, host('b'), able))

    def test_an_empty_or_unknown_host(self):
        self.assertEqual([], self.drain(host('a')))
        self.assert_fails(
            'no compute host', 'drain', 'b', self.saved(host('a'))
        )


class AuditTest(TestCase):
    SOUND = host('a', shell.flavor(6))

    def codes(self, subject, *options):
        _, out, _ = self.cli('audit', self.saved(subject), '-f=json', *options)
        return [row['code'] for row in json.loads(out)]

    def test_faults_in_the_records(self):
        sound = self.SOUND
        [guest], [node] = sound.guests, sound.nodes
        [cell] = guest.cells

        def placed(**changes):
            return edit_guest(
                sound, cells=(dataclasses.replace(cell, **changes),)
            )

        def specs(**more):
            every = {**guest.flavor.extra_specs, **more}
            flavor = dataclasses.replace(guest.flavor, extra_specs=every)
            return edit_guest(sound, flavor=flavor)

        def nodes(**changes):
            return dataclasses.replace(
                sound, nodes=(node._replace(**changes),)
            )

        pins = cell.pins
        crossed = placed(pins={**pins, 1: pins[2], 2: pins[1]})
        twin = dataclasses.replace(guest, id='twin')
        self.assertEqual([], self.codes(edit_guest(sound, shape=(3, 2))))
        for codes, subject in (
            (['unit-not-owned'], placed(fence=0)),
            (['false-shape'], edit_guest(crossed, shape=(3, 2))),
            (['not-accounted'], nodes(free=node.dedicated)),
            (['not-dedicated'], nodes(dedicated=node.free)),
            (['unencrypted'], specs(**{'hw:sev': 'true'})),
            (['bad-flavor'], specs(**{'hw:l3_domains': 'x'})),
            (['bad-host-map'], dataclasses.replace(sound, map_text='{')),
            (
                ['shared-unit'] * 2,
                dataclasses.replace(sound, guests=(guest, twin)),
            ),
            ([], edit_guest(placed(fence=0), move=inventory.Move.PENDING)),
        ):
            self.assertEqual(codes, self.codes(subject))

    def test_cells_that_differ_from_the_record(self):
        subject = host('a', 'vcpus=4,ram=2G,hw:numa_nodes=2', part='2x7402')
        first, second = subject.guests[0].assignment.nodes
        cell = '<cell id="1" cpus="2-3" memory="1048576"/>'
        bound = f'<memnode cellid="1" nodeset="{second}"/>'
        xml = (
            f'<domain><uuid>a-0</uuid><vcpu cpuset="0">4</vcpu><numatune>'
            f'<memnode cellid="0" nodeset="{first}"/>{bound}</numatune>'
            f'<cpu><numa>{cell}<cell id="0" cpus="0,1" memory="1048576" '
            f'unit="KiB"/></numa></cpu></domain>'
        )

        def options(text):
            domain = f'--domain-xml={self.file(text)}'
            return 'audit', self.saved(subject), '--host=a', domain

        self.assertEqual([], self.rows(*options(xml)))
        for old, new, said in (
            (cell, '', "has 1 NUMA cell; Nova's record says 2"),
            (bound, '', 'cell 1 is on host node any'),
            (f'nodeset="{second}"', 'nodeset="0-1"', 'on host node 0-1'),
            ('"2-3"', '"3"', "has vCPUs 3; Nova's record says 2-3"),
            ('1048576"/>', '524288"/>', 'cell 1 has 524288 KiB'),
        ):
            [row] = self.rows(*options(xml.replace(old, new)), status=1)
            self.assertEqual('cells-differ', row['code'])
            self.assertIn(said, row['message'])
        self.assert_fails('not in KiB', *options(xml.replace('KiB', 'MiB')))

    def test_a_domain_that_nova_does_not_know(self):
        def stranger(cpus):
            xml = f'<domain><uuid>x</uuid><vcpu {cpus}>2</vcpu></domain>'
            options = '--host=a', f'--domain-xml={self.file(xml)}'
            return self.codes(self.SOUND, *options)

        fence = cpuset.to_text(self.SOUND.guests[0].assignment.fence)
        self.assertEqual([], stranger('cpuset="0-3"'))
        self.assertEqual(['shared-unit'], stranger(f'cpuset="{fence}"'))
        self.assertEqual(['shared-unit'], stranger(''))
