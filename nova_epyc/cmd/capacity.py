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
from nova_epyc.cmd import topologies
from nova_epyc.core.counting import FitCounter
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import capacity
from nova_epyc.toolkit.cloud import inventory

_SCOPES = ('host', 'project', 'cloud')
_PROJECT_COLUMNS = ('guests', 'pinned', 'fenced')
#: The columns that need a host's L3 domains.
_CACHE_COLUMNS = ('stranded', 'free_ccds', 'free_ccxs')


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
        clouds.add_credentials(parser)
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
        new_guests = [admission.NewGuest(f, f.request(image)) for f in wanted]
        counters = {each: FitCounter(each.request) for each in new_guests}
        clouds.warn_of_unfollowed_checks(cloud, wanted, [image])
        scopes = [each for each in _SCOPES if each in (args.scope or _SCOPES)]
        if 'project' in scopes:
            cloud = clouds.with_project_names(cloud, args)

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
            scope: _rows(cloud, scope, usages[scope], names)
            for scope in scopes
        }
        text = '\n\n'.join(_text(*each) for each in tables.items() if each[1])
        if scopes != ['project']:
            note = 'Totals of stranded CPUs, CCDs and CCXs leave them out.'
            text += topologies.footnote(cloud, cloud.hosts, note)
        return base.Report(
            text, [row for rows in tables.values() for row in rows]
        )


def _rows(
    cloud: inventory.CloudSnapshot,
    scope: str,
    usages: Mapping[str, capacity.Usage],
    flavors: Sequence[str],
) -> list[dict[str, Any]]:
    # The cloud's total is of the hosts that are known, if there are any.
    partly_known = scope == 'cloud' and any(h.layout for h in cloud.hosts)
    is_project = scope == 'project'
    rows = []
    for name, usage in usages.items():
        room: dict[str, int | None] = {
            'stranded': usage.stranded,
            'free': usage.free,
            'free_ccds': usage.free_ccds,
            'free_ccxs': usage.free_ccxs,
            'free_2m_pages': usage.free_pages[2048],
            'free_1g_pages': usage.free_pages[1024 * 1024],
            **{f'fits:{flavor}': usage.fits[flavor] for flavor in flavors},
        }
        if usage.unknown_hosts and not partly_known:
            room |= dict.fromkeys(_CACHE_COLUMNS)
        ratio = usage.overcommit
        rows.append(
            {
                'scope': scope,
                'name': name,
                **{key: getattr(usage, key) for key in _PROJECT_COLUMNS},
                **(dict.fromkeys(room) if is_project else room),
                'shared_cpus': None if is_project else usage.shared_cpus,
                'shared_vcpus': usage.shared_vcpus,
                'overcommit': ratio and round(ratio, 2),
                'unknown_hosts': None if is_project else usage.unknown_hosts,
                'project_name': cloud.project_names.get(name)
                if is_project
                else None,
            }
        )
    return rows


def _text(scope: str, rows: Sequence[base.Row]) -> str:
    def cell(row: base.Row, key: str) -> object:
        unknown = row['unknown_hosts'] and key in _CACHE_COLUMNS
        return base.UNKNOWN if unknown and row[key] is None else row[key]

    keys = [
        key
        for key in rows[0]
        if key not in ('scope', 'name', 'unknown_hosts', 'project_name')
        and any(cell(row, key) is not None for row in rows)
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
            *(
                [
                    row['project_name'] or row['name'],
                    *(cell(row, key) for key in keys),
                ]
                for row in rows
            ),
        ]
    )
