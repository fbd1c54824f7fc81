# SPDX-License-Identifier: Apache-2.0
"""The lab's scenarios. Each leaves the cloud as it found it."""

from collections.abc import Sequence
import importlib
import time

from lab import errors
from lab import processes

#: The module of each scenario, which has a ``run`` function. It is imported
#: late, so that the lab can be stopped even if the product is broken.
ALL = {
    'guest-view': 'guest_view',
    'real-pins': 'real_pins',
    'moves': 'moves',
    'affinity': 'affinity',
    'libvirt-xml': 'libvirt_xml',
    'guest-tuning': 'guest_tuning',
    'crash': 'crash',
    'commands': 'commands',
    'manual': 'manual',
    'defragment': 'defragment',
    'measure': 'measure',
    'metadefs': 'metadefs',
    'tempest': 'tempest_plugin',
    'zuul-nodes': 'zuul_nodes',
}


def run(names: Sequence[str]) -> bool:
    """Run scenarios, going on after a failure; tell whether all passed."""
    failed = 0
    for name in names:
        processes.say(f'--- {name}')
        began = time.monotonic()
        try:
            importlib.import_module(f'{__name__}.{ALL[name]}').run()
        except errors.LabError as exc:
            failed += 1
            processes.say(f'FAILED {name}: {exc}')
        else:
            processes.say(f'ok {name} ({time.monotonic() - began:.0f} s)')
    print(f'lab: {len(names) - failed} passed, {failed} failed')
    return not failed
