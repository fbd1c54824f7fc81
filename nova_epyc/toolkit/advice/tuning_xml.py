# SPDX-License-Identifier: Apache-2.0
"""The parts of a guest's libvirt XML that follow from its assignment.

This module renders the same view as the driver, on the newest libvirt. It
models what Nova itself writes, and a functional test holds the two equal.
"""

import operator

from lxml import etree

from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor import vocabulary
from nova_epyc.core.flavor.reading import read_hints
from nova_epyc.core.flavor.request import divisors
from nova_epyc.core.guest import addressing
from nova_epyc.core.guest import cpu_model
from nova_epyc.core.guest import device_nodes
from nova_epyc.core.guest import distances
from nova_epyc.core.guest import emulator
from nova_epyc.core.guest import io_thread
from nova_epyc.core.guest import shapes
from nova_epyc.core.guest import view
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.core.topology.safexml import Element
from nova_epyc.toolkit.cloud import inventory

_SMALL_PAGE_KIB = 4
# The flavor's two spellings, and the image's img_hide_hypervisor_id.
_HIDING_KVM = (
    'hw:hide_hypervisor_id',
    'hide_hypervisor_id',
    'img:hide_hypervisor_id',
)
_SNP = needs.encryption_trait(vocabulary.Sev.SEV_SNP.nova_model)


def shown(
    host_map: hostmap.HostMap,
    flavor: inventory.Flavor,
    image: inventory.Image,
    assignment: Assignment,
) -> view.GuestView:
    """Return a guest's view under Nova's default ``cpu_mode``, host-model.

    :raises GuestError: if the driver would refuse to start the guest.
    """
    request = flavor.request(image)
    specs = {
        **{key.replace('_', ':', 1): value for key, value in image},
        **flavor.extra_specs,
    }
    machine_type = request.machine_type or host_map.machine_type
    iommu, width = specs.get('hw:viommu_model'), None
    if mode := specs.get('hw:maxphysaddr_mode'):
        bits = vocabulary.integer('hw:maxphysaddr_bits', 1).get(specs)
        width = view.AddressWidth(mode, bits)
    snp = request.needs.encryption == _SNP
    locked = vocabulary.boolean('hw:locked_memory').get(specs)
    hidden = any(
        specs.get(key, '').lower() in vocabulary.TRUE for key in _HIDING_KVM
    )
    stock = view.GuestView(
        cpu_model.GuestCpu('host-model'),
        shapes.Shape(request.vcpus, 1, 1, 1),
        machine_type,
        huge_pages=bool(_huge_pages(assignment)),
        locked_memory=bool(locked or request.numa.realtime)
        or (request.encrypted and not snp),
        encrypted=request.encrypted,
        snp=snp,
        kvm_hidden=hidden,
        address_width=width,
        iommu='virtio' if iommu == 'auto' else iommu,
    )
    own = host_map.host and host_map.host.generation
    names = host_map.cpu_models or (request.spec.cpu_model,)
    host_cpu = cpu_model.HostCpu(
        'AMD',
        own.guest_model if own else generations.GUEST_MODELS[-1],
        usable=dict.fromkeys(names, True),
    )
    return view.tuned(stock, host_map, host_cpu, request, assignment)


def stock_shape(
    flavor: inventory.Flavor, image: inventory.Image
) -> shapes.Shape | None:
    """Return the shape that stock Nova gives a guest, or None if none."""
    hints, _ = read_hints(flavor.extra_specs, dict(image))
    wanted, most = hints[:3], hints[3:]
    possible = [
        (sockets, cores // sockets, flavor.vcpus // cores)
        for cores in divisors(flavor.vcpus)
        for sockets in divisors(cores)
    ]
    allowed = [each for each in possible if all(map(operator.le, each, most))]
    if not allowed:
        return None
    if any(map(operator.gt, wanted, most)):
        wanted = 0, 0, 0
    sockets, cores, threads = max(
        allowed, key=lambda each: sum(map(operator.eq, each, wanted))
    )
    return shapes.Shape(sockets, 1, cores, threads)


def render(
    ledger: Ledger,
    flavor: inventory.Flavor,
    image: inventory.Image,
    assignment: Assignment,
) -> str:
    """Return a guest's XML, on a host whose other CPUs are all shared."""
    request, specs = flavor.request(image), flavor.extra_specs
    guest = shown(ledger.host_map, flavor, image, assignment)
    root = etree.Element('domain')
    _add(root, 'vcpu').text = str(request.vcpus)
    _memory(
        root,
        assignment,
        unshared=guest.static_memory or bool(request.numa.realtime),
        locked=guest.locked_memory,
    )
    policy = specs.get('hw:emulator_threads_policy')
    _cputune(root, ledger, assignment, request.numa.realtime, policy)
    if guest.io_thread_cpus is not None:
        io_thread.add(root, guest.io_thread_cpus)
    _numatune(root, assignment.nodes)
    _numa(_cpu(root, guest), assignment, guest.distances)
    _features(root, guest)
    if guest.pit_discards:
        _add(_add(root, 'clock'), 'timer', name='pit', tickpolicy='discard')
    _devices(root, guest, len(assignment.cells))
    return etree.tostring(root, pretty_print=True, encoding='unicode').strip()


def _add(parent: Element, tag: str, **values: object) -> Element:
    attributes = {k: str(v) for k, v in values.items() if v is not None}
    return etree.SubElement(parent, tag, attributes)


def _huge_pages(assignment: Assignment) -> dict[int, int]:
    """Map the number of each cell with huge pages to its page size in KiB."""
    return {
        number: cell.page_size
        for number, cell in enumerate(assignment.cells)
        if cell.page_size and cell.page_size > _SMALL_PAGE_KIB
    }


def _memory(
    root: Element, assignment: Assignment, *, unshared: bool, locked: bool
) -> None:
    huge = _huge_pages(assignment)
    if not (huge or unshared or locked):
        return
    backing = _add(root, 'memoryBacking')
    if huge:
        pages = _add(backing, 'hugepages')
        for number, size in huge.items():
            _add(pages, 'page', size=size, nodeset=number, unit='KiB')
    if unshared:
        _add(backing, 'nosharepages')
    if locked:
        _add(backing, 'locked')


def _cputune(
    root: Element,
    ledger: Ledger,
    assignment: Assignment,
    realtime: Mask,
    emulator_policy: str | None,
) -> None:
    host = ledger.host_map.host
    assert host is not None
    shared = host.cpus & ~ledger.dedicated
    cputune = _add(root, 'cputune')
    emulator_cpus = 0
    for cell in assignment.cells:
        floating = shared & host.node_by_id[cell.node].cpus
        for vcpu in cpuset.members(cell.vcpus):
            cpus = 1 << cell.pins[vcpu] if vcpu in cell.pins else floating
            emulator_cpus |= 0 if realtime >> vcpu & 1 else cpus
            _add(cputune, 'vcpupin', vcpu=vcpu, cpuset=cpuset.to_text(cpus))
    if emulator_policy == 'isolate':
        emulator_cpus = emulator.cpus(host, assignment.cells[0], realtime)
    elif emulator_policy == 'share' and shared:
        emulator_cpus = shared
    _add(cputune, 'emulatorpin', cpuset=cpuset.to_text(emulator_cpus))


def _numatune(root: Element, nodes: list[int]) -> None:
    numatune = _add(root, 'numatune')
    every_node = cpuset.to_text(cpuset.of(nodes))
    _add(numatune, 'memory', mode='strict', nodeset=every_node)
    for number, node in enumerate(nodes):
        _add(numatune, 'memnode', cellid=number, mode='strict', nodeset=node)


def _cpu(root: Element, guest: view.GuestView) -> Element:
    cpu = _add(root, 'cpu', mode=guest.cpu.mode)
    if guest.cpu.model:
        _add(cpu, 'model').text = guest.cpu.model
    _add(cpu, 'topology', **guest.shape._asdict())
    if guest.address_width:
        _add(cpu, 'maxphysaddr', **guest.address_width._asdict())
    for name, policy in guest.cpu.features.items():
        _add(cpu, 'feature', name=name, policy=policy)
    return cpu


def _numa(
    cpu: Element, assignment: Assignment, table: distances.Table | None
) -> None:
    numa = _add(cpu, 'numa')
    for number, cell in enumerate(assignment.cells):
        element = _add(
            numa,
            'cell',
            id=number,
            cpus=cpuset.to_text(cell.vcpus),
            memory=cell.memory_mib * 1024,
        )
        if table:
            row = _add(element, 'distances')
            for other, value in enumerate(table[number]):
                _add(row, 'sibling', id=other, value=value)


def _features(root: Element, guest: view.GuestView) -> None:
    if not (guest.dedicated_hint or guest.split_irqchip):
        return
    features = _add(root, 'features')
    if guest.dedicated_hint:
        kvm = _add(features, 'kvm')
        for name in 'hint-dedicated', 'poll-control':
            _add(kvm, name, state='on')
    if guest.split_irqchip:
        _add(features, 'ioapic', driver='qemu')


def _devices(root: Element, guest: view.GuestView, cells: int) -> None:
    devices = etree.Element('devices')
    if guest.split_irqchip and guest.iommu:
        _iommu(devices, guest)
    if guest.device_nodes and cells <= device_nodes.MOST_CELLS_WITH_SPARES:
        # The bus numbers and the ports depend on the guest's other devices.
        for cell in range(cells):
            bus = _add(
                devices, 'controller', type='pci', model=device_nodes.EXPANDER
            )
            _add(_add(bus, 'target'), 'node').text = str(cell)
    if len(devices):
        root.append(devices)


def _iommu(devices: Element, guest: view.GuestView) -> None:
    _add(
        _add(devices, 'iommu', model=guest.iommu),
        'driver',
        intremap='on',
        caching_mode='on',
        aw_bits=addressing.IOMMU_ADDRESS_BITS,
        eim='on',
        iotlb='off',
        dma_translation=None if guest.dma_translation else 'off',
    )
