# SPDX-License-Identifier: Apache-2.0
from nova_epyc.allocation import vocabulary
from tests.functional import base


class ValidationTest(base.TestCase):
    def set_spec(self, flavor, key, value):
        self.api.post_extra_spec(flavor, {'extra_specs': {key: value}})

    def test_misspellings_are_400(self):
        flavor = self.flavor(2, {})
        self.assertIn(
            'hw:l3_pining',
            self.rejected(400, self.set_spec, flavor, 'hw:l3_pining', 'ccx'),
        )
        bad = [(name, 'cxx') for name in vocabulary.NAMES]
        bad += [('hw:l3_domains', '0'), ('hw:l3_max_fenced', '-1')]
        for key, value in bad:
            text = self.rejected(400, self.set_spec, flavor, key, value)
            self.assertIn(f'{key} must be', text)

        good = {'hw:l3_pinning': 'CCX', 'hw:static_memory': 'Off'}
        for key, value in good.items():
            self.set_spec(flavor, key, value)
        self.assertEqual(good, self.api.get_flavor(flavor)['extra_specs'])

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

    def test_the_image_may_pin_and_may_contradict(self):
        self.add_host('rome', base.rome())
        flavor = self.flavor(4, {'hw:l3_pinning': 'true'})
        server = self.active(flavor, self.image(hw_cpu_policy='dedicated'))
        self.assertEqual(8, len(self.owned(server)))

        odd = self.image(hw_cpu_policy='dedicated', hw_cpu_cores='3')
        self.assertIn(
            'hw_cpu_cores=3',
            self.rejected(400, self.act, server, 'rebuild', {'imageRef': odd}),
        )
        body = {'flavorRef': self.flavor(4, base.l3('ccx', l3_domains=3))}
        self.assertIn(
            'hw:l3_domains=3',
            self.rejected(400, self.act, server, 'resize', body),
        )
        self.assertEqual('ACTIVE', self.settled(server)['status'])

    def test_a_value_that_an_old_client_stored_is_never_ignored(self):
        self.add_host('rome', base.rome())
        flavor = self.flavor(2, base.PINNED)
        self.api.microversion = '2.85'
        self.set_spec(flavor, 'hw:l3_pinning', 'cxx')
        self.assertIn('cxx', self.rejected(400, self.create, flavor))

    def test_the_scheduler_and_the_driver_read_the_flavor_again(self):
        self.add_host('a', base.rome())
        self.add_host('b', base.rome())
        server = self.active(self.flavor(2, base.PINNED))
        # As if an API without our package had let it through.
        instance = self.instance(server)
        instance.flavor.extra_specs['hw:l3_pinning'] = 'cxx'
        instance.save()

        self.assertEqual('error', self.move(server, 'migrate')[1])
        self.assertRegex(self.log, 'No valid host.*hw:l3_pinning must be')
        self.assertEqual('error', self.live_migrate(server)[1])
        self.assertIn("not 'cxx'", self.failed_reboot(server))
