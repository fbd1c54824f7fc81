# SPDX-License-Identifier: Apache-2.0
"""What the allocator answers: a placement, or a refusal."""

from collections.abc import Mapping
import enum
from typing import NamedTuple

from nova_epyc.allocation.vocabulary import Level
from nova_epyc.topology import cpuset
from nova_epyc.topology.cpuset import Mask


class CellPlacement(NamedTuple):
    node: int
    #: The host CPU of each pinned vCPU.
    pins: Mapping[int, int]
    #: The rest of what the cell owns; Nova's ``cpuset_reserved``.
    fence: Mask = 0
    #: In KiB, or None where the flavor names no page size.
    page_size: int | None = None

    @property
    def owned(self) -> Mask:
        return cpuset.of(self.pins.values()) | self.fence


class Placement(NamedTuple):
    cells: tuple[CellPlacement, ...]
    #: What it owns. Under ``auto``, the rung that it reached.
    level: Level
    #: How many L3 domains its vCPUs are in.
    span: int
    #: How many CPUs it leaves idle. An emulator thread's CPU is not idle.
    fenced: int
    #: Its pins and its fences.
    owned: Mask


class Code(enum.StrEnum):
    """Why a host is refused. These never change."""

    NO_MAP = 'no-host-map'
    BAD_MAP = 'bad-host-map'
    NO_L3 = 'no-l3-information'
    NO_DEDICATED_SET = 'no-cpu-dedicated-set'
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


class Refusal(NamedTuple):
    code: Code
    #: What was needed, and what there was.
    message: str
    #: The share of the need that was unmet: 0 is a near miss, and 1 a host
    #: that could not serve the guest even if it were empty.
    shortfall: float = 1.0
