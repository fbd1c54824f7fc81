# SPDX-License-Identifier: Apache-2.0
from unittest import mock

from lxml import etree
from nova.virt.libvirt import config

from nova_epyc.core.guest import cpu_model
from nova_epyc.testing import hypervisor
from nova_epyc.testing import libvirt_rules
from nova_epyc.testing import machine
from nova_epyc.toolkit.readers import parts
from tests import shared
from tests.functional import base
from tests.unit.cli import shell

TOPOEXT = {'topoext': 'require'}


def requiring_topoext(model):
    """Start guests as the first release did."""
    cpu = cpu_model.GuestCpu('custom', model, TOPOEXT)
    return mock.patch.object(cpu_model, 'choose', return_value=cpu)


def libvirt_9():
    """Start hosts with the libvirt whose schema assert_valid_xml reads."""
    return mock.patch.object(
        hypervisor.Hypervisor, 'getLibVersion', return_value=9_000_000
    )


def attributes(root, path):
    return [dict(each.attrib) for each in root.iterfind(path)]


class CpuModelTest(base.TestCase):
    def cpu(self, specs):
        server = self.active(self.flavor(2, specs))
        domain, record = self.domain(server), self.instance(server).vcpu_model
        mode = domain.root.find('cpu').get('mode')
        model = domain.root.findtext('cpu/model')
        self.assertEqual(
            (mode, model, domain.features),
            (
                record.mode,
                record.model,
                {each.name: each.policy for each in record.features},
            ),
        )
        return mode, model, domain.features

    def test_a_real_milan_that_calls_its_own_model_unusable(self):
        real = shared.read(self, 'domcaps-milan-sev.xml')
        self.add_host('milan', base.milan().but(domain_capabilities=real))
        self.assertEqual(
            ('custom', 'EPYC-Milan', {'erms': 'disable', 'fsrm': 'disable'}),
            self.cpu(base.l3('ccx', epyc_cpu_model='EPYC-Milan')),
        )

    def test_turin_starts_in_every_mode(self):
        turin = parts.synthetic(parts.Part('turin', 2, 8), sockets=1)
        self.add_host('turin', machine.of_host(turin))
        self.flags(max_attempts=1, group='scheduler')
        for model in 'EPYC-Turin', 'EPYC-Milan-v2':
            with requiring_topoext(model):
                self.assertIn(
                    'does not provide required features: topoext',
                    self.refused(self.flavor(2, base.l3('core'))),
                )
            self.flags(cpu_mode='custom', cpu_models=[model], group='libvirt')
            self.assertEqual(('custom', model, {}), self.cpu(base.l3('core')))

        self.flags(cpu_mode='host-model', cpu_models=[], group='libvirt')
        self.assertEqual(('host-model', None, {}), self.cpu(base.l3('core')))
        self.flags(
            cpu_mode='host-passthrough',
            cpu_model_extra_flags=['topoext'],
            group='libvirt',
        )
        self.assertEqual(
            ('custom', 'EPYC-Turin', {'svm': 'require'}),
            self.cpu(base.l3('core', epyc_cpu_model='EPYC-Turin')),
        )
        _, model, features = self.cpu(base.l3('core'))
        self.assertEqual(
            ('EPYC-Turin', None), (model, features.get('topoext'))
        )

    def test_replacing_passthrough_takes_nothing(self):
        real = shared.read(self, 'domcaps-milan-sev.xml')
        with libvirt_9():
            self.add_host('milan', base.milan().but(domain_capabilities=real))
        self.flags(cpu_mode='host-passthrough', group='libvirt')
        mode, model, features = self.cpu(base.l3('ccx'))
        self.assertEqual(('custom', 'EPYC-Milan'), (mode, model))
        names = 'svm', 'vaes', 'fsrm', 'invtsc', 'topoext', 'mds-no'
        self.assertEqual(
            ['require', 'require', 'disable', None, None, None],
            [features.get(name) for name in names],
        )
        server = self.active(self.flavor(2, base.l3('ccx')))
        for path in (
            'cpu/maxphysaddr[@mode="passthrough"]',
            'features/pmu[@state="on"]',
        ):
            self.assertTrue(self.domain(server).has(path), path)
        self.assert_valid_xml(self.xml(server))

        own = self.active(self.flavor(2, base.l3('ccx', pmu='false')))
        states = self.domain(own).root.iterfind('features/pmu')
        self.assertEqual(['off'], [each.get('state') for each in states])

    def test_a_models_address_width_is_the_same_on_every_generation(self):
        self.flags(cpu_mode='host-passthrough', group='libvirt')
        genoa = parts.synthetic(parts.Part('genoa', 2, 8), sockets=1)
        self.add_host('milan', base.milan())
        self.add_host('genoa', machine.of_host(genoa))
        with libvirt_9():
            self.add_host('old', machine.of_host(genoa))
        limited = {'mode': 'passthrough', 'limit': '48'}
        for host, model, width in (
            ('milan', 'auto', limited),
            ('genoa', 'auto', {'mode': 'passthrough'}),
            ('genoa', 'EPYC-Milan', limited),
            ('old', 'EPYC-Milan', {'mode': 'emulate', 'bits': '43'}),
        ):
            flavor = self.flavor(2, base.l3('core', epyc_cpu_model=model))
            server = self.active(flavor, host=host)
            self.assertEqual(
                [width],
                attributes(self.domain(server).root, 'cpu/maxphysaddr'),
                (host, model),
            )
        self.assert_valid_xml(self.xml(server))

    def test_floating_vcpus_keep_paravirtual_waits(self):
        with libvirt_9():
            self.add_host('milan', base.milan())
        auto = {'hw:epyc_cpu_model': 'auto'}
        mixed = base.l3('ccx', cpu_policy='mixed', cpu_dedicated_mask='1')
        hidden = auto | {'hw:hide_hypervisor_id': 'true'}
        waits = ['pvspinlock', 'poll-control']
        for mode, specs, turned_on in (
            ('host-model', {'hw:epyc_cpu_model': 'EPYC-Rome'}, []),
            ('host-passthrough', base.l3('ccx'), []),
            ('host-passthrough', hidden, ['hidden']),
            ('host-passthrough', mixed, waits),
            ('host-passthrough', auto, waits),
        ):
            self.flags(cpu_mode=mode, group='libvirt')
            server = self.active(self.flavor(2, specs))
            found = etree.XML(self.xml(server)).xpath(
                '(features/pvspinlock | features/kvm/*)[@state="on"]'
            )
            self.assertEqual(turned_on, [each.tag for each in found], specs)
        self.assert_valid_xml(self.xml(server))

    def test_a_model_without_dies_is_shown_sockets(self):
        self.flags(cpu_mode='custom', cpu_models=['Nehalem'], group='libvirt')
        self.add_host('a', base.rome())
        self.add_host('b', base.rome())
        server = self.active(self.flavor(16, base.l3('ccx')))
        self.assertEqual({}, self.domain(server).features)
        self.assertEqual((2, 1, 4, 2), self.domain(server).shape)
        self.assertEqual('completed', self.live_migrate(server)[1])
        self.assertNotIn('cannot see its L3 domains', self.log)

        bounded = self.flavor(16, base.l3('ccx', cpu_max_sockets=1))
        self.assertEqual((1, 2, 4, 2), self.domain(self.active(bounded)).shape)
        self.assertIn('cannot see its L3 domains', self.log)
        self.assert_promises()

    def test_modes_and_values(self):
        self.add_host('milan', base.milan())
        self.assertEqual(('host-model', None, {}), self.cpu(base.l3('ccx')))
        self.assertEqual(
            ('custom', 'EPYC-Rome', {}),
            self.cpu({'hw:epyc_cpu_model': 'epyc-rome'}),
        )
        self.refused(self.flavor(2, {'hw:epyc_cpu_model': 'EPYC-Genoa'}))
        self.assertIn(
            'this host offers EPYC, EPYC-Milan, EPYC-Milan-v2,', self.log
        )

        self.flags(cpu_mode='host-passthrough', group='libvirt')
        self.assertEqual(
            ('host-passthrough', None, {}),
            self.cpu(base.l3('ccx', epyc_cpu_model='host')),
        )
        self.flags(
            cpu_mode='custom',
            cpu_models=['EPYC-Rome'],
            cpu_model_extra_flags=['-topoext'],
            group='libvirt',
        )
        self.assertEqual(
            ('custom', 'EPYC-Rome', {'topoext': 'disable'}),
            self.cpu(base.l3('ccx')),
        )

    def test_a_guest_with_arch_capabilities_moves_to_a_newer_qemu(self):
        self.flags(cpu_mode='host-passthrough', group='libvirt')
        names = 'arch-capabilities', 'mds-no'
        root = etree.Element('domainCapabilities')
        root.append(machine.domain_cpu_element(base.milan()))
        mode = root.find('cpu/mode[@name="host-model"]')
        for name in names:
            etree.SubElement(mode, 'feature', policy='disable', name=name)
        hiding = etree.tostring(root, encoding='unicode')
        self.add_host('old', base.milan())
        features = dict.fromkeys(names, 'require')
        cpu = cpu_model.GuestCpu('custom', 'EPYC-Rome', features)
        with mock.patch.object(cpu_model, 'choose', return_value=cpu):
            server = self.active(self.flavor(2, base.l3('ccx')))
        self.add_host('new', base.milan().but(domain_capabilities=hiding))
        # Only the comparison misses them. QEMU gives them to a guest whose
        # machine type is from before 10.1.
        with mock.patch.object(
            libvirt_rules, 'start_fault', return_value=None
        ):
            server, status = self.live_migrate(server)
        self.assertEqual(
            ('completed', features), (status, self.domain(server).features)
        )

    def test_guests_with_topoext_live_migrate(self):
        self.flags(cpu_mode='host-passthrough', group='libvirt')
        self.add_host('a', base.milan())
        self.add_host('b', base.milan())
        flavor = self.flavor(2, base.l3('ccx'))
        with requiring_topoext('EPYC-Milan'):
            named = self.active(flavor)
        self.flags(cpu_model_extra_flags=['topoext'], group='libvirt')
        kept = self.flavor(2, base.l3('ccx', epyc_cpu_model='host'))
        for server in named, self.active(kept):
            server, status = self.live_migrate(server)
            self.assertEqual(
                ('completed', TOPOEXT), (status, self.domain(server).features)
            )


class LargeGuestTest(shell.Mixin, base.TestCase):
    def as_planned(self, vcpus, specs, **properties):
        """Boot a guest, and check that ``plan --xml`` agrees about it."""
        server = self.active(
            self.flavor(vcpus, specs, 2 * base.GIB), self.image(**properties)
        )
        domain = self.domain(server)
        self.delete(server)
        keys = ','.join(f'{key}={value}' for key, value in specs.items())
        [row] = self.rows(
            *('plan', '2x9654', '--huge-pages=16'),
            f'--flavor=vcpus={vcpus},ram=2G,{keys}',
            *(f'--image-property={k}={v}' for k, v in properties.items()),
        )
        for path in (
            'devices/iommu/driver',
            'features/ioapic',
            'memoryBacking/locked',
            'memoryBacking/nosharepages',
        ):
            self.assertEqual(
                attributes(domain.root, path),
                attributes(etree.XML(row['xml']), path),
                path,
            )
        return domain

    def test_an_added_iommu_only_remaps_interrupts(self):
        self.add_host('genoa', machine.named('2x9654', kept=''))
        specs = base.l3('ccx', numa_nodes=2, l3_domains=20)
        off = 'devices/iommu/driver[@dma_translation="off"]'
        domain = self.as_planned(240, specs, hw_machine_type='q35')
        self.assertTrue(domain.has(off))
        asked = self.flavor(240, specs | {'hw:viommu_model': 'intel'})
        server = self.active(asked, self.image(hw_machine_type='q35'))
        self.assertTrue(self.domain(server).has('devices/iommu'))
        self.assertFalse(self.domain(server).has(off))

    def test_snp_needs_no_iommu_and_is_not_locked(self):
        if not hasattr(config, 'LibvirtConfigGuestSEVSNPLaunchSecurity'):
            self.skipTest('SEV-SNP needs Nova 34')
        self.flags(max_attempts=1, group='scheduler')
        genoa = machine.named('2x9654', kept='', huge_pages=16)
        self.add_host('snp', genoa.but(sev=('sev', 'sev-snp')))
        uefi = {
            'hw_machine_type': 'q35',
            'hw_firmware_type': 'uefi',
            'hw_firmware_stateless': 'true',
        }
        huge = base.l3('ccx', mem_page_size='1GB')
        for specs, locked in (
            ({'hw:sev': 'sev'}, True),
            ({'hw:sev': 'sev-snp'}, False),
            ({'hw:sev': 'sev-snp', 'hw:locked_memory': 'true'}, True),
        ):
            domain = self.as_planned(2, huge | specs, **uefi)
            self.assertEqual(locked, domain.has('memoryBacking/locked'), specs)
            self.assertTrue(domain.has('memoryBacking/nosharepages'))

        snp = base.l3(
            'ccx',
            numa_nodes=2,
            l3_domains=20,
            mem_encryption='true',
            mem_encryption_model='amd-sev-snp',
        )
        domain = self.as_planned(240, snp, **uefi)
        self.assertEqual((2, 10, 6, 2), domain.shape)
        self.assertTrue(domain.has('features/ioapic[@driver="qemu"]'))
        self.assertFalse(domain.has('devices/iommu'))
        hidden = snp | {'hw:hide_hypervisor_id': 'true'}
        domain = self.as_planned(240, hidden, **uefi)
        self.assertEqual((2, 30, 2, 2), domain.shape)
        self.assertFalse(domain.has('features/ioapic'))

    def test_apic_ids_past_255(self):
        with libvirt_9():
            self.add_host('genoa', machine.named('2x9654', kept=''))
        specs = base.l3('ccx', numa_nodes=2, l3_domains=24)
        flavor = self.flavor(240, specs)
        q35 = self.image(hw_machine_type='q35')

        virtio = self.flavor(240, specs | {'hw:viommu_model': 'virtio'})
        for server_flavor, image, why in (
            (flavor, None, 'machine_type=q35 because its APIC ids reach 441'),
            (virtio, q35, 'hw:viommu_model=intel'),
        ):
            server = self.active(server_flavor, image)
            self.assertEqual((2, 60, 1, 2), self.domain(server).shape)
            self.assertRegex(self.log, f'plainer CPU topology.*{why}')
            self.delete(server)

        server = self.active(flavor, q35)
        domain = self.domain(server)
        self.assertEqual((2, 12, 5, 2), domain.shape)
        for path in (
            'devices/iommu[@model="intel"]/driver[@intremap="on"][@eim="on"]',
            'devices/iommu/driver[@aw_bits="48"]',
            'features/ioapic[@driver="qemu"]',
        ):
            self.assertTrue(domain.has(path), path)
        self.assert_promises()
        self.assert_valid_xml(self.xml(server))

    def test_an_iommu_cannot_serve_encrypted_memory(self):
        self.flags(max_attempts=1, group='scheduler')
        self.add_host(
            'sev', machine.named('2x9654', kept='').but(sev=('sev',))
        )
        uefi = self.image(hw_machine_type='q35', hw_firmware_type='uefi')
        specs = base.l3('ccx', numa_nodes=2, l3_domains=24, sev='true')
        why = "cannot read an IOMMU's tables in encrypted memory"
        wide = specs | {'hw:l3_domains': 16}
        self.refused(self.flavor(256, wide), uefi)
        self.assertRegex(self.log, f'No host has room.*{why}')
        domain = self.domain(self.active(self.flavor(240, specs), uefi))
        self.assertEqual((2, 60, 1, 2), domain.shape)
        self.assertTrue(domain.has('launchSecurity'))
        self.assertFalse(domain.has('devices/iommu'))

    def test_memory_near_1_tib(self):
        self.flags(max_attempts=1, group='scheduler')
        self.add_host('big', base.rome(memory_gib=16384))
        # Nova has no validator for its own hw:maxphysaddr keys.
        self.api.microversion = '2.85'

        def bits(gib, **specs):
            flavor = self.flavor(2, base.l3('core', **specs), gib * base.GIB)
            found = self.domain(self.active(flavor)).root.find(
                'cpu/maxphysaddr'
            )
            return None if found is None else found.attrib

        self.assertIsNone(bits(900))
        self.assertEqual({'mode': 'emulate', 'bits': '42'}, bits(1010))
        self.assertEqual(
            {'mode': 'emulate', 'bits': '46'},
            bits(1010, maxphysaddr_mode='emulate', maxphysaddr_bits=46),
        )
        few = base.l3('core', maxphysaddr_mode='emulate', maxphysaddr_bits=40)
        self.assertIn(
            'hw:maxphysaddr_bits or hw_maxphysaddr_bits gives it 40',
            self.refused(self.flavor(2, few, 1010 * base.GIB)),
        )
