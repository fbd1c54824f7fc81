# SPDX-License-Identifier: Apache-2.0
import re

from nova.tests.functional.api import client

from nova_epyc.seams import encryption
from nova_epyc.testing import machine
from tests.functional import base

KERNELS = {
    'sev': ('sev',),
    'sev-es': ('sev', 'sev-es'),
    'sev-snp': ('sev', 'sev-es', 'sev-snp'),
}


class SevTest(base.TestCase):
    def setUp(self):
        super().setUp()
        self.uefi = self.image(
            hw_firmware_type='uefi',
            hw_machine_type='q35',
            hw_firmware_stateless='true',
        )

    def launch_security(self, server):
        found = re.search(
            '(?s)<launchSecurity.*</launchSecurity>', self.xml(server)
        )
        return found and found[0]

    def slots(self, server):
        allocations = self._get_allocations_by_server_uuid(server['id'])
        return {
            provider: held['resources']['MEM_ENCRYPTION_CONTEXT']
            for provider, held in allocations.items()
            if 'MEM_ENCRYPTION_CONTEXT' in held['resources']
        }

    def check_model(self, model):
        if f'amd-{model}' not in encryption.supported_models():
            text = self.rejected(400, self.flavor, 2, {'hw:sev': model})
            self.assertIn(f'hw:sev={model} is not supported by Nova', text)
            return
        self.add_host('sev', base.milan().but(sev=KERNELS[model]))
        self.add_host('plain', base.milan())
        own = {'hw:mem_encryption': 'true'}
        if model != 'sev':
            own['hw:mem_encryption_model'] = f'amd-{model}'
        nova = self.active(self.flavor(2, own), self.uefi)
        self.assertIsNotNone(self.launch_security(nova))
        self.assertEqual([1], list(self.slots(nova).values()))

        alone = self.flavor(2, {'hw:sev': model})
        pinned = self.flavor(2, base.l3('ccx', sev=model.upper()))
        resized = self.active(self.flavor(2, {}), self.uefi, host='plain')
        self.assertIsNone(self.launch_security(resized))
        self.finish_resize(self.resize(resized, pinned), 'confirmResize')
        for server in (
            self.active(alone, self.uefi),
            self.active(pinned, self.uefi),
            resized,
        ):
            self.assertEqual(
                self.launch_security(nova), self.launch_security(server)
            )
            self.assertEqual(self.slots(nova), self.slots(server))
        self.assertEqual(
            {'hw:sev': model}, self.api.get_flavor(alone)['extra_specs']
        )
        self.assert_promises()

    def test_sev(self):
        self.check_model('sev')

    def test_sev_es(self):
        self.check_model('sev-es')

    def test_sev_snp(self):
        self.check_model('sev-snp')

    def test_refusals_are_novas(self):
        self.add_host('a', base.milan().but(sev=('sev',)))
        flavor = self.flavor(2, {'hw:sev': 'true'})
        self.assertIn('uefi', self.rejected(400, self.create, flavor))
        ours = self.active(flavor, self.uefi)
        nova = self.active(self.flavor(2, {'hw:mem_encryption': 1}), self.uefi)
        live = {'host': None, 'block_migration': 'auto'}
        for action, body in (('suspend', None), ('os-migrateLive', live)):
            answers = set()
            for server in (ours, nova):
                response = self.assertRaises(
                    client.OpenStackApiException,
                    self.act,
                    server,
                    action,
                    body,
                ).response
                text = response.text.replace(server['id'], '')
                answers.add((response.status_code, text))
            ((_, text),) = answers
            self.assertIn('not supported for', text)

    def test_the_stock_driver_keeps_it_encrypted(self):
        self.add_host('a', base.milan().but(sev=('sev',)))
        server = self.active(self.flavor(2, base.l3('ccx', sev=1)), self.uefi)
        before = self.launch_security(server)
        self.restart_host('a', driver=machine.STOCK_DRIVER)
        self.act(server, 'reboot', {'type': 'HARD'})
        self.assertFalse(self.domain(server).has('cpu/topology[@dies]'))
        self.assertIsNotNone(before)
        self.assertEqual(before, self.launch_security(server))

    def test_a_host_without_sev_never_boots_it(self):
        self.add_host('a', base.milan().but(sev=('sev',)))
        self.add_host('b', base.milan())
        flavor = self.flavor(2, {'hw:sev': 'true'})
        self.refused(flavor, self.uefi, availability_zone='nova:b')

        server = self.active(flavor, self.uefi)
        self.computes['a'].driver._host._supports_amd_sev = False
        self.assertIn('no SEV', self.failed_reboot(server))

    def test_an_unexpanded_key_is_refused(self):
        self.add_host('a', base.milan().but(sev=('sev',)))
        self.add_host('b', base.milan().but(sev=('sev',)))
        server = self.active(self.flavor(2, {}), self.uefi)
        # As if an API without our package had let it through.
        instance = self.instance(server)
        instance.flavor.extra_specs['hw:sev'] = 'true'
        instance.save()

        self.assertEqual('error', self.move(server, 'migrate')[1])
        self.assertRegex(self.log, 'No valid host.*hw:sev was not expanded')
        self.assertIn('not expanded', self.failed_reboot(server))
