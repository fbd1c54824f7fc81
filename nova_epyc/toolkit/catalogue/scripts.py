# SPDX-License-Identifier: Apache-2.0
"""Reads the flavor commands of ``openstack`` and ``nova``. Runs nothing."""

import argparse
from collections.abc import Iterator, Sequence
import re
import shlex
from typing import NoReturn

from nova_epyc import errors
from nova_epyc.toolkit.catalogue import fields
from nova_epyc.toolkit.catalogue.fields import Record

_VERBS = 'create', 'set', 'unset', 'delete'
_NOVA_VERBS = 'flavor-create', 'flavor-key', 'flavor-delete'
#: These have flavors too, as in ``openstack network flavor create``.
_OTHER_SERVICES = {'database', 'loadbalancer', 'messaging', 'network'}
_GAP = r'(?:[ \t]|\\\n(?: *+> )?)'
#: Matches a line that names a flavor command, with its continuation lines.
COMMAND = re.compile(
    rf'.*?\b(?:flavor{_GAP}++(?:{"|".join(_VERBS)})'
    rf'|{"|".join(_NOVA_VERBS)}){_GAP}(?:\\\n|.)*+\n'
)
# A root prompt such as "(venv) # " or "ctl:~ # " does not begin a comment.
_ROOT_PROMPT = re.compile(
    r'\A *+(?:\(\S+\) *+|[^\s=$#]*[@:~][^\s=$#]*+ ++){1,3}# '
)
_WORD = r"""(?:
    '[^']*+' | "(?:\\.|[^"\\])*+" | \\.
    # A substitution stays in its word, unless it runs a flavor command.
    | \$\((?:(?!flavor)[^()]|\([^()]*+\))*+\) | `(?:(?!flavor)[^`])*+`
    | [^\s;&|<>()`'"\\]
)++"""
# shlex cannot tell "2>log" from "2 >log", and sees a comment in "a#b".
_TOKEN = re.compile(
    rf"""
    \\\n
    | (?<![^\s;])\#[^\n]*+  # a comment
    | (?:(?<!\S)[0-9]++|&)?[<>][<>&|]*+\ *+(?:{_WORD})?  # a redirection
    | (?P<word>{_WORD})
    | (?P<end>[;&|()`\n])
    | (?P<open_quote>['"])
    """,
    re.VERBOSE | re.DOTALL,
)
_CLIENT = re.compile(r'\b(?:openstack|nova) ')
_IGNORED_OPTIONS = (
    '--description',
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


class _Parser(argparse.ArgumentParser):
    def __init__(self, *positionals: str) -> None:
        super().__init__(add_help=False)
        for name in positionals:
            self.add_argument(name)
        self.add_argument(*_IGNORED_OPTIONS, dest='ignored')

    def error(self, message: str) -> NoReturn:
        raise errors.InputError(message)


def read_commands(line: str, earlier: Sequence[Record]) -> list[Record]:
    """Return the flavors that a line creates, and apply its other changes.

    :param earlier: The records that the line may change. Deleting a flavor
        sets ``deleted`` in its record.
    """
    created: list[Record] = []
    for words in _commands(_ROOT_PROMPT.sub('', line)):
        records = [*earlier, *created]
        match _flavor_command(words):
            case ['create', *rest]:
                args = _openstack_options(rest)
                specs = fields.pairs(args.property)
                created.append(vars(args) | {'properties': specs})
            case ['flavor-create', *rest]:
                parser = _Parser('name', 'id', 'ram', 'disk', 'vcpus')
                for option in '--ephemeral', '--swap', '--is-public':
                    parser.add_argument(option)
                args = parser.parse_args(rest)
                created.append(vars(args) | {'properties': {}})
            case ['set' | 'unset' as verb, *rest]:
                args = _openstack_options(rest)
                found = _named(args.name, records)
                _change(found, verb, args.property, clear=args.no_property)
            case ['flavor-key', name, 'set' | 'unset' as verb, *items]:
                _change(_named(name, records), verb, items)
            case ['flavor-key', *_]:
                raise errors.InputError(
                    'flavor-key needs a flavor, then set or unset'
                )
            case ['delete' | 'flavor-delete', *names]:
                for record in records:
                    if (
                        record.get('name') in names
                        or record.get('id') in names
                    ):
                        record['deleted'] = True
    return created


def _commands(line: str) -> Iterator[list[str]]:
    """Yield each command's words, without comments and redirections."""
    words: list[str] = []
    # A terminal shows "> " before each continuation line.
    for token in _TOKEN.finditer(re.sub(r'(?<=\\\n) *> ', '', line) + '\n'):
        if token['open_quote']:
            raise errors.InputError('no closing quotation')
        if word := token['word']:
            words.append(_unquoted(word))
        elif token['end']:
            if not {'echo', 'printf'}.intersection(words[:2]):
                yield words
                yield from _quoted_commands(words, line)
            words = []


def _unquoted(word: str) -> str:
    try:
        return ' '.join(shlex.split(word.replace('\\\n', '')))
    except ValueError as error:
        raise errors.InputError(str(error).lower()) from None


def _quoted_commands(words: Sequence[str], line: str) -> Iterator[list[str]]:
    """Yield the commands inside the words, as in ``ssh HOST '...'``."""
    if not _flavor_command(words):
        for word in words:
            quoted = len(word) < len(line) and _CLIENT.search(word)
            if quoted and COMMAND.match(f'{word}\n'):
                yield from _commands(word)


def _flavor_command(words: Sequence[str]) -> Sequence[str]:
    """Return a flavor command's words from its verb on, or none."""
    for index, word in enumerate(words):
        if word in _NOVA_VERBS or (
            word in _VERBS and index and words[index - 1] == 'flavor'
        ):
            other = _OTHER_SERVICES.intersection(words[:index][-2:])
            return () if other else words[index:]
    return ()


def _openstack_options(words: Sequence[str]) -> argparse.Namespace:
    """Parse the options of ``openstack flavor``, with its defaults."""
    parser = _Parser('name')
    parser.add_argument('--vcpus', default='1')
    parser.add_argument('--ram', default='256')
    for option in '--id', '--disk', '--ephemeral', '--swap':
        parser.add_argument(option)
    parser.add_argument('--property', action='append', default=[])
    parser.add_argument('--no-property', action='store_true')
    parser.add_argument('--public', '--private', action='store_true')
    return parser.parse_args(words)


def _named(name: str, records: Sequence[Record]) -> list[Record]:
    found = [
        record
        for record in records
        if name in (record.get('name'), record.get('id'))
        and not record.get('deleted')
    ]
    if not found:
        raise errors.InputError(f'no flavor {name} comes before it')
    return found


def _change(
    records: Sequence[Record],
    verb: str,
    items: Sequence[str],
    *,
    clear: bool = False,
) -> None:
    """Set or unset extra specs in records. ``clear`` first removes all."""
    for record in records:
        specs = {} if clear else fields.extra_specs(record.get('properties'))
        if verb == 'unset':
            gone = {item.partition('=')[0] for item in items}
            specs = {k: v for k, v in specs.items() if k not in gone}
        else:
            specs |= fields.pairs(items)
        record['properties'] = specs
