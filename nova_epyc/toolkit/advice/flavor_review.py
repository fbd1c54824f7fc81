# SPDX-License-Identifier: Apache-2.0
"""Reviews a flavor on an empty host: its fit, its moves and advice."""

from collections.abc import Iterator, Mapping, Sequence
import dataclasses
from typing import NamedTuple

from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.counting import FitCounter
from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.guest import cpu_model
from nova_epyc.core.guest import migration
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.toolkit.advice import assumptions
from nova_epyc.toolkit.advice import flavor_advice
from nova_epyc.toolkit.advice.trial import Started
from nova_epyc.toolkit.advice.trial import Trial
from nova_epyc.toolkit.catalogue import keys
from nova_epyc.toolkit.cloud import live_migration


class Review(NamedTuple):
    outcome: Started | Refusal
    advice: Sequence[str]
    #: The flavor's needs that could not be checked.
    assumed: Sequence[str] = ()
    #: How many such guests the host holds.
    guests: int = 0
    #: By host, why the guest cannot live-migrate there, or None if it can.
    live: Mapping[str, str | None] = {}


def is_bare_metal(request: Request) -> bool:
    """Return whether a flavor takes a whole Ironic node, and no CPUs."""
    classes = {name for name, _ in request.needs.amounts}
    return classes.isdisjoint((needs.VCPU, needs.PCPU)) and (
        needs.MEMORY not in classes
        or any(name.startswith('CUSTOM_') for name in classes)
    )


def review(
    trial: Trial,
    fleet: Mapping[str, Ledger],
    windows: flavor_advice.WindowsEdition | None = None,
) -> Review:
    outcome = trial.start()
    advice = list(keys.warnings(trial.flavor.extra_specs))
    if isinstance(outcome, Refusal):
        return Review(
            outcome, [*advice, *flavor_advice.to_fit(trial, outcome)]
        )
    if windows:
        advice += flavor_advice.for_windows(trial, outcome, windows)
    advice += flavor_advice.for_encryption(trial)
    advice += flavor_advice.for_guest_tuning(trial, outcome)
    advice += flavor_advice.to_improve(trial, outcome)
    running = migration.live_request(
        trial.host.host_map, trial.request, outcome.assignment
    )
    live = {
        name: _obstacle(trial, running, target)
        for name, target in fleet.items()
    }
    if obstacle := live_migration.obstacle(trial.flavor, trial.request):
        live = dict.fromkeys(fleet, obstacle)
        advice.append(f'it cannot live-migrate: {obstacle}')
    elif trial.request.spec.pins_l3:
        blocked = {name: fleet[name] for name, why in live.items() if why}
        advice += _migration_settings(trial, running, blocked)
    return Review(
        outcome,
        advice,
        list(assumptions.of_flavor(trial)),
        FitCounter(trial.request).count(trial.host),
        live,
    )


def _cpu_fault(trial: Trial, target: Ledger) -> str | None:
    host_map, wanted = trial.host.host_map, trial.request.spec.cpu_model
    names = host_map.cpu_models or ()
    named = next((n for n in names if n.lower() == wanted), None)
    return live_migration.cpu_fault(named, host_map, target.host_map)


def _obstacle(trial: Trial, running: Request, target: Ledger) -> str | None:
    if fault := _cpu_fault(trial, target):
        return fault
    answer = target.fit(running)
    return f'it {answer.message}' if isinstance(answer, Refusal) else None


def _migration_settings(
    trial: Trial, running: Request, blocked: Mapping[str, Ledger]
) -> Iterator[str]:
    """Suggest the die size and CPU model that reach the blocked hosts."""
    dies, models = {}, {}
    for name, target in blocked.items():
        if isinstance(target.fit(running), Refusal):
            if not (cores := _die_cores(trial, target)):
                continue
            dies[name] = cores
        if _cpu_fault(trial, target) and target.host_map.cpu_models:
            models[name] = target.host_map.cpu_models[-1]
    changes, targets = [], []
    if dies:
        targets.append(min(dies, key=dies.__getitem__))
        changes.append(f'[epyc] max_die_cores = {dies[targets[-1]]}')
    if models:
        targets.append(min(models, key=lambda n: cpu_model.age(models[n])))
        changes.append(f'hw:epyc_cpu_model={models[targets[-1]]}')
    if changes:
        yield (
            f'to live-migrate to {" and ".join(dict.fromkeys(targets))}, set '
            f'{" and ".join(changes)}'
        )


def _die_cores(trial: Trial, target: Ledger) -> int | None:
    """Return a ``max_die_cores`` that lets the guest move there, or None."""
    there = target.host_map.host
    assert there is not None
    cores = min(d.cpus.bit_count() for d in there.l3_domains)
    cores = max(cores // there.threads_per_core, 1)
    capped = dataclasses.replace(trial.host.host_map, max_die_cores=cores)
    outcome = Ledger.idle(capped, trial.host.nodes).fit(trial.request)
    if isinstance(outcome, Assignment) and isinstance(
        target.fit(migration.live_request(capped, trial.request, outcome)),
        Assignment,
    ):
        return cores
    return None
