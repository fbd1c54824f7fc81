# SPDX-License-Identifier: Apache-2.0
"""Finds room for a refused request. It shares no code with nova_epyc.

It counts from the manual's rules and the guests' own records, not from a
host's accounting. It relies on the walk's hosts: all units of a host have one
size, and only dedicated CPUs, huge pages and devices can run out.
"""

import collections
import dataclasses
import itertools
import math

from tests.walk import flavors
from tests.walk import images


@dataclasses.dataclass(frozen=True)
class Need:
    flavor: flavors.Flavor
    image: images.Image
    #: The hosts that the request allows.
    hosts: frozenset
    count: int = 1
    #: The policy of its server group.
    group: str | None = None
    #: The guest that moves.
    guest: str | None = None
    #: In a live migration, the vCPUs of each die of the running guest.
    die: int | None = None
    #: The NUMA cells that the guest must keep, as in a live migration.
    cells: tuple = ()


def hosts_with_room(need, hosts, pages_per_node, states):
    """How many fit on each host, or nothing if the request does not fit.

    :param states: The books before and after the step. Whatever a guest held
        in either is taken, since the request may have met either.
    """
    members = {
        (guest.uuid, guest.host)
        for books in states
        for guest in books.guests.values()
        if guest.host and need.group and guest.group == need.group
    }
    room = {}
    for name in sorted(need.hosts):
        if need.flavor.level and not hosts[name].has_our_driver:
            continue
        hardware = hosts[name].hardware
        free = _free(need, name, hosts[name], pages_per_node, states)
        layouts = images.layouts_on(hardware, need.flavor, need.image)
        count = max(
            _count(need, _demands(need, layout, hardware), free, need.count)
            for layout in ([need.cells] if need.cells else layouts)
        )
        if need.group == 'anti-affinity':
            others = {host for uuid, host in members if uuid != need.guest}
            others |= resize_sources(need, states)
            count = min(count, name not in others)
        elif need.group == 'affinity':
            # A member that moves is bound by its own host too.
            apart = members and name not in {host for _, host in members}
            count = 0 if apart or count < need.count else count
        if count:
            room[name] = count
    return room if sum(room.values()) >= need.count else {}


def resize_sources(need, states):
    """The hosts that other members have left, and may revert to.

    Nova's compute counts them for anti-affinity. Its scheduler does not.
    """
    return {
        each.host
        for books in states
        for each in books.holdings
        if each.consumer != each.guest != need.guest
        and books.guests[each.guest].group == need.group
    }


def _free(need, name, host, pages_per_node, states):
    """Return what is free on each node of a host."""
    holdings = {
        # A resize hands its source over to the migration: the same holding.
        dataclasses.replace(each, consumer=None)
        for books in states
        for each in books.on(name)
    }
    free = host.dedicated.difference(*(each.cpus for each in holdings))
    free_devices = set.intersection(
        *(
            {each for each in books.ledgers[name].devices if not each.guest}
            for books in states
        )
    )
    pages = collections.Counter()
    for each in holdings:
        for node, cell in zip(each.nodes, each.cells, strict=True):
            pages[node] += cell.memory_mib // 1024 * bool(each.flavor.pages)
    units = _units(need.flavor, host.hardware)
    return [
        collections.Counter(
            cpus=len(free & cpus),
            units=sum(unit <= free & cpus for unit in units),
            pages=max(0, pages_per_node - pages[node]),
            devices=sum(device.node == node for device in free_devices),
        )
        for node, cpus in host.hardware.nodes.items()
    ]


def _units(flavor, hardware):
    # Where ``auto`` gets no larger unit, it takes cores.
    return hardware.units(flavor.level if flavor.level != 'thread' else 'core')


def _demands(need, layout, hardware):
    """Return what each cell of a guest needs of its node."""
    flavor, demands = need.flavor, []
    size, l3 = len(next(iter(_units(flavor, hardware)))), len(hardware.l3s[0])
    for cell in layout:
        vcpus = len(cell.vcpus)
        cpus = (vcpus + (0 if demands else flavor.emulator)) * flavor.pinned
        if flavor.level == 'thread':
            units = vcpus // 2
        else:
            units = math.ceil(cpus / size) if flavor.level else 0
        if need.die and flavor.level in ('ccd', 'ccx'):
            dies = l3 // need.die * (size // l3)
            wanted = math.ceil(vcpus / need.die / dies) if dies else math.inf
            units = max(units, wanted)
        pages = cell.memory_mib // 1024 * bool(flavor.pages)
        demands.append(
            collections.Counter(cpus=cpus, units=units, pages=pages)
        )
    return demands


def _count(need, demands, free, most):
    """Count the guests, up to ``most``, that a host's free nodes hold."""
    best = 0
    for nodes in itertools.permutations(range(len(free)), len(demands)):
        left, devices = list(free), need.flavor.devices
        fits = True
        for node, demand in zip(nodes, demands, strict=True):
            # A device may be on any of the guest's nodes.
            near = min(devices, free[node]['devices'])
            devices -= near
            fits &= demand <= free[node]
            left[node] = (
                free[node] - demand - collections.Counter(devices=near)
            )
        if most and fits and not devices:
            best = max(best, 1 + _count(need, demands, left, most - 1))
    return best
