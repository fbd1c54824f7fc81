# SPDX-License-Identifier: Apache-2.0
"""The lab's compute hosts.

The scenarios check the product against these descriptions, so they use none
of its topology code.
"""

from collections.abc import Iterable
import dataclasses
import os


@dataclasses.dataclass(frozen=True)
class Cpu:
    """One hardware thread. Cores and L3s are numbered across the machine."""

    id: int
    node: int
    l3: int
    core: int
    socket: int


@dataclasses.dataclass(frozen=True)
class Machine:
    """A compute host."""

    name: str
    address: str
    cpus: dict[int, Cpu]
    dedicated: frozenset[int]
    ccx_per_ccd: int
    #: Whether the CPUs are made up, so that nothing can be pinned to them.
    simulated: bool
    #: ``[libvirt] cpu_models``. With the oldest EPYC, guests move both ways.
    guest_cpu_model: str = 'EPYC-Rome'
    #: ``[epyc] l3_affinity``.
    l3_affinity: str = 'flavor'

    @property
    def nodes(self) -> list[int]:
        """The NUMA node ids."""
        return sorted({cpu.node for cpu in self.cpus.values()})

    @property
    def shared(self) -> frozenset[int]:
        """Every CPU that is not dedicated."""
        return frozenset(self.cpus) - self.dedicated

    def distance(self, node: int, other: int) -> int:
        """Return the ACPI distance between two nodes."""
        return 10 if node == other else 32

    def sharing(self, level: str, cpus: Iterable[int]) -> set[int]:
        """Return the CPUs that share a core, l3 or node with ``cpus``."""
        units = {getattr(self.cpus[cpu], level) for cpu in cpus}
        return {c.id for c in self.cpus.values() if getattr(c, level) in units}


def _two_socket_epyc(
    name: str, address: str, *, cores_per_ccx: int, ccx_per_ccd: int
) -> Machine:
    """Describe 2 x 64 cores with SMT; each socket's first CCX is shared."""
    cpus = {
        n: Cpu(n, core // 64, core // cores_per_ccx, core, socket=core // 64)
        for n, core in enumerate([*range(128)] * 2)
    }
    dedicated = frozenset(n for n in cpus if n % 64 >= cores_per_ccx)
    return Machine(name, address, cpus, dedicated, ccx_per_ccd, simulated=True)


def _real_cpus(name: str, address: str) -> Machine:
    """Describe two of this machine's CPUs as an L3 domain each."""
    ids = sorted(os.sched_getaffinity(0))[:2]
    cpus = {n: Cpu(n, node=0, l3=n, core=n, socket=0) for n in ids}
    return Machine(
        name,
        address,
        cpus,
        frozenset(ids),
        ccx_per_ccd=1,
        simulated=False,
        # devstack's default, and not one of AMD's.
        guest_cpu_model='Nehalem',
    )


def _zuul_node(name: str, address: str, *, sockets: int) -> Machine:
    """Describe a VM of 8 vCPUs, with the devstack plugin's CPU sets."""
    socket_of = [n * sockets // 8 for n in range(8)]
    cpus = {
        n: Cpu(n, node=0, l3=socket, core=n, socket=socket)
        for n, socket in enumerate(socket_of)
    }
    return Machine(
        name,
        address,
        cpus,
        frozenset(range(4, 8)),
        ccx_per_ccd=1,
        simulated=True,
        guest_cpu_model='Nehalem',
    )


#: 2 x EPYC 7742, the reference host.
ROME = _two_socket_epyc('rome', '127.0.0.11', cores_per_ccx=4, ccx_per_ccd=2)
#: 2 x EPYC 7763.
MILAN = _two_socket_epyc('milan', '127.0.0.12', cores_per_ccx=8, ccx_per_ccd=1)
#: Two of this machine's own CPUs.
METAL = _real_cpus('metal', '127.0.0.13')

#: The hosts that are in the cloud for as long as the lab is up.
ALL = {machine.name: machine for machine in (ROME, MILAN, METAL)}

#: Two Zuul nodes as Nova shapes them by default: each vCPU is a socket.
ZUUL_SOCKETS = [
    _zuul_node(f'sockets{n}', f'127.0.0.2{n}', sockets=8) for n in (1, 2)
]
#: Two Zuul nodes whose vCPUs all share one L3.
ZUUL_ONE_L3 = [
    _zuul_node(f'one-l3-{n}', f'127.0.0.3{n}', sockets=1) for n in (1, 2)
]
