# SPDX-License-Identifier: Apache-2.0
import unittest
from unittest import mock

from tests.unit.cli import shell

CAPABILITIES = """<capabilities><host><topology><cells num='1'><cell id='0'>
<cpus num='4'>{}</cpus></cell></cells></topology><cache>
<bank id='0' level='3' type='both' cpus='0-1'/>
<bank id='1' level='3' type='both' cpus='2-3'/>
</cache></host></capabilities>""".format(
    ''.join(
        f"<cpu id='{n}' socket_id='0' core_id='{n}' siblings='{n}'/>"
        for n in range(4)
    )
)
DOMAINS = {
    'homed': """<domain><name>one</name><uuid>homed</uuid><vcpu>1</vcpu>
        <metadata><e:pins xmlns:e='urn:nova-epyc:pins'/>
        <n:instance xmlns:n='http://openstack.org/xmlns/libvirt/nova/1.1'>
        <n:name>web&#x9b;</n:name></n:instance></metadata>
        <cputune><vcpupin vcpu='0' cpuset='2-3'/></cputune></domain>""",
    'free': '<domain><name>two</name><uuid>free</uuid><vcpu>1</vcpu></domain>',
}


class HostLoadTest(shell.Mixin, unittest.TestCase):
    """Through virsh. The lab runs it through libvirt's Python binding."""

    def setUp(self):
        self.now, self.counters = 0, ('time', 'delay')
        for name, value in {
            'nova_epyc.toolkit.readers.virsh._virsh': self.virsh,
            'nova_epyc.toolkit.readers.virsh.importlib': mock.Mock(
                **{'util.find_spec.return_value': None}
            ),
            'nova_epyc.cmd.host_load.time': self,
        }.items():
            self.enterContext(mock.patch(name, value))

    def sleep(self, seconds):
        self.now += seconds

    def monotonic(self):
        return self.now

    def virsh(self, uri, command, *arguments):
        if command == 'domstats':
            rates = {'one': (60, 30), 'two': (100, 0)}
            return ''.join(
                f"Domain: '{name}'\n  vcpu.current=1\n  vcpu.0.halted=no\n"
                + ''.join(
                    f'  vcpu.0.{counter}={percent * self.now * 10**7}\n'
                    for counter, percent in zip(
                        self.counters, rate, strict=False
                    )
                )
                + '\n'
                for name, rate in rates.items()
            )
        if command == 'dumpxml':
            return DOMAINS[arguments[0]]
        return {'capabilities': CAPABILITIES, 'list': 'homed\nfree\n'}[command]

    def test_guests_have_their_servers_names(self):
        rows = self.rows('host', 'load', '--guests')
        self.assertEqual([None, 'web\x9b'], [row['name'] for row in rows])
        self.assertIn(r'web\x9b', self.text('host', 'load', '--guests'))

    def test_domains_guests_and_gauges(self):
        path = self.folder() / 'load.prom'
        rows = self.rows('host', 'load', '--prometheus', path)
        self.assertEqual(
            [('0-1', ['free'], 0.5, 0), ('2-3', ['free', 'homed'], 1.1, 0.3)],
            [(r['cpus'], r['guests'], r['load'], r['wait']) for r in rows],
        )
        self.assertIn('nova_epyc_homes{l3_domains="1"} 1.0', path.read_text())
        self.assertIn('wait_cpus{ccx="1",node="0"} 0.3', path.read_text())
        self.assertRegex(
            self.text('host', 'load', '--guests'),
            r'\nhomed +yes +1 +2-3 +1 +0.60 +0.30 +web',
        )

    def test_a_wait_that_libvirt_does_not_give_is_not_zero(self):
        self.counters = ('time',)
        rows = self.rows('host', 'load')
        self.assertEqual([None, None], [row['wait'] for row in rows])
        self.assertIn('libvirt gives no wait', self.text('host', 'load'))
