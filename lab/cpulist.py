# SPDX-License-Identifier: Apache-2.0
"""The kernel's notation for sets of CPUs: ``0-3,128-131``."""

from collections.abc import Iterable


def parse(text: str) -> frozenset[int]:
    """Return the CPU ids in a text such as ``0-3,8``."""
    cpus: set[int] = set()
    for part in text.split(','):
        first, _, last = part.partition('-')
        cpus.update(range(int(first), int(last or first) + 1))
    return frozenset(cpus)


def unparse(cpus: Iterable[int]) -> str:
    """Format CPU ids as a text such as ``0-3,8``."""
    members = set(cpus)
    firsts = sorted(n for n in members if n - 1 not in members)
    lasts = sorted(n for n in members if n + 1 not in members)
    return ','.join(
        str(first) if first == last else f'{first}-{last}'
        for first, last in zip(firsts, lasts, strict=True)
    )
