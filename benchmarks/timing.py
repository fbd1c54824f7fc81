# SPDX-License-Identifier: Apache-2.0
"""Measures CPU time, with our caches empty."""

from collections.abc import Callable, Iterator
import contextlib
import gc
import time
from typing import Any

from nova_epyc.scheduler import fitting


def forget() -> None:
    """Empty the scheduler's caches, as a restart would."""
    fitting.ALLOCATORS.of.cache_clear()


def forget_requests(host: Any) -> None:
    """Empty the scheduler's caches, and then read one host's map."""
    forget()
    fitting.allocator_of(host)


@contextlib.contextmanager
def settled_heap() -> Iterator[None]:
    """Collect garbage as usual, but not from the benchmark's own set-up."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start
