# SPDX-License-Identifier: Apache-2.0
"""Runs the benchmarks, and fails if any target is missed."""

import argparse
from concurrent import futures
import os
import pathlib
import sys

from benchmarks import report

#: Modules with a ``run() -> list[report.Table]``.
SECTIONS = (
    'public',
    'packing',
    'loads',
    'options',
    'catalogue',
    'planning',
    'rest',
    'speed',
    'devices',
    'whole_call',
    'plain_guests',
    'commands',
    'defragment',
    'moves',
    'races',
    'affinity',
    'balancer',
    'sharing',
)
#: These boot guests, which a one-process cloud does far faster on eventlet.
ON_EVENTLET = ('rest', 'races')
FIGURES = pathlib.Path(__file__).parent.parent / 'doc/source/figures'


def main() -> int:
    parser = argparse.ArgumentParser(
        'python -m benchmarks', description=__doc__
    )
    parser.add_argument(
        'sections',
        nargs='*',
        metavar='SECTION',
        help=f'{", ".join(SECTIONS)} (default: all)',
    )
    parser.add_argument(
        '--save',
        action='store_true',
        help="replace the manual's figures with these",
    )
    parser.add_argument(
        '--trace',
        type=pathlib.Path,
        metavar='FILE',
        help='the public trace, as a CSV file for `nova-epyc simulate`',
    )
    args = parser.parse_args()
    if args.trace:
        if not args.trace.is_file():
            parser.error(f'there is no file {args.trace}')
        os.environ[report.TRACE] = str(args.trace)
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f'there is no section {min(unknown)!r}')
    # Nova's dependencies warn of their own deprecations as they load.
    os.environ.setdefault('PYTHONWARNINGS', 'ignore')

    missed = []
    for section in args.sections or SECTIONS:
        os.environ['OS_NOVA_DISABLE_EVENTLET_PATCHING'] = str(
            section not in ON_EVENTLET
        ).lower()
        # In a new process, since the seams and Nova's fixtures patch Nova.
        with futures.ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
            tables, seconds = pool.submit(report.run, section).result()
        for table in tables:
            print(table)
            missed += table.missed
            if args.save:
                table.save(FIGURES)
        print(f'{section}: {seconds:.0f} s of CPU\n', flush=True)
    if args.save:
        from benchmarks import plot

        plot.draw(FIGURES / 'loads.csv', FIGURES / 'loads.svg')
        plot.draw_gains(FIGURES / 'defragment.csv', FIGURES / 'defragment.svg')
    for target in missed:
        print(f'MISSED: {target}')
    return bool(missed)


if __name__ == '__main__':
    sys.exit(main())
