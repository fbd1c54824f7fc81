---
features:
  - |
    ``nova-epyc plan`` and ``nova-epyc simulate`` take ``--numa-strategy
    spread|pack`` for the hosts that they imagine. The default is ``spread``,
    as in Nova.
upgrade:
  - |
    New guests with ``hw:l3_pinning`` are now spread over a host's NUMA nodes,
    which is Nova's default. Running guests stay where they are. Spreading
    leaves less room for a guest that needs most of one node. To fill one node
    before the next, set ``[compute]
    packing_host_numa_cells_allocation_strategy = true`` on the compute nodes.
    Nova then packs other guests too. A host that still runs an earlier release
    of nova-epyc goes on packing.
fixes:
  - |
    Guests with ``hw:l3_pinning`` follow ``[compute]
    packing_host_numa_cells_allocation_strategy``. They always filled one NUMA
    node first, so a half-empty host could refuse a guest of two cells. Partly
    used L3 domains and CCDs are still filled first. ``capacity``, ``explain``,
    ``drain``, ``defragment`` and ``simulate`` read the option from each host,
    and apply it to plain pinned guests too.
