---
features:
  - |
    ``nova-epyc probe`` measures the latency between CPUs, on a host or in a
    guest, and checks that those which are said to share an L3 do share one.
    ``--source`` prints it as one C file for tenants.
  - |
    ``nova-epyc measure FLAVOR_A FLAVOR_B`` boots guests of two flavors in turn
    on one host, and reports the ratios of their speeds with confidence
    intervals. It can add noisy neighbours and your own workload. The guests
    need no network, key or package. Both commands need a C compiler on the
    machine where they run; Nova's services do not.
