"""Batch statistics: each tile's moments are taken as it is stored, and a second launch merges them."""

import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.launch import launch
from endoshot.kernels.dense.gpu.maps import cells
from endoshot.kernels.dense.primitives import Stats

COLUMNS = 16


@triton.jit
def store_measured(
    y: tl.tensor, out: tl.tensor, stride: tl.tensor, row: tl.tensor, live: tl.tensor, channel: tl.tensor,
    channels: tl.tensor, moments: tl.tensor, tile: tl.tensor, count: tl.tensor, measure: tl.tensor,
) -> None:  # fmt: skip
    """Store the `count` live rows of y. If `measure`, `moments[tile]` gets the mean of the rounded values and
    their summed squared distance from it, which unlike a sum of squares does not cancel."""
    real = channel < channels
    y = y.to(out.dtype.element_ty)
    tl.store(cells(out, stride, row, channel), y, live[:, None] & real[None, :])
    if measure != 0:
        stored = tl.where(live[:, None], y.to(tl.float32), 0.0)
        mean = tl.sum(stored, 0) / count
        distance = tl.where(live[:, None], stored - mean[None, :], 0.0)
        tl.store(moments + 2 * tile * channels + channel, mean, real)
        tl.store(moments + (2 * tile + 1) * channels + channel, tl.sum(distance * distance, 0), real)


@triton.jit(do_not_specialize=["tiles", "span", "rows"])
def _merge_moments(
    moments: tl.tensor, mean: tl.tensor, var: tl.tensor, tiles: tl.tensor, span: tl.tensor, rows: tl.tensor,
    channels: tl.tensor, TILES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    # Measuring from the first tile's mean keeps one pass accurate however far the mean is from zero.
    origin = tl.load(moments + channel)
    first = tl.full((TILES, COLUMNS), 0.0, tl.float32)
    second = tl.full((TILES, COLUMNS), 0.0, tl.float32)
    for start in range(0, tiles, TILES):
        tile = start + tl.arange(0, TILES)[:, None]
        count = tl.where(tile < tiles, tl.minimum(rows - tile * span, span), 0)
        source = moments + 2 * tile * channels + channel[None, :]
        distance = tl.load(source, tile < tiles, 0.0) - origin[None, :]
        first += count * distance
        second += tl.load(source + channels, tile < tiles, 0.0) + count * distance * distance
    offset = tl.sum(first, 0) / rows
    tl.store(mean + channel, origin + offset)
    tl.store(var + channel, tl.maximum(tl.sum(second, 0) / rows - offset * offset, 0.0, tl.PropagateNan.ALL))


def merge_moments(moments: Tensor, span: int, rows: int, stats: Stats | None) -> None:
    """Fill `stats`, if given, from the `[tiles, 2, C]` moments of tiles of `span` rows."""
    if stats is not None:
        tiles, _, channels = moments.shape
        launch(
            _merge_moments, channels // COLUMNS, moments, *stats, tiles, span, rows, channels, TILES=256,
            COLUMNS=COLUMNS, num_warps=8,
        )  # fmt: skip
