# SPDX-License-Identifier: Apache-2.0
"""The few calls to Nova's REST API that moving a guest takes."""

from typing import Any, NamedTuple
from urllib import parse

from nova_epyc import errors
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import nova_api

#: From this microversion on, the API cannot force a host.
MICROVERSION = '2.68'
#: From this microversion on, a failed action's events say why.
_DETAILS_MICROVERSION = '2.84'
#: The least and the most seconds that a request gets by default.
_TIMEOUTS = 3, 60
# Nova's API while it restarts, or a proxy in front of it.
_PASSING_STATUSES = [429, 500, 502, 503, 504]
_ENDED = (*inventory.MOVE_OVER, 'finished')


class UnavailableError(errors.InputError):
    """Nova's API gave no answer, even after retries. It may yet come back."""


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


class ApiEvent(NamedTuple):
    """One service's part in a server action."""

    name: str
    #: ``Success``, ``Error``, or None while it runs.
    result: str | None
    details: str | None


class Rejection(NamedTuple):
    """Any answer to a server action but yes."""

    #: The HTTP status, or None if Nova itself gave no answer. It may then have
    #: the request all the same.
    status: int | None
    message: str


class ComputeApi:
    def __init__(self, cloud: str | None, timeout: int) -> None:
        """Connect to a cloud from clouds.yaml, or by ``OS_*`` if None.

        :param timeout: The seconds that a move may take, and so a request.
        """
        least, most = _TIMEOUTS
        self._proxy = nova_api.connect(
            cloud,
            api_timeout=float(max(least, min(timeout, most))),
            connect_retries=3,
            status_code_retries=5,
        )

    def server(self, guest: str) -> ApiServer | None:
        """Return a server's host and states, or None if it does not exist."""
        if not (body := self._get(_path(guest), 'server', allowed=(404,))):
            return None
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
        rows = self._get(f'/os-migrations?{query}', 'migrations')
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

    def events(self, guest: str) -> list[ApiEvent]:
        """Return the events of a server's last move, if policy shows them."""
        path, allowed = f'{_path(guest)}/os-instance-actions', (403, 404)
        # The newest action comes first.
        for row in self._get(path, 'instanceActions', allowed) or ():
            if row['action'] in ('live-migration', 'migrate'):
                action = self._get(
                    f'{path}/{row["request_id"]}',
                    'instanceAction',
                    allowed,
                    _DETAILS_MICROVERSION,
                )
                return [
                    ApiEvent(
                        each['event'], each['result'], each.get('details')
                    )
                    for each in (action or {}).get('events', ())
                ]
        return []

    def migrate(
        self, guest: str, host: str | None, *, live: bool
    ) -> Rejection | None:
        """Start a migration to a host, or to the scheduler's choice."""
        if live:
            body = {'host': host, 'block_migration': 'auto'}
            return self._act(guest, {'os-migrateLive': body})
        return self._act(guest, {'migrate': {'host': host}})

    def confirm(self, guest: str) -> Rejection | None:
        return self._act(guest, {'confirmResize': None})

    def _act(self, guest: str, body: object) -> Rejection | None:
        try:
            # A request that was cut off may have started a move, so there are
            # no retries, whatever clouds.yaml says.
            response = self._send(
                'POST',
                f'{_path(guest)}/action',
                json=body,
                microversion=MICROVERSION,
                connect_retries=0,
                status_code_retries=0,
            )
        except UnavailableError as error:
            return Rejection(None, str(error))
        if response.ok:
            return None
        status = response.status_code
        return Rejection(
            None if status > 500 else status, nova_api.fault_message(response)
        )

    def _get(
        self,
        path: str,
        key: str,
        allowed: tuple[int, ...] = (),
        microversion: str = MICROVERSION,
    ) -> Any:
        """Return one key of a resource, or None for an allowed status."""
        response = self._send(
            'GET',
            path,
            microversion=microversion,
            retriable_status_codes=_PASSING_STATUSES,
            skip_cache=True,
        )
        if response.status_code in allowed:
            return None
        if not response.ok:
            passing = response.status_code in _PASSING_STATUSES
            raise (UnavailableError if passing else errors.InputError)(
                f"Nova's API refused GET {path}: "
                f'{nova_api.fault_message(response)}'
            )
        try:
            return response.json()[key]
        except (ValueError, LookupError, TypeError):
            raise UnavailableError(
                f"the answer to GET {path} is not Nova's"
            ) from None

    def _send(self, method: str, path: str, **options: Any) -> Any:
        """Send a request. keystoneauth renews the token when it expires."""
        try:
            response = self._proxy.request(
                path, method, raise_exc=False, **options
            )
        except nova_api.client_errors() as error:
            if getattr(error, 'http_status', None) == 401:
                raise _no_token(str(error)) from None
            raise UnavailableError(
                f"cannot reach Nova's API: {error}"
            ) from None
        if response.status_code == 401:
            raise _no_token(nova_api.fault_message(response))
        return response


def _no_token(why: str) -> errors.InputError:
    return errors.InputError(
        f'the credentials give no valid token; a long run needs a password or '
        f'an application credential: {why}'
    )


def _path(guest: str) -> str:
    return f'/servers/{parse.quote(guest, safe="")}'
