---
features:
  - |
    The tempest plugin boots, resizes and migrates pinned servers on small
    nodes too, even on those with one L3 cache. It leaves disabled hosts alone.
    With ``[epyc] require_pinning``, which the devstack plugin sets, it fails
    if no host offers L3 pinning.
  - |
    The devstack plugin puts ``nova-epyc`` on the PATH.
upgrade:
  - |
    On a machine with fewer than 16 CPUs, the devstack plugin may share more of
    them by default: four CPUs, but no more than half. Set
    ``NOVA_EPYC_CPU_SHARED_SET`` and ``NOVA_EPYC_CPU_DEDICATED_SET`` to keep the
    old sets.
  - |
    The tempest plugin needs Placement microversion 1.22. Raise
    ``[placement] max_microversion`` in ``tempest.conf`` if it is lower.
other:
  - |
    There is a Zuul job for each of Nova 31 to 34, and one for master that does
    not vote. Each also runs tempest's own compute tests, and ends with
    ``nova-epyc audit``.
  - |
    tox installs under OpenStack's upper constraints. ``TOX_CONSTRAINTS_FILE``
    names another file. ``nova32`` and ``nova33`` also run the tests on native
    threads, in place of the ``-threads`` environments.
