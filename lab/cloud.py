# SPDX-License-Identifier: Apache-2.0
"""Drive the cloud as an operator does, with the ``openstack`` client."""

from collections.abc import Iterator, Mapping
import contextlib
import functools
import importlib
import io
import json
import logging
import shlex
from typing import Any
import uuid

from lab import errors
from lab import machines
from lab import processes
from lab import records

#: The image whose kernel and initramfs report the guest's topology.
REPORTING_IMAGE = 'topology'
#: The image of an empty disk, for guests that only need to exist.
BLANK_IMAGE = 'blank'
#: The image of a boot sector that keeps one vCPU busy.
BUSY_IMAGE = 'busy'

DEDICATED = {'hw:cpu_policy': 'dedicated'}
CCX = {**DEDICATED, 'hw:l3_pinning': 'ccx'}

# Late enough for validated extra specs, which begin at 2.86.
_API_VERSION = '--os-compute-api-version=2.95'


@functools.cache
def _client() -> Any:
    """Return the ``openstack`` client, started and logged in."""
    # Not at the top, because stopping the lab needs no client.
    client = importlib.import_module('openstackclient.shell').OpenStackShell()
    client.stdout = io.StringIO()
    errors.require(
        not client.run([_API_VERSION, 'token', 'issue']), 'cannot log in'
    )
    # The client turns on debug logging, and relies on its handler to hide it.
    logging.getLogger().setLevel(logging.WARNING)
    return client


def openstack(*arguments: str) -> str:
    """Run a command of the client, and return what it printed."""
    # One client serves every command, as in its interactive mode, because
    # starting it and logging in cost more than most commands do.
    client = _client()
    client.stdout, complaints = io.StringIO(), io.StringIO()
    logging.getLogger().handlers = [logging.StreamHandler(complaints)]
    with contextlib.redirect_stderr(complaints):
        try:
            status = client.run_subcommand(list(arguments))
        except SystemExit as exc:
            status = exc.code
    errors.require(
        not status,
        f'openstack {shlex.join(arguments)} exited with {status}:\n'
        f'{complaints.getvalue()[-3000:]}',
    )
    return str(client.stdout.getvalue())


def openstack_json(*arguments: str) -> Any:
    """Run a command of the client, and return its parsed JSON output."""
    return json.loads(openstack(*arguments, '--format=json'))


class Workspace:
    """The flavors and servers of one scenario."""

    def __init__(self) -> None:
        self._suffix = uuid.uuid4().hex[:6]
        self._flavors: list[str] = []

    def flavor(
        self, name: str, vcpus: int, specs: Mapping[str, str], ram: int = 128
    ) -> str:
        """Create a flavor, and return its unique name."""
        name = f'{name}-{self._suffix}'
        created = openstack_json(
            *('flavor', 'create', name, '--disk=1'),
            *(f'--vcpus={vcpus}', f'--ram={ram}'),
            *(f'--property={key}={value}' for key, value in specs.items()),
        )
        self._flavors.append(name)
        # The client exits with 0 even if Nova has refused the properties.
        errors.require_equal(f'specs of {name}', created['properties'], specs)
        return name

    def request(
        self,
        flavor: str,
        machine: machines.Machine | None,
        *,
        image: str = BLANK_IMAGE,
        count: int = 1,
    ) -> list[str]:
        """Ask for servers, and return their ids without waiting."""
        before = self.servers()
        # Unlike a forced host, --host goes through the scheduler's filters.
        where = [f'--host={machine.name}'] if machine else []
        openstack(
            *('server', 'create', flavor, f'--flavor={flavor}', *where),
            *(f'--image={image}', '--nic=none'),
            *(f'--min={count}', f'--max={count}'),
        )

        def created() -> list[str] | None:
            new = [each for each in self.servers() if each not in before]
            return new if len(new) == count else None

        return processes.wait_for('the scheduler', created)

    def boot(
        self,
        flavor: str,
        machine: machines.Machine | None,
        *,
        image: str = BLANK_IMAGE,
        count: int = 1,
    ) -> list[str]:
        """Boot servers, and return their ids once they are active."""
        servers = self.request(flavor, machine, image=image, count=count)
        for server in servers:
            wait_for_state(server, 'active')
        return servers

    def require_refusal(
        self, flavor: str, machine: machines.Machine | None
    ) -> None:
        """Check that the scheduler finds no room for one more server."""
        [server] = self.request(flavor, machine)
        state = wait_until_idle(server)
        if state == 'error':
            # Nova saves the state first, and the fault afterwards.
            processes.wait_for('the fault', lambda: records.fault(server))
        errors.require(
            state == 'error' and 'No valid host' in records.fault(server),
            f'one more {flavor} should find no valid host, but is {state} '
            f'{records.fault(server)}',
        )

    def servers(self) -> list[str]:
        """Return the ids of this workspace's servers."""
        return records.servers_named(self._suffix)

    def delete(self, servers: list[str]) -> None:
        """Delete servers, and wait until they have gone."""
        if servers:
            openstack('server', 'delete', *servers)
            processes.wait_for(
                'the deletions',
                lambda: set(servers).isdisjoint(self.servers()),
            )

    def clear(self) -> None:
        """Delete the servers and the flavors."""
        self.delete(self.servers())
        if self._flavors:
            openstack('flavor', 'delete', *self._flavors)
        # If a server is deleted soon after a move, Nova frees its CPUs only
        # at the host's next periodic audit.
        processes.wait_for(
            'the CPUs to be freed', _all_cpus_freed, timeout=120
        )


def _all_cpus_freed() -> bool:
    return all(
        records.pinned_cpus(machine)
        <= {cpu for g in records.guests(machine).values() for cpu in g.cpus}
        for machine in machines.ALL.values()
    )


@contextlib.contextmanager
def workspace() -> Iterator[Workspace]:
    """Yield a workspace, and delete its servers and flavors afterwards."""
    space = Workspace()
    try:
        yield space
    finally:
        space.clear()


def wait_until_idle(server: str) -> str:
    """Wait until Nova has finished with a server; return its state."""

    # Polling the API would cost CPU time that the guests need.
    def idle_state() -> str | None:
        state, task = records.states(server)
        return None if task or state == 'building' else state

    return processes.wait_for(f'server {server} to settle', idle_state)


def wait_for_state(server: str, expected: str) -> None:
    """Wait until Nova has finished with a server, and check its state."""
    state = wait_until_idle(server)
    errors.require(
        state == expected,
        f'server {server} is {state}, not {expected}: {records.fault(server)}',
    )


def confirm(server: str) -> None:
    """Wait for a resize or a cold migration, and confirm it."""
    wait_for_state(server, 'resized')
    openstack('server', 'resize', 'confirm', server)
    # Nova saves the migration first, and the server's state afterwards.
    processes.wait_for(
        'the resize to be confirmed',
        lambda: (
            records.migration_status(server) == 'confirmed'
            and records.states(server)[0] != 'resized'
        ),
    )
    wait_for_state(server, 'active')
