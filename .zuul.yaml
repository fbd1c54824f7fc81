# SPDX-License-Identifier: Apache-2.0

- job:
    name: nova-epyc-tempest
    parent: devstack-tempest
    description: |
      Install nova-epyc with its devstack plugin on a controller and a
      compute-only subnode, and run its tempest plugin. A test that the nodes'
      caches cannot serve is skipped, with the reason.
    nodeset: openstack-two-node-noble
    required-projects:
      - openstack/nova
    irrelevant-files:
      - ^.*\.(md|rst)$
      - ^(doc|lab|releasenotes|tests)/.*$
    vars:
      tox_envlist: all
      tempest_test_regex: ^nova_epyc_tempest_plugin\.
      tempest_concurrency: 1
      tempest_plugins:
        - nova-epyc
      # Zuul has already put the change under test in /opt/stack/nova-epyc.
      devstack_plugins: &plugins
        nova-epyc: "https://{{ zuul.project.canonical_name }}"
      devstack_localrc: &localrc
        NOVA_ALLOW_MOVE_TO_SAME_HOST: false
        LIVE_MIGRATION_AVAILABLE: true
        USE_BLOCK_MIGRATION_FOR_LIVE_MIGRATION: true
    group-vars:
      subnode:
        devstack_plugins: *plugins
        devstack_localrc: *localrc

- project:
    check:
      jobs: &jobs
        - openstack-tox-pep8
        - openstack-tox-py311
        - openstack-tox-py312
        - openstack-tox-docs
        - nova-epyc-tempest
    gate:
      jobs: *jobs
