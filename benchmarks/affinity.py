# SPDX-License-Identifier: Apache-2.0
"""What homes cost in a model of the kernel, with the balancer's own policy."""

from collections.abc import Iterator, Sequence
import itertools
import statistics
from typing import NamedTuple

from benchmarks import bursts
from benchmarks import kernel_model
from benchmarks import report
from nova_epyc.core.homes import crowding
from nova_epyc.core.homes import groups
from nova_epyc.core.homes import policy
from nova_epyc.core.homes.activity import Activity
from nova_epyc.toolkit.readers import parts

PARTS = {'Milan': '1x7763', 'Rome': '1x7742'}
BUSY = (0.15, 0.3, 0.5, 0.7)
SEEDS = (101, 102, 103)
WARM_UP, HOUR = 600, 3600
#: The vCPUs of the guest that wakes.
SLEEPER = 16

Domains = Sequence[crowding.SharedDomain]
Seconds = Sequence[Sequence[int]]


class Second(NamedTuple):
    kernel: kernel_model.Kernel
    homes: Sequence[Sequence[int]]


def node(part: str) -> Domains:
    host = parts.named(part)
    return crowding.shared_domains(host, host.cpus)


def fixed(
    domains: Domains, places: Sequence[Sequence[int]], busy: Seconds
) -> Iterator[Second]:
    kernel = kernel_model.Kernel(len(domains), domains[0].cores, len(places))
    for counts in busy:
        kernel.run(places, counts)
        yield Second(kernel, places)


def floating(domains: Domains, busy: Seconds) -> Iterator[Second]:
    return fixed(domains, [range(len(domains))] * len(busy[0]), busy)


def one_domain(
    domains: Domains, sizes: Sequence[int], busy: Seconds
) -> Iterator[Second]:
    """Run the model with each guest fixed in the emptiest domain.

    A guest with more vCPUs than a domain has CPUs gets two.
    """
    vcpus, places = [0.0] * len(domains), []
    for size in sizes:
        order = sorted(range(len(domains)), key=vcpus.__getitem__)
        places.append(order[: -(-size // domains[0].threads)])
        for domain in places[-1]:
            vcpus[domain] += size / len(places[-1])
    return fixed(domains, places, busy)


def balanced(
    domains: Domains, sizes: Sequence[int], busy: Seconds, sleepers: int = 0
) -> Iterator[Second]:
    """Run the model with the balancer's policy choosing the homes.

    :param sleepers: How many guests, from the first, have long been idle.
    """
    allowed = sum(domain.cpus for domain in domains)
    guests = [
        (groups.VcpuGroup if n < sleepers else groups.new_group)(
            str(n), size, allowed
        )
        for n, size in enumerate(sizes)
    ]
    placed = policy.place(domains, [], guests)
    kernel = kernel_model.Kernel(len(domains), domains[0].cores, len(sizes))
    step = policy.INTERVAL
    for start in range(0, len(busy), step):
        places = [
            [n for n, domain in enumerate(domains) if domain.cpus & each.home]
            for each in placed
        ]
        ran, waited = [0.0] * len(sizes), [0.0] * len(sizes)
        for counts in busy[start : start + step]:
            kernel.run(places, counts)
            for guest, count in enumerate(counts):
                if count:
                    waiting = kernel.waiting(guest)
                    ran[guest] += (count - waiting) / step
                    waited[guest] += waiting / step
            yield Second(kernel, places)
        measured = [
            each.after(Activity(load, wait), step)
            for each, load, wait in zip(placed, ran, waited, strict=True)
        ]
        placed = policy.rebalance(domains, measured, start + step)


class Outcome(NamedTuple):
    work: float
    mean_home: float
    #: How often each guest's home changed.
    changes: list[int]


def last_hour(seconds: Iterator[Second]) -> Outcome:
    work, width, last, changes = 0.0, 0.0, None, []
    for number, (kernel, places) in enumerate(seconds):
        if number < WARM_UP:
            last, changes = places, [0] * len(places)
            continue
        work += kernel.done()
        width += sum(map(len, places)) / len(places) / HOUR
        if last and places is not last:
            for guest, place in enumerate(places):
                changes[guest] += place != last[guest]
        last = places
    return Outcome(work, width, changes)


def steady() -> report.Table:
    table = report.Table(
        'affinity',
        (
            'Host',
            'Busy',
            'Lost: one fixed domain',
            'Lost: homes (worst seed)',
            'Mean home',
            'Changes an hour: mean (most)',
            'Targets',
        ),
    )
    for name, part in PARTS.items():
        domains = node(part)
        threads = sum(domain.threads for domain in domains)
        for share in BUSY:
            stuck, lost, ours = [], [], []
            for seed in SEEDS:
                sizes, busy = kernel_model.workload(
                    seed, threads, share, WARM_UP + HOUR
                )
                free = last_hour(floating(domains, busy)).work
                one = last_hour(one_domain(domains, sizes, busy)).work
                ours.append(last_hour(balanced(domains, sizes, busy)))
                stuck.append(1 - one / free)
                lost.append(1 - ours[-1].work / free)
            width = statistics.mean(each.mean_home for each in ours)
            changes = [count for each in ours for count in each.changes]
            table.add(
                name,
                f'{share:.0%}',
                f'{statistics.mean(stuck):.1%}',
                f'{statistics.mean(lost):.2%} ({max(lost):.2%})',
                f'{width:.2f}',
                f'{statistics.mean(changes):.1f} ({max(changes)})',
                table.verdict(
                    statistics.mean(lost) <= 0.01
                    and width <= len(domains) / 2
                    and max(changes) <= 20,
                    f'the cost of homes on {name} at {share:.0%} busy',
                ),
            )
    return table


def sudden() -> report.Table:
    """Tabulate what a guest loses when it wakes after a long idle time."""
    table = report.Table(
        'affinity-sudden',
        (
            'Host',
            'Busy',
            'Home: before, after',
            'It waits for',
            'Work lost: first minute',
            'Second minute',
        ),
    )
    for (name, part), share in itertools.product(PARTS.items(), BUSY[::2]):
        # It starts just after a pass, between two, and just before one.
        runs = [
            _wake(node(part), share, seed, WARM_UP + offset)
            for seed, offset in zip(SEEDS, (1, 5, 9), strict=True)
        ]
        before, after, waits, first, second = map(max, zip(*runs, strict=True))
        table.add(
            name,
            f'{share:.0%}',
            f'{before}, {after}',
            f'{waits} s',
            f'{first:z.0%}',
            f'{second:z.0%}',
        )
    return table


def _wake(
    domains: Domains, share: float, seed: int, start: int
) -> tuple[int, int, int, float, float]:
    threads = sum(domain.threads for domain in domains)
    sizes, busy = kernel_model.workload(seed, threads, share, start + 120)
    busy = [[SLEEPER * (n >= start), *each] for n, each in enumerate(busy)]
    free = [kernel.done_by(0) for kernel, _ in floating(domains, busy[start:])]
    seconds = balanced(domains, [SLEEPER, *sizes], busy, sleepers=1)
    widths, waiting, done = zip(
        *(
            (len(places[0]), kernel.waiting(0), kernel.done_by(0))
            for kernel, places in itertools.islice(seconds, start, None)
        ),
        strict=True,
    )
    waits = [n for n, each in enumerate(waiting, 1) if each > SLEEPER / 100]
    return (
        widths[0],
        widths[-1],
        max(waits, default=0),
        1 - sum(done[:60]) / sum(free[:60]),
        1 - sum(done[60:]) / sum(free[60:]),
    )


def run() -> list[report.Table]:
    return [steady(), sudden(), *bursts.tables()]
