"""Every metric for every group, batched over replicates on the scores' device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from endoshot.kernels.auroc import auroc
from endoshot.kernels.topk import TopK, topk_counts
from endoshot.loaders.classes import GROUPS

METRICS = ("auroc", "accuracy", "strict_accuracy", "macro_f1")
ALL_GROUPS = (*GROUPS, "harmonic")


def membership(groups: Sequence[str]) -> np.ndarray:
    """`[GROUPS, classes]`, true where the class belongs to the group."""
    return np.array(GROUPS)[:, None] == np.array(groups)


def _macro_f1(counts: TopK, truth: Tensor, members: Tensor) -> Tensor:
    support = truth.sum(0)
    f1 = 2 * counts.correct.double() / (counts.picked + support)
    return torch.where(members.bool() & (support > 0), f1, torch.nan).nanmean(2)


def macro_f1(scores: Tensor, truth: Tensor, members: Tensor) -> Tensor:
    """Macro-F1 of `[frames, classes]` scores over one set of classes, without waiting for the device."""
    return _macro_f1(topk_counts(scores[None], truth, members[None]), truth, members[None])[0, 0]


def evaluate(scores: Tensor, truth: Tensor, groups: Sequence[str]) -> np.ndarray:
    """`[replicates, ALL_GROUPS, METRICS]`, NaN where undefined.

    `scores` is fp32 `[replicates, frames, classes]` and `truth` is uint8 `[frames, classes]`.
    """
    members = torch.from_numpy(membership(groups)).to(scores.device, torch.uint8)
    counts = topk_counts(scores, truth, members)
    present = torch.stack([truth[:, row.bool()].sum(1) for row in members]).double()
    columns = [
        torch.where(members.bool(), auroc(scores, truth)[:, None], torch.nan).nanmean(2),
        # A frame with no class of the group gives 0 / 0, which the mean leaves out.
        torch.stack([(hits / present).nanmean(1) for hits in counts.hits]),
        torch.stack([(hits / present).nanmean(1) for hits in counts.strict_hits]),
        _macro_f1(counts, truth, members),
    ]
    return with_harmonic(torch.stack(columns, 2).cpu().numpy(), groups)


def with_harmonic(values: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """Append to `[..., GROUPS, metrics]` the harmonic mean over the groups that have classes."""
    used = values[..., membership(groups).any(1), :]
    with np.errstate(divide="ignore"):
        harmonic = used.shape[-2] / (1 / used).sum(-2, keepdims=True)
    return np.concatenate([values, harmonic], -2)
