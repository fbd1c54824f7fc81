# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc simulate``."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
import logging

from nova_epyc import errors
from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.cmd import flavors
from nova_epyc.cmd import fleets
from nova_epyc.cmd import results_table
from nova_epyc.cmd import topologies
from nova_epyc.core.flavor import vocabulary
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import stock_hosts
from nova_epyc.toolkit.readers import sources
from nova_epyc.toolkit.simulation import fleet
from nova_epyc.toolkit.simulation import guest_defaults
from nova_epyc.toolkit.simulation import history
from nova_epyc.toolkit.simulation import replay
from nova_epyc.toolkit.simulation import schedulers
from nova_epyc.toolkit.simulation import sizing
from nova_epyc.toolkit.simulation import traces

LOG = logging.getLogger(__name__)

_SIZES = '2:25,4:30,8:25,16:15,32:5'
_GENERATOR = {'load': 85, 'requests': 1000, 'seed': 1}


class Simulate(base.Lister):
    """Replay arrivals and departures, and compare three placement rules."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group('the cloud')
        where = group.add_mutually_exclusive_group()
        where.add_argument(
            '--fleet',
            action='append',
            metavar='COUNT:SOURCE[,OPTION=VALUE...]',
            help=fleets.HELP,
        )
        where.add_argument(
            '--snapshot',
            metavar='FILE',
            help='a file from `nova-epyc snapshot`; its guests stay',
        )
        topologies.add_argument(group)
        group.add_argument(
            '--empty',
            action='store_true',
            help="start without the snapshot's guests",
        )
        group.add_argument(
            '--pack-unmarked',
            action='store_true',
            help='turn [epyc] pack_unmarked_guests on for every host',
        )
        fleets.add_options(parser)

        group = parser.add_argument_group('the guests')
        what = group.add_mutually_exclusive_group()
        what.add_argument(
            '--trace',
            metavar='FILE',
            help='a CSV file with a guest on each row; - is standard input',
        )
        what.add_argument(
            '--sizes',
            metavar='VCPUS:WEIGHT,...',
            help=f'generate guests of these sizes (default: {_SIZES})',
        )
        what.add_argument(
            '--flavor',
            action='append',
            metavar='[WEIGHT:]FLAVOR',
            help=f'generate guests of {flavors.CLOUD_HELP}; can be repeated',
        )
        group.add_argument(
            '--property',
            action='append',
            default=[],
            metavar='KEY=VALUE',
            help='an extra spec for guests that are given by size, unless a '
            'trace has them shared; can be repeated',
        )
        group.add_argument(
            '--mib-per-vcpu',
            type=base.number(1),
            default=guest_defaults.MIB_PER_VCPU,
            metavar='MIB',
            help='their memory (default: %(default)s)',
        )
        for name, kind, text in (
            ('load', base.number(1, 100), 'percent of the CPUs to fill'),
            ('requests', base.number(1), 'arrivals to count, once warmed up'),
            ('seed', base.number(0, 1 << 32), 'for the generator'),
        ):
            group.add_argument(
                f'--{name}',
                type=kind,
                metavar='N',
                help=f'{text} (default: {_GENERATOR[name]})',
            )

        parser.add_argument(
            '--policy',
            action='append',
            choices=list(schedulers.POLICIES),
            help='run this one alone; can be repeated',
        )
        parser.add_argument(
            '--by-flavor',
            action='store_true',
            help='add a row for each flavor',
        )
        parser.add_argument(
            '--max-refused',
            type=lambda text: base.decimal(0, 99)(text.removesuffix('%')),
            metavar='PERCENT',
            help='find the fewest hosts that refuse no more than this',
        )

    def report(self, args: argparse.Namespace) -> base.Report:
        cloud = None
        if args.snapshot is not None:
            names = fleets.option_names()
            _forbid(args, names, 'is for --fleet, not --snapshot')
            cloud = clouds.read_snapshot(args)
        elif args.empty or args.topology:
            option = '--empty' if args.empty else '--topology'
            raise errors.InputError(f'{option} is for --snapshot')

        assumed = guest_defaults.GuestDefaults(
            _properties(args), args.mib_per_vcpu
        )
        if args.trace is not None:
            _forbid(args, _GENERATOR, 'is for generated guests, not --trace')
            events = _history(args.trace, cloud, assumed)
            used, guesses = (
                traces.flavors_of(events),
                assumed.assumptions('row'),
            )
        else:
            mix = _mix(args, cloud, assumed)
            used, guesses = (
                [each for each, _ in mix],
                assumed.assumptions('size'),
            )
        requests = [flavor.request() for flavor in used]
        groups = [] if cloud else fleets.groups(args, requests)
        hosts = _hosts(args, cloud, groups)
        if args.trace is None:
            events = traces.at_load(hosts, mix, *_generator(args))
        clouds.warn_of_unfollowed_checks(
            cloud or inventory.CloudSnapshot(hosts), used
        )
        _warn_of_flavors_that_never_fit(hosts, used)

        results = [
            self._result(name, hosts, events, args.max_refused)
            for name in dict.fromkeys(args.policy or schedulers.POLICIES)
        ]
        table = results_table.ResultsTable(
            results,
            used if args.by_flavor else (),
            guesses,
            sized=args.max_refused is not None,
        )
        return base.Report(
            table.text(hosts, [group.describe() for group in groups]),
            table.rows(),
            status=int(not all(result.met for result in results)),
        )

    def _result(
        self,
        name: str,
        hosts: Sequence[inventory.ComputeNode],
        events: Sequence[traces.Event],
        max_refused: float | None,
    ) -> results_table.PolicyResult:
        policy = schedulers.POLICIES[name]

        def counted(items: Sequence[traces.Event]) -> Iterable[traces.Event]:
            return self.progress(items, f'events ({name})')

        if max_refused is not None:
            sizer = sizing.Sizer(hosts, events, max_refused, counted)
            if found := sizer.fewest(policy):
                return results_table.PolicyResult(name, *found)
        outcome = replay.Replay(hosts, policy).play(counted(events))
        return results_table.PolicyResult(
            name, hosts, outcome, met=max_refused is None
        )


def _forbid(args: argparse.Namespace, names: Iterable[str], why: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise errors.InputError(f'--{name.replace("_", "-")} {why}')


def _properties(args: argparse.Namespace) -> Mapping[str, str]:
    specs = {}
    for item in args.property:
        key, equals, value = (part.strip() for part in item.partition('='))
        if not equals or ':' not in key:
            raise errors.InputError(
                f'--property {item[:40]!r} is not an extra spec such as '
                f'hw:l3_pinning=ccx'
            )
        specs[key] = value
    return specs


def _generator(args: argparse.Namespace) -> list[int]:
    return [
        default if getattr(args, name) is None else getattr(args, name)
        for name, default in _GENERATOR.items()
    ]


def _mix(
    args: argparse.Namespace,
    cloud: inventory.CloudSnapshot | None,
    assumed: guest_defaults.GuestDefaults,
) -> traces.Mix:
    mix = []
    if args.flavor and args.property:
        raise errors.InputError('give the extra specs of a --flavor inside it')
    for weight, text in map(fleets.counted, args.flavor or ()):
        one = (
            flavors.find(text, cloud) if cloud else flavors.parse(text).flavor
        )
        mix.append((one, 1 if weight is None else weight))
    sizes = _SIZES if args.sizes is None else args.sizes
    for item in () if mix else sizes.split(','):
        with base.about('--sizes'):
            size, _, share = item.strip().partition(':')
            vcpus = vocabulary.integer('a size', 1).parse(size)
            weight = vocabulary.integer('a weight', 0).parse(share or '1')
        mix.append((assumed.flavor(str(vcpus), vcpus), weight))
    mix = [(flavor, weight) for flavor, weight in mix if weight]
    if not mix:
        raise errors.InputError('every weight is 0')
    return mix


def _history(
    path: str,
    cloud: inventory.CloudSnapshot | None,
    assumed: guest_defaults.GuestDefaults,
) -> list[traces.Event]:
    known = cloud.flavors if cloud else ()
    named = {key: each for each in known for key in (each.id, each.name)}
    with base.about(path):
        return history.read(sources.read_file(path), assumed, named.get)


def _hosts(
    args: argparse.Namespace,
    cloud: inventory.CloudSnapshot | None,
    groups: Sequence[fleets.HostGroup],
) -> list[inventory.ComputeNode]:
    built = fleet.of_groups((group.size, group.empty) for group in groups)
    every = cloud.hosts if cloud else built
    hosts = list(filter(fleet.usable, map(stock_hosts.as_adopted, every)))
    if not hosts:
        raise errors.InputError(
            'no host is up and has known L3 domains; for hosts on the stock '
            'driver give --topology, as `nova-epyc assess` explains'
        )
    if len(hosts) < len(every):
        LOG.warning(
            'Leaving out %d of %d hosts, which are unavailable or report no '
            'L3 domains',
            len(every) - len(hosts),
            len(every),
        )
        if cloud and (advice := topologies.advice(cloud)):
            LOG.warning('%s', '\n'.join(advice))
    if args.empty:
        hosts = list(map(fleet.emptied, hosts))
    if args.pack_unmarked:
        hosts = list(map(fleet.packing_unmarked, hosts))
    return hosts


def _warn_of_flavors_that_never_fit(
    hosts: Sequence[inventory.ComputeNode], used: Sequence[inventory.Flavor]
) -> None:
    """Warn of flavors that even an idle host would refuse."""
    idle = [host for host, _ in fleet.kinds(hosts)]
    for flavor in used:
        if refusal := fleet.nearest_refusal(idle, flavor):
            LOG.warning(
                'Flavor %s fits on no host, even an idle one. It %s',
                flavor.name,
                refusal.message,
            )
