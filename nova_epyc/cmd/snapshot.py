# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc snapshot``."""

import argparse
import logging

from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.toolkit.cloud import snapshot

LOG = logging.getLogger(__name__)


class Snapshot(base.Command):
    """Save the cloud's hosts, guests and flavors as a JSON file."""

    EPILOG = (
        'It only reads, and the file holds no secrets. The exit status is 1 '
        'if a cell did not answer.'
    )

    def get_parser(self, prog_name: str) -> argparse.ArgumentParser:
        parser = super().get_parser(prog_name)
        parser.add_argument(
            'file',
            nargs='?',
            default='-',
            metavar='FILE',
            help='where to write it (default: standard output)',
        )
        parser.add_argument(
            '--names',
            action='store_true',
            help='keep the names of servers and, with credentials, of '
            'projects',
        )
        clouds.add_credentials(parser)
        clouds.add_config(parser)
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> int:
        cloud = clouds.read_live(self, parsed_args)
        if parsed_args.names:
            cloud = clouds.with_project_names(cloud, parsed_args)
            if not cloud.project_names:
                LOG.warning(
                    'The snapshot has no project names, which need an '
                    "administrator's --os-cloud or OS_* variables"
                )
        else:
            cloud = snapshot.without_names(cloud)
        text = snapshot.dumps(cloud)
        if parsed_args.file == '-':
            self.app.stdout.write(text)
        else:
            # It says which project runs where.
            base.write_file(parsed_args.file, text, 0o600)
        return int(bool(cloud.unreachable_cells))
