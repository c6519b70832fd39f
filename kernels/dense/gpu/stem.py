"""The stem, as a product with each output pixel's patch of the image.

Images are padded to four channels, and the kernel to 8 x 8. A line of a patch is then 32 values that lie together and
aligned, and needs no mask.
"""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.backward.conv_backward import part_span
from endoshot.kernels.dense.gpu.backward.sums import sum_weights
from endoshot.kernels.dense.gpu.forward.statistics import merge_moments, store_measured
from endoshot.kernels.dense.gpu.launch import launch, partials, pixels
from endoshot.kernels.dense.gpu.maps import cells, place
from endoshot.kernels.dense.gpu.tiles import Tile, tile_for
from endoshot.kernels.dense.primitives import Stats

LINE, TERMS = tl.constexpr(32), tl.constexpr(256)  # values in a patch's line, and in a patch
TILE, BACKWARD_TILE = Tile(128, 64, 32, 4, 3), Tile(32, 256, 0, 4, 3)


@triton.jit
def _patches(
    padded: tl.tensor, row: tl.tensor, term: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """`height` and `width` are the result's. A padded line has `width + 3` pairs of pixels."""
    line = row // width
    pair = (line * 2 + line // height * 6) * (width + 3) + row % width
    return cells(padded, 8, pair, term // LINE * (width + 3) * 8 + term % LINE)


@triton.jit(do_not_specialize=["rows", "height", "width", "measure"])
def _stem(
    padded: tl.tensor, w: tl.tensor, out: tl.tensor, out_stride: tl.tensor, moments: tl.tensor, measure: tl.tensor,
    rows: tl.tensor, height: tl.tensor, width: tl.tensor, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The result is held transposed, as in conv1x1.py."""
    tile, output, term = tl.program_id(0), tl.arange(0, OUTPUTS), tl.arange(0, LINE)
    row = tile * ROWS + tl.arange(0, ROWS)
    first = _patches(padded, tl.minimum(row, rows - 1), term, height, width)
    y = tl.full((OUTPUTS, ROWS), 0.0, tl.float32)
    for line in range(7):
        taken = tl.load(cells(w + line * LINE, TERMS, output, term))
        y = tl.dot(taken, tl.trans(tl.load(first + line * (width + 3) * 8)), y, input_precision="ieee")
    count = tl.minimum(rows - tile * ROWS, ROWS)
    store_measured(
        tl.trans(y), out, out_stride, row, row < rows, output, OUTPUTS, moments, tile, count, measure
    )


@triton.jit(do_not_specialize=["rows", "height", "width"])
def _stem_backward(
    padded: tl.tensor, dy: tl.tensor, dy_stride: tl.tensor, dws: tl.tensor, rows: tl.tensor, span: tl.tensor,
    height: tl.tensor, width: tl.tensor, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    part, term = place(TERMS, COLUMNS)
    output = tl.arange(0, OUTPUTS)
    dw = tl.full((OUTPUTS, COLUMNS), 0.0, tl.float32)
    stop = tl.minimum(part * span + span, rows)
    for start in range(part * span, stop, ROWS):
        row = start + tl.arange(0, ROWS)
        d = tl.load(cells(dy, dy_stride, row, output), (row < stop)[:, None], 0.0)
        patches = tl.load(_patches(padded, tl.minimum(row, rows - 1), term, height, width))
        dw = tl.dot(tl.trans(d), patches, dw, input_precision="ieee")
    tl.store(cells(dws, TERMS, part * OUTPUTS + output, term), dw)


def stem(images: Tensor, w: Tensor, out: Tensor, stats: Stats | None) -> None:
    rows, tile = pixels(out), tile_for(images, TILE)
    moments = partials(images, triton.cdiv(rows, tile.rows), 2, len(w))
    launch(
        _stem, len(moments), _padded(images), F.pad(w, (0, 1) * 3).contiguous(), out, out.stride(2), moments,
        int(stats is not None), rows, *out.shape[1:3], OUTPUTS=len(w), ROWS=tile.rows, num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip
    merge_moments(moments, tile.rows, rows, stats)


def stem_backward(images: Tensor, dy: Tensor, dw: Tensor) -> None:
    rows, tile = pixels(dy), tile_for(images, BACKWARD_TILE)
    across = TERMS.value // tile.columns
    span, whole = part_span(rows, across), partials(images, len(dw), 8, 8, 4)
    dws = partials(images, triton.cdiv(rows, span), whole.numel())
    launch(
        _stem_backward, len(dws) * across, _padded(images), dy, dy.stride(2), dws, rows, span, *dy.shape[1:3],
        OUTPUTS=len(dw), ROWS=tile.rows, COLUMNS=tile.columns, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    sum_weights(dws, whole)
    dw.copy_(whole[:, :7, :7, :3])


def _padded(images: Tensor) -> Tensor:
    _, height, width, _ = images.shape
    return F.pad(images, (0, 1, 3, 3 + width % 2, 3, 3 + height % 2)).contiguous()
