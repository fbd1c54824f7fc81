# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc capacity``."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from nova_epyc import errors
from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.cmd import flavors
from nova_epyc.core.counting import FitCounter
from nova_epyc.toolkit.cloud import capacity

_SCOPES = ('host', 'project', 'cloud')
_PROJECT_COLUMNS = ('guests', 'pinned', 'fenced')


class Capacity(base.Lister):
    """Show CPUs pinned, fenced, stranded and free, and what more fits."""

    COLUMNS = ('scope', 'name', *_PROJECT_COLUMNS)

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        arguments.add_repeated(
            parser,
            '--flavor',
            f'count how many more of it would boot: {flavors.CLOUD_HELP}',
        )
        flavors.add_image(parser)
        arguments.add_repeated(
            parser, '--scope', 'show these rows alone', choices=_SCOPES
        )
        arguments.add_prometheus(parser)
        clouds.add_arguments(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        cloud = clouds.load(self, args)
        wanted = [
            f for text in args.flavor for f in flavors.find_all(text, cloud)
        ]
        wanted = list(dict.fromkeys(wanted))
        names = [flavor.name for flavor in wanted]
        if len(set(names)) < len(names):
            raise errors.InputError(
                'two flavors have one name; tell them apart with name=NAME'
            )
        image = flavors.image(args)
        counters = {each: FitCounter(each.request(image)) for each in wanted}
        clouds.warn_of_unfollowed_checks(cloud, wanted)

        hosts = {
            name: capacity.of_host(host, counters)
            for name, host in self.progress(list(cloud.by_name.items()))
        }
        projects = capacity.of_projects(cloud.hosts)
        total = capacity.total(hosts.values(), projects.values())
        if args.prometheus:
            from nova_epyc.toolkit.cloud import prometheus

            metrics = prometheus.render(cloud, hosts, projects)
            base.write_file(args.prometheus, metrics, 0o644)

        usages = {'host': hosts, 'project': projects, 'cloud': {'all': total}}
        tables = {
            scope: _rows(scope, usages[scope], names)
            for scope in _SCOPES
            if scope in (args.scope or _SCOPES)
        }
        return base.Report(
            '\n\n'.join(_text(*each) for each in tables.items() if each[1]),
            [row for rows in tables.values() for row in rows],
        )


def _rows(
    scope: str, usages: Mapping[str, capacity.Usage], flavors: Sequence[str]
) -> list[dict[str, Any]]:
    rows = []
    for name, usage in usages.items():
        room = {
            'stranded': usage.stranded,
            'free': usage.free,
            'free_ccds': usage.free_ccds,
            'free_ccxs': usage.free_ccxs,
            'free_2m_pages': usage.free_pages[2048],
            'free_1g_pages': usage.free_pages[1024 * 1024],
            **{f'fits:{flavor}': usage.fits[flavor] for flavor in flavors},
        }
        ratio = usage.overcommit
        rows.append(
            {
                'scope': scope,
                'name': name,
                **{key: getattr(usage, key) for key in _PROJECT_COLUMNS},
                **(dict.fromkeys(room) if scope == 'project' else room),
                'shared_cpus': None
                if scope == 'project'
                else usage.shared_cpus,
                'shared_vcpus': usage.shared_vcpus,
                'overcommit': ratio and round(ratio, 2),
            }
        )
    return rows


def _text(scope: str, rows: Sequence[base.Row]) -> str:
    keys = [
        key
        for key in rows[0]
        if any(isinstance(row[key], int | float) for row in rows)
    ]
    titles = {
        'free_ccds': 'CCDs',
        'free_ccxs': 'CCXs',
        'free_2m_pages': '2M pages',
        'free_1g_pages': '1G pages',
        'shared_cpus': 'shared',
        'shared_vcpus': 'floating',
    }
    return base.columns(
        [
            [scope, *(titles.get(key, key) for key in keys)],
            *([row['name'], *(row[key] for key in keys)] for row in rows),
        ]
    )
