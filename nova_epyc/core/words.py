# SPDX-License-Identifier: Apache-2.0
"""Helpers for the English of messages."""


def count(number: int, noun: str) -> str:
    """Return a number and its noun, such as ``1 move`` or ``2 moves``."""
    return f'{number} {noun}' if number == 1 else f'{number} {noun}s'
