# SPDX-License-Identifier: Apache-2.0
"""The keys for low latency, the I/O thread and the cells of devices."""

import dataclasses
import json

from lxml import etree
from nova.tests.fixtures import libvirt as fakelibvirt
from nova.tests.functional.libvirt import base as nova_base
from nova.virt.libvirt import config
from nova.virt.libvirt import utils

from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.testing import hypervisor
from nova_epyc.testing import machine
from nova_epyc.virt import io_thread_moves
from tests import oracle
from tests import pci_oracle
from tests.functional import base
from tests.functional import test_images

LATENCY = {'hw:epyc_low_latency': 'true'}
IO_THREAD = {'hw:epyc_io_thread': 'true'}
DEVICE_NODES = {'hw:epyc_device_nodes': 'true'}
ALL = LATENCY | IO_THREAD | DEVICE_NODES
VOLUME = '9a695496-44aa-4404-b2cc-ccab2501f87e'
MDEV = '4b20d080-1b54-4048-85b3-a6a62d165c01'


def io_cpus(xml):
    [cpus] = etree.XML(xml).xpath('cputune/iothreadpin/@cpuset')
    return oracle.cpulist(cpus)


def threaded(xml):
    """Return the disks and controllers that use the I/O thread."""
    return etree.XML(xml).xpath(
        'devices/disk[driver/@iothread=1]/target/@dev'
        '| devices/controller[driver/@iothread=1]/@model'
    )


class TestCase(test_images.TestCase):
    def found(self, server, path):
        return etree.XML(self.xml(server)).xpath(path)

    def libvirt_domain(self, server):
        libvirt = self.hypervisors[base.host_of(self.settled(server))]
        return libvirt.lookupByUUIDString(server['id'])

    def assert_tuned(self, server, disks):
        """Check all three keys, in the running domain and its definition."""
        fence = self.instance(server).numa_topology.cpuset_reserved
        domain = self.libvirt_domain(server)
        for xml in domain.xml, domain.stored:
            self.assertEqual(fence, io_cpus(xml))
            self.assertEqual(disks, threaded(xml))
        self.assertEqual(
            ['hint-dedicated', 'poll-control'],
            [each.tag for each in self.found(server, 'features/kvm/*')],
        )
        self.assertEqual(
            ['discard'],
            self.found(server, 'clock/timer[@name="pit"]/@tickpolicy'),
        )
        self.assertEqual(['0'], self.found(server, '*/*/target/node/text()'))
        self.assert_promises()

    def tuning_findings(self, server, edit=lambda xml: xml):
        host = base.host_of(self.settled(server))
        options = self.domain_options(host, edit)
        rows = json.loads(self.cli('audit', '-f=json', *options)[1])
        return [r['message'] for r in rows if r['code'] == 'tuning-differs']


class LifeCycleTest(TestCase):
    def test_the_keys_hold_through_every_operation(self):
        self.flags(cpu_power_management=True, group='libvirt')
        self.add_host('a', base.rome())
        # The guest's first CPUs on 'a' are another guest's on 'b'.
        self.add_host('b', base.rome())
        neighbour = self.active(self.flavor(8, base.l3('ccx')), host='b')
        q35 = self.image(hw_machine_type='q35')
        server = self.active(
            self.flavor(6, base.l3('ccx') | ALL), q35, host='a'
        )
        self.assertEqual(self.owned(neighbour), self.owned(server))
        self.assert_tuned(server, ['vda'])
        self.assert_valid_xml(self.xml(server))

        self.api.post_server_volume(
            server['id'], {'volumeAttachment': {'volumeId': VOLUME}}
        )
        disks = ['vda', 'vdb']
        self.assert_tuned(server, disks)

        arrived, run = [], hypervisor.Domain.run

        def record(domain, flags=0):
            arrived.append(domain.stored)
            run(domain, flags)

        self.patch(hypervisor.Domain, 'run', record)
        self.assertEqual('completed', self.live_migrate(server)[1])
        self.assertLessEqual(io_cpus(arrived[0]), self.owned(server))
        self.assert_tuned(server, disks)
        offline = self.hypervisors['b'].offline
        self.assertFalse(any(offline >> n & 1 for n in self.owned(server)))

        self.assertEqual([], self.tuning_findings(server))
        for old, new, said in (
            ('hint-dedicated', 'pv-ipi', 'hw:epyc_low_latency'),
            ('"discard"', '"delay"', 'hw:epyc_low_latency'),
            ('pcie-expander-bus', 'pci-bridge', 'hw:epyc_device_nodes'),
            (' iothread="1"', '', 'serves vda, vdb'),
        ):
            [message] = self.tuning_findings(
                server, lambda xml, edit=(old, new): self.spoiled(xml, *edit)
            )
            self.assertIn(said, message)

        self.hypervisors['b'].fail_migrations = True
        self.assertNotEqual('completed', self.live_migrate(server)[1])
        self.assert_tuned(server, disks)
        self.resize(server, self.flavor(2, base.l3('core')))
        self.assertEqual([], threaded(self.xml(server)))
        self.finish_resize(server, 'revertResize')
        self.assert_tuned(server, disks)
        self.evacuate(server)
        self.assert_tuned(server, disks)

        # No image makes the keys fail.
        self.rescue(server, self.image(hw_machine_type='pc'))
        self.assertEqual([], self.found(server, '*/*/target/node'))
        self.act(server, 'unrescue')
        self.assert_tuned(server, disks)
        self.rebuild(
            server,
            self.image(
                hw_disk_bus='scsi',
                hw_scsi_model='virtio-scsi',
                img_hide_hypervisor_id='true',
            ),
        )
        self.assertIn('virtio-scsi', threaded(self.xml(server)))
        self.assertEqual(
            ['hidden'], [e.tag for e in self.found(server, 'features/kvm/*')]
        )

    def spoiled(self, xml, old, new):
        """Edit a domain's XML, except the pin of its I/O thread."""
        head, devices, tail = xml.partition('<devices>')
        if 'iothread' not in old:
            head = head.replace(old, new)
        return head + devices + tail.replace(old, new)


class FleetTest(TestCase):
    def test_flavors_hosts_and_the_way_back(self):
        for name in 'ab':
            self.add_host(name, base.rome())
        mixed = {'hw:cpu_policy': 'mixed', 'hw:cpu_dedicated_mask': '0'}
        for specs, said in (
            (LATENCY, 'needs hw:cpu_policy=dedicated'),
            (LATENCY | mixed, 'no vCPU floats'),
            (IO_THREAD | base.PINNED, 'needs hw:l3_pinning'),
            (DEVICE_NODES, 'needs a flavor with a NUMA topology'),
        ):
            flavor = self.flavor(2, specs)
            self.assertIn(said, self.rejected(400, self.create, flavor))

        # Turned off, the keys leave Nova's own XML.
        off = self.flavor(2, base.PINNED | dict.fromkeys(ALL, 'false'))
        q35 = self.image(hw_machine_type='q35')
        plain = self.active(off, q35)
        self.assertEqual([], threaded(self.xml(plain)))
        self.assertEqual(
            [], self.found(plain, '*/kvm | */controller[@type="pci"]')
        )
        self.delete(plain)

        # With no fence, the I/O thread runs with the emulator thread.
        specs = base.l3('ccx') | ALL
        server = self.active(self.flavor(8, specs), q35, host='a')
        self.assertEqual(
            self.domain(server).emulator, io_cpus(self.xml(server))
        )
        self.assert_as_planned(server, specs)

        driver = self.computes['b'].driver
        driver.epyc_allocator = Allocator(
            dataclasses.replace(driver.epyc_host_map, features=frozenset())
        )
        self.audit_hosts()
        for needs in (
            base.PINNED | LATENCY,
            base.l3('ccx') | IO_THREAD,
            {'hw:numa_nodes': '1'} | DEVICE_NODES,
        ):
            self.refused(self.flavor(2, needs), host='b')
        self.assertIn('earlier release', self.log)

        # Before release 33, the stock driver would send the thread's old pin.
        self.restart_host('b')
        self.active(self.flavor(8, base.l3('ccx')), host='b')
        self.restart_host('a', driver=machine.STOCK_DRIVER)
        self.audit_hosts()
        moved = self.live_migrate(server)[1] == 'completed'
        self.assertEqual(io_thread_moves.NOVA_MOVES_PIN, moved)
        self.assert_promises()

        self.uninstall()
        self.act(server, 'reboot', {'type': 'HARD'})
        self.assertEqual([], threaded(self.xml(server)))
        self.assertEqual([], self.found(server, '*/kvm | */*/target/node'))

    def assert_as_planned(self, server, specs):
        keys = ','.join(f'{key}={value}' for key, value in specs.items())
        [row] = self.rows(
            *('plan', '2x7742', f'--flavor=vcpus=8,{keys}'),
            '--image-property=hw_machine_type=q35',
        )
        planned = etree.XML(row['xml'])
        self.assertEqual(
            oracle.Domain(row['xml']).emulator, io_cpus(row['xml'])
        )
        for path in (
            'iothreads/text()',
            'features/kvm/hint-dedicated/@state',
            'features/kvm/poll-control/@state',
            'clock/timer[@name="pit"]/@tickpolicy',
            'devices/controller/target/node/text()',
        ):
            self.assertEqual(self.found(server, path), planned.xpath(path))
            self.assertTrue(planned.xpath(path), path)


class DeviceNodesTest(TestCase):
    ADDITIONAL_FILTERS = ['PciPassthroughFilter']

    def setUp(self):
        base.offer_gpus(self)
        super().setUp()
        # The fake libvirt sends no event for which Nova could wait.
        self.stub_out(
            'nova.virt.libvirt.driver.LibvirtDriver.'
            '_detach_from_live_and_wait_for_event',
            lambda _, dev, guest, *args: guest.detach_device(dev, live=True),
        )
        self.neutron = self.useFixture(nova_base.LibvirtNeutronFixture(self))
        gpu = {'product_id': fakelibvirt.PCI_PROD_ID}
        nic = {'product_id': fakelibvirt.VF_PROD_ID}
        nic['physical_network'] = 'physnet4'
        self.flags(device_spec=[json.dumps(gpu), json.dumps(nic)], group='pci')
        self.pci = fakelibvirt.HostPCIDevicesInfo(
            num_pci=3, num_pfs=1, num_vfs=2, num_mdevcap=2
        )

    def assert_on_true_cells(self, server, running, defined):
        """Check the number of devices in each XML, and each one's cell."""
        domain = self.libvirt_domain(server)
        nodes = self.domain(server).nodes
        true = {
            each.address: nodes.index(each.numa_node)
            for each in self.pci.devices.values()
        }
        for xml, count in (domain.xml, running), (domain.stored, defined):
            seen = pci_oracle.Buses(xml).cells_of_devices()
            self.assertEqual({each: true[each] for each in seen}, seen)
            self.assertEqual(count, len(seen))

    def port(self, fields):
        return self.neutron.create_port({'port': fields})['port']['id']

    def test_aliases_ports_and_mediated_devices(self):
        libvirt = self.add_host('a', base.rome().but(pci=self.pci))
        specs = base.l3('ccx', numa_nodes=2) | DEVICE_NODES
        server = self.active(
            self.flavor(4, specs | {'pci_passthrough:alias': 'gpu:3'}),
            self.image(hw_machine_type='q35'),
            networks=[
                {'port': self.port(self.neutron.network_4_port_1), 'tag': 'a'}
            ],
        )
        self.assert_on_true_cells(server, 4, 4)

        port = self.port(self.neutron.network_4_port_2)
        self.api.attach_interface(
            server['id'],
            {'interfaceAttachment': {'port_id': port, 'tag': 'b'}},
        )
        self.assert_on_true_cells(server, 5, 5)
        buses = pci_oracle.Buses(self.xml(server))
        self.assertEqual(
            sorted(map(buses.guest_address, buses.root.iter('interface'))),
            sorted(
                each.bus.address
                for each in self.instance(server).device_metadata.devices
            ),
        )

        # A suspend detaches every device, and a resume attaches them again.
        self.api.detach_interface(server['id'], port)
        before = pci_oracle.Buses(self.xml(server)).guest_addresses()
        self.act(server, 'suspend')
        self.assertEqual('ACTIVE', self.act(server, 'resume')['status'])
        # Nova does not put the port back in the definition.
        self.assert_on_true_cells(server, 4, 3)
        self.assertEqual(
            before, pci_oracle.Buses(self.xml(server)).guest_addresses()
        )

        parent = self.pci.get_all_mdev_capable_devices()[1]
        name = utils.mdev_uuid2name(MDEV)
        libvirt.mdev_info = fakelibvirt.HostMdevDevicesInfo(
            {name: fakelibvirt.FakeMdevDevice(name, 'nvidia-11', parent)}
        )
        mdev = config.LibvirtConfigGuestHostdevMDEV()
        mdev.uuid = MDEV
        driver = self.computes['a'].driver
        guest = driver._host.get_guest(self.instance(server))
        driver._attach_mediated_devices(guest, [mdev])
        self.assertEqual(
            self.domain(server).nodes.index(1),
            pci_oracle.Buses(self.xml(server)).cells_of_devices()[MDEV],
        )
