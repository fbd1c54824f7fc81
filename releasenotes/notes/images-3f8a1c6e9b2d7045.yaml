---
security:
  - |
    An image's ``hw_numa_nodes``, ``hw_numa_cpus.N`` or
    ``hw_cpu_realtime_mask`` could make a guest with ``hw:l3_pinning`` own many
    times the CPUs of its flavor. It now gets the image's cells only where they
    take no more CPUs. Guests that already own more keep running and can move.
    A cold migration gives them their flavor's cells.
  - |
    A resize or migration into another Nova cell started the guest on the CPUs
    that it had on its last host. On ``EpycDriver``, every guest now starts on
    the CPUs that it claimed.
upgrade:
  - |
    When nova-compute restarts, each guest whose cells ``hw:numa_max_nodes``
    chose gets ``hw:numa_nodes`` and ``epyc:numa_nodes`` in its own copy of its
    flavor. A stock host then counts its memory correctly.
  - |
    A guest whose image has ``hw_cpu_sockets`` or ``hw_cpu_cores`` is shown its
    L3 domains as dies within those sockets, from its next start.
fixes:
  - |
    An image's sockets, cores and threads no longer refuse a server or keep it
    from moving. The guest is shown the true shape that is closest to them.
  - |
    A guest whose APIC ids pass 255 survives a rebuild or a rescue from an image
    without q35. With up to 255 vCPUs it also boots from such an image.
  - |
    A rescue no longer changes the shape or the machine type that Nova has
    recorded for a guest.
  - |
    Every patch and driver method passes on the arguments that it does not know,
    so a new parameter in Nova no longer fails every boot.
