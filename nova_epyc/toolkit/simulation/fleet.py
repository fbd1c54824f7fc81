# SPDX-License-Identifier: Apache-2.0
"""The hosts of a simulation, made from parts or taken from a snapshot."""

import collections
from collections.abc import Iterable, Mapping, Sequence
import dataclasses
import functools

from nova_epyc.core.allocation.ledger import Ledger
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import needs
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import estate
from nova_epyc.toolkit.simulation import spreading

MOST_HOSTS = 10_000


def idle_host(ledger: Ledger) -> estate.Compute:
    """An imagined host, as Nova and Placement would have it."""
    text = hostmap.encode(ledger.host_map)
    return estate.Compute('', tuple(ledger.nodes), text, ledger.supply)


def copies(
    models: Sequence[estate.Compute], count: int
) -> list[estate.Compute]:
    """So many hosts, of each kind in turn."""
    return [
        dataclasses.replace(models[n % len(models)], name=f'host{n}')
        for n in range(count)
    ]


def of_groups(groups: Iterable[tuple[int, Ledger]]) -> list[estate.Compute]:
    """So many hosts of one kind, then so many of the next."""
    hosts = [
        host for count, empty in groups for host in [idle_host(empty)] * count
    ]
    return copies(hosts, len(hosts))


def misfit(
    idle: Iterable[estate.Compute], flavor: estate.Flavor
) -> Refusal | None:
    """The nearest miss, if none of some idle hosts would take a flavor."""
    ask = admission.Ask(flavor, flavor.request())
    refusals = []
    for host in idle:
        answer = admission.admit(host, ask)
        if not isinstance(answer, Refusal):
            return None
        refusals.append(answer)
    return min(refusals, key=lambda refusal: refusal.shortfall)


def kinds(hosts: Iterable[estate.Compute]) -> list[tuple[estate.Compute, int]]:
    """An idle host of each kind, and how many there are of it."""
    alike = collections.defaultdict(list)
    for host in map(emptied, hosts):
        traits = host.supply.own_traits
        alike[host.map_text, host.nodes, traits, host.barred_flavors].append(
            host
        )
    return [(each[0], len(each)) for each in alike.values()]


def usable(host: estate.Compute) -> bool:
    """Whether a host takes guests, and its L3 domains are known."""
    known = host.host_map.host
    return bool(known and known.l3_domains) and not host.unavailable


def emptied(host: estate.Compute) -> estate.Compute:
    """The same host with no guests."""
    nodes = tuple(node.emptied() for node in host.nodes)
    return dataclasses.replace(
        host,
        nodes=nodes,
        supply=host.supply.emptied(),
        guests=(),
        devices=host.devices and host.devices.emptied(),
    )


def packing_unmarked(host: estate.Compute) -> estate.Compute:
    """The same host with ``[epyc] pack_unmarked_guests`` on."""
    changed = dataclasses.replace(host.host_map, pack_unmarked=True)
    return dataclasses.replace(host, map_text=hostmap.encode(changed))


def packing_nodes(host: estate.Compute) -> estate.Compute:
    """Return a copy of a host that fills one NUMA node before the next."""
    changed = dataclasses.replace(
        host.host_map, pack_nodes=True, always_packs=False
    )
    return dataclasses.replace(host, map_text=hostmap.encode(changed))


def dedicated_cpus(hosts: Iterable[estate.Compute]) -> int:
    return sum(n.dedicated.bit_count() for host in hosts for n in host.nodes)


def shared_vcpus(hosts: Iterable[estate.Compute]) -> int:
    """How many floating vCPUs Placement would let them hold."""
    return sum(host.supply.capacity(needs.VCPU) for host in hosts)


def taken_vcpus(hosts: Sequence[estate.Compute]) -> int:
    """How many of those their guests hold."""
    free = sum(host.supply.free(needs.VCPU) for host in hosts)
    return shared_vcpus(hosts) - free


def taken_cpus(hosts: Iterable[estate.Compute]) -> int:
    """Those that are pinned or fenced."""
    return sum(
        (node.dedicated & ~node.free).bit_count()
        for host in hosts
        for node in host.nodes
    )


class SimulatedHost:
    """A ``usable`` host, as guests come and go."""

    def __init__(self, origin: estate.Compute) -> None:
        assert origin.host_map.host
        self.origin = origin
        self.topology: model.Host = origin.host_map.host
        self.ledger = origin.ledger
        self._weighed = self.ledger, spreading.spare(self.ledger)

    @property
    def spare(self) -> spreading.Spare:
        if self._weighed[0] is not self.ledger:
            self._weighed = self.ledger, spreading.spare(self.ledger)
        return self._weighed[1]

    @functools.cached_property
    def listed_cores(self) -> Mapping[int, Sequence[Mask]]:
        """Each node's cores, in the order that Nova takes them.

        Its libvirt driver lists them in the order of a set of tuples, which
        has nothing to do with the CPUs' own.
        """
        listed = {}
        for node in self.topology.nodes:
            cores = {
                tuple(set(cpuset.members(core)))
                for core in self.topology.cores
                if core & node.cpus
            }
            listed[node.id] = list(map(cpuset.of, cores))
        return listed

    def not_offered(self, ask: admission.Ask) -> Refusal | None:
        """Why Placement or the host's aggregates would not offer it."""
        supply, wanted = self.ledger.supply, ask.request.needs
        return (
            admission.closed(self.origin, ask.flavor)
            or supply.barrier(wanted)
            or supply.shortage(wanted)
        )
