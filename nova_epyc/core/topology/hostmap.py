# SPDX-License-Identifier: Apache-2.0
"""The host map: what a compute node tells the scheduler, in ``stats``.

The map is static. Usage is in Nova's own NUMA topology. The manual's
architecture page describes the stored form, ``{"version": 1, "data": ...}``.
Identical hosts write identical text, so one decoded map serves them all.
"""

import base64
import dataclasses
import enum
import json
from typing import Any
import zlib

from nova_epyc import errors
from nova_epyc.core.topology import builder
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import model

STATS_KEY = 'epyc_host_map'
VERSION = 1

_MAX_BYTES = 4 * 1024 * 1024


class Feature(enum.StrEnum):
    """What a flavor can ask for that the first release could not give."""

    THREAD = 'hw:l3_pinning=thread'
    MAX_NODES = 'hw:numa_max_nodes'
    AFFINITY = 'hw:l3_affinity'
    LOW_LATENCY = 'hw:epyc_low_latency'
    IO_THREAD = 'hw:epyc_io_thread'
    DEVICE_NODES = 'hw:epyc_device_nodes'


@dataclasses.dataclass(frozen=True)
class HostMap:
    #: The host's topology, or None if libvirt's could not be read.
    host: model.Host | None
    #: Whether ``[compute] cpu_dedicated_set`` is set.
    dedicated: bool = True
    #: ``[epyc] max_die_cores``.
    max_die_cores: int | None = None
    #: ``[epyc] pack_unmarked_guests``.
    pack_unmarked: bool = False
    #: The machine type of guests whose image names none.
    machine_type: str = 'pc'
    #: The names that ``hw:epyc_cpu_model`` may take, or None if unknown.
    cpu_models: tuple[str, ...] | None = None
    #: The features that the host's release of nova-epyc has.
    features: frozenset[str] = frozenset(Feature)
    #: ``[compute] packing_host_numa_cells_allocation_strategy``.
    pack_nodes: bool = False
    #: Whether the host's release ignores that option. Such a release packs
    #: L3-pinned guests, and does not publish the option's value.
    always_packs: bool = False

    @property
    def nova_packs_nodes(self) -> bool:
        """Whether Nova's own fit packs. Where unknown, assume its default."""
        return self.pack_nodes and not self.always_packs

    @property
    def offers_l3(self) -> bool:
        return bool(self.dedicated and self.host and self.host.l3_domains)


def encode(host_map: HostMap) -> str:
    body = {
        'host': host_map.host and _host_to_json(host_map.host),
        'dedicated': host_map.dedicated,
        'max_die_cores': host_map.max_die_cores,
        'pack_unmarked': host_map.pack_unmarked,
        'machine_type': host_map.machine_type,
        'cpu_models': host_map.cpu_models,
        'features': sorted(host_map.features),
    }
    if not host_map.always_packs:
        body['pack_nodes'] = host_map.pack_nodes
    packed = zlib.compress(json.dumps(body, separators=(',', ':')).encode(), 9)
    return json.dumps(
        {'version': VERSION, 'data': base64.b64encode(packed).decode()}
    )


def decode(text: str) -> HostMap:
    """Read a host map.

    :raises HostMapError: if it is corrupt, or of a newer version.
    """
    try:
        envelope = json.loads(text)
        if envelope['version'] != VERSION:
            raise errors.HostMapError(
                f'the host map has version {envelope["version"]!r:.20}, and '
                f'this release reads version {VERSION}'
            )
        stream = zlib.decompressobj()
        raw = stream.decompress(base64.b64decode(envelope['data']), _MAX_BYTES)
        if not stream.eof:
            raise ValueError('it is cut short or too long')
        body = json.loads(raw)
        models, cores = body['cpu_models'], body['max_die_cores']
        return HostMap(
            host=_host_from_json(body['host']) if body['host'] else None,
            dedicated=bool(body['dedicated']),
            max_die_cores=max(int(cores), 1) if cores else None,
            pack_unmarked=bool(body['pack_unmarked']),
            machine_type=str(body['machine_type']),
            cpu_models=None if models is None else tuple(map(str, models)),
            features=frozenset(map(str, body.get('features', ()))),
            pack_nodes=bool(body.get('pack_nodes', True)),
            always_packs='pack_nodes' not in body,
        )
    except (
        ArithmeticError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        errors.TopologyError,
        zlib.error,
    ) as error:
        raise errors.HostMapError(
            f'the host map is corrupt: {error!r:.200}'
        ) from None


def _host_to_json(host: model.Host) -> dict[str, Any]:
    cpus = cpuset.members(host.cpus)
    l3_index = {domain: i for i, domain in enumerate(host.l3_domains)}

    def owners(parts: tuple[model.Socket | model.Node, ...]) -> list[int]:
        ids = {c: part.id for part in parts for c in cpuset.members(part.cpus)}
        return [ids[cpu] for cpu in cpus]

    return {
        'cpus': cpuset.to_text(host.cpus),
        'socket': owners(host.sockets),
        'node': owners(host.nodes),
        # Offsets repeat, and so compress, where CPU numbers would not.
        'sibling': [cpu - cpuset.lowest(host.core_of[cpu]) for cpu in cpus],
        'l3': [l3_index[host.l3_of[cpu]] for cpu in cpus if l3_index],
        'ccd': [domain.ccd for domain in host.l3_domains],
        'ccd_source': host.ccd_source,
        'generation': host.generation and host.generation.name,
        'nodes': [node.id for node in host.nodes],
        'distances': [
            [node.distances.get(other.id, 0) for other in host.nodes]
            for node in host.nodes
        ],
    }


def _host_from_json(body: dict[str, Any]) -> model.Host:
    cpus = cpuset.members(cpuset.parse(str(body['cpus'])))
    firsts = [c - int(o) for c, o in zip(cpus, body['sibling'], strict=True)]
    cores: dict[int, int] = {}
    for cpu, first in zip(cpus, firsts, strict=True):
        cores[first] = cores.get(first, 0) | 1 << cpu
    caches = [0] * len(body['ccd'])
    if caches:
        for cpu, index in zip(cpus, body['l3'], strict=True):
            caches[index] |= 1 << cpu
    ids = [int(node) for node in body['nodes']]
    host = builder.build(
        [
            builder.Cpu(cpu, int(socket), int(node), cores[first])
            for cpu, socket, node, first in zip(
                cpus, body['socket'], body['node'], firsts, strict=True
            )
        ],
        caches,
        [
            model.Node(
                node,
                distances={
                    other: int(distance)
                    for other, distance in zip(ids, row, strict=True)
                    if distance
                },
            )
            for node, row in zip(ids, body['distances'], strict=True)
        ],
        # A later release may know more generations.
        generations.BY_NAME.get(body['generation']),
    )
    ccds = [int(ccd) for ccd in body['ccd']]
    if set(ccds) != set(range(len(set(ccds)))):
        raise ValueError('its CCDs are not numbered from 0')
    return dataclasses.replace(
        host,
        l3_domains=tuple(
            dataclasses.replace(domain, ccd=ccd)
            for domain, ccd in zip(host.l3_domains, ccds, strict=True)
        ),
        ccd_source=model.CcdSource(body['ccd_source']),
    )
