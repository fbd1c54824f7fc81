# SPDX-License-Identifier: Apache-2.0
"""What libvirt 11.3 refuses of the XML that nova-epyc writes, under KVM.

Nova's fake libvirt takes anything.
"""

import math
import re
from typing import Any

from nova_epyc.core.guest import cpu_model
from nova_epyc.testing import machine

# Models from before libvirt 10.10 are checked against the host's own CPUID,
# which has topoext. Later ones are checked against what QEMU reports.
_LATER_MODEL = re.compile(r'EPYC-Turin|.*-v[0-9]+')
_XAPIC_VCPUS = 255


def define_fault(domain: Any) -> str | None:
    """Say why libvirt would not define a domain, if so."""
    vcpus = int(domain.findtext('vcpu'))
    for topology in domain.iterfind('cpu/topology'):
        if math.prod(map(int, topology.values())) != vcpus:
            return 'the CPU topology does not match the count of vCPUs'
    for width in domain.iterfind('cpu/maxphysaddr[@bits]'):
        if int(width.get('bits')) > machine.ADDRESS_BITS:
            return 'the guest has more address bits than the host'
    if vcpus > _XAPIC_VCPUS and not domain.xpath('*/iommu/driver[@eim="on"]'):
        return 'so many vCPUs need an IOMMU with extended interrupt mode'
    if domain.xpath('*/iommu[@model="intel"]') and not domain.xpath(
        'os/type[contains(@machine, "q35")]'
    ):
        return 'the Intel IOMMU needs a q35 machine'
    if domain.xpath('*/iommu/driver[@intremap="on"]') and not domain.xpath(
        'features/ioapic[@driver="qemu"]'
    ):
        return "interrupt remapping needs QEMU's own I/O APIC"
    return _device_fault(domain)


def _device_fault(domain: Any) -> str | None:
    if domain.xpath('*/*/driver[@iothread]') and not domain.xpath('iothreads'):
        return 'a device names an I/O thread that is not defined'
    if domain.xpath('*/disk[driver/@iothread]/target[@bus!="virtio"]'):
        return 'I/O threads are not available for this bus'
    if domain.xpath('*/controller[@model="pcie-expander-bus"]') and not (
        domain.xpath('os/type[contains(@machine, "q35")]')
    ):
        return 'a pcie-expander-bus needs a q35 machine'
    addresses = [
        tuple(each.items())
        for each in domain.iterfind('devices/*/address[@type="pci"]')
    ]
    if len(addresses) != len(set(addresses)):
        return 'attempted double use of a PCI address'
    return None


def start_fault(cpu: Any, host: cpu_model.HostCpu) -> str | None:
    """Say why libvirt would not start a domain with this ``<cpu>``, if so."""
    if cpu is None or cpu.get('mode') != 'custom':
        return None
    model = cpu.findtext('model')
    if model not in host.usable:
        return f'unknown CPU model {model}'
    missing = _missing(cpu, host)
    if not _LATER_MODEL.fullmatch(model):
        missing.discard(cpu_model.TOPOEXT)
    if missing:
        names = ', '.join(sorted(missing))
        return f'Host CPU does not provide required features: {names}'
    return None


def is_compatible(cpu: Any, host: cpu_model.HostCpu) -> bool:
    """Compare as ``virsh hypervisor-cpu-compare`` does, by asking QEMU."""
    model = cpu.findtext('model')
    return (model is None or model in host.usable) and not _missing(cpu, host)


def _missing(cpu: Any, host: cpu_model.HostCpu) -> set[str]:
    """Return the features that a CPU needs and QEMU does not report."""
    model = cpu.findtext('model')
    absent = {k for k, policy in host.features.items() if policy == 'disable'}
    blockers = absent if model == host.model else host.blockers.get(model, ())
    disabled = cpu.xpath('feature[@policy="disable"]/@name')
    required = cpu.xpath('feature[@policy="require"]/@name')
    return ({*blockers} - {*disabled}) | (
        {*required} & {*absent, cpu_model.TOPOEXT}
    )
