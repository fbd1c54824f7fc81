# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc explain``."""

import argparse
import collections
from collections.abc import Sequence
import os

from nova_epyc import errors
from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.cmd import flavors
from nova_epyc.core import words
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import explain
from nova_epyc.toolkit.cloud import inventory

_NEAREST = 3


class Explain(base.Lister):
    """Say why each host would take a flavor or a server, or refuse it."""

    EPILOG = 'The exit status is 1 if no host would take it.'
    COLUMNS = explain.Answer._fields

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            'subject',
            metavar='SERVER|FLAVOR',
            help=f"a server's id; or {flavors.CLOUD_HELP}",
        )
        parser.add_argument(
            '--live-migration',
            action='store_true',
            help='explain a live migration of the server',
        )
        flavors.add_image(parser)
        clouds.add_arguments(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        cloud = clouds.load(self, args)
        name, question = _question(cloud, args)
        clouds.warn_of_unfollowed_checks(cloud, [question.new_guest.flavor])
        answers = question.answers(self.progress(cloud.hosts))
        fits = _fits(answers)

        # The summary comes last, where a long list leaves it on the screen.
        lines = [base.columns([a[:3] for a in answers]), ''] * bool(answers)
        lines += _summary(name, answers)
        if args.live_migration and not fits:
            cold = explain.ServerQuestion(
                cloud, *cloud.server(args.subject)[0]
            )
            hosts = words.count(_fits(cold.answers(cloud.hosts)), 'host')
            lines.append(f'A cold migration fits on {hosts}.')
        rows = [
            answer._asdict()
            | {'shortfall': answer.shortfall and round(answer.shortfall, 3)}
            for answer in answers
        ]
        return base.Report('\n'.join(lines), rows, int(not fits))


def _question(
    cloud: inventory.CloudSnapshot, args: argparse.Namespace
) -> tuple[str, explain.Question]:
    """Return the name of the subject for the summary, and the question."""
    try:
        source, guest = cloud.server(args.subject)[0]
    except errors.InputError:
        if args.live_migration:
            raise
        flavor = _flavor(cloud, args.subject)
        new_guest = admission.NewGuest(
            flavor, flavor.request(flavors.image(args))
        )
        return flavor.name, explain.Question(new_guest)
    if args.image_property:
        raise errors.InputError(
            '--image-property is for a flavor; a server has its own image'
        )
    name = f'{guest.id} ({guest.flavor.name}, {guest.state})'
    if args.live_migration:
        live = explain.LiveQuestion(cloud, source, guest)
        return f'A live migration of {name}', live
    return f'Server {name}', explain.ServerQuestion(cloud, source, guest)


def _flavor(cloud: inventory.CloudSnapshot, text: str) -> inventory.Flavor:
    try:
        return flavors.find(text, cloud)
    except errors.InputError as error:
        if '=' in text or os.path.isfile(text):
            raise
        raise errors.InputError(
            f'{error}, and no server with that id'
        ) from None


def _fits(answers: Sequence[explain.Answer]) -> int:
    return sum(answer.code == explain.FITS for answer in answers)


def _summary(name: str, answers: Sequence[explain.Answer]) -> list[str]:
    fits = _fits(answers)
    lines = [f'{name} fits on {fits} of {words.count(len(answers), "host")}.']
    if codes := collections.Counter(a.code for a in answers[fits:]):
        counts = (f'{count} {code}' for code, count in codes.most_common())
        lines.append(f'Refused: {", ".join(counts)}.')
    if near := [a.host for a in answers[fits:] if a.shortfall != 1]:
        lines.append(f'Nearest misses: {", ".join(near[:_NEAREST])}.')
    elif not fits and (main := explain.main_obstacle(answers)):
        lines.append(
            f'No free space would help. On {main.host}: {main.reason}.'
        )
    return lines
