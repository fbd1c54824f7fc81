# SPDX-License-Identifier: Apache-2.0
"""What a guest asks of a host's PCI devices."""

from collections.abc import Mapping
import re
from typing import NamedTuple

from nova_epyc import errors

ALIAS_KEY = 'pci_passthrough:alias'
POLICIES = ('required', 'legacy', 'preferred', 'socket')
#: The policies that may give a guest a device that is on none of its nodes.
LENIENT = ('preferred', 'socket')

#: A device's tags, such as ``vendor_id``, as sorted pairs.
Tags = tuple[tuple[str, str | None], ...]

_ITEM = re.compile(r'\s*([^:]+?)\s*:\s*([0-9]{1,9})\s*')


class DeviceRequest(NamedTuple):
    """A request for PCI devices, like Nova's ``InstancePCIRequest``."""

    #: A device must have all the tags of one of these.
    specs: tuple[Tags, ...]
    devices: int = 1
    policy: str = 'legacy'
    #: The name of the alias, or None for an SR-IOV port.
    alias: str | None = None
    #: The resource class and traits, where PCI devices are in Placement.
    labels: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        if self.alias:
            return f'alias {self.alias}'
        tags = dict(self.specs[0] if self.specs else ())
        network = tags.get('physical_network')
        return f'an SR-IOV port on {network}' if network else 'an SR-IOV port'

    @property
    def moves_live(self) -> bool:
        """Whether Nova can live-migrate a guest that has these devices."""
        # Nova unplugs a port, but an alias must say that it can move.
        return not self.alias or all(
            ('live_migratable', 'true') in spec for spec in self.specs
        )


def requests(
    extra_specs: Mapping[str, str],
    aliases: Mapping[str, DeviceRequest],
    image_policy: str | None = None,
) -> tuple[DeviceRequest, ...] | None:
    """Return a flavor's PCI requests, or None if it names an unknown alias.

    :param image_policy: The image's ``hw_pci_numa_affinity_policy``.
    :raises FlavorError: if the flavor's PCI keys cannot be read.
    """
    if ALIAS_KEY not in extra_specs:
        return ()
    policy = extra_specs.get('hw:pci_numa_affinity_policy') or image_policy
    if image_policy and image_policy != policy:
        raise errors.FlavorError(
            f'hw:pci_numa_affinity_policy is {policy}, and the image asks for '
            f'{image_policy}'
        )
    if policy and policy not in POLICIES:
        raise errors.FlavorError(
            f'hw:pci_numa_affinity_policy must be one of '
            f'{", ".join(POLICIES)}, not {policy!r}'
        )
    found = []
    for item in extra_specs[ALIAS_KEY].split(','):
        if not (match := _ITEM.fullmatch(item)):
            raise errors.FlavorError(
                f'{ALIAS_KEY} must be a list of NAME:COUNT, not {item!r}'
            )
        if not (alias := aliases.get(match[1])):
            return None
        found.append(
            alias._replace(
                devices=int(match[2]), policy=policy or alias.policy
            )
        )
    return tuple(found)
