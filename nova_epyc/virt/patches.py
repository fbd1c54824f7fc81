# SPDX-License-Identifier: Apache-2.0
"""Lists what nova-compute checks and wraps when it loads the driver."""

from nova_epyc.seams import base
from nova_epyc.virt import devices
from nova_epyc.virt import lost_claims
from nova_epyc.virt import pinning

_DRIVER = 'nova.virt.libvirt.driver:LibvirtDriver'
_POWER = 'nova.virt.libvirt.cpu.api:API'

# An override of a method that Nova has renamed would silently never run.
_OVERRIDDEN = {
    f'{_DRIVER}._compare_cpu': 'self guest_cpu host_cpu_str instance',
    f'{_DRIVER}._create_guest': 'self context xml instance',
    f'{_DRIVER}._get_guest_config': 'self instance network_info image_meta',
    f'{_DRIVER}._get_guest_numa_config': (
        'self instance_numa_topology flavor image_meta'
    ),
    f'{_DRIVER}._init_host_topology': 'self',
    f'{_DRIVER}._live_migration_operation': (
        'self context instance dest block_migration migrate_data guest'
    ),
    f'{_DRIVER}.cleanup_host': 'self',
    f'{_DRIVER}.init_host': 'self host',
    f'{_DRIVER}.post_live_migration_at_destination': 'self context instance',
    f'{_DRIVER}.rescue': 'self context instance network_info image_meta',
    f'{_DRIVER}.resume_state_on_host_boot': 'self context instance',
    f'{_DRIVER}.spawn': 'self context instance image_meta',
    f'{_DRIVER}.update_provider_tree': 'self provider_tree nodename',
    f'{_POWER}.power_down_all_dedicated_cpus': 'self',
    'nova.virt.libvirt.guest:Guest.migrate': (
        'self destination migrate_uri migrate_disks destination_xml'
    ),
}
_CALLED = {
    f'{_DRIVER}._check_emulation_arch': 'self image_meta',
    f'{_DRIVER}._cpu_config_to_vcpu_model': 'self cpu_config vcpu_model',
    f'{_POWER}._power_down': 'self cpus',
    f'{_POWER}.power_up': 'self cpus',
    'nova.virt.libvirt.host:Host.list_instance_domains': 'self only_running',
}

_DRIVER_SEAM = base.Seam(
    'libvirt driver',
    (
        *(base.Point(*each, receives=True) for each in _OVERRIDDEN.items()),
        *(base.Point(*each) for each in _CALLED.items()),
    ),
)

SEAMS = (pinning.SEAM, lost_claims.SEAM, devices.SEAM, _DRIVER_SEAM)
