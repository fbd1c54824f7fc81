# SPDX-License-Identifier: Apache-2.0
"""Boot XML that has passthrough devices, with emulated ones in their place."""

from collections.abc import Iterator
import contextlib
import pathlib
import re

import libvirt
from lxml import etree

from lab import guests
from lab import layout
from lab import processes

#: The PCI device id of a virtio random number generator.
_STAND_IN_ID = '0x1044'
_STAND_IN = (
    '<rng model="virtio"><backend model="random">/dev/urandom</backend></rng>'
)


def stand_in(device: etree._Element) -> etree._Element:
    """Return an emulated device with a passthrough device's guest address."""
    emulated = etree.fromstring(_STAND_IN)
    for address in device.iterfind('address'):
        etree.SubElement(emulated, 'address', dict(address.attrib))
    return emulated


def tagged_address(device: etree._Element) -> str:
    """Return the PCI address that Nova's metadata would give for a device."""
    [address] = device.findall('address')
    fields = 'domain', 'bus', 'slot', 'function'
    return '{}:{}:{}.{}'.format(*(address.get(n, '')[2:] for n in fields))


class DeviceGuest:
    """A running guest that reports its PCI devices."""

    def __init__(self, domain: libvirt.virDomain, console: pathlib.Path):
        self.domain, self._console = domain, console

    def stand_ins(self, count: int) -> dict[str, int]:
        """Wait until so many stand-ins are seen; map each to its NUMA node."""

        def report() -> dict[str, int] | None:
            text = self._console.read_text(errors='replace')
            last = ''.join(text.split('report end')[-2:-1])
            nodes = dict(re.findall(r'\./(\S+)/numa_node:(-?\d+)', last))
            seen = re.findall(rf'\./(\S+)/device:{_STAND_IN_ID}', last)
            if len(seen) == count and nodes.keys() >= set(seen):
                return {address: int(nodes[address]) for address in seen}
            return None

        return processes.wait_for(f'a guest to see {count} devices', report)


@contextlib.contextmanager
def running(
    connection: libvirt.virConnect, xml: str, scratch: pathlib.Path
) -> Iterator[DeviceGuest]:
    """Start Nova's XML as an emulated guest with a reporting kernel."""
    root, console = etree.fromstring(xml), scratch / 'console.log'
    root.set('type', 'qemu')
    [cpu], [boot] = root.findall('cpu'), root.findall('os')
    cpu.set('check', 'none')
    for tag, text in (
        ('kernel', layout.KERNEL),
        ('initrd', guests.initramfs(scratch)),
        ('cmdline', f'{guests.KERNEL_ARGUMENTS} report_devices=yes'),
    ):
        etree.SubElement(boot, tag).text = str(text)
    etree.strip_elements(root, 'graphics', 'rng')
    for log in root.iterfind('devices/serial/log'):
        log.set('file', str(console))
    for source in root.iterfind('devices/disk/source'):
        (scratch / 'disk').write_bytes(bytes(1024 * 1024))
        source.set('file', str(scratch / 'disk'))
    for driver in root.iterfind('devices/disk/driver'):
        # The scratch directory may be a tmpfs, which has no direct I/O.
        driver.set('cache', 'writeback')
    [devices] = root.findall('devices')
    for device in devices.findall('hostdev'):
        devices.replace(device, stand_in(device))
    domain = connection.createXML(etree.tostring(root, encoding='unicode'))
    try:
        yield DeviceGuest(domain, console)
    finally:
        domain.destroy()
