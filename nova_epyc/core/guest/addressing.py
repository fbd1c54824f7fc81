# SPDX-License-Identifier: Apache-2.0
"""What a guest needs for high APIC ids and for high memory addresses."""

from nova_epyc.core.guest import shapes

#: The address bits that QEMU gives a named CPU model.
DEFAULT_ADDRESS_BITS = 40
#: The address bits that every EPYC generation has. Genoa and later have 52.
COMMON_ADDRESS_BITS = 48
#: The address bits that libvirt can emulate on every generation. Its limit is
#: from Linux, which subtracts the bits that memory encryption uses.
COMMON_EMULATED_BITS = 43
#: Room for device BARs beyond QEMU's own 64-bit PCI window, in MiB.
DEVICE_ROOM_MIB = 32 * 1024
#: The width of the Intel IOMMU. Before QEMU 9.2 its default is 39 bits, and
#: DMA above 512 GiB faults.
IOMMU_ADDRESS_BITS = 48

# xAPIC has 8 bits, and the last id is the broadcast address.
_BROADCAST_ID = 255
# libvirt 11.3 refuses more vCPUs than this without an IOMMU.
_MOST_VCPUS_WITHOUT_IOMMU = 255
_GIB = 1024
# On AMD, QEMU keeps RAM out of the HyperTransport range by moving all that
# is above 4 GiB to above 1 TiB.
_HYPERTRANSPORT_MIB = 1012 * _GIB
_RELOCATED_MIB = 1024 * _GIB


def highest_apic_id(shape: shapes.Shape) -> int:
    return shape.apic_id(shape.vcpus - 1)


def needs_x2apic(shape: shapes.Shape) -> bool:
    """Return whether a shape has APIC ids that xAPIC's 8 bits miss."""
    return highest_apic_id(shape) >= _BROADCAST_ID


def needs_q35(vcpus: int) -> bool:
    """Tell whether so many vCPUs need x2APIC, whatever their shape."""
    return vcpus > _BROADCAST_ID


def machine_type_fault(shape: shapes.Shape, machine_type: str) -> str | None:
    """Return why a shape cannot boot on a machine type, or None."""
    if 'q35' in machine_type or not needs_x2apic(shape):
        return None
    return (
        f'needs hw_machine_type=q35 because its APIC ids reach '
        f'{highest_apic_id(shape)}; it would get {machine_type}'
    )


def encryption_fault(
    shape: shapes.Shape, *, extended_ids: bool = False
) -> str | None:
    """Return why a guest of a shape cannot have encrypted memory, or None.

    :param extended_ids: Whether the guest is sure to use KVM's extended
        destination ids, which reach high APIC ids without an IOMMU.
    """
    if not needs_x2apic(shape):
        return None
    if extended_ids and shape.vcpus <= _MOST_VCPUS_WITHOUT_IOMMU:
        return None
    return (
        f'needs an IOMMU because its APIC ids reach {highest_apic_id(shape)}, '
        f"and QEMU cannot read an IOMMU's tables in encrypted memory; give "
        f'it fewer vCPUs, or try hw:l3_topology=flat'
    )


def address_bits(
    memory_mib: int, machine_type: str, spare_mib: int = 0
) -> int:
    """Return the physical address bits that reach all of a guest's memory."""
    low, window = (2, 32) if 'q35' in machine_type else (3, 2)
    above = max(0, memory_mib - low * _GIB) + window * _GIB + spare_mib
    top = 4 * _GIB + above
    if top >= _HYPERTRANSPORT_MIB:
        top = _RELOCATED_MIB + above
    return ((top << 20) - 1).bit_length()
