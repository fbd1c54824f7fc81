# SPDX-License-Identifier: Apache-2.0
"""Parse ``[epyc] hosts`` into the L3 domains that a guest could own."""

from collections.abc import Iterable
import re

#: The name that stands for every host without a line of its own.
DEFAULT = 'default'

#: The CPUs of each of a host's L3 domains.
Domains = list[frozenset[int]]

_RANGE = re.compile(r'(\^?)([0-9]{1,5})(?:-([0-9]{1,5}))?')


def parse(lines: Iterable[str]) -> dict[str, Domains]:
    """Return, by host, the L3 domains whose CPUs are all dedicated.

    :raises ValueError: if a line is malformed.
    """
    hosts = {}
    for line in lines:
        try:
            name, dedicated, first, *others = line.split()
            allowed = _cpus(dedicated)
            domains = [_cpus(each) for each in (first, *others)]
        except ValueError:
            raise ValueError(
                '[epyc] hosts must be a name, the dedicated CPUs and the '
                f'CPUs of each L3 domain, as in "a 2-3 0-1 2-3", not {line!r}'
            ) from None
        hosts[name] = [domain for domain in domains if domain <= allowed]
    return hosts


def _cpus(text: str) -> frozenset[int]:
    """Return the CPU ids in a set from nova.conf, such as ``0-7,^2``."""
    included: set[int] = set()
    excluded: set[int] = set()
    for part in text.split(','):
        match = _RANGE.fullmatch(part)
        if not match or int(match[3] or match[2]) < int(match[2]):
            raise ValueError(part)
        cpus = range(int(match[2]), int(match[3] or match[2]) + 1)
        (excluded if match[1] else included).update(cpus)
    return frozenset(included - excluded)
