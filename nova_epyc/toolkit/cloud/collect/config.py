# SPDX-License-Identifier: Apache-2.0
"""Sets Nova up as ``nova-manage`` does, but with no message bus."""

from collections.abc import Sequence

from nova import config
from nova import objects
import nova.conf
from oslo_config import cfg
import oslo_messaging

from nova_epyc import errors

CONF = nova.conf.CONF


def load(files: Sequence[str], directories: Sequence[str]) -> None:
    objects.register_all()
    # Inside a process that already runs Nova, its configuration stands.
    if getattr(CONF, 'project', None):
        return
    argv = [
        'nova-epyc',
        *(f'--config-file={path}' for path in files),
        *(f'--config-dir={path}' for path in directories),
    ]
    # A service waits minutes for a database that is down. A person will not.
    for group in 'database', 'api_database':
        CONF.set_override('max_retries', 1, group)
        CONF.set_override('retry_interval', 1, group)
    # Nova waits for Placement for ever, and tries once.
    CONF.set_default('timeout', 60, 'placement')
    for name in 'connect_retries', 'status_code_retries':
        CONF.set_default(name, 3, 'placement')
    try:
        config.parse_args(argv, init_rpc=False)
    except cfg.ConfigFileParseError as error:
        # Its message quotes the line, which may hold a password.
        raise errors.InputError(
            f'{error.config_file} is not a valid configuration file'
        ) from None
    except cfg.Error as error:
        raise errors.InputError(str(error)) from None
    # Cell mappings read transport_url, which only this registers.
    oslo_messaging.TransportURL.parse(CONF, 'fake:/')
    if not CONF.api_database.connection:
        raise errors.InputError(
            'nova.conf has no [api_database] connection: run this where '
            'nova-manage runs, or give --config-file or --snapshot'
        )
