# SPDX-License-Identifier: Apache-2.0
"""The tempest plugin passes, with nothing skipped."""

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


def run() -> None:
    """Run the plugin through ``tempest run``, as a gate job does."""
    image = cloud.openstack_json('image', 'show', cloud.BLANK_IMAGE)['id']
    with (
        cloud.workspace() as space,
        tempfile.TemporaryDirectory(dir=layout.RUN) as directory,
    ):
        name = space.flavor('tempest', 1, {})
        flavor = cloud.openstack_json('flavor', 'show', name)['id']
        conf = pathlib.Path(directory, 'tempest.conf')
        config.write(conf, _tempest_conf(image, flavor, directory))
        result = processes.attempt(
            [
                *('env', f'--chdir={directory}', 'tempest', 'run', '--serial'),
                *(f'--config-file={conf}', '--regex=^nova_epyc_tempest'),
            ]
        )
    log = layout.LOGS / 'tempest-run.log'
    log.write_text(result.stdout + result.stderr)
    outcomes = re.findall(r'^\{0\} (.*) \.\.\. (.*)', result.stdout, re.M)
    for test, outcome in outcomes:
        processes.say(f'{test.rpartition("tests.")[2]} {outcome}')
    errors.require(
        result.returncode == 0
        and {outcome for _, outcome in outcomes} == {'ok'},
        f'tempest failed or skipped a test; see {log}',
    )
    for machine in machines.ALL.values():
        promises.check_host(machine)


def _describe(machine: machines.Machine) -> str:
    l3s = {frozenset(machine.sharing('l3', [cpu])) for cpu in machine.cpus}
    dedicated = cpulist.unparse(machine.dedicated)
    return f'{machine.name} {dedicated} {promises.show(l3s)}'


def _tempest_conf(image: str, flavor: str, directory: str) -> config.Config:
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
        'epyc': {'hosts': list(map(_describe, machines.ALL.values()))},
    }
