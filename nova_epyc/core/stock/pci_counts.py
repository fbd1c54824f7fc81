# SPDX-License-Identifier: Apache-2.0
"""The counts of PCI devices that Nova's rule for a set of nodes depends on.

``allocation.rules`` adds them up, so that it need seldom ask that rule.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nova_epyc.core.allocation.rules import NodeResource
from nova_epyc.core.flavor import pci

#: A pool's node, if it reports one, and its free devices.
FreeCount = tuple[int | None, int]


class PoolRequest(NamedTuple):
    """One PCI request on one host. Pools are known by their index."""

    devices: int
    policy: str
    #: The pools that match the spec. Nova counts these to decide whether to
    #: look beyond the guest's nodes.
    matching: frozenset[int]
    #: The matching pools that the request may use.
    usable: frozenset[int]
    #: Whether Placement has chosen the request's pools.
    allocated: bool = False


def of_devices(
    wants: Sequence[PoolRequest],
    pools: Sequence[FreeCount],
    sockets: Mapping[int, int | None],
) -> Iterator[NodeResource]:
    """Yield the resources that decide whether nodes suit some requests.

    :param sockets: The socket of each node.
    """
    for want in dict.fromkeys(wants):
        yield from _of_one(want, wants, pools, sockets)


def any_of(nodes: Iterable[int | None], *, needed: bool) -> NodeResource:
    """Return a resource that a guest has if it has any of these nodes."""
    return NodeResource({n: 1 for n in nodes if n is not None}, int(needed), 1)


def by_node(pools: Iterable[FreeCount]) -> dict[int, int]:
    """Count the free devices of each node that has any."""
    counts: dict[int, int] = {}
    for node, free in pools:
        if free and node is not None:
            counts[node] = counts.get(node, 0) + free
    return counts


def _of_one(
    want: PoolRequest,
    wants: Sequence[PoolRequest],
    pools: Sequence[FreeCount],
    sockets: Mapping[int, int | None],
) -> Iterator[NodeResource]:
    usable = [pools[n] for n in want.usable]
    matching = [pools[n] for n in want.matching]
    in_all = sum(free for _, free in usable)
    if not usable or in_all < _needed(want, wants, pci.POLICIES):
        yield any_of((), needed=True)
        return

    usable_by_node = by_node(usable)
    needed = _needed(want, wants, [want.policy])
    least = needed if want.policy == 'required' else 0
    if want.policy == 'legacy':
        # Only the devices that report no node may come from elsewhere.
        nowhere = in_all - sum(usable_by_node.values())
        needed = _needed(want, wants, ['legacy', 'required'])
        least = max(needed - nowhere, 0)
    elif want.policy == 'socket':
        yield from _of_sockets(sockets, usable_by_node, needed)
    yield NodeResource(usable_by_node, least, needed)

    if not _only_totals_matter(want, wants):
        for node in {node for node, _ in matching}:
            yield any_of([node], needed=False)
    elif want.matching != want.usable and want.policy != 'required':
        yield NodeResource(by_node(matching), 0, needed)


def _of_sockets(
    sockets: Mapping[int, int | None],
    usable_by_node: Mapping[int, int],
    needed: int,
) -> Iterator[NodeResource]:
    nodes_of: dict[int | None, list[int]] = {}
    for node, socket in sockets.items():
        nodes_of.setdefault(socket, []).append(node)
    for nodes in nodes_of.values():
        elsewhere = sum(
            n for at, n in usable_by_node.items() if at not in nodes
        )
        yield any_of(nodes, needed=elsewhere < needed)


def _needed(
    want: PoolRequest, wants: Sequence[PoolRequest], policies: Sequence[str]
) -> int:
    """Count the devices that these policies need from a request's pools."""
    if want.allocated:
        return want.devices
    return sum(
        other.devices
        for other in wants
        if other.policy in policies
        and other.usable <= want.usable
        and not other.allocated
    )


def _only_totals_matter(
    want: PoolRequest, wants: Sequence[PoolRequest]
) -> bool:
    """Say whether Nova's answer depends only on the number of devices.

    Nova serves requests in turn, each from the first pools that will do. Where
    unlike requests share pools, what is left depends on the order of those.
    """
    sharing = [other for other in wants if other.matching & want.matching]
    if not want.devices:
        return False
    return len(sharing) == 1 or all(
        other.matching == other.usable == want.usable
        and other.policy == want.policy
        and not other.allocated
        for other in sharing
    )
