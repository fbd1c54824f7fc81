---
prelude: >
  nova-epyc places pinned guests on whole CCDs, L3 domains or cores of AMD
  EPYC hosts, and shows each guest a true picture of them. It supports Nova 31
  to 34.
features:
  - |
    The flavor extra specs ``hw:l3_pinning``, ``hw:l3_domains``,
    ``hw:l3_max_fenced``, ``hw:l3_topology``, ``hw:numa_distances``,
    ``hw:epyc_cpu_model``, ``hw:static_memory`` and ``hw:sev``, served by
    ``EpycTopologyFilter``, ``EpycWeigher`` and ``epyc.EpycDriver``.
  - |
    ``nova-epyc demo`` boots guests through real Nova on simulated hosts, and
    ``nova-epyc upgrade check`` tells whether the package fits the installed
    Nova.
upgrade:
  - |
    Compute nodes publish version 1 of the host map. Upgrade schedulers before
    compute nodes.
security:
  - |
    Without this package in nova-api, Nova ignores ``hw:sev``. Remove such
    flavors, or add ``hw:mem_encryption`` to them, before uninstalling it.
    Existing servers stay encrypted.
