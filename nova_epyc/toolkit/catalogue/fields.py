# SPDX-License-Identifier: Apache-2.0
"""Makes a flavor from fields, as clients print them or people type them."""

import ast
from collections.abc import Iterable, Mapping
import re
from typing import Any, NamedTuple

from nova_epyc import errors
from nova_epyc.core.flavor import spelling
from nova_epyc.core.flavor import vocabulary
from nova_epyc.toolkit.cloud import inventory

#: One flavor's fields, under the names that ``name_of`` returns.
Record = dict[str, Any]

#: Every field that a client prints. Any of them may begin a flavor.
KNOWN = frozenset(
    {
        'access_project_ids',
        'description',
        'disabled',
        'disk',
        'ephemeral',
        'id',
        'is_public',
        'name',
        'properties',
        'ram',
        'rxtx_factor',
        'swap',
        'vcpus',
    }
)
_SYNONYMS = {
    'extra_specs': 'properties',
    'memory_mb': 'ram',
    'memory_mib': 'ram',
    'os_flavor_access_is_public': 'is_public',
    'os_flv_disabled_disabled': 'disabled',
    'os_flv_ext_data_ephemeral': 'ephemeral',
}
_NOTHING = None, '', 'None', 'null'
# A value may hold commas, as a cpulist does.
_BETWEEN = re.compile(r'[,\n]\s*+(?=[A-Za-z][\w:.-]*+\s*+=)')
# The client escapes nothing, so a value ends only where the next key begins.
_BETWEEN_QUOTED = re.compile(r"(?<='),(?=[^=',]++=')")
_SIZE = re.compile(r'([0-9]{1,9}) ?(?:([MGT])(?:i?B)?)?', re.IGNORECASE)
_MIB_PER = {'M': 1, 'G': 1024, 'T': 1024**2}


def name_of(heading: object) -> str:
    name = re.sub(r'\W+', '_', str(heading).strip().lower())
    return _SYNONYMS.get(name, name)


def record(items: Iterable[tuple[object, object]]) -> Record:
    return {name_of(heading): value for heading, value in items}


def pairs(items: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items:
        key, equals, value = (part.strip() for part in item.partition('='))
        if not equals or not key:
            raise errors.InputError(f'{item[:40]!r} is not KEY=VALUE')
        if key in found:
            raise errors.InputError(f'{key} is given twice')
        found[key] = value
    return found


def listed_pairs(text: str) -> dict[str, str]:
    """Parse ``a=1,b=2``, and remove single quotes around a value."""
    return {
        key: re.sub(r"^'(.*)'$", r'\1', value)
        for key, value in pairs(_BETWEEN.split(text)).items()
    }


def _quoted_pairs(text: str) -> dict[str, str]:
    """Parse ``a='1', b='2'``, as the ``openstack`` client prints it."""
    found = pairs(_BETWEEN_QUOTED.split(text))
    for key, value in found.items():
        if not re.fullmatch(r"'.*'", value, re.DOTALL):
            raise errors.InputError(f'the value of {key} is cut off')
    return {key: value[1:-1] for key, value in found.items()}


def extra_specs(printed: object) -> dict[str, str]:
    """Parse extra specs from a mapping, its ``repr``, or a list of pairs."""
    if printed in _NOTHING:
        return {}
    if isinstance(printed, str) and not printed.startswith('{'):
        return (_quoted_pairs if "='" in printed else listed_pairs)(printed)
    try:
        if isinstance(printed, str):
            printed = ast.literal_eval(printed)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        printed = None
    if not isinstance(printed, Mapping):
        raise errors.InputError('its properties are cut off or malformed')
    return {str(key): str(value) for key, value in printed.items()}


def default_name(vcpus: int, specs: Mapping[str, str]) -> str:
    level = vocabulary.L3_PINNING.get(specs)
    return f'{level or "plain"}.{vcpus}'


def flavor(fields: Record) -> inventory.Flavor:
    def number(key: str, least: int = 0) -> int:
        value = fields.get(key)
        if value in _NOTHING:
            if least:
                raise errors.InputError(f'{key} has no value')
            return 0
        text = str(value).removesuffix('.0')
        return vocabulary.integer(key, least).parse(text)

    if lacking := [key for key in ('vcpus', 'ram') if key not in fields]:
        raise errors.InputError(
            f'not a flavor: it has no {" and no ".join(lacking)}'
        )
    if 'properties' not in fields:
        raise errors.InputError(
            'its extra specs are missing; use `openstack flavor list --long`, '
            'or API microversion 2.61 or later'
        )
    specs, vcpus = extra_specs(fields['properties']), number('vcpus', 1)
    spelling.check(specs)
    return inventory.Flavor(
        name=str(fields.get('name') or default_name(vcpus, specs)),
        vcpus=vcpus,
        memory_mib=number('ram', 1),
        extra_specs=specs,
        root_gib=number('disk'),
        scratch_gib=number('ephemeral') + -(-number('swap') // 1024),
    )


class CountedFlavor(NamedTuple):
    flavor: inventory.Flavor
    #: How many guests of the flavor ``plan`` places.
    guests: int = 1


def from_argument(text: str, *, counted: bool = False) -> CountedFlavor:
    """Parse a flavor from the command line: ``vcpus=8,ram=16G,...``.

    :param counted: Whether to accept ``count=N``.
    """
    given = listed_pairs(text)
    vcpus = vocabulary.integer('vcpus', 1).get(given)
    if vcpus is None:
        raise errors.InputError('needs vcpus=N')
    own = {'vcpus', 'ram', 'disk', 'name', *(['count'] * counted)}
    for key in given:
        if ':' not in key and key not in own:
            raise errors.InputError(
                f'{key} is neither an extra spec nor one of '
                f'{", ".join(sorted(own))}'
            )
    specs = {key: value for key, value in given.items() if ':' in key}
    spelling.check(specs)
    flavor = inventory.Flavor(
        name=given.get('name') or default_name(vcpus, specs),
        vcpus=vcpus,
        memory_mib=_mib(given.get('ram', f'{vcpus}G')),
        extra_specs=specs,
        root_gib=vocabulary.integer('disk', 0).get(given) or 0,
    )
    return CountedFlavor(
        flavor, vocabulary.integer('count', 1).get(given) or 1
    )


def _mib(text: str) -> int:
    match = _SIZE.fullmatch(text)
    if not match:
        raise errors.InputError(
            f'ram must be MiB, or a size such as 16G, not {text[:20]!r}'
        )
    return int(match[1]) * _MIB_PER[(match[2] or 'M').upper()]
