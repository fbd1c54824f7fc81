# SPDX-License-Identifier: Apache-2.0
"""Start the database, the message queue and the OpenStack controllers."""

from concurrent import futures
import pathlib
import shlex
import shutil
import sys

import openstack
from openstack import utils
import requests

from lab import config
from lab import layout
from lab import processes

_DATABASES = (
    'keystone',
    'glance',
    'placement',
    'nova_api',
    'nova_cell0',
    'nova_cell1',
)


def start() -> None:
    """Start the services that Nova needs, and wait until they answer."""
    etc = pathlib.Path('/etc')
    config.write(etc / 'keystone/keystone.conf', config.keystone())
    config.write(etc / 'glance/glance-api.conf', config.glance())
    config.write(etc / 'placement/placement.conf', config.placement())
    config.write(etc / 'nova/nova.conf', config.nova_controller())
    shutil.copy(layout.VENV / 'etc/nova/api-paste.ini', etc / 'nova')
    _start_rabbitmq()
    _start_mariadb()
    _serve('network', 'network', 'lab.fakes.network')
    steps = (_start_keystone, _start_glance, _start_placement, _create_cells)
    with futures.ThreadPoolExecutor() as pool:
        for future in [pool.submit(step) for step in steps]:
            future.result()
    processes.wait_for_port('rabbitmq', 5672)


def start_nova() -> None:
    """Start Nova's controllers, and wait until its API answers."""
    processes.start('nova-conductor', ['nova-conductor'])
    processes.start('nova-scheduler', ['nova-scheduler'])
    _serve('nova-api', 'compute', 'nova.wsgi.osapi_compute')


def _start_rabbitmq() -> None:
    state = layout.RUN / 'rabbitmq'
    processes.start(
        'rabbitmq',
        [
            'env',
            f'RABBITMQ_MNESIA_BASE={state}',
            f'RABBITMQ_LOG_BASE={state}',
            f'RABBITMQ_CONFIG_FILE={state}/none.conf',
            f'RABBITMQ_ENABLED_PLUGINS_FILE={state}/plugins',
            'RABBITMQ_LOGS=-',
            # Erlang's schedulers spin when idle, on cores that guests need.
            'RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS='
            '+S 1 +sbwt none +sbwtdcpu none +sbwtdio none',
            # The command on PATH switches user, and to the system's files.
            '/usr/lib/rabbitmq/bin/rabbitmq-server',
        ],
    )


def _start_mariadb() -> None:
    options = [
        '--no-defaults',
        '--user=root',
        f'--datadir={layout.RUN}/mariadb',
    ]
    socket = f'--socket={layout.RUN}/mariadb.sock'
    processes.run(['mariadb-install-db', *options, '--skip-test-db'])
    processes.start(
        'mariadb',
        [
            *('mariadbd', *options, socket, '--bind-address=127.0.0.1'),
            *('--skip-name-resolve', '--character-set-server=utf8'),
        ],
    )
    processes.wait_for_port('mariadb', 3306)
    statements = [f'CREATE DATABASE {name};' for name in _DATABASES]
    statements.append(
        f"GRANT ALL ON *.* TO lab@127.0.0.1 IDENTIFIED BY '{layout.PASSWORD}';"
    )
    processes.run(['mariadb', '--no-defaults', socket], '\n'.join(statements))


def _serve(name: str, service_type: str, module: str) -> None:
    port = layout.PORTS[service_type]
    processes.start(
        name, [sys.executable, '-P', '-m', 'lab.wsgi', module, str(port)]
    )

    def answers() -> bool:
        try:
            requests.get(f'http://127.0.0.1:{port}/', timeout=10)
        except requests.RequestException:
            return False
        return True

    processes.wait_for(f'{name} to answer', answers, daemon=name)


def _manage(program: str, *lines: str) -> None:
    processes.run([sys.executable, '-P', '-m', 'lab.manage', program, *lines])


def _start_keystone() -> None:
    url = layout.endpoint('identity')
    _manage(
        'keystone-manage',
        'db_sync',
        'fernet_setup --keystone-user=root --keystone-group=root',
        f'bootstrap --bootstrap-password={layout.PASSWORD} '
        f'--bootstrap-region-id={layout.REGION} '
        f'--bootstrap-public-url={url} --bootstrap-internal-url={url}',
    )
    _serve('keystone', 'identity', 'keystone.wsgi.api')
    identity = utils.ensure_service_version(
        openstack.connect(cloud='envvars').identity, '3'
    )
    # The services log in as the admin, and some of their calls need this.
    identity.assign_project_role_to_user(
        identity.find_project('admin', ignore_missing=False),
        identity.find_user('admin', ignore_missing=False),
        identity.find_role('service', ignore_missing=False),
    )
    for service_type in layout.PORTS.keys() - {'identity'}:
        service = identity.create_service(name=service_type, type=service_type)
        for interface in ('public', 'internal'):
            identity.create_endpoint(
                service_id=service.id,
                interface=interface,
                region_id=layout.REGION,
                url=layout.endpoint(service_type),
            )


def _start_glance() -> None:
    metadefs = shlex.quote(str(layout.SOURCE / 'etc/metadefs'))
    _manage('glance-manage', 'db sync', f'db load_metadefs {metadefs}')
    _serve('glance', 'image', 'glance.wsgi.api')


def _start_placement() -> None:
    processes.run(['placement-manage', 'db', 'sync'])
    _serve('placement', 'placement', 'placement.wsgi.api')


def _create_cells() -> None:
    cell0 = f'--database_connection={config.database_url("nova_cell0")}'
    _manage(
        'nova-manage',
        'api_db sync',
        f'cell_v2 map_cell0 {cell0}',
        'cell_v2 create_cell --name=cell1',
        'db sync',
    )
