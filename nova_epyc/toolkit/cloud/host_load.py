# SPDX-License-Identifier: Apache-2.0
"""What runs in each L3 domain of one host, and how long it waits there."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import prometheus_client

from nova_epyc.core.homes import activity
from nova_epyc.core.homes import crowding
from nova_epyc.core.homes.activity import Activity
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.cloud.domain_xml import Domain

#: libvirt's counters of each domain, by its name.
Statistics = Mapping[str, Mapping[str, Any]]


class GuestLoad(NamedTuple):
    id: str
    #: Whether nova-epyc has pinned the guest's floating threads.
    managed: bool
    vcpus: int
    cpus: Mask
    l3_domains: int
    #: The load and the wait are in CPUs, or None where libvirt does not say.
    load: float | None
    wait: float | None
    name: str | None = None


class DomainLoad(NamedTuple):
    node: int
    ccx: int
    cpus: Mask
    #: The ids of the guests whose vCPUs may run in this L3 domain.
    guests: list[str]
    load: float | None
    wait: float | None


def measure(
    host: model.Host,
    domains: Sequence[Domain],
    earlier: Statistics,
    later: Statistics,
    seconds: float,
) -> tuple[list[DomainLoad], list[GuestLoad]]:
    """Return each L3 domain's and each guest's load between two samples."""
    parts = crowding.shared_domains(host, host.cpus)
    load, wait = crowding.DomainTotals(parts), crowding.DomainTotals(parts)
    guests = []
    for domain in sorted(domains, key=lambda each: each.id):
        samples = earlier.get(domain.name, {}), later.get(domain.name, {})
        for vcpu, cpus in domain.vcpus.items():
            if busy := activity.between(*samples, [vcpu], seconds):
                load.add(cpus & host.cpus, busy.load or 0)
                wait.add(cpus & host.cpus, busy.wait or 0)
        cpus = cpuset.union(domain.vcpus.values()) & host.cpus
        total = activity.between(*samples, domain.vcpus, seconds) or Activity()
        guests.append(
            GuestLoad(
                domain.id,
                domain.marked,
                len(domain.vcpus),
                cpus,
                sum(bool(each.cpus & cpus) for each in host.l3_domains),
                total.load,
                total.wait,
                domain.server_name,
            )
        )

    def of_part(part: crowding.SharedDomain) -> DomainLoad:
        here = [guest for guest in guests if guest.cpus & part.cpus]
        no_load = here and all(guest.load is None for guest in here)
        no_wait = here and all(guest.wait is None for guest in here)
        return DomainLoad(
            part.node,
            host.l3_domains.index(host.l3_of[cpuset.lowest(part.cpus)]),
            part.cpus,
            [guest.id for guest in here],
            None if no_load else load.amounts[part],
            None if no_wait else wait.amounts[part],
        )

    return list(map(of_part, parts)), guests


def metrics(domains: Sequence[DomainLoad], guests: Sequence[GuestLoad]) -> str:
    """Return the loads as text for node_exporter's textfile collector."""
    registry = prometheus_client.CollectorRegistry()

    def gauge(name: str, text: str, *labels: str) -> prometheus_client.Gauge:
        return prometheus_client.Gauge(
            f'nova_epyc_{name}', text, labels, registry=registry
        )

    where = 'node', 'ccx'
    count = gauge('l3_guests', 'Guests that may run in an L3 domain.', *where)
    load = gauge('l3_load_cpus', 'Its busy vCPUs, estimated.', *where)
    wait = gauge('l3_wait_cpus', 'Its waiting vCPUs, estimated.', *where)
    for domain in domains:
        count.labels(domain.node, domain.ccx).set(len(domain.guests))
        for each, value in (load, domain.load), (wait, domain.wait):
            if value is not None:
                each.labels(domain.node, domain.ccx).set(value)
    homes = gauge('homes', 'Guests with a home, by its width.', 'l3_domains')
    for guest in guests:
        if guest.managed:
            homes.labels(guest.l3_domains).inc()
    return prometheus_client.generate_latest(registry).decode()
