# SPDX-License-Identifier: Apache-2.0
"""What ``drain`` and ``defragment`` share: show, export or apply a plan."""

import abc
import argparse
from collections.abc import Collection, Mapping, Sequence
import contextlib
import logging
from typing import NamedTuple

from nova_epyc import errors
from nova_epyc.cmd import arguments
from nova_epyc.cmd import base
from nova_epyc.cmd import clouds
from nova_epyc.cmd import long_runs
from nova_epyc.cmd import move_rows
from nova_epyc.core import words
from nova_epyc.toolkit import escaping
from nova_epyc.toolkit import progress
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud import names
from nova_epyc.toolkit.moving import applier
from nova_epyc.toolkit.moving import compute_api
from nova_epyc.toolkit.moving import exports
from nova_epyc.toolkit.moving import failures
from nova_epyc.toolkit.moving import mover
from nova_epyc.toolkit.moving import run_state
from nova_epyc.toolkit.moving.planned import Step

LOG = logging.getLogger(__name__)

_EXPORTS = {'openstack': exports.script, 'watcher': exports.watcher_actions}


class PlanInput(NamedTuple):
    """A cloud, and what a plan for it must take into account."""

    cloud: inventory.CloudSnapshot
    #: The hosts that are to receive nothing.
    avoided: Collection[str]
    #: The ids of the guests that must stay.
    excluded: Collection[str]
    #: How many moves this run has made, and those that failed.
    moved: int
    failed: failures.FailureLog


class PlanResult(NamedTuple):
    """A command's plan, and its summary for the operator."""

    steps: Sequence[Step]
    summary: str
    #: Whether the steps do all that was asked.
    complete: bool


class _Options:
    """The hosts, servers and projects that the options name.

    They are looked up once, since a server may be deleted during a run.
    """

    def __init__(
        self, args: argparse.Namespace, cloud: inventory.CloudSnapshot
    ) -> None:
        self._avoided = host_names(cloud, args.avoid)
        self._servers = {names.server_id(cloud, each) for each in args.exclude}
        cloud = clouds.with_project_names(cloud, args)
        self.project_names = cloud.project_names
        self._projects = {
            names.project_id(cloud, each) for each in args.exclude_project
        }

    def for_snapshot(self, cloud: inventory.CloudSnapshot) -> PlanInput:
        excluded = self._servers.union(
            g.id for _, g in cloud.guests() if g.project in self._projects
        )
        return PlanInput(
            cloud, self._avoided, excluded, 0, failures.FailureLog()
        )

    def for_run(self, run: run_state.Run) -> PlanInput:
        given = self.for_snapshot(run.cloud.snapshot)
        # Another run's hosts neither take this run's guests nor give any.
        theirs = {
            guest.id
            for name in run.drained_by_others
            for guest in given.cloud.host(name).guests
        }
        return given._replace(
            avoided={*given.avoided, *run.drained_by_others},
            excluded={*given.excluded, *theirs},
            moved=run.moved,
            failed=run.failed,
        )


class PlanCommand(base.Lister):
    COLUMNS: Sequence[str] = move_rows.COLUMNS

    #: What ended a run, to be raised once its rows are printed.
    _ended_by: BaseException | None = None

    @abc.abstractmethod
    def make_plan(
        self, args: argparse.Namespace, given: PlanInput
    ) -> PlanResult: ...

    @abc.abstractmethod
    def outcome(
        self, args: argparse.Namespace, cloud: inventory.CloudSnapshot
    ) -> tuple[str, bool]:
        """Describe the cloud after ``--apply``; say if the goal is met."""

    def sources(
        self, args: argparse.Namespace, cloud: inventory.CloudSnapshot
    ) -> list[str]:
        """Return the hosts that the command must empty."""
        return []

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        for option, metavar, text in (
            ('--avoid', 'HOST', 'send no guest to this host'),
            ('--exclude', 'SERVER', 'do not move this server (name or id)'),
            (
                '--exclude-project',
                'PROJECT',
                "do not move this project's servers (name or id)",
            ),
        ):
            arguments.add_repeated(parser, option, text, metavar=metavar)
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
        group.add_argument(
            '--parallel',
            type=base.number(1, 100),
            default=1,
            metavar='N',
            help='make up to N moves at once, where they share no host '
            '(default: %(default)s)',
        )
        long_runs.add_arguments(group)
        group.add_argument(
            '--timeout',
            type=base.number(1),
            default=3600,
            metavar='SECONDS',
            help='stop if one move, or the wait for a busy guest, takes '
            'longer (default: %(default)s)',
        )
        clouds.add_arguments(parser)

    def run(self, parsed_args: argparse.Namespace) -> int:
        status = super().run(parsed_args)
        if self._ended_by:
            raise self._ended_by
        return status

    def report(self, args: argparse.Namespace) -> base.Report:
        if args.apply:
            return self._apply(args)
        if args.export and not self._prints_text(args):
            raise errors.InputError(
                '--export takes the place of -f, -c and --sort-column'
            )
        cloud = clouds.load(self, args)
        options = _Options(args, cloud)
        result = self.make_plan(args, options.for_snapshot(cloud))
        if args.export:
            return _export(args, result)
        project_names = options.project_names
        rows = [move_rows.of_step(s, project_names) for s in result.steps]
        text = _text(result, project_names)
        return base.Report(text, rows, int(not result.complete))

    def _prints_text(self, args: argparse.Namespace) -> bool:
        return args.formatter == self.formatter_default and not (
            args.columns or args.sort_columns
        )

    def _apply(self, args: argparse.Namespace) -> base.Report:
        if args.snapshot is not None:
            raise errors.InputError(
                '--apply checks the live cloud before and after each move, so '
                'it cannot use --snapshot; run it where nova-manage runs'
            )
        self.COLUMNS = (*move_rows.COLUMNS, 'result')
        if unknown := {*args.columns, *args.sort_columns} - set(self.COLUMNS):
            raise errors.InputError(f'there is no column {min(unknown)!r}')
        api = compute_api.ComputeApi(args.os_cloud, args.timeout)
        cloud = run_state.LiveCloud(
            lambda: clouds.read_live(self, args), clouds.read_hosts
        )
        run = run_state.Run(
            mover.Mover(api, args.timeout),
            cloud,
            progress.Progress(self.app.stderr),
            args.parallel,
            self.sources(args, cloud.snapshot),
        )
        options = _Options(args, cloud.snapshot)
        with contextlib.closing(run):
            text, complete = self._carry_out(args, run, options)
        rows = [
            move_rows.of_attempt(each, options.project_names)
            for each in run.attempts
        ]
        failed = sum(bool(a.outcome and not a.arrived) for a in run.attempts)
        text = (
            f'{words.count(run.moved, "move")} made, {failed} failed.\n{text}'
        )
        text = escaping.for_terminal(text, keep='\n')
        if not self._prints_text(args):
            run.progress.say(text)
        if rows:
            text = f'{move_rows.table(rows)}\n\n{text}'
        return base.Report(text, rows, int(not complete))

    def _carry_out(
        self, args: argparse.Namespace, run: run_state.Run, options: _Options
    ) -> tuple[str, bool]:
        """Make the moves. Say how the run ended, and if its goal is met."""

        def plan() -> list[Step]:
            run.progress.clear()
            result = self.make_plan(args, options.for_run(run))
            run.progress.say(f'{_text(result, options.project_names)}\n')
            return _allowed(args, result)

        def agrees(question: str) -> bool:
            stdin = self.app.stdin
            return args.yes or long_runs.ask(question, run.progress, stdin)

        try:
            with long_runs.signals_as_interrupts():
                applier.Applier(run, agrees).apply(plan)
            return self.outcome(args, run.cloud.snapshot)
        except errors.MoveError as error:
            return f'Stopped: {error}.', False
        except KeyboardInterrupt as interrupt:
            self._ended_by = interrupt
            run.progress.say(
                '\nNova goes on with a move that has begun. Run the command '
                'again to carry on.'
            )
            return 'Stopped: it was interrupted.', False
        except Exception as error:
            if not run.attempts:
                raise
            self._ended_by = error
            return f'Stopped: {error}.', False


def host_names(
    cloud: inventory.CloudSnapshot, given: Sequence[str]
) -> list[str]:
    return list(dict.fromkeys(cloud.host(name).name for name in given))


def listed(items: Sequence[str], most: int = 8) -> str:
    more = f' and {len(items) - most} more' if len(items) > most else ''
    return ', '.join(items[:most]) + more


def memory_to_copy(steps: Sequence[Step]) -> list[str]:
    """Return a line on the memory of a plan's live migrations, if any."""
    mib = sum(step.copied_mib for step in steps)
    return [f'Memory to copy: {move_rows.memory(mib)}.'] if mib else []


def _allowed(args: argparse.Namespace, result: PlanResult) -> list[Step]:
    """Return a plan's steps, without restarts unless they are allowed."""
    steps = [s for s in result.steps if args.allow_cold or not s.restarts]
    if left_out := len(result.steps) - len(steps):
        LOG.warning(
            'Leaving out %s; --allow-cold lets guests be restarted',
            words.count(left_out, 'cold move'),
        )
    return steps


def _export(args: argparse.Namespace, result: PlanResult) -> base.Report:
    steps = [step for step in _allowed(args, result) if step.destination]
    text = _EXPORTS[args.export](steps)
    LOG.warning('%s', result.summary)
    if args.export == 'watcher' and len(steps) > 1:
        LOG.warning('%s', exports.WATCHER_ORDER)
    complete = result.complete and len(steps) == len(result.steps)
    return base.Report(text, [], int(not complete))


def _text(result: PlanResult, project_names: Mapping[str, str]) -> str:
    if not result.steps:
        return result.summary
    rows = [move_rows.of_step(step, project_names) for step in result.steps]
    return f'{move_rows.table(rows)}\n\n{result.summary}'
