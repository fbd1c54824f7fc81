# SPDX-License-Identifier: Apache-2.0
"""Alignment against load, for the plot."""

from benchmarks import packing
from benchmarks import report
from benchmarks import workloads
from nova_epyc.toolkit.simulation import fleet

LOADS = (50, 70, 80, 85, 90, 95, 98)


def run() -> list[report.Table]:
    table = report.Table('loads', ('Load', *packing.POLICIES))
    hosts = fleet.copies(workloads.FLEETS['Mixed'], 20)
    mix = workloads.mix(workloads.WIDE)
    for load in LOADS:
        counts = (
            packing.play(hosts, policy, mix, load, packing.SEEDS[:1]).total()
            for policy in packing.POLICIES.values()
        )
        table.add(
            f'{load}%',
            *(report.percent(t.aligned, t.requests) for t in counts),
        )
    return [table]
