"""From the frame store to a batch in one pass: gather, crop, resize, flip and normalise.

A plan has one row for each frame of the batch: (frame, top, left, height, width, flip).
"""

from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from endoshot import _native

MEAN = (0.485, 0.456, 0.406)
DEVIATION = (0.229, 0.224, 0.225)
VALUES_PER_TILE = 512  # 4 a thread in four warps, each of which reads four bytes of the store

if find_spec("triton"):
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
    def _blend(
        row: tl.tensor, near: tl.tensor, far: tl.tensor, weight: tl.tensor, mask: tl.tensor
    ) -> tl.tensor:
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


def gather_reference(frames: Tensor, plan: Tensor, out: Tensor) -> None:
    """`gather` in plain torch, a frame at a time."""
    mean, deviation = torch.tensor([MEAN, DEVIATION], device=frames.device)
    for slot, (frame, top, left, height, width, flip) in enumerate(plan.tolist()):
        crop = frames[frame, top : top + height, left : left + width].permute(2, 0, 1).float()
        resized = F.interpolate(crop[None], frames.shape[1:3], mode="bilinear", align_corners=False)[0]
        pixels = (resized.flip(2) if flip else resized).permute(1, 2, 0)
        out[slot] = (pixels / 255 - mean) / deviation


def gather_triton(frames: Tensor, plan: Tensor, out: Tensor) -> None:
    """`gather` through the Triton kernel."""
    stored, height, width, channels = frames.shape
    if channels != 3 or plan.shape[1:] != (6,) or out.shape != (len(plan), height, width, 3):
        raise ValueError("gather takes frames [F, H, W, 3], a plan [B, 6] and an output [B, H, W, 3]")
    if frames.dtype != torch.uint8 or plan.dtype != torch.int64 or not out.is_floating_point():
        raise TypeError("gather takes uint8 frames, an int64 plan and a floating-point output")
    if not (frames.is_contiguous() and out.is_contiguous() and plan.stride(1) == 1):
        raise TypeError("gather takes contiguous frames, plan rows and output")
    grid = (len(plan) * triton.cdiv(height * width * 3, VALUES_PER_TILE),)
    gather_kernel[grid](
        frames, plan, out, stored, plan.stride(0), height, width, MEAN, DEVIATION, VALUES_PER_TILE
    )


def gather_native(frames: Tensor, plan: Tensor, out: Tensor) -> None:
    """`gather` into float32 through the C++ kernel, on torch's number of threads."""
    _native.gather(frames.numpy(), plan.numpy(), out.numpy(), MEAN, DEVIATION, torch.get_num_threads())


def gather(frames: Tensor, plan: Tensor, out: Tensor) -> None:
    """Fill contiguous `out` [B, H, W, 3] from uint8 `frames` [F, H, W, 3] as int64 `plan` [B, 6] says.

    Each box is resized to H x W (bilinear, corners not aligned), flipped left to right if asked, and
    normalised by MEAN and DEVIATION. A full box gives the stored pixels exactly. A row that points outside
    `frames` raises IndexError on a CPU. On a GPU, where raising would mean waiting, it gives a frame of NaN.
    """
    if frames.is_cuda:
        gather_triton(frames, plan, out)
    elif out.dtype == torch.float32:
        gather_native(frames, plan, out)
    else:
        exact = torch.empty_like(out, dtype=torch.float32)
        gather_native(frames, plan, exact)
        out.copy_(exact)
