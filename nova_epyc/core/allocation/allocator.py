# SPDX-License-Identifier: Apache-2.0
"""The allocator: (host, free CPUs and pages, request) -> pins and fences.

The scheduler, the compute claim and the commands all call ``Allocator.fit``,
through a ledger. The same question always gets the same answer.

``planning`` first turns the request into a list of *attempts*, one for each
level to try. Under ``auto`` these are whole CCDs, then whole L3 domains, then
cores. An attempt has a *demand* for each guest cell, and takes three steps:

1. ``selection`` finds the best CPUs for each demand on each host node, and
   ``costs`` puts what they would cost in a table.
2. ``cells`` gives each cell a node of its own that has its memory. It prefers,
   in this order: the fewest free PCI devices that the guest does not need; the
   lowest *price*, which counts the L3 domains spanned and the CPUs fenced; the
   nodes nearest each other; the least *damage* to whole free units; and Nova's
   own order of nodes. ``matching`` solves that as an assignment problem. If
   Nova's rule for devices and networks refuses the result, ``rules`` searches
   for the cheapest nodes that it accepts.
3. ``pins`` finds the largest die that the chosen units hold whole, and lays
   the vCPUs out so that the guest's dies are true.

The first attempt that fits wins, unless a later one keeps the guest away from
free devices that it does not need. If none fits, ``diagnosis`` says what was
short. Under ``hw:numa_max_nodes`` all of this is tried with each number of
cells in turn. ``scoring`` then compares the answers of different hosts.
"""

from collections.abc import Mapping, Sequence
import functools

from nova_epyc import errors
from nova_epyc.core.allocation import cells
from nova_epyc.core.allocation import costs
from nova_epyc.core.allocation import image_cells
from nova_epyc.core.allocation import pins
from nova_epyc.core.allocation import planning
from nova_epyc.core.allocation import scoring
from nova_epyc.core.allocation import selection
from nova_epyc.core.allocation import units
from nova_epyc.core.allocation.planning import Attempt
from nova_epyc.core.allocation.planning import Plan
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.allocation.state import NodeState
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest import addressing
from nova_epyc.core.guest import shapes
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.topology import hostmap

_ANY_NODES = cells.Affinity()
#: Refusals that another choice of nodes might avoid.
_DEPENDS_ON_NODES = (Code.MAX_FENCED, Code.RUNNING_SHAPE)
_BLANK = hostmap.HostMap(host=None)
_NO_MAP = Refusal(
    Code.NO_MAP,
    'needs compute_driver = epyc.EpycDriver; this host publishes no host map',
)
_KINDS_OF_HOST = 512
_CACHE_SIZE = 256


class Allocator:
    """Places guests on any host that has one host map. It is thread-safe.

    Its caches hold immutable answers that follow from the map and the question
    alone.

    :param fault: Why the host has no map, if ``host_map`` is a blank one.
    """

    def __init__(
        self, host_map: hostmap.HostMap, fault: Refusal | None = None
    ) -> None:
        self.host_map, self.fault = host_map, fault
        host = host_map.host
        self.units_of = units.index(host) if host and host.l3_domains else {}
        self.selectors: Mapping[int, selection.Selector] = {
            node: selection.Selector(each)
            for node, each in self.units_of.items()
        }
        cached = functools.lru_cache(_CACHE_SIZE)
        self._plan = cached(self._make_plan)
        self._lay_out = cached(functools.partial(pins.lay_out, self.units_of))
        self._distances = cached(
            functools.partial(units.node_distances, host_map)
        )

    def check(self, request: Request) -> Refusal | None:
        """Return why this kind of host can never serve a request, if so."""
        spec, host_map = request.spec, self.host_map
        if self.fault:
            return self.fault if spec.needs_driver else None
        if lacking := spec.features - host_map.features:
            return Refusal(
                Code.OLD_RELEASE,
                f'needs {min(lacking)}; this host runs an earlier release of '
                f'nova-epyc',
            )
        if (
            spec.cpu_model not in ('auto', 'host')
            and host_map.cpu_models is not None
            and spec.cpu_model not in map(str.lower, host_map.cpu_models)
        ):
            return Refusal(
                Code.CPU_MODEL,
                f'needs hw:epyc_cpu_model={spec.cpu_model}; this host offers '
                f'{", ".join(host_map.cpu_models) or "no EPYC model"}',
            )
        if not spec.pins_l3 or host_map.offers_l3:
            return None
        if not host_map.dedicated:
            return Refusal(
                Code.NO_DEDICATED_SET,
                'needs whole cores; this host has no [compute] '
                'cpu_dedicated_set',
            )
        return Refusal(
            Code.NO_L3, 'needs L3 domains; libvirt reports none on this host'
        )

    def fit(
        self,
        nodes: Sequence[NodeState],
        request: Request,
        affinity: cells.Affinity | None = None,
    ) -> Assignment | Refusal:
        """Place a guest that has ``hw:l3_pinning``, or say why not."""
        if request.flavor_numa is None:
            return self._fit_fewest_cells(nodes, request, affinity)
        return image_cells.fit(
            request,
            lambda each: self._fit_fewest_cells(nodes, each, affinity),
            self._plan,
        )

    def _fit_fewest_cells(
        self,
        nodes: Sequence[NodeState],
        request: Request,
        affinity: cells.Affinity | None,
    ) -> Assignment | Refusal:
        refusals: list[Refusal] = []
        for split in request.splits:
            if refusals and len(split.cells) > len(nodes):
                break
            answer = self._fit_split(nodes, split, affinity or _ANY_NODES)
            if isinstance(answer, Assignment):
                return answer
            refusals.append(answer)
        return min(refusals, key=lambda refusal: refusal.shortfall)

    def _fit_split(
        self,
        nodes: Sequence[NodeState],
        request: Request,
        affinity: cells.Affinity,
    ) -> Assignment | Refusal:
        plan = self._plan(request)
        if isinstance(plan, Refusal):
            return plan
        nodes = [node for node in nodes if node.id in self.units_of]
        if len(nodes) < len(request.cells):
            return Refusal(
                Code.NODES,
                f'needs {len(request.cells)} NUMA nodes; this host has '
                f'{len(nodes)}',
            )
        answer = self._best_attempt(plan, nodes, affinity)
        wishes = affinity.spare or affinity.preferred
        if (
            wishes
            and isinstance(answer, Refusal)
            and answer.code in _DEPENDS_ON_NODES
        ):
            # A wish must not cost the guest this host. The nodes that it led
            # to may need a larger fence than others, for example.
            required = cells.Affinity(affinity.required)
            return self._fit_split(nodes, request, required)
        return answer

    def score(
        self,
        nodes: Sequence[NodeState],
        request: Request,
        assignment: Assignment,
        affinity: cells.Affinity | None = None,
    ) -> scoring.Score:
        """Score an answer of ``fit``, to compare it with other hosts'."""
        plan = self._plan(request.with_cells(assignment.cells))
        assert isinstance(plan, Plan)
        return scoring.score(plan, self.units_of, nodes, assignment, affinity)

    def _make_plan(self, request: Request) -> Plan | Refusal:
        if not request.spec.pins_l3:
            raise ValueError('the request has no hw:l3_pinning')
        return (
            self.check(request)
            or self._check_apic_ids(request)
            or planning.make(self.host_map, self.selectors, request)
        )

    def _best_attempt(
        self,
        plan: Plan,
        nodes: Sequence[NodeState],
        affinity: cells.Affinity,
    ) -> Assignment | Refusal:
        table = costs.CostTable(
            plan.request,
            self.selectors,
            nodes,
            affinity,
            pack=self.host_map.pack_nodes,
        )
        best, best_devices, refusal = None, 0, None
        for attempt in plan.attempts:
            if not (chosen := self._nodes(table, attempt)):
                continue
            devices = table.devices_on(chosen)
            if best and devices >= best_devices:
                continue
            answer = self._lay_out(plan, attempt, table.taken(attempt, chosen))
            if isinstance(answer, Refusal):
                refusal = answer
            elif not devices or devices == table.fewest_devices():
                return answer
            else:
                best, best_devices = answer, devices
        return best or refusal or table.why_not(plan.attempts[-1])

    def _nodes(
        self, table: costs.CostTable, attempt: Attempt
    ) -> list[NodeState]:
        if len(attempt.demands) == 1 and not table.affinity.required:
            return table.cheapest(attempt)
        if table.nodes_with_cpus(attempt) < len(attempt.demands):
            return []
        ids = tuple([node.id for node in table.nodes])
        problem = table.problem(attempt, self._distances(ids))
        chosen = cells.choose(problem, table.affinity)
        return [table.nodes[position] for position in chosen or ()]

    def _check_apic_ids(self, request: Request) -> Refusal | None:
        """Refuse a new guest that cannot boot even with no gap in its ids."""
        if request.running or request.owned_now:
            return None
        machine_type = request.machine_type or self.host_map.machine_type
        compact = shapes.Shape(request.vcpus, 1, 1, 1)
        reason = addressing.machine_type_fault(compact, machine_type)
        if request.encrypted:
            reason = reason or addressing.encryption_fault(compact)
        return Refusal(Code.MACHINE_TYPE, reason) if reason else None


class Allocators:
    """A cache of one allocator for each distinct host map."""

    def __init__(self) -> None:
        #: Return the allocator for a host map's text, or for None (no map).
        self.of = functools.lru_cache(_KINDS_OF_HOST)(_of_text)


def _of_text(text: str | None) -> Allocator:
    if text is None:
        return Allocator(_BLANK, _NO_MAP)
    try:
        return Allocator(hostmap.decode(text))
    except errors.HostMapError as error:
        fault = Refusal(Code.BAD_MAP, f'needs a host map; {error}')
        return Allocator(_BLANK, fault)
