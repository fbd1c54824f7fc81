# SPDX-License-Identifier: Apache-2.0
"""A host as Placement has it: traits, inventories and their usage."""

from collections.abc import Iterator, Mapping, Sequence
import dataclasses
import functools
from typing import NamedTuple

from nova_epyc.core.allocation.refusals import Code
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.allocation.state import NodeState
from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor import traits
from nova_epyc.core.flavor import vocabulary
from nova_epyc.core.flavor.needs import Needs
from nova_epyc.core.topology import hostmap

#: Nova's default ``cpu_allocation_ratio``.
DEFAULT_CPU_RATIO = 4.0
_UNLIMITED = 1 << 30


class Inventory(NamedTuple):
    #: The total less what is reserved, times the allocation ratio.
    capacity: int
    used: int = 0
    #: The most that one guest may take, where it is known.
    max_unit: int | None = None


class Provider(NamedTuple):
    """A resource provider."""

    traits: frozenset[str]
    inventories: Mapping[str, Inventory]

    def offers(self, name: str, wanted: Needs) -> bool:
        """Say whether a guest could take a resource class from here."""
        return name in self.inventories and (
            name != needs.ENCRYPTION
            or wanted.encryption in (None, *self.traits)
        )


class _Resource(NamedTuple):
    """What a guest needs of one resource class, and what the host has."""

    name: str
    needed: int
    free: int
    max_unit: int | None

    @property
    def too_large(self) -> bool:
        return self.max_unit is not None and self.needed > self.max_unit

    @property
    def guests(self) -> int:
        return 0 if self.too_large else self.free // self.needed


@dataclasses.dataclass(frozen=True)
class ProviderTree:
    #: The host's own provider first, then any below it.
    """The tree of resource providers of one host."""

    providers: tuple[Provider, ...] = ()
    #: For an imagined host, the traits and resource classes that are known.
    #: The host is assumed to have any other that a guest needs.
    known: frozenset[str] | None = None

    @property
    def own_traits(self) -> frozenset[str]:
        return self.providers[0].traits if self.providers else frozenset()

    @functools.cached_property
    def _all_traits(self) -> frozenset[str]:
        return frozenset().union(*(each.traits for each in self.providers))

    def capacity(self, name: str) -> int:
        return sum(each.capacity for each in self._inventories(name))

    def free(self, name: str) -> int:
        return sum(i.capacity - i.used for i in self._inventories(name))

    def trait_refusal(self, wanted: Needs) -> Refusal | None:
        """Return why the host's traits bar a guest, if they do."""
        if lacking := self._known_of(wanted.required - self._all_traits):
            return Refusal(Code.TRAIT, f'needs trait {min(lacking)}')
        if unwanted := wanted.forbidden & self.own_traits:
            return Refusal(Code.TRAIT, f'needs a host without {min(unwanted)}')
        if (trait := wanted.encryption) and self._known_of(
            frozenset({trait}) - self._all_traits
        ):
            name = trait.removeprefix('HW_CPU_X86_AMD_').replace('_', '-')
            return Refusal(
                Code.TRAIT,
                f'needs {name} for its encrypted memory; this host has no '
                f'{name} (trait {trait})',
            )
        return None

    def shortage(self, wanted: Needs) -> Refusal | None:
        """Return a refusal for the first resource that is short, if any."""
        short = next(
            (s for s in self._resources(wanted) if not s.guests), None
        )
        if short is None:
            return None
        prefix = f'needs {short.needed} {short.name} in Placement; this host'
        if short.too_large:
            return Refusal(
                Code.RESOURCES,
                f'{prefix} gives a guest {short.max_unit} at most',
            )
        return Refusal(
            Code.RESOURCES,
            f'{prefix} has {short.free} free',
            (short.needed - short.free) / (short.needed + 1),
        )

    def room_for(self, wanted: Needs) -> int:
        """Count the guests with these needs that the free amounts allow."""
        return min(
            (s.guests for s in self._resources(wanted)), default=_UNLIMITED
        )

    def after(self, wanted: Needs, guests: int = 1) -> 'ProviderTree':
        """Return the tree after a guest arrives or, with -1, leaves."""
        changed = [dict(each.inventories) for each in self.providers]
        for name, amount in wanted.amounts:
            # Only totals are read, so the first provider books it all.
            for provider, inventories in zip(
                self.providers, changed, strict=True
            ):
                if provider.offers(name, wanted):
                    used = inventories[name].used + guests * amount
                    inventories[name] = inventories[name]._replace(used=used)
                    break
        return self._with(changed)

    def emptied(self) -> 'ProviderTree':
        return self._with(
            [
                {n: i._replace(used=0) for n, i in each.inventories.items()}
                for each in self.providers
            ]
        )

    def _with(
        self, inventories: Sequence[Mapping[str, Inventory]]
    ) -> 'ProviderTree':
        providers = zip(self.providers, inventories, strict=True)
        return ProviderTree(
            tuple(Provider(each.traits, own) for each, own in providers),
            self.known,
        )

    def _known_of(self, names: frozenset[str]) -> frozenset[str]:
        return names if self.known is None else names & self.known

    def _inventories(
        self, name: str, wanted: Needs = needs.NOTHING
    ) -> list[Inventory]:
        return [
            p.inventories[name]
            for p in self.providers
            if p.offers(name, wanted)
        ]

    def _resources(self, wanted: Needs) -> Iterator[_Resource]:
        for name, amount in wanted.amounts:
            if self.known is None or name in self.known:
                found = self._inventories(name, wanted)
                free = sum([each.capacity - each.used for each in found])
                most = found[0].max_unit if found else None
                yield _Resource(name, amount, max(free, 0), most)


#: A tree that refuses nothing, for services that have asked Placement.
UNLIMITED_PROVIDERS = ProviderTree(known=frozenset())


def of_idle(
    host_map: hostmap.HostMap, nodes: Sequence[NodeState]
) -> ProviderTree:
    """Return what an imagined host with no guests would report."""
    totals = {
        needs.PCPU: sum(node.dedicated.bit_count() for node in nodes),
        needs.VCPU: int(
            sum(
                node.shared_cpus * (node.cpu_ratio or DEFAULT_CPU_RATIO)
                for node in nodes
            )
        ),
        needs.MEMORY: sum(node.memory_mib for node in nodes),
        needs.DISK: _UNLIMITED,
    }
    found, host = traits.of_host(host_map), host_map.host
    known = {*totals, traits.DRIVER, traits.L3_PINNING, needs.SMT}
    if host and host.threads_per_core > 1:
        found.add(needs.SMT)
    if host and host.generation:
        found.update(map(needs.encryption_trait, host.generation.encryption))
        known |= traits.ALL
        known |= {needs.encryption_trait(s.nova_model) for s in vocabulary.Sev}
    inventories = {name: Inventory(total) for name, total in totals.items()}
    # No guest is overcommitted against itself.
    if shared := sum(node.shared_cpus for node in nodes):
        inventories[needs.VCPU] = Inventory(totals[needs.VCPU], 0, shared)
    return ProviderTree(
        (Provider(frozenset(found), inventories),), frozenset(known)
    )
