"""Tables of scores are measured side by side: sorting and counting leave Python's lock free."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

MOST_THREADS = 4  # each holds a table of scores and its keys
Item = TypeVar("Item")
Result = TypeVar("Result")


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, on the threads that torch may use."""
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(min(threads, MOST_THREADS))
    torch.set_num_threads(1)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
