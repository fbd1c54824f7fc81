# SPDX-License-Identifier: Apache-2.0
"""The arguments that name a cloud: a snapshot, or Nova's configuration."""

import argparse
from collections.abc import Iterable, Sequence
import dataclasses
import gc
import importlib.util
import logging
import socket
import warnings

from nova_epyc import errors
from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.cmd import topologies
from nova_epyc.core import words
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import domain_xml
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import keystone
from nova_epyc.toolkit.cloud import snapshot
from nova_epyc.toolkit.readers import pasted
from nova_epyc.toolkit.readers import sources
from nova_epyc.toolkit.readers import virsh

LOG = logging.getLogger(__name__)


def add_config(parser: argparse.ArgumentParser) -> None:
    """Add the options of a command that reads the live cloud."""
    group = parser.add_argument_group('the live cloud')
    for name in 'file', 'dir':
        arguments.add_repeated(
            group, f'--config-{name}', 'as for nova-manage', metavar='PATH'
        )
    topologies.add_argument(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--snapshot',
        metavar='FILE',
        help='a file from `nova-epyc snapshot`, in place of the live cloud',
    )
    add_config(parser)


def add_credentials(parser: arguments.Parser) -> None:
    parser.add_argument(
        '--os-cloud',
        metavar='NAME',
        help='credentials from clouds.yaml, for the names of projects '
        '(default: the OS_* variables)',
    )


def add_domain_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that choose one host, and its libvirt domains."""
    parser.add_argument(
        '--host',
        help='check this compute host alone (default: all, or with '
        "--libvirt or --domain-xml, this machine's hostname)",
    )
    parser.add_argument(
        '--libvirt',
        nargs='?',
        const='qemu:///system',
        metavar='URI',
        help="check the host's running domains too (default URI: %(const)s)",
    )
    arguments.add_repeated(
        parser,
        '--domain-xml',
        "check a domain's saved `virsh dumpxml` too",
        metavar='FILE',
    )


def only_host(
    cloud: inventory.CloudSnapshot, args: argparse.Namespace
) -> inventory.ComputeNode | None:
    """Return the one host that the options choose, or None for all hosts."""
    if args.host or args.libvirt or args.domain_xml:
        return cloud.host(args.host or socket.gethostname())
    return None


def domains(args: argparse.Namespace) -> list[domain_xml.Domain] | None:
    """Read the domains that the options name. None if they name no source."""
    if not (args.libvirt or args.domain_xml):
        return None
    found: list[domain_xml.Domain] = []
    if args.libvirt:
        with base.about(args.libvirt):
            found += map(domain_xml.read, virsh.running_domains(args.libvirt))
    for path in args.domain_xml:
        with base.about(path):
            text = pasted.decode(sources.read_file(path))
            found.append(domain_xml.read(pasted.xml_document(text, 'domain')))
    return found


def what_was_checked(checked: Sequence[domain_xml.Domain] | None) -> str:
    """Return the sentence that says whether domains were checked."""
    if checked is None:
        return (
            "Only Nova's records were checked; on a compute node, add "
            '--libvirt.'
        )
    return f'Checked {words.count(len(checked), "domain")} as well.'


def load(
    command: base.Command, args: argparse.Namespace
) -> inventory.CloudSnapshot:
    if args.snapshot is None:
        return read_live(command, args)
    if args.config_file or args.config_dir:
        raise errors.InputError(
            '--snapshot takes the place of --config-file and --config-dir'
        )
    return read_snapshot(args)


def read_snapshot(args: argparse.Namespace) -> inventory.CloudSnapshot:
    """Read the file of ``--snapshot``, and apply ``--topology`` to it."""
    given = topologies.read(args)
    cloud = _read_file(args.snapshot)
    for cell in cloud.unreachable_cells:
        LOG.warning('The snapshot lacks cell %s, which did not answer', cell)
    return topologies.apply(cloud, given)


def _read_file(path: str) -> inventory.CloudSnapshot:
    # It makes millions of objects and no cycles; collecting doubles the time.
    gc.disable()
    try:
        with base.about(path):
            return snapshot.loads(sources.read_file(path, snapshot.MAX_BYTES))
    finally:
        gc.freeze()
        gc.enable()


def read_live(
    command: base.Command, args: argparse.Namespace
) -> inventory.CloudSnapshot:
    if not importlib.util.find_spec('nova'):
        raise errors.InputError(
            'reading the live cloud needs Nova: run this where nova-manage '
            'runs, or give --snapshot'
        )
    given = topologies.read(args)
    # Nova's libraries warn of their own deprecations, by the page.
    with warnings.catch_warnings(record=not command.app.options.debug):
        from nova_epyc.toolkit.cloud.collect import config

        config.load(args.config_file, args.config_dir)
        # Nova's objects must be registered before its other modules load.
        from nova_epyc.toolkit.cloud.collect import collector

        return topologies.apply(collector.read(command.progress), given)


def read_hosts(
    cloud: inventory.CloudSnapshot, names: Iterable[str]
) -> inventory.CloudSnapshot:
    """Return a cloud from ``read_live`` with only some hosts read again."""
    from nova_epyc.toolkit.cloud.collect import collector

    return collector.read_hosts(cloud, names)


def with_project_names(
    cloud: inventory.CloudSnapshot, args: argparse.Namespace
) -> inventory.CloudSnapshot:
    """Return a cloud with its projects' names, if there are credentials."""
    if cloud.project_names or not keystone.has_credentials(args.os_cloud):
        return cloud
    try:
        found = keystone.project_names(args.os_cloud)
    except errors.InputError as error:
        LOG.warning('Projects go by their ids: %s', error)
        return cloud
    return dataclasses.replace(cloud, project_names=found)


def hosts(
    cloud: inventory.CloudSnapshot, names: Sequence[str]
) -> Sequence[inventory.ComputeNode]:
    """Return the named hosts, each once, or all hosts if none is named."""
    named = {(h.name, h.node): h for h in map(cloud.host, names)}
    return list(named.values()) or cloud.hosts


def warn_of_unfollowed_checks(
    cloud: inventory.CloudSnapshot,
    flavors: Sequence[inventory.Flavor],
    images: Iterable[inventory.Image] = (),
) -> None:
    if flavors and (
        unfollowed_checks := admission.unfollowed_checks(
            cloud, flavors, images
        )
    ):
        LOG.warning(
            'Nova may refuse more hosts: this does not follow %s',
            ', '.join(unfollowed_checks),
        )
