"""What the DenseNet schedule asks of a device.

Maps are `[N, H, W, C]`. A map may be a slice of a wider buffer along C, so it is a matrix of M = N H W
rows whose row stride (`stride(2)`) can exceed C. Channel counts, slice offsets and row strides are multiples
of 16, and channel counts of 32 too. Weights are contiguous `[out, kh, kw, in]` in the maps' dtype. Statistics,
gamma, beta, sums and weight gradients are fp32 (float64 if the maps are).

Primitives write into the tensors they are given, which may hold anything beforehand unless the text says
"add". They never wait for the host, and they sum in a fixed order.

With `rstd = 1 / sqrt(var + EPSILON)`, `xhat = (x - mean) * rstd` and `scale = gamma * rstd`, a *reader* of x
sees `a = relu(scale * x + beta - scale * mean)`. Given the gradient `da`, and `dz = da * (a > 0)`, a reader's
backward gives, per channel:

    dbeta = sum(dz)              g      (+)= scale * dz
    dgamma = sum(dz * xhat)      sum_g  (+)= scale * dbeta
                                 sum_gx (+)= scale * dgamma

So `g` is the gradient of x with the statistics held fixed. After the last reader, `norm_backward` adds the part
that flows through the statistics, once for all readers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

EPSILON = 1e-5


class Stats(NamedTuple):
    """Mean and biased variance per channel of a map as it was stored (that is, after rounding)."""

    mean: Tensor
    var: Tensor


class Norm(NamedTuple):
    """The batch norm and ReLU through which one reader sees a map."""

    mean: Tensor
    var: Tensor
    gamma: Tensor
    beta: Tensor


class Sink(NamedTuple):
    """Where a reader's backward puts its results. `g` is shaped like the map; the rest are per channel."""

    g: Tensor
    sum_g: Tensor
    sum_gx: Tensor
    dgamma: Tensor
    dbeta: Tensor


class Primitives(Protocol):
    """One instance serves one lane, and may keep scratch memory. `stats` is None in evaluation."""

    def stem(self, images: Tensor, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        """7 x 7 convolution, stride 2, padding 3, of contiguous 3-channel images."""

    def stem_backward(self, images: Tensor, dy: Tensor, dw: Tensor) -> None:
        """The stem's weight gradient."""

    def max_pool(self, x: Tensor, norm: Norm, out: Tensor, winner: Tensor, stats: Stats | None) -> None:
        """3 x 3 maximum of `a`, stride 2, padding 1. `winner` (contiguous uint8, shaped like `out`) gets
        `3 * row + column` of each window's first maximum."""

    def max_pool_backward(self, x: Tensor, norm: Norm, winner: Tensor, dy: Tensor, sink: Sink) -> None:
        """Overwrites the sink."""

    def conv1x1(self, x: Tensor, norm: Norm, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        """1 x 1 convolution of `a`."""

    def conv1x1_backward(self, x: Tensor, norm: Norm, w: Tensor, dy: Tensor, dw: Tensor, sink: Sink) -> None:
        """Adds to `g`, `sum_g` and `sum_gx`; overwrites the rest."""

    def conv3x3(self, x: Tensor, norm: Norm, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        """3 x 3 convolution of `a`, which is padded by one zero on each side."""

    def conv3x3_backward(self, x: Tensor, norm: Norm, w: Tensor, dy: Tensor, dw: Tensor, sink: Sink) -> None:
        """Overwrites the sink and `dw`."""

    def mean_pool(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        """Mean of `a` over 2 x 2 windows (an odd last row or column is dropped), into a contiguous map."""

    def mean_pool_backward(self, x: Tensor, norm: Norm, dy: Tensor, sink: Sink) -> None:
        """Overwrites the sink."""

    def project(self, x: Tensor, w: Tensor, out: Tensor, stats: Stats | None) -> None:
        """1 x 1 convolution of x itself."""

    def project_backward(self, x: Tensor, w: Tensor, dy: Tensor, dw: Tensor, dx: Tensor) -> None:
        """Overwrites `dw` and `dx`."""

    def global_pool(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        """Mean of `a` over each frame, into `[N, C]` in the statistics' dtype."""

    def global_pool_backward(self, x: Tensor, norm: Norm, dy: Tensor, sink: Sink) -> None:
        """Overwrites the sink. `dy` is `[N, C]` in the statistics' dtype."""

    def norm_backward(self, x: Tensor, stats: Stats, g: Tensor, sum_g: Tensor, sum_gx: Tensor) -> None:
        """In place, `g -= (sum_g + xhat * sum_gx) / M`."""


class Call(NamedTuple):
    """A primitive's name, and its arguments."""

    name: str
    arguments: tuple[Any, ...]

    def run(self, primitives: Primitives) -> None:
        getattr(primitives, self.name)(*self.arguments)


def run_pass(primitives: Primitives, calls: Sequence[Call]) -> None:
    """Carry out a forward or a backward pass. A class with a `run_pass` method gets it whole, and may merge calls.

    It must then give the same maps, statistics and parameter gradients, but need not complete a `g`, `sum_g` or
    `sum_gx` that no later call reads.
    """
    if whole := getattr(type(primitives), "run_pass", None):
        whole(primitives, calls)
    else:
        for call in calls:
            call.run(primitives)
