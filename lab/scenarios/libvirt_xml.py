# SPDX-License-Identifier: Apache-2.0
"""Real libvirt defines our XML, and turns it into a QEMU command line."""

import collections
from collections.abc import Iterator
import contextlib
import json
import os
import pathlib
import sys

import libvirt
from lxml import etree

from lab import cpulist
from lab import errors
from lab import hosts
from lab import layout
from lab import machines
from lab import processes
from lab import samples

_HOST = machines.ROME
_LEVELS = ('sockets', 'dies', 'cores', 'threads')
_NEWER_MODELS = frozenset({'EPYC-Genoa', 'EPYC-Turin'})


class _Judge:
    """A libvirtd, and what had to be changed to suit this machine."""

    def __init__(self, connection: libvirt.virConnect) -> None:
        self._connection = connection
        capabilities = etree.fromstring(connection.getCapabilities())
        self._has_kvm = bool(capabilities.findall('.//domain[@type="kvm"]'))
        self._models = set(connection.getCPUModelNames('x86_64'))
        self.changes: collections.Counter[str] = collections.Counter()

    def convert(self, name: str, xml: str) -> str:
        """Define a domain, and return the command line of what was kept."""
        domain = etree.fromstring(xml)
        self._adapt(domain)
        try:
            defined = self._connection.defineXMLFlags(
                etree.tostring(domain, encoding='unicode'),
                libvirt.VIR_DOMAIN_DEFINE_VALIDATE,
            )
            try:
                kept = defined.XMLDesc()
                command = self._connection.domainXMLToNative('qemu-argv', kept)
            finally:
                defined.undefineFlags(libvirt.VIR_DOMAIN_UNDEFINE_NVRAM)
        except libvirt.libvirtError as exc:
            raise errors.LabError(f'libvirt refuses {name}: {exc}') from None
        for path in ('cputune/vcpupin', 'cpu/numa/cell/distances/sibling'):
            errors.require_equal(
                f'{name}: {path} as libvirt kept it',
                _attributes(etree.fromstring(kept), path),
                _attributes(domain, path),
            )
        return str(command)

    def _adapt(self, domain: etree._Element) -> None:
        """Change only what depends on this machine, or on libvirt's age."""
        if not self._has_kvm:
            domain.set('type', 'qemu')
            self.changes['KVM replaced by emulation'] += 1
        # Or libvirt would compare the model with this machine's own CPU.
        for cpu in domain.iterfind('cpu[@mode="custom"]'):
            cpu.set('check', 'none')
        for model in domain.iterfind('cpu/model'):
            if model.text in _NEWER_MODELS - self._models:
                self.changes[f'{model.text} replaced by EPYC-Milan'] += 1
                model.text = 'EPYC-Milan'
        # libvirt refuses to bind memory to a node that its host lacks.
        bindings = domain.findall('numatune/*')
        nodes = set().union(
            *(cpulist.parse(b.get('nodeset', '0')) for b in bindings)
        )
        if not nodes.issubset(_HOST.nodes):
            self.changes['memory bound to node 0'] += 1
            for binding in bindings:
                binding.set('nodeset', '0')
        # The loader is Nova's. Debian 12 has no stateless firmware, and its
        # libvirt refuses the secure flag when it picks the firmware itself.
        for path in (
            'os/loader',
            'launchSecurity',
            'devices/hostdev',
            'devices/interface',
        ):
            if domain.find(path) is not None:
                etree.strip_elements(domain, path.rpartition('/')[2])
                self.changes[f'{path} removed'] += 1


def _attributes(root: etree._Element, path: str) -> list[str]:
    return sorted(str(sorted(each.items())) for each in root.iterfind(path))


def run() -> None:
    """Try the lab's samples, and whatever XML the tests have saved."""
    output = layout.RUN / 'samples.json'
    processes.run([sys.executable, '-P', '-m', 'lab.sample_xml', output])
    written = json.loads(output.read_text())
    with contextlib.closing(hosts.connect(_HOST)) as connection:
        judge = _Judge(connection)
        for sample in samples.ALL:
            command = judge.convert(sample.name, written[sample.name])
            _require(sample.name, command, _smp(sample.shape), 'topoext=on')
            _require(sample.name, command, 'policy":"bind', *sample.arguments)
        processes.say(f'libvirt took all {len(samples.ALL)} samples')
        _check_that_it_can_refuse(judge, written[samples.ALL[0].name])

        count = 0
        for path, xml, shape in _saved_by_the_tests():
            _require(str(path), judge.convert(str(path), xml), _smp(shape))
            count += 1
        processes.say(
            f'libvirt took {count} distinct guests from the tests'
            if count
            else f"{layout.XML_DIR} is not set: the tests' XML was not tried"
        )
    for change, times in judge.changes.items():
        processes.say(f'to suit this machine: {change} in {times}')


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


def _check_that_it_can_refuse(judge: _Judge, xml: str) -> None:
    """Nova's fake libvirt and ``virt-xml-validate`` would take this."""
    try:
        judge.convert('a false shape', xml.replace(' dies="', ' dies="1'))
    except errors.LabError as exc:
        errors.require('topology' in str(exc), str(exc))
    else:
        raise errors.LabError('libvirt took a shape with too many vCPUs')


def _saved_by_the_tests() -> Iterator[
    tuple[pathlib.Path, str, tuple[int, ...]]
]:
    """Yield one XML of each kind of guest, with its shape."""
    if not (directory := os.environ.get(layout.XML_DIR)):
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
        ]
        kind = tuple(
            etree.tostring(each) for p in parts for each in domain.iterfind(p)
        )
        if kind not in seen:
            seen.add(kind)
            [topology] = domain.findall('cpu/topology')
            yield path, xml, tuple(int(topology.get(n, 1)) for n in _LEVELS)
