# SPDX-License-Identifier: Apache-2.0
"""Reads from Nova's records what a guest that moves has now."""

import dataclasses
from typing import Any

from nova import exception
from nova import objects
import nova.context

from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest import addressing
from nova_epyc.core.guest import migration
from nova_epyc.core.topology import hostmap
from nova_epyc.seams import base
from nova_epyc.seams import convert


def with_owned_cpus(request: Request, flavor: Any, instance: Any) -> Request:
    """Return a request that knows what the instance owns under this flavor."""
    if _needs_record(request) and flavor.id == instance.flavor.id:
        # In an unshelve, Nova has not loaded the topology from its database.
        with base.failing_open('read what the guest owns'):
            owned = convert.assignment_of(instance.numa_topology).owned
            return dataclasses.replace(request, owned_now=owned.bit_count())
    return request


def with_recorded_cpus(request: Request, spec_obj: Any) -> Request:
    """Do as ``with_owned_cpus`` for a request spec, if its instance exists."""
    uuid = convert.field(spec_obj, 'instance_uuid')
    if not (uuid and _needs_record(request)):
        return request
    with base.failing_open('read what the guest owns'):
        if instance := _instance(uuid):
            return with_owned_cpus(request, spec_obj.flavor, instance)
    return request


def _needs_record(request: Request) -> bool:
    """Tell whether a host may refuse a new guest, but not one that moves."""
    return request.spec.pins_l3 and (
        request.flavor_numa is not None or addressing.needs_q35(request.vcpus)
    )


def _instance(uuid: str) -> Any:
    context = nova.context.get_admin_context()
    try:
        mapping = objects.InstanceMapping.get_by_instance_uuid(context, uuid)
        if not mapping.cell_mapping:
            return None
        with nova.context.target_cell(context, mapping.cell_mapping) as cell:
            return objects.Instance.get_by_uuid(
                cell, uuid, expected_attrs=['flavor', 'numa_topology']
            )
    except exception.NotFound:
        return None


def live_request(context: Any, instance: Any, request: Request) -> Request:
    """Return the request of a live migration, which keeps the guest's view."""
    shown = convert.field(instance.vcpu_model, 'topology')
    return migration.live_request(
        _source_map(context, instance),
        request,
        convert.assignment_of(instance.numa_topology),
        (shown.cores, shown.threads) if shown else None,
    )


def _source_map(context: Any, instance: Any) -> hostmap.HostMap:
    # It gives only the NUMA distances, which are a preference.
    with base.failing_open('match the NUMA distances of the source host'):
        source = objects.ComputeNode.get_by_host_and_nodename(
            context.elevated(), instance.host, instance.node
        )
        if text := (source.stats or {}).get(hostmap.STATS_KEY):
            return hostmap.decode(text)
    return hostmap.HostMap(host=None)
