# SPDX-License-Identifier: Apache-2.0
"""What a live migration asks of its destination, beyond free space."""

from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest import cpu_model
from nova_epyc.core.topology import hostmap
from nova_epyc.toolkit.cloud import inventory


def obstacle(flavor: inventory.Flavor, request: Request) -> str | None:
    """Return why Nova would live-migrate such a guest to no host, if so."""
    if request.encrypted:
        return 'its memory is encrypted'
    keys = ['accel:device_profile', 'hw:pmem']
    devices = request.device_requests
    if not (devices and all(each.moves_live for each in devices)):
        keys.append('pci_passthrough:alias')
    for key in keys:
        if key in flavor.extra_specs:
            return f'it has a device from {key}'
    return None


def cpu_fault(
    named: str | None, source: hostmap.HostMap, target: hostmap.HostMap
) -> str | None:
    """Return why a destination's CPU cannot run a running guest, if known.

    :param named: The guest's named model. Without one it has the source
        host's own.
    """
    here = source.host and source.host.generation
    there = target.host and target.host.generation
    if named and target.cpu_models is not None:
        offered = [name.lower() for name in target.cpu_models]
        if named.startswith('EPYC') and named.lower() not in offered:
            return f'its CPU model is {named}, which is not offered there'
        return None
    needed = named or (here.guest_model if here else None)
    if there and cpu_model.age(needed) > cpu_model.age(there.guest_model):
        return f'its CPU is {needed}, which is newer than {there.name.title()}'
    return None
