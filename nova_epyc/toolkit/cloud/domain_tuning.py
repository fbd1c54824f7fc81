# SPDX-License-Identifier: Apache-2.0
"""Checks a domain against the keys for latency, I/O thread and devices."""

from collections.abc import Iterator
from typing import NamedTuple

from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest import device_nodes
from nova_epyc.core.guest import io_thread
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.core.topology.safexml import Element


class Tuning(NamedTuple):
    """What an x86 domain's XML has of those three keys."""

    #: Whether the guest can see KVM, and is not told that it owns its CPUs.
    lacks_hint: bool
    pit_repeats_ticks: bool
    #: The CPUs of the I/O thread, or 0 if there is none.
    io_thread_cpus: Mask
    #: The devices that could use the I/O thread, and do not.
    unassigned: tuple[str, ...]
    #: Whether the machine type is q35, and no cell has a PCI bus.
    lacks_buses: bool


def read(domain: Element) -> Tuning | None:
    """Read a domain's tuning. The keys do nothing but on x86, so else None."""
    kind = domain.find('os/type')
    if kind is None or kind.get('arch', 'x86_64') not in ('x86_64', 'i686'):
        return None
    kvm = {each.tag for each in domain.iterfind('features/kvm/*[@state="on"]')}
    pit = domain.find('clock/timer[@name="pit"][@tickpolicy="delay"]')
    return Tuning(
        kvm.isdisjoint(('hint-dedicated', 'hidden')),
        pit is not None,
        io_thread.pinned_to(domain),
        tuple(io_thread.unassigned(domain)),
        'q35' in kind.get('machine', '')
        and not device_nodes.has_buses(domain),
    )


def differences(
    tuning: Tuning | None,
    host_map: hostmap.HostMap,
    request: Request,
    assignment: Assignment,
) -> Iterator[str]:
    """Yield a message for each thing that a hard reboot would add."""
    spec, host = request.spec, host_map.host
    if not (tuning and host) or spec.features - host_map.features:
        return
    if spec.low_latency and (tuning.lacks_hint or tuning.pit_repeats_ticks):
        yield 'its domain lacks the settings of hw:epyc_low_latency'
    if (
        spec.device_nodes
        and tuning.lacks_buses
        and len(assignment.cells) <= device_nodes.MOST_CELLS_WITH_SPARES
    ):
        yield 'its domain lacks the PCI buses of hw:epyc_device_nodes'
    if not spec.io_thread:
        return
    if tuning.unassigned:
        yield f'no I/O thread serves {", ".join(tuning.unassigned)}'
    stray = tuning.io_thread_cpus & ~assignment.fence
    if stray and io_thread.fence_cpus(host, assignment, request.numa.realtime):
        yield (
            f'its I/O thread can run on CPUs {cpuset.to_text(stray)}, outside '
            f'its fence'
        )
