# SPDX-License-Identifier: Apache-2.0
"""``hw:epyc_io_thread``: where the thread runs, and which devices use it.

From release 33, Nova gives every guest I/O thread 1, pins it with the
emulator thread, and assigns no disk to it. That is the thread used here.
"""

from collections.abc import Iterator

from lxml import etree

from nova_epyc.core.guest import emulator
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.core.topology.safexml import Element

ID = 1

_PIN = f'cputune/iothreadpin[@iothread="{ID}"]'


def fence_cpus(
    host: model.Host, assignment: Assignment, realtime: Mask
) -> Mask:
    """Return the fenced CPUs, of one cell, for a guest's I/O thread.

    Cores without a vCPU come first. The result is 0 if the guest has no fence,
    or if all of it shares cores with realtime vCPUs.
    """
    for avoided in (cpuset.of(assignment.pins), realtime):
        for cell in assignment.cells:
            if cpus := emulator.fence_away_from(host, cell, avoided):
                return cpus
    return 0


def add(domain: Element, cpus: Mask) -> None:
    """Give a domain the thread, pin it, and assign the domain's devices to it.

    :param cpus: The thread's CPUs, or 0 for those of the emulator thread.
    """
    [tune] = domain.findall('cputune')
    [emulator_pin] = tune.findall('emulatorpin')
    if domain.find('iothreads') is None:
        etree.SubElement(domain, 'iothreads').text = str(ID)
    if (pin := domain.find(_PIN)) is None:
        pin = etree.SubElement(tune, 'iothreadpin', iothread=str(ID))
    pin.set('cpuset', cpuset.to_text(cpus) or emulator_pin.attrib['cpuset'])
    for device in domain.iterfind('devices/*'):
        assign(device)


def exists(domain: Element) -> bool:
    """Tell whether a domain has the thread, with a pin of its own."""
    return domain.find(_PIN) is not None


def pinned_to(domain: Element) -> Mask:
    """Return the CPUs of a domain's I/O thread, or 0 if it has no pin."""
    pin = domain.find(_PIN)
    return 0 if pin is None else cpuset.parse(pin.get('cpuset', ''))


def assign(device: Element) -> None:
    """Assign a virtio disk or SCSI controller to the thread; ignore others."""
    if _can_use_thread(device):
        if (driver := device.find('driver')) is None:
            driver = etree.SubElement(device, 'driver')
        driver.set('iothread', str(ID))


def unassigned(domain: Element) -> Iterator[str]:
    """Yield the name of each device that could use the thread and does not."""
    for device in domain.iterfind('devices/*'):
        if _can_use_thread(device) and not _uses_thread(device):
            yield _name(device)


def prepare_migration(running: Element, destination: Element) -> None:
    """Correct the XML that Nova has made for a migration's destination."""
    # Before release 33 Nova leaves the source's CPU numbers in this pin. Only
    # the destination knows the new fence, and moves the thread there later.
    [emulator_pin] = destination.findall('cputune/emulatorpin')
    for pin in destination.iterfind('cputune/iothreadpin'):
        pin.set('cpuset', emulator_pin.attrib['cpuset'])
    # Nova writes each volume's <driver> anew.
    assigned = {
        _name(disk)
        for disk in running.iterfind('devices/disk')
        if _uses_thread(disk)
    }
    for disk in destination.iterfind('devices/disk'):
        if _name(disk) in assigned:
            assign(disk)


def _can_use_thread(device: Element) -> bool:
    if device.tag == 'controller':
        return device.get('model') == 'virtio-scsi'
    return (
        device.tag == 'disk'
        and device.get('device', 'disk') == 'disk'
        and device.find('target[@bus="virtio"]') is not None
    )


def _uses_thread(device: Element) -> bool:
    return device.find('driver[@iothread]') is not None


def _name(device: Element) -> str:
    target = device.find('target')
    return 'the SCSI controller' if target is None else target.get('dev', '')
