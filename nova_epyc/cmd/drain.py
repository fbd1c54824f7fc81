# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc drain``."""

import argparse
import collections
from collections.abc import Collection, Sequence

from nova_epyc.cmd import clouds
from nova_epyc.cmd import moving
from nova_epyc.core import words
from nova_epyc.toolkit.cloud import inventory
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
        super().add_arguments(parser)

    def make_plan(
        self,
        args: argparse.Namespace,
        cloud: inventory.CloudSnapshot,
        moved: int,
        excluded: Collection[str],
    ) -> moving.PlanResult:
        sources = moving.host_names(cloud, args.hosts)
        steps = drain.plan(
            cloud,
            sources,
            moving.host_names(cloud, args.avoid),
            cold=args.allow_cold or not (args.apply or args.export),
            excluded=excluded,
            progress=lambda guests: self.progress(guests, 'guests'),
        )
        clouds.warn_of_unfollowed_checks(
            cloud, [step.guest.flavor for step in steps]
        )
        if not steps:
            return moving.PlanResult([], _are_empty(sources), True)
        methods = collections.Counter(step.method for step in steps)
        stuck = methods[Method.NONE]
        summary = (
            f'{methods[Method.LIVE]} can move live, {methods[Method.COLD]} '
            f'only cold, and {stuck} not at all.'
        )
        lines = [summary, *_alignment(cloud, steps)]
        return moving.PlanResult(steps, '\n'.join(lines), not stuck)

    def outcome(
        self, args: argparse.Namespace, cloud: inventory.CloudSnapshot
    ) -> tuple[str, bool]:
        sources = moving.host_names(cloud, args.hosts)
        left = {g.id for name in sources for g in cloud.host(name).guests}
        if not left:
            return _are_empty(sources), True
        return f'Left behind: {moving.listed(sorted(left))}.', False


def _are_empty(names: Sequence[str]) -> str:
    verb = 'has' if len(names) == 1 else 'have'
    return f'{moving.listed(names)} {verb} no guests.'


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
