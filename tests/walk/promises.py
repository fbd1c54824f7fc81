# SPDX-License-Identifier: Apache-2.0
"""Finds broken promises. It shares no code with nova_epyc."""

import itertools

from tests import oracle
from tests.walk import flavors
from tests.walk import images
from tests.walk import tuning

# What only our driver writes.
_OUR_XML = (
    'cpu/topology[@dies]',
    'cpu/numa/cell/distances',
    'cpu/feature[@name="topoext"]',
    *tuning.XML,
)


def broken(hosts, books):
    for name, host in hosts.items():
        holdings, domains = books.on(name), books.ledgers[name].domains
        for one, other in itertools.combinations(holdings, 2):
            if both := one.cpus & other.cpus:
                yield (
                    f'owned means owned: {books.guests[one.guest].name} and '
                    f'{books.guests[other.guest].name} both have CPUs '
                    f'{sorted(both)} of {name}'
                )
        for holding in holdings:
            guest = books.guests[holding.guest]
            found = [*_ownership(host, holding, domains)]
            found += _cells(host, holding, guest.image)
            # A failed start leaves no domain, or one from before.
            if holding.consumer == guest.uuid and guest.state != 'error':
                found += _xml(host, guest, holding, books.ledgers[name])
            yield from (f'{text} ({guest.name} on {name})' for text in found)


def _ownership(host, holding, domains):
    flavor, cpus = holding.flavor, holding.cpus
    if len(holding.pins) != flavor.vcpus * flavor.pinned:
        yield f'fail closed: {len(holding.pins)} vCPUs are pinned'
    if flavor.level == 'thread' and holding.reserved:
        yield f'no harm: a thread guest fences {sorted(holding.reserved)}'
    if not cpus <= host.dedicated:
        yield f'owned means owned: CPUs {sorted(cpus)} are not all dedicated'
    for uuid, domain in domains.items():
        if uuid != holding.guest and cpus & domain.runs_on:
            yield f'owned means owned: domain {uuid} runs on its CPUs'
    if not flavor.level:
        if len(holding.reserved) != flavor.emulator and not flavor.abandoned:
            yield f'no harm: a plain guest fences {sorted(holding.reserved)}'
    elif not host.has_our_driver:
        yield 'fail closed: the host has the stock driver'
    elif cpus != set().union(*host.hardware.touched(flavor.level, cpus)):
        yield f'owned means owned: CPUs {sorted(cpus)} are not whole units'


def _cells(host, holding, image):
    flavor, asked = holding.flavor, image.layout(holding.flavor)
    if flavor.level or flavor.abandoned:
        allowed = [*flavor.layouts, *filter(None, [asked])]
    else:
        allowed = [asked or (flavor.layouts[0] if flavor.has_numa else ())]
    if holding.cells not in allowed:
        yield f'one truth: the guest has the cells {holding.cells}'
    if flavor.level:
        most = max(
            images.cpus_owned(flavor, layout, host.hardware)
            for layout in flavor.layouts
        )
        if len(holding.cpus) > most:
            yield (
                f'the guest owns {len(holding.cpus)} CPUs with the image '
                f'{image}, and its flavor would own {most}'
            )


def _xml(host, guest, holding, ledger):
    flavor, domain = holding.flavor, ledger.domains.get(holding.guest)
    if domain is None:
        yield 'one truth: there is no domain'
        return
    yield from pins_differ(holding, domain)
    if domain.has('memoryBacking/hugepages') != bool(flavor.pages):
        yield 'one truth: the XML and the flavor differ on huge pages'

    attached = {
        int(address.get('slot'), 16)
        for address in domain.root.iterfind('devices/hostdev/source/address')
    }
    near = {
        int(device.address[8:10], 16)
        for device in ledger.devices
        if device.guest == holding.guest and device.node in holding.nodes
    }
    if len(attached) != flavor.devices or not attached <= near:
        yield (
            f'one truth: the XML has the devices in slots {sorted(attached)}, '
            f'and the guest owns {sorted(near)} on its nodes'
        )

    if flavor.level:
        for lie in oracle.lies(
            host.hardware,
            domain.cpusets,
            domain.shape,
            domain.cells,
            claims_l3=flavor.level in ('ccd', 'ccx'),
        ):
            yield f'the guest is lied to: {lie}'
        yield from tuning.broken(holding, domain, ledger.devices)
        # A rescue leaves the record of the guest that will come back.
        if guest.state != 'rescued':
            yield from _record_differs(guest, domain)
    elif not flavor.abandoned:
        yield from our_xml(guest, domain)


def _record_differs(guest, domain):
    sockets, _, cores, threads = domain.shape
    if guest.shape != (sockets, cores, threads):
        yield f'one truth: shape {domain.shape} is recorded as {guest.shape}'
    machine = domain.root.find('os/type').get('machine')
    recorded = guest.image.properties.get('hw_machine_type')
    if machine != recorded:
        yield f'one truth: machine type {machine} is recorded as {recorded}'


def our_xml(guest, domain):
    """Yield what a guest's XML has that stock Nova would not write."""
    locked = () if guest.image.locks_memory else ('memoryBacking/locked',)
    for path in filter(domain.has, (*_OUR_XML, *locked)):
        yield f'no harm: a plain guest has {path}'


def pins_differ(holding, domain):
    for vcpu, cpu in sorted(holding.pins):
        if domain.cpusets.get(vcpu) != {cpu}:
            yield f'one truth: the XML does not pin vCPU {vcpu} to CPU {cpu}'
    if tuple(domain.nodes) != holding.nodes:
        yield f'one truth: the XML has nodes {domain.nodes}'
    cells = tuple(
        flavors.Cell(oracle.cpulist(c.get('cpus')), int(c.get('memory')) >> 10)
        for c in domain.root.iterfind('cpu/numa/cell')
    )
    if cells != holding.cells:
        yield f'one truth: the XML has the cells {cells}'
