# SPDX-License-Identifier: Apache-2.0
"""Finds servers and projects by name or id, and gives the labels to show.

As in ``openstack``, an id comes before a name, and a name must be unique.
Every label is escaped for a terminal.
"""

from collections.abc import Collection
import re

from nova_epyc import errors
from nova_epyc.toolkit import escaping
from nova_epyc.toolkit.cloud import inventory

_KEYSTONE_ID = re.compile(r'[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4,12}){4}')
_MOST_MATCHES_SHOWN = 20


class NotFoundError(errors.InputError):
    """No server or project has the name or the id."""


def server_id(cloud: inventory.CloudSnapshot, text: str) -> str:
    """Return the id of the server that has an id or a name."""
    guests = {guest.id: guest for _, guest in cloud.guests()}
    if (uuid := text.strip().lower()) in guests:
        return uuid
    if matches := [g.id for g in guests.values() if text and g.name == text]:
        return _only('server', text, matches)
    if guests and not any(guest.name for guest in guests.values()):
        raise NotFoundError(
            f'the cloud has no server with the id {text!r}; a snapshot has '
            f'names only if it was taken with --names'
        )
    raise NotFoundError(
        f'the cloud has no server with the id or name {text!r}'
    )


def project_id(cloud: inventory.CloudSnapshot, text: str) -> str:
    """Return the id of the project that has an id or a name."""
    known = cloud.project_names
    uuid = text.strip().lower()
    ids = {*known, *(guest.project for _, guest in cloud.guests())}
    if found := next((each for each in (text, uuid) if each in ids), None):
        return found
    if matches := [key for key, name in known.items() if name == text]:
        return _only('project', text, matches)
    # Nova knows nothing of a project that has no servers.
    if _KEYSTONE_ID.fullmatch(uuid):
        return uuid
    if not known:
        raise NotFoundError(
            f'the cloud has no server of a project with the id {text!r}, and '
            f"project names need an administrator's credentials: give "
            f'--os-cloud, or set the OS_* variables'
        )
    raise NotFoundError(f'there is no project with the id or name {text!r}')


def _only(kind: str, name: str, ids: Collection[str]) -> str:
    first, *others = shown = sorted(ids)[:_MOST_MATCHES_SHOWN]
    if others:
        more = ', and more' * (len(ids) > len(shown))
        raise errors.InputError(
            f'{len(ids)} {kind}s have the name {name!r}; give one of their '
            f'ids: {", ".join(shown)}{more}'
        )
    return first


def server_label(guest: inventory.Guest) -> str:
    """Return a server's name, or its id if the name is not known."""
    return escaping.for_terminal(guest.name or guest.id)


def server_title(guest: inventory.Guest) -> str:
    """Return a server's name with its id, since names need not be unique."""
    title = f'{guest.name} ({guest.id})' if guest.name else guest.id
    return escaping.for_terminal(title)


class ServerNames:
    """Looks up the names of a cloud's servers by id, for reports."""

    def __init__(self, cloud: inventory.CloudSnapshot) -> None:
        self._guests = {guest.id: guest for _, guest in cloud.guests()}

    def name(self, uuid: str | None) -> str | None:
        """Return a server's name as it is stored, or None if not known."""
        guest = self._guests.get(uuid or '')
        return (guest.name or None) if guest else None

    def title(self, uuid: str | None) -> str | None:
        """Return ``server_title``, or the id of a server that Nova lacks."""
        guest = self._guests.get(uuid or '')
        return server_title(guest) if guest else uuid


def project_label(cloud: inventory.CloudSnapshot, project: str) -> str:
    """Return a project's name, or its id if the name is not known."""
    return escaping.for_terminal(cloud.project_names.get(project, project))
