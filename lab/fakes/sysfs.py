# SPDX-License-Identifier: Apache-2.0
"""Write the /sys/devices/system trees from which libvirt learns a host."""

from collections.abc import Iterable, Mapping
import pathlib

from lab import cpulist
from lab import machines

_NODE_KIB = 128 * 1024 * 1024
#: Per node, by size in KiB. They are only counted: no guest can map them.
_HUGE_PAGES = {2048: 0, 1024 * 1024: 100}


def write(machine: machines.Machine, root: pathlib.Path) -> None:
    """Write ``cpu`` and ``node`` under ``root``."""
    for name, ids in (('cpu', machine.cpus), ('node', machine.nodes)):
        states = ('online', 'present', 'possible')
        _write_files(root / name, dict.fromkeys(states, cpulist.unparse(ids)))
    for cpu in machine.cpus.values():
        _write_cpu(machine, cpu, root / f'cpu/cpu{cpu.id}')
    for node in machine.nodes:
        _write_node(machine, node, root / f'node/node{node}')


def _write_cpu(
    machine: machines.Machine, cpu: machines.Cpu, path: pathlib.Path
) -> None:
    siblings = machine.sharing('core', [cpu.id])
    _write_files(
        path,
        {
            'online': 1,
            'topology/physical_package_id': cpu.socket,
            'topology/die_id': 0,
            'topology/core_id': cpu.core,
            'topology/thread_siblings_list': cpulist.unparse(siblings),
            'topology/thread_siblings': _as_mask(siblings),
        },
    )
    caches = (
        (1, 'Data', '32K', cpu.core, siblings),
        (1, 'Instruction', '32K', cpu.core, siblings),
        (2, 'Unified', '512K', cpu.core, siblings),
        (3, 'Unified', '16384K', cpu.l3, machine.sharing('l3', [cpu.id])),
    )
    for index, (level, kind, size, cache_id, sharers) in enumerate(caches):
        _write_files(
            path / f'cache/index{index}',
            {
                'id': cache_id,
                'level': level,
                'type': kind,
                'size': size,
                'shared_cpu_list': cpulist.unparse(sharers),
            },
        )


def _write_node(
    machine: machines.Machine, node: int, path: pathlib.Path
) -> None:
    cpus = [cpu.id for cpu in machine.cpus.values() if cpu.node == node]
    distances = (machine.distance(node, other) for other in machine.nodes)
    _write_files(
        path,
        {
            'cpulist': cpulist.unparse(cpus),
            'cpumap': _as_mask(cpus),
            'distance': ' '.join(map(str, distances)),
            'meminfo': f'Node {node} MemTotal: {_NODE_KIB} kB\n'
            f'Node {node} MemFree: {_NODE_KIB} kB',
        },
    )
    for size, count in _HUGE_PAGES.items():
        _write_files(
            path / f'hugepages/hugepages-{size}kB',
            dict.fromkeys(('nr_hugepages', 'free_hugepages'), count),
        )
    for cpu in cpus:
        (path / f'cpu{cpu}').symlink_to(f'../../cpu/cpu{cpu}')


def _write_files(path: pathlib.Path, files: Mapping[str, object]) -> None:
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(f'{content}\n')


def _as_mask(ids: Iterable[int]) -> str:
    """Format ids as the kernel's comma-separated 32-bit words."""
    mask = sum(1 << n for n in ids)
    shifts = reversed(range(0, mask.bit_length(), 32))
    return ','.join(f'{mask >> shift & 0xFFFFFFFF:08x}' for shift in shifts)
