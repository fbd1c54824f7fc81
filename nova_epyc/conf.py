# SPDX-License-Identifier: Apache-2.0
"""The ``[epyc]`` options of nova.conf."""

from oslo_config import cfg

GROUP = cfg.OptGroup('epyc', title='L3-aware placement on AMD EPYC')

OPTS: list[cfg.Opt] = [
    cfg.IntOpt(
        'ccx_per_ccd',
        min=1,
        help='How many neighbouring L3 domains of a socket make one CCD. '
        "When unset, the CCDs come from the kernel's die ids, else from the "
        'CPU generation, else each L3 domain counts as one. Read by '
        'nova-compute.',
    ),
    cfg.IntOpt(
        'max_die_cores',
        min=1,
        help='The most host cores that a guest die may take. A running guest '
        'can live-migrate only to a host whose L3 domains hold its dies '
        'whole, so set this to the smallest L3 domain of a mixed fleet: at '
        '4, a guest born on Milan can move to Rome. A guest adopts a new '
        'value when it is next started. Read by nova-compute.',
    ),
    cfg.BoolOpt(
        'pack_unmarked_guests',
        default=False,
        help='Give pinned guests without hw:l3_pinning best-fit CPUs inside '
        'the NUMA nodes that Nova chose, so that they break fewer L3 '
        'domains. They get no fence and no change to their CPU topology. '
        'Read by nova-compute.',
    ),
    cfg.StrOpt(
        'l3_affinity',
        default='flavor',
        choices=[
            ('flavor', 'Guests whose flavor has hw:l3_affinity=true.'),
            ('all', 'All guests, except those with hw:l3_affinity=false.'),
            ('off', 'No guest, whatever its flavor says.'),
        ],
        help='Whose floating vCPUs are kept in a few L3 domains. After a '
        'restart of nova-compute, guests that are already running get a home '
        'or get all their CPUs back, with no reboot. Read by nova-compute.',
    ),
    cfg.BoolOpt(
        'avoid_races',
        default=True,
        help='Count the guests that are on their way to a host before '
        'sending it another pinned guest, and choose the emptiest hosts as '
        'alternates. When false, the scheduler makes fewer requests to '
        'Placement and the databases, but requests that arrive together can '
        'compete for the same CPUs: builds are rescheduled, and evacuations '
        'and unshelves fail. Read by nova-scheduler.',
    ),
    cfg.FloatOpt(
        'weight_multiplier',
        default=10000.0,
        help="The multiplier of EpycWeigher. The default outweighs Nova's "
        'spreading weighers, and is outweighed by its build failure and '
        'cross-cell weighers. A negative value spreads guests over hosts, '
        'and 0 turns the weigher off. The aggregate metadata key '
        'epyc_weight_multiplier overrides it. Read by nova-scheduler.',
    ),
]

CONF = cfg.CONF
CONF.register_opts(OPTS, group=GROUP)


def list_opts() -> list[tuple[cfg.OptGroup, list[cfg.Opt]]]:
    """Return the options, for oslo-config-generator."""
    return [(GROUP, OPTS)]
