# SPDX-License-Identifier: Apache-2.0
"""Simulated hosts and flavors as the objects that Nova's scheduler reads."""

from collections.abc import Iterator
import contextlib
import functools
from typing import Any
import uuid

from nova import exception
from nova import objects
from nova.pci import stats
from nova.scheduler import host_manager
from nova.virt import hardware

from nova_epyc import errors
from nova_epyc.core.allocation import state
from nova_epyc.core.flavor import needs
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.stock.placement import DEFAULT_CPU_RATIO
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.seams import convert
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.simulation import fleet

objects.register_all()

_NO_UUID = str(uuid.UUID(int=0))
# Nova's default, where a snapshot has none.
_RAM_RATIO = 1.0
_PACKING = 'packing_host_numa_cells_allocation_strategy'


def request_spec(flavor: inventory.Flavor) -> Any:
    """Make a flavor's ``RequestSpec`` as the API does, with a plain image."""
    nova_flavor = objects.Flavor(
        id=1,
        flavorid=flavor.id or flavor.name,
        name=flavor.name,
        vcpus=flavor.vcpus,
        memory_mb=flavor.memory_mib,
        root_gb=flavor.root_gib,
        ephemeral_gb=flavor.scratch_gib,
        swap=0,
        rxtx_factor=1.0,
        vcpu_weight=0,
        disabled=False,
        is_public=True,
        description=None,
        extra_specs=dict(flavor.extra_specs),
    )
    image = objects.ImageMeta.from_dict(
        {'id': _NO_UUID, 'container_format': 'bare', 'disk_format': 'raw'}
    )
    try:
        topology = hardware.numa_get_constraints(nova_flavor, image)
    except exception.NovaException as error:
        raise errors.FlavorError(f'flavor {flavor.name}: {error}') from None
    return objects.RequestSpec.from_components(
        context=None,
        instance_uuid=_NO_UUID,
        image=image,
        flavor=nova_flavor,
        numa_topology=topology,
        pci_requests=objects.InstancePCIRequests(requests=[]),
        filter_properties={},
        instance_group=None,
        availability_zone=None,
        project_id='simulated',
        user_id='simulated',
    )


class HostView:
    """Keeps a Nova ``HostState`` in step with a simulated host."""

    def __init__(self, host: fleet.SimulatedHost) -> None:
        self.host = host
        self._shown: dict[int, state.NodeState] = {}
        self._ledger: Ledger | None = None
        self._cells = [_cell(host, node) for node in host.ledger.nodes]
        name, first = host.origin.name, host.ledger.nodes[0]
        made = self._state = host_manager.HostState(name, name, _NO_UUID)
        made.stats = {hostmap.STATS_KEY: host.origin.map_text}
        made.pci_stats = stats.PciDeviceStats(None)
        made.cpu_allocation_ratio = first.cpu_ratio or DEFAULT_CPU_RATIO
        made.ram_allocation_ratio = first.ram_ratio or _RAM_RATIO
        made.vcpus_total = sum(n.shared_cpus for n in host.ledger.nodes)

    def state(self) -> Any:
        """Return the ``HostState`` that a new request would find."""
        if self._ledger is not self.host.ledger:
            self._update()
        self._state.allocation_candidates = [{'mappings': {}}]
        return self._state

    def _update(self) -> None:
        host, made, provider_tree = (
            self.host,
            self._state,
            self.host.ledger.provider_tree,
        )
        for cell, node in zip(self._cells, host.ledger.nodes, strict=True):
            if self._shown.get(node.id) is not node:
                self._shown[node.id] = node
                taken = cpuset.members(node.dedicated & ~node.free)
                cell.pinned_cpus = set(taken)
                cell.cpu_usage = node.shared_used
                cell.memory_usage = node.memory_used_mib
                for pages, pool in zip(cell.mempages, node.pools, strict=True):
                    pages.used = pool.total - pool.free
        # A new object, as after Nova's own accounting.
        made.numa_topology = objects.NUMATopology(cells=self._cells)
        made.free_ram_mb = provider_tree.free(needs.MEMORY)
        made.free_disk_mb = provider_tree.free(needs.DISK) * 1024
        made.vcpus_used = sum(
            provider_tree.capacity(name) - provider_tree.free(name)
            for name in (needs.PCPU, needs.VCPU)
        )
        self._ledger = host.ledger


class NovasFit:
    """Calls Nova's own ``numa_fit_instance_to_host`` on simulated hosts."""

    def __init__(self) -> None:
        self._view = functools.cache(HostView)
        self._spec = functools.cache(request_spec)

    def fit(
        self, host: fleet.SimulatedHost, flavor: inventory.Flavor
    ) -> Assignment | None:
        seen = self._view(host).state()
        with packing(host.ledger.host_map.nova_packs_nodes):
            fitted = hardware.numa_fit_instance_to_host(
                seen.numa_topology,
                # The fit writes its pins into this.
                self._spec(flavor).numa_topology.obj_clone(),
                provider_mapping=None,
                limits=objects.NUMATopologyLimits(
                    cpu_allocation_ratio=seen.cpu_allocation_ratio,
                    ram_allocation_ratio=seen.ram_allocation_ratio,
                ),
                pci_stats=seen.pci_stats,
            )
        return convert.assignment_of(fitted) if fitted else None


@contextlib.contextmanager
def packing(pack: bool) -> Iterator[None]:
    """Make Nova's NUMA fit in this process pack nodes, or spread guests."""
    before = hardware.CONF.compute[_PACKING]
    hardware.CONF.set_override(_PACKING, pack, group='compute')
    try:
        yield
    finally:
        hardware.CONF.set_override(_PACKING, before, group='compute')


def _cell(host: fleet.SimulatedHost, node: state.NodeState) -> Any:
    known = host.topology.node_by_id.get(node.id)
    cpus = known.cpus if known else 0
    # Nova reads only how many CPUs are shared, and a snapshot says no more.
    shared = cpuset.members(cpus & ~node.dedicated)[: node.shared_cpus]
    offered = {*cpuset.members(node.dedicated), *shared}
    cores = map(cpuset.members, host.listed_cores.get(node.id, ()))
    return objects.NUMACell(
        id=node.id,
        socket=next(
            (s.id for s in host.topology.sockets if s.cpus & cpus), None
        ),
        cpuset=set(shared),
        pcpuset=set(cpuset.members(node.dedicated)),
        memory=node.memory_mib,
        siblings=[kept for core in cores if (kept := offered & set(core))],
        mempages=[
            objects.NUMAPagesTopology(
                size_kb=pool.size_kib, total=pool.total, used=0, reserved=0
            )
            for pool in node.pools
        ],
        network_metadata=objects.NetworkMetadata(
            physnets=set(), tunneled=False
        ),
    )
