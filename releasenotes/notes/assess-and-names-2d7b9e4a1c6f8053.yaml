---
features:
  - |
    ``nova-epyc assess`` prints one page on a cloud that runs the stock driver:
    how scattered its guests are, which keys suit its flavors, and what live
    migrations would win. It only reads, and needs nothing inside Nova.
  - |
    With ``--topology 'GLOB=SOURCE'``, the cloud commands and ``simulate
    --snapshot`` know the caches of hosts on the stock driver.
  - |
    The commands take and show the names of servers and projects. Project names
    need an administrator's ``--os-cloud`` or ``OS_*`` variables. A snapshot
    has names only if you take it with ``--names``.
upgrade:
  - |
    For a host with dedicated CPUs whose L3 domains are unknown, figures that
    need them are now null, or ``?`` in text. They were 0 or an empty list. This
    affects ``broken_l3_domains``, ``neighbours``, ``ccds``, ``l3_cpus``,
    ``undedicated_l3_cpus``, ``misaligned``, ``stranded``, ``free_ccds`` and
    ``free_ccxs``, and such a host has no gauges for them. Let your scripts
    accept null, or give ``--topology``.
  - |
    ``server list --project`` exits with 2 for a name that it cannot find. It
    used to list no guests, and exit with 0.
security:
  - |
    Control characters in names are escaped in every output format. In CSV, a
    cell that a spreadsheet would run as a formula gets a leading apostrophe.
fixes:
  - |
    ``explain``, ``capacity``, ``drain`` and ``defragment`` follow isolated
    aggregates and the trait ``COMPUTE_STATUS_DISABLED``. They warn of each
    scheduler option, filter and key that they do not follow.
  - |
    ``--image-property hw_pci_numa_affinity_policy`` is no longer ignored.
