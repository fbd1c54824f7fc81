# SPDX-License-Identifier: Apache-2.0
"""What each guest of a host holds, and who shares its L3 domains."""

from collections.abc import Iterator
from typing import NamedTuple

from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.toolkit.cloud import alignment
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud.alignment import Alignment


class Footprint(NamedTuple):
    """A guest on one host. A moving guest has a footprint on each host."""

    host: inventory.ComputeNode | None
    guest: inventory.Guest
    #: The L3 domains in which the guest pins or fences a CPU.
    domains: tuple[model.L3Domain, ...] = ()
    #: The ids of the other guests that pin or fence CPUs in those L3 domains.
    neighbours: tuple[str, ...] = ()
    #: How many L3 domains that a guest could own whole this one has a part of.
    broken: int = 0
    alignment: Alignment | None = None

    @property
    def unknown(self) -> bool:
        """Tell whether the guest has CPUs in L3 domains that are not known."""
        owned = self.guest.assignment.owned
        return bool(owned and self.host and not self.host.layout)

    @property
    def misaligned(self) -> bool:
        return bool(self.alignment and self.alignment.misaligned)

    @property
    def non_dedicated_cpus(self) -> cpuset.Mask:
        """Return the CPUs of the guest's L3 domains that are not dedicated."""
        dedicated = self.host.ledger.dedicated if self.host else 0
        return cpuset.union(each.cpus for each in self.domains) & ~dedicated


def of_host(host: inventory.ComputeNode) -> Iterator[Footprint]:
    layout, dedicated = host.layout, host.ledger.dedicated
    owners = [(guest.id, guest.assignment.owned) for guest in host.guests]
    for guest in host.guests:
        owned = guest.assignment.owned
        domains = tuple(
            each
            for each in (layout.l3_domains if layout else ())
            if each.cpus & owned
        )
        reach = cpuset.union(each.cpus for each in domains)
        neighbours = {name for name, cpus in owners if cpus & reach}
        yield Footprint(
            host,
            guest,
            domains,
            tuple(sorted(neighbours - {guest.id})),
            sum(
                len(each.nodes) == 1
                and not each.cpus & ~dedicated
                and bool(each.cpus & ~owned)
                for each in domains
            ),
            alignment.of_guest(host, guest),
        )


def of_server(cloud: inventory.CloudSnapshot, uuid: str) -> list[Footprint]:
    return [
        next(each for each in of_host(host) if each.guest is guest)
        if host
        else Footprint(None, guest)
        for host, guest in cloud.server(uuid)
    ]
