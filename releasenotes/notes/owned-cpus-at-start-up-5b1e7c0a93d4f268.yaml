---
upgrade:
  - |
    ``hw:l3_affinity=true`` no longer needs a host with ``EpycDriver``.
    ``EpycWeigher`` prefers such hosts, and on any other the guest floats as
    usual. To keep a flavor off stock hosts, add
    ``trait:CUSTOM_EPYC_DRIVER=required``.
fixes:
  - |
    When SMT is turned on, nova-compute adds the new threads of owned cores to
    their owners' fences as it starts. Before, other guests could get them.
    When SMT is turned off, they leave the fences again.
  - |
    If libvirt or the database fails while nova-compute looks for floating
    guests on dedicated CPUs, at start-up or after a live migration, it now
    tries again. Until then it gives those CPUs to no guest with
    ``hw:l3_pinning``.
  - |
    A soft reboot during a change of a guest's home no longer leaves pins that
    follow the guest through a live migration.
