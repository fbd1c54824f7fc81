# SPDX-License-Identifier: Apache-2.0
"""Our own keys of one flavor, read and checked against each other."""

from collections.abc import Mapping
import dataclasses

from nova_epyc import errors
from nova_epyc.allocation import vocabulary
from nova_epyc.allocation.vocabulary import Level
from nova_epyc.allocation.vocabulary import Sev
from nova_epyc.allocation.vocabulary import View


@dataclasses.dataclass(frozen=True)
class Spec:
    level: Level | None = None
    domains: int | None = None
    max_fenced: int | None = None
    view: View = View.DIES
    distances: bool = False
    #: ``auto``, ``host`` or a model name in lower case.
    cpu_model: str = 'host'
    #: None leaves it to the page size that the guest is given.
    static_memory: bool | None = False
    sev: Sev | None = None

    @property
    def needs_driver(self) -> bool:
        """Whether a host with Nova's stock driver would fall short."""
        return bool(
            self.level
            or self.distances
            or self.static_memory
            or self.cpu_model != 'host'
        )


PLAIN = Spec()


def parse(extra_specs: Mapping[str, str]) -> Spec:
    """Read our keys.

    :raises FlavorError: if one is unreadable, or they contradict each other.
    """
    if vocabulary.NAMES.isdisjoint(extra_specs):
        return PLAIN
    level = vocabulary.L3_PINNING.get(extra_specs)
    domains = vocabulary.L3_DOMAINS.get(extra_specs)
    max_fenced = vocabulary.L3_MAX_FENCED.get(extra_specs)
    view = vocabulary.L3_TOPOLOGY.get(extra_specs)
    distances = vocabulary.NUMA_DISTANCES.get(extra_specs)
    static_memory = vocabulary.STATIC_MEMORY.get(extra_specs)
    cpu_model = vocabulary.CPU_MODEL.get(extra_specs)

    if level is None:
        for key in (
            vocabulary.L3_DOMAINS,
            vocabulary.L3_MAX_FENCED,
            vocabulary.L3_TOPOLOGY,
        ):
            if key.name in extra_specs:
                raise errors.FlavorError(f'{key.name} needs hw:l3_pinning')
    if domains and level is Level.AUTO:
        raise errors.FlavorError(
            'hw:l3_domains needs hw:l3_pinning=ccd, ccx or core, not auto'
        )
    return Spec(
        level=level,
        domains=domains,
        max_fenced=max_fenced,
        view=view or View.DIES,
        distances=bool(level) if distances is None else distances,
        cpu_model=cpu_model or ('auto' if level else 'host'),
        static_memory=static_memory if level else bool(static_memory),
        sev=_sev(extra_specs),
    )


def _sev(extra_specs: Mapping[str, str]) -> Sev | None:
    if vocabulary.SEV.name not in extra_specs:
        return None
    sev = vocabulary.SEV.get(extra_specs)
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
    return sev
