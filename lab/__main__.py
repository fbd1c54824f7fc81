# SPDX-License-Identifier: Apache-2.0
"""The lab's command line.

A command that needs the cloud runs twice: outside the sandbox, where it
creates, enters and destroys it, and then inside, where it does its work.
"""

import argparse
import os
import signal
import sys

from lab import errors
from lab import hosts
from lab import layout
from lab import machines
from lab import processes
from lab import sandbox
from lab import scenarios
from lab import startup


def _scenario_name(name: str) -> str:
    if name not in scenarios.ALL:
        known = ', '.join(scenarios.ALL)
        raise argparse.ArgumentTypeError(f'{name!r} is not one of {known}')
    return name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog='lab/lab.sh')
    commands = parser.add_subparsers(dest='action', required=True)
    for name, summary in (
        ('run', 'start the lab, run scenarios and stop it'),
        ('check', 'run scenarios in a lab that is up'),
    ):
        commands.add_parser(name, help=summary).add_argument(
            'scenarios',
            nargs='*',
            type=_scenario_name,
            help=f'any of {", ".join(scenarios.ALL)} (default: all)',
        )
    commands.add_parser('up', help='start the lab and leave it up')
    commands.add_parser('down', help='stop the lab')
    commands.add_parser('status', help='exit with 0 if the lab is up')
    execute = commands.add_parser('exec', help='run a command in the lab')
    execute.add_argument('--host', choices=machines.ALL)
    execute.add_argument('command', nargs=argparse.REMAINDER)
    return parser


def _run_in_sandbox(args: argparse.Namespace) -> int:
    if args.action == 'exec':
        prefix = (
            hosts.command_prefix(machines.ALL[args.host]) if args.host else []
        )
        command = [*prefix, 'env', f'--chdir={os.getcwd()}']
        words = args.command[args.command[:1] == ['--'] :]
        # Python ignores SIGPIPE, and the command would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(command[0], [*command, *(words or ['bash'])])
    errors.require(
        args.action not in ('down', 'status'), 'run this outside the lab'
    )
    if args.action in ('run', 'up'):
        errors.require(not layout.RUN.exists(), 'the lab is already up')
        startup.start()
    if args.action == 'up':
        return 0
    return 0 if scenarios.run(args.scenarios or list(scenarios.ALL)) else 1


def _run_on_machine(args: argparse.Namespace) -> int:
    if args.action == 'status':
        is_up = sandbox.find() is not None
        print('up' if is_up else 'down')
        return 0 if is_up else 1
    if args.action == 'down':
        sandbox.destroy()
        return 0
    again = [sys.executable, '-P', '-m', 'lab', *sys.argv[1:]]
    if args.action in ('check', 'exec'):
        # Ctrl-C is for the command inside, which the terminal also signals.
        signal.signal(signal.SIGINT, lambda *_: None)
        return sandbox.call(again)

    for signum in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, signal.default_int_handler)
    sandbox.create(outlive_caller=args.action == 'up')
    status = 1
    try:
        status = sandbox.call(again)
    finally:
        if status or args.action == 'run':
            sandbox.destroy()
            processes.say(f'the lab is down; its logs are in {layout.LOGS}')
    return status


def main() -> int:
    """Run one command, and return its exit status."""
    args = _parser().parse_args()
    try:
        if sandbox.is_inside():
            return _run_in_sandbox(args)
        return _run_on_machine(args)
    except errors.LabError as exc:
        print(f'lab: {exc}', file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == '__main__':
    sys.exit(main())
