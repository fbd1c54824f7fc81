---
upgrade:
  - |
    A running guest keeps its CPU and its devices, and can still live-migrate.
    It gets the changes below at its next hard reboot or cold move.
  - |
    From libvirt 10.7, the IOMMU that a guest gets for APIC ids from 255 only
    remaps interrupts. If such a guest uses VFIO, or its kernel is too old to
    use an IOMMU without DMA translation, resize it to a flavor with
    ``hw:viommu_model=intel``, or rebuild it with ``hw_viommu_model=intel``.
features:
  - |
    An SEV-SNP guest of up to 255 vCPUs may have APIC ids from 255. It gets a
    split irqchip and no IOMMU.
  - |
    EPYC generations are matched by ranges of CPUID models. A Threadripper
    with a server's dies gets that generation's trait and its CCDs.
  - |
    Zen 6 hosts get the trait ``CUSTOM_EPYC_ZEN6``. Their CCDs come from the
    kernel's die ids, and their guests get the ``EPYC-Turin`` model.
fixes:
  - |
    A CPU model that replaces ``host-passthrough`` no longer changes between 48
    and 52 address bits in a live migration. A model that the flavor names has
    48 bits, or 43 before libvirt 9.3. Under ``auto`` the fix needs libvirt 9.3.
  - |
    ``hw:epyc_cpu_model=auto`` no longer gives a guest ``arch-capabilities``
    and its bits. They can crash Windows on AMD, and QEMU 10.1 hides them.
  - |
    A guest with floating vCPUs keeps paravirtual spinlocks and poll control
    when a named model replaces ``host-passthrough``.
  - |
    ``hw:static_memory`` no longer locks the memory of an SEV-SNP guest, as
    Nova does not. ``nova-epyc plan --xml`` shows Nova's lock for SEV and
    SEV-ES.
