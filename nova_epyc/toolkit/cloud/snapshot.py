# SPDX-License-Identifier: Apache-2.0
"""Reads and writes the snapshot file.

The keys are the fields of the classes in ``inventory``, and of those that they
hold. To add a key, add a field with a default. ``_LAYOUTS`` has only what the
annotations cannot say.
"""

from collections.abc import Iterable, Mapping, Sequence
import dataclasses
import json
import operator
from typing import Any

from nova_epyc import errors
from nova_epyc.core.allocation import state
from nova_epyc.core.allocation.allocator import Allocators
from nova_epyc.core.flavor import pci
from nova_epyc.core.flavor.request import AnyPage
from nova_epyc.core.flavor.request import Cell
from nova_epyc.core.guest.assignment import AssignedCell
from nova_epyc.core.stock import placement
from nova_epyc.core.stock.pci_devices import DevicePool
from nova_epyc.core.stock.pci_devices import Devices
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit.cloud import codec
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud.inventory import Guest
from nova_epyc.toolkit.readers import pasted

FORMAT = 'nova-epyc-snapshot'
VERSION = inventory.VERSION
MAX_BYTES = 256 << 20


@dataclasses.dataclass
class _Context:
    """What the hosts and guests of one file share."""

    #: For ``flavor`` and ``map``, the items that an index refers to. It is a
    #: list of them when loading, and their indexes by item when dumping.
    tables: dict[str, Any]
    aliases: Mapping[str, pci.DeviceRequest] = dataclasses.field(
        default_factory=dict
    )
    allocators: Allocators = dataclasses.field(default_factory=Allocators)


def _index_into(name: str) -> codec.Codec:
    """Return the codec of a value that is stored once, in a table."""

    def load(index: int, context: _Context) -> Any:
        if index >= len(context.tables[name]):
            raise ValueError(f'there is no {name} {index}')
        return context.tables[name][index]

    def dump(value: Any, context: _Context) -> Any:
        table = context.tables[name]
        return table.setdefault(value, len(table))

    return codec.Codec(codec.integer().schema, load, dump)


def _check_once(what: str, keys: Iterable[object]) -> None:
    listed = list(keys)
    if len(set(listed)) < len(listed):
        raise ValueError(f'a {what} is listed twice')


def _check_node(node: state.NodeState) -> None:
    if node.free & ~node.dedicated:
        raise ValueError('has free CPUs that are not dedicated')


def _check_cell(cell: AssignedCell) -> None:
    for vcpu, cpu in cell.pins.items():
        if vcpu < 0 or not cell.vcpus >> vcpu & 1 or type(cpu) is not int:
            raise ValueError(f'has a bad pin for vCPU {vcpu}')
        cpuset.check_cpu(cpu)


def _check_wanted_cell(cell: Cell) -> None:
    if not cell.vcpus or cell.pinned & ~cell.vcpus:
        raise ValueError('pins vCPUs that it lacks, or has none')


_POSITIVE = codec.integer(1)
_PAGE_SIZE = codec.integer(min(AnyPage).value)
# Guests that name no page size can overcommit the smallest.
_PAGES = codec.integer(-codec.LARGEST)
# A PCI domain has no more addresses than this.
_DEVICE_COUNT = codec.integer(0, 1 << 16)
_TAGS = codec.pairs(codec.nullable(codec.TEXT))
# A schema for each pin would be slow, so _check_cell checks them.
_PINS = codec.Codec(
    {'type': 'object'},
    lambda pins, _: {int(vcpu): cpu for vcpu, cpu in pins.items()},
    lambda pins, _: dict(pins),
)
_SOCKET = codec.Codec(
    {
        'type': 'object',
        'required': ['node'],
        'properties': {
            'node': codec.integer().schema,
            'socket': codec.nullable(codec.integer()).schema,
        },
    },
    lambda body, _: (body['node'], body.get('socket')),
    lambda pair, _: {'node': pair[0], 'socket': pair[1]},
)

_LAYOUTS: dict[type, codec.Layout] = {
    pci.DeviceRequest: codec.Layout(
        {
            'specs': codec.array(_TAGS),
            'policy': codec.Codec({'enum': list(pci.POLICIES)}),
        },
        required='devices policy labels',
    ),
    DevicePool: codec.Layout(
        {
            'tags': _TAGS,
            'node': codec.integer(-1),
            'total': _DEVICE_COUNT,
            'free': _DEVICE_COUNT,
        },
        required='labels',
    ),
    Devices: codec.Layout(
        {'sockets': codec.array(_SOCKET)}, required='pools sockets'
    ),
    placement.Inventory: codec.Layout(required='used'),
    state.Pool: codec.Layout(
        {'size_kib': _POSITIVE, 'total': _PAGES, 'free': _PAGES}
    ),
    AssignedCell: codec.Layout(
        {
            'vcpus': codec.CPULIST,
            'pins': _PINS,
            'fence': codec.CPULIST,
            'page_size': _PAGE_SIZE,
        },
        required='fence',
        check=_check_cell,
    ),
    Cell: codec.Layout(
        {
            'vcpus': codec.CPULIST,
            'pinned': codec.CPULIST,
            'memory_mib': _POSITIVE,
            'page_size': _PAGE_SIZE,
        },
        check=_check_wanted_cell,
    ),
    inventory.Flavor: codec.Layout(required='id root_gib scratch_gib'),
    inventory.Group: codec.Layout(required='max_per_host'),
    Guest: codec.Layout(
        {
            'flavor': _index_into('flavor'),
            'image': codec.pairs(codec.TEXT),
            'shape': codec.array(_POSITIVE, minItems=2, maxItems=2),
        },
        required='state cells',
        sparse=True,
    ),
}
_LAYOUTS[state.NodeState] = codec.Layout(
    {
        'dedicated': codec.CPULIST,
        'free': codec.CPULIST,
        'pools': codec.derive(Sequence[state.Pool], _LAYOUTS).then(
            lambda pools: tuple(sorted(pools))
        ),
    },
    required='memory_used_mib pools shared_cpus shared_used',
    check=_check_node,
)
_PROVIDERS = codec.derive(Sequence[placement.Provider], _LAYOUTS)
_LAYOUTS[inventory.ComputeNode] = codec.Layout(
    {
        'map_text': _index_into('map'),
        'given_map': _index_into('map'),
        'provider_tree': dataclasses.replace(
            _PROVIDERS.then(placement.ProviderTree),
            dump=lambda of, context: _PROVIDERS.dump(of.providers, context),
        ),
    },
    required='node cell zone barred_flavors provider_tree guests',
    keys={'map_text': 'map', 'provider_tree': 'providers'},
    check=lambda host: _check_once('node', (n.id for n in host.nodes)),
)
_ALIASES = codec.derive(Mapping[str, pci.DeviceRequest], _LAYOUTS)
_FLAVOR = codec.derive(inventory.Flavor, _LAYOUTS)
# The table of flavors holds the guests' copies too, which are not bootable.
# ``dumps`` and ``loads`` convert it, since the hosts refer to it.
_FLAVOR.schema['properties']['bootable'] = {'type': ['boolean', 'null']}
_LAYOUTS[inventory.CloudSnapshot] = codec.Layout(
    {
        'flavors': codec.Codec(
            codec.array(_FLAVOR).schema,
            lambda stored, context: [
                context.tables['flavor'][index]
                for index, each in enumerate(stored)
                if each.get('bootable')
            ],
        )
    },
    required='taken_at nova_version filters unreachable_cells flavors',
    check=lambda cloud: _check_once(
        'host', map(operator.attrgetter('name', 'node'), cloud.hosts)
    ),
)
_CLOUD = codec.derive(inventory.CloudSnapshot, _LAYOUTS)

#: The JSON Schema of every version. The loaders check what a schema cannot.
SCHEMA = {
    '$schema': 'http://json-schema.org/draft-04/schema#',
    'type': 'object',
    'required': [*_CLOUD.schema['required'], 'maps'],
    'properties': {
        **_CLOUD.schema['properties'],
        'maps': codec.array(codec.TEXT).schema,
    },
}


def without_names(cloud: inventory.CloudSnapshot) -> inventory.CloudSnapshot:
    """Return a cloud that has no name of a server or a project."""

    def unnamed(guests: Iterable[Guest]) -> tuple[Guest, ...]:
        return tuple(dataclasses.replace(each, name='') for each in guests)

    return dataclasses.replace(
        cloud,
        hosts=[
            dataclasses.replace(host, guests=unnamed(host.guests))
            for host in cloud.hosts
        ],
        unplaced=unnamed(cloud.unplaced),
        project_names={},
    )


def dumps(cloud: inventory.CloudSnapshot) -> str:
    """Return the text of a snapshot file."""
    flavors = {flavor: i for i, flavor in enumerate(cloud.flavors)}
    context = _Context({'flavor': flavors, 'map': {}})
    # The version comes first in the file, and stays that of an older source.
    body = {'format': FORMAT, 'version': None} | _CLOUD.dump(cloud, context)
    body['maps'] = list(context.tables['map'])
    body['flavors'] = [
        _FLAVOR.dump(flavor, context)
        | {'bootable': index < len(cloud.flavors)}
        for flavor, index in flavors.items()
    ]
    return json.dumps(body, separators=(',', ':')) + '\n'


def loads(data: bytes) -> inventory.CloudSnapshot:
    """Read a snapshot file of any version.

    :raises InputError: naming the part that is wrong.
    """
    body = pasted.json_object(pasted.decode(data))
    if body.get('format') != FORMAT:
        raise errors.InputError('not a file from `nova-epyc snapshot`')
    if body.get('version') not in range(1, VERSION + 1):
        raise errors.InputError(
            f'the snapshot has version {body.get("version")!r:.20}, and this '
            f'release reads versions 1 to {VERSION}'
        )
    try:
        _validate(body)
        context = _Context({'map': body['maps']})
        context.aliases = _ALIASES.load(body.get('aliases') or {}, context)
        context.tables['flavor'] = [
            _FLAVOR.load(each, context) for each in body['flavors']
        ]
        cloud: inventory.CloudSnapshot = _CLOUD.load(body, context)
    except (ValueError, errors.TopologyError) as error:
        raise errors.InputError(f'the snapshot is corrupt: {error}') from None
    return cloud


def _validate(body: Mapping[str, Any]) -> None:
    # Importing it would slow every command, and most read no snapshot.
    import jsonschema

    for error in jsonschema.Draft4Validator(SCHEMA).iter_errors(body):
        # Its message starts with the value, which can be the whole file.
        fault = error.message.replace(repr(error.instance), 'it', 1)
        raise ValueError(f'{error.json_path}: {fault}')
