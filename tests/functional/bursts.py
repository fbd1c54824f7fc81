# SPDX-License-Identifier: Apache-2.0
"""Puts requests in flight together, with the order fixed by hand."""

from nova.compute import rpcapi

from nova_epyc.scheduler import search
from nova_epyc.testing import machine
from tests.functional import base


class TestCase(base.TestCase):
    ADDITIONAL_FILTERS = ['PciPassthroughFilter']

    def setUp(self):
        base.offer_gpus(self)
        super().setUp()
        # What is held back stays so, however long the scheduler waits.
        self.patch(search, '_SETTLING_SECONDS', 0)
        self.flags(
            build_failure_weight_multiplier=1e6, group='filter_scheduler'
        )

    def add_host(self, name, host, cell=None):
        if not self.EPYC_SCHEDULER:
            host = host.but(driver=machine.STOCK_DRIVER)
        return super().add_host(name, host, cell)

    def ccx(self, vcpus, **specs):
        """A ``ccx`` flavor or, for the stock control, a plain pinned one."""
        ours = base.l3('ccx') if self.EPYC_SCHEDULER else base.PINNED
        return self.flavor(vcpus, {**ours, **specs})

    def hold(self, api, name):
        """Keep some RPC casts back, until the result is called."""
        held = []
        send = getattr(api, name)

        def hold(*args, **kwargs):
            held.append((args, kwargs))

        def release(order=iter):
            self.patch(api, name, send)
            for args, kwargs in order(held):
                send(*args, **kwargs)

        self.patch(api, name, hold)
        return release

    def hold_builds(self):
        return self.hold(rpcapi.ComputeAPI, 'build_and_run_instance')

    def outcomes(self, servers):
        found = [self.settled(server) for server in servers]
        self.assert_promises()
        return [base.host_of(server) or server['status'] for server in found]

    def group(self, policy):
        return self.api.post_server_groups({'name': 'g', 'policy': policy})

    def members(self, group, flavor, count=1, **fields):
        """Ask for some members of a server group, in one request."""
        server = self._build_server(
            image_uuid=self.plain_image, flavor_id=flavor, networks='none'
        )
        server.update(min_count=count, return_reservation_id=True, **fields)
        hints = {'os:scheduler_hints': {'group': group['id']}}
        query = self.api.post_server({'server': server, **hints})
        return self.api.get_servers(False, query)

    def kill(self, host):
        service = self.api.get_services(host=host, binary='nova-compute')[0]
        self.api.put_service(service['id'], {'forced_down': True})
        self.computes.pop(host).stop()

    def providers(self, server):
        """The hosts that a server is allocated on."""
        held = self._get_allocations_by_server_uuid(server['id'])
        return {
            n for n in self.hypervisors if self.compute_node(n).uuid in held
        }
