# SPDX-License-Identifier: Apache-2.0
"""The simulator, against what Nova does with the same guests."""

import pathlib
import re

from nova.db.main import api
import sqlalchemy

from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import snapshot
from nova_epyc.toolkit.simulation import guest_defaults
from nova_epyc.toolkit.simulation import history
from nova_epyc.toolkit.simulation import replay
from nova_epyc.toolkit.simulation import schedulers
from nova_epyc.toolkit.simulation import traces
from tests.functional import base
from tests.functional import test_cli

MANUAL = pathlib.Path(__file__).parents[2] / 'doc/source/simulate.rst'
SPECS = {
    'auto': base.l3('auto'),
    'ccx': base.l3('ccx'),
    'thread': base.l3('thread'),
    'split': base.l3('thread', numa_max_nodes=2),
    'plain': base.PINNED,
    'shared': {},
}
#: An arrival, or the departure of the guest at that position.
STORY = """
shared.4 thread.1 auto.8 split.64 thread.3 plain.4 shared.8 split.32 ccx.6
split.64 3 shared.4 1 split.32 thread.5 auto.8
"""


class SimulateTest(test_cli.TestCase):
    def test_it_chooses_the_hosts_and_pins_that_nova_does(self):
        # A build counts as under way until its host's next periodic audit.
        self.flags(io_ops_weight_multiplier=0, group='filter_scheduler')
        # Nova breaks a tie by an order of its own, so no two hosts are alike.
        self.add_host('rome', base.rome(memory_gib=96))
        self.add_host('milan', base.milan())
        self.add_host('other', base.rome(memory_gib=80))
        hosts = snapshot.loads(self.snapshot().read_bytes()).hosts
        played = replay.Replay(hosts, schedulers.Epyc)
        servers, flavors, seen = {}, {}, []
        for number, word in enumerate(STORY.split()):
            if word.isdigit():
                played.play([traces.Departure(int(word))])
                self.delete(servers[int(word)])
                continue
            kind, vcpus = word.split('.')
            flavor = inventory.Flavor(word, int(vcpus), 2048, SPECS[kind], 1)
            if word not in flavors:
                flavors[word] = self.flavor(flavor.vcpus, SPECS[kind], 2048)
            played.play([traces.Arrival(number, flavor)])
            servers[number] = self.boot(flavors[word])
            real = self.real(servers[number])
            self.assertEqual(real, simulated(played.guests.get(number)), word)
            seen.append(real)
        self.assertIn(None, seen)
        self.assertEqual(3, len({each[0] for each in seen if each}))
        self.assertEqual({0, 1, 2}, {len(each[1]) for each in seen if each})
        self.assert_the_manuals_query_carries_the_flavors(servers)

    def real(self, server):
        if server['status'] != 'ACTIVE':
            return None
        topology = self.instance(server).numa_topology
        return base.host_of(server), [
            (
                cell.id,
                set(cell.cpu_pinning.values()),
                cell.cpuset_reserved or set(),
            )
            for cell in (topology.cells if topology else ())
        ]

    def assert_the_manuals_query_carries_the_flavors(self, servers):
        query = re.search(r'sql\n\n((?:   .*\n)+)', MANUAL.read_text())[1]
        with (
            self._in_cell('rome') as context,
            api.get_engine(context=context).connect() as connection,
        ):
            result = connection.execute(sqlalchemy.text(query))
            table = [result.keys(), *result]
        text = '\n'.join('\t'.join(map(str, row)) for row in table)
        assumed = guest_defaults.GuestDefaults()
        events = history.read(text.encode(), assumed)
        booted = [s['flavor'] for s in servers.values() if base.host_of(s)]
        self.assertCountEqual(
            [
                (f['original_name'], f['vcpus'], f['extra_specs'])
                for f in booted
            ],
            [
                (e.flavor.name, e.flavor.vcpus, e.flavor.extra_specs)
                for e in events
                if isinstance(e, traces.Arrival)
            ],
        )
        self.assertEqual(2, len(events) - len(booted))


def simulated(booking):
    return booking and (
        booking[0].origin.name,
        [
            (c.node, set(c.pins.values()), set(cpuset.members(c.fence)))
            for c in booking[1].cells
        ],
    )
