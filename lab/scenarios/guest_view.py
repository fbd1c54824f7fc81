# SPDX-License-Identifier: Apache-2.0
"""A guest's kernel sees the caches, siblings and distances of its pins."""

from lab import cloud
from lab import cpulist
from lab import errors
from lab import guests
from lab import hosts
from lab import machines
from lab import processes
from lab import promises
from lab import records

# The time that an emulated kernel takes to boot grows with the square of this.
_VCPUS = 16
_TWO_CELLS = {'hw:numa_nodes': '2'}
#: Besides the hosts' own. Each is tried if libvirt and QEMU know it.
_MODELS = ('EPYC-Milan-v2', 'EPYC-Genoa-v1', 'EPYC-Turin')


def run() -> None:
    """Boot four CCXs with our key and without it, then try other models."""
    with cloud.workspace() as space:
        specs = cloud.CCX | _TWO_CELLS | {'hw:l3_domains': '4'}
        flavor = space.flavor('with-key', _VCPUS, specs, ram=256)
        view, guest = _observe(space, flavor, machines.ROME)
        promises.check_owns_l3s(guest, count=4)
        errors.require_equal('cells', len(view.cells), 2)
        promises.check_view(view, guest)

        specs = cloud.DEDICATED | _TWO_CELLS
        flavor = space.flavor('without-key', _VCPUS, specs, ram=256)
        wrong = promises.differences(*_observe(space, flavor, machines.ROME))
        errors.require(
            wrong.keys() >= {'L3 groups', 'distances'},
            'a plain guest sees true L3 groups or distances too, so this '
            'scenario proves nothing',
        )

        _check_chosen_cells(space)

        known = hosts.cpu_models(machines.MILAN)
        for model in _MODELS:
            if model in known:
                _check_two_l3s(space, machines.MILAN, 8, model)
            else:
                processes.say(f'{model}: this libvirt or QEMU lacks it')
        _check_two_l3s(space, machines.METAL, len(machines.METAL.cpus))


def _check_chosen_cells(space: cloud.Workspace) -> None:
    """A node of Milan offers seven L3 domains, so eight take two cells."""
    specs = cloud.CCX | {'hw:l3_domains': '8', 'hw:numa_max_nodes': '4'}
    flavor = space.flavor('chosen-cells', 8, specs, ram=256)
    view, guest = _observe(space, flavor, machines.MILAN)
    errors.require_equal(
        'cells', promises.format_groups(view.cells), '0-3 4-7'
    )
    promises.check_view(view, guest)


def _check_two_l3s(
    space: cloud.Workspace,
    machine: machines.Machine,
    vcpus: int,
    model: str | None = None,
) -> None:
    specs = cloud.CCX | {'hw:l3_domains': '2'}
    if model:
        specs['hw:epyc_cpu_model'] = model
    model = model or machine.guest_cpu_model
    flavor = space.flavor(model, vcpus, specs, ram=256)
    view, guest = _observe(space, flavor, machine)
    # QEMU leaves a first version out of the name.
    errors.require(
        model.removesuffix('-v1') in view.cpu_name,
        f'the guest has a {view.cpu_name}, not {model}',
    )
    promises.check_owns_l3s(guest, count=2)
    promises.check_view(view, guest)


def _observe(
    space: cloud.Workspace, flavor: str, machine: machines.Machine
) -> tuple[guests.View, records.Guest]:
    [server] = space.boot(flavor, machine, image=cloud.REPORTING_IMAGE)
    view = guests.first_view(server)
    promises.check_host(machine)
    guest = records.guests(machine)[server]
    space.delete([server])
    for label, value in (
        ('host CPUs', cpulist.unparse(guest.pins.values())),
        (
            'vCPUs that share an L3',
            promises.format_groups(promises.vcpus_by(guest, 'l3')),
        ),
        ('L3 groups that it sees', promises.format_groups(view.l3s)),
        ('distances that it sees', view.distances),
    ):
        processes.say(f'{flavor}: {label}: {value}')
    return view, guest
