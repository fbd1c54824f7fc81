# SPDX-License-Identifier: Apache-2.0
"""The few calls to Nova's REST API that moving a guest takes."""

from typing import Any, NamedTuple
from urllib import parse

from nova_epyc import errors
from nova_epyc.toolkit.cloud import inventory

#: From this microversion on, the API cannot force a host.
MICROVERSION = '2.68'

# With these statuses, Nova refuses to move just this guest.
_REFUSALS = (400, 404, 409, 500)
_ENDED = (*inventory.MOVE_OVER, 'finished')


class ApiServer(NamedTuple):
    host: str | None
    state: str
    task: str | None


class ApiMigration(NamedTuple):
    uuid: str
    kind: str
    status: str
    destination: str | None
    #: When the migration began: UTC, in ISO 8601 with no zone.
    created_at: str

    @property
    def ended(self) -> bool:
        """Return whether the migration is over, or awaits confirmation."""
        return self.status in _ENDED


class ComputeApi:
    def __init__(self, cloud: str | None) -> None:
        """Connect to a cloud from clouds.yaml, or by ``OS_*`` if None."""
        # These take a second to import, and only --apply needs them.
        from keystoneauth1.exceptions import ClientException
        import openstack
        from openstack.exceptions import SDKException

        self._errors = ClientException, SDKException
        try:
            connection = openstack.connect(cloud=cloud, app_name='nova-epyc')
            self._proxy: Any = connection.compute
        except self._errors as error:
            raise errors.InputError(
                f"cannot reach Nova's API; check --os-cloud or the OS_* "
                f'variables: {error}'
            ) from None

    def server(self, guest: str) -> ApiServer | None:
        """Return a server's host and states, or None if it does not exist."""
        response = self._call('GET', _path(guest), allowed=(404,))
        if not response.ok:
            return None
        body = response.json()['server']
        if 'OS-EXT-SRV-ATTR:host' not in body:
            raise errors.InputError(
                "these credentials cannot see a server's host; use an "
                "administrator's"
            )
        return ApiServer(
            body['OS-EXT-SRV-ATTR:host'],
            body['OS-EXT-STS:vm_state'],
            body['OS-EXT-STS:task_state'],
        )

    def migrations(self, guest: str) -> list[ApiMigration]:
        """Return a server's migrations, oldest first."""
        query = parse.urlencode({'instance_uuid': guest})
        rows = self._call('GET', f'/os-migrations?{query}').json()[
            'migrations'
        ]
        return [
            ApiMigration(
                row['uuid'],
                row['migration_type'],
                row['status'],
                row['dest_compute'],
                row['created_at'],
            )
            for row in sorted(rows, key=lambda row: row['id'])
        ]

    def migrate(self, guest: str, host: str, *, live: bool) -> str | None:
        """Start a migration to a host. Return Nova's refusal, if any."""
        if live:
            body = {'host': host, 'block_migration': 'auto'}
            return self._act(guest, {'os-migrateLive': body})
        return self._act(guest, {'migrate': {'host': host}})

    def confirm(self, guest: str) -> str | None:
        return self._act(guest, {'confirmResize': None})

    def _act(self, guest: str, body: object) -> str | None:
        response = self._call(
            'POST', f'{_path(guest)}/action', body, _REFUSALS
        )
        return None if response.ok else _fault_message(response)

    def _call(
        self,
        method: str,
        path: str,
        body: object = None,
        allowed: tuple[int, ...] = (),
    ) -> Any:
        try:
            response = self._proxy.request(
                path,
                method,
                json=body,
                microversion=MICROVERSION,
                raise_exc=False,
                # A request that was cut off may have started a move.
                connect_retries=3 if method == 'GET' else 0,
            )
        except self._errors as error:
            raise errors.InputError(
                f"cannot reach Nova's API: {error}"
            ) from None
        if not (response.ok or response.status_code in allowed):
            reason = _fault_message(response)
            raise errors.InputError(
                f"Nova's API refused {method} {path}: {reason}"
            )
        return response


def _path(guest: str) -> str:
    return f'/servers/{parse.quote(guest, safe="")}'


def _fault_message(response: Any) -> str:
    try:
        [fault] = response.json().values()
        return ' '.join(fault['message'].split())
    except (ValueError, LookupError, TypeError, AttributeError):
        # A proxy in front of Nova answers in HTML.
        return f'HTTP {response.status_code}'
