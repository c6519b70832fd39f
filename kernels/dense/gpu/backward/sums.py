"""The second launch of a backward primitive, which adds up the programs' partial sums in a fixed order.

It can also settle the gradient of the channels that have had their last reader. Each program that does so adds up
those channels' sums for itself, so that it waits for no other.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.backward import norm_backward
from endoshot.kernels.dense.gpu.backward.norm_backward import settle_rows, settling_span, through_statistics
from endoshot.kernels.dense.gpu.launch import launch, pixels
from endoshot.kernels.dense.gpu.maps import EPSILON
from endoshot.kernels.dense.primitives import Norm, Sink

COLUMNS, WEIGHTS = tl.constexpr(norm_backward.COLUMNS), tl.constexpr(1024)  # per program
CHANNEL_PARTS, WEIGHT_PARTS = tl.constexpr(32), tl.constexpr(4)  # per step
ROWS = tl.constexpr(norm_backward.ROWS)


class ReaderSums(NamedTuple):
    """A reader's partial sums `[parts, 2, C]` of dz and of `dz * (x - mean)`."""

    sums: Tensor
    norm: Norm
    sink: Sink


class WeightSums(NamedTuple):
    """A weight gradient in parts, and where their sum goes."""

    dws: Tensor
    dw: Tensor


@triton.jit
def store_sums(
    sums: tl.tensor, part: tl.tensor, channel: tl.tensor, channels: tl.tensor, dz: tl.tensor, dzx: tl.tensor,
    mean: tl.tensor,
) -> None:  # fmt: skip
    """From one program's sums of dz and of `dz * x`, `sums[part]` gets those of dz and of `dz * (x - mean)`."""
    dzx -= tl.load(mean + channel, channel < channels, 0.0) * dz
    tl.store(sums + 2 * part * channels + channel, dz, channel < channels)
    tl.store(sums + (2 * part + 1) * channels + channel, dzx, channel < channels)


@triton.jit
def finish_reader(
    sums: tl.tensor, parts: tl.tensor, channels: tl.tensor, channel: tl.tensor, var: tl.tensor, gamma: tl.tensor,
    dgamma: tl.tensor, dbeta: tl.tensor, keeps: tl.tensor, PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The reader's share of sum_g and sum_gx. One program a channel `keeps` dgamma and dbeta."""
    dz = tl.full((PARTS, channel.shape[0]), 0.0, tl.float32)
    dzx = tl.full((PARTS, channel.shape[0]), 0.0, tl.float32)
    for start in range(0, parts, PARTS):
        part = start + tl.arange(0, PARTS)[:, None]
        source = sums + 2 * part * channels + channel[None, :]
        dz += tl.load(source, part < parts, 0.0)
        dzx += tl.load(source + channels, part < parts, 0.0)
    rstd = tl.rsqrt(var + EPSILON)
    scale = tl.load(gamma + channel) * rstd
    of_beta, of_gamma = tl.sum(dz, 0), tl.sum(dzx, 0) * rstd
    tl.store(dbeta + channel, of_beta, keeps)
    tl.store(dgamma + channel, of_gamma, keeps)
    return scale * of_beta, scale * of_gamma


@triton.jit
def _sum_piece(dws: tl.tensor, dw: tl.tensor, size: tl.tensor, parts: tl.tensor, piece: tl.tensor) -> None:
    index = piece * WEIGHTS + tl.arange(0, WEIGHTS)
    total = tl.full((WEIGHTS,), 0.0, tl.float32)
    for start in range(0, parts, WEIGHT_PARTS):
        for ahead in tl.static_range(WEIGHT_PARTS):
            total += tl.load(
                dws + (start + ahead) * size + index, (start + ahead < parts) & (index < size), 0.0
            )
    tl.store(dw + index, total, index < size)


@triton.jit(do_not_specialize=["parts"])
def _sum_weights(dws: tl.tensor, dw: tl.tensor, size: tl.tensor, parts: tl.tensor) -> None:
    _sum_piece(dws, dw, size, parts, tl.program_id(0))


@triton.jit(do_not_specialize=["parts", "weight_parts", "pieces", "all_pieces", "rows", "add"])
def _sum_readers(
    dws: tl.tensor, dw: tl.tensor, size: tl.tensor, other_dws: tl.tensor, other_dw: tl.tensor,
    other_size: tl.tensor, weight_parts: tl.tensor, pieces: tl.tensor, all_pieces: tl.tensor, sums: tl.tensor,
    gamma: tl.tensor, dgamma: tl.tensor, dbeta: tl.tensor, other_sums: tl.tensor, other_gamma: tl.tensor,
    other_dgamma: tl.tensor, other_dbeta: tl.tensor, parts: tl.tensor, channels: tl.tensor, mean: tl.tensor,
    var: tl.tensor, sum_g: tl.tensor, sum_gx: tl.tensor, add: tl.tensor, x: tl.tensor, x_stride: tl.tensor,
    g: tl.tensor, g_stride: tl.tensor, rows: tl.tensor, span: tl.tensor, settled: tl.tensor,
) -> None:  # fmt: skip
    """The first programs sum pieces of the weight gradients. Then comes one for each COLUMNS channels, and then
    more for the `settled` last channels, one for each further `span` rows. x and g hold only those."""
    program = tl.program_id(0)
    if program < all_pieces:
        if other_dw is not None:  # noqa: SIM102 (decided when compiling, and the next when running)
            if program >= pieces:
                dws, dw, size, program = other_dws, other_dw, other_size, program - pieces
        if dw is not None:
            _sum_piece(dws, dw, size, weight_parts, program)
    else:
        first, unsettled = (program - all_pieces) * COLUMNS, channels - settled
        part = tl.maximum(first - unsettled, 0) // tl.maximum(settled, 1)
        first = tl.multiple_of(first - part * settled, COLUMNS)
        channel = first + tl.arange(0, COLUMNS)
        spread = tl.load(var + channel)
        of_g, of_gx = finish_reader(
            sums, parts, channels, channel, spread, gamma, dgamma, dbeta, part == 0, CHANNEL_PARTS
        )
        if other_sums is not None:
            more_g, more_gx = finish_reader(
                other_sums, parts, channels, channel, spread, other_gamma, other_dgamma, other_dbeta, part == 0,
                CHANNEL_PARTS,
            )  # fmt: skip
            of_g, of_gx = of_g + more_g, of_gx + more_gx
        of_g += tl.load(sum_g + channel, add != 0, 0.0)
        of_gx += tl.load(sum_gx + channel, add != 0, 0.0)
        if first < unsettled:
            tl.store(sum_g + channel, of_g)
            tl.store(sum_gx + channel, of_gx)
        elif x is not None:
            level, slope = through_statistics(tl.load(mean + channel), spread, of_g, of_gx, rows)
            stop = tl.minimum(part * span + span, rows)
            settle_rows(x, x_stride, g, g_stride, channel - unsettled, level, slope, part * span, stop, ROWS)


def sum_weights(dws: Tensor, dw: Tensor) -> None:
    """`dw = dws.sum(0)`."""
    launch(_sum_weights, triton.cdiv(dw.numel(), WEIGHTS.value), dws, dw, dw.numel(), len(dws))


def sum_readers(
    readers: Sequence[ReaderSums], weights: Sequence[WeightSums], add: bool, settle: Tensor | None = None
) -> None:
    """Fill the per-channel part of one or two readers' sinks, and up to two weight gradients.

    Two readers read the same channels, and two sums of a kind have the same number of parts. `settle` is the
    map's last channels. Their gradient is settled, and their sum_g and sum_gx are left as they were.
    """
    sums, norm, sink = readers[0]
    parts, _, channels = sums.shape
    pieces = [triton.cdiv(dw.numel(), WEIGHTS.value) for _, dw in weights]
    programs = sum(pieces) + channels // COLUMNS.value
    settling: tuple[Any, ...] = (*(None,) * 6, 0)
    if settle is not None:
        rows, settled = pixels(settle), settle.shape[3]
        g, span = sink.g[..., channels - settled :], settling_span(rows, settled)
        settling = settle, settle.stride(2), g, g.stride(2), rows, span, settled
        programs += (triton.cdiv(rows, span) - 1) * (settled // COLUMNS.value)
    of_weights = [part for dws, dw in weights for part in (dws, dw, dw.numel())]
    of_readers = [part for r in readers for part in (r.sums, r.norm.gamma, r.sink.dgamma, r.sink.dbeta)]
    launch(
        _sum_readers, programs, *of_weights, *[None] * (6 - len(of_weights)),
        len(weights[0].dws) if weights else 0, sum(pieces[:1]), sum(pieces), *of_readers,
        *[None] * (8 - len(of_readers)), parts, channels, norm.mean, norm.var, sink.sum_g, sink.sum_gx, int(add),
        *settling,
    )  # fmt: skip
