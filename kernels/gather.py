"""From the frame store to a batch in one pass: gather, crop, resize, flip and normalise.

A plan has one row for each frame of the batch: (frame, top, left, height, width, flip).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from endoshot import _native

MEAN = (0.485, 0.456, 0.406)
DEVIATION = (0.229, 0.224, 0.225)
VALUES_PER_TILE = 512  # 4 a thread in four warps, each of which reads four bytes of the store


class Colours(NamedTuple):
    """Of red, green and blue, on a scale from 0 to 1."""

    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]


IMAGENET = Colours(MEAN, DEVIATION)


def gather_reference(frames: Tensor, plan: Tensor, out: Tensor, colours: Colours = IMAGENET) -> None:
    """`gather` in plain torch, a frame at a time."""
    mean, deviation = torch.tensor(colours, device=frames.device)
    for slot, (frame, top, left, height, width, flip) in enumerate(plan.tolist()):
        crop = frames[frame, top : top + height, left : left + width].permute(2, 0, 1).float()
        resized = F.interpolate(crop[None], frames.shape[1:3], mode="bilinear", align_corners=False)[0]
        pixels = (resized.flip(2) if flip else resized).permute(1, 2, 0)
        out[slot] = (pixels / 255 - mean) / deviation


def gather_triton(frames: Tensor, plan: Tensor, out: Tensor, colours: Colours = IMAGENET) -> None:
    """`gather` through the Triton kernel."""
    import triton

    from endoshot.kernels.gpu.gather import gather_kernel

    stored, height, width, channels = frames.shape
    if channels != 3 or plan.shape[1:] != (6,) or out.shape != (len(plan), height, width, 3):
        raise ValueError("gather takes frames [F, H, W, 3], a plan [B, 6] and an output [B, H, W, 3]")
    if frames.dtype != torch.uint8 or plan.dtype != torch.int64 or not out.is_floating_point():
        raise TypeError("gather takes uint8 frames, an int64 plan and a floating-point output")
    if not (frames.is_contiguous() and out.is_contiguous() and plan.stride(1) == 1):
        raise TypeError("gather takes contiguous frames, plan rows and output")
    grid = (len(plan) * triton.cdiv(height * width * 3, VALUES_PER_TILE),)
    gather_kernel[grid](frames, plan, out, stored, plan.stride(0), height, width, *colours, VALUES_PER_TILE)


def gather_native(frames: Tensor, plan: Tensor, out: Tensor, colours: Colours = IMAGENET) -> None:
    """`gather` into float32 through the C++ kernel, on torch's number of threads."""
    _native.gather(frames.numpy(), plan.numpy(), out.numpy(), *colours, torch.get_num_threads())


def gather(frames: Tensor, plan: Tensor, out: Tensor, colours: Colours = IMAGENET) -> None:
    """Fill contiguous `out` [B, H, W, 3] from uint8 `frames` [F, H, W, 3] as int64 `plan` [B, 6] says.

    Each box is resized to H x W (bilinear, corners not aligned), flipped left to right if asked, and
    normalised by `colours`. A full box gives the stored pixels exactly. A row that points outside
    `frames` raises IndexError on a CPU. On a GPU, where raising would mean waiting, it gives a frame of NaN.
    """
    if frames.is_cuda:
        gather_triton(frames, plan, out, colours)
    elif out.dtype == torch.float32 or not out.is_floating_point():  # which it refuses
        gather_native(frames, plan, out, colours)
    else:
        exact = torch.empty_like(out, dtype=torch.float32)
        gather_native(frames, plan, exact, colours)
        out.copy_(exact)
