# SPDX-License-Identifier: Apache-2.0
"""Keeps a tenant's text from acting on a terminal or in a spreadsheet."""

import re

_FORMULA = re.compile(r'\s*[=+@-]')


def for_terminal(text: str, keep: str = '') -> str:
    r"""Return text with unprintable characters as escapes, such as ``\x1b``.

    :param keep: Unprintable characters to leave as they are.
    """
    if text.isprintable():
        return text
    return ''.join(
        c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text
    )


def for_spreadsheet(text: str) -> str:
    """Return a cell's text, after an apostrophe if it would be a formula."""
    return f"'{text}" if _FORMULA.match(text) else text
