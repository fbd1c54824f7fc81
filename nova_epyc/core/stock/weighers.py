# SPDX-License-Identifier: Apache-2.0
"""A model of Nova's default weighers, for simulated hosts.

Nova's own take a millisecond for every few hosts. Tests hold the two equal.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nova_epyc.core.flavor import needs
from nova_epyc.core.stock.placement import ProviderTree


class FreeResources(NamedTuple):
    """What the CPU, disk and RAM weighers read of a host."""

    vcpus: int
    disk_gib: int
    memory_mib: int


def free_resources(provider_tree: ProviderTree) -> FreeResources:
    # Nova counts pinned vCPUs as used, but only shared CPUs in the total.
    pinned = provider_tree.capacity(needs.PCPU) - provider_tree.free(
        needs.PCPU
    )
    return FreeResources(
        max(provider_tree.free(needs.VCPU) - pinned, 0),
        max(provider_tree.free(needs.DISK), 0),
        max(provider_tree.free(needs.MEMORY), 0),
    )


def weights(
    some: Sequence[FreeResources], among: Sequence[FreeResources]
) -> list[float]:
    """Return the total weight of each of some hosts.

    :param among: Every host that passed the filters; they set the scale.
    """
    vcpus, disk, memory = (max(each) or 1 for each in zip(*among, strict=True))
    return [v / vcpus + d / disk + m / memory for v, d, m in some]
