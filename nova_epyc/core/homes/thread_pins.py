# SPDX-License-Identifier: Apache-2.0
"""Where a domain's threads may run, read from its XML and written back."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lxml import etree

from nova_epyc import errors
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import safexml
from nova_epyc.core.topology.cpuset import Mask

#: The affinity of a thread that is not pinned.
ANYWHERE = (1 << cpuset.MAX_CPUS) - 1

#: This empty element of ``<metadata>`` tells our pins from an operator's.
MARK, MARK_PREFIX, MARK_URI = 'pins', 'epyc', 'urn:nova-epyc:pins'

_MARK_TAG = f'{{{MARK_URI}}}{MARK}'
_PINS = ('vcpupin', 'emulatorpin', 'iothreadpin')


class ThreadPins(NamedTuple):
    vcpus: Mapping[int, Mask]
    emulator: Mask
    iothreads: Mapping[int, Mask]

    @property
    def helpers(self) -> Mask:
        """The CPUs of the emulator thread and the I/O threads together."""
        return self.emulator | cpuset.union(self.iothreads.values())

    @property
    def cpus(self) -> Mask:
        return self.helpers | cpuset.union(self.vcpus.values())

    def of(self, vcpus: Mask) -> Mask:
        """Return the CPUs on which any of these vCPUs may run."""
        return cpuset.union(
            cpus for vcpu, cpus in self.vcpus.items() if vcpus >> vcpu & 1
        )

    def changes(self, to: 'ThreadPins') -> Iterator[tuple[str, int, Mask]]:
        """Yield the kind, number and new CPUs of each thread that differs."""
        for vcpu, cpus in to.vcpus.items():
            if cpus != self.vcpus[vcpu]:
                yield 'vcpu', vcpu, cpus
        if to.emulator != self.emulator:
            yield 'emulator', 0, to.emulator
        for thread, cpus in to.iothreads.items():
            if cpus != self.iothreads[thread]:
                yield 'iothread', thread, cpus


def read(domain: safexml.Element) -> ThreadPins:
    vcpu = domain.find('vcpu')
    if vcpu is None:
        raise errors.InputError('a domain lacks its <vcpu>')

    def affinity(element: safexml.Element | None, default: Mask) -> Mask:
        text = None if element is None else element.get('cpuset')
        return cpuset.parse(text) if text else default

    def pinned(kind: str, threads: list[int]) -> dict[int, Mask]:
        return dict.fromkeys(threads, default) | {
            cpuset.check_cpu(safexml.number(pin, kind)): affinity(pin, default)
            for pin in domain.iterfind(f'cputune/{kind}pin')
        }

    default = affinity(vcpu, ANYWHERE)
    count = cpuset.check_cpu(safexml.number(vcpu) - 1) + 1
    return ThreadPins(
        pinned('vcpu', list(range(count))),
        affinity(domain.find('cputune/emulatorpin'), default),
        pinned('iothread', _iothreads(domain)),
    )


def _iothreads(domain: safexml.Element) -> list[int]:
    named = domain.findall('iothreadids/iothread')
    if named or (count := domain.find('iothreads')) is None:
        return [safexml.number(each, 'id') for each in named]
    return list(range(1, cpuset.check_cpu(safexml.number(count)) + 1))


def write(domain: safexml.Element, pins: ThreadPins) -> None:
    """Write into a domain's XML each pin that differs from its own."""
    for kind, number, cpus in read(domain).changes(pins):
        tune = _child(domain, 'cputune')
        which = {} if kind == 'emulator' else {kind: str(number)}
        found = [
            pin
            for pin in tune.iterfind(f'{kind}pin')
            if pin.get(kind) == which.get(kind)
        ]
        pin = (
            found[0] if found else etree.SubElement(tune, f'{kind}pin', which)
        )
        pin.set('cpuset', cpuset.to_text(cpus))


def has_cells(domain: safexml.Element) -> bool:
    """Say whether a domain has NUMA cells, and so has pins from Nova."""
    return domain.find('numatune/memnode') is not None


def is_marked(domain: safexml.Element) -> bool:
    return domain.find(f'metadata/{_MARK_TAG}') is not None


def mark(domain: safexml.Element) -> None:
    if not is_marked(domain):
        etree.SubElement(
            _child(domain, 'metadata'),
            _MARK_TAG,
            nsmap={MARK_PREFIX: MARK_URI},
        )


def strip(domain: safexml.Element) -> None:
    """Remove from a domain our mark, and pins that Nova never rewrites."""
    if not is_marked(domain):
        return
    etree.strip_elements(_child(domain, 'metadata'), _MARK_TAG)
    tune = domain.find('cputune')
    if tune is not None and not has_cells(domain):
        etree.strip_elements(tune, *_PINS)
        if len(tune) == 0:
            domain.remove(tune)


def _child(parent: safexml.Element, tag: str) -> safexml.Element:
    found = parent.find(tag)
    return etree.SubElement(parent, tag) if found is None else found
