# SPDX-License-Identifier: Apache-2.0
"""Boots the guests of a comparison on one host, and deletes them again.

Each server gets its tags in the request that creates it. So it can be found
even if the answer to that request is lost, or if this process is killed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
import dataclasses
import secrets
import time
from typing import TypeVar

from nova_epyc import errors
from nova_epyc.toolkit.measure import servers_api
from nova_epyc.toolkit.measure import user_data
from nova_epyc.toolkit.measure.ratios import Figures
from nova_epyc.toolkit.measure.servers_api import ApiFlavor
from nova_epyc.toolkit.measure.servers_api import Json

T = TypeVar('T')

#: A tag of every server that we boot, and the beginning of its name.
TAG = 'nova-epyc-measure'

_POLL_SECONDS = 1.0
# How long a server may take to appear after its request was cut off.
_LOST_REQUEST_SECONDS = 20.0
_MOST_MIB_PER_VCPU = 256


@dataclasses.dataclass(frozen=True)
class Setup:
    flavors: tuple[ApiFlavor, ApiFlavor]
    image: servers_api.ApiImage
    host: str | None
    rounds: int
    neighbours: Sequence[ApiFlavor]
    #: The time for each test in a guest.
    seconds: float
    #: The text of the operator's script.
    workload: str | None
    #: Seconds for a server to boot, to answer, or to be deleted.
    timeout: int

    @property
    def needs_trial_server(self) -> bool:
        """Whether an extra server of flavor B must choose the host."""
        # A neighbour could land on a host that refuses B.
        return self.host is None and bool(self.neighbours)


class Experiment:
    """One run of ``nova-epyc measure``. Call ``clean_up`` whatever happens."""

    def __init__(self, api: servers_api.ServersApi, setup: Setup) -> None:
        self._api = api
        self._setup = setup
        #: The host of all the guests, if the credentials may see it.
        self.host = setup.host
        self._host_id: str | None = None
        self._tag = f'{TAG}-{secrets.token_hex(4)}'
        self._booted = 0
        self._servers: set[str] = set()
        # Whether a request for a server has had no answer.
        self._unanswered = False
        # Compile now, so that a missing compiler is found before any boot.
        self._user_data = user_data.for_measuring(
            _memory_mib(setup.flavors), setup.seconds, setup.workload
        )
        self._neighbour_data = (
            user_data.for_neighbour(_memory_mib(setup.neighbours))
            if setup.neighbours
            else ''
        )

    def rounds(
        self, say: Callable[[str], None]
    ) -> Iterator[tuple[Figures, Figures]]:
        """Yield the figures of flavors A and B, for each round."""
        setup = self._setup
        if setup.needs_trial_server:
            say(f'Finding a host for {setup.flavors[1].name}')
            self._delete(self._boot(setup.flavors[1], self._user_data))
        neighbours = []
        for flavor in setup.neighbours:
            say(f'Booting a neighbour of {flavor.name}')
            neighbours.append(self._boot(flavor, self._neighbour_data))
        for number in range(setup.rounds):
            figures = {}
            # B A, A B, B A: neither flavor always runs first. B begins,
            # because in a rollout only some hosts take it.
            for side in (0, 1) if number % 2 else (1, 0):
                flavor = setup.flavors[side]
                self._check_neighbours(neighbours)
                say(f'Round {number + 1} of {setup.rounds}: {flavor.name}')
                server = self._boot(flavor, self._user_data)
                figures[side] = self._read(server, user_data.read_figures)
                self._delete(server)
            self._check_neighbours(neighbours)
            yield figures[0], figures[1]

    def clean_up(self) -> None:
        """Delete every server of this run."""
        delete(self._api, self._servers, self._setup.timeout)
        # Nova may still be working on a request that was cut off. If no
        # server appears, it never got the request.
        deadline = time.monotonic() + _LOST_REQUEST_SECONDS
        while self._unanswered and time.monotonic() < deadline:
            if late := [each['id'] for each in self._api.tagged(self._tag)]:
                delete(self._api, late, self._setup.timeout)
                break
            time.sleep(_POLL_SECONDS)

    def _boot(self, flavor: ApiFlavor, data: str) -> str:
        """Boot a server on the run's host, and return its id once active."""
        self._booted += 1
        self._unanswered = True
        try:
            server_id = self._api.create(
                {
                    'name': f'{self._tag}-{self._booted}',
                    'tags': [TAG, self._tag],
                    'flavorRef': flavor.id,
                    'imageRef': self._setup.image.id,
                    'networks': 'none',
                    'config_drive': True,
                    'user_data': data,
                    **({'host': self.host} if self.host else {}),
                }
            )
        except errors.InputError as error:
            self._unanswered = isinstance(error, servers_api.UnreachableError)
            raise
        self._servers.add(server_id)
        self._unanswered = False
        _wait(
            lambda: self._is_active(server_id),
            self._setup.timeout,
            f'a server of {flavor.name} did not become active',
        )
        return server_id

    def _delete(self, server_id: str) -> None:
        delete(self._api, [server_id], self._setup.timeout)
        self._servers.remove(server_id)

    def _is_active(self, server_id: str) -> bool:
        """Return whether a server has booted. Raise if it cannot be used."""
        server = self._api.server(server_id)
        if server is None:
            raise errors.InputError(f'someone deleted server {server_id}')
        if server['status'] == 'BUILD':
            return False
        if server['status'] != 'ACTIVE':
            where = f' on host {self.host}' if self.host else ''
            fault = server.get('fault', {}).get('message', 'Nova says no more')
            raise errors.InputError(
                f'a server of {server["flavor"]["original_name"]}{where} is '
                f'in state {server["status"]}: {fault}'
            )
        self.host = self.host or server.get('OS-EXT-SRV-ATTR:host')
        self._host_id = self._host_id or server['hostId']
        if server['hostId'] != self._host_id:
            raise errors.InputError(
                'the servers are on different hosts, so their figures do not '
                "compare; choosing a host needs an administrator's credentials"
            )
        return True

    def _read(self, server_id: str, parse: Callable[[str], T | None]) -> T:
        """Wait until ``parse`` finds an answer in a server's console log."""

        def poll() -> T | None:
            answer = parse(self._api.console(server_id))
            return answer if self._is_active(server_id) else None

        return _wait(
            poll,
            self._setup.timeout,
            f'image {self._setup.image.name} must run user data from a config '
            f'drive, and log to the serial console; a guest gave no answer',
        )

    def _check_neighbours(self, neighbours: Iterable[str]) -> None:
        for server_id in neighbours:
            self._read(server_id, user_data.is_thrashing)


def leftovers(api: servers_api.ServersApi) -> list[Json]:
    """Return the servers that any run has booted in this project."""
    # A server's name begins with the tag of its run.
    return [
        server
        for server in api.tagged(TAG)
        if server['name'].startswith(f'{TAG}-')
        and server['name'].rpartition('-')[0] in server['tags']
    ]


def delete(
    api: servers_api.ServersApi, server_ids: Iterable[str], timeout: int
) -> None:
    """Delete servers and wait. A failure is raised after all were tried."""
    failures, deleting = [], set()
    for server_id in server_ids:
        try:
            api.delete(server_id)
            deleting.add(server_id)
        except errors.InputError as error:
            failures.append(error)

    def all_gone() -> bool:
        for server_id in list(deleting):
            server = api.server(server_id)
            if server is None:
                deleting.remove(server_id)
            elif server['status'] == 'SOFT_DELETED':
                # With reclaim_instance_interval, it would keep its CPUs.
                api.force_delete(server_id)
        return not deleting

    _wait(all_gone, timeout, 'Nova did not finish deleting a server')
    if failures:
        raise failures[0]


def _memory_mib(flavors: Iterable[ApiFlavor]) -> int:
    """Return how much memory the tests use: the same for every flavor."""
    return min(
        min(flavor.ram_mib // 4, _MOST_MIB_PER_VCPU * flavor.vcpus)
        for flavor in flavors
    )


def _wait(poll: Callable[[], T | None], seconds: float, failure: str) -> T:
    """Call ``poll`` until it returns a true value, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := poll()):
        if time.monotonic() > deadline:
            raise errors.InputError(f'{failure} in {seconds} s (--timeout)')
        time.sleep(_POLL_SECONDS)
    return result
