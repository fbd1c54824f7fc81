# SPDX-License-Identifier: Apache-2.0
"""How long bursts take in homes and when guests float, on whole hosts."""

from collections.abc import Sequence
import dataclasses
import math
import random
import statistics
from typing import NamedTuple

from benchmarks import kernel_model
from benchmarks import report
from nova_epyc.core.homes import crowding
from nova_epyc.core.homes import groups
from nova_epyc.core.homes import policy
from nova_epyc.core.homes.activity import Activity
from nova_epyc.toolkit.readers import parts

#: Each host's part, and its NUMA nodes for each socket.
HOSTS = {
    'Milan': ('2x7763', '1'),
    'Rome': ('2x7742', '1'),
    'Genoa, NPS4': ('2x9654', '4'),
}
MOST_LOST, MOST_SLOWER = 0.02, 0.1
#: The most L3 domains in the mean home of the quiet guests.
FEW_DOMAINS = 3
#: The model's steps in one burst that has its cores to itself.
STEPS = 4
SEED = 101


class Kind(NamedTuple):
    """Guests that sleep for a random time, and then wake all their vCPUs."""

    guests: int
    vcpus: int
    #: The work of each vCPU in a burst. The burst ends with the last vCPU.
    seconds: float
    #: The share of the time that a guest would be busy on cores of its own.
    duty: float


class Case(NamedTuple):
    host: str
    kind: Kind
    #: Seconds for which the guests have had bursts, and seconds measured.
    warm_up: int
    measured: int


#: These share every host. Each vCPU serves small requests by itself.
QUIET_GUESTS, QUIET_VCPUS, QUIET_LOAD = 32, 4, 0.02
#: The CPU-seconds of such a request, and of a job that comes once a minute.
REQUEST, JOB = 0.005, 0.3

BURSTS = [
    Case(host, kind, warm_up, measured)
    for kind, warm_up, measured in (
        (Kind(64, 8, 0.02, 0.05), 40, 20),
        (Kind(32, 16, 0.2, 0.01), 120, 300),
        (Kind(32, 16, 0.2, 0.05), 60, 180),
        (Kind(32, 16, 0.2, 0.15), 60, 120),
        (Kind(96, 4, 2, 0.1), 120, 480),
        (Kind(12, 32, 1, 0.03), 300, 900),
    )
    for host in ('Milan', 'Rome')
]
#: No policy can foresee these, so they have no target.
FIRST_BURSTS = [
    Case(host, Kind(guests, 16, 0.2, 0.05), 0, 60)
    for guests in (4, 32)
    for host in ('Milan', 'Rome')
]
WIDE = [
    Case('Genoa, NPS4', Kind(1, 48, 1, 1), 20, 120),
    Case('Genoa, NPS4', Kind(3, 48, 1, 1), 20, 120),
    Case('Rome', Kind(1, 96, 1, 1), 20, 120),
    Case('Milan', Kind(3, 40, 1, 1), 20, 120),
]


@dataclasses.dataclass
class _Guest:
    kind: Kind
    chance: random.Random
    #: When the present burst began, or the next one begins.
    wakes: float = 0
    #: The work left to each busy vCPU, in seconds.
    left: list[float] = dataclasses.field(default_factory=list)
    #: vCPU-seconds in this interval, on a CPU and in a run queue.
    ran: float = 0
    waited: float = 0

    def sleep(self, now: float) -> None:
        _, _, seconds, duty = self.kind
        mean = seconds * (1 - duty) / duty
        self.wakes = now + mean * self.chance.expovariate(1)


class Outcome(NamedTuple):
    #: The work that a vCPU of a bursty guest does in a second of a burst.
    speed: float
    p99: float
    #: The mean L3 domains of a bursty guest's home, and of a quiet guest's.
    home: float
    quiet_home: float


class _Host:
    """The bursty guests of a case, followed by the quiet ones."""

    def __init__(self, case: Case, *, homes: bool) -> None:
        part, nps = HOSTS[case.host]
        layout = parts.named(part, nps=nps)
        self.domains = crowding.shared_domains(layout, layout.cpus)
        self.step = case.kind.seconds / STEPS
        self.chance = random.Random(SEED)
        self.bursty = [
            _Guest(case.kind, random.Random(f'{SEED} {number}'))
            for number in range(case.kind.guests)
        ]
        for guest in self.bursty:
            guest.sleep(0)
        sizes = [case.kind.vcpus] * case.kind.guests
        sizes += [QUIET_VCPUS] * QUIET_GUESTS
        self.kernel = kernel_model.Kernel(
            len(self.domains), self.domains[0].cores, len(sizes)
        )
        self.groups: list[groups.VcpuGroup] = []
        self.places: list[Sequence[int]]
        self.places = [range(len(self.domains))] * len(sizes)
        if homes:
            # Every guest has long been quiet, so no home expects a burst.
            quiet = [
                groups.VcpuGroup(str(number), size, layout.cpus).after(
                    Activity(size * QUIET_LOAD, 0), policy.INTERVAL
                )
                for number, size in enumerate(sizes)
            ]
            self._move(policy.place(self.domains, [], quiet))

    def _move(self, placed: list[groups.VcpuGroup]) -> None:
        self.groups = placed
        self.places = [
            [
                n
                for n, each in enumerate(self.domains)
                if each.cpus & group.home
            ]
            for group in placed
        ]

    def run_step(self, now: float) -> list[float]:
        """Run one step, and return the length of each burst that ended."""
        for guest in self.bursty:
            if not guest.left and guest.wakes <= now:
                guest.wakes = now
                guest.left = [guest.kind.seconds] * guest.kind.vcpus
        busy = [len(guest.left) for guest in self.bursty]
        busy += [
            self.chance.random() < QUIET_VCPUS * QUIET_LOAD + JOB / 60
            for _ in range(QUIET_GUESTS)
        ]
        self.kernel.run(self.places, busy)
        ended, finished = [], []
        for number, guest in enumerate(self.bursty):
            if not guest.left:
                continue
            speeds = list(map(self.kernel.speed, self.kernel.threads[number]))
            needed = [w / s for w, s in zip(guest.left, speeds, strict=True)]
            waited = self.kernel.waiting(number) * self.step
            guest.waited += waited
            guest.ran += sum(min(each, self.step) for each in needed) - waited
            for thread in reversed(range(len(needed))):
                guest.left[thread] -= speeds[thread] * self.step
                if math.isclose(max(needed[thread], self.step), self.step):
                    del guest.left[thread]
                    finished.append((number, thread))
            if not guest.left:
                ended.append(now + max(needed) - guest.wakes)
                guest.sleep(now + max(needed))
        for number, thread in finished:
            self.kernel.sleep(number, thread)
        return ended

    def balance(self, now: float) -> None:
        interval = policy.INTERVAL
        activities = [
            Activity(guest.ran / interval, guest.waited / interval)
            for guest in self.bursty
        ]
        for guest in self.bursty:
            guest.ran = guest.waited = 0
        # Requests come at random, so their mean varies a little.
        load = QUIET_VCPUS * QUIET_LOAD
        deviation = math.sqrt(load * REQUEST / interval)
        noise = random.Random(now)
        for _ in range(QUIET_GUESTS):
            job = JOB / interval * (noise.random() < interval / 60)
            activities.append(Activity(noise.gauss(load, deviation) + job, 0))
        measured = [
            group.after(activity, interval)
            for group, activity in zip(self.groups, activities, strict=True)
        ]
        self._move(policy.rebalance(self.domains, measured, now))


def simulate(case: Case, *, homes: bool) -> Outcome:
    host, count = _Host(case, homes=homes), case.kind.guests
    lengths, widths, quiet_widths = [], [], []
    for start in range(0, case.warm_up + case.measured, policy.INTERVAL):
        ended = [
            length
            for step in range(round(policy.INTERVAL / host.step))
            for length in host.run_step(start + step * host.step)
        ]
        if start >= case.warm_up:
            lengths += ended
            widths += list(map(len, host.places[:count]))
            quiet_widths += list(map(len, host.places[count:]))
        if homes:
            host.balance(start + policy.INTERVAL)
    return Outcome(
        case.kind.seconds / statistics.mean(lengths),
        statistics.quantiles(lengths, n=100, method='inclusive')[-1],
        statistics.mean(widths),
        statistics.mean(quiet_widths),
    )


def _describe(case: Case) -> str:
    guests, vcpus, seconds, duty = case.kind
    if duty == 1:
        return f'{guests} x {vcpus} vCPUs'
    return f'{guests} x {vcpus} vCPUs, {seconds:g} s, {duty:.0%}'


def _table(name: str, cases: Sequence[Case]) -> report.Table:
    table = report.Table(
        name,
        (
            'Host',
            'Guests',
            'Lost',
            '99th percentile: floating, homes',
            'Mean home: these, quiet guests',
            'Targets',
        ),
    )
    for case in cases:
        free, ours = simulate(case, homes=False), simulate(case, homes=True)
        lost = 1 - ours.speed / free.speed
        met = (
            lost <= MOST_LOST
            and ours.p99 <= free.p99 * (1 + MOST_SLOWER)
            and ours.quiet_home <= FEW_DOMAINS
        )
        target = f'homes for {_describe(case)} on {case.host}'
        table.add(
            case.host,
            _describe(case),
            f'{lost:z.1%}',
            f'{free.p99 * 1000:.0f}, {ours.p99 * 1000:.0f} ms',
            f'{ours.home:.1f}, {ours.quiet_home:.1f}',
            table.verdict(met, target) if case.warm_up else 'none',
        )
    return table


def tables() -> list[report.Table]:
    return [
        _table('affinity-bursts', BURSTS),
        _table('affinity-wide', WIDE),
        _table('affinity-first-bursts', FIRST_BURSTS),
    ]
