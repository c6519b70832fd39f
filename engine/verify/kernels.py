"""Each kernel against its reference, alone and on identical inputs, on the device that will run it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from endoshot.engine.backbones.base import Backbone, FusedBackbone
from endoshot.engine.device.machine import Compute
from endoshot.kernels.adam import adam_step, adam_step_reference, one_cycle_schedule
from endoshot.kernels.auroc import auroc, auroc_reference
from endoshot.kernels.average_precision import average_precision_reference
from endoshot.kernels.compare import relative_error
from endoshot.kernels.gather import gather, gather_reference
from endoshot.kernels.rank_areas import rank
from endoshot.kernels.ranking import ranking_loss, ranking_loss_reference
from endoshot.kernels.topk import topk_counts, topk_counts_reference

ROUNDING = {"fp32": 1e-4, "bf16": 2e-2}  # relative L2 error allowed to one kernel
PASS_ROUNDING = {"fp32": 1e-3, "bf16": 5e-2}  # and to a tensor after the layers of a small backbone


class Check(NamedTuple):
    name: str
    error: float
    bound: float
    remedy: str
    """The option that avoids the path if it is faulty."""
    tensor: str = ""
    """The worst, if it covers many, each by itself."""

    @property
    def passed(self) -> bool:
        return math.isfinite(self.error) and math.isfinite(self.bound) and self.error <= self.bound

    @property
    def title(self) -> str:
        return f"{self.name} ({self.tensor})" if self.tensor else self.name


def check_kernels(compute: Compute, backbone: Backbone) -> Iterator[Check]:
    """The kernels that `compiled` and `fused` share, and for `fused` the backbone's."""
    random, remedy = torch.Generator().manual_seed(0), "--backend reference"

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=random).to(compute.device)

    scores, truth = (draw(3, 37, 11) * 8).round() / 8, (draw(37, 11) < 0.3).to(torch.uint8)  # with ties
    margin, results = torch.tensor(0.3, device=compute.device), []
    for loss in (ranking_loss, ranking_loss_reference):
        leaf = scores[0].clone().requires_grad_()
        with torch.enable_grad():
            value = loss(leaf, truth, margin)
            results.append((value.detach(), *torch.autograd.grad(0.7 * value, leaf)))
    yield Check("ranking loss and gradient", max(map(relative_error, *results)), 1e-5, remedy)

    members = (draw(3, 11) < 0.5).to(torch.uint8)
    counts = topk_counts(scores, truth, members), topk_counts_reference(scores, truth, members)
    yield Check("top-k counts", max(map(relative_error, *counts)), 0, remedy)
    right_auroc = auroc_reference(scores, truth).cpu()
    yield Check("AUROC", relative_error(auroc(scores, truth).cpu(), right_auroc), 1e-12, remedy)
    table, present, parts = scores[:1].cpu(), truth.cpu(), np.zeros(len(truth), np.int32)
    areas = torch.from_numpy(rank(table[0].numpy()).areas(present.numpy(), parts))
    right = torch.stack([right_auroc[:1], average_precision_reference(table, present)[0]])
    yield Check("AUROC and average precision", relative_error(areas, right), 1e-12, "another C++ compiler")

    schedule, start = one_cycle_schedule(10, 1e-2, 1e-2).to(compute.device), draw(4, 5008)
    states, step = (start.clone(), start.clone()), torch.tensor([3], device=compute.device)
    for update, (parameters, gradients, first, second) in zip(
        (adam_step, adam_step_reference), states, strict=True
    ):
        update(parameters, gradients, first, second, schedule, step)
    yield Check("Adam", max(map(relative_error, *(state - start for state in states))), 1e-3, remedy)

    frames = (draw(3, 40, 40, 3) * 255).to(torch.uint8)
    plan = torch.tensor([[2, 0, 0, 40, 40, 0], [0, 3, 5, 21, 30, 1]], device=compute.device)
    got, want = draw(2, 2, 40, 40, 3).to(compute.dtype)
    gather(frames, plan, got)
    gather_reference(frames, plan, want)
    yield Check("gather and augment", relative_error(got, want), ROUNDING[compute.precision], remedy)

    if compute.backend == "fused" and isinstance(backbone, FusedBackbone):
        errors = backbone.kernel_errors(compute.device, compute.dtype, compute.threads, compute.tiles)
        for name, error, tensor in errors:
            bound = (ROUNDING if tensor is None else PASS_ROUNDING)[compute.precision]
            yield Check(name, error, bound, "--backend compiled", tensor or "")
