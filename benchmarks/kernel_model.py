# SPDX-License-Identifier: Apache-2.0
"""A rough model of a kernel that runs bursty guests, step by step.

It knows of cores and run queues, and nothing of caches. So it shows what a
home costs, and never what it gains.
"""

from collections.abc import Sequence
import random

#: vCPUs for each host thread.
OVERCOMMIT = 4
#: What a core's second busy thread adds to its work.
SIBLING = 0.25
#: Each size of guest, and how common it is.
SIZES = {2: 35, 4: 30, 8: 25, 16: 10}
#: A burst's mean length in seconds, and how busy each vCPU then is.
BURST, IN_BURST = 60, 0.7
#: The share of a guest's work that it does between bursts.
BACKGROUND = 0.25


def workload(
    seed: int, threads: int, busy: float, seconds: int
) -> tuple[list[int], list[list[int]]]:
    """Return the guests' sizes, and for each second their busy vCPUs.

    :param busy: Busy vCPUs on average, as a share of the threads.
    """
    chance = random.Random(seed)
    sizes: list[int] = []
    while sum(sizes) < OVERCOMMIT * threads:
        sizes += chance.choices(list(SIZES), list(SIZES.values()))
    weights = [chance.lognormvariate(0, 0.75) for _ in sizes]
    scale = busy * threads / sum(map(float.__mul__, weights, sizes))
    guests = [
        _bursts(chance, size, min(weight * scale, IN_BURST), seconds)
        for size, weight in zip(sizes, weights, strict=True)
    ]
    return sizes, [list(second) for second in zip(*guests, strict=True)]


def _bursts(
    chance: random.Random, vcpus: int, mean: float, seconds: int
) -> list[int]:
    quiet = mean * BACKGROUND
    duty = min((mean - quiet) / (IN_BURST - quiet), 0.99)
    bursting, busy = chance.random() < duty, []
    for _ in range(seconds):
        flip = 1 / BURST if bursting else duty / (1 - duty) / BURST
        bursting ^= chance.random() < flip
        each = IN_BURST if bursting else quiet
        busy.append(sum(chance.random() < each for _ in range(vcpus)))
    return busy


def work(busy: int, cores: int) -> float:
    """Return the work that ``busy`` threads do on ``cores`` cores."""
    return min(busy, cores) + SIBLING * min(max(busy - cores, 0), cores)


class Kernel:
    """Keeps busy threads on L3 domains of equal size.

    A thread that wakes takes the emptiest domain that it may use. At every
    step, each thread may move to a domain that has two fewer. Nothing plans
    a chain of moves, so CPUs can stay idle that a perfect scheduler would use.
    """

    def __init__(self, domains: int, cores: int, guests: int) -> None:
        self.cores = cores
        self.queues = [0] * domains
        self.threads: list[list[int]] = [[] for _ in range(guests)]

    def run(self, homes: Sequence[Sequence[int]], busy: Sequence[int]) -> None:
        queues, length = self.queues, self.queues.__getitem__
        guests = [
            (threads, home, count)
            for threads, home, count in zip(
                self.threads, homes, busy, strict=True
            )
            if threads or count
        ]
        for threads, _, count in guests:
            while len(threads) > count:
                queues[threads.pop(0)] -= 1
        for threads, home, count in guests:
            while len(threads) < count:
                threads.append(min(home, key=length))
                queues[threads[-1]] += 1
        for threads, home, _ in guests:
            new = min(home, key=length)
            for index, old in enumerate(threads):
                if queues[old] - queues[new] >= 2 or old not in home:
                    threads[index] = new
                    queues[old] -= 1
                    queues[new] += 1
                    new = min(home, key=length)

    def sleep(self, guest: int, thread: int) -> None:
        self.queues[self.threads[guest].pop(thread)] -= 1

    def speed(self, domain: int) -> float:
        """Return the work that each busy thread of a domain does."""
        return work(self.queues[domain], self.cores) / self.queues[domain]

    def done(self) -> float:
        return sum(work(queue, self.cores) for queue in self.queues)

    def done_by(self, guest: int) -> float:
        return sum(map(self.speed, self.threads[guest]))

    def waiting(self, guest: int) -> float:
        """Return the mean number of a guest's threads in a run queue."""
        return sum(
            max(1 - 2 * self.cores / self.queues[domain], 0)
            for domain in self.threads[guest]
        )
