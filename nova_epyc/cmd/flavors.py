# SPDX-License-Identifier: Apache-2.0
"""The ways to give a flavor on the command line."""

import argparse
from collections.abc import Sequence
import dataclasses
import logging
import os
import re

from nova_epyc import errors
from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.toolkit.catalogue import entries
from nova_epyc.toolkit.catalogue import fields
from nova_epyc.toolkit.catalogue import keys
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.readers import pasted
from nova_epyc.toolkit.readers import sources

LOG = logging.getLogger(__name__)

HELP = (
    'vcpus=N[,ram=SIZE][,disk=GIB][,name=NAME][,EXTRA_SPEC=VALUE...], or a '
    f'file from {entries.CAPTURE}'
)
CLOUD_HELP = f"a flavor's name or id; or {HELP}"

_HEAD = 1 << 16


def add_image(parser: argparse.ArgumentParser) -> None:
    arguments.add_repeated(
        parser,
        '--image-property',
        "of the guest's image, such as hw_cpu_policy",
        metavar='KEY=VALUE',
    )


def image(args: argparse.Namespace) -> inventory.Image:
    with base.about('--image-property'):
        return keys.image(args.image_property)


def find(text: str, cloud: inventory.CloudSnapshot) -> inventory.Flavor:
    """Return the cloud's flavor of that name or id, or parse a new one."""
    return _require_one(text, find_all(text, cloud))


def find_all(
    text: str, cloud: inventory.CloudSnapshot
) -> list[inventory.Flavor]:
    try:
        return [cloud.flavor(text)]
    except errors.InputError:
        if '=' not in text and not _is_file(text):
            raise
    return [
        dataclasses.replace(given.flavor, aliases=cloud.aliases)
        for given in parse_all(text)
    ]


def parse(text: str, *, counted: bool = False) -> fields.CountedFlavor:
    """Parse an argument that holds one flavor.

    :param counted: Whether to accept ``count=N``.
    """
    found = parse_all(text, counted=counted)
    _require_one(text, [given.flavor for given in found])
    return found[0]


def parse_all(
    text: str, *, counted: bool = False
) -> list[fields.CountedFlavor]:
    """Parse every flavor of an argument, and raise if any is bad."""
    if _is_file(text):
        found = [
            fields.CountedFlavor(_require_valid(text, each))
            for each in _read(text)
        ]
    else:
        found = [_from_argument(text, counted)]
    for flavor, _ in found:
        for warning in keys.warnings(flavor.extra_specs):
            LOG.warning('Flavor %s: %s', flavor.name, warning)
    return found


def catalogue(texts: Sequence[str]) -> list[entries.Entry]:
    """Return each flavor of the arguments once, including bad ones."""
    return list(dict.fromkeys(e for text in texts for e in _entries(text)))


def _entries(text: str) -> list[entries.Entry]:
    try:
        found = (
            _read(text) if _is_file(text) else [_from_argument(text).flavor]
        )
    except errors.Error as error:
        name, _, reason = str(error).partition(': ')
        given = re.search(r'(?:^|,) *name=([^,]+)', text)
        return [entries.BadFlavor(given[1] if given else name, reason)]
    source = 'standard input' if text == '-' else text
    return [
        each._replace(name=f'{each.name} of {source}')
        if isinstance(each, entries.BadFlavor) and each.nameless
        else each
        for each in found
    ]


def is_flavor(text: str) -> bool:
    """Return whether an argument holds flavors, and not a host."""
    if not os.path.isfile(text):
        # A pipe can be read only once, so it is taken for a host.
        return bool(re.search(r'(^|,) *vcpus *=', text))
    with base.about(text):
        return entries.has_flavors(
            pasted.decode(sources.read_file(text)[:_HEAD])
        )


def need_pinning(flavor: inventory.Flavor, image: inventory.Image) -> None:
    if not flavor.request(image).spec.pins_l3:
        raise errors.FlavorError(
            f'flavor {flavor.name} has no hw:l3_pinning, so Nova alone would '
            f'place it'
        )


def _is_file(text: str) -> bool:
    return text == '-' or os.path.exists(text)


def _read(path: str) -> list[entries.Entry]:
    with base.about(path):
        data = sources.read_file(path, entries.MAX_BYTES)
        found = entries.read(pasted.decode(data))
    return list(dict.fromkeys(found))


def _from_argument(text: str, counted: bool = False) -> fields.CountedFlavor:
    with base.about(f'flavor {text[:40]!r}'):
        if '=' not in text:
            raise errors.InputError(f'no such file; give {HELP}')
        return fields.from_argument(text, counted=counted)


def _require_valid(path: str, entry: entries.Entry) -> inventory.Flavor:
    if isinstance(entry, entries.BadFlavor):
        with base.about(path):
            raise errors.InputError(f'{entry.name}: {entry.reason}')
    return entry


def _require_one(
    text: str, found: Sequence[inventory.Flavor]
) -> inventory.Flavor:
    if len(found) > 1:
        with base.about(text):
            raise errors.InputError(
                f'has {len(found)} flavors, and one is needed here; capture '
                f'`openstack flavor show`'
            )
    return found[0]
