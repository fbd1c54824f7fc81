# SPDX-License-Identifier: Apache-2.0
"""The custom traits that our driver gives a compute node in Placement."""

from nova_epyc.core.flavor import our_keys
from nova_epyc.core.topology import generations
from nova_epyc.core.topology import hostmap

#: The host runs our driver.
DRIVER = 'CUSTOM_EPYC_DRIVER'
#: The host runs our driver, knows its L3 domains and has dedicated CPUs.
L3_PINNING = 'CUSTOM_EPYC_L3_PINNING'

GENERATION = {
    each.name: 'CUSTOM_EPYC_' + each.name.upper().replace('-', '_')
    for each in generations.GENERATIONS
}
NPS = {mode: f'CUSTOM_EPYC_NPS{mode}' for mode in '0124'} | {
    'l3': 'CUSTOM_EPYC_L3_AS_NUMA'
}

ALL = frozenset({DRIVER, L3_PINNING, *GENERATION.values(), *NPS.values()})


def of_host(host_map: hostmap.HostMap) -> set[str]:
    found = {DRIVER}
    if host_map.offers_l3:
        found.add(L3_PINNING)
    host = host_map.host
    if host and host.generation:
        found.add(GENERATION[host.generation.name])
        if host.nps:
            found.add(NPS[host.nps])
    return found


def required_by(spec: our_keys.Spec) -> str | None:
    if spec.pins_l3:
        return L3_PINNING
    return DRIVER if spec.needs_driver else None
