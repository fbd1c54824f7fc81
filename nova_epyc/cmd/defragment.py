# SPDX-License-Identifier: Apache-2.0
"""``nova-epyc defragment``."""

import argparse
import dataclasses
import logging

from nova_epyc import errors
from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.cmd import flavors
from nova_epyc.cmd import moving
from nova_epyc.core import words
from nova_epyc.toolkit.cloud import admission
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.moving import defragment
from nova_epyc.toolkit.moving import goals
from nova_epyc.toolkit.moving.planned import PlannedCloud

LOG = logging.getLogger(__name__)


class Defragment(moving.PlanCommand):
    """Plan moves that win whole CCDs back, and with --apply make them."""

    EPILOG = (
        'The exit status is 1 if there would not be room for --count of '
        '--flavor, or if --apply has to stop.'
    )

    #: The cloud's figures before the first move of this run.
    _before: defragment.Figures | None = None

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            '--flavor', help=f'make room for it: {flavors.CLOUD_HELP}'
        )
        parser.add_argument(
            '--count',
            type=base.number(1),
            metavar='N',
            help='how many of the flavor must fit, counting those that fit '
            'now (default: 1)',
        )
        flavors.add_image(parser)
        parser.add_argument(
            '--max-moves',
            type=base.number(0),
            metavar='N',
            help=f'the budget (default: {defragment.PERCENT_MOVED}%% of the '
            f'guests, or no limit with --flavor)',
        )
        arguments.add_repeated(
            parser,
            '--within',
            'only these hosts give or take guests',
            metavar='HOST_OR_AGGREGATE',
        )
        super().add_arguments(parser)

    def make_plan(
        self, args: argparse.Namespace, given: moving.PlanInput
    ) -> moving.PlanResult:
        cloud, avoided = _within(args, given.cloud), given.avoided
        goal = dataclasses.replace(
            _goal(args, cloud, given.moved),
            excluded=given.excluded,
            failed=given.failed,
        )
        proposal = defragment.plan(cloud, goal, avoided)
        steps, before, after = proposal
        self._before = self._before or before
        if steps and not cloud.knows_locks:
            LOG.warning(
                'This old snapshot has no locks and no soft server groups, so '
                'the plan ignores them; take a new one'
            )
        involved = [step.guest.flavor for step in steps]
        clouds.warn_of_unfollowed_checks(
            cloud,
            [*involved, goal.new_guest.flavor] if goal.new_guest else involved,
            [flavors.image(args), *(step.guest.image for step in steps)],
        )
        lines = [_compare(cloud, goal, before, after), '']
        if goal.new_guest or _has_figures(cloud):
            lines.append(_verdict(goal, proposal))
        if stock := _stock_hosts(cloud):
            lines.append(
                f'The figures on caches leave out '
                f'{words.count(stock, "host")} on the stock driver. '
                f'`nova-epyc assess` says what moves would win there.'
            )
        lines += moving.memory_to_copy(steps)
        if better := defragment.if_packing(cloud, goal, avoided, proposal):
            hosts, other = better
            lines.append(
                f'A plain pinned guest is sent only to a host with [epyc] '
                f'pack_unmarked_guests. With that option on '
                f'{moving.listed(hosts)}, '
                f'{words.count(len(other.steps), "move")} would give '
                f'{_result(goal, other.after)}.'
            )
        complete = not goal.new_guest or goal.is_met(after.room)
        return moving.PlanResult(steps, '\n'.join(lines), complete)

    def outcome(
        self, args: argparse.Namespace, cloud: inventory.CloudSnapshot
    ) -> tuple[str, bool]:
        cloud = _within(args, cloud)
        goal = _goal(args, cloud, 0)
        now = defragment.figures(PlannedCloud.of(cloud.hosts), goal)
        text = _compare(cloud, goal, self._before or now, now)
        return text, not goal.new_guest or goal.is_met(now.room)


def _within(
    args: argparse.Namespace, cloud: inventory.CloudSnapshot
) -> inventory.CloudSnapshot:
    """Return a cloud with only the hosts of ``--within``, if it is given."""
    if not args.within:
        return cloud
    chosen = {h.name for name in args.within for h in cloud.hosts_in(name)}
    hosts = [host for host in cloud.hosts if host.name in chosen]
    return dataclasses.replace(cloud, hosts=hosts)


def _goal(
    args: argparse.Namespace, cloud: inventory.CloudSnapshot, moved: int
) -> goals.Goal:
    new_guest = None
    budget: int | None = defragment.default_budget(cloud)
    if args.flavor is not None:
        flavor, image = flavors.find(args.flavor, cloud), flavors.image(args)
        new_guest = admission.NewGuest(flavor, flavor.request(image))
        budget = None
    elif args.count or args.image_property:
        raise errors.InputError('--count and --image-property need --flavor')
    if args.max_moves is not None:
        budget = args.max_moves
    left = None if budget is None else max(budget - moved, 0)
    return goals.Goal(
        left,
        new_guest,
        args.count or 1,
        args.allow_cold,
        parallel=args.parallel,
    )


def _stock_hosts(cloud: inventory.CloudSnapshot) -> int:
    """Count the hosts that have dedicated CPUs and run the stock driver."""
    return sum(
        bool(host.map_text is None and host.ledger.dedicated)
        for host in cloud.hosts
    )


def _has_figures(cloud: inventory.CloudSnapshot) -> bool:
    return not _stock_hosts(cloud) or any(h.map_text for h in cloud.hosts)


def _compare(
    cloud: inventory.CloudSnapshot,
    goal: goals.Goal,
    before: defragment.Figures,
    after: defragment.Figures,
) -> str:
    rows: list[list[object]] = [
        ['', 'before', 'after'],
        ['free CCDs', before.free_ccds, after.free_ccds],
        ['free CCXs', before.free_ccxs, after.free_ccxs],
        ['stranded CPUs', before.stranded, after.stranded],
        [f'aligned guests, of {after.pinned}', before.aligned, after.aligned],
    ]
    if not _has_figures(cloud):
        rows[-1][0] = 'aligned guests'
        rows[1:] = [[row[0], base.UNKNOWN, base.UNKNOWN] for row in rows[1:]]
    if goal.new_guest:
        rows.append(
            [f'room for {goal.new_guest.flavor.name}', before.room, after.room]
        )
    return base.columns(rows)


def _result(goal: goals.Goal, after: defragment.Figures) -> str:
    if goal.new_guest:
        return f'room for {after.room} of {goal.new_guest.flavor.name}'
    return (
        f'{words.count(after.room, "free CCD")} and '
        f'{words.count(after.aligned, "aligned guest")}'
    )


def _verdict(goal: goals.Goal, proposal: defragment.Proposal) -> str:
    result = _result(goal, proposal.after)
    said = f'The cloud has {result}.'
    if proposal.steps:
        said = (
            f'{words.count(len(proposal.steps), "move")} would give {result}.'
        )
    if goal.is_met(proposal.after.room):
        return said
    if goal.new_guest:
        said += f' No plan was found for {goal.count}.'
    if goal.budget is not None:
        budget = words.count(goal.budget, 'move')
        said += f' The budget is {budget}; --max-moves sets it.'
    return said
