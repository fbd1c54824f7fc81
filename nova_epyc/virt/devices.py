# SPDX-License-Identifier: Apache-2.0
"""Gives disks their I/O thread, and passthrough devices their NUMA cell.

Nova's config classes lack the elements, so the XML is changed: that of a new
domain, and that of each device which is attached later.
"""

from collections.abc import Callable
import copy
from typing import Any

from lxml import etree
from nova.virt.libvirt import driver
from nova.virt.libvirt import guest
from nova.virt.libvirt import utils
from oslo_log import log as logging

from nova_epyc import errors
from nova_epyc.core.guest import device_nodes
from nova_epyc.core.guest import io_thread
from nova_epyc.core.guest.view import GuestView
from nova_epyc.core.topology import safexml
from nova_epyc.core.topology.safexml import Element
from nova_epyc.seams import base
from nova_epyc.seams import convert
from nova_epyc.virt import elements

LOG = logging.getLogger(__name__)


class DeviceTuner:
    """Changes the XML of devices for one ``EpycDriver``."""

    def __init__(self, epyc_driver: Any) -> None:
        self._driver = epyc_driver

    def tune_domain(self, config: Any, instance: Any, shown: GuestView) -> Any:
        """Return Nova's guest config, with the devices that the view has."""
        if shown.io_thread_cpus is None and not shown.device_nodes:
            return config

        def edit(domain: Element) -> Element:
            with base.failing_open("tune the guest's devices"):
                return self._tuned(copy.deepcopy(domain), instance, shown)
            return domain

        return elements.EditedDomain.extending(config, edit=edit)

    def _tuned(
        self, domain: Element, instance: Any, shown: GuestView
    ) -> Element:
        if shown.io_thread_cpus is not None:
            io_thread.add(domain, shown.io_thread_cpus)
        if shown.device_nodes:
            host = self._driver.epyc_host_map.host
            try:
                device_nodes.add(domain, host, self._node_of)
            except errors.GuestError as error:
                LOG.warning('This guest %s.', error, instance=instance)
        return domain

    def tune_device(self, config: Any, instance: Any, running: Any) -> Any:
        """Return the config of a device that is being attached to a guest.

        :param running: Nova's ``Guest``.
        :raises GuestError: if the device could only go on a false cell.
        """
        spec = convert.spec_of(instance.flavor)
        if not (spec.io_thread or spec.device_nodes):
            return config
        # The domain decides: the stock driver may have started it.
        domains = [
            safexml.parse(running.get_xml_desc(dump_inactive=each), 'domain')
            for each in (False, True)
        ]
        device = config.format_dom()
        if spec.io_thread and all(map(_takes_io_thread, domains)):
            io_thread.assign(device)
        if device_nodes.is_passthrough(device) and all(
            map(device_nodes.has_buses, domains)
        ):
            host = self._driver.epyc_host_map.host
            device_nodes.plug(device, domains, host, self._node_of(device))
        return elements.Written(device)

    def _node_of(self, device: Element) -> int | None:
        """Ask libvirt for the host node of a passthrough device."""
        with base.failing_open('find the NUMA node of a device'):
            if uuid := device_nodes.mdev_uuid(device):
                name = self._driver._get_mediated_device_information(
                    utils.mdev_uuid2name(uuid)
                )['parent']
            else:
                address = device_nodes.host_address(device)
                name = 'pci_{:04x}_{:02x}_{:02x}_{:x}'.format(*address)
            xml = self._driver._host.device_lookup_by_name(name).XMLDesc(0)
            for numa in etree.fromstring(xml).iterfind('capability/numa'):
                return safexml.number(numa, 'node')
        return None


def _takes_io_thread(domain: Element) -> bool:
    arch = domain.findall('os/type')[0].get('arch', 'x86_64')
    return io_thread.exists(domain) and arch in ('x86_64', 'i686')


class TunedGuest(elements.Extension, guest.Guest):
    """Nova's ``Guest``, which tunes each device that is attached to it.

    Volumes, ports and the devices of a resumed guest all come this way.
    """

    tuner: DeviceTuner
    instance: Any

    def attach_device(self, conf: Any, *args: Any, **kwargs: Any) -> None:
        refusal = None
        with base.failing_open('tune the attached device'):
            try:
                conf = self.tuner.tune_device(conf, self.instance, self)
            except errors.GuestError as error:
                refusal = f'The guest {error}'
        if refusal:
            # Nova cleans up after this, as when libvirt finds no free port.
            raise driver.libvirt.libvirtError(refusal)
        super().attach_device(conf, *args, **kwargs)


def tuned_guest(found: Any, host: Any, instance: Any) -> Any:
    """Return a ``Guest`` as a ``TunedGuest``, if its host has our driver."""
    if not (tuner := getattr(host, 'epyc_device_tuner', None)):
        return found
    # The flavor may not be loaded. It is read only if a device is attached.
    return TunedGuest.extending(found, tuner=tuner, instance=instance)


def _get_guest(
    original: Callable[..., Any],
    host: Any,
    instance: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    found = original(host, instance, *args, **kwargs)
    return tuned_guest(found, host, instance)


SEAM = base.Seam(
    'attached devices',
    (
        base.Point(
            'nova.virt.libvirt.host:Host.get_guest',
            'self instance',
            _get_guest,
        ),
        base.Point(
            'nova.virt.libvirt.guest:Guest.attach_device',
            'self conf',
            receives=True,
        ),
        base.Point(
            'nova.virt.libvirt.driver:LibvirtDriver.'
            '_get_mediated_device_information',
            'self devname',
        ),
    ),
)
