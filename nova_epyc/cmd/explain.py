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
from nova_epyc.toolkit import escaping
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import explain
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import names

_NEAREST = 3


class Explain(base.Lister):
    """Say why each host would take a flavor or a server, or refuse it."""

    EPILOG = 'The exit status is 1 if no host would take it.'
    COLUMNS = explain.Answer._fields

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            'subject',
            metavar='SERVER|FLAVOR',
            help=f"a server's name or id; or {flavors.CLOUD_HELP}",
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
        subject = _subject(cloud, args)
        name, question, image = _question(cloud, subject, args)
        flavor = question.new_guest.flavor
        clouds.warn_of_unfollowed_checks(cloud, [flavor], [image])
        answers = question.answers(self.progress(cloud.hosts))
        fits = _fits(answers)

        # The summary comes last, where a long list leaves it on the screen.
        lines = [base.columns([a[:3] for a in answers]), ''] * bool(answers)
        lines += map(escaping.for_terminal, _summary(name, answers))
        if args.live_migration and not fits:
            assert isinstance(subject, str)
            cold = explain.ServerQuestion(cloud, *cloud.server(subject)[0])
            hosts = words.count(_fits(cold.answers(cloud.hosts)), 'host')
            lines.append(f'A cold migration fits on {hosts}.')
        rows = [
            answer._asdict()
            | {'shortfall': answer.shortfall and round(answer.shortfall, 3)}
            for answer in answers
        ]
        return base.Report('\n'.join(lines), rows, int(not fits))


def _subject(
    cloud: inventory.CloudSnapshot, args: argparse.Namespace
) -> str | inventory.Flavor:
    """Return the id of the server, or the flavor, that is to be explained."""
    text = args.subject
    is_id = any(
        guest.id == text.strip().lower() for _, guest in cloud.guests()
    )
    if is_id or args.live_migration:
        return names.server_id(cloud, text)
    # Flavors come first, or a tenant could hide one by naming a server.
    try:
        return flavors.find(text, cloud)
    except errors.InputError as no_flavor:
        try:
            if not os.path.isfile(text):
                return names.server_id(cloud, text)
        except names.NotFoundError as no_server:
            if '=' not in text:
                raise errors.InputError(
                    f'{no_flavor}, and {no_server}'
                ) from None
        raise


def _question(
    cloud: inventory.CloudSnapshot,
    subject: str | inventory.Flavor,
    args: argparse.Namespace,
) -> tuple[str, explain.Question, inventory.Image]:
    """Return a subject's name for the summary, the question and the image."""
    if isinstance(subject, inventory.Flavor):
        image = flavors.image(args)
        new_guest = admission.NewGuest(subject, subject.request(image))
        return subject.name, explain.Question(new_guest), image
    if args.image_property:
        raise errors.InputError(
            '--image-property is for a flavor; a server has its own image'
        )
    source, guest = cloud.server(subject)[0]
    name = f'{names.server_label(guest)} ({guest.flavor.name}, {guest.state})'
    if args.live_migration:
        live = explain.LiveQuestion(cloud, source, guest)
        return f'A live migration of {name}', live, guest.image
    cold = explain.ServerQuestion(cloud, source, guest)
    return f'Server {name}', cold, guest.image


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
