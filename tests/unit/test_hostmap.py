# SPDX-License-Identifier: Apache-2.0
import base64
import json
import unittest
import zlib

import hypothesis
from hypothesis import strategies as st

from nova_epyc import errors
from nova_epyc.core.allocation import state
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import nova_keys
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.toolkit.readers import parts
from tests.unit import strategies

# As the first release wrote it. Every later one must read it.
VERSION_1 = (
    '{"version": 1, "data": "'
    'eNqNkMFqwzAQRP9lzwrYVgvB19J7r8EIoay2ibAtuZIMDSH/npWd0iSnMKdZvWFHe4Zj'
    'SBnaM+A0J2ih2tTvICAF7InnXSVW1Tc9eSXAB0svgcntB+cPd+yfto9idpA3rIQblmQ9'
    'ecYQ7T+3ep3CHJEbwYE8RZNd8PyhO9NCDCPB2jwt+ZK1LmXjcZl0dSVko0QnG1FXSl34'
    'maxDk4kX5jiTgNH8autIY4gl8yZgMtjr2Y8m9gX7NkNaODw6TzqfptLqR5b78rX1yOuH'
    'sg0+v3YfoC5XLylt2A=='
    '"}'
)


def layout(host):
    return (
        host.sockets,
        [(node.id, node.cpus, node.distances) for node in host.nodes],
        host.cores,
        host.l3_domains,
        host.ccd_source,
        host.generation,
    )


class HostMapTest(unittest.TestCase):
    def test_version_1(self):
        found = hostmap.decode(VERSION_1)
        self.assertEqual(
            ['0-3,8-11', '4-7,12-15'],
            list(map(cpuset.to_text, found.host.ccds)),
        )
        self.assertEqual(
            layout(parts.synthetic(parts.Part('rome', 1, 2))),
            layout(found.host),
        )
        self.assertEqual(
            hostmap.HostMap(
                found.host,
                max_die_cores=4,
                machine_type='q35',
                cpu_models=('EPYC',),
                features=frozenset(),
                pack_nodes=True,
                always_packs=True,
            ),
            found,
        )
        # That release packed its own guests, whatever Nova did with the rest.
        self.assertFalse(found.nova_packs_nodes)
        self.assertEqual(found, hostmap.decode(hostmap.encode(found)))

    def test_the_packing_option(self):
        for pack in False, True:
            text = hostmap.encode(hostmap.HostMap(None, pack_nodes=pack))
            found = hostmap.decode(text)
            self.assertEqual(pack, found.pack_nodes)
            self.assertEqual(pack, found.nova_packs_nodes)

    def test_the_largest_hosts_take_under_2_kb(self):
        for name in ('2x7742', '2x9754', '2x9755', '2x9965'):
            host = parts.named(name, nps='l3')
            text = hostmap.encode(hostmap.HostMap(host))
            self.assertLess(len(text), 2000)
            self.assertEqual(layout(host), layout(hostmap.decode(text).host))

    def test_a_host_that_could_not_be_read(self):
        empty = hostmap.HostMap(None, dedicated=False)
        self.assertEqual(empty, hostmap.decode(hostmap.encode(empty)))

    @strategies.seeded(50)
    @hypothesis.given(strategies.hosts())
    def test_round_trip(self, host):
        written = host.host_map()
        read = hostmap.decode(hostmap.encode(written))
        self.assertEqual(layout(written.host), layout(read.host))

    def test_broken_envelopes(self):
        bomb = base64.b64encode(zlib.compress(b' ' * 10**7)).decode()
        for text in (
            '',
            'null',
            '[1]',
            '[' * 10**5,
            '{"version": 1}',
            '{"version": 1, "data": 7}',
            json.dumps({'version': 1, 'data': bomb}),
            VERSION_1[:-12] + '"}',
        ):
            with self.assertRaisesRegex(errors.HostMapError, 'corrupt'):
                hostmap.decode(text)

    @strategies.seeded(300)
    @hypothesis.given(st.data())
    def test_a_changed_field_is_refused_or_usable(self, data):
        packed = base64.b64decode(json.loads(VERSION_1)['data'])
        body = json.loads(zlib.decompress(packed))
        part = data.draw(st.sampled_from([body, body['host']]))
        key = data.draw(st.sampled_from(sorted(part)))
        junk = st.recursive(
            st.none()
            | st.integers(-3, 20)
            | st.floats()
            | st.text(max_size=3),
            st.lists,
            max_leaves=4,
        )
        if isinstance(part[key], list) and data.draw(st.booleans()):
            part, key = (
                part[key],
                data.draw(st.integers(0, len(part[key]) - 1)),
            )
        part[key] = data.draw(junk)
        packed = base64.b64encode(zlib.compress(json.dumps(body).encode()))
        try:
            found = hostmap.decode(
                json.dumps({'version': 1, 'data': packed.decode()})
            )
        except errors.HostMapError as error:
            self.assertIn('corrupt', str(error))
            return
        host = parts.synthetic(parts.Part('rome', 1, 2))
        specs = {'hw:cpu_policy': 'dedicated', 'hw:l3_pinning': 'auto'}
        outcome = Allocator(found).fit(
            state.idle(host, host.cpus), nova_keys.parse(8, 512, specs)
        )
        self.assertIsInstance(outcome, (Assignment, Refusal))
