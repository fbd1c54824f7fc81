---
fixes:
  - |
    A guest with a home now has a core for each vCPU. Before, a busy guest with
    more vCPUs than its NUMA node had cores stayed on SMT siblings, even on an
    idle host.
  - |
    A home now has room for the short bursts that its guest has shown, and
    reaches into another NUMA node when bursts may fill its own. Before, such
    bursts took longer than those of a floating guest. Flavors that have
    ``hw:l3_affinity=false`` only for that reason no longer need it.
upgrade:
  - |
    Homes are wider than before, most of all those of bursty guests. Running
    guests get their new homes after nova-compute restarts, with no reboot. If
    you alert on ``nova_epyc_homes``, check the threshold.
