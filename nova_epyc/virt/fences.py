# SPDX-License-Identifier: Apache-2.0
"""Fits the stored fences to the CPUs that the host has at start-up.

A unit gains CPUs when SMT is turned on, and loses them when it is turned off.
The new fences go in Nova's records before the resource tracker reads those, so
the scheduler, the commands and the stock driver all count them.
"""

from collections.abc import Callable, Sequence
import contextlib
import functools
from typing import Any, NamedTuple

from nova import exception
from nova import objects
import nova.context
from oslo_log import log as logging

from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.seams import convert
from nova_epyc.virt import holdings

LOG = logging.getLogger(__name__)


class Gaps(NamedTuple):
    """The CPUs of owned units that Nova's records cannot fence."""

    #: Those outside ``cpu_dedicated_set``. Floating guests must avoid them.
    undedicated: Mask = 0
    #: Pairs of an owner's CPUs, and those of its units that others hold.
    taken: tuple[tuple[Mask, Mask], ...] = ()

    def pinned_in(self, node: Any) -> Any:
        """Return a ``ComputeNode`` with the taken CPUs pinned, for a claim.

        They stay pinned after the other guest has left, until the owner has.
        """
        if not self.taken:
            return node
        topology = convert.host_topology(node)
        for cell in topology.cells:
            pinned = cpuset.of(cell.pinned_cpus)
            for owned, cpus in self.taken:
                if not owned & ~pinned:
                    cell.pinned_cpus = cell.pinned_cpus | {
                        *cpuset.members(cpus)
                    }
        node = node.obj_clone()
        node.numa_topology = topology._to_json()
        return node


def update(
    host: str,
    node: str,
    layout: model.Host | None,
    *,
    dedicated: Mask,
    shared: Mask,
) -> Gaps:
    """Store each owner's fence as it should be now, and return what is left.

    :raises InvalidConfiguration: before anything is stored, if the CPU sets
        take from a guest what it owns.
    """
    held = list(holdings.of(host, node))
    used = cpuset.union(convert.assignment_of(h.topology).owned for h in held)
    owners = [each for each in held if convert.spec_of(each.flavor).pins_l3]
    _check_dedicated(owners, layout, dedicated)
    if not (layout and dedicated):
        return Gaps()

    dedicated_before = functools.cache(lambda: _last_dedicated(host, node))
    changes, undedicated, taken = [], 0, []
    for owner in owners:
        level = convert.spec_of(owner.flavor).level
        cells, fences = convert.assignment_of(owner.topology).cells, []
        for cell in cells:
            missing = _missing(
                layout, level, cell, dedicated, dedicated_before
            )
            gained = missing & dedicated & ~used
            fences.append(cell.fence & (layout.cpus | dedicated) | gained)
            undedicated |= missing & ~dedicated
            if missing & used:
                taken.append((cell.pinned, missing & used))
            _log_gaps(owner, missing & ~dedicated, missing & used)
            used |= gained
        if fences != [cell.fence for cell in cells]:
            changes.append((owner, fences))
    if shared and not shared & ~undedicated:
        raise exception.InvalidConfiguration(
            f'All of [compute] cpu_shared_set ({cpuset.to_text(shared)}) is '
            f'in cores that guests with hw:l3_pinning own. Put those CPUs in '
            f'cpu_dedicated_set, and share others.'
        )
    for owner, fences in changes:
        LOG.info(
            'The CPUs of this host have changed. The fence of this guest is '
            'now: %s.',
            cpuset.to_text(cpuset.union(fences)) or 'none',
            instance=owner.instance,
        )
        with contextlib.suppress(exception.InstanceNotFound):
            holdings.save_fences(
                owner, host, [set(cpuset.members(each)) for each in fences]
            )
    return Gaps(undedicated, tuple(taken))


def _check_dedicated(
    owners: Sequence[holdings.Holding],
    layout: model.Host | None,
    dedicated: Mask,
) -> None:
    # Nova counts fenced CPUs as pinned. If one is not dedicated, every audit
    # of the host fails, with an error that names no guest.
    faults = {}
    for instance, topology, _ in owners:
        held = convert.assignment_of(topology)
        needed = held.owned
        if not dedicated:
            # Nova itself pins guests on a host that lacks the option.
            needed = held.fence
        elif layout and (
            not held.isolated_emulator or held.cells[0].fence & layout.cpus
        ):
            # A fenced CPU that the host no longer has leaves the fence.
            needed = held.pinned | held.fence & layout.cpus
        if lost := needed & ~dedicated:
            faults[instance.uuid] = (
                f'instance {instance.uuid} ({instance.display_name}) owns '
                f'CPUs {cpuset.to_text(lost)}'
            )
    if faults:
        raise exception.InvalidConfiguration(
            f'[compute] cpu_dedicated_set lacks CPUs that are pinned or '
            f'fenced: {"; ".join(faults.values())}. Put them back, and move '
            f'the guests away before taking them out.'
        )


def _missing(
    layout: model.Host,
    level: Level | None,
    cell: AssignedCell,
    dedicated: Mask,
    dedicated_before: Callable[[], Mask],
) -> Mask:
    """Return the CPUs of a cell's units that the cell does not hold."""
    if level is Level.THREAD or cell.node not in layout.node_by_id:
        return 0
    units = layout.cores
    if level is Level.CCD:
        units = layout.ccds
    elif level is Level.CCX:
        units = tuple(domain.cpus for domain in layout.l3_domains)
    node, owned, missing = layout.node_by_id[cell.node].cpus, cell.owned, 0
    cores = cpuset.union(core for core in layout.cores if core & owned)
    for unit in (each & node for each in units if each & owned):
        if not unit & ~cores:
            missing |= unit
        # A guest that stock Nova placed has a few CPUs of many units. It does
        # not own those, so only a unit that was all the guest's own can grow.
        elif (before := dedicated_before()) and not unit & before & ~owned:
            missing |= unit & dedicated | unit & cores
    return missing & ~owned


def _last_dedicated(host: str, node: str) -> Mask:
    """Return the dedicated CPUs that the host reported before this start."""
    try:
        record = objects.ComputeNode.get_by_host_and_nodename(
            nova.context.get_admin_context(), host, node
        )
    except exception.NotFound:
        return 0
    nodes = convert.node_states(convert.host_topology(record))
    return cpuset.union(each.dedicated for each in nodes)


def _log_gaps(owner: holdings.Holding, undedicated: Mask, taken: Mask) -> None:
    if undedicated:
        LOG.warning(
            'CPUs %s are in cores that this guest owns, so floating guests '
            'are kept off them. Put them in [compute] cpu_dedicated_set.',
            cpuset.to_text(undedicated),
            instance=owner.instance,
        )
    if taken:
        LOG.error(
            'CPUs %s are in units that this guest owns, but other guests hold '
            'them. "nova-epyc audit" names those. Move them away, and restart '
            'nova-compute.',
            cpuset.to_text(taken),
            instance=owner.instance,
        )
