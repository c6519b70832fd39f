"""Both gradients of a reader's convolution in one pass over x.

Let `d[m, (tap, k)]` be dy at the output pixel that sees pixel m through that tap (for 1 x 1, dy itself). Then

    da[m, c] = d[m, :] @ w[:, c]        dw[:, c] = sum over m of d[m, :] * a[m, c]

so both products use the same tiles of d and x. A program keeps a few columns of w and dw, and walks down its
part of the rows. Tiles are powers of two, so the ninth tap of a 3 x 3 kernel has products of its own.

Tiles of x, da and dw are held transposed, channels first. Each warp then owns whole channels, so their sums
stay within the warp, and d is the right operand of both products, so one copy of it in shared memory serves
both.
"""

import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.launch import launch, partials, pixels
from endoshot.kernels.dense.gpu.maps import activate, affine, cells, place
from endoshot.kernels.dense.gpu.sums import store_sums, sum_reader
from endoshot.kernels.dense.gpu.tiles import Tile
from endoshot.kernels.dense.primitives import Norm, Sink

PROGRAMS = 108  # one for each multiprocessor of an A100; other lanes fill what is left of a larger chip
LEAST_SPAN = 448  # rows, roughly; with fewer, a part's copy of dw would be most of its traffic


@triton.jit
def _load_taps(
    dy: tl.tensor, stride: tl.tensor, row: tl.tensor, live: tl.tensor, term: tl.tensor, height: tl.tensor,
    width: tl.tensor, OUTPUTS: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`d[row, term]`, where `term = tap * OUTPUTS + k`."""
    inside = live[:, None]
    if TAPS == 9:
        down, right = 1 - term // (3 * OUTPUTS), 1 - term // OUTPUTS % 3
        line = (row // width % height)[:, None] + down[None, :]
        column = (row % width)[:, None] + right[None, :]
        inside = inside & (line >= 0) & (line < height) & (column >= 0) & (column < width)
        term = (down * width + right) * stride + term % OUTPUTS
    return tl.load(cells(dy, stride, row, term), inside, 0.0)


@triton.jit
def _weight_offsets(
    term: tl.tensor, channel: tl.tensor, channels: tl.tensor, OUTPUTS: tl.constexpr, TAPS: tl.constexpr
) -> tl.tensor:
    return channel[:, None] + (term % OUTPUTS * TAPS + term // OUTPUTS)[None, :] * channels


@triton.jit(do_not_specialize=["rows", "height", "width"])
def _conv_backward(
    x: tl.tensor, x_stride: tl.tensor, mean: tl.tensor, var: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    w: tl.tensor, dy: tl.tensor, dy_stride: tl.tensor, g: tl.tensor, g_stride: tl.tensor, dws: tl.tensor,
    sums: tl.tensor, rows: tl.tensor, span: tl.tensor, height: tl.tensor, width: tl.tensor,
    channels: tl.tensor, OUTPUTS: tl.constexpr, TAPS: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    TERMS: tl.constexpr = 8 * OUTPUTS if TAPS == 9 else OUTPUTS
    part, channel = place(channels, COLUMNS)
    real = channel < channels
    scale, shift = affine(mean, var, gamma, beta, channel, real)
    scale, shift = scale[:, None], shift[:, None]
    centre = tl.load(mean + channel, real, 0.0)[:, None]
    term = tl.arange(0, TERMS)
    weights = tl.load(w + _weight_offsets(term, channel, channels, OUTPUTS, TAPS), real[:, None], 0.0)
    dw = tl.full((COLUMNS, TERMS), 0.0, tl.float32)
    if TAPS == 9:
        ninth = TERMS + tl.arange(0, OUTPUTS)
        ninth_weights = tl.load(
            w + _weight_offsets(ninth, channel, channels, OUTPUTS, TAPS), real[:, None], 0.0
        )
        ninth_dw = tl.full((COLUMNS, OUTPUTS), 0.0, tl.float32)
    sum_dz = tl.full((COLUMNS,), 0.0, tl.float32)
    sum_dzx = tl.full((COLUMNS,), 0.0, tl.float32)

    stop = tl.minimum(part * span + span, rows)
    for start in tl.range(part * span, stop, ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)
        live = row < stop
        owned = real[:, None] & live[None, :]
        pixel = row.to(tl.int64)[None, :]
        values = tl.load(x + channel[:, None] + pixel * x_stride, owned, 0.0).to(tl.float32)
        a = activate(values, scale, shift)
        operand = a.to(x.dtype.element_ty)
        # d is zero in rows that are not live, so they add nothing to any sum.
        d = _load_taps(dy, dy_stride, row, live, term, height, width, OUTPUTS, TAPS)
        dw = tl.dot(operand, d, dw, input_precision="ieee")
        da = tl.dot(weights, tl.trans(d), input_precision="ieee")
        if TAPS == 9:
            ninth_d = _load_taps(dy, dy_stride, row, live, ninth, height, width, OUTPUTS, TAPS)
            ninth_dw = tl.dot(operand, ninth_d, ninth_dw, input_precision="ieee")
            da = tl.dot(ninth_weights, tl.trans(ninth_d), da, input_precision="ieee")
        dz = tl.where(a > 0, da, 0.0)
        sum_dz += tl.sum(dz, 1)
        sum_dzx += tl.sum(dz * (values - centre), 1)
        target = g + channel[:, None] + pixel * g_stride
        gradient = scale * dz
        if ADD:
            gradient += tl.load(target, owned, 0.0).to(tl.float32)
        tl.store(target, gradient, owned)

    store_sums(sums, part, channel, channels, sum_dz, sum_dzx)
    own = dws + part * OUTPUTS * TAPS * channels
    tl.store(own + _weight_offsets(term, channel, channels, OUTPUTS, TAPS), dw, real[:, None])
    if TAPS == 9:
        tl.store(own + _weight_offsets(ninth, channel, channels, OUTPUTS, TAPS), ninth_dw, real[:, None])


def part_span(rows: int, across: int) -> int:
    """The rows in one part of a weight gradient that has `across` programs side by side."""
    parts = min(max(PROGRAMS // across, 1), triton.cdiv(rows, LEAST_SPAN))
    return triton.cdiv(rows, parts * 64) * 64


def conv_backward(
    x: Tensor, norm: Norm, w: Tensor, dy: Tensor, dw: Tensor, sink: Sink, add: bool, tile: Tile
) -> None:
    """For a 1 x 1 or 3 x 3 kernel whose number of outputs is a power of two."""
    rows, channels = pixels(x), x.shape[3]
    # Parts are not tuned: timed alone, a kernel would ask for traffic that slows the other lanes.
    span = part_span(rows, triton.cdiv(channels, 64))
    parts = triton.cdiv(rows, span)
    dws, sums = partials(x, parts, dw.numel()), partials(x, parts, 2, channels)
    launch(
        _conv_backward, parts * triton.cdiv(channels, tile.columns), x, x.stride(2), *norm, w, dy,
        dy.stride(2), sink.g, sink.g.stride(2), dws, sums, rows, span, *x.shape[1:], OUTPUTS=len(w),
        TAPS=w.shape[1] * w.shape[2], ADD=add, ROWS=tile.rows, COLUMNS=tile.columns, STAGES=tile.stages,
        num_warps=tile.warps,
    )  # fmt: skip
    sum_reader(sums, norm, sink, add, dws, dw)
