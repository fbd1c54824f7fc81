# SPDX-License-Identifier: Apache-2.0
"""Lets openstacksdk reach the API of a cloud in one process."""

import json
import os
import pathlib
from typing import Any

import fixtures
from nova import context

from nova_epyc.testing import cloud

_ADMIN = 'reader', 'member', 'admin'


def provide(case: cloud.Cloud) -> list[str]:
    """Make ``--os-cloud test`` work, with a state folder of its own.

    :returns: The roles of the SDK's user, which the caller may change.
    """
    for name in list(os.environ):
        if name.startswith('OS_') and not name.startswith('OS_NOVA_'):
            case.useFixture(fixtures.EnvironmentVariable(name))
    endpoint = case.api.base_url.partition('/v2.1')[0] + '/v2.1'
    entry = {'auth_type': 'none', 'compute_endpoint_override': endpoint}
    folder = pathlib.Path(case.useFixture(fixtures.TempDir()).path)
    path = folder / 'clouds.json'
    path.write_text(json.dumps({'clouds': {'test': entry}}))
    for name, value in {
        'OS_CLIENT_CONFIG_FILE': path,
        'XDG_STATE_HOME': folder,
    }.items():
        case.useFixture(fixtures.EnvironmentVariable(name, str(value)))
    roles = list(_ADMIN)

    # There is no Keystone to say who the SDK is.
    def caller(env: Any, **kwargs: Any) -> Any:
        given = list(_ADMIN) if 'HTTP_X_ROLES' in env else roles
        return context.RequestContext(
            'admin', case.api.project_id, roles=given, **kwargs
        )

    case.useFixture(
        fixtures.MonkeyPatch(
            'nova.api.auth.NovaKeystoneContext._create_context',
            staticmethod(caller),
        )
    )
    return roles
