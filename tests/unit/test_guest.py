# SPDX-License-Identifier: Apache-2.0
import dataclasses
import itertools
import unittest

from nova_epyc import errors
from nova_epyc.core.flavor import nova_keys
from nova_epyc.core.guest import addressing
from nova_epyc.core.guest import cpu_model
from nova_epyc.core.guest import distances
from nova_epyc.core.guest import shapes
from nova_epyc.core.guest import view
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.guest.cpu_model import GuestCpu
from nova_epyc.core.guest.shapes import Shape
from nova_epyc.core.topology import builder
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from tests import shared

TOPOEXT = {'topoext': 'require'}
PASSTHROUGH = GuestCpu('host-passthrough')


def disabled(cpu):
    return {
        name for name, policy in cpu.features.items() if policy == 'disable'
    }


class CpuModelTest(unittest.TestCase):
    REAL = {
        'domcaps-epyc-ibpb-sev.xml': ('EPYC-IBPB', {'monitor'}),
        'domcaps-milan-sev.xml': ('EPYC-Milan', {'erms', 'fsrm'}),
        'domcaps-rome-nosev.xml': (
            'EPYC-Rome',
            {'clwb', 'umip', 'rdpid', 'wbnoinvd', 'amd-stibp'},
        ),
    }

    def host(self, name):
        return cpu_model.read(shared.read(self, name))

    def test_real_hosts_in_every_mode(self):
        for name, (own, missing) in self.REAL.items():
            host = self.host(name)
            cpu = cpu_model.choose('auto', PASSTHROUGH, host)
            self.assertEqual(
                ('custom', own, missing), (cpu.mode, cpu.model, disabled(cpu))
            )
            self.assertEqual('require', cpu.features['svm'])
            self.assertEqual('require', cpu.features['virt-ssbd'])
            self.assertIn('arch-capabilities', host.features)
            self.assertEqual(
                [],
                [
                    name
                    for name in cpu.features
                    if name in ('invtsc', 'topoext', 'arch-capabilities')
                    or name.endswith(('-no', '-vmentry'))
                ],
            )
            for configured in (
                GuestCpu('host-model'),
                GuestCpu('custom', 'EPYC-Milan-v2'),
                GuestCpu('custom', 'Nehalem'),
            ):
                for wanted in 'auto', 'host':
                    self.assertEqual(
                        configured, cpu_model.choose(wanted, configured, host)
                    )

    def test_a_host_without_nested_virtualisation(self):
        host = cpu_model.HostCpu('AMD', 'EPYC-Rome', {'svm': 'disable'})
        cpu = cpu_model.choose('auto', PASSTHROUGH, host)
        self.assertEqual({'svm': 'disable'}, cpu.features)

    def test_passthrough_stays_where_no_model_can_stand_in(self):
        for host in (
            cpu_model.HostCpu('AMD', 'Opteron_G5'),
            cpu_model.HostCpu('AMD', 'EPYC-Rome', sets_address_width=False),
        ):
            self.assertEqual(
                GuestCpu('host-passthrough', None, TOPOEXT),
                cpu_model.choose('auto', PASSTHROUGH, host),
            )

    def test_where_linux_sees_dies(self):
        rome = cpu_model.HostCpu('AMD', 'EPYC-Rome')
        opteron = cpu_model.HostCpu('AMD', 'Opteron_G5')
        intel = cpu_model.HostCpu('Intel', 'Icelake-Server')
        for cpu, host, shown in (
            (GuestCpu('host-model'), rome, True),
            (GuestCpu('host-model'), opteron, False),
            (GuestCpu('host-model'), intel, True),
            (GuestCpu('custom', 'EPYC-Rome-v4'), rome, True),
            (GuestCpu('custom', 'EPYC', {'topoext': 'disable'}), rome, False),
            (GuestCpu('custom', 'Nehalem', TOPOEXT), rome, False),
            (GuestCpu('host-passthrough', None, TOPOEXT), rome, True),
            (PASSTHROUGH, rome, False),
            (GuestCpu(None), rome, False),
        ):
            self.assertEqual(shown, cpu_model.shows_dies(cpu, host), cpu)

    def test_the_operators_flags_win(self):
        flags = {'topoext': 'disable', 'vaes': 'disable', 'invtsc': 'require'}
        cpu = cpu_model.choose(
            'auto',
            GuestCpu('host-passthrough', None, flags),
            self.host('domcaps-milan-sev.xml'),
        )
        self.assertEqual(flags, {name: cpu.features[name] for name in flags})

    def test_named_models(self):
        milan = self.host('domcaps-milan-sev.xml')
        cpu = cpu_model.choose('epyc-milan', PASSTHROUGH, milan)
        self.assertEqual(
            ('EPYC-Milan', {'erms', 'fsrm'}), (cpu.model, disabled(cpu))
        )
        self.assertEqual(
            GuestCpu('custom', 'EPYC-Rome'),
            cpu_model.choose('epyc-rome', GuestCpu('host-model'), milan),
        )
        with self.assertRaisesRegex(errors.GuestError, 'offers.*EPYC-Rome$'):
            cpu_model.choose(
                'epyc-milan', PASSTHROUGH, self.host('domcaps-rome-nosev.xml')
            )

    def test_a_rome_that_libvirt_calls_plain_epyc(self):
        host = self.host('domcaps-epyc-ibpb-sev.xml')
        rome = generations.BY_NAME['rome']
        cpu = cpu_model.choose('auto', PASSTHROUGH, host, rome)
        self.assertEqual('EPYC-Rome', cpu.model)
        lacking = {'monitor', 'amd-stibp', 'clwb', 'rdpid', 'umip', 'wbnoinvd'}
        self.assertEqual(lacking, disabled(cpu))
        self.assertEqual(
            ['EPYC-Rome', 'EPYC-IBPB'],
            [
                cpu_model.seen_model(GuestCpu(mode), host, rome)
                for mode in ('host-passthrough', 'host-model')
            ],
        )

        nested = {'npt', 'nrip-save'}
        features = {k: v for k, v in host.features.items() if k not in nested}
        unnested = dataclasses.replace(host, features=features)
        cpu = cpu_model.choose('epyc-rome', PASSTHROUGH, unnested, rome)
        self.assertEqual(lacking | nested, disabled(cpu))

    def test_other_vendors_and_mode_none_are_left_alone(self):
        intel = cpu_model.HostCpu('Intel', 'Icelake-Server')
        amd = cpu_model.HostCpu('AMD', 'EPYC-Rome')
        for configured, host in ((PASSTHROUGH, intel), (GuestCpu(None), amd)):
            self.assertEqual(
                configured, cpu_model.choose('auto', configured, host)
            )

    def test_plain_epyc_hides_small_dies(self):
        for name, shown, hidden in (
            ('EPYC-IBPB', Shape(1, 5, 1, 2), True),
            ('EPYC', Shape(1, 2, 4, 1), True),
            ('EPYC', Shape(1, 2, 3, 2), False),
            ('EPYC', Shape(1, 1, 1, 2), False),
            ('EPYC-Rome', Shape(1, 5, 1, 2), False),
        ):
            self.assertEqual(hidden, cpu_model.hides_dies(name, shown))


class AddressWidthTest(unittest.TestCase):
    def test_a_named_model_where_libvirt_has_no_limit(self):
        for gib, host_bits, own, expected in (
            (4, 48, None, ('emulate', 43, None)),
            (4, None, None, ('emulate', 43, None)),
            (8192, 46, None, ('emulate', 44, None)),
            (4, 40, None, ('passthrough', None, None)),
            (4, 48, view.AddressWidth('emulate', 46), ('emulate', 46, None)),
        ):
            host = cpu_model.HostCpu(
                'AMD',
                'EPYC-Milan',
                usable={'EPYC-Rome': True},
                limits_address_width=False,
                address_bits=host_bits,
            )
            specs = {'hw:epyc_cpu_model': 'EPYC-Rome'}
            shown = view.tuned(
                view.GuestView(
                    PASSTHROUGH, Shape(2, 1, 1, 1), 'q35', address_width=own
                ),
                hostmap.HostMap(None),
                host,
                nova_keys.parse(2, gib * 1024, specs),
                Assignment(),
            )
            self.assertEqual(expected, shown.address_width, (gib, host_bits))


class ShapeTest(unittest.TestCase):
    def test_no_socket_spans_cells_where_there_is_a_choice(self):
        for vcpus, cells, key, value in itertools.product(
            (8, 24, 32),
            (1, 2, 4),
            ('sockets', 'cores', 'max_sockets', 'max_cores'),
            (1, 2, 4, 6, 8, 12, 16, 32),
        ):
            allowed = [
                sockets
                for sockets, threads in itertools.product(range(1, 33), (1, 2))
                if vcpus % (sockets * threads) == 0
                and {
                    'sockets': sockets == value,
                    'cores': vcpus // sockets // threads == value,
                    'max_sockets': sockets <= value,
                    'max_cores': vcpus // sockets // threads <= value,
                }[key]
            ]
            if not allowed:
                continue
            specs = {
                'hw:cpu_policy': 'dedicated',
                'hw:l3_pinning': 'ccx',
                'hw:numa_nodes': str(cells),
                f'hw:cpu_{key}': str(value),
            }
            request = nova_keys.parse(vcpus, 1024, specs)
            chosen = shapes.choose(request, 2, 2)
            no_choice = all(sockets % cells for sockets in allowed)
            self.assertEqual(
                (no_choice, no_choice),
                (
                    chosen.sockets % cells != 0,
                    shapes.spans_cells(request, chosen),
                ),
                (vcpus, specs),
            )


class AddressingTest(unittest.TestCase):
    def test_apic_ids(self):
        for shown, highest, needs in (
            (Shape(2, 15, 4, 2), 247, False),
            (Shape(2, 12, 5, 2), 441, True),
            (Shape(2, 16, 4, 2), 255, True),
            (Shape(255, 1, 1, 1), 254, False),
        ):
            self.assertEqual(highest, addressing.highest_apic_id(shown))
            self.assertEqual(needs, addressing.needs_x2apic(shown))

    def test_extended_ids_serve_up_to_255_encrypted_vcpus(self):
        for shown, extended, refused in (
            (Shape(2, 12, 5, 2), True, False),
            (Shape(2, 12, 5, 2), False, True),
            (Shape(2, 16, 4, 2), True, True),
        ):
            fault = addressing.encryption_fault(shown, extended_ids=extended)
            self.assertEqual(refused, bool(fault), (shown, extended))

    def test_address_bits(self):
        for gib, machine_type, bits in (
            (977, 'pc-q35-8.2', 40),
            (978, 'q35', 41),
            (1008, 'pc', 40),
            (1009, 'pc', 41),
            (2048, 'q35', 42),
        ):
            self.assertEqual(
                bits, addressing.address_bits(gib * 1024, machine_type)
            )


class DistancesTest(unittest.TestCase):
    def test_10_is_on_the_diagonal_alone(self):
        host = builder.build(
            [builder.Cpu(n, 0, n, 0) for n in range(3)],
            [],
            [
                model.Node(0, distances={0: 11, 1: 10}),
                model.Node(1, distances={0: 300, 1: 10}),
            ],
        )
        self.assertEqual(((10, 255), (11, 10)), distances.table(host, [1, 0]))
        self.assertIsNone(distances.table(host, [0, 2]))
