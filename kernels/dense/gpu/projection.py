"""A transition's convolution. It is too wide for `conv_backward`, so `dw = dy.T @ x` has its own kernel."""

import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.backward.conv_backward import part_span
from endoshot.kernels.dense.gpu.backward.sums import sum_weights
from endoshot.kernels.dense.gpu.forward.conv1x1 import conv1x1
from endoshot.kernels.dense.gpu.launch import launch, partials, pixels
from endoshot.kernels.dense.gpu.maps import cells, place
from endoshot.kernels.dense.gpu.tiles import Tile, tile_for
from endoshot.kernels.dense.primitives import Stats

TILE = Tile(64, 128, 64, 4, 3)  # three calls a step do not repay tuning


@triton.jit(do_not_specialize=["rows"])
def _weight_gradient(
    x: tl.tensor, x_stride: tl.tensor, dy: tl.tensor, dy_stride: tl.tensor, dws: tl.tensor, rows: tl.tensor,
    span: tl.tensor, channels: tl.tensor, outputs: tl.tensor, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    share, channel = place(channels, COLUMNS)
    bands = (outputs + OUTPUTS - 1) // OUTPUTS
    part, output = share // bands, share % bands * OUTPUTS + tl.arange(0, OUTPUTS)
    dw = tl.full((OUTPUTS, COLUMNS), 0.0, tl.float32)
    stop = tl.minimum(part * span + span, rows)
    for start in range(part * span, stop, DEPTH):
        row = start + tl.arange(0, DEPTH)
        live = (row < stop)[:, None]
        d = tl.load(cells(dy, dy_stride, row, output), live & (output < outputs), 0.0)
        a = tl.load(cells(x, x_stride, row, channel), live & (channel < channels), 0.0)
        dw = tl.dot(tl.trans(d), a, dw, input_precision="ieee")
    target = cells(dws, channels, part * outputs + output, channel)
    tl.store(target, dw, (output < outputs)[:, None] & (channel < channels))


def project(x: Tensor, w: Tensor, out: Tensor, stats: Stats | None) -> None:
    conv1x1(x, None, w, out, stats, tile_for(x, TILE))


def project_backward(x: Tensor, w: Tensor, dy: Tensor, dw: Tensor, dx: Tensor) -> None:
    rows, channels, outputs, tile = pixels(x), x.shape[3], len(w), tile_for(x, TILE)
    conv1x1(dy, None, w.transpose(0, 3), dx, None, tile)
    across = triton.cdiv(outputs, tile.rows) * triton.cdiv(channels, tile.columns)
    span = part_span(rows, across)
    dws = partials(x, triton.cdiv(rows, span), dw.numel())
    launch(
        _weight_gradient, len(dws) * across, x, x.stride(2), dy, dy.stride(2), dws, rows, span, channels,
        outputs, OUTPUTS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip
    sum_weights(dws, dw)
