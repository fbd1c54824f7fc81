# SPDX-License-Identifier: Apache-2.0
"""A guest's kernel sees the caches, siblings and distances of its pins."""

from lab import cloud
from lab import cpulist
from lab import errors
from lab import guests
from lab import machines
from lab import processes
from lab import promises
from lab import records

_HOST = machines.ROME
_TWO_CELLS = {'hw:numa_nodes': '2'}


def run() -> None:
    """Boot four CCXs in two cells, with our key and then without it."""
    view, guest = _observe('with-key', cloud.CCX)
    promises.check_owns_l3s(guest, count=4)
    errors.require_equal('cells', len(view.cells), 2)
    promises.check_view(view, guest)

    wrong = promises.differences(*_observe('without-key', cloud.DEDICATED))
    errors.require(
        wrong.keys() >= {'L3 groups', 'distances'},
        'a plain guest sees true L3 groups or distances too, so this '
        'scenario proves nothing',
    )


def _observe(
    name: str, specs: dict[str, str]
) -> tuple[guests.View, records.Guest]:
    with cloud.workspace() as space:
        flavor = space.flavor(name, 32, specs | _TWO_CELLS, ram=512)
        [server] = space.boot(flavor, _HOST, image=cloud.REPORTING_IMAGE)
        view = guests.first_view(server)
        promises.check_host(_HOST)
        guest = records.guests(_HOST)[server]
    for label, value in (
        ('host CPUs', cpulist.unparse(guest.pins.values())),
        (
            'vCPUs that share an L3',
            promises.show(promises.vcpus_by(guest, 'l3')),
        ),
        ('L3 groups that it sees', promises.show(view.l3s)),
        ('distances that it sees', view.distances),
    ):
        processes.say(f'{name}: {label}: {value}')
    return view, guest
