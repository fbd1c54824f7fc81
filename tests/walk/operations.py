# SPDX-License-Identifier: Apache-2.0
"""The life-cycle operations: who may have each, and what must come of it."""

from collections.abc import Callable
import dataclasses

from tests.walk import images
from tests.walk import room

GONE = 'gone'


@dataclasses.dataclass
class Request:
    operation: str
    text: str
    #: Sends it, and returns the uuids of its guests.
    send: Callable
    #: The state of its guests once it is served.
    goal: str
    group: str | None = None
    #: The room that it needs, if the scheduler may refuse it.
    need: room.Need | None = None
    #: The host that its guest must leave.
    leaves: str | None = None
    #: Whether it may move its guest between Nova cells, or end such a move.
    crosses: bool = False
    guests: list = dataclasses.field(default_factory=list)

    def served(self, books):
        found = [books.guests.get(uuid) for uuid in self.guests]
        if self.goal == GONE:
            return not any(found)
        return all(
            guest
            and (guest.state, guest.task) == (self.goal, None)
            and not (self.leaves and guest.host == self.leaves)
            for guest in found
        )


_UP = ('active', 'stopped')
# The states that allow it, the action and its body, and the state after it.
_SIMPLE = {
    'stop': (('active',), 'os-stop', None, 'stopped'),
    'start': (('stopped',), 'os-start', None, 'active'),
    'soft-reboot': (('active',), 'reboot', {'type': 'SOFT'}, 'active'),
    'hard-reboot': ((*_UP, 'error'), 'reboot', {'type': 'HARD'}, 'active'),
    'pause': (('active',), 'pause', None, 'paused'),
    'unpause': (('paused',), 'unpause', None, 'active'),
    'suspend': (('active',), 'suspend', None, 'suspended'),
    'resume': (('suspended',), 'resume', None, 'active'),
    'unrescue': (('rescued',), 'unrescue', None, 'active'),
    'shelve': (_UP, 'shelve', None, 'shelved_offloaded'),
}
_STATES = {
    **{name: row[0] for name, row in _SIMPLE.items()},
    'rescue': _UP,
    'rebuild': _UP,
    'resize': _UP,
    'cold-migrate': _UP,
    'confirm': ('resized',),
    'revert': ('resized',),
    'live-migrate': ('active', 'paused'),
    'unshelve': ('shelved_offloaded',),
    'evacuate': _UP,
}
CREATES = ('create', 'multi-create')
_CROSS = 'cross-cell-'
CROSS_CELL = tuple(
    _CROSS + each for each in ('resize', 'cold-migrate', 'confirm', 'revert')
)
ALL = (*CREATES, *_STATES, *CROSS_CELL, 'delete')
#: How often a request brings an image with properties.
_HOSTILE = 0.6


class Planner:
    """Rolls the details of requests."""

    def __init__(self, cloud, dice):
        self._cloud, self._dice = cloud, dice
        self._hosts = frozenset(cloud.hosts)
        self._created = 0
        self._before_resize = {}
        #: How often a move names its destination.
        self.named_hosts = 0.15

    def allows(self, operation, guest):
        kind = operation.removeprefix(_CROSS)
        if operation == 'delete':
            return True
        if guest.state not in _STATES[kind]:
            return False
        if kind in ('confirm', 'revert'):
            return guest.crossed == (kind != operation)
        if kind == 'resize':
            return bool(self.flavors_for(operation, guest))
        if kind != operation:
            return self._may_cross(guest, guest.flavor)
        # Nova refuses the first, and the fake libvirt cannot unplug a device.
        return not (
            guest.flavor.devices and operation in ('live-migrate', 'suspend')
        )

    def flavors_for(self, operation, guest):
        """Return the flavors that a guest may be resized to."""
        return [
            each
            for each in self._cloud.FLAVORS
            if each != guest.flavor
            and guest.image.suits(each)
            and (operation == 'resize' or self._may_cross(guest, each))
        ]

    def _may_cross(self, guest, flavor):
        # Nova looks for the hosts of an affinity group in one Nova cell.
        if guest.group == 'affinity':
            return False
        # The stock driver starts the guest on its old CPUs, or unpinned.
        return (
            flavor.level
            or not (guest.cells or flavor.has_numa)
            or all(
                host.has_our_driver
                for host in self._cloud.hosts.values()
                if host.nova_cell != guest.nova_cell
            )
        )

    def _image(self, flavor, layouts=()):
        image = images.PLAIN
        if self._dice.random() < _HOSTILE:
            image = images.roll(self._dice, flavor, layouts)
        if flavor.devices:
            # Only under q35 can a device be on a NUMA cell.
            return images.Image.of(
                {'hw_machine_type': 'q35'} | image.properties
            )
        return image

    def _unchecked_image(self, flavor):
        """Roll an image that Nova does not compare with the flavor."""
        layouts = images.equal_layouts() + images.manual_layouts(flavor)
        return images.roll(self._dice, flavor, layouts)

    def create(self, operation, groups):
        """:param groups: The server groups that it may join."""
        dice = self._dice
        flavor = dice.choice(self._cloud.FLAVORS)
        count = dice.randint(2, 3) if operation == 'multi-create' else 1
        layouts = images.equal_layouts() + images.manual_layouts(flavor)
        # Nova places guests one by one, so unequal cells may not all fit.
        if count > 1:
            layouts = [] if flavor.emulator else images.equal_layouts()
        suitable = [x for x in layouts if images.Image.of(x).suits(flavor)]
        image = self._image(flavor, suitable)
        server, hosts, group, how = {}, self._hosts, None, ''
        roll, host = dice.random(), dice.choice(sorted(hosts))
        if roll < 0.1:
            server['host'], hosts, how = host, {host}, f' on {host}'
        elif roll < 0.2 and count == 1:
            server['availability_zone'] = f'nova:{host}'
            hosts, how = {host}, f' forced on {host}'
        elif roll < 0.55 and groups:
            group = dice.choice(groups)
            # For a plain flavor, Nova picks a host with room for the first.
            if group == 'affinity' and count > 1 and not flavor.level:
                group = None
        if group:
            server['description'], how = group, f' in {group}'
        need = room.Need(flavor, image, frozenset(hosts), count, group)
        return self._create(need, server, how)

    def create_on(self, host, flavor, image):
        need = room.Need(flavor, image, frozenset([host]))
        return self._create(need, {'host': host}, f' on {host}')

    def _create(self, need, fields, how):
        cloud, count = self._cloud, need.count
        self._created += 1
        name = f'g{self._created}'

        def send():
            made = cloud.create(
                cloud.flavor_ids[need.flavor],
                cloud.image_id(need.image),
                group=cloud.groups.get(need.group),
                name=name,
                min_count=count,
                max_count=count,
                return_reservation_id=count > 1,
                **fields,
            )
            found = cloud.api.get_servers(False, made) if count > 1 else [made]
            return [each['id'] for each in found]

        return Request(
            'multi-create' if count > 1 else 'create',
            f'create {name}: {count} {need.flavor.name} {need.image}{how}',
            send,
            'active',
            need.group,
            need,
        )

    def change(self, operation, guest, books, **choices):
        """Plan an operation on a guest. ``choices`` replace the dice."""
        kind = operation.removeprefix(_CROSS)
        request = Request(
            kind,
            f'{operation} {guest.name} ({guest.flavor.name} on {guest.host})',
            None,
            guest.state,
            guest.group,
            crosses=kind != operation or guest.crossed,
        )
        if operation == 'delete':
            request.goal, action = GONE, None
        elif operation in _SIMPLE:
            _, name, body, request.goal = _SIMPLE[operation]
            action = {name: body}
        else:
            plan = getattr(self, f'_{kind.replace("-", "_")}')
            action = plan(request, guest, books, **choices)

        def send():
            if kind in ('resize', 'cold-migrate'):
                self._cloud.allow_cross_cell(request.crosses)
            if action:
                self._cloud.api.post_server_action(guest.uuid, action)
            else:
                self._cloud.api.delete_server(guest.uuid)
            return [guest.uuid]

        request.send = send
        return request

    def _reachable(self, request, guest):
        """Return the hosts that Nova's cells let a guest move to."""
        return frozenset(
            name
            for name, host in self._cloud.hosts.items()
            if request.crosses or host.nova_cell == guest.nova_cell
        )

    def _move(self, request, guest, goal, **fields):
        """Sometimes name the destination. Returns that part of the body."""
        hosts, body = self._reachable(request, guest) - {guest.host}, {}
        if hosts and self._dice.random() < self.named_hosts:
            body['host'] = self._dice.choice(sorted(hosts))
            hosts = frozenset(body.values())
            request.text += f' to {body["host"]}'
        if guest.flavor.abandoned:
            fields['cells'] = guest.cells
        request.goal, request.leaves = goal, guest.host
        request.need = room.Need(
            guest.flavor,
            guest.image,
            hosts,
            group=guest.group,
            guest=guest.uuid,
            **fields,
        )
        return body

    def _rescue(self, request, guest, books):
        image = self._unchecked_image(guest.flavor)
        self._cloud.make_directory(guest.uuid)
        request.goal = 'rescued'
        request.text += f' from {image}'
        return {'rescue': {'rescue_image_ref': self._cloud.image_id(image)}}

    def _rebuild(self, request, guest, books):
        # Nova refuses an image with other cells.
        image = self._image(guest.flavor).with_cells_of(guest.image)
        request.text += f' from {image}'
        return {'rebuild': {'imageRef': self._cloud.image_id(image)}}

    def _resize(self, request, guest, books, flavor=None):
        operation = f'{_CROSS}resize' if request.crosses else 'resize'
        flavor = flavor or self._dice.choice(
            self.flavors_for(operation, guest)
        )
        self._before_resize[guest.uuid] = guest.state
        request.text += f' to {flavor.name}'
        request.goal = 'resized'
        request.need = room.Need(
            flavor,
            guest.image,
            self._reachable(request, guest),
            group=guest.group,
            guest=guest.uuid,
        )
        return {'resize': {'flavorRef': self._cloud.flavor_ids[flavor]}}

    def _cold_migrate(self, request, guest, books):
        self._before_resize[guest.uuid] = guest.state
        return {'migrate': self._move(request, guest, 'resized') or None}

    def _confirm(self, request, guest, books):
        request.goal = self._before_resize[guest.uuid]
        return {'confirmResize': None}

    def _revert(self, request, guest, books):
        request.goal = self._before_resize[guest.uuid]
        return {'revertResize': None}

    def _live_migrate(self, request, guest, books):
        domain = books.ledgers[guest.host].domains[guest.uuid]
        _, _, cores, threads = domain.shape
        running = {'die': cores * threads, 'cells': guest.cells}
        body = self._move(request, guest, guest.state, **running)
        body = {'host': None, 'block_migration': 'auto', **body}
        return {'os-migrateLive': body}

    def _unshelve(self, request, guest, books):
        # Nova boots the snapshot's machine type, but keeps its old record.
        kept = {'hw_machine_type': guest.image.properties['hw_machine_type']}
        image = self._unchecked_image(guest.flavor)
        image = images.Image.of(image.properties | kept)
        self._cloud.edit_snapshot(guest.snapshot, image)
        request.text += f' from {image}'
        return {'unshelve': self._move(request, guest, 'active') or None}

    def _evacuate(self, request, guest, books):
        return {'evacuate': self._move(request, guest, 'stopped')}
