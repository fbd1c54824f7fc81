# SPDX-License-Identifier: Apache-2.0
"""Checks how a host divides its CPUs with its guests."""

from nova_epyc.core import words
from nova_epyc.core.topology import cpuset
from nova_epyc.core.topology.cpuset import Mask
from nova_epyc.toolkit.advice import novaconf
from nova_epyc.toolkit.advice import repair
from nova_epyc.toolkit.advice import reservation
from nova_epyc.toolkit.advice.findings import NO_CONF
from nova_epyc.toolkit.advice.findings import HostFacts
from nova_epyc.toolkit.advice.findings import Result
from nova_epyc.toolkit.advice.findings import info
from nova_epyc.toolkit.advice.findings import interrupt_cpus
from nova_epyc.toolkit.advice.findings import ok
from nova_epyc.toolkit.advice.findings import unknown
from nova_epyc.toolkit.advice.findings import warning
from nova_epyc.toolkit.advice.roles import Role

_NO_START = 'nova-compute will not start'


def _sets(facts: HostFacts) -> repair.CpuSets:
    return repair.CpuSets(
        facts.host,
        facts.dedicated,
        facts.shared,
        facts.taken,
        frozenset(facts.io_nodes),
    )


def _absent(facts: HostFacts) -> Mask:
    host = facts.host
    absent = (facts.dedicated | facts.shared) & ~host.cpus
    if facts.conf and facts.conf.power_strategy == 'cpu_state':
        # Nova takes dedicated CPUs offline while they are free. Only a sysfs
        # is sure to list them.
        listed = host.offline if facts.tree or host.offline else absent
        absent &= ~(facts.dedicated & listed)
    return absent


def _advise(facts: HostFacts) -> str:
    return (
        f'take the CPU sets from `nova-epyc host advise --role {facts.role}`'
    )


def _fix(facts: HostFacts) -> str:
    """Describe one change that ends every warning about the CPU sets."""
    old = _sets(facts)
    new = repair.repaired(old, _absent(facts))
    if (old.dedicated and not new.dedicated) or (
        old.shared and not new.shared
    ):
        return _advise(facts)
    values = {'cpu_dedicated_set': new.dedicated, 'cpu_shared_set': new.shared}
    fix = 'set [compute] ' + ' and '.join(
        f'{name} = {cpuset.to_text(cpus)}'
        for name, cpus in values.items()
        if cpus
    )
    notes = []
    if gained := new.dedicated & ~old.dedicated:
        notes.append(f'CPUs {cpuset.to_text(gained)} become dedicated')
    if lost := old.dedicated & ~new.dedicated & facts.host.cpus:
        notes.append(f'first move any guest off CPUs {cpuset.to_text(lost)}')
    if gained & old.unlisted:
        notes.append('if something else has them, name them in --taken')
    return f'{fix} ({"; ".join(notes)})' if notes else fix


def _bad_options(conf: novaconf.NovaConf) -> Result | None:
    """Warn of CPU options that stop nova-compute, or of vcpu_pin_set."""
    for name, cpus in (
        ('cpu_dedicated_set', conf.dedicated),
        ('cpu_shared_set', conf.shared),
        ('vcpu_pin_set', conf.vcpu_pin_set),
    ):
        if cpus == 0:
            return warning(
                f'{_NO_START}: {name} excludes every CPU that it names',
                'name a range before any exclusion, as in 0-63,^2',
            )
    if conf.vcpu_pin_set and conf.dedicated:
        return warning(
            f'{_NO_START} with both vcpu_pin_set and cpu_dedicated_set',
            'remove vcpu_pin_set',
        )
    if conf.vcpu_pin_set:
        return warning(
            'vcpu_pin_set does not say which CPUs are dedicated',
            'rename it to [compute] cpu_dedicated_set for pinned guests, or '
            'to cpu_shared_set for others, and remove any reserved_host_cpus',
        )
    if conf.reserved_cpus and (conf.dedicated or conf.shared):
        return warning(
            f'{_NO_START} with both reserved_host_cpus and cpu_dedicated_set '
            f'or cpu_shared_set',
            'remove reserved_host_cpus',
        )
    return None


def cpu_sets(facts: HostFacts) -> Result:
    if facts.conf is None:
        return NO_CONF
    if result := _bad_options(facts.conf):
        return result
    sets, role = _sets(facts), facts.role
    if (role is Role.SHARED) == bool(sets.dedicated):
        state = 'set' if sets.dedicated else 'not set'
        return warning(
            f'cpu_dedicated_set is {state}, so this is not a {role} host',
            _advise(facts),
        )
    if role is Role.MIXED and not sets.shared:
        return warning(
            'cpu_shared_set is not set, so this is not a mixed host',
            _advise(facts),
        )
    absent = _absent(facts)
    if offline := absent & facts.host.offline:
        return warning(
            f'{_NO_START}: CPUs {cpuset.to_text(offline)} are offline',
            f'bring them online, or {_fix(facts)}',
        )
    for cpus, fault in (
        (
            sets.dedicated & sets.shared,
            _NO_START + ': CPUs {} are both dedicated and shared',
        ),
        (absent, _NO_START + ': CPUs {} are offline or do not exist'),
        (
            (sets.dedicated | sets.shared) & sets.taken,
            'guests can run on CPUs {}, whose cores are taken',
        ),
        (
            cpuset.union(sets.split(facts.host.cores)),
            'the cores of CPUs {} are only partly dedicated',
        ),
    ):
        if cpus:
            return warning(fault.format(cpuset.to_text(cpus)), _fix(facts))
    if not (facts.conf.dedicated or facts.conf.shared):
        return info(
            'nova.conf names no CPU set, so Nova shares every CPU',
            'if another file has the sets, give it with --config-file too',
        )
    return ok(
        f'{sets.dedicated.bit_count()} dedicated and '
        f'{sets.shared.bit_count()} shared CPUs'
    )


def l3_boundaries(facts: HostFacts) -> Result:
    host, sets = facts.host, _sets(facts)
    if not host.l3_domains:
        return unknown('any L3 domain')
    if facts.conf is None:
        return NO_CONF
    if not sets.dedicated:
        return ok('no CPU is dedicated, so no L3 domain is split')
    if sets.dedicated & ~host.cpus & ~_absent(facts):
        return unknown(
            'the L3 domains of CPUs that cpu_power_management took offline',
            'check a capture that was made with all CPUs online',
        )
    lost = reservation.cost(host, sets.dedicated)
    detail = (
        f'guests can own {len(host.l3_domains) - lost.ccxs} of '
        f'{words.count(len(host.l3_domains), "CCX")} and '
        f'{len(host.ccds) - lost.ccds} of '
        f'{words.count(len(host.ccds), "CCD")}'
    )
    avoidable = sets.avoidable_splits()
    split = avoidable or sets.split(domain.cpus for domain in host.l3_domains)
    if not split:
        return ok(detail)
    exposed = cpuset.to_text(cpuset.union(split) & sets.dedicated)
    detail += f'; dedicated CPUs {exposed} share an L3 with others'
    return warning(detail, _fix(facts)) if avoidable else info(detail)


def kept_cpus(facts: HostFacts) -> Result:
    if facts.conf is None:
        return NO_CONF
    sets = _sets(facts)
    if places := sets.places_without_host_core():
        return warning(
            f'the host keeps no core on {" or ".join(places)}', _fix(facts)
        )
    # On a pinned host, the shared CPUs are the host's own.
    kept = sets.for_host if facts.role is Role.PINNED else sets.unlisted
    if not kept:
        return info(
            "the host's own work runs among the shared guests",
            'to keep cores for it, leave them out of cpu_shared_set',
        )
    detail = f'the host keeps CPUs {cpuset.to_text(kept)}'
    bare = [
        node.id
        for node in facts.host.nodes
        if node.cpus & sets.dedicated and not node.cpus & sets.for_host
    ]
    if bare:
        return info(
            f'{detail}, and none on nodes {cpuset.to_text(cpuset.of(bare))}',
            'keep a core on any of those nodes that has I/O devices',
        )
    return ok(detail)


def isolation(facts: HostFacts) -> Result:
    if facts.kernel_arguments is None:
        return unknown('the kernel command line')
    isolated = facts.isolated
    if not isolated:
        return ok('no CPU is isolated')
    if facts.conf is None:
        return NO_CONF
    if wrong := isolated & facts.shared & ~facts.taken:
        return warning(
            f'shared CPUs {cpuset.to_text(wrong)} are isolated, so the kernel '
            f'does not spread guests over them',
            'remove them from isolcpus',
        )
    return ok(f'CPUs {cpuset.to_text(isolated)} are isolated')


def interrupts(facts: HostFacts) -> Result:
    host, tree = facts.host, facts.tree
    found = {
        (device, irq): cpus
        for device in facts.devices
        if tree
        for irq, cpus in interrupt_cpus(tree, device).items()
    }
    if not found:
        return unknown("any network device's interrupts")
    if facts.conf is None:
        return NO_CONF
    banned = facts.dedicated | facts.taken
    wrong = []
    for (device, irq), cpus in found.items():
        near = next((n.cpus for n in host.nodes if n.id == device.node), 0)
        wanted = (near or host.cpus) & ~banned
        if cpus & ~wanted:
            wrong.append((device, irq, cpus, wanted))
    if not wrong:
        return ok(f"{len(found)} are on the host's CPUs, beside their devices")
    device, irq, cpus, wanted = wrong[0]
    where = (
        'on dedicated or taken CPUs'
        if cpus & banned
        else "off the device's node"
    )
    fix = (
        f'write {cpuset.to_text(wanted)} to /proc/irq/{irq}/smp_affinity_list '
        f'and so on'
    )
    if banned:
        fix += f', and set IRQBALANCE_BANNED_CPULIST={cpuset.to_text(banned)}'
    return warning(
        f'{len(wrong)} of {len(found)} are misplaced, such as IRQ {irq} of '
        f'{device.address} {where} ({cpuset.to_text(cpus)})',
        fix if wanted else f'keep a core for the host on node {device.node}',
    )
