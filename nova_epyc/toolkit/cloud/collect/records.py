# SPDX-License-Identifier: Apache-2.0
"""Reads the versioned objects that Nova stores with an instance.

Nova's own loaders save old records back in a newer form, which a read-only
tool must not do, and take minutes over a large cloud.
"""

from collections.abc import Mapping
import dataclasses
import json
import math
import re
from typing import Any, NamedTuple

from nova_epyc.core.flavor import pci
from nova_epyc.core.flavor import spelling
from nova_epyc.core.flavor.request import Cell
from nova_epyc.core.guest import cpu_model
from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory

# Only what bears on placement. Other extra specs can hold anything.
_KEPT_SPECS = re.compile(
    r'(hw|epyc|accel|capabilities|pci_passthrough|(resources|trait)[\w-]*):'
)

#: CPU features, each with the first EPYC model that has it, newest first.
_FIRST_MODEL_WITH = {
    'avx512f': 'EPYC-Genoa',
    'vaes': 'EPYC-Milan',
    'clwb': 'EPYC-Rome',
}

Fields = Mapping[str, Any]


class Flavors(NamedTuple):
    """A guest's flavors before a resize, after it, and now."""

    source: inventory.Flavor
    destination: inventory.Flavor
    current: inventory.Flavor


def fields(primitive: Any) -> Fields:
    """Return a stored object's fields, or none for a null or older form."""
    if isinstance(primitive, str):
        primitive = json.loads(primitive)
    return (primitive or {}).get('nova_object.data') or {}


def flavor(
    stored: Any, aliases: Mapping[str, pci.DeviceRequest]
) -> inventory.Flavor:
    """Convert Nova's ``Flavor``, or its stored fields."""
    return inventory.Flavor(
        name=stored['name'] or stored['flavorid'],
        vcpus=stored['vcpus'],
        memory_mib=stored['memory_mb'],
        extra_specs={
            key: str(value)
            for key, value in sorted((stored.get('extra_specs') or {}).items())
            if _KEPT_SPECS.match(key)
            or spelling.is_ours(key)
            or key in admission.UNFOLLOWED_SPECS
        },
        root_gib=stored['root_gb'] or 0,
        scratch_gib=(stored['ephemeral_gb'] or 0)
        + -(-(stored['swap'] or 0) // 1024),
        id=stored['flavorid'],
        aliases=aliases,
    )


def flavors(
    text: str,
    aliases: Mapping[str, pci.DeviceRequest],
    bootable: Mapping[str, Any],
) -> Flavors:
    """Read a guest's copies of its flavors.

    :param bootable: Nova's present flavors, by name.
    """

    def copy(primitive: Any) -> inventory.Flavor:
        own = fields(primitive)
        now = bootable.get(own['name'], own)
        outdated = _aggregate_specs(own) != _aggregate_specs(now)
        return dataclasses.replace(flavor(own, aliases), outdated=outdated)

    stored = json.loads(text)
    current = copy(stored['cur'])
    old, new = (
        copy(stored[key]) if stored.get(key) else current
        for key in ('old', 'new')
    )
    return Flavors(old, new, current)


def _aggregate_specs(stored: Any) -> dict[str, str]:
    """Return the specs that ``AggregateInstanceExtraSpecsFilter`` reads."""
    return {
        key: value
        for key, value in (stored.get('extra_specs') or {}).items()
        if ':' not in key or key.startswith('aggregate_instance_extra_specs:')
    }


def cells(topology: Any) -> tuple[AssignedCell, ...]:
    """Read an ``InstanceNUMATopology``."""
    return tuple(
        AssignedCell(
            cell['id'],
            _vcpus(cell),
            cell['memory'],
            {
                int(vcpu): cpu
                for vcpu, cpu in (cell.get('cpu_pinning_raw') or {}).items()
            },
            cpuset.of(cell.get('cpuset_reserved') or ()),
            cell.get('pagesize'),
        )
        for cell in map(fields, fields(topology).get('cells', ()))
    )


def wanted_cells(topology: Any) -> tuple[Cell, ...]:
    """Read the ``InstanceNUMATopology`` of a guest that is on no host."""
    return tuple(
        Cell(
            _vcpus(cell),
            cpuset.of(cell.get('pcpuset') or ()),
            cell['memory'],
            cell.get('pagesize'),
        )
        for cell in map(fields, fields(topology).get('cells', ()))
    )


def _vcpus(cell: Fields) -> cpuset.Mask:
    return cpuset.of([*cell['cpuset'], *(cell.get('pcpuset') or ())])


def cpu(vcpu_model: str | None) -> tuple[tuple[int, int] | None, str | None]:
    """Return a guest's (cores per die, threads), and its named CPU model."""
    stored = fields(vcpu_model)
    topology = fields(stored.get('topology'))
    shape = topology.get('cores'), topology.get('threads')
    if shape[0] and shape[1]:
        return (shape[0], shape[1]), stored.get('model')
    return None, stored.get('model')


def processor(cpu_info: str | None, topology: Any) -> inventory.Processor:
    """Read a compute node's ``cpu_info`` and its ``NUMATopology``."""
    try:
        info = dict(json.loads(cpu_info or '{}'))
    except (ValueError, TypeError):
        # Other drivers than libvirt's store any text.
        info = {}
    model = info.get('model') or ''
    if info.get('vendor') == 'AMD':
        # libvirt names an older model if the host lacks one minor feature.
        features = info.get('features') or ()
        shown = (m for f, m in _FIRST_MODEL_WITH.items() if f in features)
        model = max(model, next(shown, model), key=cpu_model.age)
    counts = info.get('topology') or {}
    cores = (
        cpuset.of(core)
        for cell in map(fields, fields(topology).get('cells', ()))
        for core in cell.get('siblings') or ()
    )
    return inventory.Processor(
        architecture=info.get('arch') or '',
        vendor=info.get('vendor') or '',
        model=model,
        most_cpus=math.prod(
            counts.get(key) or 0
            for key in ('cells', 'sockets', 'cores', 'threads')
        ),
        cores=' '.join(map(cpuset.to_text, sorted(filter(None, cores)))),
    )
