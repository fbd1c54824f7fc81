# SPDX-License-Identifier: Apache-2.0
"""Real libvirt defines our XML, and turns it into a QEMU command line."""

from collections.abc import Iterator
import contextlib
import os
import pathlib

from lxml import etree

from lab import errors
from lab import hosts
from lab import layout
from lab import machines
from lab import processes
from lab import samples
from lab import xml_checker

_BOUND = 'policy":"bind'
_LEVELS = ('sockets', 'dies', 'cores', 'threads')
#: What the simulated hosts' libvirt 11.3 has and an older stack may lack: the
#: libvirt version, the XML attribute, and the argument that QEMU gets.
_NEWER = (
    (9_003_000, ' limit="48"', samples.LIMITED_WIDTH),
    (10_007_000, ' dma_translation="off"', samples.NO_DMA_TRANSLATION),
)


def run() -> None:
    """Try the lab's samples, and whatever XML the tests have saved."""
    written = samples.written()
    guests: list[tuple[str, str, tuple[int, ...], tuple[str, ...]]] = [
        (each.name, written[each.name], each.shape, (_BOUND, *each.arguments))
        for each in samples.ALL
    ]
    guests += [(*each, ()) for each in _saved_by_the_tests()]
    forbidden = {each.name: each.forbidden for each in samples.ALL}
    with contextlib.closing(hosts.connect(machines.ROME)) as connection:
        version = connection.getLibVersion()
    lacking = {xml: arg for since, xml, arg in _NEWER if version < since}
    for attribute in lacking:
        processes.say(f'to suit this libvirt: removing{attribute}')
    faults = []
    with contextlib.closing(xml_checker.XmlChecker(machines.ROME)) as libvirtd:
        for name, xml, shape, arguments in guests:
            for attribute in lacking:
                xml = xml.replace(attribute, '')
            wanted = [a for a in arguments if a not in lacking.values()]
            try:
                command = libvirtd.convert(name, xml)
                _require(name, command, _smp(shape), *wanted)
                for argument in forbidden.get(name, ()):
                    errors.require(
                        argument not in command,
                        f'{name}: {argument} in: {command}',
                    )
            except errors.LabError as exc:
                faults.append(str(exc))
        for change, times in libvirtd.changes.items():
            processes.say(f'to suit this machine: {change} in {times}')
        errors.require(not faults, '\n'.join(faults))
        _check_that_it_can_refuse(libvirtd, written[samples.VERSIONED.name])
    processes.say(
        f'libvirt took {len(samples.ALL)} samples, and '
        f'{len(guests) - len(samples.ALL)} distinct guests from the tests'
    )


def _smp(shape: tuple[int, ...]) -> str:
    sockets, dies, cores, threads = shape
    return f'sockets={sockets},dies={dies},cores={cores},threads={threads} '


def _require(name: str, command: str, *arguments: str) -> None:
    # Newer releases of libvirt name a level that we do not use.
    command = command.replace(',clusters=1', '')
    for argument in arguments:
        errors.require(
            argument in command, f'{name}: no {argument} in: {command}'
        )


def _check_that_it_can_refuse(
    libvirtd: xml_checker.XmlChecker, xml: str
) -> None:
    """Nova's fake libvirt and ``virt-xml-validate`` would take these."""
    spoiled = {'topology': xml.replace(' dies="', ' dies="1')}
    if samples.VERSIONED.cpu_model in libvirtd.models:
        feature = '<feature policy="require" name="topoext"/>'
        spoiled['topoext'] = xml.replace('</cpu>', f'{feature}</cpu>')
    for fault, text in spoiled.items():
        try:
            libvirtd.convert('a spoiled sample', text)
        except errors.LabError as exc:
            errors.require(fault in str(exc), str(exc))
            processes.say(f'as it should, {exc}')
        else:
            raise errors.LabError(f'libvirt took a wrong {fault}')


def _saved_by_the_tests() -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yield one XML of each kind of guest, with its shape."""
    if not (directory := os.environ.get(layout.XML_DIR)):
        processes.say(f"{layout.XML_DIR} is not set: no tests' XML is tried")
        return
    paths = sorted(pathlib.Path(directory).glob('*.xml'))
    errors.require(paths, f'{layout.XML_DIR}: no XML in {directory}')
    seen = set()
    for path in paths:
        xml = path.read_text()
        domain = etree.fromstring(xml)
        parts = [
            'cpu',
            'memoryBacking',
            'features',
            'os/type',
            'devices/iommu',
            'devices/controller',
        ]
        kind = tuple(
            etree.tostring(each) for p in parts for each in domain.iterfind(p)
        )
        if kind not in seen:
            seen.add(kind)
            [topology] = domain.findall('cpu/topology')
            shape = tuple(int(topology.get(n, 1)) for n in _LEVELS)
            yield str(path), xml, shape
