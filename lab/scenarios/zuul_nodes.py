# SPDX-License-Identifier: Apache-2.0
"""The tempest plugin boots servers on Zuul's small nodes, or else fails."""

from collections.abc import Iterator, Sequence
import contextlib

from lab import cloud
from lab import errors
from lab import hosts
from lab import machines
from lab import processes
from lab import promises
from lab import startup
from lab import tempest_runs

_SERVER_TESTS = f'{tempest_runs.PLUGIN}.*L3PinningTest'
#: One of tempest's own tests that boots on shared CPUs, and needs no network.
_STOCK_TEST = 'ServerShowV247Test.test_show_server'
_FENCE = 'test_rest_of_an_owned_l3_is_fenced'


def run() -> None:
    """Run tempest with no compute host, then on two nodes of each shape."""
    _set_services('--disable')
    try:
        errors.require_equal(
            'a run that can boot nothing',
            tempest_runs.run(_SERVER_TESTS, {'require_pinning': True}),
            {'setUpClass': 'FAILED'},
        )
        _check(machines.ZUUL_SOCKETS, skipped=[_FENCE])
        _check(
            machines.ZUUL_ONE_L3,
            skipped=[_FENCE, 'test_guest_that_fits_one_l3_gets_one'],
        )
    finally:
        _set_services('--enable')


def _check(nodes: Sequence[machines.Machine], skipped: list[str]) -> None:
    processes.say('on ' + ' and '.join(node.name for node in nodes))
    with _in_the_cloud(nodes):
        outcomes = tempest_runs.run(
            f'{_SERVER_TESTS}|{_STOCK_TEST}',
            {'hosts': tempest_runs.describe('default', nodes[0])},
        )
        tempest_runs.require_passed(outcomes, skipped)
        errors.require(
            outcomes.keys() >= {'test_boot', 'test_show_server'},
            'tempest did not boot both a pinned and a plain server',
        )
        for node in nodes:
            promises.check_host(node)


def _set_services(option: str) -> None:
    for name in machines.ALL:
        cloud.openstack(
            'compute', 'service', 'set', option, name, 'nova-compute'
        )


@contextlib.contextmanager
def _in_the_cloud(nodes: Sequence[machines.Machine]) -> Iterator[None]:
    """Add compute hosts to the cloud, and remove them afterwards."""
    hosts.start_hypervisors(nodes)
    try:
        for node in nodes:
            hosts.start_compute(node)
        startup.discover(nodes)
        yield
    finally:
        for node in nodes:
            hosts.remove(node)
            for service in cloud.openstack_json(
                'compute', 'service', 'list', f'--host={node.name}'
            ):
                cloud.openstack('compute', 'service', 'delete', service['ID'])
