# SPDX-License-Identifier: Apache-2.0
"""Runs Nova's own functional tests with our driver, filter and weigher.

A test that fails is run again on stock Nova, in a new process, and counts
against us unless it runs and fails there too.
``python -m tests.upstream [TEST...]``
"""

import logging
import subprocess
import sys
import unittest

from nova.tests.functional.libvirt import base
import testtools

from nova_epyc.testing import cloud
from nova_epyc.testing import machine
from nova_epyc.testing import threads

MODULES = [
    f'nova.tests.functional.libvirt.test_{name}'
    for name in (
        'numa_servers',
        'numa_live_migration',
        'rt_servers',
        'power_manage',
        'amd_sev',
    )
]
# Python itself exits with 1 or 2 when it cannot start, import or load.
RAN_AND_FAILED = 10


def prepare(stock):
    case = base.ServersTestBase
    setup_services, start_service = case._setup_services, case.start_service
    drivers = set()

    def set_up(self):
        # Nova's fixture formats every debug line, only to throw it away.
        logging.getLogger().setLevel(logging.INFO)
        threads.prepare(self)
        cloud.use_wheel_paste_config(self)
        setup_services(self)

    def start_ours(self, name, *args, **kwargs):
        options = cloud.nova.conf.CONF.filter_scheduler
        if name == 'scheduler':
            self.flags(
                available_filters=[*options.available_filters, cloud.FILTER],
                weight_classes=[*options.weight_classes, cloud.WEIGHER],
                enabled_filters=[
                    each.replace('NUMATopology', 'EpycTopology')
                    for each in options.enabled_filters
                ],
                group='filter_scheduler',
            )
        self.flags(compute_driver=machine.EPYC_DRIVER)
        service = start_service(self, name, *args, **kwargs)
        if name == 'compute':
            drivers.add(type(service.driver).__name__)
        return service

    case._setup_services = set_up
    if not stock:
        case.start_service = start_ours
    return drivers


def excuse(test_id):
    """Rerun a test on stock Nova. Return whether it fails, and the output."""
    again = subprocess.run(
        [sys.executable, '-m', 'tests.upstream', '--stock', test_id],
        capture_output=True,
        text=True,
    )
    return again.returncode == RAN_AND_FAILED, again.stderr


def main(arguments):
    stock = arguments[:1] == ['--stock']
    drivers = prepare(stock)
    loader = unittest.TestLoader()
    suite = loader.loadTestsFromNames(arguments[stock:] or MODULES)
    if loader.errors:
        sys.exit('\n'.join(loader.errors))
    result = testtools.TestResult()
    suite.run(result)
    if stock:
        return 0 if result.wasSuccessful() else RAN_AND_FAILED
    if drivers != {'EpycDriver'}:
        sys.exit(f'The tests ran on {drivers}, not on our driver alone.')

    ours = excused = 0
    for test, details in result.errors + result.failures:
        fails_on_stock, output = excuse(test.id())
        if fails_on_stock:
            excused += 1
            print(f'Fails on stock Nova too: {test.id()}')
        else:
            ours += 1
            print(f'FAILED: {test.id()}\n{details[-5000:]}')
            print(f'On stock Nova: {output[-2000:] or "it does not fail"}')
    skipped = excused + sum(map(len, result.skip_reasons.values()))
    passed = result.testsRun - ours - skipped
    print(f'upstream: {passed} passed, {ours} failed, {skipped} skipped')
    return 1 if ours or not passed else 0


if __name__ == '__main__':
    sys.exit(main(sys.argv[1:]))
