"""The 1 x 1 convolution: `out[M, K] = a[M, C] @ w[K, C].T`, normalising on load and measuring on store."""

import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.launch import launch, partials, pixels
from endoshot.kernels.dense.gpu.maps import activate, affine, cells, place
from endoshot.kernels.dense.gpu.statistics import merge_moments, store_measured
from endoshot.kernels.dense.gpu.tiles import Tile
from endoshot.kernels.dense.primitives import Norm, Stats


@triton.jit(do_not_specialize=["rows", "measure"])
def _conv1x1(
    x: tl.tensor, x_stride: tl.tensor, mean: tl.tensor, var: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    w: tl.tensor, w_output_stride: tl.tensor, w_input_stride: tl.tensor, out: tl.tensor,
    out_stride: tl.tensor, moments: tl.tensor, measure: tl.tensor, rows: tl.tensor, channels: tl.tensor,
    outputs: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    tile, output = place(outputs, COLUMNS)
    row = tile * ROWS + tl.arange(0, ROWS)
    live = row < rows
    y = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, channels, DEPTH):
        channel = start + tl.arange(0, DEPTH)
        real = channel < channels
        a = tl.load(cells(x, x_stride, row, channel), live[:, None] & real[None, :], 0.0)
        if mean is not None:
            scale, shift = affine(mean, var, gamma, beta, channel, real)
            a = activate(a, scale, shift).to(x.dtype.element_ty)
        source = w + channel[:, None] * w_input_stride + output[None, :] * w_output_stride
        y = tl.dot(a, tl.load(source, real[:, None] & (output < outputs), 0.0), y, input_precision="ieee")
    count = tl.minimum(rows - tile * ROWS, ROWS)
    store_measured(y, out, out_stride, row, live, output, outputs, moments, tile, count, measure)


def conv1x1(x: Tensor, norm: Norm | None, w: Tensor, out: Tensor, stats: Stats | None, tile: Tile) -> None:
    """Without `norm`, x is read as it is. `w` may be a transposed view."""
    rows, outputs = pixels(x), len(w)
    moments = partials(x, triton.cdiv(rows, tile.rows), 2, outputs)
    launch(
        _conv1x1, len(moments) * triton.cdiv(outputs, tile.columns), x, x.stride(2), *(norm or (None,) * 4),
        w, w.stride(0), w.stride(3), out, out.stride(2), moments, int(stats is not None), rows, x.shape[3],
        outputs, ROWS=tile.rows, COLUMNS=tile.columns, DEPTH=tile.depth, num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip
    merge_moments(moments, tile.rows, rows, stats)
