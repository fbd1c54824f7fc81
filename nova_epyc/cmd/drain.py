# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc drain``."""

import argparse
import collections
from collections.abc import Sequence

from nova_epyc.cmd import clouds
from nova_epyc.cmd import moving
from nova_epyc.core import words
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import names
from nova_epyc.toolkit.moving import drain
from nova_epyc.toolkit.moving.planned import Method
from nova_epyc.toolkit.moving.planned import Step


class Drain(moving.PlanCommand):
    """Show where the guests of hosts could go, and with --apply move them."""

    EPILOG = (
        'The exit status is 1 if a guest has nowhere to go or, with --apply, '
        'is left behind.'
    )

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            'hosts', metavar='HOST', nargs='+', help='a compute host to empty'
        )
        parser.add_argument(
            '--allow-other-zones',
            action='store_true',
            help='if its own availability zone has no room, move a guest that '
            'asked for no zone to another',
        )
        super().add_arguments(parser)

    def sources(
        self, args: argparse.Namespace, cloud: inventory.CloudSnapshot
    ) -> list[str]:
        return moving.host_names(cloud, args.hosts)

    def make_plan(
        self, args: argparse.Namespace, given: moving.PlanInput
    ) -> moving.PlanResult:
        cloud, sources = given.cloud, self.sources(args, given.cloud)
        rules = drain.Rules(
            avoided=given.avoided,
            excluded=given.excluded,
            restarts=args.allow_cold or not (args.apply or args.export),
            other_zones=args.allow_other_zones,
            last_resort=args.apply,
            parallel=args.parallel,
            failed=given.failed,
        )
        steps = drain.plan(
            cloud, sources, rules, lambda each: self.progress(each, 'guests')
        )
        clouds.warn_of_unfollowed_checks(
            cloud,
            [step.guest.flavor for step in steps],
            [step.guest.image for step in steps],
        )
        if not steps:
            return moving.PlanResult([], _are_empty(sources), True)
        lines = [
            _methods(steps),
            *moving.memory_to_copy(steps),
            *_warnings(steps),
            *_alignment(cloud, steps),
        ]
        stuck = any(step.method is Method.NONE for step in steps)
        return moving.PlanResult(steps, '\n'.join(lines), not stuck)

    def outcome(
        self, args: argparse.Namespace, cloud: inventory.CloudSnapshot
    ) -> tuple[str, bool]:
        sources = self.sources(args, cloud)
        left = {
            names.server_title(guest)
            for name in sources
            for guest in cloud.host(name).guests
        }
        if not left:
            return _are_empty(sources), True
        return f'Left behind: {moving.listed(sorted(left))}.', False


def _methods(steps: Sequence[Step]) -> str:
    methods = collections.Counter(
        s.method for s in steps if not s.by_scheduler
    )
    said = (
        f'{methods[Method.LIVE]} can move live, {methods[Method.COLD]} only '
        f'cold, and {methods[Method.NONE]} not at all.'
    )
    if others := len(steps) - methods.total():
        said += f" Nova's scheduler is to find a host for {others}."
    return said


def _warnings(steps: Sequence[Step]) -> list[str]:
    """Return a line for each thing that the owners of guests may mind."""
    guests = collections.defaultdict(list)
    for step in steps:
        for warning in step.warnings:
            guests[warning].append(names.server_label(step.guest))
    return [
        f'Warning for {moving.listed(labels)}: {warning}.'
        for warning, labels in guests.items()
    ]


def _are_empty(hosts: Sequence[str]) -> str:
    verb = 'has' if len(hosts) == 1 else 'have'
    return f'{moving.listed(hosts)} {verb} no guests.'


def _alignment(
    cloud: inventory.CloudSnapshot, steps: Sequence[Step]
) -> list[str]:
    lines = []
    if losses := sum(bool(step.loss) for step in steps):
        lines.append(
            f'{words.count(losses, "guest")} may end up worse aligned.'
        )
    unknown = {
        s.destination for s in steps if s.claim and not s.claim.pins_known
    }
    if lacking := [
        host.name
        for host in cloud.hosts
        if host.name in unknown
        and host.host_map.offers_l3
        and not host.host_map.pack_unmarked
    ]:
        lines.append(
            f'To keep plain pinned guests together, set [epyc] '
            f'pack_unmarked_guests on {moving.listed(lacking)}.'
        )
    return lines
