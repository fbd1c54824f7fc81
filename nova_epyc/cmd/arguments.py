# SPDX-License-Identifier: Apache-2.0
"""Declares the options that several commands share."""

import argparse
from typing import Any

from nova_epyc.toolkit.advice.roles import Role

#: A parser, or a group of its options.
Parser = argparse._ActionsContainer


def add_repeated(
    parser: Parser,
    option: str,
    text: str,
    *,
    if_absent: str = '',
    **more: Any,
) -> None:
    """Add an option that can be repeated, and whose value is a list.

    :param if_absent: The default, as ``--help`` describes it.
    """
    default = f' (default: {if_absent})' if if_absent else ''
    parser.add_argument(
        option,
        action='append',
        default=[],
        help=f'{text}; can be repeated{default}',
        **more,
    )


def add_role(parser: Parser, text: str) -> None:
    parser.add_argument('--role', choices=list(map(str, Role)), help=text)


def add_taken(parser: Parser) -> None:
    parser.add_argument(
        '--taken',
        default='',
        metavar='CPUS',
        help='CPUs that another program uses, such as DPDK',
    )


def add_prometheus(parser: Parser) -> None:
    parser.add_argument(
        '--prometheus',
        metavar='FILE',
        help="also write metrics for node_exporter's textfile collector",
    )
