# SPDX-License-Identifier: Apache-2.0
#
# The end of the tempest jobs. Any task that fails here fails the job.

- name: Audit Nova's records
  hosts: controller
  gather_facts: false
  become: true
  become_user: stack
  vars:
    tempest_dir: "{{ devstack_base_dir | default('/opt/stack') }}/tempest"
  tasks:
    - name: Audit only a run that has passed so far
      when: zuul_success | bool
      block:
        # Tempest passes even if the plugin's tests were never loaded.
        - name: Check that tempest booted a pinned server
          become_user: tempest
          ansible.builtin.command:
            argv:
              - grep
              - --recursive
              - ^successful:.*L3PinningTest.test_boot
              - "{{ tempest_dir }}/.stestr"

        # Tempest has deleted its servers, and an empty cloud always passes.
        - name: Boot a pinned server on each host
          environment:
            OS_CLOUD: devstack-admin
            OS_COMPUTE_API_VERSION: "2.86"
          ansible.builtin.shell:
            executable: /bin/bash
            cmd: |
              set -o errexit
              image=$(sed -n 's/^image_ref = //p' {{ tempest_dir }}/etc/tempest.conf)
              hosts=$(openstack compute service list --service nova-compute -f value -c Host)
              for host in $hosts; do
                  openstack server create "audit-$host" --wait --host "$host" \
                      --flavor epyc.core --image "$image" --nic none
              done

        - name: Audit the cloud
          ansible.builtin.command: nova-epyc audit

        # A subnode cannot read Nova's databases.
        - name: Take a snapshot
          ansible.builtin.command: nova-epyc snapshot /tmp/nova-epyc-snapshot.json

        - name: Keep the snapshot with the logs
          ansible.builtin.fetch:
            src: /tmp/nova-epyc-snapshot.json
            dest: "{{ zuul.executor.log_root }}/"
            flat: true

- name: Audit libvirt's domains
  hosts: compute
  gather_facts: false
  become: true
  become_user: stack
  tasks:
    - name: Audit only a run that has passed so far
      when: zuul_success | bool
      block:
        - name: Copy the snapshot
          ansible.builtin.copy:
            src: "{{ zuul.executor.log_root }}/nova-epyc-snapshot.json"
            dest: /tmp/nova-epyc-snapshot.json
            mode: "0600"

        - name: Audit the host
          ansible.builtin.command: nova-epyc audit --libvirt --snapshot /tmp/nova-epyc-snapshot.json
