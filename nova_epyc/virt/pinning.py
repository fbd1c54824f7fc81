# SPDX-License-Identifier: Apache-2.0
"""In nova-compute: chooses the pins, inside Nova's claim.

Pins that the driver rewrote later would differ from Nova's accounting, and
the next guest would land on top of them. The claim runs under the resource
tracker's lock for every boot and every kind of move.
"""

from collections.abc import Callable
from typing import Any

from nova.compute import claims

from nova_epyc import errors
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.seams import base
from nova_epyc.seams import convert
from nova_epyc.seams import encryption
from nova_epyc.seams import moving_guests
from nova_epyc.seams import pci_affinity
from nova_epyc.virt import io_thread_moves
from nova_epyc.virt import lost_claims


def _test_numa_topology(
    original: Callable[..., str | None],
    claim: Any,
    compute_node: Any,
    limit: Any,
    *args: Any,
    **kwargs: Any,
) -> str | None:
    """Set ``claimed_numa_topology``, or return why the guest does not fit."""

    def test(node: Any) -> str | None:
        node = claim.tracker.driver.epyc_gaps.pinned_in(node)
        return _test(
            claim,
            node,
            limit,
            lambda: original(claim, node, limit, *args, **kwargs),
        )

    if not hasattr(claim.tracker.driver, 'epyc_allocator'):
        return original(claim, compute_node, limit, *args, **kwargs)
    if reason := test(compute_node):
        with base.failing_open('tell why a claim failed'):
            lost_claims.note(claim, compute_node, test)
    return reason


def _test(
    claim: Any, node: Any, limit: Any, nova_test: Callable[[], str | None]
) -> str | None:
    allocator: Allocator = claim.tracker.driver.epyc_allocator
    guest = claim if isinstance(claim, claims.MoveClaim) else claim.instance
    request = None
    try:
        encryption.check_expanded(convert.extra_specs(guest.flavor))
        if convert.spec_of(guest.flavor).needs_driver:
            request = moving_guests.with_owned_cpus(
                convert.request_of(guest.flavor, guest.image_meta),
                guest.flavor,
                claim.instance,
            )
    except errors.FlavorError as error:
        return str(error)
    if request and (refusal := allocator.check(request)):
        return f'The guest {refusal.message}'

    if request and request.spec.pins_l3:
        answer = _fit(claim, allocator, node, request, limit)
        if isinstance(answer, Refusal):
            return f'The guest {answer.message}'
        claim.claimed_numa_topology = convert.instance_topology(
            guest.flavor, guest.image_meta, answer
        )
        return None

    reason = nova_test()
    if allocator.host_map.pack_unmarked and not reason:
        with base.failing_open('repack the guest'):
            _repack(allocator, node, claim.claimed_numa_topology)
    return reason


def _fit(
    claim: Any, allocator: Allocator, node: Any, request: Request, limit: Any
) -> Assignment | Refusal:
    if claim.migration and claim.migration.is_live_migration:
        if request.spec.io_thread and (
            refusal := io_thread_moves.check_source(
                claim.context, claim.instance
            )
        ):
            return refusal
        request = moving_guests.live_request(
            claim.context, claim.instance, request
        )
    topology = convert.host_topology(node)
    nodes = convert.node_states(
        topology,
        convert.field(limit, 'cpu_allocation_ratio'),
        convert.field(limit, 'ram_allocation_ratio'),
    )
    if balancer := claim.tracker.driver.epyc_balancer:
        taken = balancer.cpus_to_withhold
        nodes = tuple(each._replace(free=each.free & ~taken) for each in nodes)
    rule = pci_affinity.of(
        topology,
        convert.field(limit, 'network_metadata'),
        claim._pci_requests.requests,
        claim.tracker.pci_tracker.stats,
    )
    return Ledger(allocator, nodes).fit(request, rule)


def _repack(allocator: Allocator, node: Any, claimed: Any) -> None:
    if convert.pins_cpus(claimed):
        nodes = convert.node_states(convert.host_topology(node))
        packed = Ledger(allocator, nodes).repacked(
            convert.assignment_of(claimed), claimed.cells[0].cpu_thread_policy
        )
        convert.write(packed, claimed)


SEAM = base.Seam(
    'claim',
    (
        *convert.SEAM.points,
        *pci_affinity.SEAM.points,
        base.Point(
            'nova.compute.claims:Claim._test_numa_topology',
            'self compute_node limit',
            _test_numa_topology,
        ),
    ),
)
