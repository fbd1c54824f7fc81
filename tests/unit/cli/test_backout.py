# SPDX-License-Identifier: Apache-2.0
"""``backout check``, on snapshots."""

import dataclasses
import json
import os
import re
import subprocess

from nova_epyc.core.stock import placement
from nova_epyc.toolkit.cloud import backout
from nova_epyc.toolkit.cloud import inventory
from tests.unit.cli import shell
from tests.unit.cli import test_cloud
from tests.unit.cli import test_manual

#: Each program of a fix, as a shell function that only prints its arguments.
_PROGRAMS = 'sudo() { "$@"; }\n' + ''.join(
    f"{name}() {{ printf '%s\\0' {name} \"$@\"; printf '\\1'; }}\n"
    for name in (
        'openstack',
        'nova-manage',
        'ssh',
        'crudini',
        'sed',
        'systemctl',
    )
)
PINNED = {'hw:cpu_policy': 'dedicated'}


def run(argv, **kwargs):
    return subprocess.run(
        argv, check=True, capture_output=True, text=True, **kwargs
    ).stdout


def commands(fix, **variables):
    """The arguments that a real shell gives each program of a fix."""
    env = {'PATH': os.environ['PATH'], **variables}
    out = run(['bash', '-c', _PROGRAMS + fix], env=env)
    return [each.split('\0')[:-1] for each in out.split('\1')[:-1]]


def flavor(name, specs, vcpus=4):
    return inventory.Flavor(name, vcpus, 1024 * vcpus, specs, id=name)


def stock(*guests, **fields):
    """A host on the stock driver, with none of our traits."""
    host = test_cloud.host('a', *guests, map_text=None, **fields)
    return dataclasses.replace(host, provider_tree=placement.ProviderTree())


class BackoutTest(test_cloud.TestCase):
    def check(self, *hosts, **fields):
        saved = self.saved(*hosts, **fields)
        status, out, _ = self.cli('backout', 'check', saved, '-fjson')
        rows = json.loads(out)
        self.assertEqual(int(bool(rows)), status)
        return rows

    def test_flavors(self):
        on = {'hw:mem_encryption': 'True'}
        snp = {'hw:mem_encryption_model': 'amd-sev-snp'}
        for code, specs in (
            (None, PINNED | {'hw:l3_pinning': 'none', 'hw:sev': 'false'}),
            (None, {'hw:l3_affinity': 'true', 'hw:l3_domains': '2'}),
            (None, {'trait:CUSTOM_EPYC_ROME': 'forbidden'}),
            (None, {'trait:CUSTOM_EPYC_RACK_7': 'required'}),
            (None, {'hw:sev': 'true'} | on),
            (None, {'hw:sev': 'true'} | on | snp),
            (None, {'hw:sev': 'sev-snp'} | on | snp),
            ('needs-driver', PINNED | {'hw:l3_pinning': 'thread'}),
            ('needs-driver', {'hw:epyc_cpu_model': 'auto', 'hw:sev': '1'}),
            ('needs-driver', {'hw:static_memory': 'true'}),
            ('needs-driver', {'hw:numa_distances': 'true'}),
            ('needs-trait', {'trait1:CUSTOM_EPYC_NPS4': 'required'}),
            ('unencrypted', {'hw:sev': 'true'}),
            ('unencrypted', {'hw:sev': 'ture'}),
            ('unencrypted', {'hw:sev': 'true', 'hw:mem_encryption': 'no'}),
            ('unencrypted', {'hw:sev': 'sev-snp'} | on),
        ):
            rows = self.check(flavors=[flavor('f', specs)])
            self.assertEqual(
                [f'flavor-{code}'] * bool(code),
                [row['code'] for row in rows],
                specs,
            )
            if code == 'unencrypted':
                [argv] = commands(rows[0]['fix'])
                mended = specs | dict(a.split('=')[1:] for a in argv[3:-1])
                self.assertEqual([], self.check(flavors=[flavor('f', mended)]))

    def test_each_key_that_stock_nova_ignores_is_named(self):
        keys = 'hw:epyc_low_latency', 'hw:epyc_device_nodes'
        specs = PINNED | dict.fromkeys(keys, 'true')
        [row] = self.check(flavors=[flavor('f', specs)])
        self.assertCountEqual(keys, re.findall(r'hw:\w+', row['message']))

    def test_guests(self):
        host = stock(shell.flavor(4, 'core'))
        [cell] = host.guests[0].cells
        core = PINNED | {'hw:l3_pinning': 'core'}
        chosen = {'hw:numa_nodes': '2', 'epyc:numa_nodes': ''}
        for code, specs, cells, image in (
            (None, {'hw:l3_affinity': 'true'}, 0, {}),
            (None, {'hw:sev': 'true', 'hw:mem_encryption': 'true'}, 0, {}),
            ('unencrypted', {'hw:sev': 'true'}, 0, {}),
            ('needs-driver', core, 1, {}),
            ('needs-driver', core, 2, {'hw_numa_nodes': '2'}),
            ('needs-driver', core | {'hw:numa_max_nodes': '2'}, 1, {}),
            ('needs-driver', core | chosen, 2, {}),
            ('cells', core | {'hw:numa_max_nodes': '2'}, 2, {}),
            ('cells', core, 1, {'hw_numa_nodes': '2'}),
            ('cells', core | chosen, 2, {'hw_numa_nodes': '4'}),
        ):
            edited = test_cloud.edit_guest(
                host,
                flavor=flavor('f', specs),
                cells=(cell,) * cells,
                image=tuple(image.items()),
            )
            self.assertEqual(
                [f'guest-{code}'] * bool(code),
                [row['code'] for row in self.check(edited)],
                (specs, image),
            )

    def test_a_guest_is_resized_to_a_flavor_that_keeps_the_rest(self):
        sev = PINNED | {'hw:mem_encryption': 'true'}
        ours = flavor('own', sev | {'hw:l3_pinning': 'ccx', 'hw:sev': '1'})
        host = test_cloud.edit_guest(stock(shell.flavor(4)), flavor=ours)
        others = [
            flavor('own', sev),
            flavor('unencrypted', PINNED),
            flavor('larger', sev, 8),
        ]
        [row] = self.check(host, flavors=others)
        self.assertRaises(subprocess.CalledProcessError, commands, row['fix'])
        self.assertIn('--flavor=a b', commands(row['fix'], FLAVOR='a b')[0])
        [row] = self.check(host, flavors=[*others, flavor('twin', sev)])
        self.assertIn('--flavor=twin', commands(row['fix'])[0])

    def test_a_guest_counts_once_and_a_refused_one_never(self):
        host = stock(shell.flavor(4))
        [guest] = host.guests
        moving = dataclasses.replace(guest, state='resized')
        refused = dataclasses.replace(guest, id='x', state='error', cells=())
        [row] = self.check(
            dataclasses.replace(host, guests=(moving, moving)),
            unplaced=[refused],
        )
        self.assertEqual('openstack server resize confirm a-0', row['fix'])

    def test_names_stay_text(self):
        name = '-x \'"; echo $(echo no) `echo no` \\ *'
        ours = flavor(name, PINNED | {'hw:l3_pinning': 'ccx'})
        host = test_cloud.host(name, provider=name)
        delete, driver, traits = self.check(host, flavors=[ours])
        self.assertEqual(['--', name], commands(delete['fix'])[0][-2:])
        self.assertEqual(['--', name], commands(driver['fix'])[0][2:4])
        self.assertEqual(name, commands(traits['fix'])[0][-1])

        twin = flavor(name, PINNED)
        [row] = self.check(stock(shell.flavor(4)), flavors=[twin])
        self.assertIn(f'--flavor={name}', commands(row['fix'])[0])

    def test_an_old_snapshot_and_a_silent_cell(self):
        saved = test_manual.PAGES.parents[2] / 'tests/unit/cli'
        saved /= 'snapshot-version-1.json'
        rows = self.rows('backout', 'check', '--snapshot', saved, status=1)
        fixes = {row['code']: row['fix'] for row in rows}
        self.assertEqual([], commands(fixes['unreachable-cell']))
        self.assertIn('list --name=a.example.com', fixes['host-traits'])

    def test_a_clean_cloud(self):
        saved = self.saved(stock('vcpus=2'), filters=('NUMATopologyFilter',))
        text = self.text('backout', 'check', saved)
        self.assertIn('0 findings in the cloud.', text)
        self.assertIn('add --libvirt', text)

    def test_every_code_is_in_the_manual(self):
        page = (test_manual.PAGES / 'backout.rst').read_text()
        self.assertEqual(
            [], [code for code in backout.Code if f'``{code}``' not in page]
        )
