# SPDX-License-Identifier: Apache-2.0
"""Tempest's entry point."""

import pathlib

from oslo_config import cfg
from tempest.test_discover import plugins

from nova_epyc_tempest_plugin import config


class NovaEpycTempestPlugin(plugins.TempestPlugin):
    def load_tests(self) -> tuple[str, str]:
        package = pathlib.Path(__file__).resolve().parent
        return str(package / 'tests'), str(package.parent)

    def register_opts(self, conf: cfg.ConfigOpts) -> None:
        conf.register_opt(config.AVAILABLE, group='service_available')
        conf.register_group(config.GROUP)
        conf.register_opts(config.OPTIONS, group=config.GROUP)

    def get_opt_lists(self) -> list[tuple[str, list[cfg.Opt]]]:
        return [
            ('service_available', [config.AVAILABLE]),
            (config.GROUP.name, list(config.OPTIONS)),
        ]
