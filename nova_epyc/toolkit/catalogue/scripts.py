# SPDX-License-Identifier: Apache-2.0
"""Reads ``openstack flavor create``, ``set`` and ``unset``. Runs nothing."""

import argparse
from collections.abc import Sequence
import itertools
import re
import shlex
from typing import NoReturn

from nova_epyc import errors
from nova_epyc.toolkit.catalogue import fields
from nova_epyc.toolkit.catalogue.fields import Record

#: Matches a flavor command, with any prompt and continuation lines.
COMMAND = re.compile(
    r'.{0,200}?\b(flavor +(?:create|set|unset) (?:\\\n(?: *+> )?|.)*+)\n'
)
_IGNORED_OPTIONS = (
    '--description',
    '--id',
    '--project',
    '--project-domain',
    '--rxtx-factor',
    '--format',
    '-f',
    '--column',
    '-c',
    '--os-cloud',
    '--os-compute-api-version',
)


class _Options(argparse.ArgumentParser):
    """The options of ``openstack flavor``, with the client's defaults."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        self.add_argument('verb')
        self.add_argument('name')
        self.add_argument('--vcpus', default='1')
        self.add_argument('--ram', default='256')
        for size in '--disk', '--ephemeral', '--swap':
            self.add_argument(size)
        self.add_argument('--property', action='append', default=[])
        self.add_argument('--no-property', action='store_true')
        self.add_argument('--public', '--private', action='store_true')
        self.add_argument(*_IGNORED_OPTIONS)

    def error(self, message: str) -> NoReturn:
        raise errors.InputError(message)


def read_commands(line: str, earlier: Sequence[Record]) -> list[Record]:
    """Return the flavors that a line creates, and apply its other changes.

    :param earlier: The records that ``set`` and ``unset`` may change.
    """
    lexer = shlex.shlex(
        re.sub(r'\\\n(?: *> )?', '', line), posix=True, punctuation_chars=True
    )
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError as error:
        raise errors.InputError(str(error).lower()) from None
    created: list[Record] = []
    for _, group in itertools.groupby(words, _ends_a_command):
        command = list(itertools.dropwhile('flavor'.__ne__, group))[1:]
        if command[:1] in (['create'], ['set'], ['unset']):
            args = _Options().parse_args(command)
            if args.verb == 'create':
                specs = fields.pairs(args.property)
                created.append(vars(args) | {'properties': specs})
            else:
                _change(args, [*earlier, *created])
    return created


def _ends_a_command(word: str) -> bool:
    return bool(word) and not word.strip(';&|<>()')


def _change(args: argparse.Namespace, records: Sequence[Record]) -> None:
    named = [r for r in records if args.name in (r.get('name'), r.get('id'))]
    if not named:
        raise errors.InputError(f'no flavor {args.name} comes before it')
    for record in named:
        specs = fields.extra_specs(record.get('properties'))
        if args.verb == 'unset':
            specs = {k: v for k, v in specs.items() if k not in args.property}
        else:
            kept = {} if args.no_property else specs
            specs = kept | fields.pairs(args.property)
        record['properties'] = specs
