# SPDX-License-Identifier: Apache-2.0
"""The configuration files of the OpenStack services."""

from collections.abc import Mapping
import pathlib

from lab import cpulist
from lab import layout
from lab import machines

#: An INI file's options by section. A list value repeats its option.
Config = dict[str, dict[str, object]]

_CREDENTIALS: dict[str, object] = {
    'auth_type': 'password',
    'auth_url': layout.endpoint('identity'),
    'username': 'admin',
    'password': layout.PASSWORD,
    'project_name': 'admin',
    'user_domain_id': 'default',
    'project_domain_id': 'default',
    'region_name': layout.REGION,
}
_AUTHTOKEN = {
    **_CREDENTIALS,
    'www_authenticate_uri': layout.endpoint('identity'),
}


def write(
    path: pathlib.Path, config: Mapping[str, Mapping[str, object]]
) -> None:
    """Write an INI file."""
    lines = []
    for section, options in config.items():
        lines.append(f'[{section}]')
        for key, value in options.items():
            values = value if isinstance(value, list) else [value]
            lines += [f'{key} = {each}' for each in values]
        lines.append('')
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('\n'.join(lines))


def database_url(name: str) -> str:
    """Return the SQLAlchemy URL of one database."""
    return f'mysql+pymysql://lab:{layout.PASSWORD}@127.0.0.1/{name}'


def keystone() -> Config:
    """Return keystone.conf."""
    return {
        'database': {'connection': database_url('keystone')},
        # bcrypt's minimum. Tempest makes users for each class of tests.
        'identity': {'password_hash_rounds': 4},
        'token': {'expiration': 86400},
        'cache': {'enabled': True, 'backend': 'dogpile.cache.memory'},
    }


def glance() -> Config:
    """Return glance-api.conf."""
    return {
        'DEFAULT': {'enabled_backends': 'files:file'},
        'database': {'connection': database_url('glance')},
        'keystone_authtoken': _AUTHTOKEN,
        'paste_deploy': {
            'flavor': 'keystone',
            'config_file': layout.VENV / 'etc/glance/glance-api-paste.ini',
        },
        'glance_store': {'default_backend': 'files'},
        'files': {'filesystem_store_datadir': layout.RUN / 'images'},
    }


def placement() -> Config:
    """Return placement.conf."""
    return {
        'placement_database': {'connection': database_url('placement')},
        'keystone_authtoken': _AUTHTOKEN,
    }


def _nova(state: pathlib.Path, **defaults: object) -> Config:
    """Return the options that every Nova service needs."""
    return {
        'DEFAULT': {
            'transport_url': 'rabbit://guest:guest@127.0.0.1:5672/',
            # One address for every host tells Nova, without ssh, that they
            # share their instances directory.
            'my_ip': '127.0.0.1',
            'state_path': state,
            # Emulated guests can starve the services for a long time.
            'rpc_response_timeout': 300,
            'service_down_time': 300,
            **defaults,
        },
        'oslo_concurrency': {'lock_path': state / 'locks'},
        'oslo_messaging_rabbit': {'heartbeat_timeout_threshold': 0},
        'placement': _CREDENTIALS,
        'neutron': _CREDENTIALS,
        'vnc': {'enabled': False},
    }


def nova_controller() -> Config:
    """Return nova.conf for the API, the conductor and the scheduler."""
    return {
        **_nova(layout.RUN / 'nova'),
        'api_database': {'connection': database_url('nova_api')},
        'database': {'connection': database_url('nova_cell1')},
        'keystone_authtoken': _AUTHTOKEN,
        'conductor': {'workers': 1},
        'scheduler': {'workers': 1},
        'quota': {'instances': -1, 'cores': -1, 'ram': -1},
        'filter_scheduler': {
            'available_filters': [
                'nova.scheduler.filters.all_filters',
                'nova_epyc.scheduler.filters.EpycTopologyFilter',
            ],
            'enabled_filters': 'ComputeFilter,ComputeCapabilitiesFilter,'
            'ImagePropertiesFilter,ServerGroupAntiAffinityFilter,'
            'ServerGroupAffinityFilter,EpycTopologyFilter',
            'weight_classes': 'nova.scheduler.weights.all_weighers,'
            'nova_epyc.scheduler.weights.EpycWeigher',
        },
    }


def nova_compute(machine: machines.Machine, state: pathlib.Path) -> Config:
    """Return nova.conf for one compute host."""
    helper = 'privsep-helper --config-file /etc/nova/nova.conf'
    sets = {'dedicated': machine.dedicated, 'shared': machine.shared}
    return {
        **_nova(
            state,
            host=machine.name,
            compute_driver='epyc.EpycDriver',
            instances_path=layout.INSTANCES,
            # The guests have no ACPI daemon to hear a polite shutdown.
            shutdown_timeout=0,
            # Scenarios wait for this periodic task; see ``Workspace.clear``.
            update_resources_interval=20,
            # By default a new process may wait a minute to begin those tasks.
            periodic_fuzzy_delay=0,
            # Guest disks are tiny, but their flavors must claim 1 GiB.
            initial_disk_allocation_ratio=100,
        ),
        'compute': {
            f'cpu_{kind}_set': cpulist.unparse(cpus)
            for kind, cpus in sets.items()
            if cpus
        },
        'epyc': {
            # The CPU family is this machine's own, so it cannot tell the CCDs.
            'ccx_per_ccd': machine.ccx_per_ccd,
            'l3_affinity': machine.l3_affinity,
            # Rome stays a control, on which Nova pins plain guests.
            'pack_unmarked_guests': machine is machines.MILAN,
        },
        'libvirt': {
            'virt_type': 'qemu',
            'cpu_mode': 'custom',
            'cpu_models': machine.guest_cpu_model,
            'live_migration_scheme': 'tcp',
            'live_migration_inbound_addr': machine.name,
        },
        'workarounds': {
            # An emulated CPU owes nothing to the real one.
            'skip_cpu_compare_at_startup': True,
            'skip_cpu_compare_on_dest': True,
        },
        'nova_sys_admin': {'helper_command': helper},
    }
