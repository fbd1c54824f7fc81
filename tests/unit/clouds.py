# SPDX-License-Identifier: Apache-2.0
"""Small clouds whose guests lie where a test wants them."""

import dataclasses

from nova_epyc.cmd import flavors
from nova_epyc.core.allocation import state
from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.readers import parts

#: One socket of three CCDs, each with one L3 domain of four cores.
SMALL = parts.synthetic(parts.Part('milan', 3, 4), sockets=1, memory_gib=64)


def ask(vcpus, level=None, *more):
    specs = ['hw:cpu_policy=dedicated', *more]
    specs += [f'hw:l3_pinning={level}'] if level else []
    flavor = flavors.parse(','.join([f'vcpus={vcpus}', *specs])).flavor
    return admission.NewGuest(flavor, flavor.request())


def host(name, *guests, layout=SMALL, packs=True, **fields):
    """:param guests: For each, its level and then the numbers of its cores."""
    host_map = hostmap.HostMap(layout, pack_unmarked=packs)
    ledger = Ledger.idle(
        host_map, state.idle(layout, layout.cpus, layout.cpus)
    )
    placed = []
    for level, *cores in guests:
        cpus = [c for n in cores for c in cpuset.members(layout.cores[n])]
        flavor = ask(len(cpus), level).flavor
        [node] = [n.id for n in layout.nodes if n.cpus >> cpus[0] & 1]
        cell = AssignedCell(
            node,
            (1 << len(cpus)) - 1,
            flavor.memory_mib,
            dict(enumerate(cpus)),
        )
        guest = inventory.Guest(f'{name}{len(placed)}', 'p', flavor, (cell,))
        ledger = ledger.take(guest.assignment_with_needs())
        placed.append(guest)
    return inventory.ComputeNode(
        name,
        tuple(ledger.nodes),
        hostmap.encode(host_map),
        ledger.provider_tree,
        tuple(placed),
        **fields,
    )


def edited(of, number=0, **changes):
    guests = list(of.guests)
    guests[number] = dataclasses.replace(guests[number], **changes)
    return dataclasses.replace(of, guests=tuple(guests))
