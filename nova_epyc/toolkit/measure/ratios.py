# SPDX-License-Identifier: Apache-2.0
"""Turns the rounds' figures into ratios with confidence intervals.

The two figures of a round are a pair, so a slow drift of the host cancels.
The ratio is the geometric mean of the rounds' ratios, and the interval is
Student's, on their logarithms.
"""

from collections.abc import Mapping, Sequence
import dataclasses
import math
import statistics
from typing import NamedTuple

#: The chance that all the intervals of one comparison hold their true ratios.
CONFIDENCE = 0.99
#: An interval needs this many rounds.
LEAST_ROUNDS = 2

# Two noisy rounds can give an interval too wide for a float.
_WIDEST = math.log(1e9)

#: What one guest measured, by the name of the metric.
Figures = Mapping[str, float]


class Metric(NamedTuple):
    name: str
    title: str
    unit: str
    #: None if nobody knows, as for the operator's own workload.
    higher_is_better: bool | None


METRICS = (
    Metric('vcpu_latency', 'Latency between vCPUs', 'ns', False),
    Metric('vcpu_bandwidth', 'Bandwidth between vCPUs', 'GB/s', True),
    Metric('wake_time', 'Waking a sleeping vCPU', 'us', False),
    Metric('l3_access', 'Random access within L3', 'ns', False),
    Metric('random_access', 'Random access to memory', 'ns', False),
    Metric('memory_bandwidth', 'Memory bandwidth', 'GB/s', True),
    Metric('workload', 'Your workload', '', None),
)


class Ratio(NamedTuple):
    value: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One metric's figures for flavors A and B, and the ratio of B to A."""

    metric: Metric
    #: The figures of the rounds in which both flavors gave one.
    a: Sequence[float]
    b: Sequence[float]
    #: None if there are too few such rounds.
    ratio: Ratio | None

    @property
    def verdict(self) -> str:
        """Return how B compares with A, such as ``better``."""
        if not self.ratio:
            return 'not measured'
        if self.ratio.low <= 1 <= self.ratio.high:
            return 'no difference found'
        higher = self.ratio.value > 1
        if self.metric.higher_is_better is None:
            return 'higher' if higher else 'lower'
        return 'better' if higher == self.metric.higher_is_better else 'worse'


def compare(rounds: Sequence[tuple[Figures, Figures]]) -> list[Comparison]:
    """Compare each metric in the rounds. A figure of 0 is a missing one."""
    metrics = [metric for metric in METRICS if metric.name in rounds[0][0]]
    # Bonferroni's correction. Without it, one of so many rows would often
    # show a difference between a flavor and itself.
    confidence = 1 - (1 - CONFIDENCE) / len(metrics)
    comparisons = []
    for metric in metrics:
        name = metric.name
        pairs = [(a[name], b[name]) for a, b in rounds if a[name] and b[name]]
        a, b = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        enough = len(pairs) >= LEAST_ROUNDS
        ratio = paired_ratio(a, b, confidence) if enough else None
        comparisons.append(Comparison(metric, a, b, ratio))
    return comparisons


def paired_ratio(
    a: Sequence[float], b: Sequence[float], confidence: float
) -> Ratio:
    """Return the ratio of ``b`` to ``a``, from pairs of positive figures."""
    logs = [math.log(y / x) for x, y in zip(a, b, strict=True)]
    mean = statistics.fmean(logs)
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    margin = min(student_t(confidence, len(logs) - 1) * error, _WIDEST)
    return Ratio(*map(math.exp, (mean, mean - margin, mean + margin)))


def student_t(confidence: float, degrees: int) -> float:
    """Return the t for which -t to t holds so much of Student's t."""
    # The search is for the angle atan(t / sqrt(degrees)), which is bounded.
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        if _central_probability(angle, degrees) < confidence:
            low = angle
        else:
            high = angle
    return math.sqrt(degrees) * math.tan(low)


def _central_probability(angle: float, degrees: int) -> float:
    """Return the share of Student's distribution within an angle of 0."""
    # For whole degrees of freedom, this is a finite series of cosines.
    odd = degrees % 2
    term, total = math.cos(angle) ** odd, 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total
