# SPDX-License-Identifier: Apache-2.0
"""Changes the pins of a domain: as it runs, as it is stored, as it leaves."""

from collections.abc import Sequence
from typing import Any

from lxml import etree
from nova.virt.libvirt import driver

from nova_epyc.core.homes import thread_pins
from nova_epyc.core.homes.bounds import Bounds
from nova_epyc.core.homes.thread_pins import ThreadPins
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import safexml
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.seams import base


def parse(xml: str) -> safexml.Element:
    return safexml.parse(xml, 'domain')


def pin(domain: Any, live: safexml.Element, pins: ThreadPins) -> None:
    """Move a running domain's threads. Its definition gets only our mark.

    Each call leaves a thread on its old CPUs or its new ones, and the mark
    comes first, so this may be cut short anywhere.
    """
    flags = driver.libvirt.VIR_DOMAIN_AFFECT_LIVE
    changes = list(thread_pins.read(live).changes(pins))
    if changes:
        _mark(domain)
    for kind, number, cpus in changes:
        cpumap = tuple(bool(cpus >> n & 1) for n in range(cpus.bit_length()))
        if kind == 'vcpu':
            domain.pinVcpuFlags(number, cpumap, flags)
        elif kind == 'emulator':
            domain.pinEmulator(cpumap, flags)
        else:
            domain.pinIOThread(number, cpumap, flags)


def _mark(domain: Any) -> None:
    # A soft reboot can come between any two calls, and starts the domain from
    # its definition. With the mark there too, no pin is ever without it.
    libvirt = driver.libvirt
    flags = libvirt.VIR_DOMAIN_AFFECT_LIVE
    if domain.isPersistent():
        flags |= libvirt.VIR_DOMAIN_AFFECT_CONFIG
    if not all(map(thread_pins.is_marked, _live_and_defined(domain))):
        domain.setMetadata(
            libvirt.VIR_DOMAIN_METADATA_ELEMENT,
            f'<{thread_pins.MARK}/>',
            thread_pins.MARK_PREFIX,
            thread_pins.MARK_URI,
            flags,
        )


def _live_and_defined(domain: Any) -> list[safexml.Element]:
    inactive = driver.libvirt.VIR_DOMAIN_XML_INACTIVE
    return [parse(domain.XMLDesc(flags)) for flags in (0, inactive)]


def dedicated_cpus_in_use(domain: Any, bounds: Bounds) -> Mask:
    """Return the dedicated CPUs on which a domain's floating threads may run.

    Those that a soft reboot or a resume would give the threads count too.
    """
    if domain.isActive():
        roots = _live_and_defined(domain)
    elif domain.hasManagedSaveImage(0):
        roots = [parse(domain.managedSaveGetXMLDesc(0))]
    else:
        return 0
    return cpuset.union(
        bounds.dedicated_cpus_in_use(thread_pins.read(root)) for root in roots
    )


def correct_running(domain: Any, bounds: Bounds, *, keep_home: bool) -> None:
    """Move the threads of a running domain to within its bounds."""
    live = parse(domain.XMLDesc(0))
    pins, marked = thread_pins.read(live), thread_pins.is_marked(live)
    if marked and not keep_home:
        pin(domain, live, bounds.released(pins))
    elif marked or bounds.dedicated_cpus_in_use(pins):
        pin(domain, live, bounds.confined(pins))


def correct_stored(
    connection: Any, domain: Any, bounds: Bounds, *, keep_home: bool
) -> None:
    """Correct the XML from which a soft reboot or a resume would start."""
    libvirt = driver.libvirt
    secure = libvirt.VIR_DOMAIN_XML_SECURE
    if domain.hasManagedSaveImage(0):
        xml = domain.managedSaveGetXMLDesc(secure)
        if (new := corrected(xml, bounds, keep_home=keep_home)) != xml:
            domain.managedSaveDefineXML(new, 0)
    if domain.isPersistent():
        xml = domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE | secure)
        if (new := corrected(xml, bounds, keep_home=keep_home)) != xml:
            connection.defineXML(new)


def corrected(xml: str, bounds: Bounds, *, keep_home: bool = False) -> str:
    """Return the XML as Nova would pin it today, or unchanged if valid."""
    root = parse(xml)
    pins, marked = thread_pins.read(root), thread_pins.is_marked(root)
    stale = marked and not (keep_home and bounds.confined(pins) == pins)
    if not (
        bounds.sets.shared and (stale or bounds.dedicated_cpus_in_use(pins))
    ):
        return xml
    _reset(root, bounds)
    pins = thread_pins.read(root)
    thread_pins.write(
        root, bounds.released(pins) if marked else bounds.confined(pins)
    )
    return _text(root)


def with_homes(xml: str, bounds: Bounds, homes: Sequence[Mask]) -> str:
    """Return the XML with our mark, and floating vCPUs in these homes."""
    root = parse(xml)
    _reset(root, bounds)
    thread_pins.write(root, bounds.at_home(thread_pins.read(root), homes))
    thread_pins.mark(root)
    return _text(root)


def _reset(root: safexml.Element, bounds: Bounds) -> None:
    thread_pins.strip(root)
    [vcpu], sets = root.findall('vcpu'), bounds.sets
    if not thread_pins.has_cells(root) and (
        vcpu.get('cpuset') or sets.shared != sets.cpus
    ):
        vcpu.set('cpuset', cpuset.to_text(sets.shared))


def _text(root: safexml.Element) -> str:
    return etree.tostring(root, encoding='unicode')


class DepartingGuest:
    """Nova's ``Guest``, which leaves our pins behind when it migrates.

    For a guest without cells Nova rewrites only ``<vcpu cpuset>``. Pins
    override that, and would put it on this host's CPU numbers there.
    """

    def __init__(self, guest: Any) -> None:
        self._guest = guest

    def __getattr__(self, name: str) -> Any:
        return getattr(self._guest, name)

    def migrate(
        self, *args: Any, destination_xml: str | None = None, **kwargs: Any
    ) -> None:
        with base.failing_open('take the home out of a migrating guest'):
            if destination_xml and thread_pins.MARK_URI in destination_xml:
                root = parse(destination_xml)
                thread_pins.strip(root)
                destination_xml = _text(root)
        self._guest.migrate(*args, destination_xml=destination_xml, **kwargs)
