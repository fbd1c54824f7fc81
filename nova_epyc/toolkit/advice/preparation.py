# SPDX-License-Identifier: Apache-2.0
"""Sets up a topology as an empty compute node, as asked or as advised."""

from collections.abc import Mapping, Sequence
import dataclasses

from nova_epyc import errors
from nova_epyc.core.allocation import state
from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor.request import AnyPage
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.vocabulary import Sev
from nova_epyc.core.guest import cpu_model
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.advice import findings
from nova_epyc.toolkit.advice import reservation
from nova_epyc.toolkit.advice import roles
from nova_epyc.toolkit.advice.roles import Role
from nova_epyc.toolkit.readers import trees

ASSUMED_GIB = 256
_GIB = reservation.GIB_IN_KIB


@dataclasses.dataclass(frozen=True)
class HostSettings:
    """How to set up a host. None leaves a setting to the source or advice."""

    memory_gib: int | None = None
    #: The number of 1 GiB pages on the whole host.
    huge_pages: int | None = None
    dedicated: Mask | None = None
    shared: Mask | None = None
    #: The role whose advice gives the default CPU sets and huge pages.
    role: Role = Role.PINNED
    cpu_ratio: float | None = None
    max_die_cores: int | None = None
    machine_type: str = 'pc'


def prepare(
    host: model.Host, settings: HostSettings, requests: Sequence[Request]
) -> Ledger:
    """Return the ledger of a host with these settings and no guests.

    :param requests: The guests to come. The host gets huge pages if one of
        them needs them.
    """
    host = with_memory(host, settings.memory_gib)
    dedicated, shared = _cpu_sets(host, settings)
    role = settings.role if dedicated else Role.SHARED
    advised = roles.huge_pages(host, role, dedicated, shared)
    host = _with_pages(host, settings.huge_pages, advised, requests)
    host_map = hostmap.HostMap(
        host,
        dedicated=bool(dedicated),
        max_die_cores=settings.max_die_cores,
        machine_type=settings.machine_type,
        cpu_models=cpu_model.up_to(host.generation),
    )
    nodes = state.idle(host, dedicated, shared)
    if settings.cpu_ratio:
        nodes = tuple(
            node._replace(cpu_ratio=settings.cpu_ratio, ram_ratio=1.0)
            for node in nodes
        )
    return _with_es_or_snp(Ledger.idle(host_map, nodes), requests)


def with_sev_of(empty: Ledger, tree: trees.Tree | None) -> Ledger:
    """Return a host with just the kinds of SEV that its files show, if any."""
    assert empty.host_map.host is not None
    kinds = findings.HostFacts(empty.host_map.host, tree).sev_kinds
    if kinds is None:
        return empty
    return _with_traits(empty, {_trait(kind): kind in kinds for kind in Sev})


def _with_es_or_snp(empty: Ledger, requests: Sequence[Request]) -> Ledger:
    """Return a host with SEV-ES or SNP, whichever a guest asks for first."""
    # With SNP on, Nova 34 offers no SEV-ES.
    either = {_trait(Sev.SEV_ES), _trait(Sev.SEV_SNP)}
    for request in requests:
        wanted = request.needs.encryption
        if wanted in either and not empty.provider_tree.trait_refusal(
            request.needs
        ):
            return _with_traits(empty, dict.fromkeys(either - {wanted}, False))
    return empty


def _trait(kind: Sev) -> str:
    return needs.encryption_trait(kind.nova_model)


def _with_traits(empty: Ledger, present: Mapping[str, bool]) -> Ledger:
    """Return a host that is known to have, or to lack, each named trait."""
    [provider], known = (
        empty.provider_tree.providers,
        empty.provider_tree.known,
    )
    assert known is not None
    traits = provider.traits.difference(present).union(
        name for name in present if present[name]
    )
    changed = dataclasses.replace(
        empty.provider_tree,
        providers=(provider._replace(traits=traits),),
        known=known.union(present),
    )
    return Ledger(empty.allocator, empty.nodes, changed)


def with_memory(host: model.Host, gib: int | None) -> model.Host:
    """Return a host with ``gib`` of memory, or its own, or a default."""
    if not gib and any(node.memory_kib for node in host.nodes):
        return host
    each = (gib or ASSUMED_GIB) * _GIB
    each //= sum(bool(node.cpus) for node in host.nodes)
    nodes = (
        dataclasses.replace(n, memory_kib=each if n.cpus else 0, pages=())
        for n in host.nodes
    )
    return dataclasses.replace(host, nodes=tuple(nodes))


def memory_gib(empty: Ledger) -> tuple[float, float]:
    """Return a host's GiB of memory, and the GiB of it in huge pages."""
    huge = sum(p.total * p.size_kib for n in empty.nodes for p in n.pools[1:])
    return sum(node.memory_mib for node in empty.nodes) / 1024, huge / _GIB


def _cpu_sets(host: model.Host, settings: HostSettings) -> tuple[Mask, Mask]:
    dedicated, shared = settings.dedicated, settings.shared
    if dedicated is None and shared is None:
        advised = roles.cpus(host, settings.role)
        return advised.dedicated, advised.shared
    dedicated = dedicated or 0
    shared = host.cpus & ~dedicated if shared is None else shared
    for name, cpus in ('dedicated', dedicated), ('shared', shared):
        if unknown := cpus & ~host.cpus:
            raise errors.InputError(
                f'--cpu-{name}-set: this host has no CPUs '
                f'{cpuset.to_text(unknown)}'
            )
    if both := dedicated & shared:
        raise errors.InputError(
            f'CPUs {cpuset.to_text(both)} are both dedicated and shared'
        )
    return dedicated, shared


def _with_pages(
    host: model.Host,
    total: int | None,
    advised: Mapping[int, int],
    requests: Sequence[Request],
) -> model.Host:
    pools = [pool for node in host.nodes for pool in node.pages if pool.total]
    if total is None and any(pool.size_kib > 4 for pool in pools):
        return host
    # Huge pages are lost to other flavors, so they come only when asked for.
    asked = [
        _GIB if cell.page_size == AnyPage.LARGE else cell.page_size
        for request in requests
        for cell in request.cells
    ]
    size = next((each for each in asked if each in (2048, _GIB)), None)
    gib = advised if size else {}
    if total is not None:
        gib = reservation.huge_pages(host, total)
    size = size if size and total is None else _GIB

    def paged(node: model.Node) -> model.Node:
        huge_kib = gib.get(node.id, 0) * _GIB
        small = model.PagePool(4, (node.memory_kib - huge_kib) // 4)
        huge = model.PagePool(size, huge_kib // size)
        return dataclasses.replace(node, pages=(small, huge))

    return dataclasses.replace(host, nodes=tuple(map(paged, host.nodes)))
