"""Each metric as `[replicates, groups]`, on the scores' device and NaN where undefined."""

import functools

import torch
from torch import Tensor

from endoshot.kernels.auroc import auroc
from endoshot.kernels.average_precision import average_precision
from endoshot.kernels.topk import topk_counts


class Counts:
    """`scores` is `[replicates, frames, classes]`, `truth` `[frames, classes]` and `members` `[groups, classes]`."""

    def __init__(
        self,
        scores: Tensor,
        truth: Tensor,
        members: Tensor,
        videos: Tensor | None = None,
        folds: Tensor | None = None,
    ) -> None:
        self.scores, self.truth, self.members, self.videos, self.folds = scores, truth, members, videos, folds
        self.top_k = topk_counts(scores, truth, members)

    @functools.cached_property
    def auroc(self) -> Tensor:
        """`[replicates, classes]`, as is `average_precision`: the mean over the folds in which it is defined."""
        if self.folds is None:
            return auroc(self.scores, self.truth)
        folds = (self.folds == fold for fold in self.folds.unique())
        return torch.stack([auroc(self.scores[:, rows], self.truth[rows]) for rows in folds]).nanmean(0)

    @functools.cached_property
    def average_precision(self) -> Tensor:
        return average_precision(self.scores, self.truth, self.folds).nanmean(1)

    @functools.cached_property
    def video_precision(self) -> Tensor:
        """`[replicates, videos, classes]`; only with `videos`."""
        return average_precision(self.scores, self.truth, self.videos)


def mean_auroc(counts: Counts) -> Tensor:
    return _class_mean(counts.auroc, counts)


def mean_ap(counts: Counts) -> Tensor:
    return _class_mean(counts.average_precision, counts)


def video_ap(counts: Counts) -> Tensor:
    if counts.videos is None:
        shape = len(counts.scores), len(counts.members)
        return counts.scores.new_full(shape, torch.nan, dtype=torch.float64)
    return _class_mean(counts.video_precision.nanmean(1), counts)


def accuracy(counts: Counts) -> Tensor:
    return _share_found(counts.top_k.hits, counts)


def strict_accuracy(counts: Counts) -> Tensor:
    return _share_found(counts.top_k.strict_hits, counts)


def mean_f1(counts: Counts) -> Tensor:
    support = counts.truth.sum(0)
    f1 = 2 * counts.top_k.correct.double() / (counts.top_k.picked + support)
    return torch.where(counts.members.bool() & (support > 0), f1, torch.nan).nanmean(2)


def macro_f1(scores: Tensor, truth: Tensor, members: Tensor) -> Tensor:
    """Macro-F1 of `[frames, classes]` scores over one set of classes, without waiting for the device."""
    return mean_f1(Counts(scores[None], truth, members[None]))[0, 0]


def _class_mean(values: Tensor, counts: Counts) -> Tensor:
    return torch.where(counts.members.bool(), values[:, None], torch.nan).nanmean(2)


def _share_found(hits: Tensor, counts: Counts) -> Tensor:
    """A frame with no class of the group gives 0 / 0, which the mean leaves out."""
    present = torch.stack([counts.truth[:, row.bool()].sum(1) for row in counts.members]).double()
    return torch.stack([(found / present).nanmean(1) for found in hits])
