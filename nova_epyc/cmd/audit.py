# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc audit``."""

import argparse
import collections
from collections.abc import Sequence
import itertools

from nova_epyc import errors
from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.core import words
from nova_epyc.toolkit import escaping
from nova_epyc.toolkit.cloud import audit
from nova_epyc.toolkit.cloud import domain_xml
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import names
from nova_epyc.toolkit.cloud import tenant_report


class Audit(base.Lister):
    """Check that guests have the isolation that they were promised."""

    EPILOG = 'The exit status is 1 if there is a finding.'
    COLUMNS = (
        'code',
        'host',
        'guest',
        'message',
        'fix',
        'owner',
        'guest_name',
        'owner_name',
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        clouds.add_domain_arguments(parser)
        tenant = parser.add_mutually_exclusive_group()
        for name in 'project', 'server':
            tenant.add_argument(
                f'--{name}',
                help=f'give a statement on this {name} alone, which names no '
                f'host and no other tenant; a name or an id',
            )
        clouds.add_credentials(parser)
        clouds.add_arguments(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        cloud = clouds.load(self, args)
        only, domains = clouds.only_host(cloud, args), clouds.domains(args)
        known = names.ServerNames(cloud)
        running = domains or ()
        findings = [] if only else list(audit.of_cloud(cloud))
        if args.project is None and args.server is None:
            hosts = [only] if only else cloud.hosts
            for host in self.progress(hosts):
                findings += audit.of_host(host, running)
            return _operator_report(findings, hosts, domains, known)

        if args.project is not None:
            cloud = clouds.with_project_names(cloud, args)
        guests = _tenants_guests(cloud, args, only)
        theirs = {(host.name, host.node): host for host, _ in guests if host}
        for host in self.progress(list(theirs.values())):
            findings += audit.of_host(host, running)
        results = tenant_report.check_results(
            guests, findings, {d.id for d in running}
        )
        subject = (
            f'project {names.project_label(cloud, guests[0][1].project)}'
            if args.server is None
            else f'server {names.server_title(guests[0][1])}'
        )
        title = f'Statement on {subject}'
        title += ', on one host' * bool(only and args.server is None)
        title += f', as of {cloud.taken_at}' * bool(cloud.taken_at)
        return _tenant_report(title, list(results), domains is not None, known)


def _operator_report(
    findings: Sequence[audit.Finding],
    hosts: Sequence[inventory.ComputeNode],
    domains: Sequence[domain_xml.Domain] | None,
    known: names.ServerNames,
) -> base.Report:
    lines = []
    for each in findings:
        where = ' '.join(filter(None, (each.host, known.title(each.guest))))
        lines += [f'{each.code}: {where or "cloud"}', f'  {each.message}']
        if known.name(each.owner):
            lines += [f'  owner: {known.title(each.owner)}']
        lines += [f'  fix: {each.fix}']
    moving = {g.id for host in hosts for g in host.guests if g.move}
    guests = {g.id for host in hosts for g in host.guests} - moving
    lines += [''] * bool(findings)
    lines.append(
        f'{words.count(len(findings), "finding")} in '
        f'{words.count(len(guests), "guest")} on '
        f'{words.count(len(hosts), "host")}.'
    )
    if moving:
        lines.append(
            f'Passed over: {words.count(len(moving), "guest")} in mid-move.'
        )
    lines.append(clouds.what_was_checked(domains))
    rows = [
        {
            'code': str(each.code),
            'host': each.host,
            'guest': each.guest,
            'message': each.message,
            'fix': each.fix,
            'owner': each.owner,
            'guest_name': known.name(each.guest),
            'owner_name': known.name(each.owner),
        }
        for each in findings
    ]
    return base.Report(
        '\n'.join(map(escaping.for_terminal, lines)), rows, int(bool(findings))
    )


def _tenants_guests(
    cloud: inventory.CloudSnapshot,
    args: argparse.Namespace,
    only: inventory.ComputeNode | None,
) -> list[tuple[inventory.ComputeNode | None, inventory.Guest]]:
    """Return the (host, guest) pairs of ``--project`` or ``--server``.

    :raises InputError: if there are none. An empty report would look clean.
    """
    if args.server is None:
        project = names.project_id(cloud, args.project)
        found = [(h, g) for h, g in cloud.guests() if g.project == project]
        missing = f'no server of project {args.project!r}'
    else:
        found = cloud.server(names.server_id(cloud, args.server))
        missing = f'no server {args.server!r}'
    found = [each for each in found if only is None or each[0] is only]
    if not found:
        where = only.name if only else 'the cloud'
        raise errors.InputError(f'{where} has {missing}')
    return found


def _tenant_report(
    title: str,
    results: Sequence[tenant_report.CheckResult],
    on_node: bool,
    known: names.ServerNames,
) -> base.Report:
    lines = [f'{title}.']
    for guest, own in itertools.groupby(results, lambda each: each.guest):
        lines += [
            '',
            f'Server {known.title(guest)}' if guest else 'All servers',
        ]
        lines += [
            f'  {each.result:12}  {each.message}'
            + f' ({each.code})' * bool(each.code)
            for each in own
        ]
    counts = collections.Counter(each.result for each in results)
    lines += [
        '',
        f'Checks: {counts[tenant_report.Verdict.HOLDS]} passed, '
        f'{counts[tenant_report.Verdict.FAILS]} failed, '
        f'{counts[tenant_report.Verdict.NOT_CHECKED]} not made.',
        "They cover Nova's records and running domains."
        if on_node
        else "They cover Nova's records, and not what runs on the hosts.",
    ]
    rows = [
        each._asdict()
        | {'result': str(each.result), 'code': each.code and str(each.code)}
        | {'guest_name': known.name(each.guest)}
        for each in results
    ]
    failed = any(each.code for each in results)
    return base.Report(
        '\n'.join(map(escaping.for_terminal, lines)), rows, int(failed)
    )
