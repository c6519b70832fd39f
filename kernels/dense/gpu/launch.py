"""The one place where kernels are launched, so that launches can be recorded instead."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Launch(NamedTuple):
    """A kernel with its one-dimensional grid, its run-time arguments and its compile-time options."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.kernel.arg_names, self.arguments, strict=False)) | self.options


_record: ContextVar[list[Launch] | None] = ContextVar("record", default=None)


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    if (record := _record.get()) is None:
        kernel[(programs,)](*arguments, **options)
    else:
        record.append(Launch(kernel, programs, arguments, options))


@contextmanager
def recorded() -> Iterator[list[Launch]]:
    """Collect launches without running them. The tensors may be on any device, `meta` included."""
    record: list[Launch] = []
    token = _record.set(record)
    try:
        yield record
    finally:
        _record.reset(token)


def pixels(x: Tensor) -> int:
    return x.shape[:3].numel()


def partials(like: Tensor, *shape: int) -> Tensor:
    """Scratch for one primitive's partial sums.

    torch reuses the memory only in stream order, and during capture takes it from the graph's own pool, which
    lives as long as the graph. So lanes share none unless their graphs share a pool.
    """
    return like.new_empty(shape, dtype=torch.float32)
