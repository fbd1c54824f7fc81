# SPDX-License-Identifier: Apache-2.0
"""Asks libvirt, over a read-only connection.

A compute node has the Python binding and may lack ``virsh``; on a
workstation it is the other way round.
"""

from collections.abc import Iterator, Mapping
import contextlib
import importlib.util
import re
import subprocess
from typing import Any

from nova_epyc import errors
from nova_epyc.core.homes import activity

URI = re.compile(r'[a-z][a-z0-9]*(\+[a-z0-9]+)?://.*')

_TIMEOUT = 60
_DOMAIN = re.compile(r"^\S.*?'(.*)'\n((?: +.*\n?)*)", re.MULTILINE)
_COUNTER = re.compile(r'(\S+)=([0-9]+)$', re.MULTILINE)


def capabilities(uri: str) -> str:
    if not importlib.util.find_spec('libvirt'):
        return _virsh(uri, 'capabilities')
    with _connect(uri) as connection:
        return str(connection.getCapabilities())


def running_domains(uri: str) -> list[str]:
    """Return the live XML of each domain that runs or is paused."""
    if not importlib.util.find_spec('libvirt'):
        uuids = _virsh(uri, 'list', '--uuid').split()
        return [_virsh(uri, 'dumpxml', uuid) for uuid in uuids]
    import libvirt

    found = []
    with _connect(uri) as connection:
        active = libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE
        for domain in connection.listAllDomains(active):
            try:
                found.append(str(domain.XMLDesc()))
            except libvirt.libvirtError as error:
                # It may have been deleted, or have left, since the listing.
                if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
                    raise
    return found


def vcpu_statistics(uri: str) -> dict[str, Mapping[str, Any]]:
    """Return the counters of each running or paused domain, by name."""
    if importlib.util.find_spec('libvirt'):
        with _connect(uri) as connection:
            records = connection.getAllDomainStats(
                activity.STATISTICS, activity.FLAGS
            )
            return {domain.name(): values for domain, values in records}
    text = _virsh(uri, 'domstats', '--vcpu', '--list-active', '--nowait')
    return {
        name: {key: int(value) for key, value in _COUNTER.findall(counters)}
        for name, counters in _DOMAIN.findall(text)
    }


@contextlib.contextmanager
def _connect(uri: str) -> Iterator[Any]:
    import libvirt

    # Or libvirt would print each error as well as raise it.
    libvirt.registerErrorHandler(lambda *_: None, None)
    try:
        with contextlib.closing(libvirt.openReadOnly(uri)) as connection:
            yield connection
    except libvirt.libvirtError as error:
        raise errors.InputError(f'libvirt: {error}') from None


def _virsh(uri: str, *command: str) -> str:
    try:
        result = subprocess.run(
            ['virsh', '--readonly', f'--connect={uri}', *command],
            capture_output=True,
            stdin=subprocess.DEVNULL,
            timeout=_TIMEOUT,
            encoding='utf-8',
            errors='replace',
        )
    except FileNotFoundError:
        raise errors.InputError(
            'a libvirt URI needs libvirt-python or virsh, and neither is '
            'installed'
        ) from None
    except subprocess.TimeoutExpired:
        raise errors.InputError(
            f'libvirt did not answer within {_TIMEOUT} s'
        ) from None
    if result.returncode:
        lines = result.stderr.strip().splitlines() or ['virsh failed']
        raise errors.InputError(
            f'libvirt: {lines[-1].removeprefix("error: ")}'
        )
    return result.stdout
