# SPDX-License-Identifier: Apache-2.0
"""The entry point of ``nova-epyc``."""

from collections.abc import Sequence
import importlib
from importlib import metadata
import sys

from cliff import app
from cliff import commandmanager

#: Each command's class. Its module is imported only when it is needed, and
#: must not import Nova until the command runs.
COMMANDS = {
    'demo': 'nova_epyc.cmd.demo:Demo',
    'upgrade check': 'nova_epyc.cmd.upgrade:UpgradeCheck',
}


def main(argv: Sequence[str] | None = None) -> int:
    manager = commandmanager.CommandManager()
    for name, path in COMMANDS.items():
        module, _, cls = path.partition(':')
        manager.add_command(
            name, getattr(importlib.import_module(module), cls)
        )
    shell = app.App(
        description='L3-aware placement of Nova guests on AMD EPYC',
        version=metadata.version('nova-epyc'),
        command_manager=manager,
        deferred_help=True,
    )
    return shell.run(list(sys.argv[1:] if argv is None else argv) or ['-h'])
