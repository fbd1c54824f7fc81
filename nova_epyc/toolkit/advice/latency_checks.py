# SPDX-License-Identifier: Apache-2.0
"""Reports AVIC and ``SCHED_CACHE``. Both are choices, so neither warns."""

from nova_epyc.core import words
from nova_epyc.core.flavor.vocabulary import Sev
from nova_epyc.core.guest import cpu_model
from nova_epyc.toolkit.advice import findings
from nova_epyc.toolkit.advice.findings import KVM_AMD
from nova_epyc.toolkit.advice.findings import HostFacts
from nova_epyc.toolkit.advice.findings import Result
from nova_epyc.toolkit.advice.roles import Role

_SCHEDULER = 'sys/kernel/debug/sched'
_ON = '1', 'Y'


def avic(facts: HostFacts) -> Result:
    """Report whether AVIC is on, and what inhibits it."""
    if facts.is_amd is False:
        return findings.NOT_AMD
    value = facts.read(f'{KVM_AMD}/avic')
    if value is None:
        return findings.NO_KVM
    if value in _ON:
        return findings.ok(
            "on; inhibited in a guest by Nova's timer policy (which "
            'hw:epyc_low_latency changes), by SEV and by nested guests'
        )
    generation, flags = facts.host.generation, facts.cpu_flags
    if facts.read(f'{KVM_AMD}/npt') in ('0', 'N'):
        return findings.info('off, because nested paging is off')
    if generation and (
        cpu_model.age(generation.guest_model) < cpu_model.age('EPYC-Genoa')
    ):
        return findings.ok('off, as Linux leaves it before Zen 4')
    if flags and 'avic' not in flags:
        return findings.info(
            'off, because the CPU does not offer it',
            'look for an AVIC setting in the firmware',
        )
    if Sev.SEV_SNP in (facts.sev_kinds or ()):
        return findings.info(
            'off; with SEV-SNP on, Linux refuses it on some CPUs',
            'boot with kvm_amd.avic=1, and look for "AVIC" in the kernel log',
        )
    return findings.info(
        'off, so hw:epyc_low_latency gives guests only idle polling',
        'boot with kvm_amd.avic=1',
    )


def sched_cache(facts: HostFacts) -> Result:
    """Report whether Linux gathers processes by L3, and if homes add to it."""
    enabled = _sched_cache_is_on(facts)
    if enabled is None:
        return findings.unknown(
            f'/{_SCHEDULER}', 'run this as root on the host itself'
        )
    state = 'on' if enabled else 'off or not in this kernel'
    if facts.role is Role.PINNED:
        return findings.ok(f'{state}; it does not affect pinned guests')
    if not enabled:
        return findings.ok(f'{state}, so only homes keep a guest in few L3s')
    host = facts.host
    if len(host.l3_domains) == 1:
        return findings.ok('on; with one L3, neither it nor homes can help')
    gathered = 'few busy vCPUs'
    if host.l3_domains:
        cpus = max(domain.cpus.bit_count() for domain in host.l3_domains)
        # By default Linux gathers fewer threads than 80% of an L3's cores.
        most = (4 * cpus - 1) // (5 * host.threads_per_core)
        gathered = f'up to {words.count(max(most, 1), "busy vCPU")}'
    return findings.info(
        f'on; by default Linux gathers a guest of {gathered} in an L3 that is '
        f'under half busy, so homes still help wider guests and busier hosts',
        'compare flavors with and without hw:l3_affinity on this host',
    )


def _sched_cache_is_on(facts: HostFacts) -> bool | None:
    if value := facts.read(f'{_SCHEDULER}/llc_balancing/enabled'):
        return value in _ON
    if names := facts.names(_SCHEDULER):
        # Under lockdown, root can list debugfs but cannot read this switch.
        return None if 'llc_balancing' in names else False
    release = facts.read('proc/sys/kernel/osrelease')
    config = facts.read(f'boot/config-{release}')
    if config and 'CONFIG_SCHED_CACHE=y' not in config.split():
        return False
    return None
