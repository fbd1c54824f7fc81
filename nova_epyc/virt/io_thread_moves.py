# SPDX-License-Identifier: Apache-2.0
"""Keeps a guest's I/O thread off other guests' CPUs in a live migration.

The source knows the destination's emulator pin, and not its fence. So the
thread travels with the emulator thread, and goes to the fence on arrival.
"""

from typing import Any

from lxml import etree
from nova import objects
from nova.virt.libvirt import config
from nova.virt.libvirt import driver

from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.guest import io_thread
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from nova_epyc.core.topology import safexml
from nova_epyc.seams import convert

#: Whether Nova's own driver rewrites the thread's pin, as from release 33.
NOVA_MOVES_PIN = hasattr(config, 'LibvirtConfigGuestCPUTuneIOThreadPin')


def check_source(context: Any, instance: Any) -> Refusal | None:
    """Refuse a guest whose source would send the thread's old CPU numbers."""
    if NOVA_MOVES_PIN:
        return None
    source = objects.ComputeNode.get_by_host_and_nodename(
        context.elevated(), instance.host, instance.node
    )
    text = (source.stats or {}).get(hostmap.STATS_KEY)
    if text and hostmap.Feature.IO_THREAD in hostmap.decode(text).features:
        return None
    return Refusal(
        Code.OLD_RELEASE,
        'has hw:epyc_io_thread, and the driver of its source host would not '
        'move that thread; cold-migrate it',
    )


class DepartingGuest:
    """Nova's ``Guest``, which corrects the I/O thread's XML as it migrates."""

    def __init__(self, guest: Any) -> None:
        self._guest = guest

    def __getattr__(self, name: str) -> Any:
        return getattr(self._guest, name)

    def migrate(self, *args: Any, destination_xml: str, **kwargs: Any) -> None:
        # An error must stop the migration: the old pin may be another guest's.
        destination = safexml.parse(destination_xml, 'domain')
        if io_thread.exists(destination):
            running = safexml.parse(self._guest.get_xml_desc(), 'domain')
            io_thread.prepare_migration(running, destination)
            destination_xml = etree.tostring(destination, encoding='unicode')
        self._guest.migrate(*args, destination_xml=destination_xml, **kwargs)


def pin_on_arrival(
    epyc_driver: Any, host: model.Host, instance: Any, topology: Any
) -> None:
    """Move the I/O thread of a guest that has arrived to its new fence.

    :param topology: The guest's NUMA topology on this host.
    """
    request = convert.request_of(instance.flavor, instance.image_meta)
    cpus = io_thread.fence_cpus(
        host, convert.assignment_of(topology), request.numa.realtime
    )
    domain = epyc_driver._host.get_connection().lookupByUUIDString(
        instance.uuid
    )
    if not cpus or not io_thread.exists(
        safexml.parse(domain.XMLDesc(0), 'domain')
    ):
        return
    # With cpu_power_management, a migration wakes only the CPUs in its XML.
    epyc_driver.cpu_api.power_up(set(cpuset.members(cpus)))
    flags = driver.libvirt.VIR_DOMAIN_AFFECT_LIVE
    # A soft reboot starts the guest from its definition.
    if domain.isPersistent():
        flags |= driver.libvirt.VIR_DOMAIN_AFFECT_CONFIG
    cpumap = tuple(bool(cpus >> n & 1) for n in range(cpus.bit_length()))
    domain.pinIOThread(io_thread.ID, cpumap, flags)
