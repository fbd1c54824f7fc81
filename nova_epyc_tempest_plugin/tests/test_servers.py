# SPDX-License-Identifier: Apache-2.0
"""Servers get the L3 domains that their flavors ask for, and keep them."""

from typing import NamedTuple

from tempest import config
from tempest.lib import decorators
from tempest.lib import exceptions

from nova_epyc_tempest_plugin import hosts
from nova_epyc_tempest_plugin.tests import base

CONF = config.CONF

TRAIT = 'CUSTOM_EPYC_L3_PINNING'
CCX = {'hw:l3_pinning': 'ccx'}
CORE = {'hw:l3_pinning': 'core'}
TUNING = {
    'hw:epyc_low_latency': 'true',
    'hw:epyc_io_thread': 'true',
    'hw:epyc_device_nodes': 'true',
}
#: Dedicated CPUs that hold two cores. No API tells whether a host has SMT.
TWO_CORES = 4


class Guest(NamedTuple):
    """A flavor's vCPUs and extra specs, and the L3 domains that it owns."""

    vcpus: int
    specs: dict[str, str]
    l3_domains: int = 0


ONE_CORE = Guest(1, CORE)
ONE_L3 = Guest(1, CCX, l3_domains=1)
TWO_L3S = Guest(2, {**CCX, 'hw:l3_domains': '2'}, l3_domains=2)


class L3PinningTest(base.BaseEpycTest):
    # One class, so that the tests run in turn and find the hosts free.

    #: The number of dedicated CPUs of each enabled host with L3 pinning.
    dedicated_cpus: dict[str, int]
    #: The wholly dedicated L3 domains of each host in ``[epyc] hosts``.
    described: dict[str, hosts.Domains]

    @classmethod
    def resource_setup(cls) -> None:
        super().resource_setup()
        try:
            cls.described = hosts.parse(CONF.epyc.hosts)
        except ValueError as exc:
            raise exceptions.InvalidConfiguration(str(exc)) from None
        cls.dedicated_cpus = cls._count_dedicated_cpus()
        if cls.dedicated_cpus:
            return
        reason = (
            f'no enabled compute host has the trait {TRAIT}, which takes the '
            'EPYC driver, cpu_dedicated_set and CPUs that report their L3 '
            'caches'
        )
        # Or a broken driver would pass the gate by skipping every test.
        if CONF.epyc.require_pinning or cls.described:
            raise AssertionError(f'[epyc] expects L3 pinning, but {reason}')
        raise cls.skipException(reason)

    @classmethod
    def _count_dedicated_cpus(cls) -> dict[str, int]:
        traits = cls.os_admin.placement_client.list_traits(name=f'in:{TRAIT}')
        if not traits['traits']:
            return {}
        client = cls.os_admin.resource_providers_client
        providers = client.list_resource_providers(
            required=f'{TRAIT},!COMPUTE_STATUS_DISABLED'
        )
        return {
            each['name']: client.list_resource_provider_inventories(
                each['uuid']
            )['inventories']['PCPU']['total']
            for each in providers['resource_providers']
        }

    def domains(self, host: str) -> hosts.Domains:
        """Return the L3 domains that a guest is known to be able to own."""
        return self.described.get(host, self.described.get(hosts.DEFAULT, []))

    def hosts_with(self, *, cpus: int = 1, domains: int = 0) -> list[str]:
        """Return the hosts with so many dedicated CPUs and L3 domains."""
        return [
            host
            for host, count in sorted(self.dedicated_cpus.items())
            if count >= cpus and len(self.domains(host)) >= domains
        ]

    def pick_host(
        self, *, cpus: int = 1, domains: int = 0, among: int = 1
    ) -> str:
        """Return the largest suitable host; skip if fewer than ``among``."""
        found = self.hosts_with(cpus=cpus, domains=domains)
        if len(found) < among:
            need = (
                f'{domains} wholly dedicated L3 domain(s) in [epyc] hosts'
                if domains
                else f'{cpus} dedicated CPU(s)'
            )
            raise self.skipException(f'needs {among} host(s) with {need}')
        return max(found, key=self.dedicated_cpus.__getitem__)

    def boot_guest(self, guest: Guest, host: str) -> str:
        """Boot a server, check its pins, and return its id."""
        server = self.boot(self.flavor(guest.vcpus, guest.specs), host)
        self.assert_pins(server, guest)
        return server

    def boot_for_migration(self) -> tuple[str, Guest]:
        """Boot a guest of two L3 domains, or of a core if hosts are small."""
        guest = TWO_L3S if len(self.hosts_with(domains=2)) > 1 else ONE_CORE
        source = self.pick_host(domains=guest.l3_domains, among=2)
        return self.boot_guest(guest, source), guest

    def assert_pins(self, server: str, guest: Guest) -> None:
        """Check that a server has the CPUs and L3 domains of its flavor."""
        cpus = self.pinned_cpus(server, guest.vcpus)
        if not guest.l3_domains:
            return
        host = self.host_of(server)
        if not self.described.keys() & {host, hosts.DEFAULT}:
            raise self.skipException(f'[epyc] hosts does not describe {host}')
        used = [domain for domain in self.domains(host) if domain & cpus]
        self.assertEqual(guest.l3_domains, len(used), f'{cpus} lie in {used}')
        self.assertEmpty(
            cpus.difference(*used), 'pinned outside the whole L3 domains'
        )

    def confirm(self, server: str) -> None:
        self.wait_for_status(server, 'VERIFY_RESIZE')
        self.admin_servers_client.confirm_resize_server(server)
        self.wait_for_status(server, 'ACTIVE')

    @decorators.idempotent_id('5e0b7c1a-92d4-4f36-b8a1-3c6d0e47f915')
    def test_boot(self) -> None:
        # Any host with L3 pinning can hold this guest. The gate relies on
        # that, and looks for this test's name: see playbooks/audit.yaml.
        self.boot_guest(ONE_CORE, self.pick_host())

    @decorators.idempotent_id('b1cc82dd-0a57-4d4e-bd0c-d61b288ebc5e')
    def test_core_guests_have_their_own_cpus(self) -> None:
        host = self.pick_host(cpus=TWO_CORES)
        flavor = self.flavor(1, CORE)
        first, second = self.boot(flavor, host), self.boot(flavor, host)
        self.assertEmpty(
            self.pinned_cpus(first, 1) & self.pinned_cpus(second, 1)
        )

    @decorators.idempotent_id('ec58fada-121e-4fa6-ad5b-4d6a4a836969')
    def test_guest_that_fits_one_l3_gets_one(self) -> None:
        host = self.pick_host(domains=1)
        # A smaller guest could land in one L3 domain by chance. The default
        # quota is 20 cores.
        vcpus = min(16, *map(len, self.domains(host)))
        self.boot_guest(Guest(vcpus, CCX, l3_domains=1), host)

    @decorators.idempotent_id('d3d385aa-d9be-4c13-936b-7fb8e5de7253')
    def test_rest_of_an_owned_l3_is_fenced(self) -> None:
        host = self.pick_host(domains=2)
        if min(map(len, self.domains(host))) < 2:
            raise self.skipException('an L3 domain of one CPU has no fence')
        cpus = self.pinned_cpus(self.boot_guest(ONE_L3, host), 1)
        [owned] = [domain for domain in self.domains(host) if domain & cpus]
        # Best fit would put this one beside the owner, were there no fence.
        neighbour = self.boot(self.flavor(1, CORE), host)
        self.assertEmpty(owned & self.pinned_cpus(neighbour, 1))

    @decorators.idempotent_id('0f0c7f0b-6d5e-4f43-9a55-6a2f4cf1b7d2')
    def test_thread_guests_fence_nothing(self) -> None:
        host = self.pick_host(cpus=2)
        flavor = self.flavor(1, {'hw:l3_pinning': 'thread'})
        first, second = self.boot(flavor, host), self.boot(flavor, host)
        cpus = self.pinned_cpus(first, 1) | self.pinned_cpus(second, 1)
        self.assertEqual(2, len(cpus))
        # An L3 domain of two CPUs holds both, if neither has a fence.
        touched = [d for d in self.domains(host) if len(d) > 1 and d & cpus]
        self.assertLessEqual(len(touched), 1)

    @decorators.idempotent_id('7d1f6a0e-3b0c-4a7e-8f57-52b0a9c4e6a1')
    def test_guest_gets_no_more_cells_than_it_needs(self) -> None:
        specs = {**CORE, 'hw:numa_max_nodes': '2'}
        server = self.boot(self.flavor(2, specs), self.pick_host(cpus=2))
        self.assertEqual(1, len(self.cells(server)))

    @decorators.idempotent_id('2a9e6c58-7f13-4b8d-a0c4-d35b9e1f7062')
    def test_latency_and_device_keys(self) -> None:
        # No API shows the XML, so this proves only that libvirt starts it.
        self.boot_guest(Guest(1, CORE | TUNING), self.pick_host())

    @decorators.idempotent_id('43ad0951-66a1-4bf4-afbe-a5a3bb858c8c')
    def test_resize(self) -> None:
        if not CONF.compute_feature_enabled.resize:
            raise self.skipException('resize is not available')
        # On one host, the old and the new CPUs are held together.
        if self.hosts_with(domains=3):
            host, old, new = self.pick_host(domains=3), ONE_L3, TWO_L3S
        else:
            host = self.pick_host(cpus=TWO_CORES)
            old, new = ONE_CORE, Guest(2, CORE)
        server = self.boot_guest(old, host)
        flavor = self.flavor(new.vcpus, new.specs)
        self.admin_servers_client.resize_server(server, flavor)
        self.confirm(server)
        self.assert_pins(server, new)

    @decorators.idempotent_id('bcbfed89-372b-4c5b-be92-a14c1e84eaed')
    def test_cold_migration(self) -> None:
        if not CONF.compute_feature_enabled.cold_migration:
            raise self.skipException('cold migration is not available')
        server, guest = self.boot_for_migration()
        source = self.host_of(server)
        self.admin_servers_client.migrate_server(server)
        self.confirm(server)
        self.assertNotEqual(source, self.host_of(server))
        self.assert_pins(server, guest)

    @decorators.idempotent_id('58f766b4-0106-41ca-89c1-a17f8e1dbc27')
    def test_live_migration(self) -> None:
        if not CONF.compute_feature_enabled.live_migration:
            raise self.skipException('live migration is not available')
        server, guest = self.boot_for_migration()
        source = self.host_of(server)
        self.admin_servers_client.live_migrate_server(
            server, host=None, block_migration='auto'
        )
        self.wait_for_status(server, 'ACTIVE')
        self.assertNotEqual(source, self.host_of(server))
        self.assert_pins(server, guest)
