# SPDX-License-Identifier: Apache-2.0
"""Decides whether Nova would put a guest on a host of a snapshot."""

from collections.abc import Sequence
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import pci
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.toolkit.cloud import inventory

# The filters that are followed here, or that judge only an image or a hint.
_KNOWN_FILTERS = frozenset(
    {
        'AggregateInstanceExtraSpecsFilter',
        'AggregateTypeAffinityFilter',
        'AllHostsFilter',
        'AvailabilityZoneFilter',
        'ComputeCapabilitiesFilter',
        'ComputeFilter',
        'DifferentHostFilter',
        'EpycTopologyFilter',
        'ImagePropertiesFilter',
        'NUMATopologyFilter',
        'PciPassthroughFilter',
        'SameHostFilter',
        'ServerGroupAffinityFilter',
        'ServerGroupAntiAffinityFilter',
    }
)
_UNFOLLOWED_KEYS = ('accel:', 'capabilities:', 'hw:pmem')

#: The largest shortfall of a host that free space would help.
_MAX_SHORTFALL = 0.99


class NewGuest(NamedTuple):
    """The flavor and the request of a guest that is yet to be placed."""

    flavor: inventory.Flavor
    request: Request


def unfollowed_checks(
    cloud: inventory.CloudSnapshot, flavors: Sequence[inventory.Flavor]
) -> list[str]:
    """Return the filters and extra specs that a snapshot cannot follow."""
    found = [name for name in cloud.filters if name not in _KNOWN_FILTERS]
    for flavor in flavors:
        found += [
            key
            for key in flavor.extra_specs
            if key.startswith(_UNFOLLOWED_KEYS)
        ]
        if not _knows_aliases(cloud, flavor):
            found.append(pci.ALIAS_KEY)
    return list(dict.fromkeys(found))


def _knows_aliases(
    cloud: inventory.CloudSnapshot, flavor: inventory.Flavor
) -> bool:
    try:
        return pci.requests(flavor.extra_specs, cloud.aliases) is not None
    except errors.FlavorError:
        return False


def host_refusal(
    host: inventory.ComputeNode, flavor: inventory.Flavor
) -> Refusal | None:
    """Return why a host's service or aggregates rule a flavor out, if so."""
    if host.unavailable:
        return Refusal(Code.UNAVAILABLE, host.unavailable)
    if flavor.name in host.barred_flavors:
        return Refusal(
            Code.AGGREGATE, "its aggregates' metadata rules the flavor out"
        )
    return None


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
    if refusal := host_refusal(host, new_guest.flavor):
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
