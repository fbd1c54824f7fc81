# SPDX-License-Identifier: Apache-2.0
import json

from nova import objects

from nova_epyc.core.flavor import vocabulary
from nova_epyc.testing import machine
from tests.functional import base
from tests.unit.cli import shell

MICROVERSIONS = '2.1', '2.61', 'latest'


class SettingTest(base.TestCase):
    def post(self, flavor, specs):
        self.api.post_extra_spec(flavor, {'extra_specs': specs})

    def put(self, flavor, specs):
        [key] = specs
        self.api.api_put(f'/flavors/{flavor}/os-extra_specs/{key}', specs)

    def stored(self, flavor):
        path = f'/flavors/{flavor}/os-extra_specs'
        return self.api.api_get(path).body['extra_specs']

    def test_a_typo_is_400_at_any_microversion(self):
        flavor = self.flavor(2, {})
        typos = [
            ('hw:l3_pining', 'ccx', 'did you mean hw:l3_pinning?'),
            ('hw:epyc_model', 'auto', 'did you mean hw:epyc_cpu_model?'),
            ('hw:l3_pinning', 'cxx', 'did you mean hw:l3_pinning=ccx?'),
            ('hw:l3_domains', 0, 'hw:l3_domains must be'),
            *((name, '?', f'{name} must be') for name in vocabulary.NAMES),
        ]
        for self.api.microversion in MICROVERSIONS:
            for key, value, hint in typos:
                for call, specs in (
                    (self.post, {**base.PINNED, key: value}),
                    (self.put, {key: value}),
                ):
                    self.assertIn(
                        hint, self.rejected(400, call, flavor, specs)
                    )
        self.assertEqual({}, self.stored(flavor))

    def test_good_values_are_stored_as_given(self):
        for self.api.microversion in MICROVERSIONS:
            flavor = self.flavor(2, {})
            self.post(flavor, {'hw:l3_pinning': 'CCX', 'hw:l3_domains': 2})
            self.put(flavor, {'hw:static_memory': 'Off'})
            self.assertEqual(
                {
                    'hw:l3_pinning': 'CCX',
                    'hw:l3_domains': '2',
                    'hw:static_memory': 'Off',
                },
                self.stored(flavor),
            )

    def test_other_keys_are_left_to_nova(self):
        flavor = self.flavor(2, {})
        novas = {'hw:cpu_polcy': 'dedicated', 'hw:cpu_policy': 'dedicatd'}
        for key, value in novas.items():
            text = self.rejected(400, self.put, flavor, {key: value})
            self.assertNotIn('did you mean', text)
        self.put(flavor, {'site:l3_pining': 'ccx'})

        self.api.microversion = '2.61'
        self.post(flavor, novas)
        self.assertEqual(
            {**novas, 'site:l3_pining': 'ccx'}, self.stored(flavor)
        )


class ContradictionTest(base.TestCase):
    def test_contradictions_are_400_at_create(self):
        for specs, words in (
            ({'hw:l3_pinning': 'ccx'}, ('hw:l3_pinning', 'hw:cpu_policy')),
            (
                base.l3('auto', l3_domains=2),
                ('hw:l3_domains', 'hw:l3_pinning'),
            ),
            (base.l3('ccx', cpu_cores=3), ('hw:l3_pinning', 'hw:cpu_cores')),
            (
                {'hw:sev': 'true', 'hw:mem_encryption': 'false'},
                ('hw:sev', 'hw:mem_encryption'),
            ),
        ):
            text = self.rejected(400, self.create, self.flavor(4, specs))
            for word in words:
                self.assertIn(word, text)
        self.assertEqual([], self.api.get_servers())

    def test_the_image_may_pin_and_a_resize_may_contradict(self):
        self.add_host('rome', base.rome())
        flavor = self.flavor(4, {'hw:l3_pinning': 'true'})
        server = self.active(flavor, self.image(hw_cpu_policy='dedicated'))
        self.assertEqual(8, len(self.owned(server)))

        body = {'flavorRef': self.flavor(4, base.l3('ccx', l3_domains=3))}
        self.assertIn(
            'hw:l3_domains=3',
            self.rejected(400, self.act, server, 'resize', body),
        )
        self.assertEqual('ACTIVE', self.settled(server)['status'])


class StoredTypoTest(shell.Mixin, base.TestCase):
    """Flavors and guests that got their typos from stock Nova."""

    def setUp(self):
        super().setUp()
        self.add_host('a', base.rome().but(driver=machine.STOCK_DRIVER))

    def old_flavor(self, specs):
        flavor_id = self.flavor(2, base.PINNED)
        flavor = objects.Flavor.get_by_flavor_id(self.ctxt, flavor_id)
        flavor.extra_specs = {**flavor.extra_specs, **specs}
        flavor.save()
        return flavor_id

    def old_guest(self, specs):
        """Stock Nova ignores our keys, and only keeps these two copies."""
        server = self.active(self.flavor(2, base.PINNED))
        for record in (
            self.instance(server),
            objects.RequestSpec.get_by_instance_uuid(self.ctxt, server['id']),
        ):
            record.flavor.extra_specs = {**base.PINNED, **specs}
            record.save()
        self.restart_host('a', driver=machine.EPYC_DRIVER)
        return server

    def findings(self):
        status, out, _ = self.cli('audit', '-f', 'json')
        rows = json.loads(out)
        self.assertEqual(int(bool(rows)), status)
        return [(row['code'], row['guest'], row['message']) for row in rows]

    def assert_lives_as_on_stock(self, specs, hint):
        server = self.old_guest(specs)
        self.add_host('b', base.rome().but(driver=machine.STOCK_DRIVER))
        stock = self.domain(server)

        def assert_runs_on(host):
            found = self.settled(server)
            self.assertEqual(
                ('ACTIVE', host), (found['status'], base.host_of(found))
            )
            self.assertEqual(stock.shape, self.domain(server).shape)
            self.assertEqual(2, len(self.owned(server)))

        for action, body in (
            ('reboot', {'type': 'HARD'}),
            ('rebuild', {'imageRef': self.image()}),
        ):
            self.act(server, action, body)
            assert_runs_on('a')
        self.assertEqual('finished', self.move(server, 'migrate')[1])
        self.finish_resize(server, 'confirmResize')
        assert_runs_on('b')
        self.assertEqual('completed', self.live_migrate(server)[1])
        assert_runs_on('a')
        self.act(server, 'shelve')
        self.act(server, 'unshelve', {'host': 'b'})
        assert_runs_on('b')
        [service] = self.api.get_services(host='b', binary='nova-compute')
        self.api.put_service(service['id'], {'forced_down': True})
        self.assertEqual('done', self.move(server, 'evacuate', {})[1])
        self.act(server, 'os-start')
        assert_runs_on('a')

        findings = self.findings()
        self.assertEqual(
            {('bad-flavor', server['id'])}, {each[:2] for each in findings}
        )
        self.assertIn(hint, ' '.join(each[2] for each in findings))

        good = self.flavor(2, base.l3('ccx'))
        self.resize(server, good)
        self.finish_resize(server, 'revertResize')
        assert_runs_on('a')
        self.resize(server, good)
        self.finish_resize(server, 'confirmResize')
        self.assertEqual(8, len(self.owned(server)))
        self.assertEqual([], self.findings())

    def test_a_guest_with_a_misspelled_key(self):
        self.assert_lives_as_on_stock(
            {'hw:l3_pining': 'ccx', 'hw:l3_domains': '2'},
            'did you mean hw:l3_pinning?',
        )

    def test_a_guest_with_bad_values(self):
        self.assert_lives_as_on_stock(
            dict.fromkeys(vocabulary.NAMES, 'cxx') | {'hw:l3_max_fenced': '0'},
            'did you mean hw:l3_pinning=ccx?',
        )

    def test_one_bad_value_does_not_cost_a_guest_its_isolation(self):
        server = self.old_guest(
            {'hw:l3_pinning': 'ccx', 'hw:l3_max_fenced': 'few'}
        )
        self.add_host('b', base.rome())
        self.act(server, 'reboot', {'type': 'HARD'})
        self.disable('a')
        self.assertEqual('finished', self.move(server, 'migrate')[1])
        self.finish_resize(server, 'confirmResize')
        self.assertEqual(8, len(self.owned(server)))
        self.assert_promises_through_audit()

    def test_a_misspelled_key_boots_and_a_bad_value_does_not(self):
        server = self.active(self.old_flavor({'hw:l3_pining': 'ccx'}))
        self.assertRegex(self.log, 'WARNING.*did you mean hw:l3_pinning')
        for specs, hint in (
            ({'hw:l3_pinning': 'cxx'}, 'hw:l3_pinning=ccx?'),
            ({'hw:sev': 'ture'}, 'hw:sev=true?'),
            ({'hw:l3_pining': 'ccx', 'hw:l3_domains': '2'}, 'hw:l3_pinning?'),
        ):
            flavor = self.old_flavor(specs)
            self.assertIn(hint, self.rejected(400, self.create, flavor))
            body = {'flavorRef': flavor}
            self.assertIn(
                hint, self.rejected(400, self.act, server, 'resize', body)
            )
        self.assertEqual(1, len(self.api.get_servers()))

    def test_the_operator_finds_and_mends_a_flavor(self):
        typos = {'HW:L3_PINNING': 'ccx', 'hw:sev': 'ture'}
        flavor = self.old_flavor(typos)
        name = self.api.get_flavor(flavor)['name']
        self.api.microversion = '2.61'
        self.api.post_extra_spec(
            flavor, {'extra_specs': {'hw:l3_pinning': 'ccx'}}
        )
        for key in typos:
            code, guest, message = self.findings()[0]
            self.assertEqual(('bad-extra-spec', None), (code, guest))
            self.assertRegex(message, f'flavor {name}: .*{key}')
            self.api.api_delete(f'/flavors/{flavor}/os-extra_specs/{key}')
        self.assertEqual([], self.findings())
