---
features:
  - |
    ``nova-epyc topology``, ``plan``, ``flavor check``, ``host advise`` and
    ``host check`` draw a host, cost a flavor, and advise on and check a host's
    tuning. They read this machine, a libvirt URI, a part number, or the output
    of ``virsh capabilities``, hwloc or ``lscpu``, and need no Nova.
  - |
    ``nova-epyc snapshot`` saves a cloud's hosts, pins and fences as a
    versioned JSON file. ``capacity``, ``explain``, ``drain`` and ``audit``
    answer from that file or from the live cloud.
