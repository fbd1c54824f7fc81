# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc host check``."""

import argparse
from collections.abc import Sequence
import logging
import os

from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.cmd import hosts
from nova_epyc.core.topology import builder
from nova_epyc.toolkit.advice import checks
from nova_epyc.toolkit.advice import findings
from nova_epyc.toolkit.advice import novaconf
from nova_epyc.toolkit.advice import reservation
from nova_epyc.toolkit.advice import roles
from nova_epyc.toolkit.readers import pasted
from nova_epyc.toolkit.readers import sources
from nova_epyc.toolkit.readers import trees

LOG = logging.getLogger(__name__)


class HostCheck(base.Lister):
    """Check a host's tuning and CPU sets. Nothing is changed."""

    EPILOG = 'The exit status is 1 if there is a warning.'

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        hosts.add_source(parser)
        arguments.add_taken(parser)
        arguments.add_role(
            parser,
            'the guests that the host is meant for (default: what its '
            'CPU sets show)',
        )
        arguments.add_repeated(
            parser,
            '--config-file',
            "a file or a directory of nova-compute's configuration",
            if_absent=f'{", ".join(novaconf.DEFAULT_PATHS)} in the '
            "source's /etc/nova",
            metavar='PATH',
        )

    def report(self, args: argparse.Namespace) -> base.Report:
        host, tree = hosts.load(args.source, args, needs_l3=False)
        conf = _conf(args.config_file, tree)
        if conf and conf.ccx_per_ccd and not args.ccx_per_ccd:
            host = builder.regroup(host, ccx_per_ccd=conf.ccx_per_ccd)
        taken = reservation.whole_cores(
            host, base.cpulist('--taken', args.taken)
        )
        role = args.role and roles.Role(args.role)
        facts = findings.HostFacts(host, tree, conf, taken, role)
        results = checks.run(facts)

        table: list[list[str]] = []
        for name, (status, detail, fix) in results.items():
            table.append([status, name, detail])
            if fix:
                label = 'fix' if status is findings.Status.WARNING else 'hint'
                table.append(['', '', f'{label}: {fix}'])
        rows = [
            {
                'check': name,
                **result._asdict(),
                'status': str(result.status),
                'role': str(facts.role),
            }
            for name, result in results.items()
        ]
        statuses = [result.status for result in results.values()]
        summary = f'Checked as a {facts.role} host.'
        if not (conf or role):
            summary += ' For another kind, give --role or --config-file.'
        unknown = statuses.count(findings.Status.UNKNOWN)
        if unknown > len(statuses) / 2:
            note = (
                f'Most checks ({unknown} of {len(statuses)}) could not be '
                f'made; run this on the host itself, with its nova.conf.'
            )
            summary += f'\n{note}'
            if args.formatter != self.formatter_default:
                LOG.warning(note)
        return base.Report(
            f'{base.columns(table)}\n\n{summary}',
            rows,
            int(findings.Status.WARNING in statuses),
        )


def _conf(
    paths: Sequence[str], tree: trees.Tree | None
) -> novaconf.NovaConf | None:
    texts = _given_files(paths) if paths or not tree else _default_files(tree)
    return novaconf.read(texts) if texts else None


def _given_files(paths: Sequence[str]) -> dict[str, str]:
    files = []
    for path in paths:
        if os.path.isdir(path):
            names = novaconf.drop_ins(os.listdir(path))
            files += [os.path.join(path, name) for name in names]
        else:
            files.append(path)
    texts = {}
    for path in files:
        with base.about(path):
            data = sources.read_file(path, novaconf.MAX_BYTES)
        texts[path] = pasted.decode(data)
    return texts


def _default_files(tree: trees.Tree) -> dict[str, str]:
    files, present = [], tree.names('etc/nova')
    for name in novaconf.DEFAULT_PATHS:
        if name.endswith('.d'):
            inside = novaconf.drop_ins(tree.names(f'etc/nova/{name}'))
            files += [f'{name}/{each}' for each in inside]
        else:
            files.append(name)
    texts = {}
    for name in files:
        if (text := tree.read(f'etc/nova/{name}')) is not None:
            texts[name] = text
        elif name in present or '/' in name:
            LOG.warning('Cannot read /etc/nova/%s, so it is left out', name)
    return texts
