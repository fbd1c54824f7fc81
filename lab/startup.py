# SPDX-License-Identifier: Apache-2.0
"""Bring the cloud up inside an empty sandbox."""

from collections.abc import Iterable
from concurrent import futures
import functools

from lab import control_plane
from lab import guests
from lab import hosts
from lab import machines
from lab import processes
from lab import records
from lab import sandbox


def start() -> None:
    """Start every service, and wait until each host can boot a server."""
    sandbox.set_up()
    processes.say('starting libvirtd and the control plane')
    with futures.ThreadPoolExecutor() as pool:
        hypervisors = pool.submit(_start_hypervisors)
        control_plane.start()
        hypervisors.result()
    processes.say('starting Nova')
    control_plane.start_nova()
    for machine in machines.ALL.values():
        hosts.start_compute(machine)
    guests.upload_images()
    discover(machines.ALL.values())
    for service in ('nova-conductor', 'nova-scheduler'):
        processes.wait_for(
            f'a heartbeat from {service}',
            functools.partial(records.heartbeats, service, 'controller'),
            daemon=service,
        )
    processes.say('the lab is up')


def _start_hypervisors() -> None:
    hosts.build_fakes()
    hosts.start_hypervisors(machines.ALL.values())
    processes.say(hosts.versions(machines.ROME))


def discover(new: Iterable[machines.Machine]) -> None:
    """Wait for new hosts to report to Placement, and map them to the cell."""
    for machine in new:
        processes.wait_for(
            f'{machine.name} to report to Placement',
            functools.partial(records.cpu_inventory, machine),
            daemon=hosts.compute_daemon(machine),
        )
    processes.run(['nova-manage', 'cell_v2', 'discover_hosts'])
