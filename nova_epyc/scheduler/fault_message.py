# SPDX-License-Identifier: Apache-2.0
"""Tells a refused tenant what was missing.

A ``Refusal`` describes a host, and is for operators. These fixed texts say
nothing about any host. Nova cuts a fault's message at 255 characters.
"""

from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.scheduler import search

_SUPPORT = 'a host that supports the extra specs of its flavor'
_MISSING = {
    Code.CCDS: 'enough free CCDs (groups of L3 domains)',
    Code.CCXS: 'enough free L3 domains',
    Code.CORES: 'enough free cores',
    Code.CCD_SPANS_NODES: 'a whole CCD on one NUMA node',
    Code.SHARED_CPUS: 'enough shared CPUs beside its dedicated CPUs',
    Code.MEMORY: 'enough free memory, in its page size, on a NUMA node',
    Code.CPUS_AND_MEMORY: 'free CPUs and free memory on the same NUMA node',
    Code.AFFINITY: 'free CPUs near its PCI devices or its networks',
    Code.MAX_FENCED: 'free CPUs that suit the limit on fenced CPUs',
    Code.NODES: 'a host with a NUMA node for each of its NUMA cells',
    Code.THREADS: 'a host whose threads per core suit its CPU topology',
    Code.CPU_MODEL: 'a host that offers its CPU model',
    Code.RUNNING_SHAPE: 'free L3 domains that suit its running CPU topology',
    Code.MACHINE_TYPE: 'a machine type that can address all its vCPUs',
    Code.NOVA_NUMA: 'free CPUs and free memory that suit its NUMA topology',
    Code.NO_MAP: _SUPPORT,
    Code.BAD_MAP: _SUPPORT,
    Code.NO_L3: _SUPPORT,
    Code.NO_DEDICATED_SET: _SUPPORT,
    Code.OLD_RELEASE: _SUPPORT,
}
_UNITS = {Level.CCD: Code.CCDS, Level.CCX: Code.CCXS}


def of(request: Request, failed: search.Try) -> str | None:
    """Return a sentence on why a try failed, or None if others refused it."""
    level = request.spec.level
    cpus = _MISSING[_UNITS.get(level, Code.CORES)] if level else 'free CPUs'
    if failed.lost:
        missing = f'{cpus} that no other server is about to take'
    elif failed.nearest_miss and failed.nearest_miss.code in _MISSING:
        missing = _MISSING[failed.nearest_miss.code]
    elif failed.group_too_large and not failed.placed:
        missing = f'{cpus}, memory and disk for its whole group on one host'
    elif not failed.candidates:
        # Placement does not say which of them was short.
        missing = f'{cpus}, memory and disk on {_SUPPORT}'
    else:
        return None
    return f'The server needs {missing}.'
