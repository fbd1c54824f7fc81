# SPDX-License-Identifier: Apache-2.0
"""What ``flavor check`` says of a flavor, and whether its advice works."""

import itertools
import re
import unittest

from nova import exception
from nova import objects
from nova.virt import hardware

from nova_epyc.toolkit.advice import tuning_xml
from nova_epyc.toolkit.cloud import inventory
from tests.unit.cli import samples
from tests.unit.cli import shell

WINDOWS = '--image-property=os_type=windows'
PLAIN = 'vcpus={},hw:cpu_policy=dedicated'


class ReviewTest(shell.Mixin, unittest.TestCase):
    def row(self, flavor, *argv, status=0):
        argv = argv if argv and str(argv[0])[0] != '-' else ('2x7742', *argv)
        [row] = self.rows('flavor', 'check', flavor, *argv, status=status)
        return row

    def advice(self, *argv, status=0):
        return '\n'.join(self.row(*argv, status=status)['advice'])

    def test_traits_and_sev_by_generation(self):
        fleet = '1x7601', '1x7742', '1x7763', '1x9654:nps4'
        for spec, fits in (
            ('trait:CUSTOM_EPYC_MILAN=required', '--y-'),
            ('trait:CUSTOM_EPYC_MILAN=forbidden', 'yy-y'),
            ('trait:CUSTOM_EPYC_NPS4=required', 'y--y'),
            ('hw:sev=sev', 'yyyy'),
            ('hw:sev=sev-es', '-yyy'),
            ('hw:sev=sev-snp', '--yy'),
        ):
            flavor = shell.flavor(8, 'ccx', spec)
            rows = self.rows('flavor', 'check', flavor, *fleet)
            self.assertEqual(fits, ''.join('-y'[r['fits']] for r in rows))
            self.assertNotIn('trait', str([r['assumed'] for r in rows]))

    def test_latency_and_device_keys_that_fall_short(self):
        io_thread = 'hw:epyc_io_thread=true'
        isolate = 'hw:emulator_threads_policy=isolate'
        q35 = '--image-property=hw_machine_type=q35'
        hidden = '--image-property=img_hide_hypervisor_id=true'

        def advice(vcpus, specs, *image):
            return self.advice(shell.flavor(vcpus, 'ccx', *specs), *image)

        for said, short, mended in (
            ('no fence', (8, [io_thread]), (6, [io_thread])),
            (isolate, (8, [io_thread]), (8, [io_thread, isolate])),
            ('cost the same', (6, []), (6, [io_thread])),
            (
                'needs hw_machine_type=q35',
                (8, ['hw:epyc_device_nodes=true']),
                (8, ['hw:epyc_device_nodes=true'], q35),
            ),
            (
                'cannot see KVM',
                (8, ['hw:epyc_low_latency=true'], hidden),
                (8, ['hw:epyc_low_latency=true']),
            ),
        ):
            self.assertIn(said, advice(*short))
            self.assertNotIn(said, advice(*mended))

    def test_what_cannot_be_judged_is_said(self):
        for spec, said in (
            ('trait:HW_CPU_X86_AVX512F=required', 'trait HW_CPU_X86_AVX512F'),
            ('trait:CUSTOM_SLOW=forbidden', 'trait CUSTOM_SLOW'),
            ('resources:VGPU=1', 'resource VGPU'),
            ('pci_passthrough:alias=gpu:1', 'pci_passthrough:alias'),
        ):
            flavor = shell.flavor(8, 'ccx', spec)
            for argv in (
                ('flavor', 'check', flavor),
                ('plan', '--flavor', flavor),
            ):
                text = self.text(*argv, '2x7742')
                self.assertIn(f'{said} cannot be judged', text)

    def test_a_source_that_names_no_generation(self):
        path = self.file(samples.lscpu_e())
        flavor = shell.flavor(4, 'ccd', 'trait:CUSTOM_EPYC_ROME=required')
        for argv in ('flavor', 'check', flavor), ('plan', '--flavor', flavor):
            text = ' '.join(self.text(*argv, path).split())
            self.assertEqual(1, text.count('CCDs are assumed'))
            self.assertIn('give --generation', text)
            self.assertIn('CUSTOM_EPYC_ROME cannot be judged', text)
        row = self.row(flavor, path, '--generation=rome')
        self.assertEqual([], row['assumed'])
        self.assertGreater(row['fenced'], self.row(flavor, path)['fenced'])

    def test_the_image_of_an_encrypted_guest(self):
        flavor = shell.flavor(8, 'ccx', 'hw:sev=sev-snp')
        [lacking] = re.findall('needs (.*)', self.advice(flavor, '2x7763'))
        options = [f'--image-property={each}' for each in lacking.split(', ')]
        self.assertEqual(3, len(options))
        self.assertNotIn('needs', self.advice(flavor, '2x7763', *options))

    def test_windows(self):
        sockets = shell.flavor(32, 'ccx', 'hw:l3_topology=sockets')
        for flavor, option, most in (
            (sockets, WINDOWS, 2),
            (sockets, '--windows=home', 1),
            (sockets, '--windows=workstation', None),
            (sockets, '--image-property=os_type=linux', None),
            (shell.flavor(32), WINDOWS, None),
            ('vcpus=4', WINDOWS, 2),
            (PLAIN.format(96), '--windows=server', 64),
        ):
            remedies = re.findall(
                r'hw:cpu_max\S+', self.advice(flavor, option)
            )
            if not most:
                self.assertEqual([], remedies)
                continue
            self.assertEqual([f'hw:cpu_max_sockets={most}'], remedies)
            shape = self.row(f'{flavor},{remedies[0]}', option)['shape']
            self.assertLessEqual(int(shape.split('x')[0]), most)
        self.assertIn(
            'change the CPU topology keys',
            self.advice(shell.flavor(8, 'ccx', 'hw:cpu_sockets=4'), WINDOWS),
        )

    def test_every_size_that_is_advised_is_better(self):
        tried = 0
        for level, more, vcpus, host in itertools.product(
            ('auto', 'ccx', 'ccd'),
            ((), ('hw:emulator_threads_policy=isolate',)),
            (1, 6, 10),
            ('1x7402', '1x7763'),
        ):
            row = self.row(shell.flavor(vcpus, level, *more), host)
            advice = '\n'.join(row['advice'])
            sizes = r'(\d+)(?= or \d| vCPUs (?:cost|would)|, which)'
            for size in re.findall(sizes, advice):
                other = self.row(shell.flavor(size, level, *more), host)
                self.assertLess(other['fenced'], row['fenced'] or 1)
                tried += 1
        self.assertGreater(tried, 30)

    def test_a_floating_vcpu_fills_no_fence(self):
        flavor = (
            'vcpus=4,hw:cpu_policy=mixed,hw:cpu_dedicated_mask=0-1,'
            'hw:emulator_threads_policy=isolate,hw:l3_pinning=auto'
        )
        self.assertEqual(1, self.row(flavor)['fenced'])
        self.assertNotIn('vCPUs', self.advice(flavor))

    def test_sizes_that_fill_whole_units_under_auto(self):
        for vcpus, host, sizes in (
            (10, '2x7742', ['8 or 16']),
            (10, '2x7763', ['16']),
            (10, '2x7402', ['6 or 12']),
            (24, '2x7742', []),
        ):
            advice = self.advice(shell.flavor(vcpus, 'auto'), host)
            self.assertEqual(sizes, re.findall('; (.*) vCPUs would', advice))

    def test_thread_is_advised_only_where_no_promise_is_lost(self):
        for flavor, status, advised in (
            (shell.flavor(1, 'auto'), 0, True),
            (shell.flavor(3, 'core', 'hw:l3_max_fenced=0'), 1, True),
            (PLAIN.format(3), 0, True),
            (PLAIN.format(4), 0, False),
            (shell.flavor(2, 'auto'), 0, False),
            (shell.flavor(3, 'ccx'), 0, False),
            (shell.flavor(4, 'core', 'hw:cpu_threads=1'), 0, False),
        ):
            advice = self.advice(flavor, status=status)
            self.assertEqual(advised, '=thread' in advice, flavor)

    def test_a_shared_guest_is_no_larger_than_its_host(self):
        self.assertEqual(4, self.row('vcpus=64,ram=1G', '2x9175F')['guests'])
        row = self.row('vcpus=65,ram=1G', '2x9175F', status=1)
        self.assertIn('64 at most', row['reason'])

    def test_a_note_on_most_flavors_names_the_others(self):
        flavors = [shell.flavor(8 * n) for n in range(1, 6)]
        text = self.text('flavor', 'check', *flavors, 'vcpus=1', '2x7742')
        self.assertIn('All flavors except plain.1:\n  - set hw:mem_page', text)

    def test_cells(self):
        big = shell.flavor(64, 'auto', 'ram=32G')
        advice = self.advice(big, '2x9654:nps4', status=1)
        self.assertIn('hw:numa_max_nodes=2', advice)
        flavor = f'{big},hw:numa_max_nodes=2'
        for host, cells in ('2x9654:nps4', 2), ('2x7742', 1):
            self.assertEqual(cells, self.row(flavor, host)['cells'])
            argv = 'plan', host, '--flavor', flavor
            self.assertEqual(cells, self.rows(*argv)[0]['cells'])
            self.assertIn(f'{cells} NUMA cell', self.text(*argv))
        for nodes, status in (2, 0), (4, 1):
            advice = self.advice(f'{big},hw:numa_nodes={nodes}', status=status)
            self.assertIn(f'hw:numa_max_nodes={nodes} in place of', advice)

    def test_memory_is_stated_and_marked_where_it_is_the_limit(self):
        flavor = shell.flavor(16, 'ccd', 'ram=64G')
        for options, gib, guests in (
            ([], 256, 4),
            (['--memory=2048'], 2048, 14),
        ):
            row = self.row(flavor, *options)
            self.assertEqual(
                [gib, guests, gib == 256],
                [
                    row[k]
                    for k in ('host_memory_gib', 'guests', 'memory_bound')
                ],
            )
            text = self.text('flavor', 'check', flavor, '2x7742', *options)
            self.assertIn(f'{gib} GiB of memory', text)

    def test_flavors_do_not_change_each_other_and_share_notes(self):
        flavors = (
            shell.flavor(8, 'ccx', 'hw:mem_page_size=1GB'),
            shell.flavor(8, 'ccx', 'hw:mem_page_size=2MB'),
            shell.flavor(16, 'auto'),
            shell.flavor(32, 'auto'),
            'vcpus=64',
        )
        rows = self.rows('flavor', 'check', *flavors, '2x7742')
        self.assertEqual(
            [self.row(each)['guests'] for each in flavors],
            [row['guests'] for row in rows],
        )
        self.assertEqual('ccx.8 (2)', rows[1]['flavor'])
        text = self.text('flavor', 'check', *flavors)
        notes = re.findall(r'^  - .*(?:\n    .*)*', text, re.MULTILINE)
        self.assertGreater(len(notes), 2)
        self.assertCountEqual(set(notes), notes)


class StockShapeTest(unittest.TestCase):
    def test_it_is_novas(self):
        objects.register_all()
        image = objects.ImageMeta.from_dict({})
        hints = 'sockets=2 sockets=3 cores=4 threads=2 threads=1'.split()  # noqa: SIM905
        hints += 'max_sockets=2', 'max_cores=2', 'max_threads=1'
        for vcpus, count in itertools.product((1, 6, 16), range(4)):
            for chosen in itertools.combinations(hints, count):
                specs = dict(f'hw:cpu_{each}'.split('=') for each in chosen)
                flavor = objects.Flavor(vcpus=vcpus, extra_specs=specs)
                try:
                    best = hardware.get_best_cpu_topology(flavor, image)
                    expected = best.sockets, 1, best.cores, best.threads
                except exception.NovaException:
                    expected = None
                ours = inventory.Flavor('f', vcpus, 64, specs)
                self.assertEqual(
                    expected, tuning_xml.stock_shape(ours, ()), (vcpus, specs)
                )
