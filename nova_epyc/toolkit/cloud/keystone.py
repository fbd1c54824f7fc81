# SPDX-License-Identifier: Apache-2.0
"""Reads the names of projects, which only Keystone has."""

import os

from nova_epyc import errors

TIMEOUT_SECONDS = 10


def has_credentials(cloud: str | None) -> bool:
    """Tell whether ``--os-cloud`` or the environment names a cloud."""
    variables = 'OS_CLOUD', 'OS_AUTH_URL'
    return bool(cloud) or any(map(os.environ.get, variables))


def project_names(cloud: str | None) -> dict[str, str]:
    """Return the name of every project, by id.

    :param cloud: A name from clouds.yaml, or None for the ``OS_*`` variables.
    """
    # These take a second to import, and most commands do without them.
    from keystoneauth1.exceptions import ClientException
    import openstack
    from openstack.exceptions import SDKException

    try:
        with openstack.connect(
            cloud=cloud, app_name='nova-epyc', api_timeout=TIMEOUT_SECONDS
        ) as connection:
            # The SDK's own objects would take seconds in a large cloud.
            response = connection.identity.get('/projects', raise_exc=True)
            listed = response.json()['projects']
            return {each['id']: each['name'] for each in listed}
    except (ClientException, SDKException, ValueError, LookupError) as error:
        raise errors.InputError(
            f'cannot read project names from Keystone: {error}'
        ) from None
