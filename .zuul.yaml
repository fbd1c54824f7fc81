# SPDX-License-Identifier: Apache-2.0

- job:
    name: nova-epyc-tempest-base
    parent: tempest-multinode-full-base
    abstract: true
    description: |
      Install nova-epyc with its devstack plugin on a controller and a
      compute-only subnode. Run its tempest plugin and tempest's own compute
      tests, then ``nova-epyc audit``. The job fails if it boots no pinned
      server, or if the audit has a finding.
    nodeset: openstack-two-node-noble
    post-run: playbooks/audit.yaml
    irrelevant-files:
      - ^.*\.(md|rst)$
      - ^(doc|lab|releasenotes|tests)/.*$
    vars:
      tox_envlist: all
      tempest_test_regex: ^(nova_epyc_tempest_plugin\.|tempest\.(serial_tests\.)?api\.compute\.|tempest\.scenario\.test_(server|shelve)_)
      tempest_exclude_regex: \[.*\bslow\b.*\]
      # Tempest's own servers run on a node's four shared CPUs.
      tempest_concurrency: 3
      devstack_localrc:
        # On one host, a pinned guest's resize races with Nova's audit.
        NOVA_ALLOW_MOVE_TO_SAME_HOST: false
      tempest_plugins:
        - nova-epyc
      # Zuul has already put the change under test in /opt/stack/nova-epyc.
      devstack_plugins: &plugins
        nova-epyc: "https://{{ zuul.project.canonical_name }}"
    group-vars:
      subnode:
        devstack_plugins: *plugins

- job:
    name: nova-epyc-tempest
    parent: nova-epyc-tempest-base
    description: Test nova-epyc with Nova's master branch.
    override-checkout: master

- job:
    name: nova-epyc-tempest-2026-2
    parent: nova-epyc-tempest-base
    description: Test nova-epyc with Nova 34.
    override-checkout: stable/2026.2

- job:
    name: nova-epyc-tempest-2026-1
    parent: nova-epyc-tempest-base
    description: Test nova-epyc with Nova 33.
    override-checkout: stable/2026.1

- job:
    name: nova-epyc-tempest-2025-2
    parent: nova-epyc-tempest-base
    description: Test nova-epyc with Nova 32.
    override-checkout: stable/2025.2

- job:
    name: nova-epyc-tempest-2025-1
    parent: nova-epyc-tempest-base
    description: Test nova-epyc with Nova 31.
    override-checkout: stable/2025.1

- project-template:
    name: nova-epyc-voting-jobs
    check:
      jobs: &voting
        # These install Nova 34, so they need the constraints of its release.
        - openstack-tox-pep8: &constraints
            required-projects:
              - name: openstack/requirements
                override-checkout: stable/2026.2
        - openstack-tox-py311: *constraints
        - openstack-tox-py312: *constraints
        - openstack-tox-docs: *constraints
        - nova-epyc-tempest-2026-2
        - nova-epyc-tempest-2026-1
        - nova-epyc-tempest-2025-2
        - nova-epyc-tempest-2025-1
    gate:
      jobs: *voting

- project:
    templates:
      - nova-epyc-voting-jobs
    check:
      jobs:
        - nova-epyc-tempest:
            voting: false
