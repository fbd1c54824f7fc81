# SPDX-License-Identifier: Apache-2.0
"""Turns a request into what each of its cells demands of a kind of host."""

import bisect
from collections.abc import Mapping, Sequence
import dataclasses
import itertools
import math

from nova_epyc.core.allocation import selection
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.request import divisors
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.guest import shapes
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model

_AUTO = Level.CCD, Level.CCX, Level.CORE


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Attempt:
    """One level to try, with what each cell then needs."""

    level: Level
    demands: tuple[selection.Demand, ...]
    dies: Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Plan:
    """The attempts for a request on a kind of host, whatever is free."""

    request: Request
    host: model.Host
    per_core: int
    attempts: Sequence[Attempt]
    #: The L3 domains that the guest would span on an idle host.
    fewest_domains: int


def make(
    host_map: hostmap.HostMap,
    selectors: Mapping[int, selection.Selector],
    request: Request,
) -> Plan | Refusal:
    """Plan an L3-pinned guest for a kind of host that offers L3 domains."""
    host, level = host_map.host, request.spec.level
    assert host is not None and level is not None
    threads = _threads(request, host.threads_per_core)
    if isinstance(threads, Refusal):
        return threads
    die = _running_die(request)
    if isinstance(die, Refusal):
        return die
    per_core = request.vcpus_per_core(host.threads_per_core)
    most = (host_map.max_die_cores or math.inf) * per_core
    dies = [die] if die else _die_sizes(request, threads, most)

    kinds = {each.units.layout: each for each in selectors.values()}

    def could_fill(demand: selection.Demand) -> bool:
        return any(each.select(host.cpus, demand) for each in kinds.values())

    attempts = []
    for each in _AUTO if level is Level.AUTO else (level,):
        demands = _demands(request, each, per_core, die or 1)
        # Most guests fill no unit exactly, even on an empty host.
        if all(could_fill(demand) for demand in set(demands) if demand.exact):
            attempts.append(
                Attempt(each, demands, dies if each.owns_l3 else [1])
            )
    return Plan(
        request, host, per_core, attempts, fewest_domains(host, request)
    )


def fewest_domains(host: model.Host, request: Request) -> int:
    """Count the L3 domains that a guest's vCPUs span on an idle host."""
    if request.spec.domains:
        return request.spec.domains
    per_core = request.vcpus_per_core(host.threads_per_core)
    sizes = (
        domain.cpus.bit_count() // host.threads_per_core * per_core
        for domain in host.l3_domains
    )
    held = [0, *itertools.accumulate(sorted(sizes, reverse=True))]
    return sum(
        bisect.bisect_left(held, cell.pinned.bit_count())
        for cell in request.cells
    )


def _threads(request: Request, have: int) -> int | Refusal:
    """Return the threads per core that the guest will be shown."""
    if refusal := _against_thread_policy(request, have):
        return refusal
    most = math.gcd(have, request.most_threads)
    if request.running:
        return _running_threads(request.running.threads, most)
    if shape := shapes.choose(request, most, most):
        return shape.threads
    return Refusal(
        Code.THREADS,
        f'needs more threads per core for its hw:cpu_threads, hw:cpu_cores '
        f'or hw:cpu_sockets keys; this host has {have}',
    )


def _against_thread_policy(request: Request, have: int) -> Refusal | None:
    policy, has_smt = request.numa.thread_policy, have > 1
    if policy != ('isolate' if has_smt else 'require'):
        return None
    return Refusal(
        Code.THREADS,
        f'needs a host {"without" if has_smt else "with"} SMT for '
        f'hw:cpu_thread_policy={policy}',
    )


def _running_threads(shown: int, most: int) -> int | Refusal:
    if most % shown == 0:
        return shown
    return Refusal(
        Code.RUNNING_SHAPE,
        f'needs {shown} threads per core for its running shape; this host '
        f'can give it {most}',
    )


def _running_die(request: Request) -> int | Refusal | None:
    """Return the die size, in vCPUs, that a live migration must keep."""
    running = request.running
    if not running or not request.shows_l3 or request.spec.level is Level.AUTO:
        return None
    die = running.cores_per_die * running.threads
    if math.gcd(request.cell_size, request.share) % die == 0:
        return die
    return Refusal(
        Code.RUNNING_SHAPE,
        f'needs dies that lie in one cell and one L3 domain; its running '
        f'ones have {die} vCPUs, so it must move cold',
    )


def _demands(
    request: Request, level: Level, per_core: int, die: int
) -> tuple[selection.Demand, ...]:
    if level is Level.THREAD:
        return _thread_demands(request, per_core)
    demands = []
    for number, cell in enumerate(request.cells):
        vcpus = cell.pinned.bit_count()
        cores = _vcpu_cores(vcpus, request.share, per_core)
        if number == 0 and _emulator_takes_core(
            request, cores * per_core - vcpus
        ):
            cores += 1
        if die == 1 and not request.share:
            # Only cores matter then, and cells that ask alike share a search.
            vcpus = cores * per_core
        demands.append(
            selection.Demand(
                level=level,
                vcpus=vcpus,
                per_core=per_core,
                cores=cores,
                die=die,
                share=request.share,
                exact=request.spec.level is Level.AUTO and level.owns_l3,
                limits_fence=request.spec.max_fenced is not None,
            )
        )
    return tuple(demands)


def _thread_demands(
    request: Request, threads: int
) -> tuple[selection.Demand, ...]:
    demands = []
    for number, cell in enumerate(request.cells):
        emulator = number == 0 and request.numa.isolate_emulator
        apart = emulator and request.emulator_needs_core and threads > 1
        cpus = cell.pinned.bit_count() + emulator
        cores, lone = divmod(cpus - apart, threads)
        demands.append(
            selection.Demand(Level.THREAD, cpus, threads, cores, lone + apart)
        )
    return tuple(demands)


def _vcpu_cores(vcpus: int, share: int, per_core: int) -> int:
    """Count the cores that hold a cell's vCPUs."""
    if not share:
        return selection.cores_for(vcpus, per_core)
    # No core serves two of the L3 domains that hw:l3_domains asks for.
    return vcpus // share * selection.cores_for(share, per_core)


def _emulator_takes_core(request: Request, spare_threads: int) -> bool:
    return request.numa.isolate_emulator and (
        request.emulator_needs_core or not spare_threads
    )


def _die_sizes(request: Request, threads: int, most_vcpus: float) -> list[int]:
    """Return the die sizes that divide every cell, largest first."""
    run = math.gcd(*(cell.pinned.bit_count() for cell in request.cells))
    return [
        size
        for size in divisors(run)
        if size % threads == 0 and size <= most_vcpus
    ]
