# SPDX-License-Identifier: Apache-2.0
"""Finds what would lose a promise if nova-epyc were removed from a cloud."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
import enum
import functools
import shlex
from typing import NamedTuple

from nova_epyc.core import words
from nova_epyc.core.flavor import our_keys
from nova_epyc.core.flavor import sev_keys
from nova_epyc.core.flavor import spelling
from nova_epyc.core.flavor import traits
from nova_epyc.core.flavor import vocabulary
from nova_epyc.toolkit.cloud import domain_xml
from nova_epyc.toolkit.cloud import inventory

_CONF = '/etc/nova/nova.conf'
_FILTER, _NOVAS_FILTER = 'EpycTopologyFilter', 'NUMATopologyFilter'
#: A flavor for the operator to choose. The shell stops if it is not set.
_ANY_FLAVOR = '"${FLAVOR:?}"'


class Code(enum.StrEnum):
    """What is in the way. The values are a stable interface."""

    UNREACHABLE_CELL = 'unreachable-cell'
    FLAVOR_NEEDS_DRIVER = 'flavor-needs-driver'
    FLAVOR_NEEDS_TRAIT = 'flavor-needs-trait'
    FLAVOR_UNENCRYPTED = 'flavor-unencrypted'
    GUEST_UNENCRYPTED = 'guest-unencrypted'
    GUEST_CELLS = 'guest-cells'
    GUEST_NEEDS_DRIVER = 'guest-needs-driver'
    GUEST_NEEDS_TRAIT = 'guest-needs-trait'
    HOST_DRIVER = 'host-driver'
    FLOATING_PINS = 'floating-pins'
    HOST_TRAITS = 'host-traits'
    SCHEDULER = 'scheduler'


class Finding(NamedTuple):
    code: Code
    message: str
    #: One line of shell that mends the finding.
    fix: str
    host: str | None = None
    guest: str | None = None
    #: The flavor's name.
    flavor: str | None = None


_Reason = tuple[Code, str]


def of_cloud(cloud: inventory.CloudSnapshot) -> list[Finding]:
    """Return all that Nova's records show, in the order to mend it in."""
    found = [
        Finding(
            Code.UNREACHABLE_CELL,
            f'cell {cell} was not checked',
            "# Restore the cell's database, and check again.",
        )
        for cell in cloud.unreachable_cells
    ]
    found += filter(None, map(_of_flavor, cloud.flavors))
    found += _of_guests(cloud, cloud.guests())
    for host in cloud.hosts:
        found += _of_host(host, None)
    found += _of_scheduler(cloud)
    return _in_order(found)


def of_host(
    cloud: inventory.CloudSnapshot,
    host: inventory.ComputeNode,
    domains: Sequence[domain_xml.Domain] | None = None,
) -> list[Finding]:
    """Return the findings of one host and its guests, in the same order.

    :param domains: The host's running domains, if they were read.
    """
    guests = ((host, guest) for guest in host.guests)
    return _in_order([*_of_guests(cloud, guests), *_of_host(host, domains)])


def _in_order(findings: Iterable[Finding]) -> list[Finding]:
    rank = {code: number for number, code in enumerate(Code)}
    return sorted(findings, key=lambda each: rank[each.code])


def _command(*argv: str, on: str) -> str:
    """Return a command line that ends with a name which a user chose."""
    return shlex.join([*argv, *['--'] * on.startswith('-'), on])


# Flavors


def _of_flavor(flavor: inventory.Flavor) -> Finding | None:
    on = flavor.id or flavor.name
    # Unsetting the keys would leave a flavor whose name promises them.
    fix = _command('openstack', 'flavor', 'delete', on=on)
    if reason := _needs_driver(flavor):
        code = Code.FLAVOR_NEEDS_DRIVER
    elif reason := _needs_trait(flavor):
        code = Code.FLAVOR_NEEDS_TRAIT
    elif missing := _missing_sev_keys(flavor):
        code = Code.FLAVOR_UNENCRYPTED
        reason = _ignores_sev(missing)
        options = (f'--property={k}={v}' for k, v in missing.items())
        fix = _command('openstack', 'flavor', 'set', *options, on=on)
    else:
        return None
    return Finding(code, reason, fix, flavor=flavor.name)


def _needs_driver(flavor: inventory.Flavor) -> str | None:
    if not flavor.spec.needs_driver:
        return None
    keys = our_keys.needing_driver(flavor.extra_specs)
    return f'stock Nova ignores {", ".join(keys)}'


def _needs_trait(flavor: inventory.Flavor) -> str | None:
    if required := _required_traits(flavor.extra_specs):
        return f'only epyc.EpycDriver gives a host {", ".join(required)}'
    return None


def _required_traits(specs: Mapping[str, str]) -> list[str]:
    """Return the keys that require a trait of our driver's."""
    return [
        key
        for key, value in specs.items()
        if key.startswith('trait')
        and key.partition(':')[2] in traits.ALL
        and value == 'required'
    ]


def _missing_sev_keys(flavor: inventory.Flavor) -> dict[str, str]:
    sev, name = flavor.spec.sev, vocabulary.SEV.name
    specs = flavor.extra_specs
    # Today nova-api refuses to boot a bad value. Stock Nova would ignore it.
    if name in specs and spelling.is_bad_value(name, specs[name]):
        sev = vocabulary.Sev.SEV
    missing = sev_keys.missing(specs, sev) if sev else {}
    if sev is vocabulary.Sev.SEV:
        # Any other model gives more than was asked for.
        missing.pop(sev_keys.MODEL, None)
    return missing


def _ignores_sev(missing: Mapping[str, str]) -> str:
    keys = ' and '.join(f'{key}={value}' for key, value in missing.items())
    return f'stock Nova ignores hw:sev, and the flavor lacks {keys}'


# Guests


def _of_guests(
    cloud: inventory.CloudSnapshot,
    guests: Iterable[tuple[inventory.ComputeNode | None, inventory.Guest]],
) -> Iterable[Finding]:
    """Return at most one finding for each guest, as one resize mends all."""
    alike = collections.defaultdict(list)
    for flavor in cloud.flavors:
        if not _of_flavor(flavor):
            alike[_as_stock_reads(flavor)].append(flavor.id or flavor.name)

    # Cached, because thousands of guests share a flavor.
    @functools.cache
    def judge(
        flavor: inventory.Flavor, image: inventory.Image, cells: int
    ) -> tuple[list[_Reason], list[str]]:
        reasons = list(_guest_reasons(flavor, dict(image), cells))
        # Nova refuses to resize a guest to the flavor that it came from.
        others = [f for f in alike[_as_stock_reads(flavor)] if f != flavor.id]
        return reasons, others

    found: dict[str, Finding] = {}
    for host, guest in guests:
        # The scheduler refused it, so it can only be deleted.
        if host is None and guest.state == 'error':
            continue
        cells = len(guest.cells or guest.wanted_cells)
        reasons, others = judge(guest.flavor, guest.image, cells)
        if not reasons or guest.id in found:
            continue
        messages = [message for _, message in reasons]
        if not others:
            messages.append('set FLAVOR to the flavor that it should get')
        found[guest.id] = Finding(
            reasons[0][0],
            '; '.join(messages),
            _resize(guest, shlex.quote(others[0]) if others else _ANY_FLAVOR),
            host.name if host else None,
            guest.id,
            guest.flavor.name,
        )
    return found.values()


def _guest_reasons(
    flavor: inventory.Flavor, image: Mapping[str, str], cells: int
) -> Iterator[_Reason]:
    """Yield why a guest with so many NUMA cells needs us, the worst first."""
    if flavor.spec.sev and (missing := _missing_sev_keys(flavor)):
        yield Code.GUEST_UNENCRYPTED, _ignores_sev(missing)
    # No other guest has cells that we chose.
    if flavor.spec.pins_l3 and cells:
        own = flavor.extra_specs.get('hw:numa_nodes')
        images = image.get('hw_numa_nodes')
        said = own or images or '1'
        if own and images:
            yield (
                Code.GUEST_CELLS,
                'stock Nova cannot move a guest that has both hw:numa_nodes '
                'and hw_numa_nodes',
            )
        elif said.strip().lstrip('0') != str(cells):
            yield (
                Code.GUEST_CELLS,
                f'it has {words.count(cells, "NUMA cell")}, and stock Nova '
                f'would record {said} after a move',
            )
    if reason := _needs_driver(flavor):
        yield Code.GUEST_NEEDS_DRIVER, reason
    if reason := _needs_trait(flavor):
        yield Code.GUEST_NEEDS_TRAIT, reason


def _as_stock_reads(flavor: inventory.Flavor) -> object:
    """Return a key that flavors share if they differ only in our own keys."""
    specs = {**flavor.extra_specs, **_missing_sev_keys(flavor)}
    defaults = {'hw:numa_nodes': '1', sev_keys.MODEL: sev_keys.DEFAULT_MODEL}
    ours = _required_traits(specs)
    kept = frozenset(
        (key, value.lower())
        for key, value in specs.items()
        if not (spelling.is_ours(key) or key.startswith('epyc:'))
        and key not in ours
        and defaults.get(key) != value
    )
    disks = flavor.root_gib, flavor.scratch_gib
    return flavor.vcpus, flavor.memory_mib, disks, kept


def _resize(guest: inventory.Guest, target: str) -> str:
    """Return the command that gives a guest another flavor.

    :param target: The new flavor, quoted for the shell.
    """
    server = shlex.quote(guest.id)
    steps = [f'resize confirm {server}']
    # The flavor of a resize that waits may be the mend already.
    if guest.state != 'resized':
        steps.insert(0, f'resize --wait --flavor={target} {server}')
    if guest.state.startswith('shelved'):
        steps.insert(0, f'unshelve --wait {server}')
    return ' && '.join(f'openstack server {step}' for step in steps)


# Hosts and schedulers


def _of_host(
    host: inventory.ComputeNode, domains: Sequence[domain_xml.Domain] | None
) -> Iterator[Finding]:
    if host.map_text is not None:
        remote = (
            f'sudo crudini --set {_CONF} DEFAULT compute_driver '
            f'libvirt.LibvirtDriver && sudo systemctl restart nova-compute'
        )
        yield Finding(
            Code.HOST_DRIVER,
            'nova-compute runs epyc.EpycDriver, and would not start again',
            f'{_command("ssh", "-n", on=host.name)} {shlex.quote(remote)}',
            host.name,
        )
    for guest in _with_floating_pins(host, domains):
        yield Finding(
            Code.FLOATING_PINS,
            'the stock driver would carry the pins of its floating threads to '
            'another host; reboot it once its host has that driver',
            _command(
                'openstack', 'server', 'reboot', '--hard', '--wait', on=guest
            ),
            host.name,
            guest,
        )
    if ours := host.provider_tree.own_traits & traits.ALL:
        yield Finding(
            Code.HOST_TRAITS,
            f'the stock driver never removes {", ".join(sorted(ours))}',
            _remove_traits(host),
            host.name,
        )


def _with_floating_pins(
    host: inventory.ComputeNode, domains: Sequence[domain_xml.Domain] | None
) -> list[str]:
    """Return the ids of the guests with pins that Nova would not rewrite."""
    if domains is not None:
        return [d.id for d in domains if d.marked and not d.has_cells]
    # Nova's records have no such pins, but they show who asked for a home.
    return [
        guest.id
        for guest in host.guests
        if host.map_text is not None
        and guest.flavor.spec.affinity
        and not guest.cells
        and guest.state in ('active', 'paused', 'suspended')
    ]


def _remove_traits(host: inventory.ComputeNode) -> str:
    command = ['openstack', 'resource', 'provider']
    provider = shlex.quote(host.provider)
    if not host.provider:
        name = f'--name={host.node or host.name}'
        lookup = shlex.join([*command, 'list', name, '-fvalue', '-cuuid'])
        provider = f'"$({lookup})"'
    # The command replaces all of a provider's traits.
    kept = sorted(host.provider_tree.own_traits - traits.ALL)
    command += ['trait', 'set', *(f'--trait={trait}' for trait in kept)]
    return f'{shlex.join(command)} {provider}'


def _of_scheduler(cloud: inventory.CloudSnapshot) -> Iterator[Finding]:
    def set_option(name: str, values: Iterable[str]) -> list[str]:
        text = ','.join(dict.fromkeys(values))
        return ['crudini', '--set', _CONF, 'filter_scheduler', name, text]

    def is_ours(path: str) -> bool:
        return path.startswith('nova_epyc.')

    edits = {}
    if _FILTER in cloud.filters:
        edits['enabled_filters'] = set_option(
            'enabled_filters',
            (_NOVAS_FILTER if f == _FILTER else f for f in cloud.filters),
        )
    if any(map(is_ours, cloud.weight_classes)):
        edits['weight_classes'] = set_option(
            'weight_classes',
            (path for path in cloud.weight_classes if not is_ours(path)),
        )
    if any(map(is_ours, cloud.available_filters)):
        # The option has a line for each value, which crudini cannot choose.
        script = r'/^available_filters *= *nova_epyc\./d'
        edits['available_filters'] = ['sed', '-i', script, _CONF]
    if edits:
        steps = [*edits.values(), ['systemctl', 'restart', 'nova-scheduler']]
        yield Finding(
            Code.SCHEDULER,
            f'nova-scheduler loads nova-epyc through {", ".join(edits)}',
            ' && '.join(shlex.join(['sudo', *step]) for step in steps),
        )
