# SPDX-License-Identifier: Apache-2.0
"""Compare libvirt's domains, Nova's records and a guest's own view."""

from collections.abc import Iterable
import contextlib
import itertools

from lxml import etree

from lab import cpulist
from lab import errors
from lab import guests
from lab import hosts
from lab import machines
from lab import processes
from lab import records


def _domain_pins(machine: machines.Machine) -> dict[str, dict[int, int]]:
    """Return the vCPU pins of every domain in a host's libvirt."""
    with contextlib.closing(hosts.connect(machine)) as connection:
        domains = {
            domain.UUIDString(): etree.fromstring(domain.XMLDesc())
            for domain in connection.listAllDomains()
        }
    return {
        server: {
            int(pin.attrib['vcpu']): int(pin.attrib['cpuset'])
            for pin in xml.iterfind('cputune/vcpupin')
        }
        for server, xml in domains.items()
    }


def check_host(machine: machines.Machine) -> None:
    """Check that no guests of a host overlap, and that nothing has leaked."""
    check_no_overlap(machine)
    failure = None

    def records_agree() -> bool:
        nonlocal failure
        try:
            _check_records(machine)
        except errors.LabError as exc:
            failure = exc
            return False
        return True

    # Nova cleans up after it has reported an operation done, above all on the
    # source of a migration.
    try:
        processes.wait_for('the records to agree', records_agree, timeout=90)
    except errors.LabError:
        raise errors.LabError(f'{machine.name}: {failure}') from None


def check_no_overlap(machine: machines.Machine) -> None:
    """Check that Nova has given no CPU of a host to two guests."""
    recorded = records.guests(machine)
    for one, other in itertools.combinations(recorded.values(), 2):
        errors.require(
            one.cpus.isdisjoint(other.cpus),
            f'{one.uuid} and {other.uuid} share {set(one.cpus & other.cpus)}',
        )


def _check_records(machine: machines.Machine) -> None:
    recorded = records.guests(machine)
    errors.require_equal(
        "libvirt's pins",
        _domain_pins(machine),
        {server: guest.pins for server, guest in recorded.items()},
    )
    errors.require_equal(
        'CPUs counted as pinned',
        records.pinned_cpus(machine),
        {cpu for guest in recorded.values() for cpu in guest.cpus},
    )
    errors.require_equal(
        'allocations in Placement',
        records.allocations(machine),
        {server: len(guest.pins) for server, guest in recorded.items()},
    )


def check_owns_l3s(guest: records.Guest, count: int) -> None:
    """Check that a guest has just the CPUs of ``count`` whole L3 domains."""
    machine = guest.machine
    errors.require_equal('L3 domains used', len(vcpus_by(guest, 'l3')), count)
    errors.require_equal(
        'CPUs pinned or fenced',
        set(guest.cpus),
        machine.sharing('l3', guest.pins.values()),
    )
    errors.require(
        guest.cpus <= machine.dedicated,
        'the guest has CPUs that are not dedicated',
    )


def vcpus_by(guest: records.Guest, level: str) -> guests.Groups:
    """Group a guest's vCPUs by the host core, l3 or node that they are on."""
    units: dict[int, set[int]] = {}
    for vcpu, cpu in guest.pins.items():
        unit = getattr(guest.machine.cpus[cpu], level)
        units.setdefault(unit, set()).add(vcpu)
    return {frozenset(vcpus) for vcpus in units.values()}


def differences(view: guests.View, guest: records.Guest) -> dict[str, str]:
    """Return each way in which a guest's view is not what its pins give it."""
    machine = guest.machine
    nodes = [machine.cpus[guest.pins[min(cell)]].node for cell in view.cells]
    distances = [[machine.distance(a, b) for b in nodes] for a in nodes]
    facts = {
        'siblings': (
            format_groups(view.cores),
            format_groups(vcpus_by(guest, 'core')),
        ),
        'L3 groups': (
            format_groups(view.l3s),
            format_groups(vcpus_by(guest, 'l3')),
        ),
        'cells': (
            format_groups(view.cells),
            format_groups(vcpus_by(guest, 'node')),
        ),
        'distances': (str(view.distances), str(distances)),
    }
    return {
        name: f'the guest sees {name} {seen}, its pins give it {true}'
        for name, (seen, true) in facts.items()
        if seen != true
    }


def check_view(view: guests.View, guest: records.Guest) -> None:
    """Check that a guest sees exactly what its pins give it."""
    wrong = differences(view, guest)
    errors.require(not wrong, '; '.join(wrong.values()))


def format_groups(groups: Iterable[Iterable[int]]) -> str:
    """Format groups of CPUs as ``0-7 8-15``."""
    ordered = sorted(map(sorted, groups))
    return ' '.join(map(cpulist.unparse, ordered))
