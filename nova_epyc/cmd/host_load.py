# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc host load``."""

import argparse
import time

from nova_epyc import errors
from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.core import words
from nova_epyc.core.topology import capabilities
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import domain_xml
from nova_epyc.toolkit.cloud import host_load
from nova_epyc.toolkit.readers import virsh


class HostLoad(base.Lister):
    """Show each L3 domain's guests, load and wait, on a compute node."""

    EPILOG = (
        "Load and wait are in CPUs. A vCPU's are spread evenly over the CPUs "
        'that it may use.'
    )
    COLUMNS = host_load.GuestLoad._fields

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            '--libvirt',
            default='qemu:///system',
            metavar='URI',
            help='the host to ask (default: %(default)s)',
        )
        parser.add_argument(
            '--seconds',
            type=base.number(1, 3600),
            default=5,
            help='how long to measure (default: %(default)s)',
        )
        parser.add_argument(
            '--guests',
            action='store_true',
            help='show a row for each guest, in place of each L3 domain',
        )
        arguments.add_prometheus(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        with base.about(args.libvirt):
            domains, guests = _measure(args.libvirt, args.seconds)
        if args.prometheus:
            metrics = host_load.metrics(domains, guests)
            base.write_file(args.prometheus, metrics, 0o644)
        rows = [
            each._asdict()
            | {
                'cpus': cpuset.to_text(each.cpus),
                'load': _rounded(each.load),
                'wait': _rounded(each.wait),
            }
            for each in (guests if args.guests else domains)
        ]
        table = [list(row) for row in rows[:1]] + [
            [_shown(value) for value in row.values()] for row in rows
        ]
        managed = sum(guest.managed for guest in guests)
        summary = (
            f'{words.count(len(guests), "guest")}; nova-epyc has set the '
            f'CPUs of {managed}.'
        )
        if guests and all(guest.wait is None for guest in guests):
            summary += ' libvirt gives no wait: see the manual on L3 affinity.'
        text = f'{base.columns(table)}\n\n{summary}' if rows else summary
        return base.Report(text, rows)


def _measure(
    uri: str, seconds: int
) -> tuple[list[host_load.DomainLoad], list[host_load.GuestLoad]]:
    host = capabilities.read(virsh.capabilities(uri))
    if not host.l3_domains:
        raise errors.InputError('libvirt reports no L3 domains')
    earlier, began = virsh.vcpu_statistics(uri), time.monotonic()
    time.sleep(seconds)
    later, ended = virsh.vcpu_statistics(uri), time.monotonic()
    domains = list(map(domain_xml.read, virsh.running_domains(uri)))
    return host_load.measure(host, domains, earlier, later, ended - began)


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 2)


def _shown(value: object) -> object:
    if isinstance(value, bool):
        return 'yes' if value else 'no'
    if isinstance(value, float):
        return f'{value:5.2f}'
    return len(value) if isinstance(value, list) else value
