# SPDX-License-Identifier: Apache-2.0
"""Writes a cloud's metrics for node_exporter's textfile collector."""

import collections
from collections.abc import Mapping
import contextlib
import datetime

import prometheus_client

from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.toolkit.cloud import alignment
from nova_epyc.toolkit.cloud import audit
from nova_epyc.toolkit.cloud import capacity
from nova_epyc.toolkit.cloud import inventory


def render(
    cloud: inventory.CloudSnapshot,
    hosts: Mapping[str, capacity.Usage],
    projects: Mapping[str, capacity.Usage],
) -> str:
    """Return the metrics of a cloud, its hosts and its projects as text."""
    # The cloud's totals are left out, because sum() would count them twice.
    registry = prometheus_client.CollectorRegistry()

    def gauge(name: str, text: str, *labels: str) -> prometheus_client.Gauge:
        return prometheus_client.Gauge(
            f'nova_epyc_{name}', text, labels, registry=registry
        )

    cpus = gauge('host_cpus', 'Dedicated CPUs, by state.', 'host', 'state')
    free = gauge('host_free_units', 'Whole free units.', 'host', 'unit')
    pages = gauge(
        'host_free_huge_pages', 'Free huge pages.', 'host', 'size_bytes'
    )
    fits = gauge(
        'host_flavor_fits', 'More guests that would boot.', 'host', 'flavor'
    )
    shared = gauge('host_shared_cpus', 'CPUs in cpu_shared_set.', 'host')
    floating = gauge('host_shared_vcpus', 'vCPUs on shared CPUs.', 'host')
    ratio = gauge('host_overcommit', 'vCPUs for each shared CPU.', 'host')
    for host, usage in hosts.items():
        shared.labels(host).set(usage.shared_cpus)
        floating.labels(host).set(usage.shared_vcpus)
        if usage.overcommit is not None:
            ratio.labels(host).set(usage.overcommit)
        for state in ('pinned', 'fenced', 'free'):
            cpus.labels(host, state).set(getattr(usage, state))
        if not usage.unknown_hosts:
            cpus.labels(host, 'stranded').set(usage.stranded)
            free.labels(host, 'ccd').set(usage.free_ccds)
            free.labels(host, 'ccx').set(usage.free_ccxs)
        for size_kib, count in usage.free_pages.items():
            pages.labels(host, size_kib * 1024).set(count)
        for flavor, count in usage.fits.items():
            fits.labels(host, flavor).set(count)

    held = gauge('project_cpus', 'CPUs held, by state.', 'project', 'state')
    for project, usage in projects.items():
        held.labels(project, 'pinned').set(usage.pinned)
        held.labels(project, 'fenced').set(usage.fenced)

    auto = gauge(
        'host_auto_guests', 'Guests with hw:l3_pinning=auto.', 'host', 'state'
    )
    for name, compute in cloud.by_name.items():
        if compute.caches_unknown:
            continue
        count = sum(g.flavor.spec.level is Level.AUTO for g in compute.guests)
        misaligned = len(alignment.misaligned(compute))
        auto.labels(name, 'aligned').set(count - misaligned)
        auto.labels(name, 'misaligned').set(misaligned)

    findings = gauge('audit_findings', 'What audit finds.', 'code')
    codes = collections.Counter(each.code for each in audit.of_records(cloud))
    for code in audit.FindingCode:
        findings.labels(code).set(codes[code])
    gauge('unreachable_cells', 'Cells whose hosts are missing.').set(
        len(cloud.unreachable_cells)
    )
    # Only a snapshot that nova-epyc did not take can lack the time.
    with contextlib.suppress(ValueError):
        taken = datetime.datetime.fromisoformat(cloud.taken_at).timestamp()
        gauge('read_timestamp_seconds', 'When the cloud was read.').set(taken)
    return prometheus_client.generate_latest(registry).decode()
