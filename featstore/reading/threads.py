"""Runs calls side by side. The kernel has threads of its own for the batches that it reads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """By process, since a fork keeps a pool but not its threads."""
    return ThreadPoolExecutor(64, thread_name_prefix="featstore-batch")


def run_all(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Runs the first call on this thread and the others beside it."""
    if len(calls) == 1:
        return [calls[0]()]
    futures = [_pool(os.getpid()).submit(call) for call in calls[1:]]
    try:
        results = [calls[0]()]
        while futures:
            results.append(futures[0].result())
            del futures[0]
        return results
    finally:
        # No thread may write to the caller's buffer after this returns. A future that stayed in
        # this frame would form a cycle with its exception's traceback.
        while futures:
            futures.pop().exception()
