# SPDX-License-Identifier: Apache-2.0
"""Draws the manual's plot of alignment against load."""

import csv
import pathlib

import matplotlib
from matplotlib import figure


def draw(table: pathlib.Path, image: pathlib.Path) -> None:
    header, *rows = csv.reader(table.read_text().splitlines())
    loads, *series = (
        [float(cell.rstrip('%')) for cell in column]
        for column in zip(*rows, strict=True)
    )
    drawing = figure.Figure(figsize=(7, 4), layout='constrained')
    axes = drawing.subplots()
    for name, shares, marker in zip(header[1:], series, 'os^', strict=True):
        axes.plot(loads, shares, marker=marker, label=name)
    axes.set_xlabel('Load (% of dedicated CPUs asked for)')
    axes.set_ylabel('Requests in the fewest L3 domains (%)')
    axes.set_ylim(0, 104)
    axes.grid(alpha=0.3)
    axes.legend(loc='center left')
    # The same figures should give the same file.
    with matplotlib.rc_context({'svg.hashsalt': '', 'svg.fonttype': 'none'}):
        drawing.savefig(image, metadata={'Date': None, 'Creator': None})
