# SPDX-License-Identifier: Apache-2.0
"""Lists what a command assumes about a host that it cannot see whole."""

from collections.abc import Iterator

from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.toolkit.advice.trial import Trial

_UNCHECKED_KEYS = (
    'accel:device_profile',
    'aggregate_instance_extra_specs:',
    'capabilities:',
    'hw:pmem',
    'pci_passthrough:alias',
)


def of_host(host: model.Host) -> Iterator[str]:
    if host.ccd_source is model.CcdSource.ONE_L3_EACH:
        option = '--ccx-per-ccd' if host.generation else '--generation'
        yield (
            f'its CCDs are assumed to be one CCX each; Naples, Rome, Bergamo '
            f'and Siena have two, so give {option}'
        )
    if host.offline:
        yield (
            f'CPUs {cpuset.to_text(host.offline)} seem to be offline, and are '
            f'not counted'
        )


def of_flavor(trial: Trial) -> Iterator[str]:
    """Yield a note for each need of a flavor that a topology cannot show."""
    wanted, known = trial.request.needs, trial.host.provider_tree.known
    assert known is not None
    traits = {*wanted.required, *wanted.forbidden, wanted.encryption}
    classes = [name for name, _ in wanted.amounts if name not in known]
    unchecked = [
        *(f'trait {name}' for name in sorted(filter(None, traits - known))),
        *(f'resource {name}' for name in classes),
        *(
            k
            for k in trial.flavor.extra_specs
            if k.startswith(_UNCHECKED_KEYS)
        ),
    ]
    for each in unchecked:
        yield f'{each} cannot be judged here, so it is assumed to be met'
