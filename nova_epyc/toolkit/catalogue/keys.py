# SPDX-License-Identifier: Apache-2.0
"""Checks the spelling of Nova's own extra specs and image properties.

Nova ignores a key that it does not know, so a typo would go unnoticed.
``core.flavor.spelling`` checks our keys.
"""

from collections.abc import Iterable, Iterator, Mapping
import difflib
import re

from nova_epyc import errors
from nova_epyc.core.flavor import nova_keys
from nova_epyc.core.flavor import spelling
from nova_epyc.core.flavor import traits
from nova_epyc.core.flavor import vocabulary
from nova_epyc.toolkit.catalogue import fields
from nova_epyc.toolkit.cloud import inventory

#: Image properties that change an answer, without any cell number.
_IMAGE_PROPERTIES = (
    *(
        name.removesuffix('.N')
        for name in nova_keys.IMAGE_KEYS
        if not name.startswith('trait:')
    ),
    'hw_firmware_stateless',
    'hw_firmware_type',
    'hw_maxphysaddr_bits',
    'hw_maxphysaddr_mode',
    'hw_pci_numa_affinity_policy',
    'hw_viommu_model',
    'os_distro',
    'os_type',
)
#: Extra specs that have no image property.
_FLAVOR_ONLY_KEYS = (
    'hw:cpu_dedicated_mask',
    'hw:cpu_realtime',
    'hw:emulator_threads_policy',
    *vocabulary.NAMES,
)
_EXTRA_SPECS = (
    *_FLAVOR_ONLY_KEYS,
    *(
        name.replace('_', ':', 1)
        for name in _IMAGE_PROPERTIES
        if not name.startswith(('os_', 'hw_firmware'))
    ),
)
_CELL_NUMBER = re.compile(r'\.[0-9]+$')


def image(items: Iterable[str]) -> inventory.Image:
    """Parse ``KEY=VALUE`` image properties, and refuse likely mistakes."""
    pairs = fields.pairs(items)
    for key, value in pairs.items():
        spec = key.replace('hw_', 'hw:', 1)
        if key.startswith('trait:') and value != 'required':
            raise errors.InputError(
                f'an image can only require a trait: give {key}=required, or '
                f'set it in the flavor'
            )
        if f'{key}.N' in nova_keys.IMAGE_KEYS:
            raise errors.InputError(f'{key} needs a cell, as in {key}.0')
        if spec in _FLAVOR_ONLY_KEYS:
            raise errors.InputError(
                f'{key} is not an image property; give {spec} in the flavor'
            )
        if meant := _closest_name(key, _IMAGE_PROPERTIES):
            raise errors.InputError(
                f'{key!r} is not an image property (did you mean {meant}?)'
            )
    return tuple(sorted(pairs.items()))


def warnings(extra_specs: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each extra spec that looks like a typo."""
    for key in extra_specs:
        trait = key.partition(':')[2] if key.startswith('trait') else ''
        if trait.startswith('CUSTOM_EPYC_') and trait not in traits.ALL:
            meant = _closest_name(trait, traits.ALL)
            hint = f' (did you mean {meant}?)' if meant else ''
            yield f'nova-epyc gives no host the trait {trait}{hint}'
        elif not spelling.is_ours(key) and (
            meant := _closest_name(key, _EXTRA_SPECS)
        ):
            yield f'{key!r} has no effect (did you mean {meant}?)'


def _closest_name(key: str, names: Iterable[str]) -> str | None:
    key, by_case = _CELL_NUMBER.sub('', key), {n.lower(): n for n in names}
    near = difflib.get_close_matches(key.lower(), by_case, 1, 0.88)
    return by_case[near[0]] if near and by_case[near[0]] != key else None
