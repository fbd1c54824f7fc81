# SPDX-License-Identifier: Apache-2.0
"""The three-host packing target, through Nova's REST API.

Guests are judged by the XML that libvirt was given.
"""

from nova_epyc.toolkit.simulation import outcomes
from nova_epyc.toolkit.simulation import schedulers

from nova_epyc.testing import cloud  # isort: skip

from collections.abc import Sequence
import logging
import math

from lxml import etree

from benchmarks import packing
from benchmarks import report
from benchmarks import workloads
from nova_epyc.testing import machine
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import replay
from nova_epyc.toolkit.simulation import traces

LOAD = 85
#: The arrivals after the warm-up, whose second half is counted here too.
REQUESTS = 100


def _trace() -> list[traces.Event]:
    """Make a trace that counts every arrival once the hosts have filled."""
    hosts, mix = workloads.FLEETS['Mixed'], workloads.mix(workloads.WIDE)
    events, full = [], False
    for event in traces.at_load(hosts, mix, LOAD, REQUESTS, seed=1):
        if isinstance(event, traces.Arrival):
            event = event._replace(counted=full)
        else:
            full = True
        events.append(event)
    return events


def _aligned(cloud: cloud.Cloud, server: cloud.Json) -> bool:
    host = cloud.hypervisors[server['OS-EXT-SRV-ATTR:host']].machine.host
    pins = etree.XML(cloud.xml(server)).findall('cputune/vcpupin')
    assert len(pins) == server['flavor']['vcpus']
    spanned = {host.l3_of[int(pin.attrib['cpuset'])] for pin in pins}
    size = host.l3_domains[0].cpus.bit_count()
    return len(spanned) == math.ceil(len(pins) / size)


def _boot_all(events: Sequence[traces.Event]) -> outcomes.RequestCounts:
    counts, flavors = outcomes.RequestCounts(), {}
    servers: dict[int, cloud.Json] = {}
    with cloud.Cloud.running() as running:
        for part, options in workloads.PARTS.items():
            running.add_host(f'host-{part}', machine.named(part, **options))
        for event in events:
            if isinstance(event, traces.Departure):
                running.delete(servers.pop(event.guest))
                continue
            flavor = event.flavor
            if flavor not in flavors:
                flavors[flavor] = running.flavor(
                    flavor.vcpus, flavor.extra_specs, flavor.memory_mib
                )
            server = servers[event.guest] = running.boot(flavors[flavor])
            if event.counted:
                booted = server['status'] == 'ACTIVE'
                counts.requests += 1
                counts.refused += not booted
                counts.aligned += booted and _aligned(running, server)
    return counts


def run() -> list[report.Table]:
    logging.disable(logging.INFO)
    table = report.Table(
        'rest', ('Through', 'Requests', 'Aligned (refused)', 'Target')
    )
    events = _trace()
    hosts = fleet.copies(workloads.FLEETS['Mixed'], 3)
    for name, counts in (
        (
            'The simulator',
            replay.Replay(hosts, schedulers.Epyc).play(events).total(),
        ),
        ('The REST API', _boot_all(events)),
    ):
        table.add(
            name,
            counts.requests,
            packing.shares(counts),
            table.verdict(
                counts.aligned >= 0.98 * counts.requests, f'98% through {name}'
            ),
        )
    return [table]
