# SPDX-License-Identifier: Apache-2.0
"""The end of a walk: the package is removed, and its guests live on."""

import functools

from nova_epyc.toolkit.cloud import backout
from nova_epyc.toolkit.cloud.collect import collector
from tests.walk import flavors
from tests.walk import images
from tests.walk import promises

_GUESTS_KEPT = 2
#: The hosts between which a guest of two cells can live-migrate.
_TWO_NODES = ('gpus', 'rome')
_COLD_MOVES = ('cold-migrate', 'shelve', 'evacuate')


class WayOut:
    def __init__(self, walk):
        self._walk, self._dice = walk, walk.dice

    def steps(self):
        """Yield each kind of step, and a function that takes it."""
        self._walk.planner.named_hosts = 0
        yield 'prepare to uninstall', self._prepare
        yield 'uninstall', self._uninstall
        # The widest guest goes first, while a host has room for it.
        guests = self._walk.books.guests.values()
        for guest in sorted(guests, key=lambda each: -len(each.cells)):
            if guest.flavor.abandoned:
                yield (
                    'live on stock Nova',
                    functools.partial(self._live, guest),
                )

    def _prepare(self):
        """Make room for moves, and add guests whose cells we choose."""
        walk = self._walk
        guests = list(walk.books.guests.values())
        able = [
            guest
            for guest in guests
            if guest.flavor.level
            and not any(
                each.guest == guest.uuid and each.host in _TWO_NODES
                for each in walk.books.holdings
            )
        ]
        kept = self._dice.sample(able, min(len(able), _GUESTS_KEPT))
        walk.delete([each.uuid for each in guests if each not in kept])
        two_cells = images.Image.of({'hw_numa_nodes': 2})
        host = self._dice.choice(_TWO_NODES)
        for name, image in (
            ('ccd-elastic', images.PLAIN),
            ('ccx-small', two_cells),
        ):
            flavor = flavors.named(name)
            walk.run([walk.planner.create_on(host, flavor, image)])

    def _uninstall(self):
        walk = self._walk
        for uuid in _guests_with_other_cells():
            walk.counts['events']['backout check lists the cells'] += 1
            self._resize_to_plain(uuid)
        walk.fail(
            *(
                f'backout check still lists the cells of {uuid}'
                for uuid in _guests_with_other_cells()
            )
        )
        before = walk.books
        walk.cloud.uninstall()
        walk.send([])
        walk.check()
        if _places(before.holdings) != _places(walk.books.holdings):
            walk.fail('no store of its own: uninstalling moved a guest')

    def _resize_to_plain(self, uuid):
        """Resize a guest as the check says, or else delete it."""
        walk = self._walk
        guest = walk.books.guests[uuid]
        plain = [
            flavor
            for flavor in walk.planner.flavors_for('resize', guest)
            if not (flavor.level or flavor.pages or flavor.devices)
        ]
        if plain:
            self._try('resize', uuid, flavor=self._dice.choice(plain))
            self._try('confirm', uuid)
        guest = walk.books.guests.get(uuid)
        if guest and guest.flavor.level:
            walk.delete([uuid])

    def _live(self, guest):
        """Reboot a guest, and move it live and cold."""
        uuid = guest.uuid
        wanted = self._dice.sample(('hard-reboot', 'live-migrate'), 2)
        # Stock Nova may refuse a cold move of chosen cells, so that is last.
        place = 2 if len(guest.cells) > 1 else self._dice.randrange(3)
        wanted.insert(place, self._dice.choice(_COLD_MOVES))
        for operation in wanted:
            self._bring_up(uuid)
            self._try(operation, uuid)
        self._bring_up(uuid)

    def _bring_up(self, uuid):
        end = self._dice.choice(('confirm', 'revert'))
        for operation in (
            *(end, f'cross-cell-{end}'),
            *('unshelve', 'unrescue', 'unpause', 'resume', 'start'),
        ):
            self._try(operation, uuid)

    def _try(self, operation, uuid, **choices):
        """Run an operation if the guest can have it, and judge the guest."""
        walk = self._walk
        before, guest = walk.books, walk.books.guests.get(uuid)
        if not (guest and walk.planner.allows(operation, guest)):
            return
        request = walk.planner.change(operation, guest, before, **choices)
        walk.run([request], dead=operation == 'evacuate' and guest.host)
        if guest.flavor.abandoned and request.served(walk.books):
            walk.counts['events'][f'{operation} on stock Nova'] += 1
            walk.fail(*self._problems(request, before))

    def _problems(self, request, before):
        walk, (uuid,) = self._walk, request.guests
        old, new = before.holding(uuid), walk.books.holding(uuid)
        if not new:
            return
        guest = walk.books.guests[uuid]
        domain = walk.books.ledgers[new.host].domains[uuid]
        if request.operation == 'hard-reboot':
            if new != old:
                yield 'no harm: a reboot changed its pins or its fence'
            yield from promises.our_xml(guest, domain)
        elif request.need:
            if len(new.reserved) != new.flavor.emulator:
                yield f'leak: it still fences {sorted(new.reserved)}'
            cells = before.guests[uuid].cells
            if new.cells != cells:
                yield f'one truth: its cells were {cells}, not {new.cells}'
            elif new.flavor.most_cells and len(new.cells) > 1:
                event = f'{request.operation} of chosen cells on stock Nova'
                walk.counts['events'][event] += 1


def _guests_with_other_cells():
    """Return the guests that ``backout check`` lists for their cells."""
    # It lists all other guests of ours too, but they only lose isolation.
    found = backout.of_cloud(collector.read())
    return [each.guest for each in found if each.code == 'guest-cells']


def _places(holdings):
    return {
        (h.consumer, h.host, h.cells, h.pins, h.reserved) for h in holdings
    }
