"""The 3 x 3 convolution, normalising on load and measuring on store.

With only 32 outputs, loading and normalising the input once per tap would cost more than the products. So the
three taps of a kernel row share one load, and the sideways shift is applied to their results:

    p[j][m] = sum over i of a[m + (i - 1) * W] @ w[:, i, j].T
    out[m] = p[0][m - 1] + p[1][m] + p[2][m + 1]

A tile's first and last rows serve only as neighbours, so tiles overlap by two rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.forward.affine import affine_table, table_cells
from endoshot.kernels.dense.gpu.forward.statistics import Moments, merge_moments, store_measured
from endoshot.kernels.dense.gpu.launch import launch, partials, pixels
from endoshot.kernels.dense.gpu.maps import activate, cells, place
from endoshot.kernels.dense.gpu.tiles import Tile
from endoshot.kernels.dense.primitives import Norm, Stats


@triton.jit(do_not_specialize=["rows", "height", "width", "measure"])
def _conv3x3(
    x: tl.tensor, x_stride: tl.tensor, table: tl.tensor, w: tl.tensor, out: tl.tensor, out_stride: tl.tensor,
    moments: tl.tensor, measure: tl.tensor, rows: tl.tensor, height: tl.tensor, width: tl.tensor,
    CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    tl.static_assert(CHANNELS % DEPTH == 0)
    tl.static_assert(OUTPUTS % COLUMNS == 0)
    tile, output = place(OUTPUTS, COLUMNS)
    local = tl.arange(0, ROWS)
    row = tile * (ROWS - 2) + local - 1
    exists = (row >= 0) & (row < rows)
    # A row that does not exist is given a line that is outside its frame for every tap.
    line, column = tl.where(exists, row // width % height, -2), row % width
    channel = tl.arange(0, DEPTH)
    pixels = cells(x, x_stride, row, channel)
    taps = w + output[None, :] * 9 * CHANNELS + channel[:, None]
    left = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    middle = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    right = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for step in range(3 * CHANNELS // DEPTH):
        i, start = step // (CHANNELS // DEPTH), step % (CHANNELS // DEPTH) * DEPTH
        inside = ((line + (i - 1)).to(tl.uint32) < height.to(tl.uint32))[:, None]
        scale, shift = tl.split(tl.load(table_cells(table + 2 * start, channel)))
        a = tl.load(pixels + (tl.cast((i - 1) * width, tl.int64) * x_stride + start), inside, 0.0)
        # A product masks two 16-bit values at once, where a selection would take them apart.
        a = activate(a, scale, shift).to(x.dtype.element_ty) * inside.to(x.dtype.element_ty)
        first = taps + (3 * i * CHANNELS + start)
        left = tl.dot(a, tl.load(first), left, input_precision="ieee")
        middle = tl.dot(a, tl.load(first + CHANNELS), middle, input_precision="ieee")
        right = tl.dot(a, tl.load(first + 2 * CHANNELS), right, input_precision="ieee")
        # This changes no value that is used. It makes Hopper wait for the products here: with them in flight,
        # ptxas before 13.3 lets the next step overwrite the registers that hold `a` (Triton issue 9433).
        # A selection would do as well, but Triton cannot compile one on an accumulator for sm_100.
        right *= exists[:, None].to(tl.float32)
    before = tl.broadcast_to(tl.maximum(local - 1, 0)[:, None], (ROWS, COLUMNS))
    after = tl.broadcast_to(tl.minimum(local + 1, ROWS - 1)[:, None], (ROWS, COLUMNS))
    y = middle + tl.where(column[:, None] > 0, tl.gather(left, before, 0), 0.0)
    y += tl.where(column[:, None] < width - 1, tl.gather(right, after, 0), 0.0)
    live = exists & (local > 0) & (local < ROWS - 1)
    count = tl.minimum(rows - tile * (ROWS - 2), ROWS - 2)
    store_measured(y, out, out_stride, row, live, output, OUTPUTS, moments, tile, count, measure)


def launch_conv3x3(x: Tensor, table: Tensor, w: Tensor, out: Tensor, measure: bool, tile: Tile) -> Moments:
    """The one launch that convolves."""
    rows, span, outputs = pixels(x), tile.rows - 2, len(w)
    moments = partials(x, triton.cdiv(rows, span), 2, outputs)
    launch(
        _conv3x3, len(moments) * (outputs // tile.columns), x, x.stride(2), table, w, out, out.stride(2),
        moments, int(measure), rows, *x.shape[1:3], CHANNELS=x.shape[3], OUTPUTS=outputs, ROWS=tile.rows,
        COLUMNS=tile.columns, DEPTH=tile.depth, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return Moments(moments, span, rows)


def conv3x3(x: Tensor, norm: Norm, w: Tensor, out: Tensor, stats: Stats | None, tile: Tile) -> None:
    merge_moments(*launch_conv3x3(x, affine_table(norm), w, out, stats is not None, tile), stats)
