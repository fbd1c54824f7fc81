# SPDX-License-Identifier: Apache-2.0
"""Takes nova-epyc's patches out of Nova until a test ends.

A real service keeps its patches until it exits. Tests share one process, so a
stock cloud would otherwise run with whatever an earlier test installed.
"""

from collections.abc import Iterator
import contextlib
import sys
import types
from typing import Any
from unittest import mock

# Importing this controller loads the validators, which patch the API. That
# must happen before the patches are removed, not after.
import nova.api.openstack.compute.flavors_extraspecs  # noqa: F401
from nova.api.validation.extra_specs import validators
from nova.scheduler import request_filter

_MARK = '_nova_epyc_wrappers'


def remove(case: Any, *, keep_api: bool = False) -> None:
    """Remove our wrappers, request filters and validators from Nova.

    :param case: The test case. Its clean-up puts them back.
    :param keep_api: Whether to leave what nova-api installs.
    """
    remover = _Remover(keep_api)
    case.addCleanup(remover.undo.close)
    for owner in _modules_and_classes():
        remover.unwrap_attributes(owner)
    remover.replace(
        request_filter,
        'ALL_REQUEST_FILTERS',
        [f for f in request_filter.ALL_REQUEST_FILTERS if not remover.owns(f)],
    )
    remover.replace(
        validators,
        'VALIDATORS',
        {
            name: validator
            for name, validator in validators.VALIDATORS.items()
            if not remover.owns(type(validator))
        },
    )


def _modules_and_classes() -> Iterator[Any]:
    """Yield each loaded module of Nova, and each class that it defines."""
    for name, module in list(sys.modules.items()):
        if name.startswith('nova.') and not name.startswith('nova.tests.'):
            yield module
            for value in list(vars(module).values()):
                if isinstance(value, type) and value.__module__ == name:
                    yield value


class _Remover:
    def __init__(self, keep_api: bool) -> None:
        self.undo = contextlib.ExitStack()
        self._keep_api = keep_api
        self._searched: set[types.FunctionType] = set()

    def owns(self, code: Any) -> bool:
        """Tell whether a function or class is ours, and is to be removed."""
        package, _, module = code.__module__.partition('.')
        kept = self._keep_api and module.startswith('api.')
        return package == 'nova_epyc' and not kept

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self.undo.enter_context(mock.patch.object(owner, name, value))

    def unwrap_attributes(self, owner: Any) -> None:
        for name, value in list(vars(owner).items()):
            static = type(value) is staticmethod
            function = value.__func__ if static else value
            if (bare := self._unwrapped(function)) is not function:
                self.replace(
                    owner, name, staticmethod(bare) if static else bare
                )

    def _unwrapped(self, function: Any) -> Any:
        """Return what a function was before we wrapped it."""
        if type(function) is not types.FunctionType:
            return function
        marks = getattr(function, _MARK, ())
        inner = getattr(function, '__wrapped__', None)
        # functools.wraps copies the marks, so only our wrapper adds to them.
        added = marks[len(getattr(inner, _MARK, ())) :]
        if added and self.owns(added[0]):
            return self._unwrapped(inner)
        self._unwrap_closure(function)
        return function

    def _unwrap_closure(self, function: types.FunctionType) -> None:
        """Remove the wrappers that lie under another one, such as a spy."""
        if not function.__closure__ or function in self._searched:
            return
        self._searched.add(function)
        for cell in function.__closure__:
            if cell == types.CellType():
                continue
            held = cell.cell_contents
            if (bare := self._unwrapped(held)) is not held:
                cell.cell_contents = bare
                self.undo.callback(setattr, cell, 'cell_contents', held)
