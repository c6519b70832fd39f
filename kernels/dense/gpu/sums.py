"""The second launch of a backward primitive, which adds up the programs' partial sums in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.launch import launch
from endoshot.kernels.dense.gpu.maps import EPSILON
from endoshot.kernels.dense.primitives import Norm, Sink

COLUMNS, WEIGHTS = tl.constexpr(16), tl.constexpr(512)  # per program
CHANNEL_PARTS, WEIGHT_PARTS = tl.constexpr(128), tl.constexpr(16)  # per step


@triton.jit
def store_sums(
    sums: tl.tensor, part: tl.tensor, channel: tl.tensor, channels: tl.tensor, dz: tl.tensor, dzx: tl.tensor
) -> None:
    """`sums[part]` gets one program's sums of dz and of `dz * (x - mean)`."""
    tl.store(sums + 2 * part * channels + channel, dz, channel < channels)
    tl.store(sums + (2 * part + 1) * channels + channel, dzx, channel < channels)


@triton.jit(do_not_specialize=["parts"])
def _sum_weights(dws: tl.tensor, dw: tl.tensor, size: tl.tensor, parts: tl.tensor) -> None:
    index = tl.program_id(0) * WEIGHTS + tl.arange(0, WEIGHTS)
    total = tl.full((WEIGHTS,), 0.0, tl.float32)
    for start in range(0, parts, WEIGHT_PARTS):
        part = start + tl.arange(0, WEIGHT_PARTS)[:, None]
        total += tl.sum(tl.load(dws + part * size + index[None, :], (part < parts) & (index < size), 0.0), 0)
    tl.store(dw + index, total, index < size)


@triton.jit(do_not_specialize=["parts", "first"])
def _sum_reader(
    sums: tl.tensor, var: tl.tensor, gamma: tl.tensor, sum_g: tl.tensor, sum_gx: tl.tensor, dgamma: tl.tensor,
    dbeta: tl.tensor, channels: tl.tensor, parts: tl.tensor, first: tl.tensor, dws: tl.tensor, dw: tl.tensor,
    size: tl.tensor, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """Programs before `first` sum the weight gradient, and the rest the channels."""
    if tl.program_id(0) < first:
        if dw is not None:
            _sum_weights(dws, dw, size, parts)
    else:
        channel = (tl.program_id(0) - first) * COLUMNS + tl.arange(0, COLUMNS)
        dz = tl.full((CHANNEL_PARTS, COLUMNS), 0.0, tl.float32)
        dzx = tl.full((CHANNEL_PARTS, COLUMNS), 0.0, tl.float32)
        for start in range(0, parts, CHANNEL_PARTS):
            part = start + tl.arange(0, CHANNEL_PARTS)[:, None]
            source = sums + 2 * part * channels + channel[None, :]
            dz += tl.load(source, part < parts, 0.0)
            dzx += tl.load(source + channels, part < parts, 0.0)
        rstd = tl.rsqrt(tl.load(var + channel) + EPSILON)
        scale = tl.load(gamma + channel) * rstd
        of_beta, of_gamma = tl.sum(dz, 0), tl.sum(dzx, 0) * rstd
        tl.store(dbeta + channel, of_beta)
        tl.store(dgamma + channel, of_gamma)
        of_g, of_gx = scale * of_beta, scale * of_gamma
        if ADD:
            of_g += tl.load(sum_g + channel)
            of_gx += tl.load(sum_gx + channel)
        tl.store(sum_g + channel, of_g)
        tl.store(sum_gx + channel, of_gx)


def sum_weights(dws: Tensor, dw: Tensor) -> None:
    """`dw = dws.sum(0)`."""
    launch(_sum_weights, triton.cdiv(dw.numel(), WEIGHTS.value), dws, dw, dw.numel(), len(dws))


def sum_reader(
    sums: Tensor,
    norm: Norm,
    sink: Sink,
    add: bool = False,
    dws: Tensor | None = None,
    dw: Tensor | None = None,
) -> None:
    """Fill the sink's per-channel part from `[parts, 2, C]` sums and, in the same launch, dw from `dws`."""
    parts, _, channels = sums.shape
    size = 0 if dw is None else dw.numel()
    first = triton.cdiv(size, WEIGHTS.value)
    launch(
        _sum_reader, first + channels // COLUMNS.value, sums, norm.var, norm.gamma, *sink[1:], channels,
        parts, first, dws, dw, size, ADD=add,
    )  # fmt: skip
