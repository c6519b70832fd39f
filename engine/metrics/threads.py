"""Tables of scores are measured side by side: sorting and counting leave Python's lock free."""

from collections.abc import Callable, Iterable, Iterator

import torch

from endoshot.loaders.common.threads import Item, Result, map_ahead

MOST_THREADS = 4  # each holds a table of scores and its keys


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, on the threads that torch may use."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield from map_ahead(function, items, threads=min(threads, MOST_THREADS))
    finally:
        torch.set_num_threads(threads)
