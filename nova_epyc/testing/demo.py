# SPDX-License-Identifier: Apache-2.0
"""Boots the same servers on a stock cloud and on ours."""

from nova_epyc.testing import cloud  # isort: skip

from collections.abc import Mapping
import dataclasses

from nova_epyc import errors
from nova_epyc.seams import convert
from nova_epyc.testing import machine
from nova_epyc.toolkit import picture

HOSTS = ('epyc-1', 'epyc-2')


@dataclasses.dataclass(frozen=True)
class Booted:
    """A server that has booted: its host, its CPUs and its libvirt XML."""

    host: str
    guest: picture.Occupant
    xml: str


class _Cloud(cloud.Cloud):
    SHORTCUTS = True


class _StockCloud(_Cloud):
    EPYC_INSTALLED = False


def run(
    servers: Mapping[str, tuple[int, int, str]], *, stock: bool
) -> dict[str, Booted]:
    """Boot servers in order on a new cloud, and return them by name.

    :param servers: The vCPUs, cells and ``hw:l3_pinning`` of each, by name.
    """
    booted = {}
    with (_StockCloud if stock else _Cloud).running() as nova:
        for host in HOSTS:
            nova.add_host(host, machine.reference())
        for name, (vcpus, cells, level) in servers.items():
            specs = {
                'hw:cpu_policy': 'dedicated',
                'hw:mem_page_size': '1GB',
                'hw:numa_nodes': cells,
            }
            if not stock:
                specs['hw:l3_pinning'] = level
            flavor = nova.flavor(vcpus, specs, memory_mib=vcpus * 512)
            server = nova.boot(flavor, name=name)
            if server['status'] != 'ACTIVE':
                raise errors.Error(
                    f'server {name} did not boot: {server.get("fault")}'
                )
            got = convert.assignment_of(nova.instance(server).numa_topology)
            booted[name] = Booted(
                server['OS-EXT-SRV-ATTR:host'],
                picture.Occupant(name, got.pinned, got.fence),
                nova.xml(server),
            )
    return booted
