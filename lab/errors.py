# SPDX-License-Identifier: Apache-2.0
"""The failures that the lab reports without a traceback."""


class LabError(Exception):
    """A step could not be done, or a promise did not hold."""


def require(condition: object, message: str) -> None:
    """Fail with ``message`` unless ``condition`` is true."""
    if not condition:
        raise LabError(message)


def require_equal(what: str, found: object, expected: object) -> None:
    """Fail, showing both values, unless ``found`` equals ``expected``."""
    require(found == expected, f'{what}: found {found}, expected {expected}')
