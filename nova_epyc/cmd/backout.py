# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc backout check``."""

import argparse

from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.core import words
from nova_epyc.toolkit import escaping
from nova_epyc.toolkit.cloud import backout
from nova_epyc.toolkit.cloud import names


class BackoutCheck(base.Lister):
    """List what would lose a promise if nova-epyc were removed now."""

    EPILOG = (
        'It only reads, and prints the command that mends each finding. The '
        'exit status is 1 if there is a finding.'
    )
    COLUMNS = (*backout.Finding._fields, 'guest_name')

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        clouds.add_domain_arguments(parser)
        clouds.add_arguments(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        cloud = clouds.load(self, args)
        host, domains = clouds.only_host(cloud, args), clouds.domains(args)
        findings = (
            backout.of_host(cloud, host, domains)
            if host
            else backout.of_cloud(cloud)
        )

        known, lines = names.ServerNames(cloud), []
        for each in findings:
            where = ' '.join(
                filter(None, (each.host, known.title(each.guest)))
            )
            lines += [
                f'{each.code}: {where or each.flavor or "cloud"}',
                f'  {each.message}',
                f'  fix: {each.fix}',
            ]
        lines += [''] * bool(findings)
        lines.append(
            f'{words.count(len(findings), "finding")} '
            + (f'on {host.name}.' if host else 'in the cloud.')
        )
        lines.append(clouds.what_was_checked(domains))
        rows = [
            each._asdict()
            | {'code': str(each.code), 'guest_name': known.name(each.guest)}
            for each in findings
        ]
        text = '\n'.join(map(escaping.for_terminal, lines))
        return base.Report(text, rows, int(bool(findings)))
