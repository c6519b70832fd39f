"""The Triton kernel of gather, augmentation and normalisation. kernels/gather.py has the formula and the launcher."""

import triton
import triton.language as tl


@triton.jit
def _taps(position: tl.tensor, extent: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The two positions that a resize from `extent` to SIZE blends, and the second's weight."""
    # A correctly rounded division makes the scale of a full box exactly 1.
    scale = tl.div_rn(extent.to(tl.float32), tl.full((), SIZE, tl.float32))
    source = tl.maximum(scale * (position.to(tl.float32) + 0.5) - 0.5, 0.0)
    near = tl.minimum(source.to(tl.int32), extent - 1)
    return near, tl.minimum(near + 1, extent - 1), source - near.to(tl.float32)


@triton.jit
def _blend(row: tl.tensor, near: tl.tensor, far: tl.tensor, weight: tl.tensor, mask: tl.tensor) -> tl.tensor:
    start = tl.load(row + 3 * near, mask=mask, other=0).to(tl.float32)
    end = tl.load(row + 3 * far, mask=mask, other=0).to(tl.float32)
    return start + weight * (end - start)


@triton.jit
def gather_kernel(
    frames: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    stored: tl.int64,
    plan_stride: tl.int64,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    MEAN: tl.constexpr,
    DEVIATION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program for TILE consecutive values of one output frame, so that stores are contiguous."""
    VALUES: tl.constexpr = HEIGHT * WIDTH * 3
    TILES: tl.constexpr = (VALUES + TILE - 1) // TILE
    slot = (tl.program_id(0) // TILES).to(tl.int64)
    entry = plan + slot * plan_stride
    frame, top, left = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    height, width, flip = tl.load(entry + 3), tl.load(entry + 4), tl.load(entry + 5)
    valid = (frame >= 0) & (frame < stored)
    valid &= (top >= 0) & (height > 0) & (height <= HEIGHT - top)
    valid &= (left >= 0) & (width > 0) & (width <= WIDTH - left)

    index = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    channel = index % 3
    x = index // 3 % WIDTH
    above, below, down = _taps(index // (3 * WIDTH), height.to(tl.int32), HEIGHT)
    near, far, across = _taps(tl.where(flip != 0, WIDTH - 1 - x, x), width.to(tl.int32), WIDTH)
    corner = frames + frame * VALUES + (top * WIDTH + left) * 3 + channel
    readable = (index < VALUES) & valid
    upper = _blend(corner + above * (3 * WIDTH), near, far, across, readable)
    lower = _blend(corner + below * (3 * WIDTH), near, far, across, readable)
    level = tl.div_rn(upper + down * (lower - upper), tl.full((), 255, tl.float32))

    mean = tl.where(channel == 0, MEAN[0], tl.where(channel == 1, MEAN[1], MEAN[2]))
    deviation = tl.where(channel == 0, DEVIATION[0], tl.where(channel == 1, DEVIATION[1], DEVIATION[2]))
    value = tl.where(valid, tl.div_rn(level - mean, deviation), float("nan"))
    tl.store(out + slot * VALUES + index, value.to(out.dtype.element_ty), mask=index < VALUES)
