"""The dense-block primitives in C++, for fp32 and bf16 maps on a CPU. The kernels are in kernels/native/dense."""

from functools import partialmethod
from typing import Any

import torch
from torch import Tensor

from endoshot import _native
from endoshot.kernels.dense.primitives import Norm, Sink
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

    def _run(self, name: str, *arguments: object) -> None:
        getattr(self._dense, name)(*_plain(*arguments))

    stem = partialmethod(_run, "stem")
    stem_backward = partialmethod(_run, "stem_backward")
    max_pool = partialmethod(_run, "max_pool")
    max_pool_backward = partialmethod(_run, "max_pool_backward")
    conv1x1 = partialmethod(_run, "conv1x1")
    conv1x1_backward = partialmethod(_run, "conv1x1_backward")
    conv3x3 = partialmethod(_run, "conv3x3")
    conv3x3_backward = partialmethod(_run, "conv3x3_backward")
    project = partialmethod(_run, "project")
    project_backward = partialmethod(_run, "project_backward")
    norm_backward = partialmethod(_run, "norm_backward")

    def mean_pool(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self._run("mean_pool", x, norm, 2, 2, out)

    def mean_pool_backward(self, x: Tensor, norm: Norm, dy: Tensor, sink: Sink) -> None:
        self._run("mean_pool_backward", x, norm, 2, 2, dy, sink)

    def global_pool(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self._run("global_pool", x, norm, out[:, None, None])

    def global_pool_backward(self, x: Tensor, norm: Norm, dy: Tensor, sink: Sink) -> None:
        self._run("global_pool_backward", x, norm, dy[:, None, None], sink)
