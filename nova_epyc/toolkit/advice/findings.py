# SPDX-License-Identifier: Apache-2.0
"""The facts that the checks of a host read, and the results they give."""

import contextlib
import dataclasses
import enum
import functools
import re
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.flavor.vocabulary import Sev
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.advice import novaconf
from nova_epyc.toolkit.advice import roles
from nova_epyc.toolkit.readers import sysfs
from nova_epyc.toolkit.readers import trees

_PCI = 'sys/bus/pci/devices'
# Not SATA or USB: EPYC has those on every node, used or not.
_NETWORK, _NVME = '0x02', '0x0108'
KVM_AMD = 'sys/module/kvm_amd/parameters'
_ISOLCPUS = re.compile(r'isolcpus=((?:[a-z_]+,)*)(.*)')


class Status(enum.StrEnum):
    OK = 'ok'
    #: Worth knowing, but needs no action.
    INFO = 'info'
    WARNING = 'warning'
    UNKNOWN = 'unknown'


class Result(NamedTuple):
    status: Status
    detail: str
    fix: str = ''


def ok(detail: str) -> Result:
    return Result(Status.OK, detail)


def info(detail: str, hint: str = '') -> Result:
    return Result(Status.INFO, detail, hint)


def warning(detail: str, fix: str) -> Result:
    return Result(Status.WARNING, detail, fix)


def unknown(what: str, fix: str = 'run this on the host itself') -> Result:
    return Result(Status.UNKNOWN, f'cannot see {what}', fix)


NOT_AMD = info('not checked, because this is not an AMD host')
NO_CONF = unknown('nova.conf', 'give its path with --config-file')
NO_KVM = unknown('the kvm_amd module', 'load it, or run this on the host')


class Device(NamedTuple):
    address: str
    #: The device's NUMA node, or None if the firmware does not say.
    node: int | None
    nvme: bool


def find_devices(tree: trees.Tree) -> list[Device]:
    found = []
    for address in tree.names(_PCI):
        kind = tree.read(f'{_PCI}/{address}/class') or ''
        node = tree.read(f'{_PCI}/{address}/numa_node') or ''
        if kind.startswith((_NETWORK, _NVME)):
            found.append(
                Device(
                    address,
                    int(node) if node.isdecimal() else None,
                    kind.startswith(_NVME),
                )
            )
    return found


def interrupt_cpus(tree: trees.Tree, device: Device) -> dict[int, Mask]:
    """Return the CPUs of each IRQ of a device that the host can steer."""
    found = {}
    # The kernel ties NVMe queues to CPUs, and one fires only for I/O from its
    # own CPU. A device given to a guest belongs on that guest's CPUs.
    for irq in tree.numbered(f'{_PCI}/{device.address}/msi_irqs'):
        path = f'proc/irq/{irq}'
        if device.nvme or any(n.startswith('vfio') for n in tree.names(path)):
            continue
        text = tree.read(f'{path}/effective_affinity_list') or tree.read(
            f'{path}/smp_affinity_list'
        )
        if text:
            found[irq] = cpuset.parse(text)
    return found


@dataclasses.dataclass(frozen=True)
class HostFacts:
    host: model.Host
    #: The host's files, or None for a source that is only a topology.
    tree: trees.Tree | None = None
    conf: novaconf.NovaConf | None = None
    #: The whole cores that a program other than Nova uses.
    taken: Mask = 0
    #: The role that the operator named, if any.
    intended: roles.Role | None = None

    @property
    def dedicated(self) -> Mask:
        return (self.conf and self.conf.dedicated) or 0

    @property
    def shared(self) -> Mask:
        """Return the CPUs on which Nova runs guests that are not pinned."""
        named = self.conf and (self.conf.shared or self.conf.vcpu_pin_set)
        return named or (0 if self.dedicated else self.host.cpus)

    @property
    def role(self) -> roles.Role:
        if self.intended or not self.conf:
            return self.intended or roles.Role.PINNED
        return roles.of(self.host, self.dedicated, self.shared)

    @property
    def isolated(self) -> Mask:
        """Return the CPUs that ``isolcpus`` takes out of load balancing."""
        found = 0
        for argument in self.kernel_arguments or ():
            if match := _ISOLCPUS.fullmatch(argument):
                flags, listed = match.groups()
                if not flags or 'domain' in flags:
                    with contextlib.suppress(errors.TopologyError):
                        found |= cpuset.parse(listed)
        return found

    def read(self, path: str) -> str | None:
        return self.tree.read(path) if self.tree else None

    def names(self, path: str) -> list[str]:
        return self.tree.names(path) if self.tree else []

    @functools.cached_property
    def is_amd(self) -> bool | None:
        """Return whether the CPUs are AMD's, or None if nothing says."""
        alias = self.read(f'{sysfs.CPUS}/modalias') or ''
        if match := re.search(r'x86,ven([0-9A-F]{4})', alias):
            # Linux's X86_VENDOR_AMD.
            return match[1] == '0002'
        cpuinfo = self.read('proc/cpuinfo') or ''
        if match := re.search(r'^vendor_id[ \t]*: *(\S+)', cpuinfo, re.M):
            return match[1] == 'AuthenticAMD'
        return True if self.host.generation else None

    @functools.cached_property
    def cpu_flags(self) -> list[str]:
        """Return the first CPU's feature flags, or none if they are hidden."""
        cpuinfo = self.read('proc/cpuinfo') or ''
        match = re.search(r'^flags[ \t]*:(.*)', cpuinfo, re.M)
        return match[1].split() if match else []

    @functools.cached_property
    def sev_kinds(self) -> list[Sev] | None:
        """Return the kinds of SEV that Nova offers, or None if not known."""
        if self.read(f'{KVM_AMD}/sev') is None:
            return None
        kinds = [
            kind
            for kind in Sev
            if self.read(f'{KVM_AMD}/{kind.replace("-", "_")}') in ('1', 'Y')
        ]
        if Sev.SEV not in kinds:
            return []
        # Nova 34 gives the slots of SEV-ES to SNP, if the kernel has both.
        if Sev.SEV_SNP in kinds and Sev.SEV_ES in kinds:
            kinds.remove(Sev.SEV_ES)
        return kinds

    @functools.cached_property
    def kernel_arguments(self) -> list[str] | None:
        text = self.read('proc/cmdline')
        return None if text is None else text.split()

    @functools.cached_property
    def processes(self) -> set[str] | None:
        """Return the host's process names, or None if they are hidden."""
        if self.tree is None or self.read('proc/2/comm') != 'kthreadd':
            return None
        pids = self.tree.numbered('proc')
        return {self.read(f'proc/{pid}/comm') or '' for pid in pids}

    @functools.cached_property
    def devices(self) -> list[Device]:
        return find_devices(self.tree) if self.tree else []

    @property
    def io_nodes(self) -> set[int]:
        nodes = {device.node for device in self.devices}
        return {n.id for n in self.host.nodes if n.cpus and n.id in nodes}

    @property
    def huge_kib(self) -> dict[int, int]:
        """Return the KiB of memory in huge pages, by page size in KiB."""
        found: dict[int, int] = {}
        for node in self.host.nodes:
            for pool in node.pages:
                if pool.size_kib >= 2048 and pool.total:
                    found.setdefault(pool.size_kib, 0)
                    found[pool.size_kib] += pool.size_kib * pool.total
        return found
