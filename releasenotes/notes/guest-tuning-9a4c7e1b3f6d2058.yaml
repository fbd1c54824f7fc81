---
features:
  - |
    ``hw:epyc_low_latency`` lets a dedicated guest poll before an idle vCPU
    sleeps, and gives it a timer policy that leaves AVIC on.
  - |
    ``hw:epyc_io_thread`` serves a guest's virtio disks and SCSI controller in
    an I/O thread, which runs on the guest's fence.
  - |
    ``hw:epyc_device_nodes`` shows a q35 guest each passthrough device, SR-IOV
    port and mediated device on the NUMA cell that it is near.
  - |
    ``nova-epyc audit`` reports ``tuning-differs`` for a domain that lacks what
    one of those keys asks for.
  - |
    ``nova-epyc host check`` reports ``avic`` and ``sched-cache``. Neither is
    ever a warning.
upgrade:
  - |
    Upgrade nova-api and nova-scheduler before you use ``hw:epyc_low_latency``,
    ``hw:epyc_io_thread`` or ``hw:epyc_device_nodes``. A compute node takes such
    guests only once it has been upgraded too.
