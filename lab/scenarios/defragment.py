# SPDX-License-Identifier: Apache-2.0
"""``defragment`` frees CCDs, and ``drain`` moves a guest back."""

from collections.abc import Sequence
import json
from typing import Any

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

        # Each node has one L3 domain left, beside the one that the host keeps.
        fillers = [space.boot(plain, _SOURCE)[0] for _ in range(2)]
        stopped, *others = servers
        cloud.openstack('server', 'stop', stopped)
        cloud.wait_for_state(stopped, 'stopped')
        refusal = _drain_one(others)['result']
        errors.require('No valid host' in refusal, refusal)
        space.delete(fillers)
        errors.require_equal('the move', _drain_one(others)['result'], 'done')
        cloud.wait_for_state(stopped, 'stopped')
        errors.require_equal(
            'guests left', set(records.guests(_DESTINATION)), set(others)
        )
        processes.say(f'drain: moved a stopped guest; while full: {refusal}')


def _drain_one(excluded: Sequence[str]) -> Any:
    """Drain all but some guests, and return the row of the only move."""
    drain = 'nova-epyc', 'drain', _DESTINATION.name, '--apply', '--yes'
    options = [f'--exclude={server}' for server in excluded]
    result = processes.attempt([*drain, *options, '-fjson'])
    rows = json.loads(result.stdout or '[]')
    errors.require(result.returncode == 1 and len(rows) == 1, result.stderr)
    errors.require_equal('the project', rows[0]['project_name'], 'admin')
    return rows[0]
