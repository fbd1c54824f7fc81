# SPDX-License-Identifier: Apache-2.0
"""Runs the allocator on the scheduler's view of a host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from oslo_log import log as logging

from nova_epyc import errors
from nova_epyc.allocation import allocator
from nova_epyc.allocation import hostmap
from nova_epyc.allocation import state
from nova_epyc.allocation.request import Request
from nova_epyc.allocation.result import Code
from nova_epyc.allocation.result import Placement
from nova_epyc.allocation.result import Refusal
from nova_epyc.seams import affinity
from nova_epyc.seams import objects

LOG = logging.getLogger(__name__)

_NO_MAP = Refusal(
    Code.NO_MAP, 'needs epyc.EpycDriver; this host reports no host map'
)


class Fit(NamedTuple):
    host_map: hostmap.HostMap
    nodes: Sequence[state.NodeState]
    placement: Placement


def request_of(spec_obj: Any) -> Request | None:
    """The request, or None for a flavor that the stock driver can serve.

    :raises FlavorError: if the flavor is unreadable.
    """
    if not objects.spec_of(spec_obj.flavor).needs_driver:
        return None
    return objects.request_of(
        spec_obj.flavor, objects.field(spec_obj, 'image')
    )


def pci_requests(spec_obj: Any) -> Sequence[Any]:
    wanted = objects.field(spec_obj, 'pci_requests')
    return objects.field(wanted, 'requests') or ()


def map_of(host: Any, request: Request) -> hostmap.HostMap | Refusal:
    """A host's map, unless the host can never serve the request."""
    # HostState has no stats until its compute node has reported usage.
    text = getattr(host, 'stats', {}).get(hostmap.STATS_KEY)
    if text is None:
        return _NO_MAP
    try:
        host_map = hostmap.decode(text)
    except errors.HostMapError as error:
        LOG.warning('Skipping host %s: %s', host.host, error)
        return Refusal(Code.BAD_MAP, f'needs a host map; {error}')
    return allocator.check(host_map, request) or host_map


def fit(
    host: Any, spec_obj: Any, request: Request, mapping: Any = None
) -> Fit | Refusal:
    """Place a guest that has ``hw:l3_pinning`` on a ``HostState``.

    The answer is kept on the host state, which belongs to one request, for
    the weigher and for the next guest of a multi-create. Consuming from a
    host replaces its topology, and so outdates the answer.

    :param mapping: The PCI providers of one allocation candidate.
    """
    devices = pci_requests(spec_obj)
    key = request, (mapping if devices else None)
    topology = host.numa_topology
    kept = getattr(host, '_epyc_fit', None)
    if kept and kept[0] is topology and kept[1] == key:
        answer: Fit | Refusal = kept[2]
        return answer

    host_map = map_of(host, request)
    if isinstance(host_map, Refusal):
        return host_map
    nodes = objects.node_states(
        topology, host.cpu_allocation_ratio, host.ram_allocation_ratio
    )
    networks = objects.field(spec_obj, 'network_metadata')
    rule = affinity.of(topology, networks, devices, host.pci_stats, mapping)
    outcome = allocator.fit(host_map, nodes, request, rule)
    if isinstance(outcome, Refusal):
        answer = outcome
    else:
        answer = Fit(host_map, nodes, outcome)
    host._epyc_fit = topology, key, answer
    return answer
