# SPDX-License-Identifier: Apache-2.0
"""The plugin's options in tempest.conf."""

from oslo_config import cfg

AVAILABLE = cfg.BoolOpt(
    'nova_epyc',
    default=True,
    help='Whether nova-epyc is installed in the cloud.',
)

GROUP = cfg.OptGroup('epyc', title='nova-epyc options')

OPTIONS = [
    cfg.BoolOpt(
        'require_pinning',
        default=False,
        help='Fail, rather than skip the tests of servers, if no compute host '
        'offers L3 pinning. Describing a host in "hosts" does the same.',
    ),
    cfg.MultiStrOpt(
        'hosts',
        default=[],
        help="A compute host's CPUs, which no API shows: its hypervisor "
        'hostname, its cpu_dedicated_set, and the CPUs of each of its L3 '
        'domains, separated by spaces, as in "cmp1 4-11 0-3 4-7 8-11". Give '
        'the option once for each host. The name "default" stands for every '
        'host that is not named. Without it, the tests that check L3 domains '
        'are skipped.',
    ),
]
