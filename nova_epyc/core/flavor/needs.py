# SPDX-License-Identifier: Apache-2.0
"""What a guest asks of Placement."""

import collections
from collections.abc import Mapping
import re
from typing import NamedTuple

from nova_epyc.core.flavor import our_keys
from nova_epyc.core.flavor import traits
from nova_epyc.core.flavor import vocabulary

PCPU, VCPU, MEMORY, DISK = 'PCPU', 'VCPU', 'MEMORY_MB', 'DISK_GB'
ENCRYPTION = 'MEM_ENCRYPTION_CONTEXT'
SMT = 'HW_CPU_HYPERTHREADING'
_KEY = re.compile(r'(resources|trait)[\w-]*:(.*)')


class Needs(NamedTuple):
    """The resources and traits of a guest, with all request groups as one."""

    #: Pairs of a resource class and its amount.
    amounts: tuple[tuple[str, int], ...] = ()
    required: frozenset[str] = frozenset()
    forbidden: frozenset[str] = frozenset()
    #: The trait that a provider of encryption slots must have.
    encryption: str | None = None


NOTHING = Needs()


def of(
    spec: our_keys.Spec,
    extra_specs: Mapping[str, str],
    image: Mapping[str, str],
    *,
    sizes: Mapping[str, int],
    thread_policy: str | None,
) -> Needs:
    """Return what a flavor and an image ask of Placement.

    :param sizes: The flavor's size, by resource class.
    """
    amounts, wanted = stated(extra_specs)
    # Extra specs override the size, but not how a policy divides the CPUs.
    overrides = (PCPU, VCPU) if sizes[PCPU] else ()
    amounts = {**sizes, **amounts, **{name: sizes[name] for name in overrides}}
    if thread_policy in ('isolate', 'require'):
        wanted['required' if thread_policy == 'require' else 'forbidden'].add(
            SMT
        )
    wanted['required'].update(stated(image)[1]['required'])
    if trait := traits.required_by(spec):
        wanted['required'].add(trait)
    encryption = None
    if model := _encryption_model(spec, extra_specs, image):
        amounts[ENCRYPTION] = 1
        encryption = encryption_trait(model)
    return Needs(
        tuple((name, amount) for name, amount in amounts.items() if amount),
        frozenset(wanted['required']),
        frozenset(wanted['forbidden']),
        encryption,
    )


def encryption_trait(model: str) -> str:
    return 'HW_CPU_X86_' + model.upper().replace('-', '_')


def stated(
    extra_specs: Mapping[str, str],
) -> tuple[dict[str, int], dict[str, set[str]]]:
    """Return the amounts of ``resources:`` keys, and traits by their value."""
    amounts: dict[str, int] = collections.defaultdict(int)
    wanted: dict[str, set[str]] = collections.defaultdict(set)
    for key, value in extra_specs.items():
        match = _KEY.fullmatch(key)
        if match and match[1] == 'trait':
            wanted[value].add(match[2])
        # Nova passes over an amount that is no number.
        elif match and re.fullmatch(r'[0-9]{1,18}', value.strip()):
            amounts[match[2]] += int(value)
    return amounts, wanted


def _encryption_model(
    spec: our_keys.Spec,
    extra_specs: Mapping[str, str],
    image: Mapping[str, str],
) -> str | None:
    """Return Nova's name for the memory encryption asked for, or None."""
    if spec.sev:
        return spec.sev.nova_model
    said = extra_specs.get('hw:mem_encryption'), image.get('hw_mem_encryption')
    if any(str(each).strip().lower() in vocabulary.TRUE for each in said):
        return (
            extra_specs.get('hw:mem_encryption_model')
            or image.get('hw_mem_encryption_model')
            or 'amd-sev'
        )
    return None
