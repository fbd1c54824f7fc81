# SPDX-License-Identifier: Apache-2.0
"""Finds a misspelled key or a bad value of ours, and suggests the right one.

The API, ``audit`` and the command line all judge by this.
"""

from collections.abc import Mapping
import difflib
from typing import Any

from nova_epyc import errors
from nova_epyc.core.flavor import vocabulary
from nova_epyc.core.topology import generations

#: Prefixes that no key of Nova has.
_PREFIXES = ('hw:l3_', 'hw:epyc_')
_KEYS: Mapping[str, vocabulary.Key[Any]] = {
    key.name: key for key in vocabulary.KEYS
}
#: Values that some key takes, but does not list among its choices.
_WORDS = (
    'true',
    'false',
    'auto',
    'host',
    *generations.GUEST_MODELS,
)


def is_ours(name: str) -> bool:
    """Tell whether a key is one of nova-epyc's, or was meant to be."""
    return name in _KEYS or name.strip().lower().startswith(_PREFIXES)


def is_bad_value(name: str, value: object) -> bool:
    """Tell whether a key of nova-epyc has a value that it does not take."""
    try:
        if name in _KEYS:
            _KEYS[name].parse(value)
    except errors.FlavorError:
        return True
    return False


def faults(extra_specs: Mapping[str, object]) -> list[str]:
    """Return a message for each misspelled key and each bad value."""
    found = []
    for name in sorted(filter(is_ours, extra_specs)):
        if name not in _KEYS:
            [nearest] = difflib.get_close_matches(name.lower(), _KEYS, 1, 0)
            found.append(
                f'{name!r} is not an extra spec (did you mean {nearest}?)'
            )
            continue
        try:
            _KEYS[name].parse(extra_specs[name])
        except errors.FlavorError as error:
            value = _nearest_value(name, str(extra_specs[name]))
            hint = f' (did you mean {name}={value}?)' if value else ''
            found.append(f'{error}{hint}')
    return found


def check(extra_specs: Mapping[str, object]) -> None:
    """Raise FlavorError, naming each misspelled key and each bad value."""
    if found := faults(extra_specs):
        raise errors.FlavorError('; '.join(found))


def _nearest_value(name: str, value: str) -> str | None:
    words = {
        word.lower(): word
        for word in (*_KEYS[name].choices, *_WORDS)
        if not is_bad_value(name, word)
    }
    nearest = difflib.get_close_matches(value.strip().lower(), words, 1, 0.5)
    return words[nearest[0]] if nearest else None
