# SPDX-License-Identifier: Apache-2.0
"""Checks a host's kernel settings and daemons."""

import re

from nova_epyc.core.flavor.vocabulary import Sev
from nova_epyc.toolkit.advice.findings import KVM_AMD
from nova_epyc.toolkit.advice.findings import NO_CONF
from nova_epyc.toolkit.advice.findings import NO_KVM
from nova_epyc.toolkit.advice.findings import NOT_AMD
from nova_epyc.toolkit.advice.findings import HostFacts
from nova_epyc.toolkit.advice.findings import Result
from nova_epyc.toolkit.advice.findings import info
from nova_epyc.toolkit.advice.findings import ok
from nova_epyc.toolkit.advice.findings import unknown
from nova_epyc.toolkit.advice.findings import warning
from nova_epyc.toolkit.advice.roles import Role
from nova_epyc.toolkit.readers import sysfs

_NON_POLLING_PROFILES = {'virtual-host', 'throughput-performance'}
# These hold the CPUs in their polling or shallowest idle state.
_POLLING_PROFILE = re.compile(
    r'latency-performance|network-latency|realtime.*|cpu-partitioning'
    r'|hpc-compute|accelerator-performance'
)
_DEEPEST_STATE = 2
_NO_PROCESSES = unknown("the host's processes")


def _moves_memory(facts: HostFacts, detail: str, fix: str) -> Result:
    """Report page moving or merging; warn if it hurts pinned guests."""
    role = facts.role
    if role is Role.SHARED or (role is Role.MIXED and facts.huge_kib):
        return info(f'{detail}, which can help shared guests')
    return warning(detail, fix)


def _polls(facts: HostFacts, detail: str, fix: str) -> Result:
    """Report polling CPUs, as a warning unless the host is for NFV."""
    if facts.taken or facts.isolated:
        return info(f'{detail}, as is usual on an NFV host')
    return warning(detail, fix)


def numa_balancing(facts: HostFacts) -> Result:
    value = facts.read('proc/sys/kernel/numa_balancing')
    if value is None:
        return unknown('/proc/sys/kernel/numa_balancing')
    if value == '0':
        return ok('off')
    return _moves_memory(facts, 'on', 'boot with numa_balancing=disable')


def numad(facts: HostFacts) -> Result:
    if facts.processes is None:
        return _NO_PROCESSES
    if 'numad' in facts.processes:
        if facts.role is Role.SHARED:
            return info('running, so it may change where guests run')
        return warning('running', 'systemctl disable --now numad')
    return ok('not running')


def ksm(facts: HostFacts) -> Result:
    value = facts.read('sys/kernel/mm/ksm/run')
    if value is None:
        return unknown('/sys/kernel/mm/ksm/run')
    if value == '1' or 'ksmtuned' in (facts.processes or ()):
        return _moves_memory(
            facts,
            'on' if value == '1' else 'off, but ksmtuned may turn it on',
            'disable the ksm and ksmtuned services, and write 2 to '
            '/sys/kernel/mm/ksm/run',
        )
    return ok('off')


def _governors(facts: HostFacts) -> dict[int, str]:
    """Return the frequency governor of each CPU that shows one."""
    # An archive has the policies, but not the CPUs' links to them. A policy
    # has the number of its first CPU.
    folder = f'{sysfs.CPUS}/cpufreq'
    policies = facts.tree.numbered(folder, 'policy') if facts.tree else ()
    paths = {cpu: f'{folder}/policy{cpu}' for cpu in policies} or {
        cpu: f'{sysfs.CPUS}/cpu{cpu}/cpufreq' for cpu in facts.host.core_of
    }
    return {
        cpu: name
        for cpu, path in paths.items()
        if (name := facts.read(f'{path}/scaling_governor'))
    }


def governor(facts: HostFacts) -> Result:
    governors, conf = _governors(facts), facts.conf
    if not governors:
        return unknown('a frequency governor')
    detail = 'performance'
    if conf and conf.power_strategy == 'governor' and facts.dedicated:
        if conf.high_governor != 'performance':
            return warning(
                "Nova does not give guests' CPUs the performance governor",
                'set [libvirt] cpu_power_governor_high = performance',
            )
        detail += '; Nova slows dedicated CPUs down while they are free'
        governors = {
            cpu: name
            for cpu, name in governors.items()
            if not (facts.dedicated >> cpu & 1 and name == conf.low_governor)
        }
    if (names := set(governors.values())) <= {'performance'}:
        return ok(detail)
    return warning(
        ', '.join(sorted(names)),
        'boot with cpufreq.default_governor=performance',
    )


def idle_states(facts: HostFacts) -> Result:
    if facts.is_amd is False:
        return NOT_AMD
    fix = f'boot with processor.max_cstate={_DEEPEST_STATE}'
    if 'idle=poll' in (facts.kernel_arguments or ()):
        return _polls(facts, 'idle CPUs poll', f'drop idle=poll, and {fix}')
    enabled = {}
    for cpu in facts.host.core_of:
        path = f'{sysfs.CPUS}/cpu{cpu}/cpuidle'
        for state in facts.tree.numbered(path, 'state') if facts.tree else ():
            if facts.read(f'{path}/state{state}/disable') != '1':
                enabled[state] = f'{path}/state{state}/name'
    if not enabled:
        return unknown('any idle state')
    deepest = max(enabled)
    detail = f'the deepest is {facts.read(enabled[deepest]) or deepest}'
    return warning(detail, fix) if deepest > _DEEPEST_STATE else ok(detail)


def tuned(facts: HostFacts) -> Result:
    processes = facts.processes
    if processes is not None and 'tuned' not in processes:
        return ok('not running')
    profiles = (facts.read('etc/tuned/active_profile') or '').split()
    if not profiles:
        return unknown("tuned's profile") if processes else _NO_PROCESSES
    detail = f'profile {" ".join(profiles)}'
    fix = 'tuned-adm profile virtual-host'
    if any(map(_POLLING_PROFILE.fullmatch, profiles)):
        return _polls(facts, f'{detail} makes idle CPUs poll', fix)
    if _NON_POLLING_PROFILES.issuperset(profiles):
        return ok(detail)
    return unknown(f'whether {detail} makes idle CPUs poll', fix)


def nested_paging(facts: HostFacts) -> Result:
    if facts.is_amd is False:
        return NOT_AMD
    value = facts.read(f'{KVM_AMD}/npt')
    if value is None:
        return NO_KVM
    if value in ('1', 'Y'):
        return ok('on')
    return warning('off', 'boot with kvm_amd.npt=1')


def iommu(facts: HostFacts) -> Result:
    conf, arguments = facts.conf, facts.kernel_arguments
    if arguments is None:
        return unknown('the kernel command line')
    if conf is None:
        return NO_CONF
    if not (conf.passthrough or conf.reserved_pages):
        return ok('nova.conf names no device to pass through')
    if off := {'iommu=off', 'amd_iommu=off'}.intersection(arguments):
        return warning(
            'off, so no device can be passed through',
            f'boot with iommu=pt in place of {min(off)}',
        )
    if {'iommu=pt', 'iommu.passthrough=1'}.intersection(arguments):
        return ok("the host's own devices bypass it")
    return info(
        "it also translates for the host's own devices",
        'boot with iommu=pt, unless guests need SEV-SNP',
    )


def sev(facts: HostFacts) -> Result:
    if facts.is_amd is False:
        return NOT_AMD
    if not facts.names(KVM_AMD):
        return NO_KVM
    detail = 'off, so hw:sev guests cannot run here'
    hints = []
    if kinds := facts.sev_kinds:
        detail = f'on: {", ".join(kinds)}'
        if Sev.SEV_SNP in kinds:
            detail += '; with SNP on, Nova 34 offers no SEV-ES'
    else:
        hints.append('enable SEV in the firmware, and boot with kvm_amd.sev=1')
    if 'mem_encrypt=on' in (facts.kernel_arguments or ()):
        hints.append(
            'remove mem_encrypt=on, which SEV does not need, unless the '
            "host's own memory must be encrypted"
        )
    return info(detail, '; '.join(hints)) if hints else ok(detail)


def mitigations(facts: HostFacts) -> Result:
    path = f'{sysfs.CPUS}/vulnerabilities'
    states = {n: facts.read(f'{path}/{n}') or '' for n in facts.names(path)}
    if not states:
        return unknown(f'/{path}')
    exposed = [
        n for n, text in states.items() if text.startswith('Vulnerable')
    ]
    if exposed:
        off = 'mitigations=off' in (facts.kernel_arguments or ())
        return warning(
            f'vulnerable to {", ".join(exposed)}',
            'drop mitigations=off from the kernel command line'
            if off
            else 'update the kernel and the microcode, and drop any kernel '
            'argument that turns a mitigation off',
        )
    active = [n for n, text in states.items() if text.startswith('Mitigation')]
    return ok(f'mitigated: {", ".join(active)}' if active else 'none needed')
