# SPDX-License-Identifier: Apache-2.0
"""What ``drain`` and ``defragment`` share: show, export or apply a plan."""

import abc
import argparse
from collections.abc import Collection, Sequence
import logging
from typing import Any, NamedTuple

from nova_epyc import errors
from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.core import words
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.moving import applier
from nova_epyc.toolkit.moving import compute_api
from nova_epyc.toolkit.moving import exports
from nova_epyc.toolkit.moving import mover
from nova_epyc.toolkit.moving.planned import Method
from nova_epyc.toolkit.moving.planned import Step

LOG = logging.getLogger(__name__)

COLUMNS = (
    'guest',
    'flavor',
    'method',
    'destination',
    'alternatives',
    'reason',
    'source',
    'l3_domains_before',
    'l3_domains_after',
    'alignment_loss',
)
_EXPORTS = {'openstack': exports.script, 'watcher': exports.watcher_actions}


class PlanResult(NamedTuple):
    """A command's plan, and its summary for the operator."""

    steps: Sequence[Step]
    summary: str
    #: Whether the steps do all that was asked.
    complete: bool


class PlanCommand(base.Lister):
    COLUMNS: Sequence[str] = COLUMNS

    @abc.abstractmethod
    def make_plan(
        self,
        args: argparse.Namespace,
        cloud: inventory.CloudSnapshot,
        moved: int,
        excluded: Collection[str],
    ) -> PlanResult:
        """Plan the moves for a snapshot of the cloud.

        :param moved: How many moves this run has made.
        :param excluded: The ids of the guests that this run failed to move.
        """

    @abc.abstractmethod
    def outcome(
        self, args: argparse.Namespace, cloud: inventory.CloudSnapshot
    ) -> tuple[str, bool]:
        """Describe the cloud after ``--apply``; say if the goal is met."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        arguments.add_repeated(
            parser, '--avoid', 'send no guest to this host', metavar='HOST'
        )
        group = parser.add_argument_group('making the moves')
        either = group.add_mutually_exclusive_group()
        either.add_argument(
            '--apply', action='store_true', help='ask, then make the moves'
        )
        either.add_argument(
            '--export',
            choices=_EXPORTS,
            help='print the moves as a shell script of openstack commands, '
            "or as actions for Watcher's actuator strategy",
        )
        group.add_argument(
            '--allow-cold',
            action='store_true',
            help='restart guests that cannot move live',
        )
        group.add_argument('--yes', action='store_true', help='do not ask')
        group.add_argument(
            '--os-cloud',
            metavar='NAME',
            help='from clouds.yaml (default: the OS_* variables)',
        )
        group.add_argument(
            '--timeout',
            type=base.number(1),
            default=3600,
            metavar='SECONDS',
            help='stop if one move takes longer (default: %(default)s)',
        )
        clouds.add_arguments(parser)

    def report(self, args: argparse.Namespace) -> base.Report:
        if args.apply:
            return self._apply(args)
        if args.export and (
            args.formatter != self.formatter_default
            or args.columns
            or args.sort_columns
        ):
            raise errors.InputError(
                '--export takes the place of -f, -c and --sort-column'
            )
        result = self.make_plan(args, clouds.load(self, args), 0, ())
        if args.export:
            return _export(args, result)
        rows = [_row(step) for step in result.steps]
        return base.Report(_text(result), rows, int(not result.complete))

    def _apply(self, args: argparse.Namespace) -> base.Report:
        if args.snapshot is not None:
            raise errors.InputError(
                '--apply checks the live cloud before and after each move, so '
                'it cannot use --snapshot; run it where nova-manage runs'
            )
        if unknown := set(args.columns) - {*COLUMNS, 'result'}:
            raise errors.InputError(f'there is no column {min(unknown)!r}')
        run = applier.Applier(
            mover.Mover(compute_api.ComputeApi(args.os_cloud), args.timeout),
            lambda: clouds.read_live(self, args),
            self._say,
            lambda question: args.yes or self._agrees(question),
        )

        def plan(cloud: inventory.CloudSnapshot) -> list[Step]:
            result = self.make_plan(args, cloud, run.moved, run.failed)
            self._say(f'{_text(result)}\n')
            return _allowed(args, result)

        try:
            text, complete = self.outcome(args, run.run(plan))
        except errors.MoveError as error:
            text, complete = f'Stopped: {error}.', False
        except KeyboardInterrupt:
            self._say(
                '\nInterrupted. Nova goes on with a move that has begun. Run '
                'the command again to carry on.'
            )
            raise
        self.COLUMNS = (*COLUMNS, 'result')
        rows = [
            {**_row(step), 'result': failure or 'done'}
            for step, failure in run.attempts
        ]
        made = (
            f'{words.count(run.moved, "move")} made, {len(run.failed)} failed.'
        )
        if args.formatter != self.formatter_default:
            self._say(text)
        return base.Report(f'{made}\n{text}', rows, int(not complete))

    def _say(self, text: str) -> None:
        print(text, file=self.app.stderr, flush=True)

    def _agrees(self, question: str) -> bool:
        print(f'{question} [y/N] ', end='', file=self.app.stderr, flush=True)
        answer = self.app.stdin.readline()
        if not answer:
            self._say('\nThere is nobody to ask; --yes skips the question.')
        return answer.strip().lower() in ('y', 'yes')


def host_names(
    cloud: inventory.CloudSnapshot, given: Sequence[str]
) -> list[str]:
    return list(dict.fromkeys(cloud.host(name).name for name in given))


def listed(names: Sequence[str], most: int = 8) -> str:
    more = f' and {len(names) - most} more' if len(names) > most else ''
    return ', '.join(names[:most]) + more


def _allowed(args: argparse.Namespace, result: PlanResult) -> list[Step]:
    cold = [step for step in result.steps if step.method is Method.COLD]
    if cold and not args.allow_cold:
        LOG.warning(
            'Leaving out %s; --allow-cold lets guests be restarted',
            words.count(len(cold), 'cold move'),
        )
        return [step for step in result.steps if step.method is Method.LIVE]
    return [step for step in result.steps if step.destination]


def _export(args: argparse.Namespace, result: PlanResult) -> base.Report:
    steps = _allowed(args, result)
    text = _EXPORTS[args.export](steps)
    LOG.warning('%s', result.summary)
    if args.export == 'watcher' and len(steps) > 1:
        LOG.warning('%s', exports.WATCHER_ORDER)
    complete = result.complete and len(steps) == len(result.steps)
    return base.Report(text, [], int(not complete))


def _row(step: Step) -> dict[str, Any]:
    before = step.planned_guest.alignment
    after = step.claim and step.claim.alignment
    return {
        'guest': step.guest.id,
        'flavor': step.guest.flavor.name,
        'method': str(step.method),
        'destination': step.destination,
        'alternatives': list(step.alternatives),
        'reason': step.reason,
        'source': step.source,
        'l3_domains_before': before.l3_domains if before else None,
        'l3_domains_after': after.l3_domains if after else None,
        'alignment_loss': step.loss or '',
    }


def _text(result: PlanResult) -> str:
    if not result.steps:
        return result.summary
    keys = 'guest', 'flavor', 'method', 'source', 'destination'
    lines = [[*keys, 'L3 domains', 'note']]
    for row in map(_row, result.steps):
        spans = row['l3_domains_before']
        if spans and row['destination']:
            spans = f'{spans} -> {row["l3_domains_after"] or "?"}'
        notes = filter(None, (row['reason'], row['alignment_loss']))
        lines.append(
            [*(row[key] for key in keys), str(spans or '-'), '; '.join(notes)]
        )
    if not any(line[-1] for line in lines[1:]):
        lines = [line[:-1] for line in lines]
    return f'{base.columns(lines)}\n\n{result.summary}'
