"""Both gradients of a reader's convolution in one pass over x.

Let `d[m, (tap, k)]` be dy at the output pixel that sees pixel m through that tap (for 1 x 1, dy itself). Then

    da[m, c] = d[m, :] @ w[:, c]        dw[:, c] = sum over m of d[m, :] * a[m, c]

so both products use the same tiles of d and x. A program keeps a few columns of w and dw, and walks down its
part of the rows. Tiles are powers of two, so the ninth tap of a 3 x 3 kernel has products of its own. The 1 x 1
kernel can serve two layers at once, which halves the passes over x and g.

Tiles of x, da and dw are held transposed, channels first. Each warp then owns whole channels, so their sums
stay within the warp, and d is the right operand of both products, so one copy of it in shared memory serves
both. `a` is a left operand in registers, but a later product is used in the step that computes it, which makes Hopper
wait for all: the assembler's fault that conv3x3.py describes cannot arise.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from endoshot.kernels.dense.gpu.backward.sums import ReaderSums, WeightSums, store_sums
from endoshot.kernels.dense.gpu.launch import launch, partials, pixels
from endoshot.kernels.dense.gpu.maps import affine, place, relu, widened
from endoshot.kernels.dense.gpu.tiles import Tile
from endoshot.kernels.dense.primitives import Norm, Sink

PROGRAMS = 108  # one for each multiprocessor of an A100; other lanes fill what is left of a larger chip
LEAST_SPAN = 448  # rows, roughly; with fewer, a part's copy of dw would be most of its traffic


class Convolution(NamedTuple):
    """The arguments of a convolution's backward pass."""

    x: Tensor
    norm: Norm
    w: Tensor
    dy: Tensor
    dw: Tensor
    sink: Sink


@triton.jit
def through_relu(
    da: tl.tensor, z: tl.tensor, values: tl.tensor, sum_dz: tl.tensor, sum_dzx: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """dz, and the sums with it added. da is zero in rows that are not live, as d is."""
    dz = tl.where(z <= 0, 0.0, da)
    return dz, sum_dz + tl.sum(dz, 1), sum_dzx + tl.sum(dz * values, 1)


@triton.jit(do_not_specialize=["rows"])
def _conv1x1_backward(
    x: tl.tensor, x_stride: tl.tensor, mean: tl.tensor, var: tl.tensor, g: tl.tensor, g_stride: tl.tensor,
    rows: tl.tensor, span: tl.tensor, channels: tl.tensor, gamma: tl.tensor, beta: tl.tensor, w: tl.tensor,
    w_stride: tl.tensor, dy: tl.tensor, dy_stride: tl.tensor, dws: tl.tensor, sums: tl.tensor,
    gamma2: tl.tensor, beta2: tl.tensor, w2: tl.tensor, w2_stride: tl.tensor, dy2: tl.tensor,
    dy2_stride: tl.tensor, dws2: tl.tensor, sums2: tl.tensor, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Arguments with a 2 are the second layer's. A layer's w and dws have the same stride."""
    part, channel = place(channels, COLUMNS)
    output = tl.arange(0, OUTPUTS)
    real = channel < channels
    scale, shift = affine(mean, var, gamma, beta, channel, real)
    weights = tl.load(w + channel[:, None] + output[None, :] * w_stride, real[:, None], 0.0)
    dw = tl.full((COLUMNS, OUTPUTS), 0.0, tl.float32)
    sum_dz = tl.full((COLUMNS,), 0.0, tl.float32)
    sum_dzx = tl.full((COLUMNS,), 0.0, tl.float32)
    if w2 is not None:
        scale2, shift2 = affine(mean, var, gamma2, beta2, channel, real)
        weights2 = tl.load(w2 + channel[:, None] + output[None, :] * w2_stride, real[:, None], 0.0)
        dw2, sum_dz2, sum_dzx2 = dw, sum_dz, sum_dzx

    stop = tl.minimum(part * span + span, rows)
    for start in tl.range(part * span, stop, ROWS, num_stages=STAGES):
        # One 64-bit offset a step and 32-bit ones within it, or the pointers would not fit into the registers.
        first, local = tl.cast(start, tl.int64), tl.arange(0, ROWS)
        live = local < stop - start
        owned = real[:, None] & live[None, :]
        values = tl.load(x + first * x_stride + (channel[:, None] + local[None, :] * x_stride), owned, 0.0)
        values = widened(values)
        d = tl.load(dy + first * dy_stride + (local[:, None] * dy_stride + output), live[:, None], 0.0)
        da = tl.dot(weights, tl.trans(d), input_precision="ieee")
        z = values * scale[:, None] + shift[:, None]
        dz, sum_dz, sum_dzx = through_relu(da, z, values, sum_dz, sum_dzx)
        dw = tl.dot(relu(z).to(d.dtype), d, dw, input_precision="ieee")
        gradient = scale[:, None] * dz
        if w2 is not None:
            d = tl.load(dy2 + first * dy2_stride + (local[:, None] * dy2_stride + output), live[:, None], 0.0)
            da = tl.dot(weights2, tl.trans(d), input_precision="ieee")
            z = values * scale2[:, None] + shift2[:, None]
            dz, sum_dz2, sum_dzx2 = through_relu(da, z, values, sum_dz2, sum_dzx2)
            dw2 = tl.dot(relu(z).to(d.dtype), d, dw2, input_precision="ieee")
            gradient += scale2[:, None] * dz
        target = g + first * g_stride + (channel[:, None] + local[None, :] * g_stride)
        tl.store(target, widened(tl.load(target, owned, 0.0), gradient), owned)

    own = part * OUTPUTS + output[None, :]
    store_sums(sums, part, channel, channels, sum_dz, sum_dzx, mean)
    tl.store(dws + channel[:, None] + own * w_stride, dw, real[:, None])
    if w2 is not None:
        store_sums(sums2, part, channel, channels, sum_dz2, sum_dzx2, mean)
        tl.store(dws2 + channel[:, None] + own * w2_stride, dw2, real[:, None])


@triton.jit
def _load_taps(
    dy: tl.tensor, STRIDE: tl.constexpr, start: tl.tensor, stop: tl.tensor, term: tl.tensor, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`d[start : start + ROWS, term]`, where `term = tap * OUTPUTS + k`. Rows from `stop` on are zero."""
    local, term = tl.arange(0, ROWS)[:, None], term[None, :]
    down, right = 1 - term // (3 * OUTPUTS), 1 - term // OUTPUTS % 3
    # Unsigned, a division is shorter and one comparison tests both ends of a range.
    row = (start + local).to(tl.uint32)
    line, column = row // WIDTH % HEIGHT + down.to(tl.uint32), row % WIDTH + right.to(tl.uint32)
    around = local * STRIDE + ((down * WIDTH + right) * STRIDE + term % OUTPUTS)
    inside = (line < HEIGHT) & (column < WIDTH) & (local < stop - start)
    return tl.load(dy + tl.cast(start, tl.int64) * STRIDE + around, inside, 0.0)


@triton.jit
def _weight_offsets(
    term: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    return channel[:, None] + (term % OUTPUTS * 9 + term // OUTPUTS)[None, :] * CHANNELS


@triton.jit(do_not_specialize=["rows"])
def _conv3x3_backward(
    x: tl.tensor, x_stride: tl.constexpr, mean: tl.tensor, var: tl.tensor, gamma: tl.tensor, beta: tl.tensor,
    w: tl.tensor, dy: tl.tensor, dy_stride: tl.constexpr, g: tl.tensor, g_stride: tl.constexpr, dws: tl.tensor,
    sums: tl.tensor, rows: tl.tensor, span: tl.tensor, height: tl.constexpr, width: tl.constexpr,
    CHANNELS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """It is compiled for each block's map, as finding the taps would otherwise be a third of its instructions."""
    tl.static_assert(CHANNELS % COLUMNS == 0)
    part, channel = place(CHANNELS, COLUMNS)
    scale, shift = affine(mean, var, gamma, beta, channel, channel < CHANNELS)
    term, ninth = tl.arange(0, 8 * OUTPUTS), 8 * OUTPUTS + tl.arange(0, OUTPUTS)
    weights = tl.load(w + _weight_offsets(term, channel, CHANNELS, OUTPUTS))
    ninth_weights = tl.load(w + _weight_offsets(ninth, channel, CHANNELS, OUTPUTS))
    dw = tl.full((COLUMNS, 8 * OUTPUTS), 0.0, tl.float32)
    ninth_dw = tl.full((COLUMNS, OUTPUTS), 0.0, tl.float32)
    sum_dz = tl.full((COLUMNS,), 0.0, tl.float32)
    sum_dzx = tl.full((COLUMNS,), 0.0, tl.float32)

    stop = tl.minimum(part * span + span, rows)
    for start in tl.range(part * span, stop, ROWS, num_stages=STAGES):
        row = start + tl.arange(0, ROWS)
        live, pixel = (row < stop)[None, :], row.to(tl.int64)[None, :]
        values = widened(tl.load(x + channel[:, None] + pixel * x_stride, live, 0.0))
        z = values * scale[:, None] + shift[:, None]
        d = _load_taps(dy, dy_stride, start, stop, term, height, width, OUTPUTS, ROWS)
        ninth_d = _load_taps(dy, dy_stride, start, stop, ninth, height, width, OUTPUTS, ROWS)
        a = relu(z).to(d.dtype)
        dw = tl.dot(a, d, dw, input_precision="ieee")
        ninth_dw = tl.dot(a, ninth_d, ninth_dw, input_precision="ieee")
        da = tl.dot(weights, tl.trans(d), input_precision="ieee")
        da = tl.dot(ninth_weights, tl.trans(ninth_d), da, input_precision="ieee")
        dz, sum_dz, sum_dzx = through_relu(da, z, values, sum_dz, sum_dzx)
        gradient, target = scale[:, None] * dz, g + channel[:, None] + pixel * g_stride
        tl.store(target, gradient, live)

    store_sums(sums, part, channel, CHANNELS, sum_dz, sum_dzx, mean)
    own = dws + part * OUTPUTS * 9 * CHANNELS
    tl.store(own + _weight_offsets(term, channel, CHANNELS, OUTPUTS), dw)
    tl.store(own + _weight_offsets(ninth, channel, CHANNELS, OUTPUTS), ninth_dw)


def part_span(rows: int, across: int) -> int:
    """The rows in one part of a weight gradient that has `across` programs side by side."""
    parts = min(max(PROGRAMS // across, 1), triton.cdiv(rows, LEAST_SPAN))
    return triton.cdiv(rows, parts * 64) * 64


def span_of(x: Tensor) -> int:
    # Parts are not tuned: with few other lanes, a kernel would ask for traffic that slows many.
    return part_span(pixels(x), triton.cdiv(x.shape[3], 64))


def empty_parts(dw: Tensor, x: Tensor) -> WeightSums:
    """Room for the parts of dw that a pass over x gives."""
    return WeightSums(partials(x, triton.cdiv(pixels(x), span_of(x)), *dw.shape), dw)


def launch_conv1x1_backward(
    layers: Sequence[Convolution], weights: Sequence[WeightSums], tile: Tile
) -> list[ReaderSums]:
    """The one launch that convolves, for the first layer's channels. A second layer may read more than those."""
    x, norm, w, _, _, sink = layers[0]
    parts, channels = len(weights[0].dws), x.shape[3]
    readers = [ReaderSums(partials(x, parts, 2, channels), layer.norm, layer.sink) for layer in layers]
    own: list[Any] = []
    for layer, (dws, _), reader in zip(layers, weights, readers, strict=True):
        own += layer.norm.gamma, layer.norm.beta, layer.w[..., :channels], layer.w.stride(0)
        own += layer.dy, layer.dy.stride(2), dws[..., :channels], reader.sums
    launch(
        _conv1x1_backward, parts * triton.cdiv(channels, tile.columns), x, x.stride(2), norm.mean, norm.var,
        sink.g, sink.g.stride(2), pixels(x), span_of(x), channels, *own, *[None] * (16 - len(own)),
        OUTPUTS=len(w), ROWS=tile.rows, COLUMNS=tile.columns, STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    return readers


def launch_conv_backward(layer: Convolution, tile: Tile) -> tuple[ReaderSums, WeightSums]:
    """The one launch that convolves, for one layer whose number of outputs is a power of two."""
    x, norm, w, dy, dw, sink = layer
    weights, channels = empty_parts(dw, x), x.shape[3]
    if w.shape[1] == 1:
        return launch_conv1x1_backward([layer], [weights], tile)[0], weights
    sums = partials(x, len(weights.dws), 2, channels)
    launch(
        _conv3x3_backward, len(sums) * (channels // tile.columns), x, x.stride(2), *norm, w, dy, dy.stride(2),
        sink.g, sink.g.stride(2), weights.dws, sums, pixels(x), span_of(x), *x.shape[1:3], CHANNELS=channels,
        OUTPUTS=len(w), ROWS=tile.rows, COLUMNS=tile.columns, STAGES=tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    return ReaderSums(sums, norm, sink), weights
