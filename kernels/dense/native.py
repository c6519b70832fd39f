"""The dense-block primitives in C++, for fp32 and bf16 maps on a CPU. The kernels are in kernels/native/dense."""

from typing import Any

import torch
from torch import Tensor

from endoshot import _native
from endoshot.kernels.dense.primitives import Norm, Sink, Stats
from endoshot.kernels.processor import instruction_set


def _plain(*arguments: Any) -> tuple[Any, ...]:
    """Tensors, also those inside tuples, as arrays on the same memory."""
    return tuple(
        _array(a) if isinstance(a, Tensor) else _plain(*a) if isinstance(a, tuple) else a for a in arguments
    )


def _array(tensor: Tensor) -> Any:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class NativePrimitives:
    """See `Primitives`. `instructions` is one of `_native.instruction_sets()`, by default `instruction_set()`."""

    def __init__(self, threads: int, instructions: str | None = None) -> None:
        self._dense = _native.Dense(threads, instructions or instruction_set())

    def spin(self, steps: int, dtype: torch.dtype) -> int:
        """Multiply and add in registers only, on every thread, and count the operations: the processor's peak."""
        return self._dense.spin(steps, dtype == torch.bfloat16)

    def stem(self, images: Tensor, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        self._dense.stem(*_plain(images, w, out, stats))

    def stem_backward(self, images: Tensor, dy: Tensor, dw: Tensor) -> None:
        self._dense.stem_backward(*_plain(images, dy, dw))

    def max_pool(self, x: Tensor, norm: Norm, out: Tensor, winner: Tensor, stats: Stats | None) -> None:
        self._dense.max_pool(*_plain(x, norm, out, winner, stats))

    def max_pool_backward(self, x: Tensor, norm: Norm, winner: Tensor, dy: Tensor, sink: Sink) -> None:
        self._dense.max_pool_backward(*_plain(x, norm, winner, dy, sink))

    def conv1x1(self, x: Tensor, norm: Norm, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        self._dense.conv1x1(*_plain(x, norm, w, out, stats))

    def conv1x1_backward(self, x: Tensor, norm: Norm, w: Tensor, dy: Tensor, dw: Tensor, sink: Sink) -> None:
        self._dense.conv1x1_backward(*_plain(x, norm, w, dy, dw, sink))

    def conv3x3(self, x: Tensor, norm: Norm, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        self._dense.conv3x3(*_plain(x, norm, w, out, stats))

    def conv3x3_backward(self, x: Tensor, norm: Norm, w: Tensor, dy: Tensor, dw: Tensor, sink: Sink) -> None:
        self._dense.conv3x3_backward(*_plain(x, norm, w, dy, dw, sink))

    def mean_pool(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self._dense.mean_pool(*_plain(x, norm, 2, 2, out))

    def mean_pool_backward(self, x: Tensor, norm: Norm, dy: Tensor, sink: Sink) -> None:
        self._dense.mean_pool_backward(*_plain(x, norm, 2, 2, dy, sink))

    def project(self, x: Tensor, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        self._dense.project(*_plain(x, w, out, stats))

    def project_backward(self, x: Tensor, w: Tensor, dy: Tensor, dw: Tensor, dx: Tensor) -> None:
        self._dense.project_backward(*_plain(x, w, dy, dw, dx))

    def global_pool(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self._dense.global_pool(*_plain(x, norm, out[:, None, None]))

    def global_pool_backward(self, x: Tensor, norm: Norm, dy: Tensor, sink: Sink) -> None:
        self._dense.global_pool_backward(*_plain(x, norm, dy[:, None, None], sink))

    def norm_backward(self, x: Tensor, stats: Stats, g: Tensor, sum_g: Tensor, sum_gx: Tensor) -> None:
        self._dense.norm_backward(*_plain(x, stats, g, sum_g, sum_gx))
