# SPDX-License-Identifier: Apache-2.0
"""Reads a guest's view from Nova's configuration, and writes ours back.

Nova has already written the pins, the strict memory nodes and the huge pages
from its own record of the instance.
"""

from collections.abc import Iterable
from typing import Any

from nova.virt.libvirt import config

from nova_epyc.core.guest import addressing
from nova_epyc.core.guest import cpu_model
from nova_epyc.core.guest import distances
from nova_epyc.core.guest.shapes import Shape
from nova_epyc.core.guest.view import AddressWidth
from nova_epyc.core.guest.view import GuestView
from nova_epyc.virt import elements


def read(guest: Any, *, x86: bool) -> GuestView:
    """Return the view that Nova's ``LibvirtConfigGuest`` describes."""
    cpu, width = guest.cpu, guest.cpu.maxphysaddr
    features = {each.name: each.policy for each in cpu.features}
    pmus = _of_class(guest.features, config.LibvirtConfigGuestFeaturePMU)
    iommus = _of_class(guest.devices, config.LibvirtConfigGuestIOMMU)
    hidden = _of_class(
        guest.features, config.LibvirtConfigGuestFeatureKvmHidden
    )
    security = guest.launch_security
    return GuestView(
        cpu=cpu_model.GuestCpu(cpu.mode, cpu.model, features),
        shape=Shape(cpu.sockets, 1, cpu.cores, cpu.threads),
        machine_type=guest.os_mach_type or '',
        x86=x86,
        huge_pages=bool(guest.membacking and guest.membacking.hugepages),
        locked_memory=bool(guest.membacking and guest.membacking.locked),
        encrypted=bool(security),
        snp=bool(security) and security.format_dom().get('type') == 'sev-snp',
        kvm_hidden=bool(hidden),
        address_width=AddressWidth(width.mode, width.bits) if width else None,
        pmu=pmus[0].state if pmus else None,
        iommu=iommus[0].model if iommus else None,
    )


def write(guest: Any, stock: GuestView, shown: GuestView) -> None:
    """Change Nova's guest config where ``shown`` differs from ``stock``."""
    if shown.cpu != stock.cpu:
        _set_cpu(guest, shown.cpu)
    if shown.pmu != stock.pmu:
        guest.add_feature(config.LibvirtConfigGuestFeaturePMU(shown.pmu))
    if (width := shown.address_width) and width != stock.address_width:
        element = guest.cpu.maxphysaddr = elements.MaxPhysAddr()
        element.mode, element.bits, element.limit = width
    if shown.paravirtual_waits:
        guest.add_feature(elements.PvSpinlock())
        guest.add_feature(elements.KvmFeatures('poll-control'))
    if shown.dedicated_hint:
        # Poll control lets the guest stop the host from polling as well.
        kvm = elements.KvmFeatures('hint-dedicated', 'poll-control')
        guest.add_feature(kvm)
    if shown.pit_discards:
        for timer in guest.clock.timers:
            if timer.name == 'pit':
                timer.tickpolicy = 'discard'
    if shown.reshaped:
        guest.cpu = elements.CpuWithDies.extending(
            guest.cpu, **shown.shape._asdict()
        )
    if shown.distances and guest.cpu.numa:
        _set_distances(guest.cpu.numa, shown.distances)
    if shown.static_memory:
        _make_memory_static(guest, locked=shown.locked_memory)
    if shown.iommu != stock.iommu:
        _add_iommu(guest, shown)
    if shown.split_irqchip:
        guest.add_feature(config.LibvirtConfigGuestFeatureIOAPIC())


def _of_class(items: Iterable[Any], kind: type) -> list[Any]:
    return [each for each in items if isinstance(each, kind)]


def _set_cpu(guest: Any, cpu: cpu_model.GuestCpu) -> None:
    guest.cpu.mode, guest.cpu.model = cpu.mode, cpu.model
    guest.cpu.features = {
        config.LibvirtConfigGuestCPUFeature(name, policy)
        for name, policy in cpu.features.items()
    }


def _set_distances(numa: Any, table: distances.Table) -> None:
    numa.cells = [
        elements.NumaCell.extending(cell, distances=row)
        for cell, row in zip(numa.cells, table, strict=True)
    ]


def _make_memory_static(guest: Any, *, locked: bool) -> None:
    if not guest.membacking:
        guest.membacking = config.LibvirtConfigGuestMemoryBacking()
    guest.membacking.locked = locked
    guest.membacking.sharedpages = False
    guest.devices = [
        elements.StaticBalloon.extending(device)
        if isinstance(device, config.LibvirtConfigMemoryBalloon)
        else device
        for device in guest.devices
    ]


def _add_iommu(guest: Any, shown: GuestView) -> None:
    iommu = elements.Iommu()
    iommu.model = shown.iommu
    iommu.dma_translation = shown.dma_translation
    iommu.interrupt_remapping = iommu.eim = True
    # QEMU refuses to pass a PCI device through without it.
    iommu.caching_mode = True
    iommu.aw_bits = addressing.IOMMU_ADDRESS_BITS
    guest.add_device(iommu)
