# SPDX-License-Identifier: Apache-2.0
"""Flavors in every form that a client prints or a person pastes."""

import io
import json
import pathlib
import re
import textwrap
import types
import unittest

from cliff import columns
from cliff import lister
from cliff import show
from nova.api.validation.extra_specs import validators
from nova.objects import image_meta

from nova_epyc import errors
from nova_epyc.toolkit.catalogue import entries
from nova_epyc.toolkit.catalogue import keys
from nova_epyc.toolkit.cloud import inventory
from tests import shared
from tests.unit.cli import shell

SPECS = {
    'hw:cpu_policy': 'dedicated',
    'hw:cpu_realtime': 'yes',
    'hw:cpu_realtime_mask': '0-7,^0',
    'hw:l3_pinning': 'ccx',
    'owner': "O'Neil|db",
}
DB = inventory.Flavor('db 8', 8, 16384, SPECS, 40, 12)
SMALL = inventory.Flavor('m1.small', 1, 2048, {}, 20)
PROMPTS = '[op@ctl ~(admin)]$ ', 'op@ctl:~$ ', '(venv) # ', 'PS C:\\> '


class Properties(columns.FormattableColumn):
    """As osc-lib's ``DictColumn``."""

    def human_readable(self):
        return ', '.join(f"{k}='{v}'" for k, v in sorted(self._value.items()))


def cells(flavor, old):
    """Old clients print the properties as text, and no swap as ''."""
    properties = Properties(dict(flavor.extra_specs))
    swap = 1536 if flavor.scratch_gib else '' if old else 0
    return {
        'OS-FLV-DISABLED:disabled': False,
        'OS-FLV-EXT-DATA:ephemeral': max(flavor.scratch_gib - 2, 0),
        'access_project_ids': None if old else ['a1', 'b2'],
        **({} if old else {'description': 'A "fast" one,\nreally: 8'}),
        'disk': flavor.root_gib,
        'id': '00000000-0000-4000-8000-0000000000aa',
        'name': flavor.name,
        'os-flavor-access:is_public': old,
        'properties': properties.human_readable() if old else properties,
        'ram': flavor.memory_mib,
        'rxtx_factor': 1.0,
        'swap': swap,
        'vcpus': flavor.vcpus,
    }


def printed(kind, names, values, options):
    """By the formatters of the ``openstack`` client."""

    class Command(kind):
        def take_action(self, _):
            return names, values

        def get_epilog(self):
            return ''

    app = types.SimpleNamespace(stdout=io.StringIO())
    command = Command(app, None)
    command.run(command.get_parser('').parse_args(['-f', *options.split()]))
    return app.stdout.getvalue()


def shown(flavor, options, old=False):
    fields = cells(flavor, old)
    return printed(show.ShowOne, list(fields), list(fields.values()), options)


def listed(flavors, options, old=False, long=True):
    headings = {
        'ID': 'id',
        'Name': 'name',
        'RAM': 'ram',
        'Disk': 'disk',
        'Ephemeral': 'OS-FLV-EXT-DATA:ephemeral',
        'VCPUs': 'vcpus',
        'Is Public': 'os-flavor-access:is_public',
    }
    if long:
        headings['Swap'] = 'swap'
        headings['RXTX Factor'] = 'rxtx_factor'
        headings['Properties'] = 'properties'
    rows = [[cells(f, old)[key] for key in headings.values()] for f in flavors]
    return printed(lister.Lister, list(headings), rows, options)


BOTH = 'json', 'json --noindent', 'yaml', 'table', 'value'
WRAPPED = tuple(f'table --max-width {width}' for width in (50, 80, 130))
SHOWN = *BOTH, *WRAPPED, 'shell', 'shell --prefix my_'
LISTED = *BOTH, *WRAPPED, 'csv', 'csv --quote minimal'


def outputs():
    for old in False, True:
        for options in SHOWN:
            yield shown(SMALL, options, old) + shown(DB, options, old)
        for options in LISTED:
            yield listed([SMALL, DB], options, old)


class FormsTest(unittest.TestCase):
    def test_every_format_as_saved_indented_or_trimmed(self):
        for text in outputs():
            for each in text, textwrap.indent(text, '    '), text.rstrip():
                self.assertEqual([SMALL, DB], entries.read(each), each)
            self.assertTrue(entries.has_flavors(text), text)

    def test_all_of_them_in_one_terminal(self):
        texts = list(outputs())
        for prompt in PROMPTS:
            command = f'{prompt}openstack flavor list --long\n'
            session = ''.join(command + text for text in texts) + prompt
            self.assertEqual([SMALL, DB] * len(texts), entries.read(session))

    def test_the_api(self):
        body = {'name': 'm1.small', 'vcpus': 1, 'ram': 2048, 'disk': 20}
        one = json.dumps({'flavor': body})
        many = json.dumps({'flavors': [body | {'extra_specs': {}}]})
        self.assertEqual([SMALL] * 2, entries.read(f'{one}{many}op@ctl:~$ '))
        [bare] = entries.read(json.dumps({'flavors': [body]}))
        self.assertIn('2.61', bare.reason)

    def test_a_spreadsheet(self):
        for delimiter in ',;\t':
            text = (
                'Our flavors~~~~\n~~~~\nName ~VCPUs~RAM~Disk~Properties\n'
                'm1.small~1~2048~20~\n\nbig~2.0~64~0~"a:b=1\nc:d=2,3"\n'
                'Total~3~2112~20~\n'
            ).replace('~', delimiter)
            big = inventory.Flavor('big', 2, 64, {'a:b': '1', 'c:d': '2,3'})
            self.assertEqual([SMALL, big], entries.read(text))

    def test_a_script(self):
        script = textwrap.dedent("""\
            #!/bin/sh
            # No hw:l3_pinning=ccx here.
            openstack flavor create --ram 2048 --disk=20 m1.small -f value >log
            $ openstack flavor create 'db 8' --vcpus 8 --ram 16384 --disk 40 \\
            > --ephemeral 10 --swap 1536 --private --property a:b=c \\
              --property "owner=O'Neil|db" --property hw:cpu_realtime=yes
            openstack flavor set 'db 8' --property hw:cpu_policy=dedicated \\
              --property hw:cpu_realtime_mask=0-7,^0 && \\
              openstack flavor set --property hw:l3_pinning=ccx 'db 8'
            openstack flavor unset --property a:b 'db 8'  # not needed
            openstack flavor set other --property a:b=c
            openstack flavor create big --vcpus $N
            """)
        small, db, other, big = entries.read(script)
        self.assertEqual([SMALL, DB], [small, db])
        self.assertEqual('line 11', other.name)
        self.assertIn("not '$N'", big.reason)

    def test_shell_syntax_around_a_command(self):
        create = 'openstack flavor create --ram 2048 --disk 20 m1.small'
        change = 'openstack flavor set m1.small --property a:b=c'
        for script in (
            f'{create}\n# {change}\n  #{change}',
            f'{create} # {change}\ncd /tmp # {change}\ntrue;# {change}',
            f'{create}\nop@ctl:~$ # {change}\nURL=http://a # {change}',
            f"# Don't: {change} \\\n{create}",
            f'{create} # a note \\\necho {change}\necho "Now {change}"',
            f'{create} 2>/dev/null || true',
            f'{create} > log 2>&1',
            f'{create} &>>"a log" </dev/null',
            create.replace('--disk 20', '--disk 20 >log'),
            f'openstack flavor show m1.small >/dev/null 2>&1 || {create}',
            f'ID=$({create} -f value -c id)',
            f'ID="$({create} --id $(uuidgen) -f value)"',
            f"ssh ctl '{create}'",
            f'{create} --description a#b --id `uuidgen`',
            create.replace('flavor create ', 'flavor \\\n create\\\n '),
            f'{create}\n{change}\nopenstack flavor delete m1.small\n{create}',
            f'openstack flavor delete m1.small\n{create}',
            f'{create}\nopenstack network flavor create x --service-type L3',
            *(prompt + create for prompt in PROMPTS),
            f'[root@ctl ~(admin)]# {create}',
            f'ctl:~ # {create}',
        ):
            self.assertEqual([SMALL], entries.read(script), script)
        with self.assertRaisesRegex(errors.InputError, 'is a prompt'):
            entries.read(f'# {create}')

    def test_every_way_to_set_a_key_is_followed_or_reported(self):
        flavor, *faults = entries.read(
            'nova flavor-create --swap 1024 old 42 64 1 2\n'
            'nova flavor-key old set a:b=c#d e:f=g\n'
            'openstack flavor set 42 --property h:i=j\n'
            'nova flavor-key 42 unset e:f\n'
            'nova flavor-key other set a:b=c\n'
            'nova flavor-key old a:b=c\n'
            """curl -d '{"extra_specs": {"hw:cpu_policy": "x"}}' $URL\n"""
        )
        specs = {'a:b': 'c#d', 'h:i': 'j'}
        self.assertEqual(inventory.Flavor('old', 2, 64, specs, 1, 1), flavor)
        self.assertEqual(
            ['line 5', 'line 6', 'line 7'], [each.name for each in faults]
        )

    def test_yaml_that_a_person_wrote(self):
        small = (
            '  - name: m1.small\n    vcpus: 1\n    ram: 2048\n    disk: 20\n'
        )
        self.assertEqual([SMALL] * 2, entries.read(f'all:\n{small}{small}'))
        # None of these may pass for a flavor without extra specs.
        size = '    vcpus: 2\n    ram: 64\n'
        for text in (
            f'  - name: a\n{size}    specs:\n      a:b: c\n',
            f'  - name: a\n{size}    keys: hw:cpu_policy=dedicated\n',
            f'  - name: a\n{size}    <<: *pinned\n',
            f'  - <<: *pinned\n    name: a\n{size}',
            f'  - extra_specs: *pinned\n    name: a\n{size}',
        ):
            bad, good = entries.read(text + small)
            self.assertIsInstance(bad, entries.BadFlavor, text)
            self.assertEqual(SMALL, good)

    def test_a_list_without_properties_is_not_taken_for_plain_flavors(self):
        for options in LISTED:
            [entry] = entries.read(listed([DB], options, long=False))
            self.assertIn('--long', entry.reason)

    def test_an_output_that_is_cut_off_is_never_misread(self):
        for text in outputs():
            at = text.rindex('^0')
            found = entries.read(text[:at])
            self.assertIsInstance(found[-1], entries.BadFlavor, text[:at])
            sound = [e for e in found if isinstance(e, inventory.Flavor)]
            self.assertIn(sound, ([], [SMALL]))

    def test_a_bad_flavor_hides_no_other(self):
        typo = inventory.Flavor('typo', 2, 64, {'hw:l3_pining': 'ccx'})
        for options in LISTED:
            small, bad, db = entries.read(listed([SMALL, typo, DB], options))
            self.assertEqual([SMALL, 'typo', DB], [small, bad.name, db])
            self.assertIn('did you mean hw:l3_pinning', bad.reason)
        for options, old, new in (
            ('json', '2048', '20 48'),
            ('yaml', '2048', '['),
        ):
            text = listed([SMALL, DB], options).replace(old, new)
            *bad, db = entries.read(text)
            self.assertEqual(DB, db)
            self.assertIn('malformed', bad[0].reason)


class KeysTest(unittest.TestCase):
    def test_no_key_of_novas_is_taken_for_a_typo(self):
        validators.load_validators()
        names = [re.sub(r'\{\w+\}', '0', n) for n in validators.VALIDATORS]
        self.assertIn('hw:numa_cpus.0', names)
        self.assertEqual([], list(keys.warnings(dict.fromkeys(names, '1'))))
        for name in image_meta.ImageMetaProps.fields:
            if name in ('hw_numa_cpus', 'hw_numa_mem'):
                name += '.0'
            self.assertEqual(((name, '1'),), keys.image([f'{name}=1']))

    def test_near_misses(self):
        for key, meant in (
            ('hw:cpu_polcy', 'hw:cpu_policy'),
            ('hw_cpu_policy', 'hw:cpu_policy'),
            ('HW:mem_page_size', 'hw:mem_page_size'),
            ('hw:numa_max_node', 'hw:numa_max_nodes'),
            ('trait:CUSTOM_EPYC_MILLAN', 'CUSTOM_EPYC_MILAN'),
        ):
            [warning] = keys.warnings({key: '1'})
            self.assertIn(f'did you mean {meant}?', warning)
        for key, said in (
            ('hw_cpu_polcy', 'did you mean hw_cpu_policy'),
            ('hw:cpu_policy', 'did you mean hw_cpu_policy'),
            ('hw_numa_node', 'did you mean hw_numa_nodes'),
            ('hw_numa_cpus', 'as in hw_numa_cpus.0'),
            ('trait:CUSTOM_A', 'give trait:CUSTOM_A=required'),
            ('hw_l3_pinning', 'give hw:l3_pinning in the flavor'),
        ):
            with self.assertRaisesRegex(errors.InputError, said):
                keys.image([f'{key}=1'])


class CommandsTest(shell.Mixin, unittest.TestCase):
    def test_several_files_before_and_among_the_hosts(self):
        first = self.file(shown(DB, 'table').encode('utf-16'))
        second = self.file(listed([SMALL, DB], 'value').replace('\n', '\r\n'))
        rows = self.rows('flavor', 'check', first, '2x7742', second, 'vcpus=3')
        self.assertEqual(
            [
                ('db 8', 'ccx', 8),
                ('m1.small', 'shared', 0),
                ('plain.3', 'shared', 0),
            ],
            [(r['flavor'], r['pinning'], r['used']) for r in rows],
        )

    def test_faulty_flavors_are_rows_and_a_finding(self):
        clash = inventory.Flavor('clash', 2, 64, {'hw:l3_pinning': 'ccx'})
        path = self.file(listed([clash, DB], 'csv'))
        argv = 'flavor', 'check', path, 'vcpus=0', '2x7742'
        self.assertEqual(
            ['bad-flavor', None, 'bad-flavor'],
            [row['code'] for row in self.rows(*argv, status=1)],
        )
        self.assertIn(
            'clash:\n  - hw:l3_pinning needs', self.text(*argv, status=1)
        )

    def test_nothing_to_review_is_one_error(self):
        path = self.file(listed([SMALL, DB], 'table', long=False))
        said = self.assert_fails(
            'm1.small, db 8: its', 'flavor', 'check', path
        )
        self.assertEqual(1, said.count('--long'))
        self.assert_fails('not a flavor', 'flavor', 'check', self.file(''))

    def test_a_bare_metal_flavor_is_named_and_is_no_fault(self):
        metal = (
            'name=metal,vcpus=64,resources:VCPU=0,resources:MEMORY_MB=0,'
            'resources:DISK_GB=0,resources:CUSTOM_GOLD=1'
        )
        for more in [], ['vcpus=2']:
            argv = 'flavor', 'check', metal, *more, '1x7313'
            self.assertIn('it is a bare-metal flavor', self.text(*argv))
            row = self.rows(*argv)[0]
            self.assertEqual(('bare-metal', 0), (row['code'], row['guests']))
        virtual = 'vcpus=2,resources:CUSTOM_GOLD=1'
        [row] = self.rows('flavor', 'check', virtual, '1x7313')
        self.assertTrue(row['fits'])

    def test_an_image_property_does_what_its_extra_spec_does(self):
        stored = pathlib.Path(__file__).with_name('snapshot-version-1.json')

        names = 'guests', 'cells', 'shape', 'reason', 'host_huge_pages_gib'
        columns = [f'-c{name}' for name in names]

        def answers(specs, properties):
            flavor = shell.flavor(8, 'core', *specs)
            image = [f'--image-property={each}' for each in properties]
            return [
                json.loads(self.cli(*argv, *image, '-f=json').out)
                for argv in (
                    ('flavor', 'check', flavor, '2x7742', *columns),
                    ('capacity', '--snapshot', stored, '--flavor', flavor),
                )
            ]

        cells = 'numa_cpus.0=0-1', 'numa_cpus.1=2-7'
        memory = 'numa_mem.0=1024', 'numa_mem.1=7168'
        for needed, items in (
            ([], ['hw:numa_nodes=2']),
            ([], [f'hw:{k}' for k in ('numa_nodes=2', *cells, *memory)]),
            (['hw:mem_page_size=any'], ['hw:mem_page_size=2MB']),
            (
                ['hw:mem_encryption=true'],
                ['hw:mem_encryption_model=amd-sev-snp'],
            ),
            ([], ['trait:CUSTOM_EPYC_MILAN=required']),
        ):
            properties = [each.replace('hw:', 'hw_') for each in items]
            by_image = answers(needed, properties)
            specs = dict(each.split('=') for each in (*needed, *items))
            by_flavor = answers(map('='.join, specs.items()), [])
            self.assertEqual(by_flavor, by_image, items)
            self.assertNotEqual(answers(needed, []), by_image, items)
        self.assert_fails(
            'hw_numa_nodes',
            *('flavor', 'check', shell.flavor(8, 'ccx', 'hw:numa_nodes=2')),
            '--image-property=hw_numa_nodes=2',
        )

    def test_input_past_a_limit_is_refused(self):
        start = 'name: a\nvcpus: 1\nram: 64\n'
        for cause, text in (
            ('aliases', f'{start}disk: &a [1]\nswap: [*a, *a]\n'),
            ('64 KiB', f'{start}description: {"x" * 70_000}\n'),
            ('100000 lines', '\n' * 200_000),
            ('4 MiB', ' ' * (5 << 20)),
            ('5000 flavors', json.dumps([{'vcpus': 1}] * 5001)),
        ):
            self.assert_fails(cause, 'flavor', 'check', self.file(text))

    def test_other_commands(self):
        twin = inventory.Flavor('twin', 8, 1024, SPECS)
        path = self.file(listed([DB, twin], 'yaml'))
        rows = self.rows('plan', '2x7742', '--flavor', path)
        self.assertEqual(['db 8', 'twin'], [row['flavor'] for row in rows])
        stored = pathlib.Path(__file__).with_name('snapshot-version-1.json')
        self.assertIn(
            'twin',
            self.text('capacity', '--snapshot', stored, '--flavor', path),
        )
        outcome = self.cli('explain', path, '--snapshot', stored)
        self.assertEqual(2, outcome.status)
        self.assertIn('has 2 flavors', outcome.err)
        typo = shell.flavor(8, 'ccx', 'hw:numa_node=2')
        outcome = self.cli('plan', '2x7742', '--flavor', typo)
        self.assertIn('did you mean hw:numa_nodes', outcome.err)

    def test_the_kept_cases(self):
        for name in 'flavor-string-properties', 'flavor-list-long':
            path = self.file(shared.read(self, f'../cases/{name}.json'))
            [row] = self.rows('flavor', 'check', path, '2x7742')
            self.assertEqual([8, 0], [row['used'], row['fenced']])
