# SPDX-License-Identifier: Apache-2.0
"""Reads each compute node's inventories, usage and traits from Placement."""

import collections
from collections.abc import Mapping
from typing import Any

from keystoneauth1 import exceptions as keystone
from nova.scheduler.client import report
from openstack import exceptions as sdk

from nova_epyc import errors
from nova_epyc.core.stock import placement

# The first microversion whose summaries cover whole provider trees.
_VERSION = '1.29'


class PlacementReader:
    def __init__(self) -> None:
        try:
            self._client = report.SchedulerReportClient()
        except (keystone.ClientException, sdk.SDKException) as error:
            raise _unreachable(error) from None
        self._trees: dict[str, dict[str, placement.Provider]] = (
            collections.defaultdict(dict)
        )

    def read_ahead(self) -> None:
        """Read every host that has any memory left, in one request."""
        answer = self._get('/allocation_candidates?resources=MEMORY_MB:1')
        for uuid, summary in answer['provider_summaries'].items():
            self._trees[summary['root_provider_uuid']][uuid] = (
                placement.Provider(
                    frozenset(summary['traits']),
                    {
                        name: placement.Inventory(
                            each['capacity'], each['used']
                        )
                        for name, each in summary['resources'].items()
                    },
                )
            )

    def tree(self, root: str) -> Mapping[str, placement.Provider]:
        """Return a node's own provider and its descendants, by UUID."""
        return self._trees.get(root) or {
            each['uuid']: self._provider(each['uuid'])
            for each in self._get(f'/resource_providers?in_tree={root}')[
                'resource_providers'
            ]
        }

    def providers_of(self, consumer: str) -> set[str]:
        """Return the UUIDs of the providers that a consumer is allocated."""
        return set(self._get(f'/allocations/{consumer}')['allocations'])

    def _provider(self, uuid: str) -> placement.Provider:
        traits, inventories, usages = (
            self._get(f'/resource_providers/{uuid}/{part}')[part]
            for part in ('traits', 'inventories', 'usages')
        )
        return placement.Provider(
            frozenset(traits),
            {
                name: placement.Inventory(
                    int(
                        (each['total'] - each['reserved'])
                        * each['allocation_ratio']
                    ),
                    usages.get(name, 0),
                )
                for name, each in inventories.items()
            },
        )

    def _get(self, url: str) -> Any:
        try:
            response = self._client.get(url, version=_VERSION)
        except (keystone.ClientException, sdk.SDKException) as error:
            raise _unreachable(error) from None
        if response.status_code != 200:
            raise _unreachable(f'GET {url} returned {response.status_code}')
        return response.json()


def tree_of(
    tree: Mapping[str, placement.Provider],
    root: str,
    totals: Mapping[str, int],
) -> placement.ProviderTree:
    """Return a node's providers, the root first.

    :param totals: What the node has before overcommit. Nova makes that the
        most for one guest, and Placement's summaries leave it out.
    """
    if root not in tree:
        return placement.ProviderTree()
    own = tree[root]._replace(
        inventories={
            name: each._replace(max_unit=totals.get(name))
            for name, each in tree[root].inventories.items()
        }
    )
    return placement.ProviderTree(
        (own, *(tree[uuid] for uuid in sorted(tree) if uuid != root))
    )


def _unreachable(why: object) -> errors.InputError:
    return errors.InputError(
        f'cannot read Placement; check [placement] in nova.conf: {why}'
    )
