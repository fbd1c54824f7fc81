# SPDX-License-Identifier: Apache-2.0
"""Lists and runs the checks of a host. No check changes anything."""

from collections.abc import Callable, Mapping

from nova_epyc.toolkit.advice import cpu_checks
from nova_epyc.toolkit.advice import findings
from nova_epyc.toolkit.advice import kernel_checks
from nova_epyc.toolkit.advice import latency_checks
from nova_epyc.toolkit.advice import memory_checks
from nova_epyc.toolkit.advice import novaconf


def _driver(facts: findings.HostFacts) -> findings.Result:
    if facts.is_amd is False:
        return findings.NOT_AMD
    if facts.conf is None:
        return findings.NO_CONF
    fix = f'set [DEFAULT] compute_driver = {novaconf.DRIVER}'
    if not facts.conf.driver:
        return findings.unknown(
            'compute_driver', f'give the file that sets it too, or {fix}'
        )
    if facts.conf.driver != novaconf.DRIVER:
        return findings.warning(
            f'compute_driver is not {novaconf.DRIVER}, so nova-epyc does '
            f'nothing for guests on this host',
            fix,
        )
    return findings.ok(novaconf.DRIVER)


#: The checks by name. Operators' scripts match the names, so they never
#: change.
CHECKS: Mapping[str, Callable[[findings.HostFacts], findings.Result]] = {
    'cpu-sets': cpu_checks.cpu_sets,
    'l3-boundaries': cpu_checks.l3_boundaries,
    'kept-cpus': cpu_checks.kept_cpus,
    'kept-memory': memory_checks.kept_memory,
    'huge-pages': memory_checks.huge_pages,
    'transparent-huge-pages': memory_checks.transparent_huge_pages,
    'numa-balancing': kernel_checks.numa_balancing,
    'numad': kernel_checks.numad,
    'ksm': kernel_checks.ksm,
    'memory-overcommit': memory_checks.memory_overcommit,
    'governor': kernel_checks.governor,
    'idle-states': kernel_checks.idle_states,
    'tuned': kernel_checks.tuned,
    'nested-paging': kernel_checks.nested_paging,
    'avic': latency_checks.avic,
    'sched-cache': latency_checks.sched_cache,
    'sev': kernel_checks.sev,
    'mitigations': kernel_checks.mitigations,
    'interrupts': cpu_checks.interrupts,
    'isolation': cpu_checks.isolation,
    'iommu': kernel_checks.iommu,
    'driver': _driver,
}


def run(facts: findings.HostFacts) -> dict[str, findings.Result]:
    return {name: check(facts) for name, check in CHECKS.items()}
