# SPDX-License-Identifier: Apache-2.0
"""Takes steps, and judges the cloud after each."""

import collections
import functools
import random
import traceback

from tests.walk import books
from tests.walk import faults
from tests.walk import fleet
from tests.walk import leaks
from tests.walk import operations
from tests.walk import promises
from tests.walk import room
from tests.walk import steps
from tests.walk import stock
from tests.walk import way_out

_STEPS_PER_DECK_OF_FAULTS = 30
_LINES_SHOWN = 60


class Failure(AssertionError):
    pass


class Walk:
    def __init__(self, cloud, seed):
        self.cloud, self.seed = cloud, seed
        self.dice = random.Random(seed)
        self.planner = operations.Planner(cloud, self.dice)
        self.books = books.Books(cloud)
        self.taken = 0
        self.history = []
        self._is_control = not cloud.EPYC_INSTALLED
        #: How many steps were taken, those of ``finish`` included.
        self._number = 0
        #: How often each thing has happened, by heading.
        self.counts = collections.defaultdict(collections.Counter)
        self._dealer = steps.Dealer(self)
        self._injector = faults.Injector(cloud)
        self._faults = []
        self._stock = stock.Remedies(self)

    def step(self):
        if self.taken % _STEPS_PER_DECK_OF_FAULTS == 0:
            # A fault waits until a step reaches its place.
            waiting = {str(fault) for fault in self._faults}
            fresh = faults.deck(self.dice)
            self._faults += [f for f in fresh if str(f) not in waiting]
        self.taken += 1
        self._take(*self._dealer.deal())

    def finish(self):
        """Remove the package, and at last every guest.

        Then any count that is not zero is a leak.
        """
        self._faults = []
        if not self._is_control:
            for kind, step in way_out.WayOut(self).steps():
                self._take(kind, step)

        def delete_all():
            self.delete(self.books.guests)
            self.check()

        self._take('delete everything', delete_all)

    def _take(self, kind, step):
        self._number += 1
        self.cloud.begin_step(f'{self.seed} {self._number}')
        self.history.append(f'{self._number}. {kind}')
        self.counts['steps'][kind] += 1
        try:
            step()
        except Failure:
            raise
        except Exception:
            self.fail(traceback.format_exc())

    def note(self, text):
        self.history.append(f'     {text}')

    def fail(self, *problems):
        """Raise the problems, if there are any."""
        if not problems:
            return
        holdings = [
            f'  {each.host}: {self.books.guests[each.guest].name} '
            f'{each.guest} {each.flavor.name}, nodes {list(each.nodes)}, '
            f'CPUs {sorted(each.cpus)}'
            for each in sorted(self.books.holdings, key=lambda h: h.host)
        ]
        option = ' --stock' if self._is_control else ''
        lines = (
            "Nova's log of the step that failed:",
            self.cloud.log,
            f'Seed {self.seed} failed at step {self._number}:',
            *(f'  {problem}' for problem in problems),
            'The last steps:',
            *self.history[-_LINES_SHOWN:],
            'The guests:',
            *holdings,
            f'To repeat it: python -m tests.soak --seed {self.seed} '
            f'--steps {self.taken}{option}',
        )
        raise Failure('\n'.join(lines))

    def check(self):
        self.fail(
            *promises.broken(self.cloud.hosts, self.books),
            *(
                leak
                for host in self.cloud.hosts
                for leak in leaks.on_host(self.books, host)
            ),
            *(
                f'{guest.name} is stuck in {guest.state}, {guest.task}'
                for guest in self.books.guests.values()
                if guest.task or guest.state == 'building'
            ),
        )

    # What steps are made of

    def run(self, requests, audited=None, dead=None):
        """Send requests together, perhaps with a fault, and judge them.

        :param audited: A host whose periodic audit runs among them.
        :param dead: A host that is down meanwhile.
        """
        before = self.books
        self.cloud.lost_claims.clear()
        if dead:
            self.cloud.force_down(dead, True)
        fault = self.send(requests, audited, faulty=True)
        refused = [each for each in requests if not each.served(self.books)]
        for request in requests:
            self.counts['requests'][request.operation] += 1
            if request not in refused:
                self.counts['events'].update(self._events(request, before))
        for request in refused:
            self._judge(request, before, fault, burst=len(requests) > 1)
        if dead:
            self.restart(dead)
            self.cloud.force_down(dead, False)
        self._stock.after(requests, before)
        if fault:
            self._stock.after_fault(fault, refused, before)
        self.check()
        unborn = [
            uuid
            for request in refused
            if request.operation in operations.CREATES
            for uuid in request.guests
        ]
        if unborn:
            self.delete(unborn)
            self.check()

    def _events(self, request, before):
        """Yield what is notable in a request that was served."""
        for uuid in request.guests:
            old, new = before.guests.get(uuid), self.books.guests.get(uuid)
            if not new:
                continue
            if new.crossed or (old and old.crossed):
                yield f'{request.operation} across Nova cells'
            asked = new.image.layout(new.flavor)
            if request.need and new.flavor.level and asked:
                given = 'given' if new.cells == asked else 'not given'
                yield f"an image's cells are {given}"

    def send(self, requests, audited=None, faulty=False):
        """Send requests, let them land, and return the fault that struck."""
        cloud, injector = self.cloud, self._injector
        for request in requests:
            self.note(request.text)
            request.guests = request.send()
        if audited:
            self.note(f'audit {audited}')
            cloud.bus.post(functools.partial(cloud.audit, audited))
        shuffled = len(requests) > 1 and self.dice.random() < 0.6
        if shuffled:
            self.note('(shuffled)')
        if faulty:
            injector.armed = self._faults_for(requests)
        cloud.bus.drain(self.dice if shuffled else None)
        fault, injector.struck, injector.armed = injector.struck, None, []
        if fault:
            self._faults.remove(fault)
            self.note(f'FAULT: {fault}, at {fault.victim}')
            self.counts['faults'][str(fault)] += 1
        self.books = books.Books(cloud)
        return fault

    def _faults_for(self, requests):
        # Stock Nova does not recover a device from a claim that fails, and
        # after an audit that fails it can hand out a CPU twice.
        unsafe = set()
        if any(each.need and each.need.flavor.devices for each in requests):
            unsafe.add('claim')
        if requests:
            unsafe.add('audit')
        # Nor does it undo a move between its cells that has begun.
        if any(each.crosses for each in requests):
            unsafe.update((None, 'claim', 'ours'))
        return [
            fault
            for fault in self._faults
            if fault.place not in unsafe and self.dice.random() < 0.5
        ]

    def restart(self, host, **changes):
        self.note(' '.join(('restart', host, *changes.values())))
        self.cloud.restart_host(host, **changes)
        self.send([])

    def delete(self, uuids):
        before = self.books
        requests = [
            self.planner.change('delete', before.guests[uuid], before)
            for uuid in uuids
        ]
        self.send(requests)
        self.fail(
            *(
                f'failed: {r.text}'
                for r in requests
                if not r.served(self.books)
            )
        )
        self._stock.after(requests, before)

    def _judge(self, request, before, fault, burst):
        need = request.need
        found = need and room.hosts_with_room(
            need, self.cloud.hosts, fleet.PAGES_PER_NODE, (before, self.books)
        )
        if need and not found:
            why = 'no room'
        # Without its own request, our code can only lose a race.
        elif fault and (burst or not fault.struck_ours):
            why = 'injected fault'
        elif need and burst and self._stock.lost_a_race(request):
            why = 'race of a plain flavor'
        elif need and self._stock.met_a_resize(request, before):
            why = 'anti-affinity of a plain flavor'
        elif need and self._stock.asked_for_other_cells(request):
            why = 'chosen cells, without the package'
        elif need:
            lost = [
                h for g, h in self.cloud.lost_claims if g in request.guests
            ]
            self.fail(
                f'refused with room on {found}: {request.text}; '
                f'claims lost on {lost}'
            )
        else:
            self.fail(f'failed: {request.text}')
        self.note(f'refused, {why}: {request.text}')
        self.counts['refusals'][f'{request.operation}: {why}'] += 1
