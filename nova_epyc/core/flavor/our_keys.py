# SPDX-License-Identifier: Apache-2.0
"""Our own keys of one flavor, read and checked against each other."""

from collections.abc import Mapping
import dataclasses
import functools

from nova_epyc import errors
from nova_epyc.core.flavor import chosen_cells
from nova_epyc.core.flavor import spelling
from nova_epyc.core.flavor import vocabulary
from nova_epyc.core.flavor.vocabulary import L3Topology
from nova_epyc.core.flavor.vocabulary import Level
from nova_epyc.core.flavor.vocabulary import Sev
from nova_epyc.core.topology.hostmap import Feature


@dataclasses.dataclass(frozen=True)
class Spec:
    level: Level | None = None
    domains: int | None = None
    max_fenced: int | None = None
    max_nodes: int | None = None
    view: L3Topology = L3Topology.DIES
    distances: bool = False
    #: The CPU model: ``auto``, ``host`` or a model name in lower case.
    cpu_model: str = 'host'
    #: Whether memory is locked. None lets the page size decide.
    static_memory: bool | None = False
    sev: Sev | None = None
    #: Whether the guest gets a home. None lets the host decide.
    affinity: bool | None = None
    low_latency: bool = False
    io_thread: bool = False
    device_nodes: bool = False

    @property
    def is_ours(self) -> bool:
        """Whether a key of ours asks for more than stock Nova does."""
        return self not in (PLAIN, _WITHOUT_AFFINITY)

    @property
    def pins_l3(self) -> bool:
        """Whether our allocator chooses the CPUs, and not Nova."""
        return self.level is not None

    @property
    def needs_driver(self) -> bool:
        """Whether a host with Nova's stock driver would fall short."""
        return bool(
            self.pins_l3
            or self.distances
            or self.static_memory
            or self.cpu_model != 'host'
            or self.low_latency
            or self.io_thread
            or self.device_nodes
        )

    @property
    def uses_driver(self) -> bool:
        """Whether our driver changes the guest's XML, for a need or a hint."""
        return self.needs_driver or bool(self.affinity)

    @functools.cached_property
    def features(self) -> frozenset[str]:
        """The features that a host's release of nova-epyc must have."""
        asked = {
            Feature.THREAD: self.level is Level.THREAD,
            Feature.MAX_NODES: self.max_nodes is not None,
            Feature.LOW_LATENCY: self.low_latency,
            Feature.IO_THREAD: self.io_thread,
            Feature.DEVICE_NODES: self.device_nodes,
        }
        return frozenset(name for name, wanted in asked.items() if wanted)


PLAIN = Spec()
_WITHOUT_AFFINITY = Spec(affinity=False)
_NEED_A_LEVEL = (
    vocabulary.L3_DOMAINS,
    vocabulary.L3_MAX_FENCED,
    vocabulary.L3_TOPOLOGY,
    vocabulary.NUMA_MAX_NODES,
)


def faults(extra_specs: Mapping[str, str]) -> list[str]:
    """List what is wrong with our keys, whatever the image and the size.

    Typos come alone, since a contradiction may be only their result.
    """
    found = spelling.faults(extra_specs)
    try:
        parse(extra_specs)
    except errors.FlavorError as error:
        return found or [str(error)]
    return found


def usable(extra_specs: Mapping[str, str]) -> Mapping[str, str]:
    """Return a guest's extra specs, less our keys that can have no effect.

    Stock Nova boots a guest whatever our keys say, and nobody can edit that
    guest's copy of its flavor. It must go on working, with the keys that can
    be read.
    """
    if vocabulary.NAMES.isdisjoint(extra_specs):
        return extra_specs
    kept = {
        name: value
        for name, value in chosen_cells.remove(extra_specs).items()
        if not spelling.is_bad_value(name, value)
    }
    idle = _without_effect(kept)
    return {name: value for name, value in kept.items() if name not in idle}


def read(extra_specs: Mapping[str, str]) -> Spec:
    """Read the keys of a flavor that Nova has accepted. It never fails."""
    return _spec(usable(extra_specs))


def needing_driver(extra_specs: Mapping[str, str]) -> list[str]:
    """Return the keys of a flavor that Nova's stock driver would ignore."""
    return [
        name
        for name, value in usable(extra_specs).items()
        if _spec({name: value}).needs_driver
    ]


def parse(extra_specs: Mapping[str, str]) -> Spec:
    """Read our keys.

    :raises FlavorError: if one is unreadable, or they contradict each other.
    """
    spec = _spec(extra_specs)
    for name, why in _without_effect(extra_specs).items():
        raise errors.FlavorError(f'{name} {why}')
    if vocabulary.SEV.name in extra_specs:
        _check_sev(spec.sev, extra_specs)
    return spec


def _spec(extra_specs: Mapping[str, str]) -> Spec:
    if vocabulary.NAMES.isdisjoint(extra_specs):
        return PLAIN
    level = vocabulary.L3_PINNING.get(extra_specs)
    distances = vocabulary.NUMA_DISTANCES.get(extra_specs)
    static_memory = vocabulary.STATIC_MEMORY.get(extra_specs)
    cpu_model = vocabulary.CPU_MODEL.get(extra_specs)
    return Spec(
        level=level,
        domains=vocabulary.L3_DOMAINS.get(extra_specs),
        max_fenced=vocabulary.L3_MAX_FENCED.get(extra_specs),
        max_nodes=vocabulary.NUMA_MAX_NODES.get(extra_specs),
        view=vocabulary.L3_TOPOLOGY.get(extra_specs) or L3Topology.DIES,
        distances=bool(level) if distances is None else distances,
        cpu_model=cpu_model or ('auto' if level else 'host'),
        static_memory=static_memory if level else bool(static_memory),
        sev=vocabulary.SEV.get(extra_specs),
        affinity=vocabulary.L3_AFFINITY.get(extra_specs),
        low_latency=bool(vocabulary.LOW_LATENCY.get(extra_specs)),
        io_thread=bool(vocabulary.IO_THREAD.get(extra_specs)),
        device_nodes=bool(vocabulary.DEVICE_NODES.get(extra_specs)),
    )


def _without_effect(extra_specs: Mapping[str, str]) -> dict[str, str]:
    """Map each key of ours that others leave without effect to the reason."""
    level, found = vocabulary.L3_PINNING.get(extra_specs), {}
    if level is None:
        found = {key.name: 'needs hw:l3_pinning' for key in _NEED_A_LEVEL}
    elif level in (Level.AUTO, Level.THREAD):
        why = f'needs hw:l3_pinning=ccd, ccx or core, not {level}'
        found = {vocabulary.L3_DOMAINS.name: why}
    if level and (fixed := _fixes_the_cells(extra_specs)):
        found[vocabulary.NUMA_MAX_NODES.name] = f'contradicts {fixed}'
    dedicated = extra_specs.get('hw:cpu_policy') == 'dedicated'
    if dedicated and vocabulary.L3_AFFINITY.get(extra_specs):
        found[vocabulary.L3_AFFINITY.name] = (
            'contradicts hw:cpu_policy=dedicated, under which no vCPU floats'
        )
    # These ask the flavor alone, so that no image can make a boot fail.
    if not dedicated and vocabulary.LOW_LATENCY.get(extra_specs):
        found[vocabulary.LOW_LATENCY.name] = (
            'needs hw:cpu_policy=dedicated in the flavor, so that no vCPU '
            'floats'
        )
    if level is None and vocabulary.IO_THREAD.get(extra_specs):
        found[vocabulary.IO_THREAD.name] = 'needs hw:l3_pinning'
    if vocabulary.DEVICE_NODES.get(extra_specs) and not (
        level or _has_cells(extra_specs)
    ):
        found[vocabulary.DEVICE_NODES.name] = (
            'needs a flavor with a NUMA topology: set hw:numa_nodes, '
            'hw:mem_page_size or hw:cpu_policy=dedicated'
        )
    return {name: why for name, why in found.items() if name in extra_specs}


def _has_cells(extra_specs: Mapping[str, str]) -> bool:
    """Tell whether Nova gives a flavor NUMA cells, whatever the image."""
    keys = 'hw:numa_nodes', 'hw:mem_page_size', 'hw:pmem', 'resources:PCPU'
    pinned = extra_specs.get('hw:cpu_policy') in ('dedicated', 'mixed')
    return pinned or any(map(extra_specs.get, keys))


def _fixes_the_cells(extra_specs: Mapping[str, str]) -> str | None:
    """Return the key of Nova's, if any, that fixes the number of cells."""
    most = vocabulary.NUMA_MAX_NODES.get(extra_specs)
    least = extra_specs.get('hw:numa_nodes', '').strip()
    if most and least.isdecimal() and int(least) > most:
        return f'hw:numa_nodes={least}'
    by_hand = ('hw:numa_cpus.', 'hw:numa_mem.')
    return min((k for k in extra_specs if k.startswith(by_hand)), default=None)


def _check_sev(sev: Sev | None, extra_specs: Mapping[str, str]) -> None:
    said = f'hw:sev={extra_specs[vocabulary.SEV.name]}'
    encrypted = vocabulary.boolean('hw:mem_encryption').get(extra_specs)
    if encrypted is not None and encrypted != bool(sev):
        raise errors.FlavorError(
            f'{said} contradicts hw:mem_encryption='
            f'{extra_specs["hw:mem_encryption"]}'
        )
    model = extra_specs.get('hw:mem_encryption_model')
    if sev and model and model != sev.nova_model:
        raise errors.FlavorError(
            f'{said} contradicts hw:mem_encryption_model={model}'
        )
