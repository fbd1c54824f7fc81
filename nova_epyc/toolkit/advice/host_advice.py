# SPDX-License-Identifier: Apache-2.0
"""Suggests a host's nova.conf lines and kernel command line."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.toolkit.advice import novaconf
from nova_epyc.toolkit.advice import reservation
from nova_epyc.toolkit.advice import roles
from nova_epyc.toolkit.advice.roles import Role


class Purpose(NamedTuple):
    """The guests and features that the operator wants a host to serve."""

    role: Role = Role.PINNED
    #: The number of 1 GiB pages on the host, or None to follow the role.
    huge_pages: int | None = None
    #: False leaves out the settings that only an AMD host has.
    amd: bool = True
    sev: bool = True
    passthrough: bool = False
    realtime: bool = False
    #: The 1 GiB pages of OVS-DPDK, on each node where it polls.
    dpdk_pages: int = 0


class Setting(NamedTuple):
    section: str
    name: str
    value: str


class Advice(NamedTuple):
    nova_conf: list[Setting]
    kernel: list[str]
    #: The 1 GiB pages of each node with memory.
    pages: Mapping[int, int]


def advise(
    host: model.Host, cpus: reservation.Cpus, purpose: Purpose
) -> Advice:
    if purpose.realtime and not cpus.dedicated:
        raise errors.InputError(
            'realtime guests need dedicated CPUs, and a shared host has none'
        )
    dpdk = _dpdk_pages(host, cpus, purpose.dpdk_pages)
    pages = _pages(host, cpus, purpose, dpdk)
    driver = [Setting('DEFAULT', 'compute_driver', novaconf.DRIVER)]
    return Advice(
        [*(driver if purpose.amd else ()), *_options(host, cpus, pages, dpdk)],
        list(_kernel(host, cpus, purpose, pages)),
        pages,
    )


def _dpdk_pages(
    host: model.Host, cpus: reservation.Cpus, each: int
) -> Mapping[int, int]:
    nodes = [n for n in host.nodes if each and n.cpus and n.memory_kib]
    polling = [node for node in nodes if node.cpus & cpus.taken]
    return {node.id: each for node in polling or nodes}


def _pages(
    host: model.Host,
    cpus: reservation.Cpus,
    purpose: Purpose,
    dpdk: Mapping[int, int],
) -> Mapping[int, int]:
    if purpose.huge_pages is None:
        most = reservation.huge_pages(host)
        guests = roles.huge_pages(
            host, purpose.role, cpus.dedicated, cpus.shared
        )
        pages: Mapping[int, int] = {
            node: min(count + dpdk.get(node, 0), most[node])
            for node, count in guests.items()
        }
    else:
        near = cpus.dedicated | cpus.taken if purpose.role is Role.MIXED else 0
        pages = reservation.huge_pages(host, purpose.huge_pages, near)
    for node, count in dpdk.items():
        if count > pages[node]:
            raise errors.InputError(
                f'DPDK needs {count} huge pages on node {node}, which would '
                f'have {pages[node]}'
            )
    memory_mib = reservation.memory_near_cpus_mib(host)
    count = sum(pages.values())
    limit = (memory_mib - round(memory_mib * reservation.LEAST_KEPT)) // 1024
    if count > limit:
        raise errors.InputError(
            f'{count} huge pages of 1 GiB leave the host under '
            f'{reservation.LEAST_KEPT:.0%} of its memory; at most {limit} fit'
        )
    return pages


def _options(
    host: model.Host,
    cpus: reservation.Cpus,
    pages: Mapping[int, int],
    dpdk: Mapping[int, int],
) -> Iterator[Setting]:
    if memory_mib := reservation.memory_mib(host):
        rest = memory_mib - sum(pages.values()) * 1024
        kept_mib = min(rest, int(memory_mib * reservation.MOST_KEPT))
        # Placement knows nothing of reserved_huge_pages.
        kept_mib += sum(dpdk.values()) * 1024
        yield Setting('DEFAULT', 'reserved_host_memory_mb', str(kept_mib))
    for node, count in dpdk.items():
        value = f'node:{node},size:1GB,count:{count}'
        yield Setting('DEFAULT', 'reserved_huge_pages', value)
    if cpus.dedicated:
        yield Setting('DEFAULT', 'ram_allocation_ratio', '1.0')
        dedicated = cpuset.to_text(cpus.dedicated)
        yield Setting('compute', 'cpu_dedicated_set', dedicated)
    yield Setting('compute', 'cpu_shared_set', cpuset.to_text(cpus.shared))
    if host.ccd_source is model.CcdSource.OVERRIDE:
        each = len(host.l3_domains) // len(host.ccds)
        yield Setting('epyc', 'ccx_per_ccd', str(each))


def _kernel(
    host: model.Host,
    cpus: reservation.Cpus,
    purpose: Purpose,
    pages: Mapping[int, int],
) -> Iterator[str]:
    if count := sum(pages.values()):
        yield from huge_page_arguments(pages)
        # Guests without static pages rely on transparent ones.
        if purpose.role is Role.PINNED or reservation.mostly_huge(
            host, count * 1024
        ):
            yield 'transparent_hugepage=never'
    if cpus.dedicated:
        yield 'numa_balancing=disable'
    if purpose.amd:
        yield 'processor.max_cstate=2'
    yield 'cpufreq.default_governor=performance'
    if cpus.dedicated or cpus.taken:
        yield f'irqaffinity={cpuset.to_text(cpus.kept | cpus.shared)}'
    isolated = cpus.dedicated if purpose.realtime else 0
    if purpose.realtime or purpose.dpdk_pages:
        isolated |= cpus.taken
    if isolated:
        listed = cpuset.to_text(isolated)
        yield f'isolcpus=managed_irq,domain,{listed}'
        yield from (f'nohz_full={listed}', f'rcu_nocbs={listed}')
    if purpose.passthrough or purpose.dpdk_pages:
        yield 'iommu=pt'
    if purpose.amd:
        yield 'kvm_amd.npt=1'
    if purpose.sev:
        yield 'kvm_amd.sev=1'


def huge_page_arguments(pages: Mapping[int, int]) -> list[str]:
    count = f'hugepages={_page_counts(pages)}'
    return ['default_hugepagesz=1G', 'hugepagesz=1G', count]


def _page_counts(pages: Mapping[int, int]) -> str:
    """Return the value of ``hugepages=``: a total, or counts by node.

    The kernel spreads a total evenly. Counts by node need Linux 5.16.
    """
    counts = list(pages.values())
    if counts == sorted(counts, reverse=True) and counts[0] - counts[-1] <= 1:
        return str(sum(counts))
    return ','.join(f'{node}:{count}' for node, count in pages.items())
