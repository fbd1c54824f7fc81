# SPDX-License-Identifier: Apache-2.0
"""Finds the CPUs that share an L3, from the latencies between them.

Sorted, the latencies form levels with steps between them: the threads of a
core, the cores of an L3, other L3s, the other socket. One step ends the L3.
A pair of CPUs is *near* while its latency is below that step.

A cache hands over a line much faster than memory does. Between two L3s the
line goes by way of the memory controller. So the time to read from memory
tells which levels are near, even if there is only one. A CSV file lacks that
time; there, the L3 is the first level above the threads of a core.

Pinned CPUs are always near or never. Floating CPUs are near at times.
"""

import bisect
import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
import dataclasses
import itertools
import math
import statistics

from nova_epyc import errors
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.probe.runs import Pair
from nova_epyc.toolkit.probe.runs import ProbeRun

# A step is a gap of _GAP or more, between medians that differ by _STEP.
_GAP, _STEP = 1.25, 1.6
# A level whose 90th percentile is this many times its 10th is noise.
_WIDEST_LEVEL = 3
# A level is near below _NEAR of memory's time, and far above _FAR of it.
_NEAR, _FAR = 0.68, 0.78
# The one large L3 of another vendor's socket can be nearly as slow as memory.
_FAR_UNLESS_AMD = 1.0
# Memory's time for a CSV file, which gives none. Few servers are faster.
_FAST_MEMORY_NS = 85
# A step from a core's threads stays in the L3 if it is below the first of
# these, and may leave it if it is above the second.
_USUAL_THREAD_STEP, _HIGHEST_THREAD_STEP = 4, 8
# The share of samples, or of pairs, that noise may spoil.
_TOLERANCE = 0.1
_LEAST_SAMPLES = 3


class NoAnswerError(errors.Error):
    """A run does not show which CPUs share an L3."""

    def __init__(self, reason: str) -> None:
        super().__init__(f'no answer: {reason}')


@dataclasses.dataclass(frozen=True)
class L3Group:
    """CPUs that share an L3, or all the CPUs that float between L3s."""

    cpus: Mask
    floating: bool
    #: The median latency while two of the CPUs share an L3.
    inside_ns: float | None
    #: The median latency to other L3s.
    outside_ns: float | None
    #: The share of the time for which two of the CPUs share an L3.
    shared_time: float | None


def find(run: ProbeRun, cores: Collection[Mask] = ()) -> list[L3Group]:
    """Return a run's groups in order of their lowest CPU, floating ones last.

    :param cores: The CPUs of each core, if they are known.
    """
    if run.emulated:
        raise NoAnswerError('the CPUs are emulated, and have no real caches')
    least = 1 if run.seconds is None else _LEAST_SAMPLES
    samples = {p: ns for p, ns in run.samples.items() if len(ns) >= least}
    taken = sum(map(len, run.samples.values()))
    if not samples or run.lost > taken:
        raise NoAnswerError(
            f'two CPUs ran together in only {taken} of {taken + run.lost} '
            f'samples; the machine is too busy, or its vCPUs share a host CPU'
        )
    limit = _near_limit(run, cores)

    steady: list[Pair] = []
    changing: list[Pair] = []
    for pair, values in samples.items():
        far = sum(ns >= limit for ns in values)
        if far < len(values):
            # One slow sample is noise, however few there are.
            moves = far > max(1, _TOLERANCE * len(values))
            (changing if moves else steady).append(pair)
    steady_pairs = collections.Counter(itertools.chain(*steady))
    changing_pairs = collections.Counter(itertools.chain(*changing))
    floating = {c for c, n in changing_pairs.items() if n >= steady_pairs[c]}

    pinned = _connected(
        set(run.cpus) - floating, (p for p in steady if floating.isdisjoint(p))
    )
    _check_groups(pinned, samples.keys(), set(steady))
    groups = [_group(cpus, False, samples, limit) for cpus in pinned]
    if floating:
        groups.append(_group(cpuset.of(floating), True, samples, limit))
    return groups


def _levels(run: ProbeRun) -> list[Sequence[float]]:
    """Return all latencies, sorted and split at their steps."""
    values = sorted(itertools.chain(*run.samples.values()))
    # A gap may hold a few outliers: an eighth of the smallest real level,
    # which has one pair for every two CPUs.
    span = 1 + len(values) // (8 * len(run.cpus))
    cuts = {
        bisect.bisect(values, math.sqrt(low * high))
        for low, high in zip(values, values[span:], strict=False)
        if high >= _GAP * low
    }
    levels: list[Sequence[float]] = []
    for start, end in itertools.pairwise([0, *sorted(cuts), len(values)]):
        level = values[start:end]
        if levels and (
            min(len(level), len(levels[-1])) < span
            or _median(level) < _STEP * _median(levels[-1])
        ):
            level = [*levels.pop(), *level]
        levels.append(level)
    return levels


def _median(level: Sequence[float]) -> float:
    return level[len(level) // 2]


def _near_limit(run: ProbeRun, cores: Collection[Mask]) -> float:
    """Return the latency below which two CPUs share an L3."""
    levels = _levels(run)
    if run.memory_ns:
        near = _levels_faster_than_memory(levels, run.memory_ns, run.amd)
    else:
        near = 1 + _begins_with_threads(run, levels, cores)
        _check_l3_level(run, levels, near - 1)
    for level in levels[: near + 1]:
        low, high = level[len(level) // 10], level[len(level) * 9 // 10]
        if high > _WIDEST_LEVEL * low:
            raise NoAnswerError(
                f'noise spreads the latencies from {low:.0f} to {high:.0f} ns '
                f'with no step; try again when the machine is quiet'
            )
    if not near:
        return _median(levels[0]) / _STEP
    if near == len(levels):
        return _median(levels[-1]) * _STEP
    return math.sqrt(levels[near - 1][-1] * levels[near][0])


def _levels_faster_than_memory(
    levels: Sequence[Sequence[float]], memory_ns: float, amd: bool
) -> int:
    far = _FAR if amd else _FAR_UNLESS_AMD
    medians = list(map(_median, levels))
    for ns in medians:
        if _NEAR < ns / memory_ns < far:
            raise NoAnswerError(
                f'{ns:.0f} ns between CPUs is neither clearly faster than '
                f'memory, at {memory_ns:.0f} ns, nor as slow'
            )
    return bisect.bisect(medians, _NEAR * memory_ns)


def _begins_with_threads(
    run: ProbeRun, levels: Sequence[Sequence[float]], cores: Collection[Mask]
) -> bool:
    """Return whether the lowest level of a CSV file is that of cores."""
    pairs = [p for p, [ns] in run.samples.items() if ns <= levels[0][-1]]
    if len(levels) == 1 or len({*itertools.chain(*pairs)}) < 2 * len(pairs):
        return False
    if cores and not all(cpuset.of(pair) in cores for pair in pairs):
        return False
    threads, above = map(_median, levels[:2])
    if above > _HIGHEST_THREAD_STEP * threads:
        raise NoAnswerError(
            f'pairs of CPUs are {threads:.0f} ns apart, and the next level is '
            f'{above:.0f} ns, so each pair may have an L3 of its own; a run '
            f'of the probe itself can tell'
        )
    return True


def _check_l3_level(
    run: ProbeRun, levels: Sequence[Sequence[float]], number: int
) -> None:
    """Refuse to take a level of a CSV file for the L3 if it may be memory."""
    ns = _median(levels[number])
    if number == len(levels) - 1:
        doubtful = ns > _NEAR * _FAST_MEMORY_NS
    else:
        just_above_threads = (
            number
            and 2 * len(levels[0]) == len(run.cpus)
            and ns < _USUAL_THREAD_STEP * _median(levels[0])
        )
        doubtful = ns > _FAST_MEMORY_NS and not just_above_threads
    if doubtful:
        raise NoAnswerError(
            f'CPUs that are {ns:.0f} ns apart may share one L3 or none; a run '
            f'of the probe itself can tell'
        )


def _connected(cpus: Iterable[int], pairs: Iterable[Pair]) -> list[Mask]:
    """Return the sets of CPUs that chains of pairs join."""
    group_of = {cpu: 1 << cpu for cpu in cpus}
    for one, other in pairs:
        if group_of[one] != group_of[other]:
            joined = group_of[one] | group_of[other]
            group_of.update(dict.fromkeys(cpuset.members(joined), joined))
    return sorted(set(group_of.values()), key=cpuset.lowest)


def _check_groups(
    groups: Sequence[Mask], measured: Iterable[Pair], near: Collection[Pair]
) -> None:
    """Refuse groups that the measured pairs contradict, or cannot part."""
    index = {c: n for n, g in enumerate(groups) for c in cpuset.members(g)}
    inside = collections.defaultdict(list)
    compared = set()
    for pair in measured:
        if pair[0] in index and pair[1] in index:
            one, other = sorted(index[cpu] for cpu in pair)
            if one == other:
                inside[one].append(pair in near)
            compared.add((one, other))
    for number, pairs in inside.items():
        if pairs.count(False) > _TOLERANCE * len(pairs):
            raise NoAnswerError(
                f'only some of CPUs {cpuset.to_text(groups[number])} are near '
                f'each other; try again when the machine is quiet'
            )
    for one, other in itertools.combinations(range(len(groups)), 2):
        if (one, other) not in compared:
            raise NoAnswerError(
                f'there are too few samples between CPUs '
                f'{cpuset.to_text(groups[one])} and '
                f'{cpuset.to_text(groups[other])}; try again when the machine '
                f'is quiet, or on fewer CPUs with taskset'
            )


def _group(
    cpus: Mask,
    floating: bool,
    samples: Mapping[Pair, Sequence[float]],
    limit: float,
) -> L3Group:
    members = set(cpuset.members(cpus))
    within: list[float] = []
    outside: list[float] = []
    for pair, values in samples.items():
        if members.issuperset(pair):
            within += values
        elif not members.isdisjoint(pair):
            outside += values
    inside = [ns for ns in within if ns < limit]
    if floating:
        outside += within
    outside = [ns for ns in outside if ns >= limit]
    return L3Group(
        cpus,
        floating,
        statistics.median(inside) if inside else None,
        statistics.median(outside) if outside else None,
        len(inside) / len(within) if within else None,
    )
