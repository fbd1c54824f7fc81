# SPDX-License-Identifier: Apache-2.0
"""Sets of CPUs as integers: bit *n* is CPU *n*."""

from collections.abc import Iterable
import functools
import operator
import re

from nova_epyc import errors

Mask = int

MAX_CPUS = 16384

_ITEM = re.compile(r'(\^?)\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?')
_WORD = re.compile(r'(?:0x)?([0-9a-fA-F]{0,8})')
_ONE = ord('1')
_MAX_TEXT = 8 * MAX_CPUS
_TOO_LONG = f'a list of CPUs is longer than the limit of {MAX_CPUS} needs'


def of(cpus: Iterable[int]) -> Mask:
    mask = 0
    for cpu in cpus:
        mask |= 1 << cpu
    return mask


def of_many(groups: Iterable[Iterable[int]], within: Mask) -> Mask:
    """Return the mask of the CPUs that are in any group and in ``within``.

    For hundreds of CPUs this is faster than ``of``.
    """
    digits = bytearray(b'0' * MAX_CPUS)
    for group in groups:
        for cpu in group:
            digits[cpu] = _ONE
    return int(digits[within.bit_length() :: -1], 2) & within


def union(masks: Iterable[Mask]) -> Mask:
    return functools.reduce(operator.or_, masks, 0)


def lowest(mask: Mask) -> int:
    return (mask & -mask).bit_length() - 1


def members(mask: Mask) -> list[int]:
    """Return the CPUs of a mask, in ascending order."""
    cpus = []
    while mask:
        bit = mask & -mask
        cpus.append(bit.bit_length() - 1)
        mask ^= bit
    return cpus


def check_cpu(cpu: int) -> int:
    """Return a CPU number, or raise TopologyError if it is out of range."""
    if not 0 <= cpu < MAX_CPUS:
        raise errors.TopologyError(
            f'CPU {cpu} is outside the limit of 0-{MAX_CPUS - 1}'
        )
    return cpu


def parse(text: str) -> Mask:
    """Read a cpulist such as ``0-3,8``, with Nova's ``^2`` exclusions."""
    if len(text) > _MAX_TEXT:
        raise errors.TopologyError(_TOO_LONG)
    included = excluded = 0
    for item in filter(None, map(str.strip, text.split(','))):
        match = _ITEM.fullmatch(item)
        if not match:
            raise errors.TopologyError(
                f'{item[:40]!r} is not a CPU or a range of CPUs'
            )
        first = check_cpu(int(match[2]))
        last = check_cpu(int(match[3] or first))
        if last < first:
            raise errors.TopologyError(f'CPU range {item!r} runs backwards')
        span = (2 << last) - (1 << first)
        if match[1]:
            excluded |= span
        else:
            included |= span
    return included & ~excluded


def from_hex(text: str) -> Mask:
    """Read a mask of comma-separated 32-bit words, highest first."""
    # A kernel pads its masks to the most CPUs that it was built for.
    if len(text) > _MAX_TEXT:
        raise errors.TopologyError(_TOO_LONG)
    mask = 0
    for word in text.split(','):
        match = _WORD.fullmatch(word)
        if not match:
            raise errors.TopologyError(f'{text[:40]!r} is not a CPU mask')
        # hwloc leaves a zero word empty.
        mask = mask << 32 | int(match[1] or '0', 16)
        if mask.bit_length() > MAX_CPUS:
            check_cpu(mask.bit_length() - 1)
    return mask


def runs(mask: Mask) -> list[tuple[int, int]]:
    """Return the first and last CPU of each unbroken range of a mask."""
    firsts = members(mask & ~(mask << 1))
    lasts = members(mask & ~(mask >> 1))
    return list(zip(firsts, lasts, strict=True))


def to_text(mask: Mask) -> str:
    """Return a mask as a cpulist, in the kernel's form."""
    return ','.join(
        str(first) if first == last else f'{first}-{last}'
        for first, last in runs(mask)
    )
