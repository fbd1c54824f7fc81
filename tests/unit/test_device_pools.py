# SPDX-License-Identifier: Apache-2.0
"""The ledger's own rule for PCI devices, against Nova's."""

import collections
import copy
import dataclasses
import itertools
import random
import unittest

from nova import exception
from nova import objects

from nova_epyc.core.allocation import state
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.counting import FitCounter
from nova_epyc.core.flavor import nova_keys
from nova_epyc.core.flavor.pci import DeviceRequest
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.stock.pci_devices import DevicePool
from nova_epyc.core.stock.pci_devices import Devices
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import live_migration
from tests.unit import test_devices

KINDS = (
    {'dev_type': 'type-PF'},
    {'dev_type': 'vdpa'},
    {'remote_managed': 'true'},
    {'live_migratable': 'true'},
    {'physical_network': 'Net'},
)


def random_case(chance):
    """Nova's devices and requests, and the same as ours."""
    case = test_devices.Case(chance, list(range(6)))
    case.mapping = case.networks = None
    for pool in case.pools:
        if chance.random() < 0.3:
            pool |= chance.choice(KINDS)
    for request in case.requests:
        if chance.random() < 0.15:
            kind = chance.choice([*KINDS, {'physical_network': 'net'}])
            request.count, request.spec = 1, [kind]
        if chance.random() < 0.15:
            request.spec = [*request.spec, chance.choice(test_devices.SPECS)]
    devices = Devices(
        tuple(
            DevicePool(
                tuple((k, v) for k, v in pool.items() if isinstance(v, str)),
                pool['numa_node'],
                pool['count'],
                pool['count'],
            )
            for pool in case.pools
        ),
        tuple((cell.id, cell.socket) for cell in case.topology.cells),
    )
    requests = tuple(
        DeviceRequest(
            tuple(tuple(spec.items()) for spec in each.spec),
            each.count,
            each.numa_policy or 'legacy',
        )
        for each in case.requests
    )
    return case, devices, requests


class DevicesTest(unittest.TestCase):
    def left_by_nova(self, case, nodes):
        stats = copy.copy(case.stats)
        stats.pools = copy.deepcopy(case.pools)
        cells = [objects.InstanceNUMACell(id=node) for node in nodes]
        try:
            stats.apply_requests(case.requests, None, cells)
        except exception.PciDeviceRequestFailed:
            return None
        left = {pool['rp_uuid']: pool['count'] for pool in stats.pools}
        return [left.get(pool['rp_uuid'], 0) for pool in case.pools]

    def test_a_guest_takes_the_devices_that_nova_gives_it(self):
        seen = collections.Counter()
        for seed in range(400):
            chance = random.Random(seed)
            case, devices, requests = random_case(chance)
            for count in range(4):
                nodes = chance.sample(range(6), count)
                picked = devices.pick(requests, nodes)
                left = None
                if picked is not None:
                    left = [pool.free for pool in devices.after(picked).pools]
                    self.assertIsNone(devices.shortage(requests), seed)
                self.assertEqual(self.left_by_nova(case, nodes), left, seed)
                seen[picked and True] += 1
        self.assertGreater(min(seen[True], seen[None]), 300)

    def test_a_ledger_answers_as_the_claim_does(self):
        booted = collections.Counter()
        for seed in range(200):
            with self.subTest(seed=seed):
                booted[self.check(random.Random(seed))] += 1
        self.assertGreater(min(booted[0], booted[1], booted[2]), 5)

    def check(self, chance):
        host = test_devices.six_nodes(chance)
        case, devices, requests = random_case(chance)
        level, count = (
            chance.choice(['ccx', 'auto', None]),
            chance.randint(1, 3),
        )
        specs = {'hw:cpu_policy': 'dedicated', 'hw:numa_nodes': str(count)}
        specs |= {'hw:l3_pinning': level} if level else {}
        request = nova_keys.parse(count, count * 64, specs)
        request = dataclasses.replace(request, device_requests=requests)
        host_map = host.host_map()
        nodes = state.idle(host_map.host, cpuset.of(host.dedicated))
        claims = Ledger(Allocator(host_map), nodes)
        ledger = start = dataclasses.replace(claims, devices=devices)

        got = ledger.fit(request)
        if level:
            novas = claims.fit(request, case.affinity())
            self.assertEqual(
                *(getattr(a, 'cells', None) for a in (novas, got))
            )
        else:
            roomy = [node.id for node in nodes if node.free]
            some = itertools.combinations(roomy, count)
            possible = any(map(case.nova_accepts, some))
            self.assertEqual(possible, not isinstance(got, Refusal))

        taken = []
        while not isinstance(got := ledger.fit(request), Refusal):
            ledger = ledger.take(got)
            taken.append(got)
        self.assertEqual(len(taken), FitCounter(request).count(start))
        for got in taken:
            ledger = ledger.release(got)
        self.assertEqual(devices, ledger.devices)
        return len(taken)


class LiveMigrationTest(unittest.TestCase):
    def obstacle(self, **tags_by_alias):
        aliases = {
            name: DeviceRequest((tuple(tags.items()),), alias=name)
            for name, tags in tags_by_alias.items()
        }
        specs = {'pci_passthrough:alias': ','.join(f'{n}:1' for n in aliases)}
        flavor = inventory.Flavor('devices', 4, 4096, specs, aliases=aliases)
        return live_migration.obstacle(flavor, flavor.request())

    def test_every_alias_must_say_that_its_device_can_move(self):
        yes, no = {'live_migratable': 'true'}, {'live_migratable': 'false'}
        self.assertIsNone(self.obstacle(gpu=yes, nic=yes))
        for other in (no, {'vendor_id': '8086'}):
            self.assertEqual(
                'it has a device from pci_passthrough:alias',
                self.obstacle(gpu=yes, nic=other),
            )
