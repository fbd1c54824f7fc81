# SPDX-License-Identifier: Apache-2.0
"""Run several commands of one program: ``python -m lab.manage NAME LINE...``.

Importing is most of what nova-manage and its like do. So the program is
imported once, and each command runs in a fork.
"""

from importlib import metadata
import multiprocessing
import shlex
import sys


def _main(program: str, *lines: str) -> None:
    [script] = metadata.entry_points(group='console_scripts', name=program)
    main = script.load()
    for line in lines:
        sys.argv[:] = [program, *shlex.split(line)]
        child = multiprocessing.get_context('fork').Process(
            target=lambda: sys.exit(main())
        )
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f'{program} {line} exited with {child.exitcode}')


if __name__ == '__main__':
    _main(*sys.argv[1:])
