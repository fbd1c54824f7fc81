# SPDX-License-Identifier: Apache-2.0
"""What our scheduler costs pinned guests that have none of our keys."""

from benchmarks import whole_call  # isort: skip

import contextlib
import logging
import statistics

from benchmarks import report
from benchmarks import timing
from benchmarks import workloads
from nova_epyc.toolkit.simulation import fleet

#: The guests in one request, the pairs of calls to time, and the target.
CASES = ((1, 21, 1.1), (100, 3, 1.3))
#: The guests that the host has already.
RUNNING = 10


def run() -> list[report.Table]:
    logging.disable(logging.INFO)
    table = report.Table(
        'plain-guests',
        (
            'Guests',
            'CPU time, ratio',
            'Database reads (stock)',
            'Placement requests (stock)',
            'Target',
        ),
    )
    flavor = workloads.flavor(2, workloads.PLAIN)
    with whole_call.Cloud.running() as cloud:
        # On one host, Nova's own work is least and ours weighs most.
        hosts = fleet.copies([workloads.ROME], 1)
        cloud.add_records(workloads.part_full(hosts, 0.1), RUNNING)
        epyc, stock = cloud.managers()
        cloud.count_reads()
        counts = {}

        def ratio(guests: int, turn: int) -> float:
            seconds = {}
            for each in (epyc, stock)[:: (-1) ** turn]:
                unpatched = whole_call.seams(None)
                with unpatched if each is stock else contextlib.nullcontext():
                    seconds[each] = cloud.select(each, flavor, guests)
                counts[each] = cloud.counts.copy()
            return seconds[epyc] / seconds[stock]

        # The first calls fill SQLAlchemy's caches.
        ratio(2, 0)
        with timing.settled_heap():
            for guests, pairs, target in CASES:
                found = statistics.median(
                    ratio(guests, turn) for turn in range(pairs)
                )
                met = table.verdict(found <= target, f'{guests} plain guests')
                table.add(
                    guests,
                    f'{found:.2f}',
                    *(
                        f'{counts[epyc][kind]} ({counts[stock][kind]})'
                        for kind in ('database', 'placement')
                    ),
                    f'{target}: {met}',
                )
    return [table]
