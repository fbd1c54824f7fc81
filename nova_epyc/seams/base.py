# SPDX-License-Identifier: Apache-2.0
"""Checks that a part of Nova looks as expected, and wraps it."""

from collections.abc import Callable, Iterator, Sequence
import contextlib
import dataclasses
import functools
from importlib import metadata
import inspect
import pkgutil
import threading
from typing import Any

from oslo_log import log as logging

from nova_epyc import errors

LOG = logging.getLogger(__name__)

#: The path of Nova's client of Placement.
PLACEMENT = 'nova.scheduler.client.report:SchedulerReportClient'

_MARK = '_nova_epyc_wrappers'
_LOCK = threading.Lock()


def nova_version() -> str:
    try:
        return metadata.version('nova')
    except metadata.PackageNotFoundError:
        return '(unknown version)'


@contextlib.contextmanager
def failing_open(what: str) -> Iterator[None]:
    """Log and drop any error of a patch's own extra work.

    Never put a call of Nova's original function inside it.
    """
    try:
        yield
    except Exception:
        LOG.exception('Cannot %s, so Nova goes on without that.', what)


@dataclasses.dataclass(frozen=True)
class Point:
    """A function of Nova that nova-epyc wraps, overrides or calls."""

    #: ``module:attribute.attribute``
    path: str
    #: The first parameters of the function, in order, separated by spaces.
    parameters: str = ''
    #: Runs in place of the function, which it gets as an extra first argument.
    wrapper: Callable[..., Any] | None = None
    #: Whether nova-epyc only receives the arguments, as an override does.
    receives: bool = False

    def fault(self) -> str | None:
        """Return why the installed Nova does not fit, or None if it does."""
        try:
            signature = inspect.signature(pkgutil.resolve_name(self.path))
        except (AttributeError, ImportError, TypeError) as error:
            return f'{self.path} is missing ({error})'
        expected, found = self.parameters.split(), list(signature.parameters)
        if found[: len(expected)] != expected:
            return (
                f'{self.path} takes ({", ".join(found)}), not '
                f'({", ".join(expected)}, ...)'
            )
        # Wrappers and overrides pass on what they do not know. A call cannot.
        if not (self.wrapper or self.receives):
            try:
                signature.bind(*expected)
            except TypeError as error:
                return f'{self.path} is {error}'
        return None

    def wrap(self) -> None:
        """Put the wrapper in place, unless it is there already."""
        wrapper = self.wrapper
        module, _, dotted = self.path.partition(':')
        parents, _, name = dotted.rpartition('.')
        owner = pkgutil.resolve_name(f'{module}:{parents}')
        original = getattr(owner, name)
        installed = getattr(original, _MARK, ())
        if wrapper is None or wrapper in installed:
            return

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(wrapped, _MARK, (*installed, wrapper))
        static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(wrapped) if static else wrapped)


@dataclasses.dataclass(frozen=True)
class Seam:
    """The functions of Nova that one module depends on."""

    name: str
    points: tuple[Point, ...]
    #: Whatever else installing takes. It must be harmless to repeat.
    finish: Callable[[], None] | None = None

    def check(self) -> None:
        """Raise SeamError if the installed Nova does not fit."""
        if faults := [f for point in self.points if (f := point.fault())]:
            raise errors.SeamError(
                f'The {self.name} seam of nova-epyc does not fit Nova '
                f'{nova_version()}: {"; ".join(faults)}. Install a release '
                f'of nova-epyc that supports this Nova.'
            )

    def install(self) -> None:
        self.check()
        with _LOCK:
            for point in self.points:
                point.wrap()
            if self.finish:
                self.finish()


def install(seams: Sequence[Seam]) -> None:
    """Install all the seams or, if one does not fit, none."""
    for seam in seams:
        seam.check()
    for seam in seams:
        seam.install()
