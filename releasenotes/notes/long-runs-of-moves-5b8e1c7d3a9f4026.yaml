---
features:
  - |
    ``drain`` and ``defragment`` take ``--exclude``, ``--exclude-project`` and
    ``--parallel``, and ``defragment`` takes ``--within``. Their plans show the
    names of servers and projects, and the memory to be copied. ``--apply``
    shows the time left, and reads only a move's own hosts before and after it.
  - |
    When Nova refuses a destination, ``--apply`` gives Nova's reason and tries
    the next host. ``drain`` at last lets the scheduler choose, unless that
    could break ``--avoid``. It comes back to a busy guest, searches for a
    tighter plan where room is short, and with ``--allow-other-zones`` may use
    another availability zone.
upgrade:
  - |
    ``drain --apply`` and ``--export`` now move a stopped guest without
    ``--allow-cold``. Give ``--exclude`` to keep it where it is.
  - |
    ``drain --apply`` no longer stops at the third failure, and waits for a busy
    guest for up to ``--timeout``. A guest can have several rows, one for each
    try; its last row has its result.
fixes:
  - |
    ``defragment`` leaves alone locked servers and guests with SR-IOV ports, and
    never makes a fence larger. ``drain`` warns of these in its plan. Both keep
    to ``soft-affinity`` and ``soft-anti-affinity``, and plan no live migration
    to an older hypervisor.
  - |
    Every request of ``--apply`` has a timeout, and reads are retried. A 403
    costs only its own guest. The rows of the moves are printed however the run
    ends. Two runs of one user no longer take each other's notes or hosts.
