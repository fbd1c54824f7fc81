# SPDX-License-Identifier: Apache-2.0
"""Writes the script that a guest runs, and reads its answer on the console.

The script needs only a POSIX shell, ``base64`` and ``gzip``, which CirrOS and
cloud-init images have.
"""

import base64
import gzip
import re

from nova_epyc import errors
from nova_epyc.toolkit.measure import ratios
from nova_epyc.toolkit.probe import program

#: Nova's limit for user data, in base64.
MAX_LENGTH = 65535

_STATIC = (
    *('-static', '-nostdlib', '-ffreestanding', '-fno-stack-protector'),
    *('-fno-pie', '-fno-asynchronous-unwind-tables', '-ftree-vectorize', '-s'),
    # Some distributions' compilers assume more than a guest's CPU model has.
    '-march=x86-64',
)
_CONSOLES = '/dev/console /dev/ttyS0'
# The script's own directory is one from which programs may run; /tmp may not
# be. A line goes to each console, because images differ in which is the log.
_PRELUDE = """\
#!/bin/sh
say() {{
    line="nova-epyc-measure: $* :end"
    echo "$line"
    for console in {consoles}; do
        if [ -c "$console" ]; then echo "$line" > "$console"; fi
    done
}}
last_line() {{ grep '[^[:space:]]' "$1" | tail -n 1 | head -c 200; }}
encode() {{ base64 | tr -d '\\n'; }}
fail() {{ say "failed $(echo "$*" | encode)"; exit 1; }}
unpack() {{
    base64 -d | gzip -d > "$1" && chmod +x "$1" || fail "unpacking $1 failed"
}}
folder=$(mktemp -d "$0.XXXXXX") && cd "$folder" || fail "mktemp failed"
"""
_MEASURE = """\
./program > figures 2>&1 ||
    fail "the tests exited with $?: $(last_line figures)"
"""
_WORKLOAD = """\
./workload > output 2> errors < /dev/null ||
    fail "the script exited with $?: $(last_line errors)"
echo "workload=$(last_line output | encode)" >> figures
"""
_REPORT = """\
say "figures $(tr -d '\\n' < figures)"
"""
_THRASH = """\
./program 2>&1 | while read -r line; do
    if [ "$line" = thrashing ]; then say thrashing; fi
    echo "$line" >> figures
done
fail "the neighbour stopped: $(last_line figures)"
"""

_BUILT_IN = [m.name for m in ratios.METRICS if m.name != 'workload']
# Strict, so that a line into which the kernel has written does not match.
_FIGURES = re.compile(
    r'nova-epyc-measure: figures ((?:[a-z0-9_]+=[0-9]+\.[0-9]{3} )+)'
    r'(?:workload=([A-Za-z0-9+/=]*))? :end'
)
_FAILURE = re.compile(r'nova-epyc-measure: failed ([A-Za-z0-9+/=]+) :end')
_THRASHING = 'nova-epyc-measure: thrashing :end'
# Not the digits of a name, such as p99.
_NUMBER = re.compile(
    r'(?<![\w.])-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?'
)


def for_measuring(
    memory_mib: int, seconds: float, workload: str | None = None
) -> str:
    """Return user data, in base64, that measures a guest once.

    :param seconds: The time for each test.
    :param workload: A script to run afterwards, which prints a number.
    """
    parts = [_program(memory_mib, seconds, thrash=False), _MEASURE]
    if workload is not None:
        parts += [_embed('workload', workload.encode()), _WORKLOAD]
    return _script(*parts, _REPORT)


def for_neighbour(memory_mib: int) -> str:
    """Return user data, in base64, that thrashes the caches for ever."""
    return _script(_program(memory_mib, 0, thrash=True), _THRASH)


def _program(memory_mib: int, seconds: float, *, thrash: bool) -> str:
    with program.compiled(
        program.with_header(program.read('guest.c', __package__)),
        *_STATIC,
        f'-DMEMORY_MIB={memory_mib}',
        f'-DTEST_MS={round(1000 * seconds)}',
        f'-DTHRASH={thrash:d}',
    ) as path:
        return _embed('program', path.read_bytes())


def _embed(name: str, content: bytes) -> str:
    packed = base64.encodebytes(gzip.compress(content, mtime=0)).decode()
    return f"unpack {name} << 'END_OF_FILE'\n{packed}END_OF_FILE\n"


def _script(*parts: str) -> str:
    text = ''.join([_PRELUDE.format(consoles=_CONSOLES), *parts])
    encoded = base64.b64encode(text.encode()).decode()
    if len(encoded) > MAX_LENGTH:
        raise errors.InputError(
            f'with the script, the user data has {len(encoded)} bytes, and '
            f'Nova takes {MAX_LENGTH}; put the workload in the image, and '
            f'call it from a short script'
        )
    return encoded


def read_figures(console: str) -> ratios.Figures | None:
    """Return the figures in a console log, or None if it has none yet."""
    _raise_failure(console)
    for match in _FIGURES.finditer(console):
        items = (item.split('=') for item in match[1].split())
        figures = {name: float(value) for name, value in items}
        if figures.keys() == {'emulated', *_BUILT_IN}:
            if match[2] is not None:
                figures['workload'] = _workload_number(_decode(match[2]))
            return figures
    return None


def is_thrashing(console: str) -> bool:
    """Return whether a console log shows that a neighbour is at work."""
    _raise_failure(console)
    return _THRASHING in console


def _raise_failure(console: str) -> None:
    if failure := _FAILURE.search(console):
        raise errors.InputError(f'in the guest, {_decode(failure[1])}')


def _decode(text: str) -> str:
    return base64.b64decode(text).decode(errors='replace').strip()


def _workload_number(line: str) -> float:
    numbers = _NUMBER.findall(line)
    if len(numbers) != 1 or float(numbers[0]) <= 0:
        raise errors.InputError(
            f"the script's last line must hold one number above 0, such as "
            f'1234.5, but is {line!r}'
        )
    return float(numbers[0])
