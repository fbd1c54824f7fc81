# SPDX-License-Identifier: Apache-2.0
"""What sharing an L3 is worth, on the real CPUs of this machine.

Two floating vCPUs of an EPYC guest share an L3 at some moments and not at
others. The same work runs in many moments, and the probe classes each one.
None of this measures our driver.
"""

from collections.abc import Iterator, Mapping, Sequence
import contextlib
import csv
import math
import os
import pathlib
import random
import shutil
import socket
import statistics
import subprocess
import tempfile
import time

from benchmarks import report
from nova_epyc.toolkit.probe import groups
from nova_epyc.toolkit.probe import program
from nova_epyc.toolkit.probe import runs

MOMENTS = 500
#: Each class needs this many moments.
LEAST_MOMENTS = 20
REQUESTS = 10_000
#: Both vCPUs sleep between moments, so that the host may move them.
PAUSE_SECONDS = 0.06
WORK = {
    'before': 'Latency between the vCPUs, ns',
    'bandwidth': 'Bandwidth between the vCPUs, GB/s',
    'SET': 'Redis SET, requests a second',
    'GET': 'Redis GET, requests a second',
}

_BLOCKS, _RESAMPLES = 25, 2000

#: What ``sharing.c`` and Redis printed, by name. 0 is no result.
Moment = Mapping[str, float]


class OneClassError(Exception):
    """The moments do not fall into two classes."""


def classify(moments: Sequence[Moment]) -> list[bool | None]:
    """Return whether the vCPUs shared an L3 in each moment.

    A moment is None unless the probes before and after its work agree.
    """
    probes = [(moment['before'], moment['after']) for moment in moments]
    latencies = [ns for pair in probes for ns in pair if ns]
    run = runs.ProbeRun(
        cpus=(0, 1),
        samples={(0, 1): latencies},
        lost=2 * len(moments) - len(latencies),
        emulated=any(moment['emulated'] for moment in moments),
        amd=all(moment['amd'] for moment in moments),
        memory_ns=min(moment['memory'] for moment in moments),
        seconds=math.inf,
    )
    try:
        group = groups.find(run)[-1]
    except groups.NoAnswerError as error:
        raise OneClassError(f'the probe has {error}') from None
    if not (group.inside_ns and group.outside_ns):
        raise OneClassError(
            f'the CPUs shared an L3 in {group.shared_time or 0:.0%} of '
            f'{len(latencies)} probes, whose median latency was '
            f'{statistics.median(latencies):.0f} ns'
        )
    limit = math.sqrt(group.inside_ns * group.outside_ns)
    classes = [
        before < limit
        if before and after and (before < limit) == (after < limit)
        else None
        for before, after in probes
    ]
    shared, apart = classes.count(True), classes.count(False)
    if min(shared, apart) < LEAST_MOMENTS:
        raise OneClassError(
            f'the CPUs shared an L3 in {shared} moments and not in {apart}, '
            f'and each class needs {LEAST_MOMENTS}'
        )
    return classes


def compare(moments: Sequence[Moment]) -> report.Table:
    """Return each work's median in both classes, and the ratio of the two."""
    classes = classify(moments)
    table = report.Table(
        'sharing',
        (
            'Work',
            f'One L3 ({classes.count(True)} moments)',
            f'Two L3s ({classes.count(False)} moments)',
            'Ratio',
            '95% interval',
        ),
    )
    for name, title in WORK.items():
        figures = [
            (shared, moment[name])
            for shared, moment in zip(classes, moments, strict=True)
            if shared is not None and moment[name]
        ]
        if medians := _medians(figures):
            one, two = medians
            low, high = _interval(figures)
            table.add(
                title,
                *(f'{x:,.{int(x < 100)}f}' for x in medians),
                f'{one / two:.2f}',
                f'{low:.2f} to {high:.2f}',
            )
    return table


def _medians(figures: Sequence[tuple[bool, float]]) -> list[float]:
    """Return the medians with and without sharing, or [] if one is missing."""
    sides = [[x for c, x in figures if c == side] for side in (True, False)]
    return [statistics.median(side) for side in sides] if all(sides) else []


def _interval(figures: Sequence[tuple[bool, float]]) -> tuple[float, float]:
    """Return the 95% bootstrap interval of the ratio of the medians."""
    # The host's load lasts longer than a moment, so draw runs of moments.
    size = math.ceil(len(figures) / _BLOCKS)
    blocks = [figures[n : n + size] for n in range(0, len(figures), size)]
    chance = random.Random(1)
    ratios = []
    for _ in range(_RESAMPLES):
        drawn = chance.choices(blocks, k=len(blocks))
        if medians := _medians([each for block in drawn for each in block]):
            ratios.append(medians[0] / medians[1])
    low, *_, high = statistics.quantiles(ratios, n=40)
    return low, high


@contextlib.contextmanager
def _redis(cpu: int) -> Iterator[int]:
    """Run a Redis server of our own on one CPU, and yield its port."""
    with socket.create_server(('127.0.0.1', 0)) as unused:
        port = unused.getsockname()[1]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [
                *('redis-server', '--bind', '127.0.0.1', '--port', str(port)),
                *('--save', '', '--dir', folder),
            ],
            stdout=subprocess.PIPE,
            text=True,
        ) as server,
    ):
        try:
            assert server.stdout
            if not any('Ready to accept' in line for line in server.stdout):
                raise RuntimeError(f'Redis did not start on port {port}')
            os.sched_setaffinity(server.pid, {cpu})
            yield port
        finally:
            server.kill()


def measure(count: int, client: str) -> Iterator[Moment]:
    """Yield ``count`` moments. ``client`` is the path of redis-benchmark."""
    source = pathlib.Path(__file__).with_suffix('.c').read_text()
    with (
        program.compiled(program.with_header(source)) as path,
        _redis(min(os.sched_getaffinity(0))) as port,
    ):
        command = [
            *(str(path), client, '-h', '127.0.0.1', '-p', str(port)),
            *('-t', 'set,get', '-n', str(REQUESTS), '--csv'),
        ]
        for _ in range(count):
            time.sleep(PAUSE_SECONDS)
            result = subprocess.run(
                command, stdout=subprocess.PIPE, text=True, timeout=60
            )
            if result.returncode:
                raise RuntimeError(result.stdout)
            rows = csv.reader(result.stdout.splitlines())
            yield {row[0]: float(row[1]) for row in rows if row[0] != 'test'}


def run(count: int = MOMENTS) -> list[report.Table]:
    client = shutil.which('redis-benchmark')
    if not (client and shutil.which('redis-server')):
        print('Skipping the table sharing, which needs Redis')
    elif len(os.sched_getaffinity(0)) < 2:
        print('Skipping the table sharing, which needs two CPUs')
    else:
        try:
            return [compare(list(measure(count, client)))]
        except OneClassError as error:
            print(f'Did not find two classes of moments: {error}')
    return []
