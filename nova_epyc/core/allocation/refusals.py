# SPDX-License-Identifier: Apache-2.0
"""Why a host cannot take a guest."""

import enum
from typing import NamedTuple


class Code(enum.StrEnum):
    """Why a host is refused. The codes never change."""

    NO_MAP = 'no-host-map'
    BAD_MAP = 'bad-host-map'
    NO_L3 = 'no-l3-information'
    NO_DEDICATED_SET = 'no-cpu-dedicated-set'
    OLD_RELEASE = 'old-release'
    CPU_MODEL = 'cpu-model'
    THREADS = 'threads'
    NODES = 'too-few-nodes'
    CCD_SPANS_NODES = 'ccd-spans-nodes'
    CCDS = 'free-ccds'
    CCXS = 'free-ccxs'
    CORES = 'free-cores'
    SHARED_CPUS = 'shared-cpus'
    MEMORY = 'free-memory'
    CPUS_AND_MEMORY = 'cpus-and-memory-apart'
    AFFINITY = 'pci-or-network-affinity'
    MAX_FENCED = 'max-fenced'
    RUNNING_SHAPE = 'running-shape'
    MACHINE_TYPE = 'machine-type'
    NO_CANDIDATE = 'no-allocation-candidate'
    NOVA_NUMA = 'nova-numa-rules'
    UNAVAILABLE = 'unavailable'
    AGGREGATE = 'aggregate'
    TRAIT = 'trait'
    RESOURCES = 'resources'
    DEVICES = 'free-pci-devices'
    ZONE = 'availability-zone'
    CELL = 'other-cell'
    GROUP = 'server-group'
    SOURCE = 'source-host'
    NOT_LIVE = 'not-live'


class Refusal(NamedTuple):
    code: Code
    #: What was needed, and what there was.
    message: str
    #: The share of the need that was unmet: 0 is a near miss, and 1 a host
    #: that could not serve the guest even if it were empty.
    shortfall: float = 1.0


WRONG_NODES = Refusal(
    Code.AFFINITY,
    'needs the nodes of its PCI devices and networks; it fits only on others',
    0.0,
)
