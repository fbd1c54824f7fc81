# SPDX-License-Identifier: Apache-2.0
"""The tests' base class, which makes flavors and servers and reads pins."""

from collections.abc import Mapping
import json
from typing import Any

from tempest import config
from tempest.api.compute import base
from tempest.common import waiters
from tempest.lib.common.utils import data_utils

CONF = config.CONF


class BaseEpycTest(base.BaseV2ComputeAdminTest):
    # Nova validates extra specs from 2.86, and Placement can leave out
    # providers with a trait from 1.22.
    min_microversion = '2.86'
    placement_min_microversion = '1.22'

    @classmethod
    def skip_checks(cls) -> None:
        super().skip_checks()
        if not CONF.service_available.nova_epyc:
            raise cls.skipException('nova-epyc is not available')

    def flavor(self, vcpus: int, specs: Mapping[str, str]) -> str:
        """Create a dedicated flavor for the test image, and return its id."""
        stock = self.admin_flavors_client.show_flavor(CONF.compute.flavor_ref)
        flavor = self.create_flavor(
            stock['flavor']['ram'], vcpus, stock['flavor']['disk']
        )
        self.admin_flavors_client.set_flavor_extra_spec(
            flavor['id'], **{'hw:cpu_policy': 'dedicated', **specs}
        )
        return str(flavor['id'])

    def boot(self, flavor: str, host: str) -> str:
        """Boot a server on a host, through the scheduler; return its id."""
        client = self.admin_servers_client
        server = client.create_server(
            name=data_utils.rand_name(
                'epyc', prefix=CONF.resource_name_prefix
            ),
            imageRef=CONF.compute.image_ref,
            flavorRef=flavor,
            networks='none',
            hypervisor_hostname=host,
        )['server']['id']
        self.addCleanup(
            waiters.wait_for_server_termination,
            client,
            server,
            ignore_error=True,
        )
        self.addCleanup(client.delete_server, server)
        self.wait_for_status(server, 'ACTIVE')
        return str(server)

    def wait_for_status(self, server: str, status: str) -> None:
        waiters.wait_for_server_status(
            self.admin_servers_client, server, status
        )

    def host_of(self, server: str) -> str:
        shown = self.admin_servers_client.show_server(server)['server']
        return str(shown['OS-EXT-SRV-ATTR:hypervisor_hostname'])

    def cells(self, server: str) -> list[dict[str, Any]]:
        # Tempest's client has no method for this resource.
        _, body = self.admin_servers_client.get(f'servers/{server}/topology')
        return list(json.loads(body)['nodes'])

    def pinned_cpus(self, server: str, vcpus: int) -> set[int]:
        """Return a server's host CPUs, checking that each vCPU has its own."""
        pins = {
            int(vcpu): cpu
            for node in self.cells(server)
            for vcpu, cpu in node['cpu_pinning'].items()
        }
        self.assertEqual(list(range(vcpus)), sorted(pins))
        self.assertEqual(vcpus, len(set(pins.values())), pins)
        return set(pins.values())
