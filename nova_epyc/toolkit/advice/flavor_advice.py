# SPDX-License-Identifier: Apache-2.0
"""Suggests changes to a flavor or its image, after trying each one."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nova_epyc.core import words
from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor import vocabulary
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.guest import shapes
from nova_epyc.toolkit.advice import tuning_xml
from nova_epyc.toolkit.advice.trial import Started
from nova_epyc.toolkit.advice.trial import Trial
from nova_epyc.toolkit.cloud import inventory

_LEVEL, _MAX_NODES = vocabulary.L3_PINNING.name, vocabulary.NUMA_MAX_NODES.name
_NODES, _EMULATOR = 'hw:numa_nodes', 'hw:emulator_threads_policy'
_THREAD = (
    f'{_LEVEL}=thread would fence nothing, but lets another guest share a core'
)


class WindowsEdition(NamedTuple):
    title: str
    #: The most sockets that the edition uses. Further sockets stay idle.
    sockets: int


# Windows Server's limit is from Microsoft's "Comparison of Standard and
# Datacenter editions of Windows Server 2016". The others are from "CPU Socket
# and Core Count Limits in Windows 10" (blog.poly.nomial.co.uk, 2022).
WINDOWS = {
    'home': WindowsEdition('Windows Home', 1),
    'pro': WindowsEdition('Windows Pro', 2),
    'workstation': WindowsEdition('Windows Pro for Workstations', 4),
    'server': WindowsEdition('Windows Server', 64),
}


def windows_edition(
    image: inventory.Image, edition: str | None
) -> WindowsEdition | None:
    """Return the named edition, Pro for any other Windows image, or None."""
    said = (dict(image).get(key, '') for key in ('os_type', 'os_distro'))
    if edition or any(each.lower().startswith('win') for each in said):
        return WINDOWS[edition or 'pro']
    return None


def for_windows(
    trial: Trial, started: Started, edition: WindowsEdition
) -> Iterator[str]:
    most = edition.sockets
    if started.shape.sockets <= most:
        return
    other = trial.with_specs({'hw:cpu_max_sockets': most})
    remedy = (
        f'set hw:cpu_max_sockets={most}'
        if other and other.shape.sockets <= most
        else 'change the CPU topology keys of the flavor or the image'
    )
    yield (
        f'it has more than the {words.count(most, "socket")} that '
        f'{edition.title} can use; {remedy}'
    )


def for_encryption(trial: Trial) -> Iterator[str]:
    """Yield the image properties that encrypted memory still needs."""
    request, image = trial.request, dict(trial.image)
    if not request.encrypted:
        return
    snp = needs.encryption_trait(vocabulary.Sev.SEV_SNP.nova_model)
    stateless = image.get('hw_firmware_stateless', '').lower()
    machine_type = request.machine_type or trial.host.host_map.machine_type
    met = {
        'hw_firmware_type=uefi': image.get('hw_firmware_type') == 'uefi',
        'hw_machine_type=q35': 'q35' in machine_type,
        'hw_firmware_stateless=true': request.needs.encryption != snp
        or stateless in vocabulary.TRUE,
    }
    if lacking := [name for name, found in met.items() if not found]:
        yield f'for encrypted memory its image needs {", ".join(lacking)}'


def for_guest_tuning(trial: Trial, started: Started) -> Iterator[str]:
    """Yield each way in which a latency or device key falls short."""
    spec = trial.request.spec
    if not (spec.low_latency or spec.io_thread or spec.device_nodes):
        return
    shown = tuning_xml.shown(
        trial.host.host_map, trial.flavor, trial.image, started.assignment
    )
    if spec.low_latency and not shown.dedicated_hint:
        yield (
            f'it cannot see KVM, so {vocabulary.LOW_LATENCY.name} changes '
            f'only its timer; do not hide the hypervisor'
        )
    if spec.device_nodes and not shown.device_nodes:
        yield (
            f'for {vocabulary.DEVICE_NODES.name} its image needs '
            f'hw_machine_type=q35'
        )
    if shown.io_thread_cpus == 0 and _EMULATOR not in trial.flavor.extra_specs:
        yield (
            f'its I/O thread has no fence to run on, and takes time from its '
            f'vCPUs; take fewer vCPUs, or set {_EMULATOR}=isolate'
        )


def to_fit(trial: Trial, refusal: Refusal) -> Iterator[str]:
    if refusal.code is Code.MAX_FENCED and _thread_fences_nothing(trial):
        yield _THREAD
    if not (cells := _fewest_cells(trial, len(trial.host.nodes))):
        return
    fixed = len(trial.request.cells)
    if trial.request.spec.max_nodes and cells > fixed:
        yield f'it would fit with {_MAX_NODES}={cells}'
    elif cells < fixed and trial.request.spec.pins_l3:
        yield f'it would fit with {_MAX_NODES}={fixed} in place of {_NODES}'
    elif trial.with_specs({_MAX_NODES: cells}):
        yield (
            f'it would fit with {_NODES}={cells}; {_MAX_NODES}={cells} splits '
            f'it only on the hosts that need that'
        )
    else:
        yield f'it would fit with {_NODES}={cells}'


def to_improve(trial: Trial, started: Started) -> Iterator[str]:
    request, fenced = trial.request, started.assignment.fenced
    if not request.spec.pins_l3:
        yield from _suggest_a_level(trial)
        return
    # The fence is not idle if the I/O thread runs on it.
    if not request.spec.io_thread:
        yield from _sizes_at_no_cost(trial, started)
        if fenced and _thread_fences_nothing(trial):
            yield _THREAD
    if request.spec.level is Level.AUTO:
        yield from _sizes_that_fill(trial, started)
    fixed = len(request.cells)
    if _fewest_cells(trial, fixed - 1):
        yield (
            f'it would fit in fewer cells; {_MAX_NODES}='
            f'{request.spec.max_nodes or fixed} in place of {_NODES} lets '
            f'each host choose'
        )
    if shapes.spans_cells(
        request.with_cells(started.assignment.cells), started.shape
    ):
        yield (
            'a socket spans NUMA cells; change the CPU topology keys, such '
            'as hw:cpu_sockets, to allow a socket for each cell'
        )
    if not any(
        cell.page_size or cell.memory_mib % 1024
        for cell in started.assignment.cells
    ):
        yield 'set hw:mem_page_size=1GB for static huge pages'


def _fewest_cells(trial: Trial, most: int) -> int | None:
    return next(
        (
            cells
            for cells in range(1, most + 1)
            if trial.with_specs({_NODES: cells, _MAX_NODES: None})
        ),
        None,
    )


def _thread_fences_nothing(trial: Trial) -> bool:
    """Return whether level ``thread`` removes a fence that is unwanted."""
    request = trial.request
    if request.one_vcpu_per_core or request.spec.level not in (
        Level.AUTO,
        Level.CORE,
    ):
        return False
    other = trial.with_specs({_LEVEL: Level.THREAD})
    return other is not None and not other.assignment.fenced


def _suggest_a_level(trial: Trial) -> Iterator[str]:
    for level in Level.AUTO, Level.THREAD:
        other = trial.with_specs({_LEVEL: level})
        if other and not other.assignment.fenced:
            yield (
                f'Nova pins it with no regard to the L3; {_LEVEL}={level} '
                f'would align it, and fence nothing'
            )
            return


def _sizes(trial: Trial, sizes: Iterable[int]) -> Iterator[Started]:
    return filter(None, map(trial.with_vcpus, sizes))


def _sizes_at_no_cost(trial: Trial, started: Started) -> Iterator[str]:
    """Suggest larger sizes that own no more CPUs, and fence fewer."""
    vcpus, now = trial.flavor.vcpus, started.assignment
    layout = trial.host.host_map.host
    assert layout is not None
    better = [
        other
        for other in _sizes(trial, range(vcpus + 1, vcpus + now.fenced + 1))
        if other.assignment.owned.bit_count() == now.owned.bit_count()
        and other.assignment.fenced < now.fenced
    ]
    caches = started.shape.sockets * started.shape.dies
    if caches > now.span(layout):
        for larger, shape in better:
            if shape.sockets * shape.dies == larger.span(layout):
                yield (
                    f'{vcpus} vCPUs show as {caches} caches; take '
                    f'{shape.vcpus}, which show as {larger.span(layout)}'
                )
                break
    if better:
        larger, shape = min(better, key=lambda other: other.assignment.fenced)
        yield f'{shape.vcpus} vCPUs cost the same and fence {larger.fenced}'


def _sizes_that_fill(trial: Trial, started: Started) -> Iterator[str]:
    """Suggest the nearest sizes that fill whole L3 domains under ``auto``."""
    vcpus, now = trial.flavor.vcpus, started.assignment
    layout = trial.host.host_map.host
    assert layout is not None
    if now.level and now.level.owns_l3:
        return

    def fills(other: Started) -> bool:
        got = other.assignment
        return bool(got.level and got.level.owns_l3) and (
            not got.fenced or got.fenced < now.fenced
        )

    reach = len(now.cells) * max(d.cpus.bit_count() for d in layout.l3_domains)
    nearest = (
        next(filter(fills, _sizes(trial, sizes)), None)
        for sizes in (
            range(vcpus - 1, max(vcpus - reach, 0), -1),
            range(vcpus + 1, vcpus + reach),
        )
    )
    if found := [str(other.shape.vcpus) for other in nearest if other]:
        yield (
            f'under auto it may share an L3 with other guests; '
            f'{" or ".join(found)} vCPUs would fill whole L3 domains'
        )
