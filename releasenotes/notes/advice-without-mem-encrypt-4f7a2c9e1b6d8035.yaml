---
features:
  - |
    ``--image-property`` takes an image's NUMA cells, page size, realtime mask,
    kind of SEV and required traits.
upgrade:
  - |
    ``nova-epyc host advise`` and ``host check`` told hosts to boot with
    ``mem_encrypt=on``. If you followed that advice, remove the argument and
    reboot, unless you want the host's own memory encrypted. SEV guests do not
    need it, and it has stopped some RAID and GPU drivers from working.
    ``host check`` points it out under ``sev``.
  - |
    If ``host advise`` put huge pages on a NUMA node without CPUs, such as one
    of CXL memory, no guest can use them. Run it again for the right
    ``hugepages=`` argument.
  - |
    In a script of flavors, a line that starts with ``#`` is a comment. If it is
    a root prompt, remove it. YAML aliases are refused. A file of flavors may
    have up to 4 MiB, 100,000 lines and 5,000 flavors.
fixes:
  - |
    ``host check`` reads ``nova.conf.d`` and ``nova-compute.conf.d``, and
    ``--config-file`` may name a directory. It understands small pages in
    ``reserved_huge_pages``, and ``cpu_power_management_strategy = governor``.
  - |
    With SEV-SNP on, Nova 34 offers no SEV-ES. ``host check``, ``flavor check``
    and ``plan`` follow that rule.
  - |
    ``host advise`` and ``host check`` say when a host's ``/sys`` or ``/proc``
    is not of an AMD host, and give it no advice for AMD.
  - |
    The commands read scripts with comments, redirections, ``flavor delete``
    and the ``nova`` client's flavor commands, and Ansible variables in which a
    flavor has no ``extra_specs``. ``flavor check`` recognises bare-metal
    flavors.
