# SPDX-License-Identifier: Apache-2.0
"""Asks Nova's own PCI and network rules which sets of nodes will do.

Nova gives the answers. ``pci_counts`` says which questions are worth asking.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
import copy
import functools
from typing import Any

from nova import exception
from nova import objects
from nova.virt import hardware

from nova_epyc.core.allocation import cells
from nova_epyc.core.allocation import rules
from nova_epyc.core.flavor import pci
from nova_epyc.core.stock import pci_counts
from nova_epyc.seams import base
from nova_epyc.seams.convert import field

_STATS = 'nova.pci.stats:PciDeviceStats'

SEAM = base.Seam(
    'affinity',
    (
        base.Point(
            'nova.virt.hardware:_numa_cells_support_network_metadata',
            'host_topology chosen_host_cells network_metadata',
        ),
        base.Point(f'{_STATS}.__init__', 'self numa_topology'),
        base.Point(
            f'{_STATS}.apply_requests',
            'self requests provider_mapping numa_cells',
        ),
        base.Point(
            f'{_STATS}._filter_pools', 'self pools request numa_cells rp_uuids'
        ),
        base.Point(f'{_STATS}._filter_pools_for_spec', 'self pools request'),
        base.Point(
            f'{_STATS}._get_rp_uuids_for_request',
            'self provider_mapping request',
        ),
    ),
)


def of(
    host_topology: Any,
    networks: Any,
    pci_requests: Sequence[Any],
    pci_stats: Any,
    provider_mapping: Any = None,
) -> cells.Affinity | None:
    """Return the nodes that a guest needs or prefers, or None for any.

    :param networks: The guest's ``NetworkMetadata``, or None.
    """
    if not (field(networks, 'physnets') or field(networks, 'tunneled')):
        networks = None
    spare: Mapping[int, int] = {}
    if pci_stats is None:
        pci_requests = ()
    elif pci_stats.pools and not pci_requests:
        spare = pci_counts.by_node(_free_counts(pci_stats.pools))
    if not (networks or pci_requests or spare) or not host_topology:
        return None
    if not (networks or pci_requests):
        return cells.Affinity(spare=spare)

    host = _Host(host_topology, networks, pci_stats, provider_mapping)
    wants = [host.want(request) for request in pci_requests]
    preferred = None
    if any(want.policy in pci.LENIENT for want in wants):
        local = [_local(request) for request in pci_requests]
        preferred = host.rule(
            local,
            [
                want._replace(policy=_policy(request))
                for want, request in zip(wants, local, strict=True)
            ],
        )
    return cells.Affinity(host.rule(pci_requests, wants), preferred, spare)


class _Host:
    """Asks Nova which nodes of a host suit a guest's devices and networks."""

    def __init__(
        self, topology: Any, networks: Any, stats: Any, mapping: Any
    ) -> None:
        self._topology = topology
        self._networks = networks
        self._stats = stats
        self._mapping = mapping
        self._cells = {cell.id: cell for cell in topology.cells}
        self._guest_cell = functools.cache(objects.InstanceNUMACell)

    def want(self, request: Any) -> pci_counts.PoolRequest:
        stats, pools = self._stats, self._stats.pools
        providers = stats._get_rp_uuids_for_request(self._mapping, request)
        matching = stats._filter_pools_for_spec(pools, request)
        usable = stats._filter_pools(matching, request, None, providers) or ()
        return pci_counts.PoolRequest(
            request.count,
            _policy(request),
            frozenset(n for n, pool in enumerate(pools) if pool in matching),
            frozenset(n for n, pool in enumerate(pools) if pool in usable),
            bool(providers),
        )

    def rule(
        self, requests: Sequence[Any], wants: Sequence[pci_counts.PoolRequest]
    ) -> rules.Rule:
        seen = list(self._network_resources())
        if wants:
            sockets = {n: field(c, 'socket') for n, c in self._cells.items()}
            pools = _free_counts(self._stats.pools)
            seen += pci_counts.of_devices(wants, pools, sockets)
        accepts = functools.cache(functools.partial(self._accepts, requests))
        return rules.Rule(accepts, seen)

    def _accepts(self, requests: Sequence[Any], nodes: frozenset[int]) -> bool:
        if not hardware._numa_cells_support_network_metadata(
            self._topology, [self._cells[n] for n in nodes], self._networks
        ):
            return False
        if not requests:
            return True
        # This is support_requests without its deep copy, which takes most of
        # its time. Applying a request changes only the pools and their counts.
        stats = copy.copy(self._stats)
        stats.pools = [dict(pool) for pool in stats.pools]
        stats.numa_topology = self._topology
        guest_cells = [self._guest_cell(id=node) for node in nodes]
        try:
            stats.apply_requests(requests, self._mapping, guest_cells)
        except exception.PciDeviceRequestFailed:
            return False
        return True

    def _network_resources(self) -> Iterator[rules.NodeResource]:
        """Yield, for each network that is local to some nodes, those nodes."""
        if not self._networks:
            return
        local = {
            node: field(cell, 'network_metadata')
            for node, cell in self._cells.items()
        }
        homes = [
            [n for n in local if name in (field(local[n], 'physnets') or ())]
            for name in sorted(field(self._networks, 'physnets') or ())
        ]
        if field(self._networks, 'tunneled'):
            homes.append([n for n in local if field(local[n], 'tunneled')])
        for nodes in filter(None, homes):
            yield pci_counts.any_of(nodes, needed=True)


def _free_counts(pools: Iterable[Any]) -> list[pci_counts.FreeCount]:
    return [(pool.get('numa_node'), pool['count']) for pool in pools]


def _policy(request: Any) -> str:
    return field(request, 'numa_policy') or 'legacy'


def _local(request: Any) -> Any:
    """Return a PCI request that takes only devices on the guest's nodes."""
    if _policy(request) not in pci.LENIENT:
        return request
    strict = request.obj_clone()
    strict.numa_policy = 'required'
    return strict
