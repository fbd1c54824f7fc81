# SPDX-License-Identifier: Apache-2.0
"""The nodes that a plain pinned guest gets, against Nova's own fit."""

import dataclasses
import itertools
import random
import unittest

from nova.virt import hardware

from benchmarks import workloads
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.seams import convert
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import nova_view

UNEVEN = {
    'hw:numa_nodes': '2',
    'hw:numa_cpus.0': '0-1',
    'hw:numa_cpus.1': '2-5',
    'hw:numa_mem.0': '1024',
    'hw:numa_mem.1': '1024',
}
FLAVORS = [
    inventory.Flavor(f'f{n}', vcpus, mib, {**workloads.PLAIN, **specs})
    for n, (vcpus, mib, specs) in enumerate(
        (
            (1, 1024, {}),
            (3, 8192, {}),
            (2, 2048, {'hw:cpu_thread_policy': 'require'}),
            (2, 1024, {'hw:emulator_threads_policy': 'isolate'}),
            (4, 4096, {'hw:numa_nodes': '2'}),
            (6, 2048, UNEVEN),
        )
    )
]


class NodeOrderTest(unittest.TestCase):
    def test_the_nodes_are_novas(self):
        specs = {each: nova_view.request_spec(each) for each in FLAVORS}
        for seed, pack in itertools.product(range(6), (False, True)):
            dice = random.Random(seed)
            idle = workloads.host('2x7302', nps='12'[seed % 2])
            host = fleet.SimulatedHost(
                fleet.packing_nodes(idle) if pack else idle
            )
            view = nova_view.HostView(host)
            for flavor in dice.choices(FLAVORS, k=20):
                ours = host.ledger.fit(flavor.request())
                with nova_view.packing(pack):
                    fitted = hardware.numa_fit_instance_to_host(
                        view.state().numa_topology,
                        specs[flavor].numa_topology.obj_clone(),
                        provider_mapping=None,
                    )
                self.assertEqual(not fitted, isinstance(ours, Refusal))
                if fitted:
                    novas = convert.assignment_of(fitted)
                    self.assertEqual(novas.nodes, ours.nodes, (seed, flavor))
                    host.ledger = host.ledger.take(
                        dataclasses.replace(novas, needs=ours.needs)
                    )
