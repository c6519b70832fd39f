"""The part of a map's gradient that flows through its statistics: `g -= (sum_g + xhat * sum_gx) / M`."""

import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.launch import launch, pixels
from endoshot.kernels.dense.gpu.maps import EPSILON, cells, place
from endoshot.kernels.dense.primitives import Stats

ROWS, COLUMNS = 128, 32  # a layer's own channels are 32 wide


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    x: tl.tensor, x_stride: tl.tensor, mean: tl.tensor, var: tl.tensor, g: tl.tensor, g_stride: tl.tensor,
    sum_g: tl.tensor, sum_gx: tl.tensor, rows: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile, channel = place(channels, COLUMNS)
    row = tile * ROWS + tl.arange(0, ROWS)
    real = channel < channels
    owned = (row < rows)[:, None] & real
    slope = (
        tl.load(sum_gx + channel, real, 0.0) * tl.rsqrt(tl.load(var + channel, real, 0.0) + EPSILON) / rows
    )
    level = tl.load(sum_g + channel, real, 0.0) / rows
    values = tl.load(cells(x, x_stride, row, channel), owned, 0.0).to(tl.float32)
    through = level[None, :] + slope[None, :] * (values - tl.load(mean + channel, real, 0.0)[None, :])
    target = cells(g, g_stride, row, channel)
    tl.store(target, tl.load(target, owned, 0.0).to(tl.float32) - through, owned)


def norm_backward(x: Tensor, stats: Stats, g: Tensor, sum_g: Tensor, sum_gx: Tensor) -> None:
    rows, channels = pixels(x), x.shape[3]
    launch(
        _norm_backward, triton.cdiv(rows, ROWS) * triton.cdiv(channels, COLUMNS), x, x.stride(2), *stats, g,
        g.stride(2), sum_g, sum_gx, rows, channels, ROWS=ROWS, COLUMNS=COLUMNS, num_warps=8,
    )  # fmt: skip
