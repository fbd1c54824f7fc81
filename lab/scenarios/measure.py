# SPDX-License-Identifier: Apache-2.0
"""``measure`` runs its program in real guests, and leaves no server."""

import json

from lab import cloud
from lab import errors
from lab import guests
from lab import layout
from lab import machines
from lab import processes

# How many vCPUs the guest believes to share the L3 of its first one.
_SCRIPT = """\
#!/bin/sh
mask=0x$(cat /sys/devices/system/cpu/cpu0/cache/index3/shared_cpu_map)
echo $((mask % 2 + mask / 2))
"""
_ROUNDS = 2


def run() -> None:
    """Compare a plain flavor with a ``ccx`` one, beside a neighbour."""
    script, plot = layout.RUN / 'workload.sh', layout.RUN / 'ratios.svg'
    script.write_text(_SCRIPT)
    before = cloud.openstack_json('server', 'list')
    with cloud.workspace() as space:
        output = processes.run(
            [
                *('nova-epyc', 'measure', '--yes', '-fjson'),
                space.flavor('plain', 2, cloud.DEDICATED),
                space.flavor('ccx', 2, cloud.CCX),
                f'--neighbour={space.flavor("noisy", 1, cloud.DEDICATED)}',
                *('--neighbour-count=1', f'--host={machines.ROME.name}'),
                f'--image={guests.USER_DATA_IMAGE}',
                *(f'--rounds={_ROUNDS}', '--seconds=0.05', '--timeout=240'),
                *(f'--run={script}', f'--svg={plot}'),
            ]
        )
    rows = {row['metric']: row for row in json.loads(output)}
    errors.require_equal('metrics', len(rows), 7)
    for name, row in rows.items():
        processes.say(f'{name}: {row["a_rounds"]} {row["b_rounds"]}')
        errors.require(row['emulated'], f'{name} is not labelled as emulated')
        # On a busy machine two vCPUs may never run together.
        if not name.startswith(('vcpu_', 'wake_')):
            errors.require_equal(name, len(row['b_rounds']), _ROUNDS)
    errors.require_equal(
        'vCPUs in the L3 of ccx', rows['workload']['b_rounds'], [2] * _ROUNDS
    )
    errors.require('EMULATED' in plot.read_text(), 'the plot has no label')
    errors.require_equal(
        'servers', cloud.openstack_json('server', 'list'), before
    )
