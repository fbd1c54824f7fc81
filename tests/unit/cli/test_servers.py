# SPDX-License-Identifier: Apache-2.0
"""Seeing guests and hosts, and answering a ticket about one server."""

import dataclasses

from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import alignment
from nova_epyc.toolkit.cloud import inventory
from tests.unit.cli import shell
from tests.unit.cli import test_cloud

PLAIN = 'vcpus={},hw:cpu_policy=dedicated'.format
FORMATS = 'text', 'json', 'yaml', 'csv', 'table', 'value'
host = test_cloud.host


def put(on, name, flavor, cores, fence='', **fields):
    """Add a guest on both threads of these cores, of a host of 32."""
    flavor = test_cloud.ask(flavor).flavor
    cpus = [
        c + t for c in cpuset.members(cpuset.parse(cores)) for t in (0, 32)
    ]
    cell = AssignedCell(
        0,
        (1 << flavor.vcpus) - 1,
        flavor.memory_mib,
        dict(enumerate(cpus)),
        cpuset.parse(fence),
    )
    fields.setdefault('project', 'p')
    guest = inventory.Guest(name, flavor=flavor, cells=(cell,), **fields)
    return dataclasses.replace(
        on,
        nodes=on.ledger.take(Assignment((cell,))).nodes,
        guests=(*on.guests, guest),
    )


def crowded():
    """A Rome host. Each CCX has 4 cores, and the first is not dedicated."""
    made = host('crowded')
    for each in (
        ('narrow', PLAIN(2), '4'),
        ('wide', PLAIN(6), '5,8,12'),
        ('split', shell.flavor(8, 'auto'), '6-7,9-10'),
        ('whole', shell.flavor(8, 'auto'), '16-19'),
    ):
        made = put(made, *each)
    return put(
        made,
        'fencer',
        shell.flavor(6),
        '20-22',
        '23,55',
        project='q',
        shape=(3, 2),
    )


class AlignmentTest(test_cloud.TestCase):
    def of(self, vcpus, cores, shape=None, part='1x7502', level='auto'):
        flavor = shell.flavor(vcpus, level)
        made = put(host('a', part=part), 'g', flavor, cores, shape=shape)
        return alignment.of_guest(made, made.guests[0])

    def test_who_is_misaligned(self):
        # A 7543 has L3 domains of 4 cores, and a 7513 of 8.
        for expected, guest in (
            (False, (8, '4-7')),
            (False, (4, '4-5')),
            (False, (12, '4-6,8-10')),
            (True, (4, '4,8')),
            (True, (16, '4-7,8-10,12')),
            (False, (4, '4,8', None, '1x7502', 'core')),
            # It was shown three L3 domains, and now shares one with others.
            (True, (24, '8-19', (4, 2), '1x7513')),
            (False, (24, '8-19', (12, 2), '1x7513')),
            (False, (16, '8-15', (4, 2), '1x7513')),
        ):
            self.assertEqual(expected, self.of(*guest).misaligned, guest)

    def test_losing_a_whole_domain_is_worse(self):
        rome, milan = self.of(8, '4-7'), self.of(8, '8-11', part='1x7513')
        self.assertTrue(milan.worse_than(rome))
        self.assertTrue(self.of(8, '4-6,8').worse_than(milan))
        self.assertFalse(rome.worse_than(milan) or rome.worse_than(rome))


class ServerTest(test_cloud.TestCase):
    def setUp(self):
        stock = host('stock', PLAIN(2), 'vcpus=3', map_text=None)
        self.cloud = self.saved(crowded(), stock)

    def ids(self, *options):
        return [
            r['id'] for r in self.rows('server', 'list', self.cloud, *options)
        ]

    def test_rows(self):
        keys = 'pinned fenced cpus l3_domains fewest_l3_domains neighbours'
        self.assertEqual(
            {
                'narrow': [2, 0, '4,36', 1, 1, ['split', 'wide']],
                'wide': [6, 0, '5,8,12,37,40,44', 3, 1, ['narrow', 'split']],
                'split': [
                    8,
                    0,
                    '6-7,9-10,38-39,41-42',
                    2,
                    1,
                    ['narrow', 'wide'],
                ],
                'whole': [8, 0, '16-19,48-51', 1, 1, []],
                'fencer': [6, 2, '20-22,52-54', 1, 1, []],
                'stock-0': [2, 0, '4-5', None, None, None],
                'stock-1': [0, 0, '', 0, 0, []],
            },
            {
                row['id']: [row[key] for key in keys.split()]
                for row in self.rows('server', 'list', self.cloud)
            },
        )

    def test_filters(self):
        self.assertEqual(['split'], self.ids('--misaligned'))
        self.assertEqual(['wide', 'narrow'], self.ids('--fragmenting'))
        self.assertEqual(['fencer'], self.ids('--project=q'))
        self.assertEqual(
            ['stock-0', 'stock-1'], self.ids(*['--host=stock'] * 2)
        )
        self.assertEqual([], self.ids('--host=stock', '--project=q'))
        self.assert_fails(
            'no compute host', 'server', 'list', self.cloud, '--host=x'
        )
        self.assertIn(
            '7 guests: 32 CPUs pinned, 2 fenced, 1 misaligned.',
            self.text('server', 'list', self.cloud),
        )

    def test_show(self):
        [row] = self.rows('server', 'show', 'FENCER', self.cloud)
        self.assertEqual(
            ['23,55', '1x3x2', ['20-23,52-55'], ['0:20', '1:52']],
            [row['fence'], row['shape'], row['l3_cpus'], row['pins'][:2]],
        )
        text = self.text('server', 'show', 'split', self.cloud)
        self.assertRegex(text, r'aligned +no\n(.*\n)*neighbours +narrow wide')
        self.assert_fails(
            'no server with the id', 'server', 'show', 'x', self.cloud
        )

    def test_host_show(self):
        rows = self.rows('host', 'show', self.cloud)
        self.assertEqual(
            [('-=::##..', 1, 8, 1), (None, None, None, None)],
            [
                (r['strip'], r['misaligned'], r['stranded'], r['free_ccds'])
                for r in rows
            ],
        )
        self.assertIn('-=::##..', self.text('host', 'show', self.cloud))
        text = self.text('host', 'show', 'crowded', 'stock', self.cloud)
        for part in (
            '[-- -- -- --] [AA BB CC CC]',
            '[DD DD DD DD] [EE EE EE ++]',
            'C split auto.8 (misaligned)',
            'stock publishes no L3 domains. It has 2 guests.',
        ):
            self.assertIn(part, text)


class StatementTest(test_cloud.TestCase):
    def results(self, *argv, status=0):
        rows = self.rows('audit', *argv, status=status)
        return {row['check']: row['result'] for row in rows}

    def test_it_says_what_holds_and_what_was_not_checked(self):
        cloud = self.saved(crowded())
        holds = dict.fromkeys(
            ('flavor', 'units', 'exclusive', 'shape'), 'holds'
        )
        self.assertEqual(
            holds | {'pins': 'not checked'}, self.results(cloud, '--project=q')
        )
        self.assertEqual(
            {'pins': 'not checked', 'exclusive': 'not promised'},
            self.results(cloud, '--server=wide'),
        )
        for option in '--project=x', '--server=x', '--project=':
            self.assert_fails('has no server', 'audit', cloud, option)

    def test_what_could_not_be_seen_never_holds(self):
        sound = host('a', shell.flavor(8))
        for subject, status in (
            (dataclasses.replace(sound, map_text='{'), 0),
            (dataclasses.replace(sound, map_text=None), 1),
            (test_cloud.edit_guest(sound, move=inventory.Move.OUT), 0),
        ):
            found = self.results(
                self.saved(subject), '--project=p', status=status
            )
            self.assertNotIn('holds', found.values())
        partial = self.saved(sound, unreachable_cells=('cell2',))
        found = self.results(partial, '--project=p', status=1)
        self.assertEqual('not checked', found['all'])

    def test_a_trespass_is_told_to_its_victim_and_names_nobody(self):
        made = put(host('secret-host'), 'mine', shell.flavor(6), '4-6', '7,39')
        for name, flavor, cores in (
            ('secret-plain', PLAIN(2), '7'),
            ('secret-owner', shell.flavor(2, 'core', 'hw:sev=true'), '6'),
        ):
            flavor += ',name=secret-flavor'
            made = put(made, name, flavor, cores, project='secret-project')
        typo = inventory.Flavor('secret-typo', 1, 1, {'hw:l3_pinning': 'x'})
        cloud = self.saved(made, flavors=[typo])
        xml = '<domain><uuid>secret-domain</uuid><vcpu>2</vcpu></domain>'
        on_node = '--host=secret-host', f'--domain-xml={self.file(xml)}'
        self.assertIn('secret-plain', self.text('audit', cloud, status=1))
        for options in (
            ['--project=p'],
            ['--server=mine'],
            ['--project=p', *on_node],
        ):
            found = self.results(cloud, *options, status=1)
            self.assertEqual(
                ('fails', 'holds'), (found['exclusive'], found['units'])
            )
            for name in FORMATS:
                _, out, err = self.cli('audit', cloud, *options, '-f', name)
                self.assertIn('shared-unit', out)
                self.assertNotIn('secret', out + err)


class TicketTest(test_cloud.TestCase):
    def codes(self, *argv, status=0):
        rows = self.rows('explain', *argv, status=status)
        return {row['host']: row['code'] for row in rows}

    def test_what_no_free_space_would_cure_comes_first(self):
        full = host('a', shell.flavor(56))
        cloud = self.saved(full, host('off', unavailable='it is down'))
        for flavor, reason in (
            (shell.flavor(8, 'ccx', 'hw:sev=true'), 'has no SEV'),
            (shell.flavor(8, 'ccx', 'resources:VGPU=1'), 'needs 1 VGPU'),
            (
                shell.flavor(8, 'ccx', 'ram=20G,hw:mem_page_size=1GB'),
                'has 16, even with no guests',
            ),
            (shell.flavor(6, 'ccx', 'hw:l3_max_fenced=0'), 'would fence 2'),
            (shell.flavor(64), 'has 7, even with no guests'),
        ):
            text = self.text('explain', flavor, cloud, status=1)
            self.assertRegex(
                text, f'No free space would help. On a: .*{reason}'
            )
        text = self.text('explain', shell.flavor(56), cloud, status=1)
        self.assertIn('Nearest misses: a.', text)

    def test_a_refused_server_brings_its_zone_and_group(self):
        group = inventory.Group('g', 'anti-affinity')
        flavor, request = test_cloud.ask(shell.flavor(8))
        refused = inventory.Guest(
            's',
            'p',
            flavor,
            state='error',
            group=group,
            zone='z',
            wanted_cells=request.cells,
        )
        member = test_cloud.edit_guest(
            host('member', shell.flavor(56), zone='z'), group=group
        )
        cloud = self.saved(
            member, host('far'), host('near', zone='z'), unplaced=[refused]
        )
        self.assertEqual(
            {
                'near': 'fits',
                'far': 'availability-zone',
                'member': 'server-group',
            },
            self.codes('s', cloud),
        )
        self.assert_fails(
            'is error', 'explain', 's', cloud, '--live-migration'
        )
        self.assert_fails(
            'own image', 'explain', 's', cloud, '--image-property=a=b'
        )
        self.assert_fails("no server with the id 'x'", 'explain', 'x', cloud)

    def test_a_live_migration_asks_more_than_a_cold_one(self):
        source = host('a', shell.flavor(16), part='1x7513')
        cloud = self.saved(
            test_cloud.edit_guest(source, cpu_model='EPYC-Rome'),
            host('rome'),
            host('far', cell='other'),
        )
        cold = {'a': 'source-host', 'far': 'other-cell', 'rome': 'fits'}
        self.assertEqual(cold, self.codes('a-0', cloud))
        live = 'a-0', cloud, '--live-migration'
        self.assertEqual(
            cold | {'rome': 'running-shape'}, self.codes(*live, status=1)
        )
        self.assertRegex(
            self.text('explain', *live, status=1),
            r'On rome: needs L3 domains of 8 cores.*\nA cold .* on 1 host',
        )
        newer = self.saved(source, host('rome'))
        found = self.codes('a-0', newer, '--live-migration', status=1)
        self.assertEqual('not-live', found['rome'])

    def test_a_move_that_costs_alignment_says_so(self):
        cloud = self.saved(
            host('a', shell.flavor(8, 'auto')),
            host('b'),
            host('milan', part='1x7513'),
        )
        rows = self.rows('explain', 'a-0', cloud, '--live-migration')
        self.assertEqual(
            ['milan'],
            [r['host'] for r in rows if 'worse aligned' in r['reason']],
        )
