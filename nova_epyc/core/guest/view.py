# SPDX-License-Identifier: Apache-2.0
"""What a guest is shown, as one value.

``tuned`` takes what Nova's own driver would show and returns what ours does.
The driver renders that through Nova's config classes, and ``plan --xml`` as
text.
"""

import dataclasses
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest import addressing
from nova_epyc.core.guest import cpu_model
from nova_epyc.core.guest import io_thread
from nova_epyc.core.guest import shapes
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.guest.distances import Table
from nova_epyc.core.guest.distances import table
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask


class AddressWidth(NamedTuple):
    """libvirt's ``<maxphysaddr>``."""

    mode: str
    bits: int | None = None
    limit: int | None = None


@dataclasses.dataclass(frozen=True)
class GuestView:
    """The CPU, memory and device settings in a guest's domain XML."""

    cpu: cpu_model.GuestCpu
    shape: shapes.Shape
    machine_type: str
    x86: bool = True
    #: Whether nova-epyc chose the shape. Nova's own shape has no dies.
    reshaped: bool = False
    distances: Table | None = None
    huge_pages: bool = False
    #: The memory is never merged, and never given back.
    static_memory: bool = False
    locked_memory: bool = False
    encrypted: bool = False
    #: Whether the encryption is SEV-SNP.
    snp: bool = False
    #: Whether the guest is kept from seeing KVM and its features.
    kvm_hidden: bool = False
    #: Whether KVM's paravirtual spinlocks and poll control are turned on.
    paravirtual_waits: bool = False
    #: Whether KVM tells the guest that its CPUs are its own.
    dedicated_hint: bool = False
    #: Whether the PIT drops the ticks that the guest missed.
    pit_discards: bool = False
    #: None leaves the address width, or the PMU, to QEMU.
    address_width: AddressWidth | None = None
    pmu: bool | None = None
    #: The model of the guest's IOMMU, if it has one.
    iommu: str | None = None
    #: False for an IOMMU that only remaps interrupts.
    dma_translation: bool = True
    #: Whether QEMU emulates the I/O APIC, and not the kernel.
    split_irqchip: bool = False
    #: The CPUs of the disks' I/O thread, or 0 for those of the emulator
    #: thread. None assigns no disk to an I/O thread.
    io_thread_cpus: Mask | None = None
    #: Whether passthrough devices are shown on NUMA cells.
    device_nodes: bool = False
    #: For the operator: where the view differs from the hardware, and why.
    warnings: tuple[str, ...] = ()

    def with_warning(self, warning: str) -> 'GuestView':
        return dataclasses.replace(self, warnings=(*self.warnings, warning))


def tuned(
    stock: GuestView,
    host_map: hostmap.HostMap,
    host_cpu: cpu_model.HostCpu,
    request: Request,
    assignment: Assignment,
) -> GuestView:
    """Return the view that our driver shows in place of Nova's own.

    :raises GuestError: if the host cannot show the guest what it needs.
    """
    request = request.with_cells(assignment.cells)
    spec, host = request.spec, host_map.host
    generation = host.generation if host else None
    view = stock
    if view.x86:
        view = _with_cpu(view, request, host_cpu, generation)
    if spec.pins_l3:
        view = _with_shape(view, host_map, host_cpu, request, assignment)
        view = _with_warnings(view, host_map, request, assignment)
    elif spec.affinity and request.mixed:
        view = _with_socket_for_each_cell(view, request)
    if spec.distances and host and assignment.cells:
        view = dataclasses.replace(
            view, distances=table(host, assignment.nodes)
        )
    if spec.static_memory or (spec.static_memory is None and view.huge_pages):
        # Nova knows which kinds of encrypted memory to lock. SEV-SNP keeps a
        # second, shared copy of the memory, which a lock would fill.
        locked = view.locked_memory or not view.encrypted
        view = dataclasses.replace(
            view, static_memory=True, locked_memory=locked
        )
    if view.x86:
        view = _with_x2apic(view, host_cpu)
        view = _with_enough_address_bits(view, request.memory_mib, host_cpu)
        view = _with_low_latency(view, request)
        view = _with_devices(view, host, request, assignment)
    return view


def _with_low_latency(view: GuestView, request: Request) -> GuestView:
    if not request.spec.low_latency:
        return view
    # KVM turns AVIC off for a guest whose missed PIT ticks it must repeat.
    view = dataclasses.replace(view, pit_discards=True)
    if view.kvm_hidden:
        return view.with_warning(
            'This guest cannot see KVM, so hw:epyc_low_latency changes only '
            'its timer. Its flavor or image hides the hypervisor.'
        )
    return dataclasses.replace(view, dedicated_hint=True)


def _with_devices(
    view: GuestView,
    host: model.Host | None,
    request: Request,
    assignment: Assignment,
) -> GuestView:
    """Return the view with its I/O thread and the cells of its devices."""
    if request.spec.io_thread and host:
        cpus = io_thread.fence_cpus(host, assignment, request.numa.realtime)
        view = dataclasses.replace(view, io_thread_cpus=cpus)
    if not request.spec.device_nodes:
        return view
    if 'q35' not in view.machine_type:
        return view.with_warning(
            'hw:epyc_device_nodes has no effect on this guest. Give its image '
            'hw_machine_type=q35.'
        )
    return dataclasses.replace(view, device_nodes=True)


def _with_shape(
    view: GuestView,
    host_map: hostmap.HostMap,
    host_cpu: cpu_model.HostCpu,
    request: Request,
    assignment: Assignment,
) -> GuestView:
    """Give a pinned guest the best true shape with which it can boot."""
    generation = host_map.host.generation if host_map.host else None

    def showing(shape: shapes.Shape) -> GuestView:
        shaped = dataclasses.replace(view, shape=shape, reshaped=True)
        return _with_readable_shape(shaped, request, host_cpu, generation)

    def fault(shape: shapes.Shape) -> str | None:
        try:
            _with_x2apic(showing(shape), host_cpu)
        except errors.GuestError as error:
            return str(error)
        return None

    best = shapes.of_pins(host_map, request, assignment)
    if not (view.x86 and (reason := fault(best))):
        return showing(best)
    compact = shapes.of_pins(
        host_map, request, assignment, lambda shape: not fault(shape)
    )
    return showing(compact).with_warning(
        f'This guest is shown a plainer CPU topology than it has. For the '
        f'whole one it {reason}.'
    )


def _with_socket_for_each_cell(view: GuestView, request: Request) -> GuestView:
    shape = shapes.of_cells(request)
    # Gaps in the APIC ids must not stop a guest that stock Nova would start.
    if not shape or (
        addressing.needs_x2apic(shape)
        and not addressing.needs_x2apic(view.shape)
    ):
        return view
    return dataclasses.replace(view, shape=shape, reshaped=True)


def _with_cpu(
    view: GuestView,
    request: Request,
    host_cpu: cpu_model.HostCpu,
    generation: generations.Generation | None,
) -> GuestView:
    """Return the view with the CPU that ``hw:epyc_cpu_model`` asks for."""
    wanted = request.spec.cpu_model
    cpu = cpu_model.choose(wanted, view.cpu, host_cpu, generation)
    if view.cpu.mode == 'host-passthrough' != cpu.mode:
        # A named model would lose these. What the flavor or the image says
        # of the address width or the PMU stands.
        view = dataclasses.replace(
            view,
            address_width=view.address_width
            or _model_address_width(cpu, view.machine_type, request, host_cpu),
            pmu=view.pmu is not False,
            # They help only where a vCPU can lose its CPU to another thread,
            # and only a guest that can see KVM finds them.
            paravirtual_waits=request.pinned_vcpus < request.vcpus
            and not view.kvm_hidden,
        )
    return dataclasses.replace(view, cpu=cpu)


def _model_address_width(
    cpu: cpu_model.GuestCpu,
    machine_type: str,
    request: Request,
    host_cpu: cpu_model.HostCpu,
) -> AddressWidth | None:
    """Return the address width of a model that replaces host-passthrough.

    QEMU reads a passthrough width anew on each host, and nothing checks it in
    a live migration. So the width must not depend on the host's generation.
    """
    if not host_cpu.sets_address_width:
        return None
    own_model = request.spec.cpu_model == 'auto'
    if own_model and cpu_model.age(cpu.model) >= cpu_model.age('EPYC-Genoa'):
        # Every host that can run this model has 52 bits.
        return AddressWidth('passthrough')
    if host_cpu.limits_address_width:
        return AddressWidth(
            'passthrough', limit=addressing.COMMON_ADDRESS_BITS
        )
    if own_model:
        # An emulated width would take bits that host-passthrough gave.
        return AddressWidth('passthrough')
    needed = addressing.address_bits(
        request.memory_mib, machine_type, addressing.DEVICE_ROOM_MIB
    )
    bits = max(needed, addressing.COMMON_EMULATED_BITS)
    if host_cpu.address_bits and bits > host_cpu.address_bits:
        # libvirt would refuse to emulate so many bits here.
        return AddressWidth('passthrough')
    return AddressWidth('emulate', bits)


def _with_readable_shape(
    view: GuestView,
    request: Request,
    host_cpu: cpu_model.HostCpu,
    generation: generations.Generation | None,
) -> GuestView:
    """Return the view with a shape that Linux reads under its CPU model."""
    shape, as_sockets = view.shape, view.shape.without_dies()
    if view.x86 and cpu_model.shows_dies(view.cpu, host_cpu):
        seen = cpu_model.seen_model(view.cpu, host_cpu, generation)
        if not cpu_model.hides_dies(seen, shape):
            return view
        return view.with_warning(
            f'Under the {seen} CPU model a Linux guest takes every 8 APIC '
            f'ids to share an L3, and this guest has smaller dies. Give it '
            f'dies of at least 3 cores with both threads, or a newer model.'
        )
    if not view.x86 or shape.dies == 1 or _allows(request, shape, as_sockets):
        return dataclasses.replace(view, shape=as_sockets)
    return view.with_warning(
        f'This guest cannot see its L3 domains: its CPU model shows no dies, '
        f'and its flavor or image does not allow {as_sockets.sockets} '
        f'sockets. Give it an EPYC model with hw:epyc_cpu_model.'
    )


def _allows(request: Request, old: shapes.Shape, new: shapes.Shape) -> bool:
    """Tell whether the flavor and the image like a new shape no less."""
    if wishes := request.image_hints:
        return new.rating(wishes) >= old.rating(wishes)
    return new.obeys(request.hints)


def _with_warnings(
    view: GuestView,
    host_map: hostmap.HostMap,
    request: Request,
    assignment: Assignment,
) -> GuestView:
    """Return the view with warnings about its sockets and its isolation."""
    if shapes.spans_cells(request, view.shape):
        view = view.with_warning(
            'A socket of this guest spans NUMA cells, because the CPU '
            'topology keys of its flavor or image allow nothing else. Allow '
            'it a socket for each cell.'
        )
    host, level = host_map.host, request.spec.level
    if not (host and level and shapes.owns(host, level, assignment)):
        view = view.with_warning(
            f'This guest has hw:l3_pinning={level} but does not own whole '
            f'units: it was placed without nova-epyc. It is shown its pins '
            f'as they are. Migrate or resize it to isolate it.'
        )
    return view


def _with_x2apic(view: GuestView, host_cpu: cpu_model.HostCpu) -> GuestView:
    """Return the view with what interrupts need to reach ids from 255."""
    shape = view.shape
    if not addressing.needs_x2apic(shape):
        return view
    if fault := addressing.machine_type_fault(shape, view.machine_type):
        raise errors.GuestError(fault)
    # QEMU's Intel IOMMU serves AMD guests too, and it alone has EIM.
    if view.iommu == 'intel':
        return view
    if view.iommu:
        raise errors.GuestError(
            f'needs hw:viommu_model=intel, or none, because its APIC ids '
            f'reach {addressing.highest_apic_id(shape)}; it would get '
            f'{view.iommu}'
        )
    if view.encrypted:
        # With a split irqchip QEMU offers extended destination ids. Every
        # Linux that runs under SEV-SNP uses them, if it can see KVM. An older
        # kernel would boot without its high vCPUs.
        extended = view.snp and not view.kvm_hidden
        if fault := addressing.encryption_fault(shape, extended_ids=extended):
            raise errors.GuestError(fault)
        return dataclasses.replace(view, split_irqchip=True)
    return dataclasses.replace(
        view,
        iommu='intel',
        dma_translation=not host_cpu.sets_dma_translation,
        split_irqchip=True,
    )


def _with_enough_address_bits(
    view: GuestView, memory_mib: int, host_cpu: cpu_model.HostCpu
) -> GuestView:
    """Return the view with enough address bits for the guest's memory."""
    if own := view.address_width:
        needed = addressing.address_bits(memory_mib, view.machine_type)
        if own.bits and own.bits < needed:
            raise errors.GuestError(
                f'needs {needed} address bits for {memory_mib} MiB of memory; '
                f'hw:maxphysaddr_bits or hw_maxphysaddr_bits gives it '
                f'{own.bits}'
            )
        return view
    bits = addressing.address_bits(
        memory_mib, view.machine_type, addressing.DEVICE_ROOM_MIB
    )
    if (
        bits <= addressing.DEFAULT_ADDRESS_BITS
        or view.cpu.mode == 'host-passthrough'
    ):
        return view
    if not host_cpu.sets_address_width:
        raise errors.GuestError(
            f'needs {bits} address bits for {memory_mib} MiB of memory; '
            f'setting them takes libvirt 8.7'
        )
    return dataclasses.replace(
        view, address_width=AddressWidth('emulate', bits)
    )
