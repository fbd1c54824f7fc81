# SPDX-License-Identifier: Apache-2.0
"""Our extra specs: their names, values and meanings.

The validators, the reference manual and the Glance metadefs are all made
from ``KEYS``.
"""

from collections.abc import Callable, Mapping
import dataclasses
import enum
import re
from typing import Generic, TypeVar

from nova_epyc import errors

T = TypeVar('T')

# As oslo.utils spells them. Importing it would slow the command line.
TRUE = ('1', 't', 'true', 'on', 'y', 'yes')
FALSE = ('0', 'f', 'false', 'off', 'n', 'no')

CPU_MODEL_PATTERN = r'auto|host|EPYC(-[A-Za-z0-9]+)*'


class Level(enum.StrEnum):
    """The unit that a guest owns."""

    CCD = 'ccd'
    CCX = 'ccx'
    CORE = 'core'
    THREAD = 'thread'
    AUTO = 'auto'

    @property
    def owns_l3(self) -> bool:
        """Whether the level promises whole L3 domains."""
        return self in (Level.CCD, Level.CCX)


class L3Topology(enum.StrEnum):
    """How a guest is shown its L3 boundaries."""

    DIES = 'dies'
    SOCKETS = 'sockets'
    FLAT = 'flat'


class Sev(enum.StrEnum):
    SEV = 'sev'
    SEV_ES = 'sev-es'
    SEV_SNP = 'sev-snp'

    @property
    def nova_model(self) -> str:
        """The value of ``hw:mem_encryption_model`` that means the same."""
        return f'amd-{self.value}'


@dataclasses.dataclass(frozen=True)
class Key(Generic[T]):
    """An extra spec, with its documentation and its parser."""

    name: str
    title: str
    description: str
    #: The key's values in words, to follow "must be".
    values: str
    #: Reads trimmed, lower-case text, or raises KeyError or ValueError.
    convert: Callable[[str], T]
    type: type = str
    #: The plain spelling of each value, where they can be listed.
    choices: tuple[str, ...] = ()
    minimum: int | None = None
    pattern: str | None = None

    def parse(self, value: object) -> T:
        try:
            return self.convert(str(value).strip().lower())
        except (KeyError, ValueError):
            raise errors.FlavorError(
                f'{self.name} must be {self.values}, not {value!r}'
            ) from None

    def get(self, extra_specs: Mapping[str, str]) -> T | None:
        """Return the key's value in a flavor, or None if it is unset."""
        if self.name not in extra_specs:
            return None
        return self.parse(extra_specs[self.name])


def boolean(name: str, title: str = '', description: str = '') -> Key[bool]:
    table = dict.fromkeys(TRUE, True) | dict.fromkeys(FALSE, False)
    return Key(
        name, title, description, 'true or false', table.__getitem__, bool
    )


def integer(
    name: str, minimum: int, title: str = '', description: str = ''
) -> Key[int]:
    def convert(text: str) -> int:
        if not re.fullmatch(r'[0-9]{1,9}', text) or int(text) < minimum:
            raise ValueError(text)
        return int(text)

    values = f'a whole number of at least {minimum}'
    return Key(name, title, description, values, convert, int, minimum=minimum)


def _cpu_model(text: str) -> str:
    if not re.fullmatch(CPU_MODEL_PATTERN, text, re.IGNORECASE | re.ASCII):
        raise ValueError(text)
    return text


_LEVELS: dict[str, Level | None] = {
    **{level.value: level for level in Level},
    **dict.fromkeys(TRUE, Level.CCX),
    **dict.fromkeys(('none', *FALSE)),
}
_SEV: dict[str, Sev | None] = {
    **{model.value: model for model in Sev},
    **dict.fromkeys(TRUE, Sev.SEV),
    **dict.fromkeys(FALSE),
}

L3_PINNING = Key(
    'hw:l3_pinning',
    'L3 pinning',
    'What the guest owns. ccd: whole CCDs, the fewest that hold it. ccx (or '
    'true): whole L3 domains, the fewest that hold it. core: whole cores, in '
    'the fewest L3 domains that have room; the L3 may be shared. thread: one '
    'CPU for each vCPU, in the fewest L3 domains, with no fence; an odd vCPU '
    'may share a core with another guest. auto: whole CCDs if it fills them '
    'exactly, else whole L3 domains if it fills them exactly, else as core. '
    'none (or false): plain Nova. Needs hw:cpu_policy=dedicated or mixed, '
    'from the flavor or the image.',
    'ccd, ccx, core, thread, auto, none, true or false',
    _LEVELS.__getitem__,
    choices=(*map(str, Level), 'none'),
)
L3_DOMAINS = integer(
    'hw:l3_domains',
    1,
    'L3 domains',
    'Spread the pinned vCPUs evenly over exactly this many L3 domains, on '
    'different CCDs where the level and the free space allow. Needs '
    'hw:l3_pinning=ccd, ccx or core, and must divide evenly into the vCPUs '
    'and the cells.',
)
L3_MAX_FENCED = integer(
    'hw:l3_max_fenced',
    0,
    'Most fenced CPUs',
    'Refuse a host where owning its units would leave more than this many '
    'CPUs idle. Needs hw:l3_pinning.',
)
L3_TOPOLOGY = Key(
    'hw:l3_topology',
    'L3 topology',
    'How the guest is shown its L3 boundaries. dies (the default): a die '
    'each. sockets: a socket each. flat: one L3 for each NUMA cell. A guest '
    'that does not own whole L3 domains, or has hw:cpu_policy=mixed, is '
    'always shown flat. Needs hw:l3_pinning.',
    'dies, sockets or flat',
    L3Topology,
    choices=tuple(map(str, L3Topology)),
)
L3_AFFINITY = boolean(
    'hw:l3_affinity',
    'L3 affinity',
    'Keep the vCPUs that float in a few L3 domains, which the host widens '
    'when the guest waits for CPU. The guest is shown a socket for each NUMA '
    'cell, unless the flavor or the image gives a CPU topology. false: never '
    'do so, even on a host with [epyc] l3_affinity = all. true contradicts '
    'hw:cpu_policy=dedicated.',
)
NUMA_MAX_NODES = integer(
    'hw:numa_max_nodes',
    1,
    'Most NUMA nodes',
    'Give the guest the fewest equal NUMA cells that its host has room for, '
    'from hw:numa_nodes (or 1) up to this many. The vCPUs and the memory must '
    'divide into the cells. Needs hw:l3_pinning, and contradicts '
    'hw:numa_cpus.N and hw:numa_mem.N.',
)
NUMA_DISTANCES = boolean(
    'hw:numa_distances',
    'NUMA distances',
    'Give the guest the distance table of its host nodes. On by default with '
    'hw:l3_pinning. Needs a guest with a NUMA topology.',
)
CPU_MODEL = Key(
    'hw:epyc_cpu_model',
    'EPYC CPU model',
    'The CPU model of the guest. auto (the default with hw:l3_pinning): '
    'replace host-passthrough with the named EPYC model of the host, keeping '
    'nested virtualisation, the address width and the PMU. host: keep what '
    'nova.conf chooses. A name such as EPYC-Milan: that model.',
    'auto, host or a model name such as EPYC-Milan',
    _cpu_model,
    pattern=CPU_MODEL_PATTERN,
)
LOW_LATENCY = boolean(
    'hw:epyc_low_latency',
    'Low latency',
    'Tell the guest that its CPUs are its own, so that Linux polls for a '
    'short time before an idle vCPU sleeps. Also choose a timer policy that '
    'leaves AVIC on. Needs hw:cpu_policy=dedicated in the flavor.',
)
IO_THREAD = boolean(
    'hw:epyc_io_thread',
    'I/O thread',
    'Serve the virtio disks and the virtio SCSI controller of the guest in a '
    'thread of their own. It runs on the fence of the guest, or with the '
    'emulator thread if there is no fence. Needs hw:l3_pinning.',
)
DEVICE_NODES = boolean(
    'hw:epyc_device_nodes',
    'NUMA nodes of devices',
    'Show each passthrough device, SR-IOV port and mediated device on the '
    'NUMA cell that it is near. Needs a flavor with a NUMA topology, and has '
    'no effect unless the machine type is q35.',
)
STATIC_MEMORY = boolean(
    'hw:static_memory',
    'Static memory',
    'Lock the memory of the guest, never merge it, and never give free pages '
    'back to the host. On by default with hw:l3_pinning and huge pages. '
    'Needs hw:mem_page_size. libvirt then lets the QEMU process lock any '
    'amount of host memory.',
)
SEV = Key(
    'hw:sev',
    'Encrypted memory',
    'Encrypt the memory of the guest with AMD SEV (sev or true), SEV-ES '
    '(sev-es, from Nova 32) or SEV-SNP (sev-snp, from Nova 34). It is a '
    'second spelling of hw:mem_encryption and hw:mem_encryption_model, and '
    'needs the same UEFI and q35 image.',
    'sev, sev-es, sev-snp, true or false',
    _SEV.__getitem__,
    choices=(*map(str, Sev), 'false'),
)

KEYS = (
    L3_PINNING,
    L3_DOMAINS,
    L3_MAX_FENCED,
    L3_TOPOLOGY,
    L3_AFFINITY,
    NUMA_MAX_NODES,
    NUMA_DISTANCES,
    CPU_MODEL,
    LOW_LATENCY,
    IO_THREAD,
    DEVICE_NODES,
    STATIC_MEMORY,
    SEV,
)
NAMES = frozenset(key.name for key in KEYS)
