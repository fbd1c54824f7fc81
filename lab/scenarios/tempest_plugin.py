# SPDX-License-Identifier: Apache-2.0
"""The tempest plugin passes on EPYC hosts, with nothing skipped."""

from lab import machines
from lab import promises
from lab import tempest_runs


def run() -> None:
    """Run the plugin, and check that it leaves nothing on the hosts."""
    hosts = [tempest_runs.describe(*each) for each in machines.ALL.items()]
    outcomes = tempest_runs.run(tempest_runs.PLUGIN, {'hosts': hosts})
    tempest_runs.require_passed(outcomes)
    for machine in machines.ALL.values():
        promises.check_host(machine)
