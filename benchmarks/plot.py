# SPDX-License-Identifier: Apache-2.0
"""Draws the manual's plots."""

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
    _save(drawing, image)


def draw_gains(table: pathlib.Path, image: pathlib.Path) -> None:
    """Plot free CCDs and aligned guests against the moves made."""
    rows = list(csv.DictReader(table.read_text().splitlines()))
    drawing = figure.Figure(figsize=(8, 3.5), layout='constrained')
    labels = {'Free CCDs': 'Free CCDs', 'Aligned guests': 'Aligned guests (%)'}
    for axes, column in zip(drawing.subplots(1, 2), labels, strict=True):
        loads = dict.fromkeys(row['Load'] for row in rows)
        for load, marker in zip(loads, 'os', strict=True):
            own = [row for row in rows if row['Load'] == load]
            axes.plot(
                [int(row['Moves']) for row in own],
                [float(row[column].rstrip('%')) for row in own],
                marker=marker,
                label=f'{load} load',
            )
        axes.set_xlabel('Live migrations')
        axes.set_ylabel(labels[column])
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend()
    _save(drawing, image)


def _save(drawing: figure.Figure, image: pathlib.Path) -> None:
    # The same figures should give the same file.
    with matplotlib.rc_context({'svg.hashsalt': '', 'svg.fonttype': 'none'}):
        drawing.savefig(image, metadata={'Date': None, 'Creator': None})
