# SPDX-License-Identifier: Apache-2.0
"""Finds what a host counts and no guest holds, and the reverse."""

import collections


def on_host(books, name):
    ledger = books.ledgers[name]
    holdings = books.on(name)
    pages, memory, devices = (collections.Counter() for _ in range(3))
    for each in holdings:
        for node, cell in zip(each.nodes, each.cells, strict=True):
            memory[node] += cell.memory_mib
            pages[node] += cell.memory_mib // 1024 * bool(each.flavor.pages)
        devices[each.guest] += each.flavor.devices
    owners = collections.Counter(each.guest for each in ledger.devices)
    free = owners.pop(None, 0)

    for what, counted, held in (
        (
            'pins and fences',
            sorted(ledger.pinned),
            sorted(cpu for each in holdings for cpu in each.cpus),
        ),
        ('huge pages', ledger.pages, dict(+pages)),
        ('memory', ledger.memory, dict(memory)),
        ('devices', dict(owners), dict(+devices)),
        ('free devices', ledger.devices_offered, free),
        (
            'allocations',
            {k: _counted(v) for k, v in ledger.allocations.items()},
            {each.consumer: _held(each.flavor) for each in holdings},
        ),
    ):
        if counted != held:
            if isinstance(held, dict):
                counted, held = _but(counted, held), _but(held, counted)
            yield f'leak: {name} counts {what} {counted}, not {held}'
    for each in holdings:
        booked = ledger.allocations.get(each.consumer, {})
        if each.flavor.level and 'VCPU' in booked:
            yield f'leak: {name} books {each.consumer} as VCPU, not PCPU'
    for uuid in ledger.domains.keys() - {each.guest for each in holdings}:
        yield f'leak: {name} has a domain for {uuid}'


def _but(these, those):
    return {k: v for k, v in these.items() if those.get(k) != v}


def _counted(resources):
    # Where PCPU has run out, Nova asks for a plain guest's CPUs as VCPU.
    cpus = resources.get('PCPU', 0) + resources.get('VCPU', 0)
    return cpus, resources.get('MEMORY_MB')


def _held(flavor):
    return flavor.vcpus + flavor.emulator, flavor.memory_mib
