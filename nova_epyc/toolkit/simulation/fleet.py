# SPDX-License-Identifier: Apache-2.0
"""The hosts of a simulation, made from parts or taken from a snapshot."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
import dataclasses
import functools
import itertools
import operator
from typing import Generic, TypeVar

from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.stock import weighers
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory

MOST_HOSTS = 10_000

T = TypeVar('T')


def idle_host(ledger: Ledger) -> inventory.ComputeNode:
    """Make an imagined host, as Nova and Placement would have it."""
    text = hostmap.encode(ledger.host_map)
    return inventory.ComputeNode(
        '', tuple(ledger.nodes), text, ledger.provider_tree
    )


def copies(
    models: Sequence[inventory.ComputeNode], count: int
) -> list[inventory.ComputeNode]:
    """Make ``count`` hosts, taking each of the models in turn."""
    return [
        dataclasses.replace(models[n % len(models)], name=f'host{n}')
        for n in range(count)
    ]


def of_groups(
    groups: Iterable[tuple[int, Ledger]],
) -> list[inventory.ComputeNode]:
    """Make the hosts of (count, idle ledger) groups, group by group."""
    hosts = [
        host for count, empty in groups for host in [idle_host(empty)] * count
    ]
    return copies(hosts, len(hosts))


def nearest_refusal(
    idle: Iterable[inventory.ComputeNode], flavor: inventory.Flavor
) -> Refusal | None:
    """Return the nearest miss, if no idle host would take a flavor."""
    new_guest = admission.NewGuest(flavor, flavor.request())
    refusals = []
    for host in idle:
        answer = admission.admit(host, new_guest)
        if not isinstance(answer, Refusal):
            return None
        refusals.append(answer)
    return min(refusals, key=lambda refusal: refusal.shortfall)


def kinds(
    hosts: Iterable[inventory.ComputeNode],
) -> list[tuple[inventory.ComputeNode, int]]:
    """Return an idle host of each kind, and the number of that kind."""
    alike = collections.defaultdict(list)
    for host in map(emptied, hosts):
        traits = host.provider_tree.own_traits
        aggregates = host.barred_flavors, host.isolating_traits
        alike[host.map_text, host.nodes, traits, aggregates].append(host)
    return [(each[0], len(each)) for each in alike.values()]


def usable(host: inventory.ComputeNode) -> bool:
    """Say whether a host takes guests, and its L3 domains are known."""
    known = host.host_map.host
    return bool(known and known.l3_domains) and not host.unavailable


def emptied(host: inventory.ComputeNode) -> inventory.ComputeNode:
    """Return a copy of a host with no guests."""
    nodes = tuple(node.emptied() for node in host.nodes)
    return dataclasses.replace(
        host,
        nodes=nodes,
        provider_tree=host.provider_tree.emptied(),
        guests=(),
        devices=host.devices and host.devices.emptied(),
    )


def packing_unmarked(host: inventory.ComputeNode) -> inventory.ComputeNode:
    """Return a copy of a host with ``[epyc] pack_unmarked_guests`` on."""
    changed = dataclasses.replace(host.host_map, pack_unmarked=True)
    return dataclasses.replace(host, map_text=hostmap.encode(changed))


def packing_nodes(host: inventory.ComputeNode) -> inventory.ComputeNode:
    """Return a copy of a host that fills one NUMA node before the next."""
    changed = dataclasses.replace(
        host.host_map, pack_nodes=True, always_packs=False
    )
    return dataclasses.replace(host, map_text=hostmap.encode(changed))


def dedicated_cpus(hosts: Iterable[inventory.ComputeNode]) -> int:
    return sum(n.dedicated.bit_count() for host in hosts for n in host.nodes)


def shared_vcpus(hosts: Iterable[inventory.ComputeNode]) -> int:
    """Count the floating vCPUs that Placement would allow on some hosts."""
    return sum(host.provider_tree.capacity(needs.VCPU) for host in hosts)


def taken_vcpus(hosts: Sequence[inventory.ComputeNode]) -> int:
    """Count the floating vCPUs of the guests on some hosts."""
    free = sum(host.provider_tree.free(needs.VCPU) for host in hosts)
    return shared_vcpus(hosts) - free


def taken_cpus(hosts: Iterable[inventory.ComputeNode]) -> int:
    """Count the pinned and fenced CPUs of some hosts."""
    return sum(
        (node.dedicated & ~node.free).bit_count()
        for host in hosts
        for node in host.nodes
    )


class SimulatedHost:
    """A ``usable`` host, as guests come and go."""

    def __init__(self, origin: inventory.ComputeNode) -> None:
        assert origin.host_map.host
        self.origin = origin
        self.topology: model.Host = origin.host_map.host
        self.ledger = origin.ledger
        self._weighed = (
            self.ledger,
            weighers.free_resources(self.ledger.provider_tree),
        )

    @property
    def free_resources(self) -> weighers.FreeResources:
        if self._weighed[0] is not self.ledger:
            self._weighed = (
                self.ledger,
                weighers.free_resources(self.ledger.provider_tree),
            )
        return self._weighed[1]

    @functools.cached_property
    def listed_cores(self) -> Mapping[int, Sequence[Mask]]:
        """Each node's cores, in the order that Nova takes them.

        Nova's libvirt driver lists them in the order of a set of tuples, which
        has nothing to do with the CPUs' numbers.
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

    def not_offered(self, new_guest: admission.NewGuest) -> Refusal | None:
        """Return why Placement or aggregates would skip this host, if so."""
        provider_tree, wanted = (
            self.ledger.provider_tree,
            new_guest.request.needs,
        )
        return (
            admission.host_refusal(self.origin, *new_guest)
            or provider_tree.trait_refusal(wanted)
            or provider_tree.shortage(wanted)
        )


class AnswerCache(Generic[T]):
    """Asks a host about a flavor again only when its ledger has changed.

    :param question: Its answer must depend on nothing else that changes.
    """

    def __init__(
        self,
        hosts: Sequence[SimulatedHost],
        question: Callable[[SimulatedHost, admission.NewGuest], T],
    ) -> None:
        self._hosts, self._question = hosts, question
        self._kept: dict[
            tuple[str, Request], tuple[list[Ledger], list[T]]
        ] = {}

    def get(self, new_guest: admission.NewGuest) -> Sequence[T]:
        """Return each host's answer now, in the order of the hosts."""
        # Aggregates bar a flavor by its name.
        key = new_guest.flavor.name, new_guest.request
        ledgers = [host.ledger for host in self._hosts]
        if kept := self._kept.get(key):
            asked, answers = kept
            changed = map(operator.is_not, asked, ledgers)
            for n in itertools.compress(itertools.count(), changed):
                answers[n] = self._question(self._hosts[n], new_guest)
        else:
            answers = [self._question(host, new_guest) for host in self._hosts]
        self._kept[key] = ledgers, answers
        return answers
