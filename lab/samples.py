# SPDX-License-Identifier: Apache-2.0
"""Guests too large for the lab to boot, whose XML libvirt must still take."""

import dataclasses
import functools
import json
import sys

from lab import layout
from lab import processes

#: The tuning guide's host, with its 200 huge pages of 1 GiB.
REFERENCE = 'reference'


@dataclasses.dataclass(frozen=True)
class Sample:
    name: str
    #: ``REFERENCE``, or a part and perhaps its NPS: ``2x7763/4``.
    host: str
    vcpus: int
    #: Extra specs besides ``hw:cpu_policy=dedicated``, without their ``hw:``.
    specs: str
    #: Sockets, dies, cores and threads, as QEMU must be told them.
    shape: tuple[int, int, int, int]
    memory_gib: int = 2
    q35: bool = False
    #: More that QEMU's command line must hold.
    arguments: tuple[str, ...] = ()
    #: The host's ``[libvirt] cpu_models``; None is ``host-passthrough``.
    cpu_model: str | None = None
    #: What QEMU's command line must not hold.
    forbidden: tuple[str, ...] = ()
    #: Whether the host has SEV-SNP, and the image suits it.
    snp: bool = False
    #: The GPUs of the host, all of which the guest gets.
    gpus: int = 0


_STATIC = ('mem-lock=on', 'mem-merge=off', 'hugepages-1G')
_DISTANCES = ('dist,src=0,dst=1,val=32', 'dist,src=1,dst=0,val=32')
LIMITED_WIDTH = 'host-phys-bits-limit=48'
NO_DMA_TRANSLATION = '"dma-translation":false'
_SPLIT = 'kernel_irqchip=split'
_X2APIC = (
    'intel-iommu',
    '"eim":"on"',
    '"aw-bits":48',
    NO_DMA_TRANSLATION,
    _SPLIT,
)
_WAITS = ('kvm-pv-unhalt=on', 'kvm-poll-control=on')
_LOW_LATENCY = (
    'kvm-hint-dedicated=on',
    'kvm-poll-control=on',
    'kvm-pit.lost_tick_policy=discard',
)
_IO_THREAD = '"iothread":"iothread1"'
# What a named model must be given when it replaces host-passthrough.
_AS_HOST = ('svm=on', 'pmu=on', 'host-phys-bits=on')
_CCX = 'l3_pinning=ccx'


def _row(
    vcpus: int, memory_gib: int, level: str, shape: tuple[int, int, int, int]
) -> Sample:
    """Describe a row of the tuning guide's table of guests."""
    cells = shape[0]
    distances = _DISTANCES if cells > 1 else ()
    return Sample(
        f'reference row of {vcpus} vCPUs',
        REFERENCE,
        vcpus,
        f'l3_pinning={level} mem_page_size=1GB numa_nodes={cells}',
        shape,
        memory_gib,
        q35=cells > 1,
        arguments=(
            '-cpu EPYC-Rome,',
            *_AS_HOST,
            LIMITED_WIDTH,
            *_STATIC,
            *distances,
        ),
        forbidden=_WAITS,
    )


VERSIONED = Sample(
    'a versioned model',
    '2x7763',
    32,
    _CCX,
    (1, 2, 8, 2),
    cpu_model='EPYC-Milan-v2',
)

GPUS = Sample(
    'GPUs on two cells',
    REFERENCE,
    2,
    f'{_CCX} numa_nodes=2 epyc_device_nodes=true epyc_io_thread=true',
    (2, 1, 1, 1),
    memory_gib=1,
    q35=True,
    gpus=3,
    arguments=('pxb-pcie', '"numa_node":1', _IO_THREAD),
    cpu_model='EPYC-Rome',
)

ALL = (
    GPUS,
    Sample(
        'low latency and an I/O thread',
        REFERENCE,
        6,
        f'{_CCX} epyc_low_latency=true epyc_io_thread=true',
        (1, 1, 3, 2),
        arguments=(*_LOW_LATENCY, _IO_THREAD),
    ),
    _row(240, 200, 'ccx', (2, 15, 4, 2)),
    _row(120, 100, 'ccx', (1, 15, 4, 2)),
    _row(56, 50, 'ccx', (1, 7, 4, 2)),
    _row(24, 20, 'ccx', (1, 3, 4, 2)),
    _row(16, 14, 'ccd', (1, 2, 4, 2)),
    _row(8, 6, 'ccx', (1, 1, 4, 2)),
    _row(4, 3, 'core', (1, 1, 2, 2)),
    _row(2, 1, 'core', (1, 1, 1, 2)),
    _row(1, 1, 'core', (1, 1, 1, 1)),
    Sample('uneven dies', REFERENCE, 12, _CCX, (1, 2, 3, 2)),
    Sample('a core per die', REFERENCE, 10, _CCX, (1, 5, 1, 2)),
    Sample('auto', REFERENCE, 16, 'l3_pinning=auto', (1, 2, 4, 2)),
    Sample('spread', REFERENCE, 8, f'{_CCX} l3_domains=4', (1, 4, 1, 2)),
    Sample('no SMT', REFERENCE, 8, f'{_CCX} cpu_threads=1', (1, 2, 4, 1)),
    Sample('flat', REFERENCE, 16, f'{_CCX} l3_topology=flat', (1, 1, 8, 2)),
    Sample(
        'sockets', REFERENCE, 16, f'{_CCX} l3_topology=sockets', (2, 1, 4, 2)
    ),
    Sample(
        'explicit shape',
        REFERENCE,
        16,
        f'{_CCX} cpu_sockets=4 cpu_cores=2',
        (4, 1, 2, 2),
    ),
    Sample(
        'mixed',
        REFERENCE,
        6,
        f'{_CCX} cpu_policy=mixed cpu_dedicated_mask=2-5',
        (1, 1, 6, 1),
        arguments=_WAITS,
    ),
    Sample(
        'realtime with an isolated emulator',
        REFERENCE,
        6,
        f'{_CCX} cpu_realtime=yes emulator_threads_policy=isolate',
        (1, 1, 3, 2),
    ),
    Sample('Naples', '2x7451', 24, f'{_CCX} numa_nodes=2', (2, 2, 3, 2)),
    VERSIONED,
    Sample(
        'a versioned model in the flavor',
        '2x9654',
        32,
        f'{_CCX} epyc_cpu_model=EPYC-Genoa-v1',
        (1, 2, 8, 2),
        arguments=(*_AS_HOST, LIMITED_WIDTH),
    ),
    Sample(
        'Turin',
        '2x9755',
        32,
        _CCX,
        (1, 2, 8, 2),
        arguments=_AS_HOST,
        forbidden=(LIMITED_WIDTH,),
    ),
    Sample(
        'Turin by name',
        '2x9755',
        32,
        _CCX,
        (1, 2, 8, 2),
        cpu_model='EPYC-Turin',
    ),
    Sample(
        "another vendor's model",
        REFERENCE,
        16,
        _CCX,
        (2, 1, 4, 2),
        arguments=('-cpu Nehalem',),
        cpu_model='Nehalem',
    ),
    Sample(
        'host-passthrough left alone',
        REFERENCE,
        16,
        f'{_CCX} epyc_cpu_model=host',
        (2, 1, 4, 2),
        arguments=('migratable=on',),
    ),
    Sample('four cells', '2x7763/4', 64, f'{_CCX} numa_nodes=4', (4, 1, 8, 2)),
    Sample(
        'APIC ids past 255',
        '2x9654',
        240,
        f'{_CCX} numa_nodes=2 l3_domains=20',
        (2, 10, 6, 2),
        q35=True,
        arguments=_X2APIC,
    ),
    Sample(
        'SEV-SNP with APIC ids past 255',
        '2x9654',
        240,
        f'{_CCX} numa_nodes=2 l3_domains=20 mem_page_size=small '
        'static_memory=true mem_encryption=true '
        'mem_encryption_model=amd-sev-snp',
        (2, 10, 6, 2),
        q35=True,
        snp=True,
        arguments=(_SPLIT, 'mem-merge=off'),
        forbidden=('intel-iommu', 'mem-lock=on'),
    ),
    Sample(
        'more than 255 vCPUs',
        '2x9654',
        288,
        f'{_CCX} numa_nodes=2 epyc_cpu_model=EPYC-Milan',
        (2, 9, 8, 2),
        q35=True,
        arguments=_X2APIC,
    ),
    Sample(
        'memory past 1 TiB',
        '2x7763',
        32,
        f'{_CCX} numa_nodes=2',
        (2, 1, 8, 2),
        memory_gib=1200,
        arguments=('phys-bits=42',),
        cpu_model='EPYC-Milan',
    ),
)


@functools.cache
def written() -> dict[str, str]:
    """Return the XML that Nova and the driver write, by sample name."""
    # Cached, because two scenarios need it and it takes a cloud to write.
    output = layout.RUN / 'samples.json'
    processes.run([sys.executable, '-P', '-m', 'lab.sample_xml', output])
    return dict(json.loads(output.read_text()))
