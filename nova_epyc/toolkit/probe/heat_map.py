# SPDX-License-Identifier: Apache-2.0
"""Draws the latencies between CPUs, as text and as SVG."""

import bisect
import collections
from collections.abc import Sequence
import html
import itertools
import math
import statistics

from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.probe.groups import L3Group
from nova_epyc.toolkit.probe.runs import ProbeRun

# Both go from fast to slow.
_SIGNS = '#*+-.'
_COLOURS = (
    *('#08306b', '#0b4f9c', '#2171b5', '#4292c6'),
    *('#74b3d8', '#a9cfe5', '#f6e3b4', '#f7c277'),
)
_UNKNOWN_COLOUR = '#d9d9d9'
_TEXT_CELLS, _SVG_CELLS = 32, 256
# A narrower scale would make a pattern out of noise.
_LEAST_RANGE = 4
_SIZE, _LEFT, _TOP = 640, 150, 56


class HeatMap:
    """A run's matrix, with the CPUs of each group next to each other."""

    def __init__(self, run: ProbeRun, groups: Sequence[L3Group]) -> None:
        self._run = run
        self._groups = [group.cpus for group in groups]
        self._cpus = [
            cpu for cpus in self._groups for cpu in cpuset.members(cpus)
        ] or list(run.cpus)
        values = sorted(itertools.chain(*run.samples.values()))
        self._fastest = values[0]
        self._slowest = max(
            values[len(values) * 99 // 100], _LEAST_RANGE * values[0]
        )

    def _bounds(self, shades: int) -> list[float]:
        """Return the latency at which each shade begins, on a log scale."""
        step = (self._slowest / self._fastest) ** (1 / shades)
        return [self._fastest * step**shade for shade in range(shades)]

    def _cells(
        self, most: int, shades: int
    ) -> tuple[int, dict[tuple[int, int], int]]:
        """Return the CPUs per cell, and the shade of each measured cell."""
        width = math.ceil(len(self._cpus) / most)
        place = {cpu: n // width for n, cpu in enumerate(self._cpus)}
        cells = collections.defaultdict(list)
        for (one, other), values in self._run.samples.items():
            ns = statistics.median(values)
            cells[place[one], place[other]].append(ns)
            cells[place[other], place[one]].append(ns)
        bounds = self._bounds(shades)
        return width, {
            cell: bisect.bisect(bounds, statistics.median(values)) - 1
            for cell, values in cells.items()
        }

    def text(self) -> str:
        width, cells = self._cells(_TEXT_CELLS, len(_SIGNS))
        names = [
            _shorten(cpuset.to_text(cpuset.of(self._cpus[n : n + width])))
            for n in range(0, len(self._cpus), width)
        ]
        margin = max(map(len, names))
        lines = []
        for row, name in enumerate(names):
            signs = (
                2 * _SIGNS[cells[row, n]] if (row, n) in cells else '  '
                for n in range(len(names))
            )
            lines.append(f'{name:>{margin}} |{"".join(signs)}|')
        key = zip(_SIGNS, self._bounds(len(_SIGNS)), strict=True)
        legend = '  '.join(f'{sign} {ns:.0f}' for sign, ns in key)
        return '\n'.join([*lines, '', f'Latency in ns, from:  {legend}'])

    def svg(self, title: str) -> str:
        width, cells = self._cells(_SVG_CELLS, len(_COLOURS))
        scale = _SIZE * width / len(self._cpus)
        squares = collections.defaultdict(list)
        for (row, column), shade in cells.items():
            squares[shade].append(f'M{column} {row}h1v1h-1z')
        return '\n'.join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" width="900" '
                f'height="{_TOP + _SIZE + 20}" font-family="sans-serif" '
                f'font-size="12">',
                '<rect width="100%" height="100%" fill="white"/>',
                f'<text x="20" y="28" font-size="15">{html.escape(title)}'
                f'</text>',
                f'<g transform="translate({_LEFT} {_TOP})">',
                f'<rect width="{_SIZE}" height="{_SIZE}" '
                f'fill="{_UNKNOWN_COLOUR}"/>',
                *(
                    f'<path transform="scale({scale:.4f})" '
                    f'fill="{_COLOURS[shade]}" shape-rendering="crispEdges" '
                    f'd="{"".join(paths)}"/>'
                    for shade, paths in sorted(squares.items())
                ),
                *self._svg_labels(),
                *self._svg_legend(),
                '</g></svg>\n',
            ]
        )

    def _svg_labels(self) -> list[str]:
        """Return a label for each group, or for each CPU if there are none."""
        labels = ['<text x="-8" y="-6" text-anchor="end">CPUs</text>']
        top, last = 0.0, -math.inf
        for cpus in self._groups or [1 << cpu for cpu in self._cpus]:
            height = _SIZE * cpus.bit_count() / len(self._cpus)
            middle = top + height / 2 + 4
            # Leave out a label that would overlap the one before.
            if middle - last >= 13:
                last = middle
                labels.append(
                    f'<text x="-8" y="{middle:.0f}" text-anchor="end">'
                    f'{_shorten(cpuset.to_text(cpus))}</text>'
                )
            top += height
        return labels

    def _svg_legend(self) -> list[str]:
        names = [f'from {ns:.0f} ns' for ns in self._bounds(len(_COLOURS))]
        key = zip(
            [*_COLOURS, _UNKNOWN_COLOUR], [*names, 'no sample'], strict=True
        )
        return [
            f'<rect x="{_SIZE + 10}" y="{20 * n}" width="14" height="16" '
            f'fill="{colour}"/>'
            f'<text x="{_SIZE + 28}" y="{20 * n + 12}">{name}</text>'
            for n, (colour, name) in enumerate(key)
        ]


def _shorten(text: str, most: int = 18) -> str:
    return text if len(text) <= most else f'{text[: most - 3]}...'
