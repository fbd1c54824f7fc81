# SPDX-License-Identifier: Apache-2.0
"""glance offers our keys to a flavor editor, and Nova accepts its choices."""

from typing import Any

import openstack

from lab import cloud
from lab import errors
from lab import processes
from nova_epyc.core.flavor import vocabulary


def run() -> None:
    """Read glance's metadefs as Horizon does, and make a flavor of them."""
    offered = _properties('OS::Nova::Flavor')
    errors.require_equal('keys for flavors', set(offered), vocabulary.NAMES)
    errors.require_equal(
        'keys for images', _properties('OS::Glance::Image'), {}
    )
    with cloud.workspace() as space:
        space.flavor(
            'edited', 2, {k: _valid_value(v) for k, v in offered.items()}
        )
    processes.say('glance offers ' + ', '.join(sorted(offered)))


def _properties(resource_type: str) -> dict[str, Any]:
    # The client cannot ask for a resource type, which is what adds "hw:".
    glance = openstack.connect(cloud='envvars').image
    listing = glance.get(
        '/metadefs/namespaces', params={'resource_types': resource_type}
    )
    properties: dict[str, Any] = {}
    for namespace in listing.json()['namespaces']:
        properties |= glance.get(
            f'/metadefs/namespaces/{namespace["namespace"]}',
            params={'resource_type': resource_type},
        ).json()['properties']
    return properties


def _valid_value(schema: dict[str, Any]) -> str:
    if 'enum' in schema:
        return str(schema['enum'][0])
    if schema['type'] == 'integer':
        return str(schema['minimum'])
    return 'true' if schema['type'] == 'boolean' else 'auto'
