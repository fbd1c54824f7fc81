# SPDX-License-Identifier: Apache-2.0
"""The seams that nova-scheduler installs when it loads our filter."""

from nova_epyc.scheduler import alternates
from nova_epyc.scheduler import eligible_hosts
from nova_epyc.scheduler import multi_create
from nova_epyc.scheduler import retries
from nova_epyc.scheduler.in_flight import races
from nova_epyc.seams import affinity
from nova_epyc.seams import base
from nova_epyc.seams import running

#: What else this package uses of Nova.
_NAMES = {
    'nova.compute.task_states': """
        MIGRATING REBUILDING RESIZE_PREP SPAWNING UNSHELVING""",
    'nova.compute.vm_states': 'BUILDING',
    'nova.context': 'target_cell',
    'nova.exception': 'NoValidHost RequestFilterFailed RequestSpecNotFound',
    'nova.objects': """
        CellMapping.get_by_uuid ComputeNode.get_by_uuid Flavor.get_by_id
        InstanceList.get_by_filters InstanceMappingList.get_by_instance_uuids
        MigrationList.get_by_filters
        MigrationList.get_in_progress_by_host_and_node NUMATopologyLimits
        RequestSpec.get_by_instance_uuid""",
    'nova.scheduler.utils': 'get_weight_multiplier request_is_rebuild',
    'nova.scheduler.weights': 'BaseHostWeigher',
    'nova.utils': 'temporary_mutation',
    'nova.virt.hardware': 'numa_fit_instance_to_host',
}

SEAMS = (
    eligible_hosts.SEAM,
    affinity.SEAM,
    multi_create.SEAM,
    retries.SEAM,
    races.SEAM,
    alternates.SEAM,
    running.SEAM,
    base.Seam('scheduler', base.names(_NAMES)),
)
