# SPDX-License-Identifier: Apache-2.0
"""The real cloud does what the ``nova-epyc`` commands say that it will."""

import json
from typing import Any

from lab import cloud
from lab import errors
from lab import hosts
from lab import layout
from lab import machines
from lab import processes
from lab import promises
from lab import records

_HOST = machines.MILAN
_SNAPSHOT = layout.RUN / 'snapshot.json'
_FROM_SNAPSHOT = f'--snapshot={_SNAPSHOT}'


def run() -> None:
    """Boot two guests on Milan, and check each command against the cloud."""
    with cloud.workspace() as space:
        [small] = space.boot(space.flavor('small', 2, cloud.CCX), _HOST)
        # Its die has eight cores, which no Rome CCX can hold.
        [large] = space.boot(space.flavor('large', 16, cloud.CCX), _HOST)
        wide = space.flavor('wide', 6, cloud.CCX | {'hw:l3_domains': '6'})
        promises.check_host(_HOST)
        _snapshot()
        _names(small)
        _audit(small)
        _drain(live=small, cold=large)
        _capacity_and_explain(space, wide)
        errors.require_equal(
            'findings in a full cloud', _nova_epyc('audit'), []
        )


def _nova_epyc(
    *arguments: str, status: int = 0, on: machines.Machine | None = None
) -> Any:
    prefix = hosts.command_prefix(on) if on else []
    result = processes.attempt([*prefix, 'nova-epyc', *arguments, '-fjson'])
    errors.require(
        result.returncode == status and 'Traceback' not in result.stderr,
        f'nova-epyc {" ".join(arguments)} exited with {result.returncode}, '
        f'not {status}:\n{result.stdout}{result.stderr}',
    )
    return json.loads(result.stdout)


def _snapshot() -> None:
    processes.run(['nova-epyc', 'snapshot', _SNAPSHOT])
    text = _SNAPSHOT.read_text()
    for secret in (f':{layout.PASSWORD}@', 'guest:guest'):
        errors.require(secret not in text, f'the snapshot holds {secret}')
    errors.require_equal(
        'capacity from the snapshot',
        _nova_epyc('capacity', _FROM_SNAPSHOT),
        _nova_epyc('capacity'),
    )
    processes.say('snapshot: it answers as the live cloud does')


def _names(server: str) -> None:
    name = cloud.openstack_json('server', 'show', server)['name']
    [row] = _nova_epyc('server', 'show', name)
    errors.require_equal(
        'the server', (row['id'], row['project_name']), (server, 'admin')
    )
    billed = _nova_epyc('server', 'list', '--project=admin')
    errors.require_equal('guests of the project', len(billed), 2)
    [row] = _nova_epyc('server', 'show', server, _FROM_SNAPSHOT)
    errors.require_equal('its name in the snapshot', row['name'], None)
    processes.say('names: a server and a project are found by name')


def _audit(server: str) -> None:
    # A compute node has no database, so it audits from the snapshot.
    audit = ('audit', '--libvirt', _FROM_SNAPSHOT)
    errors.require_equal('findings', _nova_epyc(*audit, on=_HOST), [])
    true_cpu = records.guests(_HOST)[server].pins[0]
    pin = [*hosts.command_prefix(_HOST), 'virsh', 'vcpupin', server, '0']
    processes.run([*pin, '0'])
    findings = _nova_epyc(*audit, on=_HOST, status=1)
    processes.run([*pin, str(true_cpu)])
    errors.require_equal(
        'guests found', {each['guest'] for each in findings}, {server}
    )
    processes.say(f'audit: after virsh vcpupin: {findings[0]["message"]}')


def _drain(live: str, cold: str) -> None:
    target = machines.ROME
    errors.require_equal(
        'the plan',
        {
            step['guest']: (step['method'], step['destination'])
            for step in _nova_epyc('drain', _HOST.name)
        },
        {live: ('live', target.name), cold: ('cold', target.name)},
    )
    cloud.openstack('server', 'migrate', '--live-migration', live)
    cloud.wait_for_state(live, 'active')
    try:
        cloud.openstack('server', 'migrate', '--live-migration', cold)
    except errors.LabError as exc:
        errors.require('No valid host' in str(exc), str(exc))
    cloud.wait_for_state(cold, 'active')
    errors.require_equal(
        'guests that moved live', set(records.guests(target)), {live}
    )
    cloud.openstack('server', 'migrate', cold)
    cloud.confirm(cold)
    errors.require_equal('guests left', records.guests(_HOST), {})
    for machine in (_HOST, target):
        promises.check_host(machine)
    processes.say('drain: one guest moved live and one only cold, as planned')


def _capacity_and_explain(space: cloud.Workspace, flavor: str) -> None:
    rows = _nova_epyc('capacity', '--scope=host', f'--flavor={flavor}')
    for row in rows:
        guests = records.guests(machines.ALL[row['name']]).values()
        errors.require_equal(
            f'CPUs pinned and fenced on {row["name"]}',
            (row['pinned'], row['fenced']),
            (
                sum(len(guest.pins) for guest in guests),
                sum(len(guest.fenced) for guest in guests),
            ),
        )
    fits = {row['name']: row[f'fits:{flavor}'] for row in rows}
    errors.require_equal(
        'hosts that would take it',
        {
            a['host']
            for a in _nova_epyc('explain', flavor)
            if a['code'] == 'fits'
        },
        {machines.ROME.name, machines.MILAN.name},
    )

    booted = set(space.boot(flavor, None, count=sum(fits.values())))
    space.require_refusal(flavor, None)
    errors.require_equal(
        'guests booted on each host',
        {
            name: len(booted & records.guests(machine).keys())
            for name, machine in machines.ALL.items()
        },
        fits,
    )
    processes.say(f'capacity: Nova booted {fits}, as predicted, and no more')
    answers = _nova_epyc('explain', flavor, status=1)
    errors.require_equal(
        'hosts explained', {a['host'] for a in answers}, set(machines.ALL)
    )
    for answer in answers:
        processes.say(f'explain: {answer["host"]}: {answer["reason"]}')
