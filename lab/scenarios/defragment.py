# SPDX-License-Identifier: Apache-2.0
"""``defragment`` frees CCDs that plain guests partly use."""

import json

from lab import cloud
from lab import errors
from lab import machines
from lab import processes
from lab import promises
from lab import records

_SOURCE = machines.ROME
_DESTINATION = machines.MILAN
#: Extra specs that need all seven free CCDs of a Rome node, and fit no Milan.
_WHOLE_NODE = cloud.DEDICATED | {'hw:l3_pinning': 'ccd', 'hw:l3_domains': '14'}


def run() -> None:
    """Free one node with the exported script, and the other with --apply."""
    with cloud.workspace() as space:
        plain = space.flavor('plain', 6, cloud.DEDICATED)
        servers = [space.boot(plain, _SOURCE)[0] for _ in range(3)]
        whole = space.flavor('whole', 14, _WHOLE_NODE)
        space.require_refusal(whole, None)
        goal = 'nova-epyc', 'defragment', f'--flavor={whole}'
        processes.say(processes.run([*goal, '--count=2']))

        script = processes.run([*goal, '--export=openstack'])
        processes.run(['sh', '-c', script])
        moved = len(records.guests(_DESTINATION))
        errors.require_equal('guests that the script moved', moved, 1)
        promises.check_host(_SOURCE)

        applied = [*goal, '--count=2', '--apply', '--yes', '-fjson']
        rows = json.loads(processes.run(applied))
        errors.require_equal(
            'the moves', [row['result'] for row in rows], ['done'] * 2
        )
        arrived = records.guests(_DESTINATION)
        errors.require_equal('guests moved', set(arrived), set(servers))
        for guest in arrived.values():
            spanned = len(promises.vcpus_by(guest, 'l3'))
            errors.require_equal(f'L3 domains of {guest.uuid}', spanned, 1)

        space.boot(whole, None, count=2)
        space.require_refusal(whole, None)
        for machine in (_SOURCE, _DESTINATION):
            promises.check_host(machine)
        processes.say('defragment: Nova booted 2, as predicted, and no more')
