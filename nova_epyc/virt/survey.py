# SPDX-License-Identifier: Apache-2.0
"""Reads the host's topology and CPU from libvirt, once, at start-up."""

import dataclasses
from typing import Any

from nova.objects import fields
from nova.virt.libvirt import driver
from nova.virt.libvirt import utils
from oslo_log import log as logging

from nova_epyc import conf
from nova_epyc import errors
from nova_epyc.core.guest import cpu_model
from nova_epyc.core.topology import capabilities
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model

CONF = conf.CONF
LOG = logging.getLogger(__name__)

_LIBVIRT_MAXPHYSADDR = 8_007_000
_LIBVIRT_MAXPHYSADDR_LIMIT = 9_003_000
_LIBVIRT_DMA_TRANSLATION = 10_007_000
_QEMU_DMA_TRANSLATION = 7_001_000


def survey(
    connection: Any, arch: str
) -> tuple[hostmap.HostMap, cpu_model.HostCpu]:
    """Return the host map and the host CPU that a libvirt connection gives.

    If the topology is unreadable, the map has no host, and the compute node
    still serves flavors without ``hw:l3_pinning``.

    :raises TopologyError: if ``[epyc] ccx_per_ccd`` does not suit the host.
    """
    host = None
    host_cpu = cpu_model.HostCpu()
    if CONF.libvirt.virt_type in ('kvm', 'qemu'):
        xml = connection.getCapabilities()
        host = _topology(xml)
        if arch == fields.Architecture.X86_64:
            host_cpu = _host_cpu(connection, arch, xml)
    host_map = hostmap.HostMap(
        host=host,
        dedicated=bool(CONF.compute.cpu_dedicated_set),
        max_die_cores=CONF.epyc.max_die_cores,
        pack_unmarked=CONF.epyc.pack_unmarked_guests,
        pack_nodes=CONF.compute.packing_host_numa_cells_allocation_strategy,
        machine_type=utils.get_default_machine_type(arch) or '',
        cpu_models=cpu_model.offered(
            host_cpu, host.generation if host else None
        ),
    )
    if host and host_map.offers_l3:
        LOG.info(
            'This host has %(l3s)d L3 domains in %(ccds)d CCDs (source: '
            '%(source)s) on %(nodes)d NUMA nodes.',
            {
                'l3s': len(host.l3_domains),
                'ccds': len(host.ccds),
                'source': host.ccd_source,
                'nodes': len(host.nodes),
            },
        )
    else:
        LOG.warning(
            'This host will take no guest with hw:l3_pinning: %s.',
            'libvirt reports no L3 domains'
            if host_map.dedicated
            else '[compute] cpu_dedicated_set is not set',
        )
    return host_map, host_cpu


def _topology(xml: str) -> model.Host | None:
    try:
        host = capabilities.read(xml)
    except errors.TopologyError as error:
        LOG.warning("Cannot read libvirt's capabilities: %s", error)
        return None
    if CONF.epyc.ccx_per_ccd:
        # Here a failure is the option's fault, and must stop the service.
        return capabilities.read(xml, CONF.epyc.ccx_per_ccd)
    return host


def _host_cpu(
    connection: Any, arch: str, capabilities_xml: str
) -> cpu_model.HostCpu:
    try:
        host_cpu = dataclasses.replace(
            cpu_model.read(
                connection.getDomainCapabilities(
                    None, arch, 'q35', CONF.libvirt.virt_type, 0
                )
            ),
            address_bits=capabilities.address_bits(capabilities_xml),
        )
    except (driver.libvirt.libvirtError, errors.TopologyError) as error:
        LOG.warning(
            "Cannot read libvirt's domain capabilities, so guests keep the "
            'CPU model of nova.conf: %s',
            error,
        )
        host_cpu = cpu_model.HostCpu()
    libvirt, qemu = connection.getLibVersion(), connection.getVersion()
    return dataclasses.replace(
        host_cpu,
        sets_address_width=libvirt >= _LIBVIRT_MAXPHYSADDR,
        limits_address_width=libvirt >= _LIBVIRT_MAXPHYSADDR_LIMIT,
        sets_dma_translation=libvirt >= _LIBVIRT_DMA_TRANSLATION
        and qemu >= _QEMU_DMA_TRANSLATION,
    )
