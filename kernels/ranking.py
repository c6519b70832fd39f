"""The ranking loss: every present class should outscore every absent one by a margin.

    loss = mean over frames of the sum over (present, absent) pairs of relu((margin + absent) - present)

The loss is piecewise linear, so a score's derivative is a signed count of the violated pairs it belongs to.
The kernels take that slope in the same pass as the loss, and backward only has to scale it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from endoshot import _native

PAIRS_PER_TILE = 2048  # 16 a thread in four warps, which stays in registers


def _launch_triton(scores: Tensor, truth: Tensor, margin: Tensor, losses: Tensor, slopes: Tensor) -> None:
    import triton

    from endoshot.kernels.gpu.ranking import ranking_kernel

    frames, classes = scores.shape
    padded = triton.next_power_of_2(classes)
    rivals = max(1, min(padded, PAIRS_PER_TILE // padded))
    ranking_kernel[(frames,)](scores, truth, margin, losses, slopes, classes, padded, rivals)


def _launch_native(scores: Tensor, truth: Tensor, margin: Tensor, losses: Tensor, slopes: Tensor) -> None:
    _native.ranking(scores.detach().numpy(), truth.numpy(), margin.item(), losses.numpy(), slopes.numpy())


def _allocate(scores: Tensor, truth: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
    """Each frame's loss [B] and its slopes [B, S], unfilled."""
    if scores.ndim != 2 or truth.shape != scores.shape or margin.ndim != 0:
        raise ValueError("the ranking loss takes scores [B, S], truth [B, S] and a 0-dim margin")
    if (scores.dtype, truth.dtype, margin.dtype) != (torch.float32, torch.uint8, torch.float32):
        raise TypeError("the ranking loss takes float32 scores, uint8 truth and a float32 margin")
    return scores.new_empty(scores.shape[0]), scores.new_empty(scores.shape)


def _keep_slopes(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _scale_slopes(ctx: Any, upstream: Tensor, _: Tensor | None) -> tuple[Tensor, None, None]:
    return upstream[:, None] * ctx.saved_tensors[0], None, None


def _operator(name: str, launch: Callable[..., None]) -> Callable[..., tuple[Tensor, Tensor]]:
    """Make a launcher differentiable, and opaque to torch.compile."""

    def frame_losses(scores: Tensor, truth: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
        losses, slopes = _allocate(scores, truth, margin)
        launch(scores.contiguous(), truth.contiguous(), margin, losses, slopes)
        return losses, slopes

    # Not torch.library.custom_op: its first call imports the compiler, which takes seconds and 100 MB.
    qualified = f"endoshot::{name}"
    torch.library.define(qualified, "(Tensor scores, Tensor truth, Tensor margin) -> (Tensor, Tensor)")
    torch.library.impl(qualified, "default", frame_losses)
    torch.library.register_fake(qualified, _allocate)
    torch.library.register_autograd(qualified, _scale_slopes, setup_context=_keep_slopes)
    return getattr(torch.ops.endoshot, name).default


_frame_losses_triton = _operator("ranking_triton", _launch_triton)
_frame_losses_native = _operator("ranking_native", _launch_native)


def ranking_loss_reference(scores: Tensor, truth: Tensor, margin: Tensor) -> Tensor:
    """`ranking_loss` in plain torch, in any floating-point type."""
    present = truth.bool()
    pairs = present[:, :, None] & ~present[:, None, :]
    hinges = torch.relu((margin + scores[:, None, :]) - scores[:, :, None])
    return torch.where(pairs, hinges, 0).sum((1, 2)).mean()


def ranking_loss_triton(scores: Tensor, truth: Tensor, margin: Tensor) -> Tensor:
    """`ranking_loss` through the Triton kernel."""
    return _frame_losses_triton(scores, truth, margin)[0].mean()


def ranking_loss_native(scores: Tensor, truth: Tensor, margin: Tensor) -> Tensor:
    """`ranking_loss` through the C++ kernel."""
    return _frame_losses_native(scores, truth, margin)[0].mean()


def ranking_loss(scores: Tensor, truth: Tensor, margin: Tensor) -> Tensor:
    """The loss of float32 `scores` [B, S] against uint8 `truth` [B, S], differentiable in `scores`.

    `margin` is a 0-dim float32 tensor on the same device, so a CUDA graph reads it afresh on every replay.
    A pair exactly at the margin has no gradient. A NaN score in any pair makes the loss NaN.
    """
    return (ranking_loss_triton if scores.is_cuda else ranking_loss_native)(scores, truth, margin)


def ranking_losses(scores: Tensor, truth: Tensor, margins: Tensor) -> Tensor:
    """`ranking_loss` of each of R replicates in one launch, from scores and truth [R, B, S] and margins [R]."""
    lifted = torch.where(truth.bool(), scores, margins[:, None, None] + scores).flatten(0, 1)
    frame_losses = _frame_losses_triton if scores.is_cuda else _frame_losses_native
    return frame_losses(lifted, truth.flatten(0, 1), margins.new_zeros(()))[0].view(scores.shape[:2]).mean(1)
