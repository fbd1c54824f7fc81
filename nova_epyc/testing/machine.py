# SPDX-License-Identifier: Apache-2.0
"""A simulated compute node: its hardware, and its part of nova.conf."""

from collections.abc import Mapping
import dataclasses
from typing import Any

from lxml import etree

from nova_epyc.core.guest import cpu_model
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.readers import parts

EPYC_DRIVER = 'epyc.EpycDriver'
STOCK_DRIVER = 'libvirt.LibvirtDriver'
ADDRESS_BITS = 48

# Each CPU model, with one feature that the model before it lacks.
_MODELS = {
    'EPYC': 'sha-ni',
    'EPYC-Rome': 'clwb',
    'EPYC-Milan': 'pku',
    'EPYC-Milan-v2': 'vaes',
    'EPYC-Genoa': 'avx512f',
    'EPYC-Turin': 'avx-vnni',
}


@dataclasses.dataclass(frozen=True)
class Machine:
    """The hardware and the configuration of one simulated compute node."""

    host: model.Host
    #: ``cpu_dedicated_set`` and ``cpu_shared_set``; 0 leaves one unset.
    dedicated: Mask = 0
    shared: Mask = 0
    driver: str = EPYC_DRIVER
    #: The ``[epyc]`` options.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: Whether libvirt reports the L3 domains.
    reports_l3: bool = True
    #: The memory encryption that the kernel has on, such as ``sev-es``.
    sev: tuple[str, ...] = ()
    #: Real domain capabilities, whose ``<cpu>`` replaces the simulated one.
    domain_capabilities: str | None = None
    #: A ``HostPCIDevicesInfo`` of Nova's fake libvirt.
    pci: Any = None

    def but(self, **changes: Any) -> 'Machine':
        """Return a copy of the machine with some fields changed."""
        return dataclasses.replace(self, **changes)


def of_host(host: model.Host, kept: str | None = None) -> Machine:
    """Return a machine whose CPUs are all either shared or dedicated.

    :param kept: The shared CPUs, as a cpulist. The default is the first L3
        domain of each socket.
    """
    firsts = {d.socket: d.cpus for d in reversed(host.l3_domains)}
    shared = cpuset.union(firsts.values())
    if kept is not None:
        shared = cpuset.parse(kept)
    return Machine(host, host.cpus & ~shared, shared)


def named(name: str, kept: str | None = None, **kwargs: Any) -> Machine:
    """Return a machine with a known EPYC part, such as ``2x7742``."""
    return of_host(parts.named(name, **kwargs), kept)


def reference() -> Machine:
    """Return the 2 x EPYC 7742 host of SUSE and AMD's tuning guide."""
    return named('2x7742', memory_gib=256, huge_pages=200)


def _add(parent: Any, tag: str, text: object = None, **values: object) -> Any:
    attributes = {name: str(value) for name, value in values.items()}
    element = etree.SubElement(parent, tag, attributes)
    element.text = None if text is None else str(text)
    return element


def host_element(machine: Machine, offline: Mask = 0) -> Any:
    """Build the ``<host>`` of libvirt's capabilities for a machine."""
    host, generation = machine.host, machine.host.generation
    root = etree.Element('host')
    _add(root, 'uuid', '00000000-0000-4000-8000-000000000000')
    cpu = _add(root, 'cpu')
    _add(cpu, 'arch', 'x86_64')
    _add(cpu, 'model', generation.guest_model if generation else 'EPYC')
    _add(cpu, 'vendor', 'AMD')
    _add(cpu, 'maxphysaddr', mode='emulate', bits=ADDRESS_BITS)
    if generation:
        _add(
            cpu, 'signature', family=generation.family, model=generation.model
        )
    _add(
        cpu,
        'topology',
        sockets=1,
        cores=len(host.cores) // len(host.nodes),
        threads=host.threads_per_core,
    )

    socket_of = {c: s.id for s in host.sockets for c in cpuset.members(s.cpus)}
    cells = _add(_add(root, 'topology'), 'cells', num=len(host.nodes))
    for node in host.nodes:
        cell = _add(cells, 'cell', id=node.id)
        _add(cell, 'memory', node.memory_kib, unit='KiB')
        for pool in node.pages:
            _add(cell, 'pages', pool.total, unit='KiB', size=pool.size_kib)
        distances = _add(cell, 'distances')
        for other, value in node.distances.items():
            _add(distances, 'sibling', id=other, value=value)
        online = cpuset.members(node.cpus & ~offline)
        cpus = _add(cell, 'cpus', num=len(online))
        for each in online:
            _add(
                cpus,
                'cpu',
                id=each,
                socket_id=socket_of[each],
                die_id=0,
                core_id=cpuset.lowest(host.core_of[each]),
                siblings=cpuset.to_text(host.core_of[each] & ~offline),
            )

    cache = _add(root, 'cache')
    by_ccd = sorted(host.l3_domains, key=lambda domain: domain.ccd)
    for number, domain in enumerate(by_ccd):
        if machine.reports_l3 and domain.cpus & ~offline:
            cpus = cpuset.to_text(domain.cpus & ~offline)
            _add(cache, 'bank', id=number, level=3, type='both', cpus=cpus)
    return root


def domain_cpu_element(machine: Machine) -> Any:
    """Build the ``<cpu>`` of libvirt's domain capabilities for a machine."""
    if machine.domain_capabilities:
        return etree.XML(machine.domain_capabilities.encode()).find('cpu')
    generation = machine.host.generation
    own = generation.guest_model if generation else 'EPYC'
    root = etree.Element('cpu')
    _add(root, 'mode', name='host-passthrough', supported='yes')
    mode = _add(root, 'mode', name='host-model', supported='yes')
    _add(mode, 'model', own, fallback='forbid')
    _add(mode, 'vendor', 'AMD')
    for feature in ('x2apic', 'hypervisor', 'invtsc'):
        _add(mode, 'feature', policy='require', name=feature)
    mode = _add(root, 'mode', name='custom', supported='yes')
    _add(mode, 'model', 'Nehalem', usable='yes')
    for name, adds in _MODELS.items():
        usable = cpu_model.age(name) <= cpu_model.age(own)
        _add(mode, 'model', name, usable='yes' if usable else 'no')
        if not usable:
            _add(_add(mode, 'blockers', model=name), 'feature', name=adds)
    return root
