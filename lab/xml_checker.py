# SPDX-License-Identifier: Apache-2.0
"""Ask a real libvirtd whether it would start a guest, without starting it."""

import collections
import copy
import re

import libvirt
from lxml import etree

from lab import cpulist
from lab import device_guest
from lab import errors
from lab import hosts
from lab import machines

#: The CPU model to try in place of each that libvirt or QEMU lacks. libvirt
#: checks Turin in the way that it checks a versioned model.
_FALLBACK_MODELS = {
    'EPYC-Turin': 'EPYC-Genoa-v1',
    'EPYC-Genoa-v1': 'EPYC-Genoa',
    'EPYC-Genoa': 'EPYC-Milan',
    'EPYC-Milan-v2': 'EPYC-Milan',
}
_STRICT_MODEL = re.compile(r'EPYC-Turin|.*-v[0-9]+')


class XmlChecker:
    """Checks domain XML on a libvirtd, and counts changes made to the XML."""

    def __init__(self, machine: machines.Machine) -> None:
        self._machine = machine
        self._connection = hosts.connect(machine)
        capabilities = etree.fromstring(self._connection.getCapabilities())
        self._has_kvm = bool(capabilities.findall('.//domain[@type="kvm"]'))
        self._accepted_cpus: set[tuple[str, ...]] = set()
        self.models = hosts.cpu_models(machine)
        self.changes: collections.Counter[str] = collections.Counter()

    def close(self) -> None:
        self._connection.close()

    def convert(self, name: str, xml: str) -> str:
        """Define a domain from XML, and return its QEMU command line."""
        domain = etree.fromstring(xml)
        self._adapt(domain)
        try:
            self._check_cpu(domain)
            defined = self._connection.defineXMLFlags(
                etree.tostring(domain, encoding='unicode'),
                libvirt.VIR_DOMAIN_DEFINE_VALIDATE,
            )
            try:
                kept = defined.XMLDesc()
                command = self._connection.domainXMLToNative('qemu-argv', kept)
            finally:
                defined.undefineFlags(libvirt.VIR_DOMAIN_UNDEFINE_NVRAM)
        except libvirt.libvirtError as exc:
            raise errors.LabError(f'libvirt refuses {name}: {exc}') from None
        for path in ('cputune/vcpupin', 'cpu/numa/cell/distances/sibling'):
            errors.require_equal(
                f'{name}: {path} as libvirt kept it',
                _attributes(etree.fromstring(kept), path),
                _attributes(domain, path),
            )
        return str(command)

    def _check_cpu(self, domain: etree._Element) -> None:
        """Have libvirt compare a named model with its host, as under KVM.

        That host is the emulator, which offers the same on every machine:
        see ``fakes/kvm_features.c``.
        """
        model = domain.findtext('cpu[@mode="custom"]/model')
        if model is None:
            return
        kind = (model, *_attributes(domain, 'cpu/feature'))
        if kind in self._accepted_cpus:
            return
        emulated = copy.deepcopy(domain)
        emulated.set('type', 'qemu')
        [cpu] = emulated.findall('cpu')
        cpu.set('check', 'partial')
        # For the other models libvirt also reads a KVM host's own CPUID,
        # where it finds this feature.
        if not _STRICT_MODEL.fullmatch(model):
            for feature in cpu.findall('feature[@name="topoext"]'):
                cpu.remove(feature)
        self._connection.domainXMLToNative(
            'qemu-argv', etree.tostring(emulated, encoding='unicode')
        )
        self._accepted_cpus.add(kind)

    def _adapt(self, domain: etree._Element) -> None:
        """Change the parts of a domain that this machine cannot serve."""
        if not self._has_kvm:
            domain.set('type', 'qemu')
            self.changes['KVM replaced by emulation'] += 1
            for cpu in domain.iterfind('cpu[@mode="host-passthrough"]'):
                cpu.set('mode', 'maximum')
        # Or libvirt would compare the model with this machine's own CPU.
        for cpu in domain.iterfind('cpu[@mode="custom"]'):
            cpu.set('check', 'none')
        for model in domain.iterfind('cpu/model'):
            name = model.text or ''
            while name in _FALLBACK_MODELS and name not in self.models:
                name = _FALLBACK_MODELS[name]
            if name != model.text:
                self.changes[f'{model.text} replaced by {name}'] += 1
                model.text = name
        # libvirt refuses to bind memory to a node that its host lacks.
        bindings = domain.findall('numatune/*')
        nodes = set().union(
            *(cpulist.parse(b.get('nodeset', '0')) for b in bindings)
        )
        if not nodes.issubset(self._machine.nodes):
            self.changes['memory bound to node 0'] += 1
            for binding in bindings:
                binding.set('nodeset', '0')
        [devices] = domain.findall('devices')
        for device in devices.findall('hostdev[address]'):
            devices.replace(device, device_guest.stand_in(device))
            self.changes['a device on a cell replaced by an emulated one'] += 1
        for volume in devices.findall('disk/source[@protocol="fake"]/..'):
            devices.remove(volume)
            self.changes["a volume of Nova's fake driver removed"] += 1
        # libvirt refuses the attributes that stock Nova gives this model.
        for iommu in devices.findall('iommu[@model="virtio"][driver]'):
            etree.strip_elements(iommu, 'driver')
            self.changes["Nova's attributes of a virtio IOMMU removed"] += 1
        # The loader is Nova's. Debian 12 has no stateless firmware, and its
        # libvirt refuses the secure flag when it picks the firmware itself.
        for path in (
            'os/loader',
            'os/nvram',
            'launchSecurity',
            'devices/hostdev',
            'devices/interface',
        ):
            if domain.find(path) is not None:
                etree.strip_elements(domain, path.rpartition('/')[2])
                self.changes[f'{path} removed'] += 1


def _attributes(root: etree._Element, path: str) -> list[str]:
    return sorted(str(sorted(each.items())) for each in root.iterfind(path))
