# SPDX-License-Identifier: Apache-2.0
"""A guest keeps the promises through a live migration and a resize."""

from lab import cloud
from lab import cpulist
from lab import errors
from lab import guests
from lab import machines
from lab import processes
from lab import promises
from lab import records

_SOURCE = machines.ROME
_DESTINATION = machines.MILAN


def run() -> None:
    """Live-migrate a guest from Rome to Milan, then resize it to two cells."""
    with cloud.workspace() as space:
        # This guest takes the CPUs that the migrating guest has on its source.
        space.boot(space.flavor('neighbour', 2, cloud.CCX), _DESTINATION)
        flavor = space.flavor('before', 12, cloud.CCX, ram=256)
        [server] = space.boot(flavor, _SOURCE, image=cloud.REPORTING_IMAGE)
        view_at_boot, guest = _observe('booted', server)
        promises.check_owns_l3s(guest, count=2)
        promises.check_view(view_at_boot, guest)

        _live_migrate(server, view_at_boot)

        specs = cloud.CCX | {'hw:numa_nodes': '2', 'hw:l3_domains': '4'}
        larger = space.flavor('after', 16, specs, ram=256)
        cloud.openstack('server', 'resize', server, f'--flavor={larger}')
        cloud.confirm(server)
        view, guest = _observe('resized', server)
        errors.require_equal('vCPUs', len(guest.pins), 16)
        promises.check_owns_l3s(guest, count=4)
        promises.check_view(view, guest)


def _live_migrate(server: str, view_at_boot: guests.View) -> None:
    cloud.openstack(
        *('server', 'migrate', server, '--live-migration'),
        f'--host={_DESTINATION.name}',
    )
    cloud.wait_for_state(server, 'active')
    # Before 9.0, QEMU's emulator can lose writes and so hang any guest here.
    view, guest = _observe('live-migrated', server)
    errors.require_equal('host', guest.machine.name, _DESTINATION.name)
    # With the boot id, this shows that it is the same running kernel.
    errors.require_equal("the guest's view", view, view_at_boot)
    promises.check_owns_l3s(guest, count=1)
    # Its two dies now lie in one L3. It is told of less sharing than there
    # is, which is allowed; it must never be told of more.
    wrong = promises.differences(view, guest)
    wrong.pop('L3 groups', None)
    errors.require(not wrong, '; '.join(wrong.values()))


def _observe(stage: str, server: str) -> tuple[guests.View, records.Guest]:
    # A reboot would hide a live migration that had killed the guest.
    wait = guests.next_view if stage == 'live-migrated' else guests.first_view
    view = wait(server)
    for machine in (_SOURCE, _DESTINATION):
        promises.check_host(machine)
    guest = (records.guests(_SOURCE) | records.guests(_DESTINATION))[server]
    processes.say(
        f'{stage}: on {guest.machine.name} CPUs '
        f'{cpulist.unparse(guest.pins.values())}, fencing '
        f'{len(guest.fenced)}; it sees L3 groups '
        f'{promises.format_groups(view.l3s)}'
    )
    return view, guest
