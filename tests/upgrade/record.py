# SPDX-License-Identifier: Apache-2.0
"""Boots guests on commit c5aaeed, and records what that release stored.

It runs that commit's code, on the oldest supported Nova, so that every Nova
can read the record::

    git worktree add /tmp/old c5aaeed
    PYTHONPATH=/tmp/old python tests/upgrade/record.py

Never record a release again. For a new one, change the guests and the name.
"""

import json
import pathlib

from tests.functional import base
from tests.functional import test_cli

# isort: split
from nova import objects

from nova_epyc.testing import machine
from nova_epyc.toolkit.readers import parts

RELEASE = 'c5aaeed'
UEFI = {'hw_firmware_type': 'uefi', 'hw_machine_type': 'q35'}
#: The vCPUs, GiB of memory, extra specs and image properties of each guest.
GUESTS = {
    'ccd': (10, 1, base.l3('ccd'), {}),
    'ccx-model': (12, 1, base.l3('ccx', epyc_cpu_model='EPYC-Rome'), {}),
    'auto': (6, 1, base.l3('auto'), {}),
    'core-sev': (2, 1, base.l3('core', sev='true'), UEFI),
    'thread': (3, 1, base.l3('thread'), {}),
    # A node has 8 huge pages, so the host chooses two cells.
    'max-nodes': (4, 10, base.l3('ccx', numa_max_nodes=2) | base.HUGE, {}),
    'home': (4, 1, {'hw:l3_affinity': 'true'}, {}),
    # It owns two CCDs, where its flavor alone would own one.
    'image-cells': (4, 1, base.l3('ccd'), {'hw_numa_nodes': '2'}),
}


def record(cloud):
    cloud.flags(cpu_mode='host-passthrough', group='libvirt')
    host = parts.synthetic(
        parts.Part('rome', 6, 4), memory_gib=64, huge_pages=16
    )
    shared = '0-7,48-55,96-103,144-151'
    cloud.add_host('old', machine.of_host(host, shared).but(sev=('sev',)))
    guests = {name: _guest(cloud, *each) for name, each in GUESTS.items()}
    traits = cloud._get_provider_traits(cloud.compute_rp_uuids['old'])
    return {
        'host_map': cloud.stats('old')['epyc_host_map'],
        'traits': sorted(t for t in traits if t.startswith('CUSTOM_')),
        'guests': guests,
        'snapshot': json.dumps(json.loads(cloud.snapshot().read_text())),
    }


def _guest(cloud, vcpus, memory_gib, specs, image):
    flavor = cloud.flavor(vcpus, specs, memory_gib * base.GIB)
    server = cloud.active(flavor, cloud.image(**image))
    instance = cloud.instance(server)
    spec = objects.RequestSpec.get_by_instance_uuid(cloud.ctxt, server['id'])
    return {
        'image': image,
        'stored_specs': objects.Flavor.get_by_flavor_id(
            cloud.ctxt, flavor
        ).extra_specs,
        'flavor': _stored(instance.flavor),
        'numa_topology': _stored(instance.numa_topology),
        'vcpu_model': _stored(instance.vcpu_model),
        'requested_specs': spec.flavor.extra_specs,
        'requested_topology': _stored(spec.numa_topology),
        'xml': cloud.xml(server),
    }


def _stored(nova_object):
    return nova_object and json.dumps(nova_object.obj_to_primitive())


if __name__ == '__main__':
    with test_cli.TestCase.running() as cloud:
        sample = record(cloud)
    path = pathlib.Path(__file__).with_name(f'{RELEASE}.json')
    path.write_text(json.dumps(sample, indent=1) + '\n')
