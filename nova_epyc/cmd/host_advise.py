# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc host advise``."""

import argparse
from collections.abc import Iterator
import itertools
import logging

from nova_epyc import errors
from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.cmd import hosts
from nova_epyc.core import words
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import model
from nova_epyc.toolkit import picture
from nova_epyc.toolkit.advice import findings
from nova_epyc.toolkit.advice import host_advice
from nova_epyc.toolkit.advice import reservation
from nova_epyc.toolkit.advice import roles
from nova_epyc.toolkit.advice.roles import Role

LOG = logging.getLogger(__name__)

_NOT_AMD = 'This is not an AMD host, so the settings for AMD are left out.'


class HostAdvise(base.Lister):
    """Suggest a host's nova.conf lines and kernel command line."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        hosts.add_source(parser)
        hosts.add_memory(parser)
        arguments.add_taken(parser)
        arguments.add_role(
            parser,
            'the guests that the host is for (default: pinned, or mixed '
            'with --shared-percent)',
        )
        parser.add_argument(
            '--shared-percent',
            type=lambda text: base.number(1, 99)(text.removesuffix('%')),
            metavar='N',
            help="the part of a mixed host's CPUs that is for shared guests "
            f'(default: {roles.SHARED_PERCENT})',
        )
        parser.add_argument(
            '--keep',
            choices=list(map(str, reservation.Keep)),
            help='what the host keeps for itself (default: ccx-per-socket on '
            'a pinned host, core-per-socket on others)',
        )
        arguments.add_repeated(
            parser,
            '--io-node',
            'a node with I/O devices, where the host keeps a core',
            if_absent='those of the network and NVMe devices, where the '
            'source is a sysfs that has them',
            type=base.number(0),
            metavar='NODE',
        )
        parser.add_argument(
            '--no-sev',
            dest='sev',
            action='store_false',
            help='leave out the kernel argument for SEV',
        )
        parser.add_argument(
            '--online-only',
            action='store_true',
            help='leave out CPUs that are offline, in place of refusing',
        )
        group = parser.add_argument_group('NFV and passthrough')
        group.add_argument(
            '--passthrough',
            action='store_true',
            help='guests get PCI devices or SR-IOV ports',
        )
        group.add_argument(
            '--realtime',
            action='store_true',
            help='isolate the dedicated CPUs, for realtime guests',
        )
        group.add_argument(
            '--dpdk-pages',
            type=base.number(0),
            default=0,
            metavar='N',
            help='reserve so many 1 GiB pages for OVS-DPDK on each node with '
            '--taken CPUs, or on every node if there are none',
        )

    def report(self, args: argparse.Namespace) -> base.Report:
        found, tree = hosts.load(args.source, args)
        if found.offline and not (args.online_only or _smt_is_off(found)):
            raise errors.InputError(
                f'CPUs {cpuset.to_text(found.offline)} seem to be offline, as '
                f"under Nova's cpu_power_management; bring them online, name "
                f'the part, or give --online-only to leave them out'
            )
        host = hosts.with_memory(found, args)
        facts = findings.HostFacts(host, tree)
        purpose = _purpose(args, amd=facts.is_amd is not False)
        cpus = roles.cpus(
            host,
            purpose.role,
            keep=args.keep and reservation.Keep(args.keep),
            taken=base.cpulist('--taken', args.taken),
            io_nodes=args.io_node or facts.io_nodes,
            shared_percent=args.shared_percent or roles.SHARED_PERCENT,
        )
        advice = host_advice.advise(host, cpus, purpose)

        notes = list(_cpu_notes(host, cpus, purpose))
        if not purpose.amd and args.formatter != self.formatter_default:
            LOG.warning(_NOT_AMD)
        if facts.is_amd is None:
            notes.append(
                'The source names no EPYC CPU. If this is not an AMD host, '
                'leave out kvm_amd and processor.max_cstate.'
            )
        if host is not found and not args.memory:
            gib = reservation.memory_mib(host) / 1024
            notes.append(
                f'Memory is assumed to be {gib:.0f} GiB; see --memory.'
            )
        notes += _guest_notes(purpose, advice)
        return base.Report(
            _text(notes, advice), _rows(host, cpus, purpose, advice)
        )


def _smt_is_off(host: model.Host) -> bool:
    """Return whether the offline CPUs are the second thread of each core."""
    cores = len(host.cores)
    return host.threads_per_core == 1 and host.offline in (
        host.cpus << cores,
        host.cpus << 1,
    )


def _purpose(args: argparse.Namespace, *, amd: bool) -> host_advice.Purpose:
    role = Role(args.role or ('mixed' if args.shared_percent else 'pinned'))
    if args.shared_percent and role is not Role.MIXED:
        raise errors.InputError('--shared-percent is for --role mixed')
    return host_advice.Purpose(
        role=role,
        huge_pages=args.huge_pages,
        amd=amd,
        sev=amd and args.sev,
        passthrough=args.passthrough,
        realtime=args.realtime,
        dpdk_pages=args.dpdk_pages,
    )


def _cpu_notes(
    host: model.Host, cpus: reservation.Cpus, purpose: host_advice.Purpose
) -> Iterator[str]:
    yield picture.summary(host)
    yield picture.ccd_origin(host) if purpose.amd else _NOT_AMD
    if host.offline:
        yield f'CPUs {cpuset.to_text(host.offline)} are offline, and left out.'
    yield f'The host keeps CPUs {cpuset.to_text(cpus.kept)}.'
    if cpus.taken:
        yield (
            f'The cores of CPUs {cpuset.to_text(cpus.taken)} are left to '
            f'their present use.'
        )
    cost = reservation.cost(host, cpus.dedicated)
    ccds = words.count(len(host.ccds), 'whole CCD')
    if purpose.amd and purpose.role is Role.PINNED:
        ccxs = words.count(len(host.l3_domains), 'whole CCX')
        yield f'That costs {cost.ccds} of {ccds} and {cost.ccxs} of {ccxs}.'
    elif purpose.role is Role.MIXED:
        shared = cpus.shared.bit_count()
        share = shared / (shared + cpus.dedicated.bit_count())
        yield (
            f"It shares {share:.0%} of the guests' CPUs, and has "
            f'{len(host.ccds) - cost.ccds} of {ccds} for pinned guests.'
        )
    pinned = [node for node in host.nodes if node.cpus & cpus.dedicated]
    for_host = cpus.kept | cpus.shared
    if bare := [str(node.id) for node in pinned if not node.cpus & for_host]:
        yield (
            f'It keeps no core on nodes {", ".join(bare)}; name any with I/O '
            f'devices in --io-node.'
        )
    if empty := [str(node.id) for node in pinned if not node.memory_kib]:
        yield (
            f'Nova can pin no guest on a node without memory: '
            f'{", ".join(empty)}.'
        )
    if far := [str(n.id) for n in host.nodes if n.memory_kib and not n.cpus]:
        yield f'A node without CPUs gets no huge pages: {", ".join(far)}.'


def _guest_notes(
    purpose: host_advice.Purpose, advice: host_advice.Advice
) -> Iterator[str]:
    if purpose.role is not Role.PINNED:
        yield 'To keep shared guests near their L3, see [epyc] l3_affinity.'
    if purpose.role is not Role.PINNED and any(advice.pages.values()):
        yield (
            'Give hw:mem_page_size=small to flavors without huge pages, or '
            'Nova counts the huge pages as free memory for them.'
        )
    if purpose.realtime:
        yield 'Give pinned flavors hw:emulator_threads_policy=share.'
    if purpose.sev and 'iommu=pt' in advice.kernel:
        yield 'With iommu=pt, Linux may turn SEV-SNP off.'


def _text(notes: list[str], advice: host_advice.Advice) -> str:
    """Format the advice as a valid nova.conf, with the rest in comments."""
    blocks = [[f'# {note}' for note in notes]]
    for section, options in itertools.groupby(
        advice.nova_conf, lambda option: option.section
    ):
        lines = (f'{option.name} = {option.value}' for option in options)
        blocks.append([f'[{section}]', *lines])
    blocks.append(['# Kernel command line:', f'#   {" ".join(advice.kernel)}'])
    return '\n\n'.join(map('\n'.join, blocks))


def _rows(
    host: model.Host,
    cpus: reservation.Cpus,
    purpose: host_advice.Purpose,
    advice: host_advice.Advice,
) -> list[base.Row]:
    cost = reservation.cost(host, cpus.dedicated)
    return [
        {'section': section, 'name': name, 'value': value}
        for section, name, value in (
            *advice.nova_conf,
            ('kernel', 'command_line', ' '.join(advice.kernel)),
            ('summary', 'taken_cpus', cpuset.to_text(cpus.taken)),
            ('summary', 'ccds_lost', cost.ccds),
            ('summary', 'ccxs_lost', cost.ccxs),
            ('summary', 'huge_pages', sum(advice.pages.values())),
            ('summary', 'role', str(purpose.role)),
            ('summary', 'kept_cpus', cpuset.to_text(cpus.kept)),
        )
    ]
