# SPDX-License-Identifier: Apache-2.0
"""The calls to Nova's REST API that booting and deleting guests takes."""

from collections.abc import Iterator, Mapping
import re
from typing import Any, NamedTuple
from urllib import parse

from nova_epyc import errors
from nova_epyc.toolkit.cloud import nova_api

#: From this microversion on, a new server can ask for a host.
MICROVERSION = '2.74'
#: Seconds until a request fails.
REQUEST_TIMEOUT = 120

# The last microversion in which Nova lists images.
_IMAGES_MICROVERSION = '2.35'
# CirrOS is also published in parts, and for other architectures.
_CIRROS = re.compile(r'(?!.*(kernel|ramdisk|aarch|arm|ppc|i386)).*cirros')

Json = dict[str, Any]


class ApiFlavor(NamedTuple):
    id: str
    name: str
    vcpus: int
    ram_mib: int


class ApiImage(NamedTuple):
    id: str
    name: str


class UnreachableError(errors.InputError):
    """A request got no answer from Nova, which may still have acted on it."""


class ServersApi:
    def __init__(self, cloud: str | None) -> None:
        """Connect to a cloud from clouds.yaml, or by ``OS_*`` if None."""
        # The session's timeout also covers logging in, and discovery.
        self._proxy = nova_api.connect(cloud, api_timeout=REQUEST_TIMEOUT)

    def flavor(self, name_or_id: str) -> ApiFlavor:
        flavors = self._list('/flavors/detail', 'flavors', is_public='None')
        row = _only('flavor', name_or_id, list(flavors))
        return ApiFlavor(row['id'], row['name'], row['vcpus'], row['ram'])

    def image(self, name_or_id: str | None) -> ApiImage:
        """Return an image. For None, return the newest CirrOS."""
        images = self._list(
            '/images/detail', 'images', _IMAGES_MICROVERSION, status='active'
        )
        if name_or_id is not None:
            row = _only('image', name_or_id, list(images))
            return ApiImage(row['id'], row['name'] or row['id'])
        found = [i for i in images if _CIRROS.match((i['name'] or '').lower())]
        if not found:
            raise errors.InputError(
                'the cloud has no CirrOS image; name an image that runs user '
                'data with --image'
            )
        row = max(found, key=lambda image: image['created'] or '')
        return ApiImage(row['id'], row['name'])

    def create(self, server: Mapping[str, object]) -> str:
        """Ask for a server, and return its id."""
        response = self._call('POST', '/servers', {'server': server})
        return str(response.json()['server']['id'])

    def server(self, server_id: str) -> Json | None:
        """Return a server, or None if it does not exist."""
        response = self._call('GET', f'/servers/{server_id}', allowed=(404,))
        return response.json()['server'] if response.ok else None

    def tagged(self, tag: str) -> list[Json]:
        """Return the servers of this project that have a tag."""
        servers = self._list('/servers/detail', 'servers', tags=tag)
        # These get deleted, so do not rely on Nova's filter alone.
        return [server for server in servers if tag in server.get('tags', ())]

    def console(self, server_id: str) -> str:
        """Return a server's console log, which is empty until it runs."""
        response = self._call(
            'POST',
            f'/servers/{server_id}/action',
            {'os-getConsoleOutput': {}},
            allowed=(404, 409),
        )
        return str(response.json()['output']) if response.ok else ''

    def delete(self, server_id: str) -> None:
        self._call('DELETE', f'/servers/{server_id}', allowed=(404,))

    def force_delete(self, server_id: str) -> None:
        path = f'/servers/{server_id}/action'
        self._call('POST', path, {'forceDelete': None}, allowed=(404,))

    def _list(
        self, path: str, key: str, version: str = MICROVERSION, **query: str
    ) -> Iterator[Json]:
        while True:
            url = f'{path}?{parse.urlencode(query)}'
            body = self._call('GET', url, version=version).json()
            yield from body[key]
            if not body.get(f'{key}_links'):
                return
            query['marker'] = body[key][-1]['id']

    def _call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        allowed: tuple[int, ...] = (),
        version: str = MICROVERSION,
    ) -> Any:
        # Only a request for a new server is unsafe to send twice.
        retries = 0 if (method, path) == ('POST', '/servers') else 3
        try:
            response = self._proxy.request(
                path,
                method,
                json=body,
                microversion=version,
                raise_exc=False,
                timeout=REQUEST_TIMEOUT,
                connect_retries=retries,
                status_code_retries=retries,
                retriable_status_codes=[502, 503, 504],
            )
        except nova_api.client_errors() as error:
            raise UnreachableError(
                f"cannot reach Nova's API: {error}"
            ) from None
        if response.ok or response.status_code in allowed:
            return response
        reason = nova_api.fault_message(response)
        refused = response.status_code < 500
        raise (errors.InputError if refused else UnreachableError)(
            f"Nova's API refused {method} {path}: {reason}"
        )


def _only(kind: str, name_or_id: str, rows: list[Json]) -> Json:
    """Return the row that has an id, or else the only one with that name."""
    found = [row for row in rows if row['id'] == name_or_id] or [
        row for row in rows if row['name'] == name_or_id
    ]
    if not found:
        raise errors.InputError(f'there is no {kind} {name_or_id!r}')
    if len(found) > 1:
        raise errors.InputError(
            f'{len(found)} {kind}s are named {name_or_id!r}; give an id'
        )
    return found[0]
