# SPDX-License-Identifier: Apache-2.0
"""Compiles the C programs where the command runs, and runs the probe."""

from collections.abc import Iterator
import contextlib
from importlib import resources
import os
import pathlib
import shlex
import subprocess
import tempfile

from nova_epyc import errors

_INCLUDE = '#include "pairs.h"\n'
# The probe stops itself after 45 seconds.
_TIMEOUT = 120


def read(name: str, package: str = __package__) -> str:
    """Return a C file from a package's data."""
    return resources.files(package).joinpath(name).read_text()


def with_header(source: str) -> str:
    """Return C source as one file, with ``pairs.h`` in its place."""
    return source.replace(_INCLUDE, read('pairs.h').partition('\n')[2])


def probe_source() -> str:
    return with_header(read('probe.c'))


@contextlib.contextmanager
def compiled(source: str, *options: str) -> Iterator[pathlib.Path]:
    """Compile C source with ``$CC``, and yield the temporary program."""
    compiler = shlex.split(os.environ.get('CC', '')) or ['cc']
    with tempfile.TemporaryDirectory(prefix='nova-epyc-') as folder:
        path = pathlib.Path(folder, 'program')
        try:
            result = subprocess.run(
                [*compiler, '-O2', *options, '-o', str(path), '-xc', '-'],
                input=source,
                capture_output=True,
                text=True,
                errors='replace',
            )
        except FileNotFoundError:
            raise errors.InputError(
                f'there is no C compiler {compiler[0]!r}; install one with '
                f'`apt install gcc libc6-dev` or `dnf install gcc`, or name '
                f'one in the variable CC'
            ) from None
        if result.returncode:
            raise errors.InputError(
                f'{compiler[0]} failed; it must build for Linux on x86-64, '
                f'and the variable CC can name another compiler: '
                f'{result.stderr.strip()[:300]}'
            )
        yield path


def run(path: pathlib.Path) -> str:
    """Run a compiled program, and return its standard output."""
    try:
        # The probe shows its progress itself, if standard error is a terminal.
        return subprocess.run(
            [path], stdout=subprocess.PIPE, text=True, timeout=_TIMEOUT
        ).stdout
    except PermissionError:
        raise errors.InputError(
            f'programs may not run from {path.parent.parent}; set TMPDIR to '
            f'another directory'
        ) from None
    except subprocess.TimeoutExpired:
        raise errors.InputError(
            f'the probe did not end in {_TIMEOUT} seconds; is a CPU held by a '
            f'real-time task? Leave it out with taskset'
        ) from None
