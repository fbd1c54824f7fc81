# SPDX-License-Identifier: Apache-2.0
"""Connects to Nova's REST API, and reads its error messages.

The client libraries take a second to import, and most commands do not need
them. So they are imported on first use.
"""

from typing import Any

from nova_epyc import errors


def client_errors() -> tuple[type[Exception], ...]:
    """Return the exceptions that a request with no answer can raise."""
    from keystoneauth1.exceptions import ClientException
    from openstack.exceptions import SDKException

    return ClientException, SDKException


def connect(cloud: str | None, **defaults: float) -> Any:
    """Return openstacksdk's proxy for Nova's API.

    :param cloud: A name from clouds.yaml, or None for the ``OS_*`` variables.
    :param defaults: keystoneauth options, for those that the cloud leaves out.
    """
    import openstack

    try:
        region = openstack.config.get_cloud_region(
            cloud=cloud, app_name='nova-epyc'
        )
        for name, value in defaults.items():
            if region.config.get(name) is None:
                region.config[name] = value
        return openstack.connection.Connection(config=region).compute
    except client_errors() as error:
        raise errors.InputError(
            f"cannot reach Nova's API; check --os-cloud or the OS_* "
            f'variables: {error}'
        ) from None


def fault_message(response: Any) -> str:
    """Return Nova's reason for refusing a request, on one line."""
    try:
        [fault] = response.json().values()
        return ' '.join(fault['message'].split())
    except (ValueError, LookupError, TypeError, AttributeError):
        # A proxy in front of Nova answers in HTML.
        return f'HTTP {response.status_code}'
