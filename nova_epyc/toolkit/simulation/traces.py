# SPDX-License-Identifier: Apache-2.0
"""Arrivals and departures, and a seeded generator of them."""

from collections.abc import Iterable, Iterator, Sequence
import dataclasses
import random
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.simulation import fleet


class Arrival(NamedTuple):
    guest: int
    flavor: inventory.Flavor
    #: Whether the arrival is counted. None is while the cloud warms up.
    counted: bool = True


class Departure(NamedTuple):
    """A guest leaves. If it was refused, nothing changes."""

    guest: int


Event = Arrival | Departure
#: Flavors, and how often each is asked for.
Mix = Sequence[tuple[inventory.Flavor, float]]


@dataclasses.dataclass
class _Demand:
    """The guests of one kind, pinned or shared, that are present."""

    limit: int
    vcpus: int = 0
    guests: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    filled: bool = False


def generate(
    mix: Mix, cpus: int, requests: int, seed: int, shared_vcpus: int = 0
) -> Iterator[Event]:
    """Hold demand just under so many pinned CPUs, and so many shared vCPUs.

    Before each arrival, guests of its kind, chosen at random, leave until it
    is within the limit. The trace does not depend on who is refused, so every
    policy gets the same one. Counting starts once the cloud has filled and as
    many guests again have arrived, since a cloud that has only grown has no
    holes.
    """
    flavors, weights = zip(*mix, strict=True)
    pinned, shared = _Demand(cpus), _Demand(shared_vcpus)
    sizes = {flavor: _size(flavor, pinned, shared) for flavor in flavors}

    rng = random.Random(seed)
    guest = 0
    warm = None
    while requests:
        (flavor,) = rng.choices(flavors, weights)
        demand, size = sizes[flavor]
        demand.vcpus += size
        while demand.vcpus > demand.limit:
            demand.filled = True
            position = rng.randrange(len(demand.guests))
            leaving, freed = demand.guests.pop(position)
            demand.vcpus -= freed
            yield Departure(leaving)
        if warm is None and all(each.filled for each, _ in sizes.values()):
            warm = 2 * guest
        counted = warm is not None and guest >= warm
        yield Arrival(guest, flavor, counted)
        demand.guests.append((guest, size))
        requests -= counted
        guest += 1


def at_load(
    hosts: Sequence[inventory.ComputeNode],
    mix: Mix,
    load: int,
    requests: int,
    seed: int,
) -> list[Event]:
    """Generate guests that, with any there already, fill ``load`` percent."""
    cpus = fleet.dedicated_cpus(hosts) * load // 100
    taken = fleet.taken_cpus(hosts)
    pins = any(flavor.request().pinned_vcpus for flavor, _ in mix)
    if pins and taken and taken >= cpus:
        raise errors.InputError(
            f"the snapshot's guests already hold {taken} CPUs, and --load "
            f'{load} is {cpus}; raise it, or give --empty'
        )
    shared = fleet.shared_vcpus(hosts) * load // 100 - fleet.taken_vcpus(hosts)
    return list(generate(mix, cpus - taken, requests, seed, shared))


def flavors_of(events: Iterable[Event]) -> list[inventory.Flavor]:
    arrivals = (event for event in events if isinstance(event, Arrival))
    return list(dict.fromkeys(event.flavor for event in arrivals))


def _size(
    flavor: inventory.Flavor, pinned: _Demand, shared: _Demand
) -> tuple[_Demand, int]:
    pins = flavor.request().pinned_vcpus
    demand, size = (pinned, pins) if pins else (shared, flavor.vcpus)
    if size > demand.limit:
        needs = f'pins {size} CPUs' if pins else f'has {size} shared vCPUs'
        raise errors.InputError(
            f'flavor {flavor.name} {needs}, and this load leaves '
            f'{max(demand.limit, 0)} for new guests'
        )
    return demand, size
