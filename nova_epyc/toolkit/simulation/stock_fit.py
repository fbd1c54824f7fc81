# SPDX-License-Identifier: Apache-2.0
"""The pins that stock Nova gives a guest on one simulated host.

Nova's own fit takes milliseconds, and Nova may not be installed. So a *simple*
guest, with one pinned cell and no thread keys, gets its node from our model
and its CPUs here. Tests hold both to Nova. Any other goes to Nova's code.
"""

from collections.abc import Sequence
import dataclasses
import functools
import importlib.util
from typing import TYPE_CHECKING
import warnings

from nova_epyc import errors
from nova_epyc.core.allocation.state import NodeState
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.stock import nova_fit
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.simulation import fleet

if TYPE_CHECKING:
    from nova_epyc.toolkit.simulation import nova_view


def passes(host: fleet.SimulatedHost, request: Request) -> bool:
    """Say whether ``NUMATopologyFilter`` would pass a host."""
    if _is_simple(request):
        return any(_holds(node, request) for node in host.ledger.nodes)
    answer = nova_fit.fit(host.ledger.host_map, host.ledger.nodes, request)
    return isinstance(answer, Assignment)


class StockFit:
    def fit(
        self, host: fleet.SimulatedHost, new_guest: admission.NewGuest
    ) -> Assignment | None:
        request = new_guest.request
        if not request.cells:
            return Assignment(needs=request.needs)
        if not _is_simple(request):
            found = self._nova.fit(host, new_guest.flavor)
            return found and dataclasses.replace(found, needs=request.needs)
        ledger = host.ledger
        answer = nova_fit.fit(ledger.host_map, ledger.nodes, request)
        if not isinstance(answer, Assignment):
            return None
        # The model gives Nova's node, but only stand-ins for Nova's CPUs.
        [cell] = answer.cells
        cpus = _choose_cpus(
            host.listed_cores[cell.node], ledger.free, request.vcpus
        )
        pins = dict(enumerate(cpus[: request.vcpus]))
        cell = dataclasses.replace(cell, pins=pins)
        return dataclasses.replace(answer, cells=(cell,))

    @functools.cached_property
    def _nova(self) -> 'nova_view.NovasFit':
        if not importlib.util.find_spec('nova'):
            raise errors.InputError(
                "these flavors need Nova's own NUMA fit: run this where Nova "
                'is installed'
            )
        # Nova's libraries warn of their own deprecations, by the page.
        with warnings.catch_warnings(record=True):
            from nova_epyc.toolkit.simulation import nova_view
        return nova_view.NovasFit()


def _is_simple(request: Request) -> bool:
    numa = request.numa
    return (
        len(numa.cells) == 1
        and numa.thread_policy in (None, 'prefer')
        and not (request.mixed or numa.isolate_emulator)
    )


def _holds(node: NodeState, request: Request) -> bool:
    return (
        node.free.bit_count() >= request.vcpus
        and node.page_size_for(request.cells[0]) is not None
    )


def _choose_cpus(cores: Sequence[Mask], free: Mask, count: int) -> list[int]:
    """Take as many threads of each core as still leaves enough cores."""
    left = [core & free for core in cores if core & free]
    for threads in range(max(map(int.bit_count, left)), 0, -1):
        usable = [core for core in left if core.bit_count() >= threads]
        if threads * len(usable) >= count:
            return [
                cpu
                for core in usable[: -(-count // threads)]
                for cpu in cpuset.members(core)[:threads]
            ]
    return [cpu for core in left for cpu in cpuset.members(core)]
