# SPDX-License-Identifier: Apache-2.0
"""Where stock Nova goes wrong too, and what an operator then does.

Each remedy is for one operation under one fault, and the full check follows
it. ``python -m tests.soak --stock`` shows them all without nova-epyc.
"""

from tests.walk import leaks
from tests.walk import room


class Remedies:
    def __init__(self, walk):
        self._walk = walk
        self._moved = set()
        self._failed_to_move = set()

    def lost_a_race(self, request):
        """Nova's scheduler does not see the pins of guests in flight."""
        return not request.need.flavor.level and any(
            guest in request.guests
            for guest, _ in self._walk.cloud.lost_claims
        )

    def met_a_resize(self, request, before):
        """Nova's scheduler chose a host that a member may still revert to."""
        need = request.need
        return (
            not need.flavor.level
            and need.group == 'anti-affinity'
            and room.resize_sources(need, [before])
            and 'GroupAffinityViolation' in self._walk.cloud.log
        )

    def asked_for_other_cells(self, request):
        """Nova's scheduler does not know the cells that nova-epyc chose.

        It reads them from the guest only in a live migration.
        """
        need = request.need
        asked = need.image.layout(need.flavor) or need.flavor.layouts[0]
        return (
            need.flavor.abandoned
            and request.operation != 'live-migrate'
            and need.cells not in ((), asked)
        )

    def after(self, requests, before):
        """A host tracks a guest that moved in only from its next audit."""
        for request in requests:
            self._after_crossing(request, before)
        left = set()
        for request in requests:
            if request.need and request.need.guest:
                self._moved.add(request.need.guest)
            elif request.operation in ('delete', 'shelve'):
                moved = self._moved.intersection(request.guests)
                left.update(before.guests[uuid].host for uuid in moved)
        for host in sorted(left - {None}):
            if any(leaks.on_host(self._walk.books, host)):
                self._count('a guest that leaves soon after a move')
                self._audit(host)
        for request in requests:
            if request.need and request.need.guest:
                self._after_late_refusal(request)
                self._after_move(request, before)
            elif request.operation == 'revert':
                self._after_revert(request, before)
            elif request.operation == 'shelve':
                self._after_shelve(before.guests[request.guests[0]])

    def _after_crossing(self, request, before):
        """A migration between Nova cells forgets the guest's old CPUs."""
        guest = before.guests.get(request.guests[0])
        if not (guest and guest.crossed) or request.operation == 'revert':
            return
        (source,) = (
            each
            for each in before.holdings
            if each.guest == guest.uuid != each.consumer
        )
        if source.flavor == guest.flavor and any(
            leaks.on_host(self._walk.books, source.host)
        ):
            self._count('a migration between cells keeps its source')
            self._audit(source.host)

    def _after_shelve(self, guest):
        """The audit above frees no device while a migration is in error."""
        walk = self._walk
        if guest.uuid in self._moved & self._failed_to_move and any(
            device.guest == guest.uuid
            for device in walk.books.ledgers[guest.host].devices
        ):
            self._count('a shelve after a failed move keeps its devices')
            walk.delete([guest.uuid])
            self._audit(guest.host)

    def _after_late_refusal(self, request):
        """A claim aborts from a copy of the guest that lacks its new pins."""
        walk = self._walk
        if (
            request.operation == 'evacuate'
            and not request.served(walk.books)
            and 'GroupAffinityViolation' in walk.cloud.log
        ):
            self._count('an evacuation that its group refuses keeps its claim')
            self._audit(*sorted(request.need.hosts))

    def _after_revert(self, request, before):
        """The request spec gets its old flavor back, but not its devices."""
        walk, uuid = self._walk, request.guests[0]
        if request.served(walk.books) and (
            walk.books.guests[uuid].flavor.devices
            != before.guests[uuid].flavor.devices
        ):
            self._count('a revert keeps asking for the new devices')
            walk.delete([uuid])

    def _after_move(self, request, before):
        """No audit frees the device of a guest with a migration in error."""
        walk, guest = self._walk, before.guests[request.need.guest]
        if not request.served(walk.books):
            self._failed_to_move.add(guest.uuid)
        elif (
            request.operation == 'evacuate'
            and guest.flavor.devices
            and guest.uuid in self._failed_to_move
        ):
            self._count('an evacuation after a failed move keeps its devices')
            walk.delete([guest.uuid])
            self._audit(guest.host)

    def after_fault(self, fault, refused, before):
        walk = self._walk
        if fault.struck_ours:
            return
        for request in refused:
            guest = walk.books.guests.get(request.guests[0])
            if fault.kind == 'spawn' and fault.guest in request.guests:
                self._after_spawn(request.operation, guest, before)
            elif fault.place == 'scheduler' and guest.task == 'rebuilding':
                # The conductor does not expect an error from the scheduler.
                self._count('an evacuation is left unfinished')
                walk.delete([guest.uuid])
            guest = walk.books.guests.get(request.guests[0])
            if guest and guest.half_moved:
                # A rebuild or an audit would apply the pins of that move.
                self._count('a failed move keeps its migration context')
                walk.delete([guest.uuid])
                self._audit(*walk.cloud.hosts)
        # This is last, as an audit with such a context makes its delete fail.
        if fault.place in ('claim', 'audit'):
            # The tracker's copy of the host is left half updated.
            self._count(f'a failed {fault.place}')
            self._audit(*walk.cloud.hosts)

    def _after_spawn(self, operation, guest, before):
        walk = self._walk
        if operation == 'start':
            self._count('a failed start loses the domain')
            walk.send([walk.planner.change('hard-reboot', guest, walk.books)])
        elif operation == 'rebuild':
            self._count('a failed rebuild loses the allocation')
            walk.delete([guest.uuid])
        elif operation in ('resize', 'cold-migrate'):
            self._count('a failed resize keeps its source')
            source = before.guests[guest.uuid].host
            walk.delete([guest.uuid])
            libvirt = walk.cloud.hypervisors[source]
            if guest.uuid in libvirt.domains():
                libvirt.lookupByUUIDString(guest.uuid).undefine()
            self._audit(source)

    def _count(self, what):
        self._walk.note(f'as on stock Nova: {what}')
        self._walk.counts['remedies for stock Nova'][what] += 1

    def _audit(self, *hosts):
        for host in hosts:
            self._walk.cloud.audit(host)
        self._walk.send([])
