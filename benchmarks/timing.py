# SPDX-License-Identifier: Apache-2.0
"""Measures CPU time, with our caches empty."""

from collections.abc import Callable, Iterator
import contextlib
import gc
import sys
import time
from typing import Any


def caches() -> dict[str, Any]:
    """Every ``functools`` cache in the modules of ours that are loaded."""
    return {
        f'{name}.{attribute}': value
        for name, module in list(sys.modules.items())
        if name.startswith('nova_epyc.')
        for attribute, value in vars(module).items()
        if hasattr(value, 'cache_clear') and value.__module__ == name
    }


def forget(*but: Any) -> None:
    for cache in caches().values():
        if cache not in but:
            cache.cache_clear()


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
