# SPDX-License-Identifier: Apache-2.0
"""The kinds of step, and the deck that they are dealt from."""

import functools

from nova_epyc.testing import machine
from tests.walk import fleet
from tests.walk import operations
from tests.walk import promises

_BURSTS = (
    'create',
    'delete',
    'resize',
    'cold-migrate',
    'live-migrate',
    'unshelve',
    'evacuate',
    'mixed',
)
_OWN_STEPS = ('audit', 'restart', 'back out', 'rescue and move')
KINDS = (
    *operations.ALL,
    *(f'burst of {each}' for each in _BURSTS),
    *_OWN_STEPS,
)
# Enough to fill the fleet, and to end the resizes that a deck starts.
_MORE = ('create', 'multi-create', 'burst of create', 'confirm', 'revert')
_FEWEST_GUESTS, _MOST_GUESTS = 5, 11


class Dealer:
    """Every kind of step comes up once before any deck is dealt again."""

    def __init__(self, walk):
        self._walk, self._dice = walk, walk.dice
        self._deck = []

    def deal(self):
        """The next possible kind of step, and a function that takes it."""
        guests = len(self._walk.books.guests)
        if guests < _FEWEST_GUESTS:
            return 'burst of create', self._plan('burst of create')
        if guests > _MOST_GUESTS:
            return 'burst of delete', self._plan('burst of delete')
        while True:
            for kind in self._deck:
                if step := self._plan(kind):
                    self._deck.remove(kind)
                    return kind, step
            fresh = [k for k in (*KINDS, *_MORE) if k not in self._deck]
            self._deck += self._dice.sample(fresh, len(fresh))

    def _plan(self, kind):
        if kind in _OWN_STEPS:
            return getattr(self, f'_{kind.replace(" ", "_")}')()
        operation = kind.removeprefix('burst of ')
        most = 1 if operation == kind else self._dice.randint(3, 4)
        if operation == 'evacuate':
            return self._evacuate(most)
        if operation == 'unshelve' and most > 1:
            return self._unshelve_many(most)
        if operation == 'mixed':
            return self._mixed()
        requests = self._requests([operation] * most)
        if len(requests) < min(most, 2):
            return None
        return functools.partial(self._walk.run, requests)

    def _requests(self, wanted, guests=None):
        """A request for each operation that still has a guest to take it.

        Two members of one hard group are never in flight together. Nova
        checks such a race only on the host, and may then refuse either.
        """
        walk, requests = self._walk, []
        guests = list(walk.books.guests.values() if guests is None else guests)
        groups = list(fleet.POLICIES)
        for operation in wanted:
            able = [
                guest
                for guest in guests
                if operation not in operations.CREATES
                and walk.planner.allows(operation, guest)
                and guest.group in (None, *groups)
            ]
            if operation in operations.CREATES:
                request = walk.planner.create(operation, groups)
            elif able:
                guest = self._dice.choice(able)
                guests.remove(guest)
                request = walk.planner.change(operation, guest, walk.books)
            else:
                continue
            if request.group in ('affinity', 'anti-affinity'):
                groups.remove(request.group)
            requests.append(request)
        return requests

    def _host(self):
        return self._dice.choice(sorted(self._walk.cloud.hosts))

    def _mixed(self):
        anything = [each for each in operations.ALL if each != 'evacuate']
        placed = ('create', 'resize', 'cold-migrate', 'live-migrate')
        wanted = self._dice.sample(placed, 3) + self._dice.sample(anything, 3)
        self._dice.shuffle(wanted)
        requests = self._requests(wanted)
        # Nova's audit fails in the middle of a resize on one host.
        guests = self._walk.books.guests
        resizing = {
            guests[each.need.guest].host
            for each in requests
            if each.operation == 'resize'
        }
        hosts = sorted(self._walk.cloud.hosts.keys() - resizing)
        return functools.partial(
            self._walk.run, requests, self._dice.choice(hosts)
        )

    def _unshelve_many(self, most):
        shelving = self._requests(['shelve'] * (most - 1))

        def step():
            self._walk.run(shelving)
            self._walk.run(self._requests(['unshelve'] * most))

        return step if len(shelving) > 1 else None

    def _evacuate(self, most):
        walk, guests = self._walk, self._walk.books.guests.values()
        hosts = sorted(walk.cloud.hosts)
        for host in self._dice.sample(hosts, len(hosts)):
            there = [guest for guest in guests if guest.host == host]
            requests = self._requests(['evacuate'] * most, there)
            if len(requests) >= min(most, 2):
                return functools.partial(walk.run, requests, dead=host)
        return None

    def _audit(self):
        return functools.partial(self._walk.run, [], self._host())

    def _restart(self):
        walk, host = self._walk, self._host()

        def step():
            before = walk.books
            walk.restart(host)
            walk.check()
            if set(before.holdings) != set(walk.books.holdings):
                walk.fail('no store of its own: a restart moved a guest')

        return step

    def _rescue_and_move(self):
        """Live-migrate a guest by the record that its rescue has left."""
        walk = self._walk
        guests = [
            guest
            for guest in self._active_guests_of_ours()
            if walk.planner.allows('live-migrate', guest)
            and guest.nova_cell == 'cell1'
        ]
        if not guests:
            return None
        uuid = self._dice.choice(guests).uuid

        def step():
            for operation in ('rescue', 'unrescue', 'live-migrate'):
                guest = walk.books.guests[uuid]
                if not walk.planner.allows(operation, guest):
                    return
                walk.run([walk.planner.change(operation, guest, walk.books)])

        return step

    def _active_guests_of_ours(self):
        """Return the active guests with our keys, or any in the control."""
        return [
            guest
            for guest in self._walk.books.guests.values()
            if guest.state == 'active'
            and (guest.flavor.level or not self._walk.cloud.EPYC_INSTALLED)
        ]

    def _back_out(self):
        """Boot a guest on the stock driver, and then on its own again."""
        walk = self._walk
        guests = self._active_guests_of_ours()
        if not guests:
            return None
        guest = self._dice.choice(guests)
        holding = walk.books.holding(guest.uuid)
        driver = walk.cloud.hypervisors[guest.host].machine.driver

        def step():
            reboot = walk.planner.change('hard-reboot', guest, walk.books)
            walk.restart(guest.host, driver=machine.STOCK_DRIVER)
            walk.send([reboot])
            if not reboot.served(walk.books):
                walk.fail('no harm: it does not boot on the stock driver')
            domain = walk.books.ledgers[guest.host].domains[guest.uuid]
            walk.fail(*promises.pins_differ(holding, domain))
            walk.restart(guest.host, driver=driver)
            walk.run([reboot])

        return step
