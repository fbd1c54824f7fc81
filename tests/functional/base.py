# SPDX-License-Identifier: Apache-2.0
"""A cloud that can check the promises on every host."""

import collections
import hashlib
import json
import os
import pathlib
import shutil
import subprocess

from nova import objects
from nova.tests.fixtures import libvirt as fakelibvirt
from nova.tests.functional.api import client

from nova_epyc.testing import cloud
from nova_epyc.testing import hypervisor
from nova_epyc.testing import machine
from nova_epyc.toolkit.readers import parts
from tests import oracle

PINNED = {'hw:cpu_policy': 'dedicated'}
HUGE = {'hw:mem_page_size': '1GB'}
GIB = 1024


def l3(level, **specs):
    """Return a pinned flavor's extra specs. Each keyword gets ``hw:``."""
    extra = {f'hw:{name}': value for name, value in specs.items()}
    return {**PINNED, 'hw:l3_pinning': level, **extra}


def _small(part, kept=None, **kwargs):
    kwargs = {'memory_gib': 64, 'huge_pages': 16, **kwargs}
    return machine.of_host(parts.synthetic(part, **kwargs), kept)


def rome(**kwargs):
    """Return a machine with 2 x 4 CCXs of 4 cores; 2 x 1 are shared."""
    return _small(parts.Part('rome', 2, 4), **kwargs)


def milan(**kwargs):
    """Return a machine with 2 x 4 CCXs of 8 cores; 2 x 1 are shared."""
    return _small(parts.Part('milan', 4, 8), **kwargs)


def offer_gpus(case):
    """Let flavors ask for the fake libvirt's PCI devices as ``gpu``."""
    ids = {
        'vendor_id': fakelibvirt.PCI_VEND_ID,
        'product_id': fakelibvirt.PCI_PROD_ID,
    }
    alias = {**ids, 'name': 'gpu', 'device_type': 'type-PCI'}
    case.flags(
        device_spec=[json.dumps(ids)],
        alias=[json.dumps(alias)],
        group='pci',
    )


def host_of(server):
    return server['OS-EXT-SRV-ATTR:host']


class TestCase(cloud.Cloud):
    SHORTCUTS = True

    def setUp(self):
        super().setUp()
        self.hardware = {}
        if directory := os.environ.get('NOVA_EPYC_XML_DIR'):
            self._keep_xml(pathlib.Path(directory))

    def _keep_xml(self, directory):
        """Save the XML of started guests, for the lab's real libvirt."""
        run = hypervisor.Domain.run

        def keep(domain, flags=0):
            run(domain, flags)
            if ' dies=' in domain.xml:
                name = hashlib.sha256(domain.xml.encode()).hexdigest()
                (directory / f'{name}.xml').write_text(domain.xml)

        self.patch(hypervisor.Domain, 'run', keep)

    def add_host(self, name, host, cell=None):
        libvirt = super().add_host(name, host, cell)
        offline, libvirt.offline = libvirt.offline, 0
        self.hardware[name] = oracle.Hardware(
            libvirt.getCapabilities(), host.host.generation.l3s_per_ccd
        )
        libvirt.offline = offline
        return libvirt

    @property
    def log(self):
        return self.stdlog.logger.output

    def active(self, flavor, image=None, **fields):
        server = self.boot(flavor, image, **fields)
        self.assertEqual('ACTIVE', server['status'], server.get('fault'))
        return server

    def refused(self, flavor, image=None, **fields):
        """Boot a server that must fail, and return its fault."""
        server = self.boot(flavor, image, **fields)
        self.assertEqual('ERROR', server['status'])
        self.assertIsNone(host_of(server))
        self.wait_for(
            lambda: not self._get_allocations_by_server_uuid(server['id']),
            'its allocations to be freed',
        )
        return self.wait_for(
            lambda: self.api.get_server(server['id']).get('fault'), 'a fault'
        )['message']

    def rejected(self, status, call, *args, **kwargs):
        """Make a request that must fail, and return the response's text."""
        error = self.assertRaises(
            client.OpenStackApiException, call, *args, **kwargs
        )
        self.assertEqual(status, error.response.status_code, str(error))
        return error.response.text

    def failed_reboot(self, server):
        """Hard-reboot a server that must not start, and return its fault."""
        # With casts made calls, the driver's error comes back as a 500.
        self.rejected(500, self.act, server, 'reboot', {'type': 'HARD'})
        domains = self.hypervisors[host_of(server)].domains()
        self.assertNotIn(server['id'], domains)
        return self.settled(server)['fault']['message']

    def domain(self, server):
        return oracle.Domain(self.xml(server))

    def stats(self, host):
        self.audit_hosts()
        return self.compute_node(host).stats

    def owned(self, server):
        topology = self.instance(server).numa_topology
        return topology.cpu_pinning | topology.cpuset_reserved

    def move(self, server, action, body=None):
        """Run an action that migrates, and return the server and status."""
        before = len(self._migrations(server))
        try:
            self.api.post_server_action(server['id'], {action: body})
        except client.OpenStackApiException:
            # With casts made calls, a refusal comes back as the response.
            if len(self._migrations(server)) == before:
                raise

        def ended():
            moves = self._migrations(server)
            status = len(moves) > before and moves[-1]['status']
            ends = ('completed', 'done', 'error', 'failed', 'finished')
            return status if status in ends else None

        status = self.wait_for(ended, 'a migration')
        return self.settled(server), status

    def _migrations(self, server):
        path = f'/os-migrations?instance_uuid={server["id"]}'
        moves = self.api.api_get(path).body['migrations']
        return sorted(moves, key=lambda each: each['id'])

    def live_migrate(self, server, host=None):
        body = {'host': host, 'block_migration': 'auto'}
        server, status = self.move(server, 'os-migrateLive', body)
        # The source drops its claim after the migration reads as completed.
        self.audit_hosts()
        return server, status

    def resize(self, server, flavor):
        server, status = self.move(server, 'resize', {'flavorRef': flavor})
        self.assertEqual('finished', status)
        return server

    def finish_resize(self, server, action):
        self.api.post_server_action(server['id'], {action: None})
        self.wait_for(
            lambda: (
                self._migrations(server)[-1]['status']
                in ('confirmed', 'reverted')
            ),
            'the resize to end',
        )
        return self.settled(server)

    def disable(self, host, status='disabled'):
        service = self.api.get_services(host=host, binary='nova-compute')[0]
        self.api.put_service(service['id'], {'status': status})

    def assert_valid_xml(self, xml):
        if not all(map(shutil.which, ('virt-xml-validate', 'xmllint'))):
            self.skipTest('virt-xml-validate or xmllint is not installed')
        done = subprocess.run(
            ['virt-xml-validate', '-', 'domain'],
            input=xml,
            capture_output=True,
            text=True,
        )
        self.assertEqual(0, done.returncode, done.stderr)

    def assert_promises(self):
        """Check every guest's XML, and that no host leaks a CPU or a page."""
        for name in self.computes:
            with self._in_cell(name) as context:
                guests = objects.InstanceList.get_by_host(
                    context, name, ['flavor', 'numa_topology']
                )
                held = [guest.numa_topology for guest in guests]
                held += self._held_for_revert(context, name)
            self._assert_accounting(name, filter(None, held))
            domains = {
                uuid: oracle.Domain(xml)
                for uuid, xml in self.hypervisors[name].domains().items()
                if uuid in {guest.uuid for guest in guests}
            }
            for guest in guests:
                if guest.flavor.extra_specs.get('hw:l3_pinning'):
                    self._assert_guest(self.hardware[name], guest, domains)

    def _held_for_revert(self, context, name):
        return [
            move.instance.migration_context.old_numa_topology
            for move in objects.MigrationList.get_in_progress_by_host_and_node(
                context, name, name
            )
            if move.status == 'finished' and move.source_compute == name
        ]

    def _assert_accounting(self, name, topologies):
        cpus, memory = [], collections.Counter()
        for topology in topologies:
            cpus += [*topology.cpu_pinning, *topology.cpuset_reserved]
            for cell in topology.cells:
                memory[cell.id, cell.pagesize or 4] += cell.memory * 1024
        cells = self.host_topology(name).cells
        self.assertEqual(
            sorted(cpus), sorted(c for cell in cells for c in cell.pinned_cpus)
        )
        self.assertEqual(
            dict(memory),
            {
                (cell.id, pool.size_kb): pool.used * pool.size_kb
                for cell in cells
                for pool in cell.mempages
                if pool.used
            },
        )

    def _assert_guest(self, hardware, guest, domains):
        specs, topology = guest.flavor.extra_specs, guest.numa_topology
        domain, level = domains[guest.uuid], specs['hw:l3_pinning']
        for cell in topology.cells:
            for vcpu, cpu in cell.cpu_pinning.items():
                self.assertEqual({cpu}, domain.cpusets[vcpu])
                self.assertIn(cpu, hardware.nodes[cell.id])
        self.assertEqual([cell.id for cell in topology.cells], domain.nodes)

        owned = topology.cpu_pinning | topology.cpuset_reserved
        self.assertEqual(owned, set().union(*hardware.touched(level, owned)))
        for uuid, other in domains.items():
            if uuid != guest.uuid:
                self.assertEqual(set(), owned & other.runs_on)

        claims_l3 = (
            level in ('ccd', 'ccx')
            and specs.get('hw:l3_topology') != 'flat'
            and specs.get('hw:cpu_policy') != 'mixed'
            and not {'hw:cpu_sockets', 'hw:cpu_cores'} & set(specs)
        )
        self.assertEqual(
            [],
            oracle.lies(
                hardware, domain.cpusets, domain.shape, domain.cells, claims_l3
            ),
        )

    def assert_promises_through_audit(self):
        self.assert_promises()
        self.audit_hosts()
        self.assert_promises()
