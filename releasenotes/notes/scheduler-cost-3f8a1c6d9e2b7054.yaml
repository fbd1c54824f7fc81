---
features:
  - |
    When the scheduler refuses a server whose flavor needs nova-epyc, the
    server's fault says what was missing, such as free L3 domains. It names no
    host.
upgrade:
  - |
    A guest with ``hw:l3_pinning`` could be allocated as ``VCPU``, if
    Placement's list of candidates was cut off and Nova's fallback query named
    its host. ``openstack resource provider allocation show SERVER`` shows
    this. Migrate such a guest to correct its allocation.
fixes:
  - |
    The scheduler never allocates a guest with ``hw:l3_pinning`` as ``VCPU``.
  - |
    A multi-create of pinned guests no longer reads the databases for each
    guest, or fits every earlier guest again.
  - |
    A refused request is scheduled again only if a fence or a guest in flight
    can be the cause, and for at most 60 seconds. The scheduler asks Placement
    for at most 64 times ``max_placement_results``.
  - |
    A build or a move that no host has claimed after an hour no longer keeps
    other guests off its host. Hundreds of guests in flight to one host no
    longer cause a ``RecursionError``.
