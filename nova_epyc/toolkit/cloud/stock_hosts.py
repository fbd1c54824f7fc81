# SPDX-License-Identifier: Apache-2.0
"""Gives a topology to hosts on the stock driver, which publish none.

Nova records a host's NUMA nodes, cores and CPU model, but not its caches. An
operator supplies those, and the rest of each source is checked against Nova.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
import dataclasses
import fnmatch
import functools
import glob
import os
import re
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core import words
from nova_epyc.core.flavor import traits
from nova_epyc.core.guest import cpu_model
from nova_epyc.core.stock.placement import ProviderTree
from nova_epyc.core.topology import builder
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from nova_epyc.toolkit.cloud import inventory

#: An older libvirt gives this model's name to every later EPYC too.
_LAST_SURE_MODEL = 'EPYC-Genoa'
_WILDCARD = re.compile(r'[*?]|\[.+?\]')


@dataclasses.dataclass(frozen=True, eq=False)
class GivenTopology:
    """A topology for the hosts whose names match a shell pattern."""

    pattern: str
    #: Where the topology was read from, for messages.
    source: str
    layout: model.Host

    def matches(self, host: inventory.ComputeNode) -> bool:
        names = host.name, host.node
        return any(fnmatch.fnmatchcase(name, self.pattern) for name in names)

    @property
    def precision(self) -> int:
        """Count the pattern's characters that are not wildcards."""
        return len(_WILDCARD.sub('', self.pattern))


class Kind(NamedTuple):
    """Hosts that lack a topology, and that Nova records as alike."""

    description: str
    hosts: Sequence[str]
    #: A pattern for ``--topology`` that matches all of them.
    pattern: str


def with_topologies(
    cloud: inventory.CloudSnapshot, given: Sequence[GivenTopology]
) -> inventory.CloudSnapshot:
    """Return a cloud whose stock hosts have the topologies that match them.

    :raises InputError: if a pattern matches no host, or if a host agrees with
        none of its most precise matches, or with two that differ.
    """
    for each in given:
        if not any(map(each.matches, cloud.hosts)):
            raise errors.InputError(
                f'no compute host matches {each.pattern!r}'
            )
    # Cached, because hosts of one kind get the same text.
    encoded = functools.cache(_encoded)
    changed = []
    for host in cloud.hosts:
        matching = [each for each in given if each.matches(host)]
        # Bare-metal nodes have no NUMA nodes, and no use for a topology.
        if matching and host.nodes and host.map_text is None:
            text = encoded(
                _choose(host, matching),
                host.processor.model,
                _has_dedicated_set(host),
            )
            changed.append(dataclasses.replace(host, given_map=text))
    return cloud.with_hosts(changed)


def _choose(
    host: inventory.ComputeNode, matching: Sequence[GivenTopology]
) -> GivenTopology:
    most = max(each.precision for each in matching)
    faults = {
        each: next(contradictions(host, each.layout), None)
        for each in matching
        if each.precision == most
    }
    agreeing = [each for each, fault in faults.items() if fault is None]
    if not agreeing:
        raise errors.InputError(
            '; '.join(
                f"{each.source} contradicts Nova's record of {host.name}: "
                f'{fault}'
                for each, fault in faults.items()
            )
        )
    first, *others = agreeing
    for other in others:
        if _caches(other.layout) != _caches(first.layout):
            raise errors.InputError(
                f'both {first.source} and {other.source} could be '
                f'{host.name}, and their caches differ; give patterns that '
                f'tell the hosts apart'
            )
    return first


def _caches(layout: model.Host) -> list[cpuset.Mask]:
    return [domain.cpus for domain in layout.l3_domains]


def _has_dedicated_set(host: inventory.ComputeNode) -> bool:
    # Without cpu_dedicated_set, Nova may offer each CPU for both uses.
    dedicated = host.ledger.dedicated
    return bool(dedicated) and not dedicated & host.shared


def _encoded(given: GivenTopology, cpu: str, dedicated: bool) -> str:
    layout, age = given.layout, cpu_model.age(cpu)
    # lscpu names no generation, and Rome's CCDs cannot be found without one.
    if not layout.generation and 0 <= age < cpu_model.age(_LAST_SURE_MODEL):
        [generation] = [
            each
            for each in generations.GENERATIONS
            if cpu_model.age(each.guest_model) == age
        ]
        layout = builder.regroup(layout, generation)
    return hostmap.encode(hostmap.HostMap(layout, dedicated))


def contradictions(
    host: inventory.ComputeNode, layout: model.Host
) -> Iterator[str]:
    """Yield each way in which Nova's record of a host denies a topology."""
    yield from _node_contradictions(host, layout)
    processor, text = host.processor, cpuset.to_text
    if 0 < processor.most_cpus < layout.cpus.bit_count():
        yield (
            f'it has {layout.cpus.bit_count()} CPUs, and the host has '
            f'{processor.most_cpus}'
        )
    cores = host.cores
    # Nova lists only the threads that guests may use.
    listed = cpuset.union(cores)
    for core in cores:
        cpu = cpuset.lowest(core)
        if (claimed := layout.core_of.get(cpu, 0)) & listed != core:
            yield (
                f'the core of CPU {cpu} has CPUs {text(claimed) or "none"} in '
                f'it, and {text(core)} on the host'
            )
    if layout.generation and _is_other_cpu(processor, layout.generation):
        yield (
            f'it is an EPYC {layout.generation.name.title()}, and the '
            f"host's CPU is {processor.vendor} {processor.model}"
        )


def _node_contradictions(
    host: inventory.ComputeNode, layout: model.Host
) -> Iterator[str]:
    cpus_of = {node.id: node.cpus for node in layout.nodes if node.cpus}
    recorded = {node.id for node in host.nodes}
    in_use = {n.id for n in host.nodes if n.dedicated or n.shared_cpus}
    if not in_use <= cpus_of.keys() <= recorded:
        yield (
            f'it has {words.count(len(cpus_of), "NUMA node")}, and the host '
            f'has {len(recorded)}'
        )
    if missing := (host.ledger.dedicated | host.shared) & ~layout.cpus:
        yield f'it lacks CPUs {cpuset.to_text(missing)}'
    for node in host.nodes:
        if outside := node.dedicated & ~cpus_of.get(node.id, 0):
            yield (
                f'CPU {cpuset.lowest(outside)} is not in its node {node.id}, '
                f'as it is on the host'
            )
    sockets = _sockets(host)
    if sockets not in (None, len(layout.sockets)):
        yield (
            f'it has {words.count(len(layout.sockets), "socket")}, and the '
            f'host has {sockets}'
        )


def _is_other_cpu(
    processor: inventory.Processor, generation: generations.Generation
) -> bool:
    if processor.vendor not in ('', 'AMD'):
        return True
    last = cpu_model.age(_LAST_SURE_MODEL)
    recorded = cpu_model.age(processor.model)
    claimed = cpu_model.age(generation.guest_model)
    return recorded > claimed or 0 <= recorded < min(claimed, last)


def _sockets(host: inventory.ComputeNode) -> int | None:
    """Count a host's sockets, if Nova has one for each NUMA node."""
    ids = (
        {socket for _, socket in host.devices.sockets} if host.devices else ()
    )
    return len(ids) if ids and None not in ids else None


def kinds_without_topology(
    hosts: Iterable[inventory.ComputeNode],
) -> list[Kind]:
    """Group the stock hosts that lack a topology, largest group first."""
    stock = [host for host in hosts if host.map_text is None and host.nodes]
    kind_of = {host.name: _description(host) for host in stock}
    alike = collections.defaultdict(list)
    for host in stock:
        if not host.layout:
            alike[kind_of[host.name]].append(host.name)
    kinds = []
    for description, names in alike.items():
        prefix = os.path.commonprefix(names)  # noqa: RUF071
        pattern = glob.escape(prefix) + '*' * (len(names) > 1)
        matched = fnmatch.filter(kind_of, pattern)
        # Of several sources for one pattern, a host takes the one that agrees.
        if any(kind_of[name] != description for name in matched):
            pattern = '*'
        kinds.append(Kind(description, names, pattern))
    return sorted(kinds, key=lambda kind: -len(kind.hosts))


def _description(host: inventory.ComputeNode) -> str:
    processor, sockets = host.processor, _sockets(host)
    threads = max(map(int.bit_count, host.cores), default=0)
    # An older snapshot has only the CPUs that guests may use.
    highest = (host.ledger.dedicated | host.shared).bit_length()
    facts = (
        f'{processor.vendor} {processor.model}'.strip(),
        sockets and words.count(sockets, 'socket'),
        words.count(len(host.nodes), 'NUMA node'),
        words.count(processor.most_cpus or highest, 'CPU'),
        threads == 1 and 'no SMT',
    )
    return ', '.join(str(fact) for fact in facts if fact)


def as_adopted(host: inventory.ComputeNode) -> inventory.ComputeNode:
    """Return a host with a given topology as if it ran our driver.

    Any other host is returned as it is. Use this only to answer "what if".
    """
    if host.map_text is not None or host.given_map is None:
        return host
    providers = list(host.provider_tree.providers)
    if providers:
        ours = traits.of_host(host.known_map)
        providers[0] = providers[0]._replace(traits=providers[0].traits | ours)
    return dataclasses.replace(
        host,
        map_text=host.given_map,
        given_map=None,
        provider_tree=ProviderTree(tuple(providers), host.provider_tree.known),
    )
