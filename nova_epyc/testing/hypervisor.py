# SPDX-License-Identifier: Apache-2.0
"""Nova's fake libvirt, with an EPYC's capabilities and a memory for XML."""

import collections
from collections.abc import Iterator, Mapping
import contextlib
import math
from typing import Any
from urllib import parse

from lxml import etree
from nova.tests.fixtures import libvirt as fakelibvirt

from nova_epyc.core.guest import cpu_model
from nova_epyc.core.topology import cpuset
from nova_epyc.testing import libvirt_rules
from nova_epyc.testing import machine

_SEV = """
<sev supported='yes'>
  <cbitpos>51</cbitpos><reducedPhysBits>1</reducedPhysBits>
  <maxGuests>100</maxGuests><maxESGuests>15</maxESGuests>
</sev>"""
_SNP = """
<launchSecurity supported='yes'>
  <enum name='sectype'><value>sev</value><value>sev-snp</value></enum>
</launchSecurity>"""


def _error(message: str) -> Exception:
    error: Exception = fakelibvirt.make_libvirtError(
        fakelibvirt.libvirtError,
        message,
        error_code=fakelibvirt.VIR_ERR_INTERNAL_ERROR,
    )
    return error


def _device_name(device: Any) -> list[str]:
    """Return what tells a disk, NIC or passthrough device from the others."""
    path = {'disk': 'target/@dev', 'interface': 'mac/@address'}
    return list(device.xpath(path.get(device.tag, 'source/address/@*')))


class Domain(fakelibvirt.Domain):
    """A fake domain that keeps all its XML, which Nova's fake does not."""

    def __init__(self, connection: 'Hypervisor', xml: str) -> None:
        super().__init__(connection, xml)
        #: The XML of the definition, the running domain and the managed save.
        self.stored = xml
        self.live: str | None = None
        self.saved: str | None = None
        #: For each vCPU, the nanoseconds that it has run and has waited.
        self.counters: collections.Counter[str] = collections.Counter()

    @property
    def xml(self) -> str:
        return self.live if self.live and self.isActive() else self.stored

    def XMLDesc(self, flags: int) -> str:
        inactive = flags & fakelibvirt.VIR_DOMAIN_XML_INACTIVE
        return self.stored if inactive else self.xml

    def isActive(self) -> int:
        return int(
            self._state
            in (fakelibvirt.VIR_DOMAIN_RUNNING, fakelibvirt.VIR_DOMAIN_PAUSED)
        )

    def spend(self, seconds: float, load: float, wait: float = 0) -> None:
        """Have each vCPU run and wait for these shares of some time."""
        for vcpu in range(self._def['vcpu']['number']):
            self.counters[f'vcpu.{vcpu}.time'] += int(seconds * load * 1e9)
            self.counters[f'vcpu.{vcpu}.delay'] += int(seconds * wait * 1e9)

    @contextlib.contextmanager
    def _changing(self, flags: int) -> Iterator[Any]:
        assert flags == fakelibvirt.VIR_DOMAIN_AFFECT_LIVE
        self._connection.count_change()
        root = etree.XML(self.xml)
        yield root
        self.live = etree.tostring(root, encoding='unicode')

    def _pin(
        self, tag: str, cpumap: tuple[bool, ...], flags: int, **which: str
    ) -> None:
        """Set a live pin. As in libvirt, nothing can remove one."""
        cpus = cpuset.of(cpu for cpu, used in enumerate(cpumap) if used)
        if not cpus or cpus & ~self._connection.machine.host.cpus:
            raise _error('cannot set CPU affinity')
        with self._changing(flags) as root:
            if (tune := root.find('cputune')) is None:
                tune = etree.SubElement(root, 'cputune')
            for old in tune.findall(tag):
                if which.items() <= dict(old.attrib).items():
                    tune.remove(old)
            etree.SubElement(tune, tag, which, cpuset=cpuset.to_text(cpus))

    def pinVcpuFlags(
        self, vcpu: int, cpumap: tuple[bool, ...], flags: int
    ) -> None:
        self._pin('vcpupin', cpumap, flags, vcpu=str(vcpu))

    def pinEmulator(self, cpumap: tuple[bool, ...], flags: int) -> None:
        self._pin('emulatorpin', cpumap, flags)

    def pinIOThread(
        self, thread: int, cpumap: tuple[bool, ...], flags: int
    ) -> None:
        live = flags & fakelibvirt.VIR_DOMAIN_AFFECT_LIVE
        self._pin('iothreadpin', cpumap, live, iothread=str(thread))
        if flags & fakelibvirt.VIR_DOMAIN_AFFECT_CONFIG:
            path = f'cputune/iothreadpin[@iothread="{thread}"]'
            [pin] = etree.XML(self.xml).findall(path)
            [old] = (root := etree.XML(self.stored)).findall(path)
            old.set('cpuset', pin.attrib['cpuset'])
            self.stored = etree.tostring(root, encoding='unicode')

    def attachDeviceFlags(self, xml: str, flags: int) -> None:
        super().attachDeviceFlags(xml, flags)
        with self._changing_devices(flags) as found:
            for devices in found:
                devices.append(etree.XML(xml))

    def detachDeviceFlags(self, xml: str, flags: int) -> None:
        super().detachDeviceFlags(xml, flags)
        gone = _device_name(etree.XML(xml))
        with self._changing_devices(flags) as found:
            for devices in found:
                devices[:] = [d for d in devices if _device_name(d) != gone]

    @contextlib.contextmanager
    def _changing_devices(self, flags: int) -> Iterator[list[Any]]:
        """Yield the ``<devices>`` of each XML that some flags choose."""
        roots = {}
        if flags & fakelibvirt.VIR_DOMAIN_AFFECT_CONFIG:
            roots['stored'] = etree.XML(self.stored)
        if flags != fakelibvirt.VIR_DOMAIN_AFFECT_CONFIG:
            roots['live'] = etree.XML(self.xml)
        yield [root.find('devices') for root in roots.values()]
        for name, root in roots.items():
            if fault := libvirt_rules.define_fault(root):
                raise _error(fault)
            setattr(self, name, etree.tostring(root, encoding='unicode'))

    def setMetadata(
        self, kind: int, metadata: str, key: str, uri: str, flags: int = 0
    ) -> None:
        if key == 'instance':
            return
        tag = etree.QName(uri, str(etree.XML(metadata).tag)).text

        def put(root: Any) -> None:
            etree.strip_elements(root.find('metadata'), tag)
            etree.SubElement(root.find('metadata'), tag, nsmap={key: uri})

        with self._changing(
            flags & fakelibvirt.VIR_DOMAIN_AFFECT_LIVE
        ) as root:
            put(root)
        if flags & fakelibvirt.VIR_DOMAIN_AFFECT_CONFIG:
            put(root := etree.XML(self.stored))
            self.stored = etree.tostring(root, encoding='unicode')

    def managedSave(self, flags: int) -> None:
        self.saved = self.xml
        self._state = fakelibvirt.VIR_DOMAIN_SHUTOFF
        super().managedSave(flags)

    def managedSaveGetXMLDesc(self, flags: int) -> str | None:
        return self.saved

    def managedSaveDefineXML(self, xml: str, flags: int) -> None:
        self._connection.count_change()
        self.saved = xml

    def createWithFlags(self, flags: int) -> None:
        cpu = etree.XML(self.xml).find('cpu')
        if fault := libvirt_rules.start_fault(cpu, self._connection.cpu()):
            raise _error(fault)
        self.run(flags)

    def run(self, flags: int = 0) -> None:
        """Start unchecked: a migration brings the CPU that QEMU gave it."""
        if self._connection.fail_starts:
            raise _error('this simulated host starts no guests')
        self.live = self.saved if self._has_saved_state else self.stored
        self.counters.clear()
        self.spend(0, 0)
        super().createWithFlags(flags)

    def managedSaveRemove(self, flags: int = 0) -> None:
        # Nova's fake calls this itself, and forgets the flags.
        super().managedSaveRemove(flags)

    def migrateToURI3(
        self, uri: str, params: Mapping[str, str], flags: int
    ) -> None:
        source = self._connection
        if source.fail_migrations:
            self.fail_job()
            return
        target = source.peers[parse.urlsplit(uri).hostname]
        target.defineXML(params['destination_xml']).run()
        self.complete_job()
        self.destroy()
        if flags & fakelibvirt.VIR_MIGRATE_UNDEFINE_SOURCE:
            self.undefine()


class Core:
    """A CPU's power state, in place of sysfs."""

    governor = 'performance'

    def __init__(self, hypervisor: 'Hypervisor', cpu: int) -> None:
        self._hypervisor, self._bit = hypervisor, 1 << cpu

    @property
    def online(self) -> bool:
        return not self._hypervisor.offline & self._bit

    @online.setter
    def online(self, value: bool) -> None:
        self._hypervisor.offline |= self._bit
        self._hypervisor.offline ^= self._bit if value else 0


class Hypervisor(fakelibvirt.Connection):
    def __init__(
        self,
        name: str,
        machine: machine.Machine,
        peers: Mapping[str, 'Hypervisor'],
    ) -> None:
        host = machine.host
        info = fakelibvirt.HostInfo()
        # Despite its name, Nova reads this as MiB.
        info.kB_mem = sum(node.memory_kib for node in host.nodes) // 1024
        info.cpus = host.cpus.bit_length()
        super().__init__(
            'qemu:///system',
            version=11_003_000,
            hv_version=10_001_000,
            hostname=name,
            host_info=info,
            pci_info=machine.pci,
        )
        self.machine = machine
        self.peers = peers
        self.offline: cpuset.Mask = 0
        self.fail_starts = False
        self.fail_migrations = False
        self.fail_statistics = False
        #: How many pins and the like were changed, and how many more may be.
        self.changes = 0
        self.changes_left = math.inf

    def count_change(self) -> None:
        if self.changes_left < 1:
            raise _error('this simulated host changes no more pins')
        self.changes += 1
        self.changes_left -= 1

    def getAllDomainStats(
        self, statistics: int, flags: int
    ) -> list[tuple[Domain, dict[str, int]]]:
        if self.fail_statistics:
            raise _error('this simulated host has no statistics')
        domains = list(self._vms.values())
        return [(d, dict(d.counters)) for d in domains if d.isActive()]

    def domains(self) -> dict[str, str]:
        """Return the XML of each domain, by uuid."""
        return {dom.UUIDString(): dom.xml for dom in list(self._vms.values())}

    def defineXML(self, xml: str) -> Domain:
        if fault := libvirt_rules.define_fault(etree.XML(xml)):
            raise _error(fault)
        domain = Domain(self, xml)
        known: Domain = self._vms.setdefault(domain.name(), domain)
        # Redefining a domain does not stop it.
        known.stored, known._def = xml, domain._def
        return known

    def getCPUMap(self) -> tuple[int, list[bool], int]:
        online = self.machine.host.cpus & ~self.offline
        cpus = [bool(online >> n & 1) for n in range(self.host_info.cpus)]
        return len(cpus), cpus, sum(cpus)

    def getCapabilities(self) -> str:
        root = etree.XML(super().getCapabilities())
        host = machine.host_element(self.machine, self.offline)
        root[root.index(root.findall('host')[0])] = host
        return etree.tostring(root, encoding='unicode')

    def getDomainCapabilities(
        self, emulator: Any, arch: str, *args: Any
    ) -> str:
        root = etree.XML(super().getDomainCapabilities(emulator, arch, *args))
        if arch == 'x86_64':
            cpu = machine.domain_cpu_element(self.machine)
            root[root.index(root.findall('cpu')[0])] = cpu
            features = root.findall('features')[0]
            if self.machine.sev:
                features.append(etree.XML(_SEV))
            if 'sev-snp' in self.machine.sev:
                features.append(etree.XML(_SNP))
        return etree.tostring(root, encoding='unicode')

    def cpu(self) -> cpu_model.HostCpu:
        return cpu_model.read(
            self.getDomainCapabilities(None, 'x86_64', 'q35', 'kvm', 0)
        )

    def getCPUModelNames(self, arch: str) -> list[str]:
        return list(self.cpu().usable)

    def baselineCPU(self, cpus: list[str], flags: int) -> str:
        return cpus[0]

    def compareCPU(self, xml: str, flags: int) -> int:
        return int(
            fakelibvirt.VIR_CPU_COMPARE_SUPERSET
            if libvirt_rules.is_compatible(etree.XML(xml), self.cpu())
            else fakelibvirt.VIR_CPU_COMPARE_INCOMPATIBLE
        )
