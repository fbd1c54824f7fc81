# SPDX-License-Identifier: Apache-2.0
"""What ``drain`` and ``defragment`` print, and their exports."""

import dataclasses
import json
import subprocess
import sys

from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.readers import parts
from tests.unit import clouds
from tests.unit.cli import shell
from tests.unit.cli import test_cloud

CCD = '--flavor', shell.flavor(8, 'ccd')
#: A plain guest with a core in each CCD.
SCATTERED = (None, 0, 4, 8)
#: It leaves a core free in each CCD.
CROWD = [('core', n, n + 1, n + 2) for n in (0, 4, 8)]

# Keeps each server's host and state in a file, as Nova would.
CLIENT = """
import json, os, pathlib, sys
path = pathlib.Path(os.environ['CLOUD'])
cloud, argv = json.loads(path.read_text()), sys.argv[1:]
server = cloud['servers'][argv[-1]]
if argv[1] == 'show':
    print(server.get(argv[-3].partition(':')[2]))
    sys.exit()
cloud['calls'].append(argv[1:])
if argv[1] == 'migration':
    server['vm_state'] = 'stopped'
elif not server.get('stuck'):
    server['host'] = argv[-3].removeprefix('--host=')
    if '--live-migration' not in argv:
        server['vm_state'] = 'resized'
path.write_text(json.dumps(cloud))
"""


class DrainTest(test_cloud.TestCase):
    def test_several_hosts_and_one_to_avoid(self):
        cloud = self.saved(
            *(clouds.host(name, ('core', 0)) for name in 'abcd'),
        )
        rows = self.rows('drain', 'a', 'b', 'a', '--avoid=c', cloud)
        self.assertEqual(
            [('a', 'd', []), ('b', 'd', [])],
            [(r['source'], r['destination'], r['alternatives']) for r in rows],
        )
        self.assert_fails(
            "no compute host 'e'", 'drain', 'a', '--avoid=e', cloud
        )

    def test_it_says_when_a_move_costs_alignment(self):
        source = clouds.host('a', ('auto', 0, 1))
        crowded = clouds.host('b', *CROWD)
        [row] = self.rows('drain', 'a', self.saved(source, crowded))
        self.assertEqual(
            (1, 2, 'it would span 2 L3 domains, not 1'),
            (
                row['l3_domains_before'],
                row['l3_domains_after'],
                row['alignment_loss'],
            ),
        )
        [row] = self.rows(
            'drain', 'a', self.saved(source, crowded, clouds.host('c'))
        )
        self.assertEqual(
            ('c', ''), (row['destination'], row['alignment_loss'])
        )

    def test_it_counts_on_no_pins_that_nova_chooses(self):
        source = clouds.host('a', (None, 0, 1, 2), ('core', 4))
        cloud = self.saved(source, clouds.host('b', packs=False))
        self.assertEqual(
            [('a1', 1), ('a0', None)],
            [
                (r['guest'], r['l3_domains_after'])
                for r in self.rows('drain', 'a', cloud)
            ],
        )
        self.assertIn(
            'pack_unmarked_guests on b.', self.text('drain', 'a', cloud)
        )

    def test_the_reason_is_the_one_that_matters(self):
        tiny = parts.synthetic(parts.Part('milan', 1, 1), sockets=1)
        milan = test_cloud.host('a', shell.flavor(16), part='1x7763')
        others = clouds.host('tiny', layout=tiny), test_cloud.host('rome')
        [row] = self.rows('drain', 'a', self.saved(milan, *others))
        self.assertRegex(row['reason'], r'^on rome, .* max_die_cores = 4 ')

        full = test_cloud.host('rome', shell.flavor(56))
        [row] = self.rows(
            'drain', 'a', self.saved(milan, others[0], full), status=1
        )
        self.assertRegex(row['reason'], '^on rome, ')

    def test_a_state_in_which_nova_moves_no_guest(self):
        source = clouds.edited(
            clouds.host('a', ('core', 0)), state='suspended'
        )
        [row] = self.rows(
            'drain', 'a', self.saved(source, clouds.host('b')), status=1
        )
        self.assertEqual(
            ('none', 'it is suspended'), (row['method'], row['reason'])
        )


class DefragmentTest(test_cloud.TestCase):
    def moves(self, *hosts, options=(), status=0):
        argv = 'defragment', self.saved(*hosts), *options
        return [
            (row['guest'], row['method'], row['destination'])
            for row in self.rows(*argv, status=status)
        ]

    def test_before_and_after(self):
        cloud = self.saved(
            clouds.host('a', SCATTERED), clouds.host('b', ('core', 0))
        )
        text = self.text('defragment', cloud)
        self.assertRegex(text, r'a0 +plain.6 +live +a +b +3 -> 1')
        self.assertRegex(text, r'free CCDs +2 +5\n')
        self.assertRegex(text, r'aligned guests, of 2 +1 +2\n')
        self.assertIn('The budget is 1 move;', text)

    def test_guests_that_fit_already_count(self):
        hosts = clouds.host('a', SCATTERED), clouds.host('b', ('core', 0))
        for count, moves, status in (2, 0, 0), (3, 1, 0), (6, 1, 1):
            options = *CCD, f'--count={count}'
            self.assertEqual(
                moves, len(self.moves(*hosts, options=options, status=status))
            )
        options = *CCD, '--count=3', '--max-moves=0'
        self.assertEqual([], self.moves(*hosts, options=options, status=1))

    def test_where_no_guest_is_sent(self):
        source, other = (
            clouds.host('a', SCATTERED),
            clouds.host('b', ('ccd', 0, 1, 2, 3)),
        )
        self.assertEqual([('a0', 'live', 'b')], self.moves(source, other))
        self.assertEqual([], self.moves(source, other, options=['--avoid=b']))
        for change in {'cell': 'x'}, {'zone': 'x'}, {'unavailable': 'off'}:
            self.assertEqual(
                [], self.moves(source, dataclasses.replace(other, **change))
            )

    def test_it_names_the_hosts_that_need_the_option(self):
        cloud = self.saved(
            clouds.host('a', SCATTERED, packs=False),
            clouds.host('b', ('ccd', 0, 1, 2, 3), packs=False),
        )
        self.assertEqual([], self.rows('defragment', cloud))
        self.assertIn(
            'With that option on b, 1 move would give 4 free CCDs',
            self.text('defragment', cloud),
        )

    def test_a_cold_move_is_planned_only_if_allowed(self):
        source = clouds.edited(clouds.host('a', SCATTERED), state='stopped')
        hosts = source, clouds.host('b')
        self.assertEqual([], self.moves(*hosts))
        self.assertEqual(
            [('a0', 'cold', 'b')], self.moves(*hosts, options=['--allow-cold'])
        )

    def test_a_guest_that_holds_only_memory_makes_way(self):
        source = clouds.host('a')
        hog = inventory.Guest(
            'hog', 'p', inventory.Flavor('big', 1, 60 * 1024)
        )
        provider_tree = source.ledger.take(
            hog.assignment_with_needs()
        ).provider_tree
        source = dataclasses.replace(
            source, provider_tree=provider_tree, guests=(hog,)
        )
        other = clouds.host('b', barred_flavors=frozenset({'ccd.8'}))
        self.assertEqual(
            [('hog', 'live', 'b')], self.moves(source, other, options=CCD)
        )

    def test_options_that_contradict(self):
        argv = 'defragment', self.saved(clouds.host('a'))
        self.assert_fails('need --flavor', *argv, '--count=2')
        self.assert_fails('no flavor', *argv, '--flavor=missing')
        self.assert_fails('--export', *argv, '--export=watcher', '-f=json')
        self.assert_fails('--snapshot', *argv, '--apply')


class ExportTest(test_cloud.TestCase):
    THERE = "b's $(host)\n; x"

    def setUp(self):
        source = clouds.host(
            'a', ('core', 0, 1, 2), ('core', 4, 5), ('core', 8)
        )
        source = clouds.edited(source, 1, state='stopped')
        source = clouds.edited(source, name="$(false)'\n\x1b[2J", locked=True)
        self.source = source
        self.drain = 'drain', 'a', self.saved(source, clouds.host(self.THERE))

    def run_script(self, **first):
        script = self.text(*self.drain, '--export=openstack')
        servers = {
            f'a{n}': {'host': 'a', 'vm_state': 'active'} for n in range(3)
        }
        servers['a0'].update(first)
        servers['a1']['vm_state'] = 'stopped'
        path = self.file(json.dumps({'servers': servers, 'calls': []}))
        client = self.file(f'#!{sys.executable} -IS\n{CLIENT}', 'openstack')
        client.chmod(0o755)
        done = subprocess.run(
            ['/bin/sh', '-c', script],
            env={'PATH': str(client.parent), 'CLOUD': str(path)},
            capture_output=True,
            text=True,
        )
        return done, json.loads(path.read_text())['calls']

    def test_the_script_makes_each_move(self):
        done, calls = self.run_script()
        self.assertEqual((0, ''), (done.returncode, done.stderr))
        self.assertEqual(
            r"$(false)'\n\x1b[2J (a0): live to b's $(host)\n; x; it is locked",
            done.stdout.splitlines()[0],
        )
        host = f'--host={self.THERE}'
        self.assertEqual(
            [
                ['migrate', '--live-migration', host, '--', 'a0'],
                ['migrate', host, '--', 'a1'],
                ['migration', 'confirm', '--', 'a1'],
                ['migrate', '--live-migration', host, '--', 'a2'],
            ],
            calls,
        )

    def test_the_script_stops_at_a_failure_or_a_stale_step(self):
        for first, moves in ({'stuck': True}, 1), ({'host': 'c'}, 0):
            done, calls = self.run_script(**first)
            self.assertEqual((1, moves), (done.returncode, len(calls)))
            self.assertIn('a0 is active on', done.stderr)

    def test_watchers_actions_leave_out_restarts(self):
        source = clouds.edited(
            self.source, 1, state='active', cpu_model='EPYC-Genoa'
        )
        cloud = self.saved(source, clouds.host(self.THERE))
        status, out, err = self.cli('drain', 'a', cloud, '--export=watcher')
        self.assertEqual(1, status)
        self.assertIn('Leaving out 1 cold move', err)
        self.assertIn('migrate:1', err)
        parameters = {
            'migration_type': 'live',
            'source_node': 'a',
            'destination_node': self.THERE,
        }
        self.assertEqual(
            [
                {
                    'action_type': 'migrate',
                    'resource_id': guest,
                    'input_parameters': parameters,
                }
                for guest in ('a0', 'a2')
            ],
            json.loads(out),
        )
