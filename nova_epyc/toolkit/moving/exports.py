# SPDX-License-Identifier: Apache-2.0
"""Writes a plan for other tools to carry out."""

from collections.abc import Sequence
import json
import shlex

from nova_epyc import errors
from nova_epyc.toolkit import escaping
from nova_epyc.toolkit.cloud import names
from nova_epyc.toolkit.moving import compute_api
from nova_epyc.toolkit.moving.planned import Method
from nova_epyc.toolkit.moving.planned import Step

WATCHER_ORDER = (
    "Watcher's planner runs two migrations at once, and this plan holds only "
    'if they run one at a time: set migrate:1 in [watcher_planners.weight] '
    'parallelization'
)

# The client's own --wait never returns for a paused guest, and reports
# success for a live migration that was refused.
_PREAMBLE = f"""\
#!/bin/sh
# Makes each move in turn, and stops at the first that fails.
set -eu
export OS_COMPUTE_API_VERSION={compute_api.MICROVERSION}

say() {{
    printf '%s\\n' "$1"
}}

show() {{
    openstack server show --format value --column "$2" -- "$1"
}}

# Usage: expect SERVER HOST STATE. It first waits until the server is idle.
expect() {{
    while :; do
        task=$(show "$1" OS-EXT-STS:task_state)
        [ "$task" != None ] || break
        sleep 5
    done
    host=$(show "$1" OS-EXT-SRV-ATTR:host)
    state=$(show "$1" OS-EXT-STS:vm_state)
    if [ "$host" != "$2" ] || [ "$state" != "$3" ]; then
        printf '%s is %s on %s, not %s on %s\\n' \\
            "$1" "$state" "$host" "$3" "$2" >&2
        exit 1
    fi
}}

confirmed() {{
    while :; do
        state=$(show "$1" OS-EXT-STS:vm_state)
        [ "$state" = resized ] || break
        sleep 5
    done
}}"""


def script(steps: Sequence[Step]) -> str:
    return '\n\n'.join([_PREAMBLE, *map(_commands, steps)])


def _commands(step: Step) -> str:
    guest, state = step.guest.id, step.guest.state
    there = str(step.destination)
    server = 'openstack', 'server'
    how = ['--live-migration'] if step.method is Method.LIVE else []
    title = f'{names.server_title(step.guest)}: {step.method} to {there}'
    lines = [
        ['say', escaping.for_terminal('; '.join([title, *step.warnings]))],
        ['expect', guest, step.source, state],
        [*server, 'migrate', *how, f'--host={there}', '--', guest],
    ]
    if step.method is Method.COLD:
        lines += [
            ['expect', guest, there, 'resized'],
            [*server, 'migration', 'confirm', '--', guest],
            ['confirmed', guest],
        ]
    lines.append(['expect', guest, there, state])
    return '\n'.join(map(shlex.join, lines))


def watcher_actions(steps: Sequence[Step]) -> str:
    """Return the steps as JSON ``actions`` for Watcher's ``actuator``."""
    actions = []
    for step in steps:
        if step.method is Method.LIVE and step.guest.state != 'active':
            raise errors.InputError(
                f'Watcher live-migrates only active guests, and '
                f'{names.server_title(step.guest)} is {step.guest.state}'
            )
        actions.append(
            {
                'action_type': 'migrate',
                'resource_id': step.guest.id,
                'input_parameters': {
                    'migration_type': str(step.method),
                    'source_node': step.source,
                    'destination_node': step.destination,
                },
            }
        )
    return json.dumps(actions, indent=2)
