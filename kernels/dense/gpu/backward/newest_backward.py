"""A 1 x 1 convolution's backward pass for its newest channels alone, which the layer below has written.

That layer cannot go on without their gradient, while the older channels can wait and share one pass with its
own. So few channels need only one program for each part of the rows, and that program also settles dy as it
reads it. The formulas are in conv_backward.py.
"""

import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.backward.conv_backward import Convolution, through_relu
from endoshot.kernels.dense.gpu.backward.norm_backward import through_statistics
from endoshot.kernels.dense.gpu.backward.sums import ReaderSums, finish_reader, store_sums
from endoshot.kernels.dense.gpu.launch import launch, partials, pixels
from endoshot.kernels.dense.gpu.maps import affine, cells, relu, widened
from endoshot.kernels.dense.gpu.tiles import Tile, tile_for
from endoshot.kernels.dense.layout import GROWTH
from endoshot.kernels.dense.primitives import Norm, Sink

TILE = Tile(16, 64, 0, 4, 4)  # half of the columns are idle, as Hopper's products take 64


@triton.jit(do_not_specialize=["rows", "y_parts"])
def _newest_backward(
    x: tl.tensor, x_stride: tl.tensor, mean: tl.tensor, var: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    w: tl.tensor, w_stride: tl.tensor, g: tl.tensor, g_stride: tl.tensor, dws: tl.tensor, sums: tl.tensor,
    y: tl.tensor, y_stride: tl.tensor, dy: tl.tensor, dy_stride: tl.tensor, settled: tl.tensor,
    y_sums: tl.tensor, y_parts: tl.tensor, y_mean: tl.tensor, y_var: tl.tensor, y_gamma: tl.tensor,
    y_dgamma: tl.tensor, y_dbeta: tl.tensor, rows: tl.tensor, span: tl.tensor, CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    part, channel, output = tl.program_id(0), tl.arange(0, COLUMNS), tl.arange(0, OUTPUTS)
    spread = tl.load(y_var + output)
    # With another number of parts than ROWS a step, Triton would settle dy twice, in two layouts.
    of_g, of_gx = finish_reader(
        y_sums, y_parts, OUTPUTS, output, spread, y_gamma, y_dgamma, y_dbeta, part == 0, ROWS
    )
    level, slope = through_statistics(tl.load(y_mean + output), spread, of_g, of_gx, rows)
    real = channel < CHANNELS
    scale, shift = affine(mean, var, gamma, beta, channel, real)
    weights = tl.load(w + channel[:, None] + output[None, :] * w_stride, real[:, None], 0.0)
    dw = tl.full((COLUMNS, OUTPUTS), 0.0, tl.float32)
    sum_dz = tl.full((COLUMNS,), 0.0, tl.float32)
    sum_dzx = tl.full((COLUMNS,), 0.0, tl.float32)

    stop = tl.minimum(part * span + span, rows)
    for start in tl.range(part * span, stop, ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)
        live = row < stop
        through = level[None, :] + slope[None, :] * tl.load(
            cells(y, y_stride, row, output), live[:, None], 0.0
        )
        d = tl.load(cells(dy, dy_stride, row, output), live[:, None], 0.0) - through
        d = d.to(dy.dtype.element_ty) * live[:, None].to(dy.dtype.element_ty)
        tl.store(cells(settled, OUTPUTS, row, output), d, live[:, None])
        owned, pixel = real[:, None] & live[None, :], row.to(tl.int64)[None, :]
        values = widened(tl.load(x + channel[:, None] + pixel * x_stride, owned, 0.0))
        z = values * scale[:, None] + shift[:, None]
        dw = tl.dot(relu(z).to(d.dtype), d, dw, input_precision="ieee")
        da = tl.dot(weights, tl.trans(d), input_precision="ieee")
        dz, sum_dz, sum_dzx = through_relu(da, z, values, sum_dz, sum_dzx)
        target = g + channel[:, None] + pixel * g_stride
        tl.store(target, widened(tl.load(target, owned, 0.0), scale[:, None] * dz), owned)

    store_sums(sums, part, channel, CHANNELS, sum_dz, sum_dzx, mean)
    tl.store(dws + channel[:, None] + (part * OUTPUTS + output[None, :]) * w_stride, dw, real[:, None])


def launch_newest_backward(
    layer: Convolution, y: Tensor, of_y: ReaderSums, dws: Tensor, span: int
) -> tuple[ReaderSums, Tensor]:
    """Returns the newest channels' sums, and the settled dy in memory of its own.

    y is the convolution's result. `of_y` is the sums of its only reader, whose dgamma and dbeta are filled too.
    `dws` is the parts of the whole weight gradient, of `span` rows each.
    """
    new = (..., slice(-GROWTH, None))
    x, norm, sink = layer.x[new], Norm(*(t[new] for t in layer.norm)), Sink(*(t[new] for t in layer.sink))
    sums, settled = partials(x, len(dws), 2, GROWTH), y.new_empty(y.shape)
    tile = tile_for(x, TILE)
    launch(
        _newest_backward, len(dws), x, x.stride(2), *norm, layer.w[new], layer.w.stride(0), sink.g,
        sink.g.stride(2), dws[new], sums, y, y.stride(2), layer.dy, layer.dy.stride(2), settled, of_y.sums,
        len(of_y.sums), *of_y.norm[:3], of_y.sink.dgamma, of_y.sink.dbeta, pixels(x), span, CHANNELS=GROWTH,
        OUTPUTS=len(layer.w), ROWS=tile.rows, COLUMNS=tile.columns, STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    return ReaderSums(sums, norm, sink), settled
