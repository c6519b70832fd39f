"""Dynamic top-k: in each frame, pick as many classes as are truly present, and count the right picks.

Ties go to the earlier class, -0.0 ties with 0.0, and NaN ranks above every number, as in `torch.sort`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from endoshot import _native

SCORES_PER_TILE = 1024  # 8 a thread in four warps, which stays in registers


class TopK(NamedTuple):
    """int32 counts for R replicates, G groups, N frames and C classes."""

    hits: Tensor
    """[R, G, N]: right picks when the group's columns are kept first and top-k is taken among them."""
    strict_hits: Tensor
    """[R, G, N]: right picks that fall in the group when top-k is taken over all classes."""
    picked: Tensor
    """[R, G, C]: frames in which the top-k within the group picked the class."""
    correct: Tensor
    """[R, G, C]: those of them in which the class was present."""


def _allocate(scores: Tensor, truth: Tensor, members: Tensor) -> TopK:
    """Counts of the right shapes: unfilled per frame, zero per class."""
    if scores.ndim != 3 or truth.shape != scores.shape[1:] or members.shape[1:] != scores.shape[2:]:
        raise ValueError("top-k takes scores [R, N, C], truth [N, C] and members [G, C]")
    if (scores.dtype, truth.dtype, members.dtype) != (torch.float32, torch.uint8, torch.uint8):
        raise TypeError("top-k takes float32 scores, uint8 truth and uint8 members")
    replicates, frames, classes = scores.shape
    per_frame = scores.new_empty((2, replicates, len(members), frames), dtype=torch.int32)
    per_class = scores.new_zeros((2, replicates, len(members), classes), dtype=torch.int32)
    return TopK(*per_frame, *per_class)


def _picks_reference(scores: Tensor, present: Tensor) -> Tensor:
    # Adding zero turns -0.0 into 0.0, which a radix sort might tell apart.
    ranks = (scores + 0.0).argsort(dim=2, descending=True, stable=True).argsort(dim=2)
    return ranks < present.sum(1, keepdim=True)


def topk_counts_reference(scores: Tensor, truth: Tensor, members: Tensor) -> TopK:
    """`topk_counts` in plain torch."""
    counts = _allocate(scores, truth, members)
    present = truth.bool()
    right_overall = _picks_reference(scores, present) & present
    for group, member in enumerate(members.bool()):
        picks = _picks_reference(scores[:, :, member], present[:, member])
        right = picks & present[:, member]
        counts.hits[:, group] = right.sum(2)
        counts.strict_hits[:, group] = right_overall[:, :, member].sum(2)
        counts.picked[:, group, member] = picks.sum(1, dtype=torch.int32)
        counts.correct[:, group, member] = right.sum(1, dtype=torch.int32)
    return counts


def topk_counts_triton(scores: Tensor, truth: Tensor, members: Tensor) -> TopK:
    """`topk_counts` through the Triton kernel."""
    import triton

    from endoshot.kernels.gpu.topk import topk_kernel

    counts = _allocate(scores, truth, members)
    replicates, frames, classes = scores.shape
    padded = triton.next_power_of_2(classes)
    rows = min(max(1, SCORES_PER_TILE // padded), 128)  # no more frames than threads
    tiles = triton.cdiv(frames, rows)
    inputs = scores.contiguous(), truth.contiguous(), members.contiguous()
    # One axis, because the others of a CUDA grid end at 65,535.
    topk_kernel[(replicates * tiles,)](*inputs, *counts, frames, tiles, len(members), classes, padded, rows)
    return counts


def topk_counts_native(scores: Tensor, truth: Tensor, members: Tensor) -> TopK:
    """`topk_counts` through the C++ kernel."""
    counts = _allocate(scores, truth, members)
    _native.topk(*(tensor.detach().contiguous().numpy() for tensor in (scores, truth, members, *counts)))
    return counts


def topk_counts(scores: Tensor, truth: Tensor, members: Tensor) -> TopK:
    """The counts behind both accuracies and F1, for every replicate, group and frame at once.

    `scores` is float32 [R, N, C] and `truth` uint8 [N, C]. Each row of uint8 `members` [G, C] marks the
    classes of a group; groups may overlap or be empty.
    """
    return (topk_counts_triton if scores.is_cuda else topk_counts_native)(scores, truth, members)
