# SPDX-License-Identifier: Apache-2.0
"""What a benchmark returns: tables of figures, and the targets it missed."""

import csv
import dataclasses
import importlib
import pathlib
import time

import prettytable

#: The variable that carries ``--trace`` to a section's process.
TRACE = 'NOVA_EPYC_BENCH_TRACE'


@dataclasses.dataclass
class Table:
    #: The manual includes ``figures/<name>.csv``.
    name: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]] = dataclasses.field(default_factory=list)
    missed: list[str] = dataclasses.field(default_factory=list)

    def add(self, *cells: object) -> None:
        self.rows.append(tuple(map(str, cells)))

    def verdict(self, met: bool, target: str) -> str:
        """Record whether a target was met, and return the word for it."""
        if not met:
            self.missed.append(target)
        return 'met' if met else 'MISSED'

    def save(self, folder: pathlib.Path) -> None:
        with (folder / f'{self.name}.csv').open('w', newline='') as stream:
            writer = csv.writer(stream, lineterminator='\n')
            writer.writerows([self.header, *self.rows])

    def __str__(self) -> str:
        table = prettytable.PrettyTable(
            self.header, title=self.name, align='l'
        )
        table.add_rows([list(row) for row in self.rows])
        return str(table)


def percent(part: float, whole: float, digits: int = 1) -> str:
    return f'{100 * part / whole:.{digits}f}%'


def run(section: str) -> tuple[list[Table], float]:
    """Run a section, and return its tables and the CPU time used."""
    tables = importlib.import_module(f'benchmarks.{section}').run()
    return tables, time.process_time()
