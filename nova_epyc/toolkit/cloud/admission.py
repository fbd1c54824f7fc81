# SPDX-License-Identifier: Apache-2.0
"""Decides whether Nova would put a guest on a host of a snapshot.

Each of Nova's filters and request filters is followed here, or else
``unfollowed_checks`` names the filter, option or key that brings it into play.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor import pci
from nova_epyc.core.flavor import traits
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.toolkit.cloud import inventory

# These are followed through a host's barred flavors, which go by name.
_SPECS_FILTER = 'AggregateInstanceExtraSpecsFilter'
_NAME_FILTER = 'AggregateTypeAffinityFilter'
# The filters that are followed, apart from the keys that are listed below.
_KNOWN_FILTERS = frozenset(
    {
        _SPECS_FILTER,
        _NAME_FILTER,
        'AllHostsFilter',
        'AvailabilityZoneFilter',
        'ComputeCapabilitiesFilter',
        'ComputeFilter',
        'EpycTopologyFilter',
        'ImagePropertiesFilter',
        'NUMATopologyFilter',
        'PciPassthroughFilter',
        'ServerGroupAffinityFilter',
        'ServerGroupAntiAffinityFilter',
    }
)
#: The options that rule hosts out and are not followed, with their sections.
SCHEDULER_OPTIONS = {
    'image_metadata_prefilter': 'scheduler',
    'limit_tenants_to_placement_aggregate': 'scheduler',
    'query_placement_for_image_type_support': 'scheduler',
    'query_placement_for_routed_network_aggregates': 'scheduler',
    'image_properties_default_architecture': 'filter_scheduler',
}
_UNFOLLOWED_SCOPES = ('accel:', 'capabilities:')
UNFOLLOWED_SPECS = (
    # Nova turns these into traits or resources.
    'hw:ephemeral_encryption',
    'hw:maxphysaddr_mode',
    'hw:pmem',
    'hw:sound_model',
    'hw:tpm_version',
    'hw:virtio_packed_ring',
    'os:secure_boot',
    # ComputeCapabilitiesFilter reads these even without its scope.
    'hw:maxphysaddr_bits',
    'cell_uuid',
    'cpu_allocation_ratio',
    'cpu_info',
    'disk_allocation_ratio',
    'disk_mb_used',
    'failed_builds',
    'free_disk_mb',
    'free_ram_mb',
    'host',
    'host_ip',
    'hypervisor_hostname',
    'hypervisor_type',
    'hypervisor_version',
    'nodename',
    'num_instances',
    'num_io_ops',
    'ram_allocation_ratio',
    'supported_instances',
    'total_usable_disk_gb',
    'total_usable_ram_mb',
    'uuid',
    'vcpus_total',
    'vcpus_used',
)
#: Image properties, each with the values that rule out no KVM host.
UNFOLLOWED_IMAGE_KEYS = {
    # Nova turns these into traits.
    'hw_ephemeral_encryption': ('false',),
    'hw_firmware_stateless': ('false',),
    'hw_maxphysaddr_mode': (),
    'hw_sound_model': (),
    'hw_tpm_version': (),
    'hw_virtio_packed_ring': ('false',),
    'os_secure_boot': ('disabled', 'optional'),
    # ImagePropertiesFilter reads these, some under two names.
    'architecture': (),
    'hw_architecture': (),
    'hw_maxphysaddr_bits': (),
    'hw_vm_mode': ('hvm',),
    'hypervisor_type': ('kvm', 'qemu'),
    'hypervisor_version_requires': (),
    'img_hv_requested_version': (),
    'img_hv_type': ('kvm', 'qemu'),
    'vm_mode': ('hvm',),
}

#: The largest shortfall of a host that free space would help.
_MAX_SHORTFALL = 0.99


class NewGuest(NamedTuple):
    """The flavor and the request of a guest that is yet to be placed."""

    flavor: inventory.Flavor
    request: Request


def unfollowed_checks(
    cloud: inventory.CloudSnapshot,
    flavors: Sequence[inventory.Flavor],
    images: Iterable[inventory.Image] = (),
) -> list[str]:
    """Return the filters, options and keys that a snapshot cannot follow."""
    found = [name for name in cloud.filters if name not in _KNOWN_FILTERS]
    found += cloud.scheduler_options
    judged = {flavor.name for flavor in cloud.flavors}
    for flavor in flavors:
        if _SPECS_FILTER in cloud.filters and (
            flavor.outdated or flavor.name not in judged
        ):
            found.append(f'{_SPECS_FILTER} for {flavor.name}')
        if _NAME_FILTER in cloud.filters and flavor.name not in judged:
            found.append(f'{_NAME_FILTER} for {flavor.name}')
        found += [
            key
            for key in flavor.extra_specs
            if key.startswith(_UNFOLLOWED_SCOPES) or key in UNFOLLOWED_SPECS
        ]
        if not _knows_aliases(cloud, flavor):
            found.append(pci.ALIAS_KEY)
    found += _unfollowed_properties(cloud, images)
    return list(dict.fromkeys(found))


def _unfollowed_properties(
    cloud: inventory.CloudSnapshot, images: Iterable[inventory.Image]
) -> Iterator[str]:
    architectures = {host.processor.architecture for host in cloud.hosts}
    for key, value in sorted({pair for image in images for pair in image}):
        if key.endswith('architecture') and architectures == {value}:
            continue
        harmless = UNFOLLOWED_IMAGE_KEYS.get(key)
        if harmless is not None and value.lower() not in harmless:
            yield key


def _knows_aliases(
    cloud: inventory.CloudSnapshot, flavor: inventory.Flavor
) -> bool:
    try:
        return pci.requests(flavor.extra_specs, cloud.aliases) is not None
    except errors.FlavorError:
        return False


def host_refusal(
    host: inventory.ComputeNode,
    flavor: inventory.Flavor,
    request: Request,
) -> Refusal | None:
    """Return why a host's service or aggregates rule a flavor out, if so.

    :param request: The guest's request, which has its image's traits too.
    """
    if host.unavailable:
        return Refusal(Code.UNAVAILABLE, host.unavailable)
    if flavor.name in host.barred_flavors:
        return Refusal(
            Code.AGGREGATE, "its aggregates' metadata rules the flavor out"
        )
    if host.isolating_traits and (
        lacking := host.isolating_traits - _required_traits(flavor, request)
    ):
        return Refusal(
            Code.AGGREGATE,
            f'its aggregate is only for guests that require {min(lacking)}',
        )
    return None


def _required_traits(flavor: inventory.Flavor, request: Request) -> set[str]:
    """Return the traits that let a guest into an isolated aggregate."""
    found = needs.stated(flavor.extra_specs)[1]['required']
    # Our trait is asked of the root provider, which Nova does not count.
    found |= request.needs.required - {traits.required_by(request.spec)}
    found.update(filter(None, [request.needs.encryption]))
    found.update(*(each.labels for each in request.device_requests))
    return found


def admit(
    host: inventory.ComputeNode,
    new_guest: NewGuest,
    ledger: Ledger | None = None,
) -> Assignment | Refusal:
    """Return what a guest would get on a host, or the main reason why not.

    A host that would refuse it even with no guests gives that reason, with a
    shortfall of 1. Any other refusal has a smaller one.

    :param ledger: The host's ledger after some planned moves.
    """
    if refusal := host_refusal(host, new_guest.flavor, new_guest.request):
        return refusal
    answer = (ledger or host.ledger).fit(new_guest.request)
    if isinstance(answer, Assignment):
        return answer
    when_empty = host.refusal_when_empty(new_guest.request)
    if when_empty is None:
        return answer._replace(shortfall=min(answer.shortfall, _MAX_SHORTFALL))
    if when_empty.shortfall == 1:
        return when_empty
    return Refusal(
        when_empty.code, f'{when_empty.message}, even with no guests'
    )
