# SPDX-License-Identifier: Apache-2.0
"""Checks Nova's records, and libvirt's domains, against the promises.

A guest in mid-move is passed over: its record, its claims and its domain
change at different moments.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
import enum
import functools
import shlex
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core import words
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.flavor import our_keys
from nova_epyc.core.flavor import traits
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.guest import shapes
from nova_epyc.core.homes import thread_pins
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.cloud import domain_tuning
from nova_epyc.toolkit.cloud import domain_xml
from nova_epyc.toolkit.cloud import floating
from nova_epyc.toolkit.cloud import inventory


class FindingCode(enum.StrEnum):
    """What was found. The values are a stable interface."""

    UNREACHABLE_CELL = 'unreachable-cell'
    TRAIT_WITHOUT_MAP = 'trait-without-map'
    BAD_MAP = 'bad-host-map'
    BAD_EXTRA_SPEC = 'bad-extra-spec'
    BAD_FLAVOR = 'bad-flavor'
    STOCK_HOST = 'stock-host'
    UNIT_NOT_OWNED = 'unit-not-owned'
    SHARED_UNIT = 'shared-unit'
    NOT_DEDICATED = 'not-dedicated'
    NOT_ACCOUNTED = 'not-accounted'
    FALSE_SHAPE = 'false-shape'
    UNENCRYPTED = 'unencrypted'
    PIN_DIFFERS = 'pin-differs'
    OUTSIDE_SHARED_SET = 'outside-shared-set'
    LEFTOVER_HOME = 'leftover-home'
    CELLS_DIFFER = 'cells-differ'
    TUNING_DIFFERS = 'tuning-differs'
    LOST_ALLOCATION = 'lost-allocation'


_MIGRATE = 'cold-migrate the guest, without forcing a host'
_REBOOT = "hard-reboot the guest, which rebuilds its XML from Nova's record"
_FIXES = {
    FindingCode.UNREACHABLE_CELL: (
        "restore the cell's database and audit again"
    ),
    FindingCode.TRAIT_WITHOUT_MAP: (
        'set compute_driver = epyc.EpycDriver again, or take the '
        "CUSTOM_EPYC_* traits off the host's resource provider"
    ),
    FindingCode.BAD_MAP: (
        'upgrade nova-epyc here, or restart nova-compute there'
    ),
    FindingCode.BAD_EXTRA_SPEC: (
        'correct the flavor with `openstack flavor unset --property` and '
        '`openstack flavor set --property`'
    ),
    FindingCode.BAD_FLAVOR: 'resize the guest to a valid flavor',
    FindingCode.STOCK_HOST: _MIGRATE,
    FindingCode.UNIT_NOT_OWNED: _MIGRATE,
    FindingCode.SHARED_UNIT: 'move one of the two, or restore its pins',
    FindingCode.NOT_DEDICATED: (
        'put the CPUs back in [compute] cpu_dedicated_set'
    ),
    FindingCode.NOT_ACCOUNTED: (
        "look in nova-compute's log for why update_available_resource fails"
    ),
    FindingCode.FALSE_SHAPE: _REBOOT,
    FindingCode.UNENCRYPTED: (
        'rebuild the guest from a flavor that asks for SEV'
    ),
    FindingCode.PIN_DIFFERS: _REBOOT,
    FindingCode.CELLS_DIFFER: _REBOOT,
    FindingCode.TUNING_DIFFERS: _REBOOT,
    FindingCode.OUTSIDE_SHARED_SET: (
        'restart nova-compute, or hard-reboot the guest'
    ),
    FindingCode.LEFTOVER_HOME: (
        'hard-reboot the guest, and do not live-migrate it before that'
    ),
}


class Finding(NamedTuple):
    code: FindingCode
    host: str | None
    guest: str | None
    message: str
    #: For ``shared-unit``, the guest that owns the unit.
    owner: str | None = None
    #: The shell command that mends the finding, if one can be given.
    command: str | None = None

    @property
    def fix(self) -> str:
        return self.command or _FIXES[self.code]


_Fault = tuple[FindingCode, str]


def of_records(cloud: inventory.CloudSnapshot) -> Iterator[Finding]:
    """Yield every finding that needs no libvirt."""
    yield from of_cloud(cloud)
    for host in cloud.hosts:
        yield from of_host(host)


def of_cloud(cloud: inventory.CloudSnapshot) -> Iterator[Finding]:
    """Yield the findings about cells and flavors, which have no host."""
    for cell in cloud.unreachable_cells:
        yield Finding(
            FindingCode.UNREACHABLE_CELL,
            None,
            None,
            f'cell {cell} was not audited',
        )
    for flavor in cloud.flavors:
        for message in _flavor_faults(flavor):
            yield Finding(FindingCode.BAD_EXTRA_SPEC, None, None, message)


def _flavor_faults(flavor: inventory.Flavor) -> list[str]:
    return [
        f'flavor {flavor.name}: {fault}'
        for fault in our_keys.faults(flavor.extra_specs)
    ]


def of_host(
    host: inventory.ComputeNode, domains: Iterable[domain_xml.Domain] = ()
) -> Iterator[Finding]:
    """Yield the findings about a host and its guests.

    :param domains: The running domains to compare with the records.
    """
    for code, message in _host_faults(host):
        yield Finding(code, host.name, None, message)
    for lost in host.lost:
        yield Finding(
            FindingCode.LOST_ALLOCATION,
            host.name,
            lost.id,
            f'its {lost.operation} of {lost.since} holds an allocation here, '
            f'which nova-compute never claimed',
            command=_free_allocation(lost),
        )

    not_moving = [guest for guest in host.guests if not guest.move]
    requests = {}
    flavor_faults = functools.cache(_flavor_faults)
    for guest in not_moving:
        said = flavor_faults(guest.flavor)
        for message in said:
            yield Finding(FindingCode.BAD_FLAVOR, host.name, guest.id, message)
        # Other flavors are promised nothing, and are not ours to judge.
        if not guest.flavor.spec.is_ours:
            continue
        try:
            requests[guest.id] = guest.request()
        except errors.FlavorError as error:
            if str(error) not in said:
                yield Finding(
                    FindingCode.BAD_FLAVOR, host.name, guest.id, str(error)
                )
    owners = {
        guest.id: _promised_cpus(host, guest, requests[guest.id])
        for guest in not_moving
        if guest.id in requests and requests[guest.id].spec.pins_l3
    }
    owned_units = _OwnedUnits(host.name, owners)
    for guest in not_moving:
        yield from owned_units.overlaps(guest.id, guest.assignment.owned)
        if request := requests.get(guest.id):
            units = owners.get(guest.id, 0)
            for code, message in _record_faults(host, guest, request, units):
                yield Finding(code, host.name, guest.id, message)

    guests = {guest.id: guest for guest in host.guests}
    for domain in domains:
        known = guests.get(domain.id)
        if known and known.move:
            continue
        runs_on = cpuset.union(domain.vcpus.values()) | domain.helpers
        if known:
            runs_on &= ~known.assignment.owned
        yield from owned_units.overlaps(domain.id, runs_on, 'its domain runs')
        if known:
            request = requests.get(known.id)
            for code, message in _domain_faults(host, known, request, domain):
                yield Finding(code, host.name, domain.id, message)


class _OwnedUnits:
    def __init__(self, host: str, owners: Mapping[str, Mask]) -> None:
        self.host, self.owners = host, owners
        self.all = self.owned_twice = 0
        for cpus in owners.values():
            self.owned_twice |= self.all & cpus
            self.all |= cpus

    def overlaps(
        self, guest: str, cpus: Mask, verb: str = 'it is pinned or fenced'
    ) -> Iterator[Finding]:
        """Yield a finding for each other guest's unit that the CPUs touch."""
        others = self.all & ~self.owners.get(guest, 0) | self.owned_twice
        if not cpus & others:
            return
        for owner, owned in self.owners.items():
            if owner != guest and cpus & owned:
                yield Finding(
                    FindingCode.SHARED_UNIT,
                    self.host,
                    guest,
                    f'{verb} on CPUs {cpuset.to_text(cpus & owned)}, in a '
                    f'unit of guest {owner}',
                    owner,
                )


def _host_faults(host: inventory.ComputeNode) -> Iterator[_Fault]:
    fault = host.ledger.allocator.fault
    if fault is None:
        if (
            traits.L3_PINNING in host.provider_tree.own_traits
            and not host.host_map.offers_l3
        ):
            yield (
                FindingCode.TRAIT_WITHOUT_MAP,
                f'it has {traits.L3_PINNING}, but its map offers no L3 domain',
            )
    elif fault.code is Code.BAD_MAP:
        yield FindingCode.BAD_MAP, f'a guest {fault.message}'
    elif stale := host.provider_tree.own_traits & traits.ALL:
        yield (
            FindingCode.TRAIT_WITHOUT_MAP,
            f'it has {", ".join(sorted(stale))}, but publishes no host map',
        )


def _free_allocation(lost: inventory.LostAllocation) -> str:
    """Return the shell command that ends a lost build or move."""
    server = shlex.quote(lost.id)
    free = 'openstack resource provider allocation delete'
    if lost.operation is inventory.Operation.BUILD:
        return f'openstack server delete {server}'
    if lost.operation is inventory.Operation.UNSHELVE:
        return f'{free} {server}'
    # heal_allocations books the guest on its own host again, but it skips a
    # guest that has a task.
    steps = [f'openstack server set --state active {server}']
    if lost.migration:
        steps.append(f'{free} {shlex.quote(lost.migration)}')
    steps += [
        f'{free} {server}',
        f'nova-manage placement heal_allocations --instance {server}',
    ]
    return ' && '.join(steps)


def _promised_cpus(
    host: inventory.ComputeNode, guest: inventory.Guest, request: Request
) -> Mask:
    """Return every CPU of each unit that a guest was promised."""
    owned = guest.assignment.owned
    layout = host.host_map.host
    if layout is None or request.spec.level is Level.THREAD:
        return owned
    known = cpuset.members(owned & layout.cpus)
    if request.spec.level is Level.CCD and layout.l3_domains:
        units = (layout.ccds[layout.l3_of[cpu].ccd] for cpu in known)
    elif request.spec.level is Level.CCX and layout.l3_domains:
        units = (layout.l3_of[cpu].cpus for cpu in known)
    else:
        units = (layout.core_of[cpu] for cpu in known)
    return owned | cpuset.union(units)


def _record_faults(
    host: inventory.ComputeNode,
    guest: inventory.Guest,
    request: Request,
    units: Mask,
) -> Iterator[_Fault]:
    specs = guest.flavor.extra_specs
    if request.spec.sev and 'hw:mem_encryption' not in specs:
        yield (
            FindingCode.UNENCRYPTED,
            'its hw:sev was never expanded into hw:mem_encryption',
        )
    host_map = host.host_map
    if request.spec.needs_driver and host.map_text is None:
        yield (
            FindingCode.STOCK_HOST,
            f'its flavor {guest.flavor.name} needs epyc.EpycDriver, which '
            f'this host does not run',
        )
    if not request.spec.pins_l3 or host.ledger.allocator.fault:
        return
    if host_map.host is None or not host_map.offers_l3:
        yield FindingCode.UNIT_NOT_OWNED, 'this host offers no L3 domains'
        return

    owned = guest.assignment.owned
    if missing := units & ~owned:
        yield (
            FindingCode.UNIT_NOT_OWNED,
            f'hw:l3_pinning={request.spec.level} promises it CPUs '
            f'{cpuset.to_text(missing)} too, but they are not fenced',
        )
    if outside := owned & ~host.ledger.dedicated:
        yield (
            FindingCode.NOT_DEDICATED,
            f'its CPUs {cpuset.to_text(outside)} are not dedicated',
        )
    # Nova saves the guest before the host, and frees the host first.
    free = owned & host.ledger.free
    if free and not guest.task and guest.state != 'building':
        yield (
            FindingCode.NOT_ACCOUNTED,
            f'Nova counts its CPUs {cpuset.to_text(free)} as free',
        )
    if guest.shape:
        yield from _shape_faults(host_map.host, guest, request, guest.shape)


def _shape_faults(
    layout: model.Host,
    guest: inventory.Guest,
    request: Request,
    shape: tuple[int, int],
) -> Iterator[_Fault]:
    pins = guest.assignment.pins
    cores, threads = shape
    claims: list[tuple[int, Callable[[int], object], str]] = [
        (threads, layout.core_of.get, 'a core')
    ]
    # A guest under auto may lose its L3 alignment in a live migration.
    if request.spec.level is not Level.AUTO and shapes.shows_l3(
        layout, request, guest.assignment
    ):
        claims.append((cores * threads, layout.l3_of.get, 'an L3'))
    for size, group_of, what in claims:
        for vcpu, cpu in pins.items():
            first = vcpu - vcpu % size
            if first != vcpu and group_of(cpu) != group_of(
                pins.get(first, cpu)
            ):
                yield (
                    FindingCode.FALSE_SHAPE,
                    f'vCPUs {first} and {vcpu} are shown as sharing {what}, '
                    f'but CPUs {pins[first]} and {cpu} do not',
                )
                break


def _cell_differences(
    guest: inventory.Guest, domain: domain_xml.Domain
) -> Iterator[str]:
    """Yield a message for each way in which the NUMA cells differ."""
    if len(domain.cells) != len(guest.cells):
        yield (
            f'its domain has {words.count(len(domain.cells), "NUMA cell")}; '
            f"Nova's record says {len(guest.cells)}"
        )
        return
    text = cpuset.to_text
    pairs = zip(domain.cells, guest.cells, strict=True)
    for number, (cell, record) in enumerate(pairs):
        for what, actual, recorded in (
            ('is on host node', text(cell.nodes) or 'any', str(record.node)),
            ('has vCPUs', text(cell.vcpus), text(record.vcpus)),
            (
                'has',
                f'{cell.memory_kib} KiB',
                f'{record.memory_mib * 1024} KiB',
            ),
        ):
            if actual != recorded:
                yield (
                    f"cell {number} {what} {actual}; Nova's record says "
                    f'{recorded}'
                )


def _domain_faults(
    host: inventory.ComputeNode,
    guest: inventory.Guest,
    request: Request | None,
    domain: domain_xml.Domain,
) -> Iterator[_Fault]:
    for cell in guest.cells:
        for vcpu, cpu in cell.pins.items():
            actual = domain.vcpus.get(vcpu, thread_pins.ANYWHERE)
            if actual != 1 << cpu:
                where = (
                    'any CPU'
                    if actual == thread_pins.ANYWHERE
                    else cpuset.to_text(actual)
                )
                yield (
                    FindingCode.PIN_DIFFERS,
                    f"vCPU {vcpu} runs on {where}; Nova's record says {cpu}",
                )
    for message in _cell_differences(guest, domain):
        yield FindingCode.CELLS_DIFFER, message
    if cpus := floating.cpus_outside_shared_set(host, guest, domain):
        yield (
            FindingCode.OUTSIDE_SHARED_SET,
            f'its floating threads can run on CPUs {cpuset.to_text(cpus)}, '
            f'which are not shared',
        )
    if floating.has_leftover_home(host, domain):
        yield (
            FindingCode.LEFTOVER_HOME,
            'it has pins from epyc.EpycDriver, which the stock driver would '
            'carry to another host',
        )
    if request is None:
        return
    for message in domain_tuning.differences(
        domain.tuning, host.host_map, request, guest.assignment
    ):
        yield FindingCode.TUNING_DIFFERS, message
    if request.encrypted and not domain.encrypted:
        yield FindingCode.UNENCRYPTED, 'its domain has no <launchSecurity>'
    layout = host.host_map.host
    if (
        request.spec.pins_l3
        and layout
        and domain.shape not in (None, guest.shape)
    ):
        assert domain.shape is not None
        yield from _shape_faults(layout, guest, request, domain.shape)
