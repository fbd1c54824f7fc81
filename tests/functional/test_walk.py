# SPDX-License-Identifier: Apache-2.0
"""A short random walk. ``python -m tests.soak`` runs a long one."""

from tests.walk import faults
from tests.walk import flavors
from tests.walk import fleet
from tests.walk import leaks
from tests.walk import promises
from tests.walk import steps
from tests.walk import walker

_SEED = 4
#: With the end of the walk, under a minute of CPU.
_MOST_STEPS = 64
_EVENTS = (
    "an image's cells are given",
    "an image's cells are not given",
    'resize across Nova cells',
    'cold-migrate across Nova cells',
    'confirm across Nova cells',
    'revert across Nova cells',
)


class WalkTest(fleet.Fleet):
    def test_the_kinds_of_step_and_fault(self):
        walk = walker.Walk(self, _SEED)

        def missing():
            struck = {fault.split()[0] for fault in walk.counts['faults']}
            return {*steps.KINDS, *faults.KINDS, *_EVENTS} - {
                *walk.counts['steps'],
                *walk.counts['events'],
                *struck,
            }

        while missing() and walk.taken < _MOST_STEPS:
            walk.step()
        walk.finish()

        # A change to nova-epyc changes the path, and a few kinds need luck.
        self.assertLessEqual(len(missing()), 3, missing())
        self.assertIn('no room', ' '.join(walk.counts['refusals']))
        for event in (
            'backout check lists the cells',
            'hard-reboot on stock Nova',
            'live-migrate of chosen cells on stock Nova',
        ):
            self.assertIn(event, walk.counts['events'])


class StockLeakTest(fleet.StockFleet):
    """The walk excuses these leaks, so they must be Nova's own."""

    def setUp(self):
        super().setUp()
        self.walk = walker.Walk(self, _SEED)

    def _create(self, name, host, group=None):
        flavor = flavors.named(name, self.FLAVORS)
        made = self.create(self.flavor_ids[flavor], host=host, group=group)
        self.walk.send([])
        return made['id']

    def _act(self, uuid, action, **body):
        self.api.post_server_action(uuid, {action: body or None})
        self.walk.send([])

    def _leaks(self, host, audited):
        if audited:
            self.audit(host)
        self.walk.send([])
        return ' '.join(leaks.on_host(self.walk.books, host))

    def test_an_evacuation_that_its_group_refuses_keeps_its_claim(self):
        group = self.groups['anti-affinity']
        first = self._create('pinned', 'gpus', group=group)
        second = self._create('pinned', 'milan', group=group)
        # Until this is confirmed, only the compute node counts it on milan.
        self._act(second, 'migrate', host='rome')
        self.force_down('gpus', True)
        self._act(first, 'evacuate', host='milan')

        self.assertIn('GroupAffinityViolation', self.log)
        self.assertIn('pins and fences', self._leaks('milan', audited=False))
        self.assertEqual('', self._leaks('milan', audited=True))

    def test_a_migration_between_cells_keeps_its_source(self):
        self.allow_cross_cell(True)
        guest = self._create('pinned', 'rome')
        self._act(guest, 'migrate', host='far')
        self._act(guest, 'confirmResize')

        self.assertIn('pins and fences', self._leaks('rome', audited=False))
        self.assertEqual('', self._leaks('rome', audited=True))
        # So the walk sends no such guest to a stock host in another cell.
        self.assertIn(
            'fail closed: 0 vCPUs are pinned (guest on far)',
            list(promises.broken(self.hosts, self.walk.books)),
        )

    def test_an_audit_fails_during_a_resize_on_one_host(self):
        # So the walk audits no host meanwhile.
        guest = self._create('pinned-gpu', 'gpus')
        manager = self.computes['gpus'].manager
        finish = manager.finish_resize

        def audit_and_finish(*args, **kwargs):
            self.audit('gpus')
            finish(*args, **kwargs)

        manager.finish_resize = audit_and_finish
        for host in self.hosts.keys() - {'gpus'}:
            self.force_down(host, True)
        larger = self.flavor_ids[flavors.named('pinned', self.FLAVORS)]
        self._act(guest, 'resize', flavorRef=larger)

        self.assertIn('CPUPinningInvalid', self.log)

    def test_a_shelve_after_a_failed_move_keeps_its_devices(self):
        guest = self._create('pinned-gpu', 'milan')
        self.force_down('milan', True)
        self._act(guest, 'evacuate', host='gpus')
        # That host has no devices.
        self._act(guest, 'migrate', host='rome')
        self._act(guest, 'shelve')

        self.assertIn('counts devices', self._leaks('gpus', audited=True))
        self.api.delete_server(guest)
        self.walk.send([])
        self.assertEqual('', self._leaks('gpus', audited=True))
