"""A threaded map that runs only a little ahead of its reader."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from endoshot.loaders.common.cgroups import core_quota

Item = TypeVar("Item")
Result = TypeVar("Result")
MAX_THREADS = 32


def thread_count() -> int:
    """The cores that this process may use, which under a scheduler are fewer than the machine's."""
    return math.ceil(min(len(os.sched_getaffinity(0)), core_quota(), MAX_THREADS))


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], ahead: int = 0, threads: int | None = None
) -> Generator[Result, None, None]:
    """Yield `work(item)` in order, with at most two results a thread, or `ahead`, waiting.

    Executor.map queues every item at once: its memory grows with them, and Ctrl-C waits for them all.
    """
    threads = threads or thread_count()
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > max(2 * threads, ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
