# SPDX-License-Identifier: Apache-2.0
"""Spells the cells that ``hw:numa_max_nodes`` chose in Nova's own key.

A stock host fits a guest by ``hw:numa_nodes``, even in a live migration. So an
instance's copy of its flavor has the chosen number there. The flavor's own
value is kept beside it, because a cold move chooses again.
"""

from collections.abc import Mapping

#: The flavor's own ``hw:numa_nodes``, or empty if it has none.
KEY = 'epyc:numa_nodes'
_NODES = 'hw:numa_nodes'


def add(extra_specs: Mapping[str, str], count: int) -> dict[str, str]:
    """Return extra specs that give a guest so many cells on a stock host."""
    specs = remove(extra_specs)
    own = specs.get(_NODES, '')
    if int(own or 1) != count:
        specs |= {KEY: own, _NODES: str(count)}
    return specs


def remove(extra_specs: Mapping[str, str]) -> dict[str, str]:
    """Return the extra specs as the flavor had them."""
    specs = dict(extra_specs)
    if KEY in specs:
        specs.pop(_NODES, None)
        if own := specs.pop(KEY):
            specs[_NODES] = own
    return specs
