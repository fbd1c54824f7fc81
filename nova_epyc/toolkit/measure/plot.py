# SPDX-License-Identifier: Apache-2.0
"""Draws ratios and their confidence intervals as SVG."""

from collections.abc import Sequence
import html
import math

from nova_epyc.toolkit.measure.ratios import Comparison

_COLOURS = {
    'better': '#0072b2',
    'worse': '#d55e00',
    'higher': '#222222',
    'lower': '#222222',
}
_NEUTRAL = '#777777'
_WIDTH, _LEFT, _RIGHT, _ROW = 960, 250, 740, 40
# The axis goes from 1/N to N, for the least of these that holds the data.
_RANGES = 1.1, 1.25, 1.5, 2, 4, 9, 16, 100


def svg(comparisons: Sequence[Comparison], headings: Sequence[str]) -> str:
    """Return a plot with a row for each metric, on a logarithmic axis."""
    ratios = [each.ratio for each in comparisons if each.ratio]
    # One wide interval may run off the axis, rather than squeeze the others.
    reach = max(
        (max(r.value, 1 / r.value) * min(r.high / r.value, 2) for r in ratios),
        default=1,
    )
    limit = next((each for each in _RANGES if each >= reach), _RANGES[-1])

    def x(ratio: float) -> float:
        share = (1 + math.log(ratio, limit)) / 2
        return round(_LEFT + (_RIGHT - _LEFT) * min(max(share, 0), 1), 1)

    top = 30 + 20 * len(headings)
    bottom = top + _ROW * len(comparisons)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" '
        f'height="{bottom + 56}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        *(_text(20, 28 + 20 * n, line) for n, line in enumerate(headings)),
        _text(x(1), bottom + 42, 'B / A', 'middle'),
    ]
    for power in -1, -0.5, 0, 0.5, 1:
        tick = limit**power
        colour = '#dddddd' if power else '#222222'
        parts += [
            f'<path d="M{x(tick)} {top}V{bottom}" stroke="{colour}"/>',
            _text(x(tick), bottom + 18, f'{tick:.2f}', 'middle'),
        ]
    for number, each in enumerate(comparisons):
        y = top + _ROW * number + _ROW // 2
        verdict = each.verdict
        parts.append(_text(20, y + 4, each.metric.title))
        if each.ratio:
            value, low, high = each.ratio
            colour = _COLOURS.get(verdict, _NEUTRAL)
            verdict = f'{value:.2f}  {verdict}'
            parts += [
                f'<path d="M{x(low)} {y}H{x(high)}" stroke="{colour}" '
                f'stroke-width="3"/>',
                f'<circle cx="{x(value)}" cy="{y}" r="5" fill="{colour}"/>',
            ]
            if low < 1 / limit:
                parts.append(_arrow(_LEFT, y, -9, colour))
            if high > limit:
                parts.append(_arrow(_RIGHT, y, 9, colour))
        parts.append(_text(_RIGHT + 24, y + 4, verdict))
    return '\n'.join([*parts, '</svg>\n'])


def _text(x: float, y: float, text: str, anchor: str = 'start') -> str:
    return (
        f'<text x="{x}" y="{y}" text-anchor="{anchor}">{html.escape(text)}'
        f'</text>'
    )


def _arrow(x: int, y: int, length: int, colour: str) -> str:
    return f'<path d="M{x} {y - 6}v12l{length} -6z" fill="{colour}"/>'
