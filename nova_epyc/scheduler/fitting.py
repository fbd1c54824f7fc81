# SPDX-License-Identifier: Apache-2.0
"""Runs the allocator on the scheduler's view of a host."""

from collections.abc import Sequence
import dataclasses
from typing import Any, NamedTuple

from oslo_log import log as logging

from nova_epyc.core.allocation import allocator
from nova_epyc.core.allocation import scoring
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from nova_epyc.seams import convert
from nova_epyc.seams import moving_guests
from nova_epyc.seams import pci_affinity

LOG = logging.getLogger(__name__)

#: The scheduler's one cache. The filter, the weigher and the patches share it.
ALLOCATORS = allocator.Allocators()


class Fit(NamedTuple):
    assignment: Assignment
    score: scoring.Score
    host: model.Host | None
    #: The host's free CPUs, before the guest takes any.
    free: cpuset.Mask

    @property
    def fullness(self) -> tuple[int, int]:
        """Return a key that sorts emptier hosts first.

        It compares the CPUs in whole free L3 domains, then all free CPUs.
        """
        host, free = self.host, self.free
        assert host is not None
        whole = cpuset.union(
            domain.cpus
            for domain in host.l3_domains
            if not domain.cpus & ~free
        )
        return -whole.bit_count(), -free.bit_count()


@dataclasses.dataclass(slots=True)
class _CachedFits:
    """One request's fits on a host, valid while the host has this topology."""

    topology: Any
    request: Request
    #: By allocation candidate, or under None for a guest with no PCI devices.
    answers: dict[str | None, Fit | Refusal]


def request_of(spec_obj: Any) -> Request | None:
    """Return a spec's request, or None if the stock driver can serve it.

    :raises FlavorError: if the flavor is unreadable.
    """
    flavor, image = spec_obj.flavor, convert.field(spec_obj, 'image')
    # Cached, because each round of filtering and weighing asks many times.
    cached = getattr(spec_obj, '_epyc_request', None)
    if cached and cached[0] is flavor and cached[1] is image:
        request: Request | None = cached[2]
        return request
    request = None
    if convert.spec_of(flavor).needs_driver:
        request = moving_guests.with_recorded_cpus(
            convert.request_of(flavor, image), spec_obj
        )
    spec_obj._epyc_request = flavor, image, request
    return request


def pinning_request(spec_obj: Any) -> Request | None:
    """Return a spec's request, or None if Nova chooses the guest's CPUs."""
    request = request_of(spec_obj)
    return request if request and request.spec.pins_l3 else None


def pci_requests(spec_obj: Any) -> Sequence[Any]:
    wanted = convert.field(spec_obj, 'pci_requests')
    return convert.field(wanted, 'requests') or ()


def group_policy(spec_obj: Any) -> str | None:
    group = convert.field(spec_obj, 'instance_group')
    policy: str | None = convert.field(group, 'policy')
    return policy


def allocator_of(host: Any) -> allocator.Allocator:
    # HostState has no stats until its compute node has reported usage.
    found = ALLOCATORS.of(getattr(host, 'stats', {}).get(hostmap.STATS_KEY))
    if found.fault and found.fault.code is Code.BAD_MAP:
        LOG.warning(
            'Skipping host %s: a guest %s', host.host, found.fault.message
        )
    return found


def ledger_of(host: Any, topology: Any) -> Ledger:
    """Return what a ``HostState`` has left if it has this NUMA topology."""
    nodes = convert.node_states(
        topology, host.cpu_allocation_ratio, host.ram_allocation_ratio
    )
    return Ledger(allocator_of(host), nodes)


class Fitter:
    """Places one request that has ``hw:l3_pinning`` on ``HostState``s."""

    def __init__(self, spec_obj: Any, request: Request) -> None:
        self._request = request
        self._huge_pages = any(cell.page_size for cell in request.cells)
        self._devices = pci_requests(spec_obj)
        self._networks = convert.field(spec_obj, 'network_metadata')

    def fit(self, host: Any, mapping: Any = None) -> Fit | Refusal:
        """Return the guest's place on a host, or why it has none.

        :param mapping: The PCI providers of one allocation candidate.
        """
        # Cached for the weigher and for the next guest of a multi-create. A
        # host state belongs to one request, and consuming from it replaces
        # its topology.
        topology = host.numa_topology
        cached: _CachedFits | None = getattr(host, '_epyc_fits', None)
        if (
            cached is None
            or cached.topology is not topology
            or cached.request is not self._request
        ):
            cached = host._epyc_fits = _CachedFits(topology, self._request, {})
        key = repr(mapping) if self._devices else None
        answer = cached.answers.get(key)
        if answer is None:
            answer = cached.answers[key] = self._fit(host, mapping)
        return answer

    def _fit(self, host: Any, mapping: Any) -> Fit | Refusal:
        ledger = self._ledger(host)
        rule = pci_affinity.of(
            host.numa_topology,
            self._networks,
            self._devices,
            host.pci_stats,
            mapping,
        )
        # Placement has had its say, so only the allocator is left to ask.
        answer = ledger.allocator.fit(ledger.nodes, self._request, rule)
        if isinstance(answer, Refusal):
            return answer
        score = ledger.score(self._request, answer, rule)
        return Fit(answer, score, ledger.host_map.host, ledger.free)

    def _ledger(self, host: Any) -> Ledger:
        found, topology = allocator_of(host), host.numa_topology
        if not found.host_map.host or topology is None:
            return Ledger(found, ())
        if not self._request.mixed and (
            nodes := convert.pinnable_states(
                topology, found.host_map.host, huge_pages=self._huge_pages
            )
        ):
            return Ledger(found, nodes)
        return ledger_of(host, topology)
