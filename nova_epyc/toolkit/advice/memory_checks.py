# SPDX-License-Identifier: Apache-2.0
"""Checks how a host divides its memory with its guests."""

import re

from nova_epyc.toolkit.advice import host_advice
from nova_epyc.toolkit.advice import reservation
from nova_epyc.toolkit.advice import roles
from nova_epyc.toolkit.advice.findings import NO_CONF
from nova_epyc.toolkit.advice.findings import HostFacts
from nova_epyc.toolkit.advice.findings import Result
from nova_epyc.toolkit.advice.findings import info
from nova_epyc.toolkit.advice.findings import ok
from nova_epyc.toolkit.advice.findings import unknown
from nova_epyc.toolkit.advice.findings import warning
from nova_epyc.toolkit.advice.roles import Role

_THP = 'sys/kernel/mm/transparent_hugepage'
_GIB = reservation.GIB_IN_KIB


def kept_memory(facts: HostFacts) -> Result:
    conf, total = facts.conf, reservation.memory_mib(facts.host)
    if not total:
        return unknown("the host's memory")
    if conf is None:
        return NO_CONF
    # What DPDK takes is not there for the host.
    dpdk = sum(kib * n for (_, kib), n in conf.reserved_pages.items()) // 1024
    small = total - sum(facts.huge_kib.values()) // 1024
    # Both options hold back the same small pages, so they do not add up.
    by_pages = sum(conf.reserved_small_kib.values()) // 1024
    kept = min(max(conf.reserved_memory_mib - dpdk, by_pages), small)
    least = round(total * reservation.LEAST_KEPT)
    most = round(total * reservation.MOST_KEPT)
    detail = f'the host keeps {kept} MiB, {kept / total:.1%} of its memory'
    wanted = f'between {least + dpdk} and {most + dpdk}'
    if small < least:
        limit = (total - least) // 1024
        return warning(
            detail, f'allocate fewer huge pages: at most {limit} GiB'
        )
    if kept < least:
        return warning(detail, f'set reserved_host_memory_mb {wanted}')
    if kept > most:
        return info(detail, f'{wanted} MiB is usually enough')
    return ok(detail)


def _pool(facts: HostFacts, node: int, size_kib: int) -> int:
    pools = (p for n in facts.host.nodes if n.id == node for p in n.pages)
    return sum(pool.total for pool in pools if pool.size_kib == size_kib)


def _small_kib(facts: HostFacts, node_id: int) -> int:
    """Return the KiB of a node's memory that is not in huge pages."""
    if not (node := facts.host.node_by_id.get(node_id)):
        return 0
    huge = (p.size_kib * p.total for p in node.pages if p.size_kib >= 2048)
    return node.memory_kib - sum(huge)


def huge_pages(facts: HostFacts) -> Result:
    host, conf, role = facts.host, facts.conf, facts.role
    if not any(node.pages and node.memory_kib for node in host.nodes):
        return unknown("the host's pages")
    for (node, kib), count in conf.reserved_pages.items() if conf else ():
        if count > (has := _pool(facts, node, kib)):
            return warning(
                f'reserved_huge_pages takes {count} pages of {kib} KiB from '
                f'node {node}, which has {has}',
                'allocate those pages at boot, or reserve fewer',
            )
    for node, kib in conf.reserved_small_kib.items() if conf else ():
        if kib > (has := _small_kib(facts, node)):
            return warning(
                f'reserved_huge_pages takes {kib >> 10} MiB of small pages '
                f'from node {node}, which has {has >> 10} MiB',
                'reserve fewer',
            )
    pages = facts.huge_kib.get(_GIB, 0) // _GIB
    if role is Role.SHARED:
        return ok(f'{pages} pages of 1 GiB; shared guests need none')

    dedicated = facts.dedicated or host.cpus
    advised = roles.huge_pages(host, role, dedicated, facts.shared)
    fix = f'boot with {" ".join(host_advice.huge_page_arguments(advised))}'
    arguments = facts.kernel_arguments
    if not pages:
        if 'hugepagesz=1G' in (arguments or ()):
            return warning('the kernel allocated no 1 GiB pages', fix)
        if _thp_mode(facts) == 'never' and not facts.huge_kib:
            return warning('guests have no huge pages of any kind', fix)
        return info('there are no 1 GiB pages', f'for pinned guests, {fix}')
    # A node whose CPUs are all offline seems to have none.
    for each in () if host.offline else host.nodes:
        if not each.cpus and (count := _pool(facts, each.id, _GIB)):
            return warning(
                f'no guest can use the {count} pages of 1 GiB on node '
                f'{each.id}, which has no CPUs',
                fix,
            )
    nodes = [n.id for n in host.nodes if n.cpus & dedicated and n.memory_kib]
    bare = [node for node in nodes if not _pool(facts, node, _GIB)]
    if bare and pages >= sum(bool(n.memory_kib) for n in host.nodes):
        return warning(f'node {bare[0]} has no 1 GiB pages', fix)
    if arguments is None:
        return unknown(f'whether its {pages} pages of 1 GiB come at boot')
    if not any(each.startswith('hugepages=') for each in arguments):
        return warning(
            f'its {pages} pages of 1 GiB were allocated after boot, which '
            f'fails once memory is fragmented',
            fix,
        )
    return ok(f'{pages} pages of 1 GiB, from the kernel command line')


def _thp_mode(facts: HostFacts) -> str | None:
    mode = re.search(r'\[(\w+)\]', facts.read(f'{_THP}/enabled') or '')
    return mode[1] if mode else None


def transparent_huge_pages(facts: HostFacts) -> Result:
    mode = _thp_mode(facts)
    if not mode:
        return unknown(f'/{_THP}/enabled')
    huge_mib = sum(facts.huge_kib.values()) // 1024
    static = reservation.mostly_huge(facts.host, huge_mib)
    if mode == 'never':
        if static or facts.role is Role.PINNED:
            return ok('never')
        return info(
            'never, so shared guests run on small pages',
            'boot with transparent_hugepage=always',
        )
    if static:
        return warning(
            f'{mode}, though guests have static pages',
            'boot with transparent_hugepage=never',
        )
    path = f'{_THP}/khugepaged/scan_sleep_millisecs'
    sleep = facts.read(path) or ''
    if sleep.isdecimal() and len(sleep) < 19 and int(sleep) <= 100:
        return ok(f'{mode}, with a scan every {sleep} ms')
    return info(
        f'{mode}, for guests without static pages',
        f'if guests rely on it, try writing 100 to /{path}',
    )


def memory_overcommit(facts: HostFacts) -> Result:
    if facts.conf is None:
        return NO_CONF
    ratio, fix = facts.conf.ram_ratio, 'set ram_allocation_ratio = 1.0'
    shared = facts.role is Role.SHARED
    if ratio is None:
        if shared:
            return info('nova.conf leaves the ratio to Placement')
        return unknown('the ratio, which nova.conf leaves to Placement', fix)
    detail = f'the RAM allocation ratio is {ratio:g}'
    if ratio <= 1:
        return ok(detail)
    return info(detail) if shared else warning(detail, fix)
