# SPDX-License-Identifier: Apache-2.0
"""Reads PCI aliases, requests and pools. No device's address is kept."""

import collections
from collections.abc import Mapping, Sequence
import json
import logging
from typing import Any

from nova import exception
from nova.compute import pci_placement_translator
import nova.conf
from nova.objects import pci_device_pool
import nova.pci.request

from nova_epyc.core.flavor import pci
from nova_epyc.core.stock import placement
from nova_epyc.core.stock.pci_devices import DevicePool

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

_KIND = ('vendor_id', 'product_id', 'dev_type')
# All that an alias or a port can ask of a pool.
_KEPT_TAGS = (
    *_KIND,
    'physical_network',
    'trusted',
    'remote_managed',
    'live_migratable',
)
# Placement judges the first two. The others name the guest's present host.
_NOT_TAGS = ('resource_class', 'traits', 'rp_uuids', 'parent_ifname')

#: A guest's PCI requests, by request id.
Requests = Mapping[str, pci.DeviceRequest]


def aliases() -> dict[str, pci.DeviceRequest]:
    """Return ``[pci] alias`` by name, as Nova reads it."""
    found = {}
    try:
        for text in CONF.pci.alias:
            name = json.loads(text)['name'].strip()
            [one] = nova.pci.request.get_pci_requests_from_flavor(
                {'extra_specs': {pci.ALIAS_KEY: f'{name}:1'}}
            ).requests
            found[name] = _request(one.spec, 1, one.numa_policy, name)
    except (ValueError, LookupError, TypeError, exception.Invalid) as error:
        LOG.warning('Cannot read [pci] alias: %s', error)
        return {}
    return found


def requests(stored: str | None) -> Requests:
    """Read the ``pci_requests`` of an instance."""
    return {
        each['request_id'] or str(number): _request(
            each['spec'],
            each['count'],
            each.get('numa_policy'),
            each['alias_name'],
        )
        for number, each in enumerate(json.loads(stored or '[]'))
    }


def _request(
    specs: Sequence[Mapping[str, Any]],
    count: int,
    policy: str | None,
    alias: str | None,
) -> pci.DeviceRequest:
    labels = set()
    if alias and CONF.filter_scheduler.pci_in_placement:
        spec = specs[0]
        labels = {
            pci_placement_translator.get_resource_class(
                *map(spec.get, ('resource_class', 'vendor_id', 'product_id'))
            ),
            *pci_placement_translator.get_traits(spec.get('traits', '')),
        }
    tags = tuple(
        tuple(sorted(pair for pair in s.items() if pair[0] not in _NOT_TAGS))
        for s in specs
    )
    return pci.DeviceRequest(
        tags, count, policy or 'legacy', alias, frozenset(labels)
    )


def pools(
    stored: str | None,
    held: Sequence[Any],
    requests_of: Mapping[str, Requests],
    tree: Mapping[str, placement.Provider],
) -> tuple[tuple[DevicePool, ...], dict[str, list[int]]]:
    """Return a host's pools, and by guest the pool of each held device.

    :param stored: The host's ``pci_stats``, which count free devices alone.
    :param held: The rows of the devices that guests hold.
    """
    free = [each.to_dict() for each in pci_device_pool.from_pci_stats(stored)]
    # As ``PciDeviceStats`` orders them.
    free.sort(key=len)
    found = [_pool(each, tree.get(each.get('rp_uuid'))) for each in free]
    index = {
        (each.get('address'), *map(each.get, _KIND)): n
        for n, each in enumerate(free)
    }
    by_guest = collections.defaultdict(list)
    for row in held:
        kind = {name: getattr(row, name) for name in _KIND}
        key = row.parent_addr or row.address, *kind.values()
        if key not in index:
            index[key] = len(found)
            asked = requests_of.get(row.instance_uuid, {}).get(row.request_id)
            found.append(_exhausted_pool(kind, row.numa_node, asked))
        n = index[key]
        found[n] = found[n]._replace(total=found[n].total + 1)
        by_guest[row.instance_uuid].append(n)
    return tuple(found), by_guest


def _pool(
    pool: Mapping[str, Any], provider: placement.Provider | None
) -> DevicePool:
    return DevicePool(
        _tags(pool),
        pool.get('numa_node'),
        pool['count'],
        pool['count'],
        provider.traits.union(provider.inventories)
        if provider
        else frozenset(),
    )


def _exhausted_pool(
    kind: Mapping[str, str], node: int | None, asked: pci.DeviceRequest | None
) -> DevicePool:
    """Rebuild an empty pool that Nova dropped, from a request that it met."""
    if asked is None:
        return DevicePool(_tags(kind), node, 0, 0)
    tags = _tags({**dict(asked.specs[0]), **kind})
    return DevicePool(tags, node, 0, 0, asked.labels)


def _tags(pool: Mapping[str, Any]) -> pci.Tags:
    return tuple(
        (name, pool[name]) for name in sorted(_KEPT_TAGS) if pool.get(name)
    )
