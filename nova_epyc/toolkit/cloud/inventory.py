# SPDX-License-Identifier: Apache-2.0
"""The classes of a snapshot. ``snapshot`` stores each of their fields."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
import dataclasses
import enum
import functools
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.core.allocation import state
from nova_epyc.core.allocation.allocator import Allocator
from nova_epyc.core.allocation.allocator import Allocators
from nova_epyc.core.allocation.refusals import Refusal
from nova_epyc.core.flavor import nova_keys
from nova_epyc.core.flavor import our_keys
from nova_epyc.core.flavor import pci
from nova_epyc.core.flavor.reading import make_request
from nova_epyc.core.flavor.request import Cell
from nova_epyc.core.flavor.request import Request
from nova_epyc.core.flavor.vocabulary import NUMA_MAX_NODES
from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.guest.assignment import Assignment
from nova_epyc.core.ledger import Ledger
from nova_epyc.core.stock.pci_devices import Devices
from nova_epyc.core.stock.placement import ProviderTree
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology import hostmap
from nova_epyc.core.topology import model
from nova_epyc.toolkit.cloud import codec

#: The version of the snapshot file that this release writes.
VERSION = 3

#: Image properties, as sorted pairs so that they can key a cache.
Image = tuple[tuple[str, str], ...]

#: The statuses of a migration that holds no claim. A resize that is
#: "finished" still holds both hosts, until it is confirmed.
MOVE_OVER = (
    'cancelled',
    'completed',
    'confirmed',
    'done',
    'error',
    'failed',
    'reverted',
)


@dataclasses.dataclass(frozen=True)
class Flavor:
    name: str
    vcpus: codec.Positive
    memory_mib: codec.Positive
    extra_specs: Mapping[str, str] = dataclasses.field(
        default_factory=dict, hash=False
    )
    root_gib: int = 0
    #: The ephemeral and swap disks, which are local even for a volume boot.
    scratch_gib: int = 0
    id: str = ''
    #: The cloud's ``[pci] alias``, by name.
    aliases: Mapping[str, pci.DeviceRequest] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    #: For a guest's copy, whether the keys that aggregates match have since
    #: been changed in the cloud's flavor of the same name.
    outdated: bool = False

    def request(
        self, image: Image = (), volume_backed: bool = False
    ) -> Request:
        """Return the request of a new guest with this flavor and an image.

        :raises FlavorError: naming this flavor.
        """
        try:
            asked = nova_keys.parse(
                self.vcpus,
                self.memory_mib,
                self.extra_specs,
                dict(image),
                self._disk_gib(volume_backed),
            )
            policy = dict(image).get('hw_pci_numa_affinity_policy')
            devices = pci.requests(self.extra_specs, self.aliases, policy)
        except errors.FlavorError as error:
            raise errors.FlavorError(f'flavor {self.name}: {error}') from None
        return dataclasses.replace(asked, device_requests=devices or ())

    def request_of_guest(
        self,
        image: Image,
        volume_backed: bool,
        cells: tuple[Cell, ...],
        devices: tuple[pci.DeviceRequest, ...] = (),
    ) -> Request:
        """Return the request of a guest with these cells and devices."""
        key = image, volume_backed, cells, devices
        if key not in self._requests:
            self._requests[key] = dataclasses.replace(
                self._read_as_booted(image, volume_backed, cells),
                device_requests=devices,
            )
        return self._requests[key]

    @functools.cached_property
    def spec(self) -> our_keys.Spec:
        return our_keys.read(self.extra_specs)

    @functools.cached_property
    def _requests(self) -> dict[object, Request]:
        # A cache, because thousands of guests share a flavor.
        return {}

    def _read_as_booted(
        self, image: Image, volume_backed: bool, cells: tuple[Cell, ...]
    ) -> Request:
        specs = our_keys.usable(self.extra_specs)
        usable = dataclasses.replace(self, extra_specs=specs)
        asked = usable.request(image, volume_backed)
        split = asked.with_cells(cells)
        if len(split.cells) == len(cells) and all(
            a[:3] == b[:3] and bool(a.page_size) == bool(b.page_size)
            for a, b in zip(split.cells, cells, strict=True)
        ):
            return asked
        # Its image shaped it, in ways that only Nova's record shows.
        return make_request(
            self.vcpus,
            self.memory_mib,
            {k: v for k, v in specs.items() if k != NUMA_MAX_NODES.name},
            dict(image),
            dataclasses.replace(asked.numa, cells=cells),
            self._disk_gib(volume_backed),
        )

    def _disk_gib(self, volume_backed: bool) -> int:
        return self.scratch_gib + (0 if volume_backed else self.root_gib)


class Move(enum.StrEnum):
    """The part that a host has in a move. A guest is listed on both hosts."""

    #: The guest has not yet claimed anything on another host.
    PENDING = 'pending'
    OUT = 'out'
    IN = 'in'


class Group(NamedTuple):
    """A server group."""

    id: str
    #: ``affinity`` or ``anti-affinity``, or either of them after ``soft-``.
    policy: str
    max_per_host: codec.Positive = 1


@dataclasses.dataclass(frozen=True)
class Guest:
    id: str
    project: str
    flavor: Flavor
    #: Empty for a guest with no NUMA topology.
    cells: tuple[AssignedCell, ...] = ()
    image: Image = ()
    #: Nova's ``vm_state`` and ``task_state``.
    state: str = 'active'
    task: str | None = None
    move: Move | None = None
    volume_backed: bool = False
    #: The running cores per die and threads per core, if Nova has them.
    shape: tuple[int, int] | None = None
    #: The named CPU model, if the guest has one.
    cpu_model: str | None = None
    group: Group | None = None
    #: The availability zone that the owner asked for. The guest cannot leave.
    zone: str | None = None
    #: The PCI requests of the flavor's aliases and of SR-IOV ports.
    device_requests: tuple[pci.DeviceRequest, ...] = ()
    #: For each PCI device that the guest holds, the index of the host's pool.
    devices: tuple[int, ...] = ()
    #: The NUMA cells that a guest on no host asks for.
    wanted_cells: tuple[Cell, ...] = ()
    #: The Nova cell that a shelved guest must stay in.
    nova_cell: str | None = None
    #: A tenant's text, so show it through ``names``. Empty if it is not known.
    name: str = ''
    locked: bool = False

    @property
    def has_sriov_ports(self) -> bool:
        return any(each.alias is None for each in self.device_requests)

    @functools.cached_property
    def assignment(self) -> Assignment:
        """Return what the guest holds of its host's NUMA nodes and devices."""
        policy = self.flavor.extra_specs.get('hw:emulator_threads_policy')
        return Assignment(
            self.cells,
            isolated_emulator=policy == 'isolate',
            devices=self.devices,
        )

    @property
    def pinned(self) -> int:
        """Count the pinned vCPUs, and the isolated emulator thread."""
        return self.assignment.owned.bit_count() - self.assignment.fenced

    @property
    def floating(self) -> int:
        """Count the vCPUs that run on shared CPUs."""
        return self.flavor.vcpus - sum(len(cell.pins) for cell in self.cells)

    def assignment_with_needs(self) -> Assignment:
        """Return the guest's assignment with its amounts in Placement.

        :raises FlavorError: if its flavor contradicts itself.
        """
        return dataclasses.replace(self.assignment, needs=self.request().needs)

    def request(self) -> Request:
        """Return what the guest would ask of another host.

        :raises FlavorError: if its flavor contradicts itself.
        """
        cells = self.wanted_cells or tuple(
            Cell(c.vcpus, cpuset.of(c.pins), c.memory_mib, c.page_size)
            for c in self.cells
        )
        return self.flavor.request_of_guest(
            self.image, self.volume_backed, cells, self.device_requests
        )


class Operation(enum.StrEnum):
    """What the scheduler chose a host for."""

    BUILD = 'build'
    UNSHELVE = 'unshelve'
    #: A cold migration too.
    RESIZE = 'resize'
    LIVE_MIGRATION = 'live migration'
    EVACUATION = 'evacuation'


class LostAllocation(NamedTuple):
    """An allocation in Placement that its host should have claimed by now."""

    #: The guest's UUID.
    id: str
    operation: Operation
    #: When the operation was asked for, in UTC, as ISO 8601.
    since: str
    #: The UUID of the migration that holds the guest's source, if one does.
    migration: str | None = None


class Processor(NamedTuple):
    """What Nova records of a host's CPUs. What it does not say is empty."""

    architecture: str = ''
    vendor: str = ''
    #: libvirt's name, such as ``EPYC-Milan``.
    model: str = ''
    #: The host has no more CPUs than this.
    most_cpus: int = 0
    #: The cores that guests may use, as CPU lists with spaces between them.
    cores: str = ''


@dataclasses.dataclass(frozen=True)
class ComputeNode:
    #: The host name of the compute service.
    name: str
    #: The NUMA nodes, with the guests already counted.
    nodes: tuple[state.NodeState, ...]
    #: The encoded host map. None on the stock driver.
    map_text: str | None = None
    provider_tree: ProviderTree = dataclasses.field(
        default_factory=ProviderTree
    )
    guests: tuple[Guest, ...] = ()
    #: The hypervisor hostname, and the name of the Nova cell.
    node: str = ''
    cell: str = ''
    zone: str = ''
    #: Why the scheduler would send the host no guest, or None if it would.
    unavailable: str | None = None
    #: The names of the flavors that the host's aggregates rule out.
    barred_flavors: frozenset[str] = frozenset()
    #: The cache of allocators, which all hosts of one cloud share.
    allocators: Allocators = dataclasses.field(
        default_factory=Allocators, compare=False, repr=False
    )
    #: The PCI devices, or None if the snapshot does not have them.
    devices: Devices | None = None
    #: ``cpu_shared_set``, or 0 if the snapshot does not have it.
    shared: codec.CpuList = 0
    #: The UUID of the root resource provider. Empty in older snapshots.
    provider: str = ''
    lost: tuple[LostAllocation, ...] = ()
    #: The names of the host's aggregates.
    aggregates: tuple[str, ...] = ()
    #: The traits that a guest must require, where aggregates are isolated.
    isolating_traits: frozenset[str] = frozenset()
    processor: Processor = dataclasses.field(default_factory=Processor)
    #: For a host on the stock driver, ``--topology`` as an encoded host map.
    #: The scheduler does not have it, so it never reaches the ledger.
    given_map: str | None = None
    #: Nova live-migrates no guest to a lower version. 0 if it is not known,
    #: or if Nova is set not to check.
    hypervisor_version: int = 0

    @functools.cached_property
    def ledger(self) -> Ledger:
        return Ledger(
            self.allocators.of(self.map_text),
            self.nodes,
            self.provider_tree,
            self.devices,
        )

    def refusal_when_empty(self, request: Request) -> Refusal | None:
        """Return why the host would refuse a request even with no guests."""
        known = self._refusals_when_empty
        if request not in known:
            answer = self._emptied.fit(request)
            known[request] = answer if isinstance(answer, Refusal) else None
        return known[request]

    @functools.cached_property
    def _emptied(self) -> Ledger:
        return self.ledger.emptied()

    @functools.cached_property
    def _refusals_when_empty(self) -> dict[Request, Refusal | None]:
        return {}

    @property
    def host_map(self) -> hostmap.HostMap:
        """Return the host map, which is empty on the stock driver."""
        return self.ledger.host_map

    @property
    def known_allocator(self) -> Allocator:
        """Return the allocator of the published map, or of the given one.

        Use it to describe the host, and ``ledger`` to ask what Nova would do.
        """
        return self.allocators.of(self.map_text or self.given_map)

    @property
    def known_map(self) -> hostmap.HostMap:
        """Return the published host map, or else the given one."""
        return self.known_allocator.host_map

    @property
    def layout(self) -> model.Host | None:
        """Return the published or given topology, if it has L3 domains."""
        host = self.known_map.host
        return host if host and host.l3_domains else None

    @functools.cached_property
    def cores(self) -> tuple[cpuset.Mask, ...]:
        """Return the cores that Nova records, with the CPUs for guests."""
        listed = map(cpuset.parse, self.processor.cores.split())
        return tuple(filter(None, listed))

    @property
    def caches_unknown(self) -> bool:
        """Tell whether the host has dedicated CPUs in unknown L3 domains."""
        return not self.layout and any(node.dedicated for node in self.nodes)


@dataclasses.dataclass(frozen=True)
class CloudSnapshot:
    hosts: Sequence[ComputeNode]
    #: The flavors that can be booted now. Guests keep their own copies.
    flavors: Sequence[Flavor] = ()
    #: When the cloud was read, in UTC, as ISO 8601.
    taken_at: str = ''
    nova_version: str = ''
    #: ``[filter_scheduler] enabled_filters``.
    filters: tuple[str, ...] = ()
    #: Cells whose hosts are missing because their database did not answer.
    unreachable_cells: tuple[str, ...] = ()
    #: Guests that are on no host: refused, still building, or shelved.
    unplaced: Sequence[Guest] = ()
    #: ``[pci] alias``, by name.
    aliases: Mapping[str, pci.DeviceRequest] = dataclasses.field(
        default_factory=dict
    )
    #: The ``[filter_scheduler]`` options of these names.
    available_filters: tuple[str, ...] = ()
    weight_classes: tuple[str, ...] = ()
    #: The scheduler's options that are set and rule hosts out.
    scheduler_options: tuple[str, ...] = ()
    #: The names of projects, by id. Empty unless Keystone was asked.
    project_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: The version of the file that the cloud was read from.
    version: int = VERSION

    @property
    def knows_locks(self) -> bool:
        """Tell whether locks, soft groups and aggregates were recorded."""
        return self.version >= 3

    def with_hosts(self, changed: Iterable[ComputeNode]) -> 'CloudSnapshot':
        """Return the cloud with other records of some of its hosts."""
        new = {(host.name, host.node): host for host in changed}
        hosts = [new.get((host.name, host.node), host) for host in self.hosts]
        return dataclasses.replace(self, hosts=hosts)

    @property
    def by_name(self) -> dict[str, ComputeNode]:
        """Return the hosts by name.

        A service's further nodes, as in Ironic, go by hypervisor hostname.
        """
        found: dict[str, ComputeNode] = {}
        for host in self.hosts:
            found[host.node if host.name in found else host.name] = host
        return found

    def guests(self) -> Iterator[tuple[ComputeNode | None, Guest]]:
        """Yield (host, guest) pairs. A moving guest is on both hosts."""
        for host in self.hosts:
            for guest in host.guests:
                yield host, guest
        for guest in self.unplaced:
            yield None, guest

    def server(self, uuid: str) -> list[tuple[ComputeNode | None, Guest]]:
        """Return a server's (host, guest) pairs, a move's source first."""
        wanted = uuid.strip().lower()
        found = [each for each in self.guests() if each[1].id == wanted]
        if not found:
            raise errors.InputError(
                f'the cloud has no server with the id {uuid!r}'
            )
        return sorted(found, key=lambda each: each[1].move is Move.IN)

    def host(self, name: str) -> ComputeNode:
        for found in (
            [host for host in self.hosts if host.name == name],
            [host for host in self.hosts if host.node == name],
        ):
            if found:
                return found[0]
        raise errors.InputError(f'the cloud has no compute host {name!r}')

    def hosts_in(self, name: str) -> list[ComputeNode]:
        """Return the host, or the hosts of the aggregate, that has a name."""
        members = [host for host in self.hosts if name in host.aggregates]
        named = [host for host in self.hosts if name in (host.name, host.node)]
        if members and named and members != named:
            raise errors.InputError(
                f'{name!r} is the name of both a host and an aggregate'
            )
        if not (members or named):
            old = '; this old snapshot has no aggregates'
            raise errors.InputError(
                f'the cloud has no compute host, and no aggregate with hosts, '
                f'named {name!r}{old * (not self.knows_locks)}'
            )
        return members or named

    def flavor(self, name: str) -> Flavor:
        for flavor in self.flavors:
            if name == flavor.name:
                return flavor
        for flavor in self.flavors:
            if name == flavor.id:
                return flavor
        raise errors.InputError(f'the cloud has no flavor {name!r}')
