---
features:
  - |
    ``nova-epyc backout check`` lists what would lose a promise if the package
    were removed now, with the command that mends each finding.
  - |
    ``nova-epyc audit`` reports ``cells-differ`` for a domain whose NUMA cells
    are not those in Nova's record, and ``lost-allocation`` for a build or a
    move that no host has claimed after an hour.
upgrade:
  - |
    Setting ``hw:sev`` now also stores ``hw:mem_encryption`` in the flavor, and
    for SEV-ES and SEV-SNP, ``hw:mem_encryption_model``. Unsetting it removes
    what was added. If Ansible or Terraform manages such a flavor, list Nova's
    keys beside ``hw:sev``, or every run will report a change.
  - |
    ``nova-epyc snapshot`` writes version 3, which earlier releases cannot
    read. Versions 1 and 2 still open.
security:
  - |
    Without the package, a flavor that has only ``hw:sev`` boots unencrypted
    servers. Flavors that are already stored do not change by themselves. Set
    ``hw:sev`` on each of them again; ``nova-epyc backout check`` lists them as
    ``flavor-unencrypted``, unless they also need our driver.
