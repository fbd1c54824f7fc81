# SPDX-License-Identifier: Apache-2.0
"""The extra specs of guests that are given by size, and what was assumed."""

import collections
from collections.abc import Mapping

from nova_epyc.core import words
from nova_epyc.core.flavor import needs
from nova_epyc.core.flavor import vocabulary
from nova_epyc.toolkit.cloud import inventory

CPU_POLICY = 'hw:cpu_policy'
MIB_PER_VCPU = 512
_LEVEL = vocabulary.L3_PINNING.name


class GuestDefaults:
    """Completes flavors, and counts the guests that needed each guess.

    :param properties: The operator's extra specs, for keys that guests lack.
    """

    def __init__(
        self,
        properties: Mapping[str, str] | None = None,
        mib_per_vcpu: int = MIB_PER_VCPU,
    ) -> None:
        self._properties = dict(properties or {})
        self._mib_per_vcpu = mib_per_vcpu
        self._assumed = collections.Counter[str]()

    def flavor(
        self,
        name: str,
        vcpus: int,
        memory_mib: int | None = None,
        specs: Mapping[str, str] | None = None,
        *,
        real_policy: bool = False,
        real_level: bool = False,
    ) -> inventory.Flavor:
        """Make one guest's flavor, filling in what is not given.

        :param real_policy: Whether a missing CPU policy really means shared.
        :param real_level: Whether a missing ``hw:l3_pinning`` is really unset.
        """
        if memory_mib is None:
            memory_mib = vcpus * self._mib_per_vcpu
            self._assumed[f'{self._mib_per_vcpu} MiB for each vCPU'] += 1
        own = dict(specs or {})
        pinned = _pinned(own)
        unstated = _LEVEL not in own and CPU_POLICY not in self._properties
        if pinned is None and real_policy and unstated:
            self._assumed[f'shared CPUs, as there is no {CPU_POLICY}'] += 1
        elif pinned is not False:
            own = self._completed(own, real_level)
        return inventory.Flavor(name, vcpus, memory_mib, own)

    def assumptions(self, noun: str) -> list[str]:
        """Describe each guess, with how often it was made.

        :param noun: What each call of ``flavor`` was for.
        """
        return [
            f'{what} ({words.count(count, noun)})'
            for what, count in self._assumed.items()
        ]

    def _completed(
        self, own: Mapping[str, str], real_level: bool
    ) -> dict[str, str]:
        specs = self._properties | dict(own)
        if _pinned(specs) is None:
            specs[CPU_POLICY] = 'dedicated'
        if _pinned(specs) and not real_level:
            specs.setdefault(_LEVEL, 'auto')
        self._assumed.update(
            f'{k}={v}' for k, v in specs.items() if k not in own
        )
        return specs


def _pinned(specs: Mapping[str, str]) -> bool | None:
    """Say whether extra specs pin CPUs, or return None if they don't say."""
    amounts, _ = needs.stated(specs)
    if CPU_POLICY in specs:
        return specs[CPU_POLICY] != 'shared'
    if amounts.get(needs.PCPU) or amounts.get(needs.VCPU):
        return bool(amounts.get(needs.PCPU))
    return None
