---
features:
  - |
    A devstack plugin installs and configures nova-epyc on a controller or a
    compute-only subnode, and creates example flavors.
  - |
    A tempest plugin boots, resizes and migrates L3-pinned servers. Describe
    the hosts in ``[epyc] hosts`` for it to judge their L3 domains.
  - |
    ``etc/metadefs`` holds Glance metadata definitions, with which Horizon's
    flavor editor offers the extra specs.
other:
  - |
    ``tox -e lab`` tests a built wheel in a real cloud on one machine, with
    real libvirt, QEMU and guest kernels on simulated EPYC hosts.
