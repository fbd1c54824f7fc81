# SPDX-License-Identifier: Apache-2.0
"""A host's PCI devices, and Nova's rule for handing them out.

Nova's services ask Nova itself (``seams.affinity``). This is for the command
line, where Nova may be absent, and a property test holds the two equal.
"""

import collections
from collections.abc import Collection, Sequence
import dataclasses
import functools
from typing import NamedTuple

from nova_epyc.core import words
from nova_epyc.core.allocation import cells
from nova_epyc.core.allocation import rules
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import pci
from nova_epyc.core.flavor import vocabulary
from nova_epyc.core.flavor.pci import DeviceRequest
from nova_epyc.core.stock import pci_counts

_Requests = Sequence[DeviceRequest]


class DevicePool(NamedTuple):
    """Devices that are all alike."""

    tags: pci.Tags
    #: The NUMA node, or None where the firmware does not say.
    node: int | None
    total: int
    free: int
    #: With PCI in Placement, the provider's resource class and traits.
    labels: frozenset[str] = frozenset()


@dataclasses.dataclass(frozen=True)
class Devices:
    #: The pools, in the order that Nova takes from them.
    pools: tuple[DevicePool, ...] = ()
    #: Each node, and its socket where Nova knows it.
    sockets: tuple[tuple[int, int | None], ...] = ()

    def pick(
        self, requests: _Requests, nodes: Collection[int] = ()
    ) -> tuple[int, ...] | None:
        """Return the pool of each device that a guest on some nodes gets."""
        free = [pool.free for pool in self.pools]
        picked: list[int] = []
        for request in requests:
            want, left = self._want(request), request.devices
            for n in self._near(want, nodes, free):
                if n in want.usable:
                    count = min(left, free[n])
                    picked += [n] * count
                    free[n] -= count
                    left -= count
            if left:
                return None
        return tuple(picked)

    def shortage(self, requests: _Requests) -> Refusal | None:
        """Return why no nodes could give a guest its devices, if so."""
        for request in requests:
            usable = self._want(request).usable
            free = sum(self.pools[n].free for n in usable)
            needed = sum(
                other.devices
                for other in requests
                if frozenset() < self._want(other).usable <= usable
            )
            needed = max(needed, request.devices)
            if free < needed:
                return Refusal(
                    Code.DEVICES,
                    f'needs {words.count(needed, "PCI device")} for '
                    f'{request.name}; this host has {free} free',
                    (needed - free) / (needed + 1),
                )
        return None

    def affinity(self, requests: _Requests) -> cells.Affinity | None:
        """Return what a guest's devices, or lack of any, ask of its nodes."""
        if not requests:
            spare = pci_counts.by_node(self._free_counts)
            return cells.Affinity(spare=spare) if spare else None
        local = [
            each._replace(policy='required')
            if each.policy in pci.LENIENT
            else each
            for each in requests
        ]
        preferred = None if local == list(requests) else self._rule(local)
        return cells.Affinity(self._rule(requests), preferred)

    def after(self, picked: Sequence[int], guests: int = 1) -> 'Devices':
        """Return the devices after a guest arrives or, with -1, leaves."""
        if not picked:
            return self
        counts = collections.Counter(picked)
        pools = (
            pool._replace(free=pool.free - guests * counts[n])
            for n, pool in enumerate(self.pools)
        )
        return Devices(tuple(pools), self.sockets)

    def emptied(self) -> 'Devices':
        pools = (pool._replace(free=pool.total) for pool in self.pools)
        return Devices(tuple(pools), self.sockets)

    @property
    def _free_counts(self) -> list[pci_counts.FreeCount]:
        return [(pool.node, pool.free) for pool in self.pools]

    @functools.cached_property
    def _wants(self) -> dict[DeviceRequest, pci_counts.PoolRequest]:
        return {}

    def _want(self, request: DeviceRequest) -> pci_counts.PoolRequest:
        if request not in self._wants:
            matching = frozenset(
                n
                for n, pool in enumerate(self.pools)
                if any(_has(pool, spec) for spec in request.specs)
            )
            self._wants[request] = pci_counts.PoolRequest(
                request.devices,
                request.policy,
                matching,
                frozenset(
                    n for n in matching if _may_use(request, self.pools[n])
                ),
            )
        return self._wants[request]

    def _rule(self, requests: _Requests) -> rules.Rule:
        wants = [self._want(request) for request in requests]
        return rules.Rule(
            lambda nodes: self.pick(requests, nodes) is not None,
            list(
                pci_counts.of_devices(
                    wants, self._free_counts, dict(self.sockets)
                )
            ),
        )

    def _near(
        self,
        want: pci_counts.PoolRequest,
        nodes: Collection[int],
        free: Sequence[int],
    ) -> list[int]:
        """Return the pools that a request's policy allows, in Nova's order."""
        matching = sorted(want.matching)
        if not nodes:
            return matching

        def on(places: Collection[int | None]) -> list[int]:
            return [n for n in matching if self.pools[n].node in places]

        def suffice(pools: list[int]) -> bool:
            return sum(free[n] for n in pools) >= want.devices

        near = on(nodes)
        if want.policy == 'required' or suffice(near):
            return near
        if want.policy == 'socket':
            if any(socket is None for _, socket in self.sockets):
                return []
            own = {socket for node, socket in self.sockets if node in nodes}
            return on([n for n, socket in self.sockets if socket in own])
        near = on([*nodes, None])
        if want.policy == 'legacy' or suffice(near):
            return near
        return near + [n for n in matching if n not in near]


def _has(pool: DevicePool, spec: pci.Tags) -> bool:
    tags = dict(pool.tags)
    return all(_lower(tags.get(key)) == _lower(value) for key, value in spec)


def _lower(value: str | None) -> str | None:
    return value and value.lower()


def _may_use(request: DeviceRequest, pool: DevicePool) -> bool:
    """Say whether a request may take a device from a matching pool."""
    # Some kinds of device go only to a guest that asks for that kind.
    asked = set().union(*map(_special_kinds, request.specs))
    return request.labels <= pool.labels and _special_kinds(pool.tags) <= asked


def _special_kinds(tags: pci.Tags) -> set[str]:
    found = dict(tags)
    kinds = {'type-PF', 'vdpa'} & {found.get('dev_type')}
    if _lower(found.get('remote_managed')) in vocabulary.TRUE:
        kinds.add('remote_managed')
    return kinds
