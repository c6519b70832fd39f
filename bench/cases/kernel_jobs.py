"""For each kernel: random inputs, the reference's answer, and every candidate's way to it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from endoshot.bench.cases.stock_dense import Outputs, stock_call
from endoshot.engine.backbones.densenet import primitives_for
from endoshot.engine.device.machine import Compute
from endoshot.engine.plan.sampling import scoring_plan
from endoshot.engine.verify.kernels import ROUNDING
from endoshot.kernels.adam import adam_step, adam_step_reference, one_cycle_schedule
from endoshot.kernels.auroc import auroc, auroc_reference
from endoshot.kernels.dense.cases import make_case
from endoshot.kernels.dense.reference import ReferencePrimitives
from endoshot.kernels.gather import IMAGENET, gather, gather_reference
from endoshot.kernels.ranking import ranking_loss, ranking_loss_reference
from endoshot.kernels.topk import topk_counts, topk_counts_reference

LONG_SUMS = 1e-3  # relative L2 error; at full size, fp32 sums run over 200,000 pixels
Call = Callable[[], Outputs]
Wrap = Callable[[Callable], Callable]
"""torch.compile, or nothing."""


class KernelJob(NamedTuple):
    """A call's first result is checked against `want`. `stock` is plain torch, passed through the Wrap."""

    want: Outputs
    bound: float
    ours: Call
    stock: Callable[[Wrap], Call]
    bytes: int
    operations: int = 0
    sklearn: Call | None = None


def _scored(device: torch.device, *shape: int) -> tuple[Tensor, Tensor]:
    """Cosines, and labels with about two classes a frame."""
    random = torch.Generator().manual_seed(0)
    scores = 2 * torch.rand(shape, generator=random) - 1
    truth = torch.rand(shape[-2:], generator=random) < min(0.5, 2 / shape[-1])
    return scores.to(device), truth.to(device, torch.uint8)


def ranking_job(compute: Compute, batch: int, classes: int) -> KernelJob:
    """Forward and backward."""
    scores, truth = _scored(compute.device, batch, classes)
    margin = torch.tensor(0.3, device=compute.device)

    def with_gradient(loss: Callable[..., Tensor]) -> Call:
        def call() -> Outputs:
            leaf = scores.detach().requires_grad_()
            value = loss(leaf, truth, margin)
            return value.detach(), *torch.autograd.grad(value, leaf)

        return call

    def stock(wrap: Wrap) -> Call:
        return with_gradient(wrap(ranking_loss_reference))

    want, moved = with_gradient(ranking_loss_reference)(), 2 * scores.nbytes + truth.nbytes
    return KernelJob(want, 1e-4, with_gradient(ranking_loss), stock, moved)


def topk_job(compute: Compute, replicates: int, frames: int, classes: int) -> KernelJob:
    scores, truth = _scored(compute.device, replicates, frames, classes)
    members = (torch.arange(classes) % 3 == torch.arange(3)[:, None]).to(compute.device, torch.uint8)
    present = truth.bool()

    def picks(values: Tensor, shown: Tensor) -> Tensor:
        order = values.argsort(dim=2, descending=True, stable=True)
        wanted = torch.arange(values.shape[2], device=values.device) < shown.sum(1, keepdim=True)
        return torch.zeros_like(values, dtype=torch.bool).scatter(2, order, wanted.expand_as(order))

    def stock() -> Outputs:
        overall, groups = picks(scores, present) & present, []
        for group in range(3):
            picked = torch.zeros_like(overall)
            picked[..., group::3] = picks(scores[..., group::3], present[:, group::3])
            right = picked & present
            groups.append((right.sum(2), overall[..., group::3].sum(2), picked.sum(1), right.sum(1)))
        return [torch.stack(counts, 1) for counts in zip(*groups, strict=True)]

    tables, shown = scores.cpu().numpy(), present.cpu().numpy()

    def sklearn() -> Outputs:
        """Only the counts behind F1."""
        from sklearn.metrics import multilabel_confusion_matrix

        counts = np.zeros((2, replicates, 3, classes))
        for replicate, group in np.ndindex(replicates, 3):
            own = shown[:, group::3]
            ranks = np.argsort(-tables[replicate, :, group::3], axis=1, kind="stable").argsort(1)
            matrix = multilabel_confusion_matrix(own, ranks < own.sum(1, keepdims=True))
            counts[:, replicate, group, group::3] = matrix[:, :, 1].sum(1), matrix[:, 1, 1]
        return None, None, *torch.from_numpy(counts)

    want = topk_counts_reference(scores, truth, members)
    moved = sum(tensor.nbytes for tensor in (scores, truth, *want))
    ours = partial(topk_counts, scores, truth, members)
    return KernelJob(want, 0, ours, lambda wrap: wrap(stock), moved, sklearn=sklearn)


def auroc_job(compute: Compute, replicates: int, frames: int, classes: int) -> KernelJob:
    scores, truth = _scored(compute.device, replicates, frames, classes)
    on_host = scores.cpu(), truth.cpu()

    def stock() -> Outputs:
        values, present = scores.transpose(1, 2).contiguous(), truth.T.bool()
        absent = values.masked_fill(present, torch.inf).sort().values
        twice_wins = torch.searchsorted(absent, values) + torch.searchsorted(absent, values, right=True)
        return [(twice_wins * present).sum(2).double() / (2 * present.sum(1) * (~present).sum(1))]

    def sklearn() -> Outputs:
        return [auroc_reference(*on_host)]

    moved = scores.nbytes + truth.nbytes
    return KernelJob(sklearn(), 1e-12, lambda: [auroc(scores, truth)], lambda w: w(stock), moved, 0, sklearn)


def adam_job(compute: Compute, size: int) -> KernelJob:
    """One flat buffer on both sides. Eager is torch's fused Adam; compiled is the formula."""
    device, rate, decay = compute.device, 0.25, 1e-2
    schedule, step = one_cycle_schedule(10, rate, decay).to(device), torch.tensor([0], device=device)
    state = torch.rand(4, size, generator=torch.Generator().manual_seed(0)).to(device)
    state[2:] = 0
    parameters, gradients, first, second = (row.clone() for row in state)
    adam_step_reference(*state.unbind(), schedule, step)  # type: ignore[call-arg]

    def update(by: Callable[..., None]) -> Call:
        def call() -> Outputs:
            by(parameters, gradients, first, second, schedule, step)
            return parameters, first

        return call

    def stock(wrap: Wrap) -> Call:
        if (formula := wrap(adam_step_reference)) is not adam_step_reference:
            return update(formula)
        parameters.grad = gradients
        at_first = rate / 25, (0.95, 0.999)  # the rate and betas of the schedule's first step
        adam = torch.optim.Adam(
            [parameters], *at_first, weight_decay=decay, fused=True, capturable=step.is_cuda
        )

        def call() -> Outputs:
            adam.step()
            return parameters, adam.state[parameters]["exp_avg"]

        return call

    return KernelJob([state[0], state[2]], 1e-5, update(adam_step), stock, bytes=7 * parameters.nbytes)


def gather_job(compute: Compute, batch: int, size: int) -> KernelJob:
    """Without augmentation, which stock torch cannot do to a whole batch at once."""
    frames = np.random.default_rng(0).integers(0, 256, (4 * batch, size, size, 3), np.uint8)
    return store_job(compute, torch.from_numpy(frames).to(compute.device), batch)


def store_job(compute: Compute, frames: Tensor, batch: int) -> KernelJob:
    rows = np.random.default_rng(0).integers(len(frames), size=batch)
    plan = torch.from_numpy(scoring_plan(rows, batch, frames.shape[1])[0]).to(frames.device)
    out, want = frames.new_empty((2, batch, *frames.shape[1:]), dtype=compute.dtype)
    gather_reference(frames, plan, want)
    mean, std = 255 * torch.tensor(IMAGENET, device=frames.device)

    def ours() -> Outputs:
        gather(frames, plan, out)
        return [out]

    def stock() -> Outputs:
        return [(frames.index_select(0, plan[:, 0]) - mean).div_(std).to(compute.dtype)]

    bound = ROUNDING[compute.precision]
    return KernelJob([want], bound, ours, lambda wrap: wrap(stock), bytes=out.numel() + out.nbytes)


def dense_job(name: str, compute: Compute, batch: int, side: int, channels: int) -> KernelJob:
    case = make_case(name, batch, side, side, channels, compute.dtype, compute.device)
    answer, outputs = case.clone(), case.outputs
    primitives = primitives_for(compute.device, compute.threads, compute.tiles)
    answer.run(ReferencePrimitives())

    def ours() -> Outputs:
        case.run(primitives)
        return outputs

    bound = max(ROUNDING[compute.precision], LONG_SUMS)
    return KernelJob(answer.outputs, bound, ours, lambda w: w(stock_call(case)), case.bytes, case.operations)


SMALL: dict[str, Callable[..., KernelJob]] = {
    "ranking": ranking_job,
    "topk": topk_job,
    "auroc": auroc_job,
    "adam": adam_job,
    "gather": gather_job,
}
