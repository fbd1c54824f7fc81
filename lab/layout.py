# SPDX-License-Identifier: Apache-2.0
"""Where the lab keeps its files, and where its services listen."""

import os
import pathlib
import sys

LAB = pathlib.Path(__file__).resolve().parent
SOURCE = LAB.parent
VENV = pathlib.Path(sys.prefix)

#: The lab's directory, which is kept from one run to the next.
ROOT = pathlib.Path(os.environ.get('NOVA_EPYC_LAB_DIR', VENV.parent))
#: The directory of the guests' kernel, and of files that replace /usr's.
STACK = ROOT / 'stacks' / os.environ['NOVA_EPYC_LAB_STACK']
KERNEL = STACK / 'vmlinuz'
SANDBOX_RECORD = ROOT / 'sandbox.json'
#: The directory of logs, which is emptied when the lab starts.
LOGS = ROOT / 'logs'

#: The variable that names a directory of domain XML saved by the tests.
XML_DIR = 'NOVA_EPYC_XML_DIR'

#: A tmpfs that exists only inside the sandbox, and goes with it.
RUN = pathlib.Path('/run/lab')
INSTANCES = RUN / 'instances'

#: Every password. The services listen only in a private network namespace.
PASSWORD = 'lab'
REGION = 'RegionOne'

PORTS = {
    'identity': 5000,
    'image': 9292,
    'placement': 8778,
    'compute': 8774,
    'network': 9696,
}
_PATHS = {'identity': '/v3', 'compute': '/v2.1'}


def endpoint(service_type: str) -> str:
    """Return the catalog URL of a service."""
    path = _PATHS.get(service_type, '')
    return f'http://127.0.0.1:{PORTS[service_type]}{path}'
