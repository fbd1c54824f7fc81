# SPDX-License-Identifier: Apache-2.0
"""What a run of ``--apply`` holds, from one plan to the next."""

from collections.abc import Callable, Collection
import dataclasses
import time

from nova_epyc.toolkit import progress
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.moving import failures
from nova_epyc.toolkit.moving import locks
from nova_epyc.toolkit.moving import mover
from nova_epyc.toolkit.moving import rechecks
from nova_epyc.toolkit.moving.planned import Step

#: Two periodic audits of the resource tracker, at Nova's default interval.
IDLE_TIMEOUT_SECONDS = 130


class LiveCloud:
    """A snapshot that can be brought up to date, whole or host by host."""

    def __init__(
        self,
        read: Callable[[], inventory.CloudSnapshot],
        read_hosts: Callable[
            [inventory.CloudSnapshot, Collection[str]], inventory.CloudSnapshot
        ],
    ) -> None:
        self._read, self._read_hosts = read, read_hosts
        self.read_all()

    @property
    def age(self) -> float:
        """Return the seconds since the whole cloud was read."""
        return time.monotonic() - self._read_at

    def read_all(self) -> None:
        self.snapshot = self._read()
        self._read_at = time.monotonic()

    def read(self, names: Collection[str]) -> list[inventory.ComputeNode]:
        """Read some hosts again, and return those that the cloud has."""
        known = sorted(self.snapshot.by_name.keys() & names)
        self.snapshot = self._read_hosts(self.snapshot, known)
        return [self.snapshot.host(name) for name in known]


@dataclasses.dataclass
class Attempt:
    """A move that was sent to Nova."""

    step: Step
    #: None until the move has ended.
    outcome: failures.Outcome | None = None
    seconds: float = 0

    @property
    def arrived(self) -> bool:
        return bool(self.outcome and not self.outcome.failure)


@dataclasses.dataclass
class Run:
    mover: mover.Mover
    cloud: LiveCloud
    progress: progress.Progress
    #: How many moves may be under way at once.
    parallel: int = 1
    #: The hosts to empty. With none, the moves are optional work.
    sources: Collection[str] = ()
    attempts: list[Attempt] = dataclasses.field(default_factory=list)
    failed: failures.FailureLog = dataclasses.field(
        default_factory=failures.FailureLog
    )
    locks: 'locks.HostLocks' = dataclasses.field(
        default_factory=locks.HostLocks
    )
    #: The hosts that other runs were emptying when the last plan was made.
    drained_by_others: Collection[str] = ()
    #: The hosts that stayed busy for too long, and are not waited for again.
    never_idle: set[str] = dataclasses.field(default_factory=set)

    @property
    def optional(self) -> bool:
        return not self.sources

    @property
    def moved(self) -> int:
        return sum(each.arrived for each in self.attempts)

    def busy(self, hosts: Collection[inventory.ComputeNode]) -> list[str]:
        """Return the names of the hosts that are worth waiting for."""
        return [
            host.name
            for host in hosts
            if host.name not in self.never_idle
            and host.name not in self.sources
            and rechecks.is_busy(host)
        ]

    def stop_waiting_for(self, names: Collection[str]) -> None:
        self.never_idle.update(names)
        self.progress.say(f'Going on without waiting for {", ".join(names)}.')

    def close(self) -> None:
        self.progress.clear()
        self.mover.journal.close()
        self.locks.close()
