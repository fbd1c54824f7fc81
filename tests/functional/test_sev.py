# SPDX-License-Identifier: Apache-2.0
import itertools
import re

from nova import objects
from nova.tests.functional.api import client

from nova_epyc.core.flavor import sev_keys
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

        # As an earlier release stored it.
        alone = self.flavor(2, {})
        stored = objects.Flavor.get_by_flavor_id(self.ctxt, alone)
        stored.extra_specs = {'hw:sev': model}
        stored.save()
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


class StoredFlavorTest(base.TestCase):
    ON = {'hw:mem_encryption': 'true'}

    def path(self, flavor, key=None):
        return f'/flavors/{flavor}/os-extra_specs' + (f'/{key}' if key else '')

    def post(self, flavor, specs):
        body = {'extra_specs': specs}
        self.assertEqual(body, self.api.api_post(self.path(flavor), body).body)

    def put(self, flavor, specs):
        [key] = specs
        answer = self.api.api_put(self.path(flavor, key), specs)
        self.assertEqual(specs, answer.body)

    def unset(self, flavor, *keys):
        for key in keys:
            self.api.api_delete(self.path(flavor, key))

    def stored(self, flavor):
        return self.api.api_get(self.path(flavor)).body['extra_specs']

    def novas(self, flavor):
        """The keys that stock Nova reads."""
        stored = self.stored(flavor)
        return {k: v for k, v in stored.items() if k.startswith('hw:mem_')}

    def test_novas_keys_follow_by_every_route(self):
        flavor = self.flavor(2, {'site:a': 'b'})
        for microversion, write in itertools.product(
            ('2.1', '2.61', 'latest'), (self.post, self.put)
        ):
            self.api.microversion = microversion
            write(flavor, {'hw:sev': 1})
            self.assertEqual(self.ON, self.novas(flavor))
            for model in reversed(KERNELS):
                if f'amd-{model}' in encryption.supported_models():
                    write(flavor, {'hw:sev': model})
                    found = self.novas(flavor)
                    self.assertEqual(
                        f'amd-{model}', found.pop(sev_keys.MODEL, 'amd-sev')
                    )
                    self.assertEqual(self.ON, found)
            write(flavor, {'hw:sev': 'false'})
            self.assertEqual(
                {'site:a': 'b', 'hw:sev': 'false'}, self.stored(flavor)
            )
            write(flavor, {'hw:sev': 'true'})
            self.unset(flavor, 'hw:sev')
            self.assertEqual({'site:a': 'b'}, self.stored(flavor))

    def test_the_operators_own_keys_stay(self):
        sev = {'hw:sev': 'true'}
        for first, then in (self.ON, sev), (sev, self.ON), (sev | self.ON, {}):
            flavor = self.flavor(2, first)
            if then:
                self.put(flavor, then)
            self.assertEqual(sev | self.ON, self.stored(flavor))
            self.unset(flavor, 'hw:sev')
            self.assertEqual(self.ON, self.stored(flavor))

        self.post(flavor, {'hw:sev': 'false'})
        self.assertEqual(self.ON, self.novas(flavor))

        # Nova 31 knows no models, and checks no keys at this microversion.
        self.api.microversion = '2.61'
        model = {sev_keys.MODEL: 'amd-sev-es'}
        flavor = self.flavor(2, model | {'hw:mem_encryption': 'false'})
        self.post(flavor, sev)
        self.assertEqual(model | self.ON, self.novas(flavor))
        self.unset(flavor, 'hw:sev')
        self.assertEqual(model, self.stored(flavor))

    def test_tools_may_remove_the_keys_in_any_order(self):
        model = encryption.supported_models()[:2][-1].removeprefix('amd-')
        flavor = self.flavor(2, {'hw:sev': model})
        whole = self.stored(flavor)
        for keys in itertools.permutations(whole):
            self.unset(flavor, *keys)
            self.assertEqual({}, self.stored(flavor))
            self.post(flavor, {'hw:sev': model})
            self.assertEqual(whole, self.stored(flavor))

        self.unset(flavor, *(whole.keys() - {'hw:sev'}))
        self.assertEqual({'hw:sev': model}, self.stored(flavor))
        self.put(flavor, {'hw:sev': model})
        self.assertEqual(whole, self.stored(flavor))

    def test_a_refused_request_stores_nothing(self):
        flavor, sev = self.flavor(2, {}), {'hw:sev': 'true'}
        self.rejected(400, self.post, flavor, sev | {'hw:cpu_policy': 'x'})
        self.rejected(400, self.api.api_put, self.path(flavor, 'a'), sev)
        self.rejected(404, self.post, 'missing', sev)
        self.rejected(404, self.unset, 'missing', 'hw:mem_encryption')
        self.rejected(404, self.unset, flavor, 'hw:sev')
        rules = {
            f'os_compute_api:os-flavor-extra-specs:{action}': '!'
            for action in ('create', 'delete')
        }
        self.policy.set_rules(rules, overwrite=False)
        self.rejected(403, self.post, flavor, sev)
        self.rejected(403, self.unset, flavor, 'hw:mem_encryption')
        self.assertEqual({}, self.stored(flavor))
