# SPDX-License-Identifier: Apache-2.0
"""Run tempest against the lab's cloud, as a gate job does."""

from collections.abc import Iterable, Mapping
import pathlib
import re
import tempfile

from lab import cloud
from lab import config
from lab import cpulist
from lab import errors
from lab import layout
from lab import machines
from lab import processes
from lab import promises

PLUGIN = '^nova_epyc_tempest'
LOG = layout.LOGS / 'tempest-run.log'


def describe(name: str, machine: machines.Machine) -> str:
    """Return a line of ``[epyc] hosts`` that describes a machine."""
    l3s = {frozenset(machine.sharing('l3', [cpu])) for cpu in machine.cpus}
    groups = promises.format_groups(l3s)
    return f'{name} {cpulist.unparse(machine.dedicated)} {groups}'


def run(regex: str, epyc: Mapping[str, object]) -> dict[str, str]:
    """Run tests with these ``[epyc]`` options; return each one's outcome.

    An outcome is ``ok``, ``SKIPPED`` or ``FAILED``.
    """
    image = cloud.openstack_json('image', 'show', cloud.BLANK_IMAGE)['id']
    with (
        cloud.workspace() as space,
        tempfile.TemporaryDirectory(dir=layout.RUN) as directory,
    ):
        name = space.flavor('tempest', 1, {})
        flavor = cloud.openstack_json('flavor', 'show', name)['id']
        conf = pathlib.Path(directory, 'tempest.conf')
        config.write(conf, {**_conf(image, flavor, directory), 'epyc': epyc})
        result = processes.attempt(
            [
                *('env', f'--chdir={directory}', 'tempest', 'run', '--serial'),
                *(f'--config-file={conf}', f'--regex={regex}'),
            ]
        )
    with LOG.open('a') as log:
        log.write(result.stdout + result.stderr)
    outcomes = {}
    for test, outcome, reason in re.findall(
        r'^\{0\} (?:\S+\.)?(\w+) .*?\.\.\. (\w+)(.*)', result.stdout, re.M
    ):
        processes.say(f'{test} {outcome}{reason}')
        outcomes[test] = outcome
    errors.require(
        outcomes
        and bool(result.returncode) == ('FAILED' in outcomes.values()),
        f'tempest exited with {result.returncode}; see {LOG}',
    )
    return outcomes


def require_passed(
    outcomes: Mapping[str, str], skipped: Iterable[str] = ()
) -> None:
    """Check that just these tests were skipped, and that the rest passed."""
    errors.require_equal(
        f'tests that did not pass (see {LOG})',
        {test: result for test, result in outcomes.items() if result != 'ok'},
        dict.fromkeys(skipped, 'SKIPPED'),
    )


def _conf(image: str, flavor: str, directory: str) -> config.Config:
    return {
        'DEFAULT': {'log_file': layout.LOGS / 'tempest.log'},
        'oslo_concurrency': {'lock_path': directory},
        'identity': {
            'uri_v3': layout.endpoint('identity'),
            'region': layout.REGION,
            'v3_endpoint_type': 'public',
        },
        'auth': {
            'admin_username': 'admin',
            'admin_password': layout.PASSWORD,
            'admin_project_name': 'admin',
            'admin_domain_name': 'Default',
        },
        'service_available': dict.fromkeys(
            ('cinder', 'horizon', 'neutron', 'swift'), False
        ),
        'compute': {
            'image_ref': image,
            'flavor_ref': flavor,
            'max_microversion': 'latest',
        },
        'placement': {'max_microversion': 'latest'},
        'compute-feature-enabled': {'resize': True},
    }
