"""The three pools, each of which normalises on load."""

import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.forward.statistics import merge_moments, store_measured
from endoshot.kernels.dense.gpu.launch import launch, partials, pixels
from endoshot.kernels.dense.gpu.maps import activate, affine, cells, place
from endoshot.kernels.dense.primitives import Norm, Stats

ROWS, COLUMNS = 32, 64  # 64 channels of 16 bits are one cache line
TILE = {"ROWS": ROWS, "COLUMNS": COLUMNS, "num_warps": 4}


@triton.jit(do_not_specialize=["rows", "height", "width", "measure"])
def _max_pool(
    x: tl.tensor, x_stride: tl.tensor, mean: tl.tensor, var: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor, winner: tl.tensor, moments: tl.tensor, measure: tl.tensor,
    rows: tl.tensor, height: tl.tensor, width: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile, channel = place(channels, COLUMNS)
    row = tile * ROWS + tl.arange(0, ROWS)
    live, real = row < rows, channel < channels
    scale, shift = affine(mean, var, gamma, beta, channel, real)
    lines, columns = (height + 1) // 2, (width + 1) // 2
    frame, top, left = row // columns // lines, row // columns % lines * 2 - 1, row % columns * 2 - 1
    largest = tl.full((ROWS, COLUMNS), -1.0, tl.float32)
    best = tl.full((ROWS, COLUMNS), 0, tl.int32)
    for tap in tl.static_range(9):
        line, column = top + tap // 3, left + tap % 3
        inside = (live & (line >= 0) & (line < height) & (column >= 0) & (column < width))[:, None]
        source = cells(x, x_stride, (frame * height + line) * width + column, channel)
        a = tl.where(inside, activate(tl.load(source, inside & real, 0.0), scale, shift), -1.0)
        best = tl.where(a > largest, tap, best)
        largest = tl.maximum(largest, a, tl.PropagateNan.ALL)
    tl.store(cells(winner, channels, row, channel), best.to(tl.uint8), live[:, None] & real)
    count = tl.minimum(rows - tile * ROWS, ROWS)
    store_measured(largest, out, out_stride, row, live, channel, channels, moments, tile, count, measure)


@triton.jit(do_not_specialize=["rows", "height", "width"])
def _mean_pool(
    x: tl.tensor, x_stride: tl.tensor, mean: tl.tensor, var: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    out: tl.tensor, rows: tl.tensor, height: tl.tensor, width: tl.tensor, channels: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile, channel = place(channels, COLUMNS)
    row = tile * ROWS + tl.arange(0, ROWS)
    owned = (row < rows)[:, None] & (channel < channels)
    scale, shift = affine(mean, var, gamma, beta, channel, channel < channels)
    lines, columns = height // 2, width // 2
    corner = (row // columns // lines * height + row // columns % lines * 2) * width + row % columns * 2
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for tap in tl.static_range(4):
        source = cells(x, x_stride, corner + tap // 2 * width + tap % 2, channel)
        total += activate(tl.load(source, owned, 0.0), scale, shift)
    tl.store(cells(out, channels, row, channel), total * 0.25, owned)


@triton.jit(do_not_specialize=["area"])
def _global_pool(
    x: tl.tensor, x_stride: tl.tensor, mean: tl.tensor, var: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    out: tl.tensor, area: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    frame, channel = place(channels, COLUMNS)
    real = channel < channels
    scale, shift = affine(mean, var, gamma, beta, channel, real)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, area, ROWS):
        pixel = start + tl.arange(0, ROWS)
        live = (pixel < area)[:, None]
        values = tl.load(cells(x, x_stride, frame * area + pixel, channel), live & real, 0.0)
        total += tl.where(live, activate(values, scale, shift), 0.0)
    tl.store(out + frame.to(tl.int64) * channels + channel, tl.sum(total, 0) / area, real)


def max_pool(x: Tensor, norm: Norm, out: Tensor, winner: Tensor, stats: Stats | None) -> None:
    rows, channels = pixels(out), x.shape[3]
    moments = partials(x, triton.cdiv(rows, ROWS), 2, channels)
    launch(
        _max_pool, len(moments) * triton.cdiv(channels, COLUMNS), x, x.stride(2), *norm, out, out.stride(2),
        winner, moments, int(stats is not None), rows, *x.shape[1:], **TILE,
    )  # fmt: skip
    merge_moments(moments, ROWS, rows, stats)


def mean_pool(x: Tensor, norm: Norm, out: Tensor) -> None:
    programs = triton.cdiv(pixels(out), ROWS) * triton.cdiv(x.shape[3], COLUMNS)
    launch(_mean_pool, programs, x, x.stride(2), *norm, out, pixels(out), *x.shape[1:], **TILE)


def global_pool(x: Tensor, norm: Norm, out: Tensor) -> None:
    batch, height, width, channels = x.shape
    programs = batch * triton.cdiv(channels, COLUMNS)
    launch(_global_pool, programs, x, x.stride(2), *norm, out, height * width, channels, **TILE)
