"""The pools' backward passes. Each input pixel fetches from the windows that hold it, so nothing scatters."""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.backward.sums import ReaderSums, store_sums
from endoshot.kernels.dense.gpu.forward.pooling import COLUMNS, ROWS, TILE
from endoshot.kernels.dense.gpu.launch import launch, partials, pixels
from endoshot.kernels.dense.gpu.maps import affine, cells, place
from endoshot.kernels.dense.primitives import Norm, Sink

PROGRAMS = 512  # each walks down its rows, and so adds its sums across threads only once

Pool = Literal["max", "mean", "global"]


@triton.jit
def _window_gradient(
    winner: tl.tensor, dy: tl.tensor, dy_stride: tl.tensor, row: tl.tensor, channel: tl.tensor, owned: tl.tensor,
    height: tl.tensor, width: tl.tensor, channels: tl.tensor, POOL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """da, from the windows that hold each pixel."""
    frame, line, column = row // width // height, row // width % height, row % width
    if POOL == "max":
        lines, columns = (height + 1) // 2, (width + 1) // 2
        da = tl.full(owned.shape, 0.0, tl.float32)
        for corner in tl.static_range(4):
            # An even line lies in one window and an odd line in two; likewise columns.
            i, j = line // 2 + corner // 2, column // 2 + corner % 2
            down, right = line + 1 - 2 * i, column + 1 - 2 * j
            held = owned & ((down >= 0) & (right >= 0) & (i < lines) & (j < columns))[:, None]
            window = (frame * lines + i) * columns + j
            won = tl.load(cells(winner, channels, window, channel), held, 0) == (3 * down + right)[:, None]
            da += tl.where(won, tl.load(cells(dy, dy_stride, window, channel), held, 0.0).to(tl.float32), 0.0)
    elif POOL == "mean":
        lines, columns = height // 2, width // 2
        held = owned & ((line < 2 * lines) & (column < 2 * columns))[:, None]
        window = (frame * lines + line // 2) * columns + column // 2
        da = tl.load(cells(dy, dy_stride, window, channel), held, 0.0).to(tl.float32) * 0.25
    else:
        da = tl.load(cells(dy, dy_stride, frame, channel), owned, 0.0) / (height * width)
    return da


@triton.jit(do_not_specialize=["rows", "height", "width"])
def _pool_backward(
    x: tl.tensor, x_stride: tl.tensor, mean: tl.tensor, var: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    winner: tl.tensor, dy: tl.tensor, dy_stride: tl.tensor, g: tl.tensor, g_stride: tl.tensor,
    sums: tl.tensor, rows: tl.tensor, span: tl.tensor, height: tl.tensor, width: tl.tensor,
    channels: tl.tensor, POOL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    part, channel = place(channels, COLUMNS)
    real = channel < channels
    scale, shift = affine(mean, var, gamma, beta, channel, real)
    sum_dz = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    sum_dzx = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    stop = tl.minimum(part * span + span, rows)
    for start in tl.range(part * span, stop, ROWS, num_stages=3):
        row = start + tl.arange(0, ROWS)
        owned = (row < stop)[:, None] & real
        da = _window_gradient(winner, dy, dy_stride, row, channel, owned, height, width, channels, POOL)
        values = tl.load(cells(x, x_stride, row, channel), owned, 0.0).to(tl.float32)
        dz = tl.where(values * scale + shift > 0, da, 0.0)
        tl.store(cells(g, g_stride, row, channel), scale * dz, owned)
        sum_dz += dz
        sum_dzx += dz * values
    store_sums(sums, part, channel, channels, tl.sum(sum_dz, 0), tl.sum(sum_dzx, 0), mean)


def launch_pool_backward(
    pool: Pool, x: Tensor, norm: Norm, winner: Tensor | None, dy: Tensor, sink: Sink
) -> ReaderSums:
    """The one launch that writes g."""
    rows, channels = pixels(x), x.shape[3]
    across = triton.cdiv(channels, COLUMNS)
    span = ROWS * triton.cdiv(rows * across, ROWS * PROGRAMS)
    sums = partials(x, triton.cdiv(rows, span), 2, channels)
    launch(
        _pool_backward, len(sums) * across, x, x.stride(2), *norm, winner, dy, dy.stride(-2), sink.g,
        sink.g.stride(2), sums, rows, span, *x.shape[1:], POOL=pool, **TILE,
    )  # fmt: skip
    return ReaderSums(sums, norm, sink)
