"""Each metric as `[replicates, groups]`, on the scores' device and NaN where undefined."""

import functools

import numpy as np
import torch
from torch import Tensor

from endoshot.kernels.auroc import auroc
from endoshot.kernels.average_precision import average_precision
from endoshot.kernels.rank_areas import Ranking, rank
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
        if not self.scores.is_cuda:
            return self._in_folds[0].nanmean(1)
        if self.folds is None:
            return auroc(self.scores, self.truth)
        folds = (self.folds == fold for fold in self.folds.unique())
        return torch.stack([auroc(self.scores[:, rows], self.truth[rows]) for rows in folds]).nanmean(0)

    @functools.cached_property
    def average_precision(self) -> Tensor:
        on_gpu = self.scores.is_cuda
        return (
            average_precision(self.scores, self.truth, self.folds) if on_gpu else self._in_folds[1]
        ).nanmean(1)

    @functools.cached_property
    def video_precision(self) -> Tensor:
        """`[replicates, videos, classes]`; only with `videos`."""
        on_gpu = self.scores.is_cuda
        return (
            average_precision(self.scores, self.truth, self.videos) if on_gpu else self._areas(self.videos)[1]
        )

    @functools.cached_property
    def present(self) -> Tensor:
        """`[groups, frames]`: how many of the group's classes the frame shows."""
        return (self.members.float() @ self.truth.float().T).double()

    @functools.cached_property
    def rankings(self) -> list[Ranking]:
        """On a CPU. A caller that has them already may set them."""
        return [rank(table) for table in self.scores.detach().numpy()]

    @functools.cached_property
    def _in_folds(self) -> Tensor:
        return self._areas(self.folds)

    def _areas(self, parts: Tensor | None) -> Tensor:
        numbers = np.zeros(len(self.truth), np.int32) if parts is None else parts.int().numpy()
        return torch.from_numpy(
            np.stack([one.areas(self.truth.numpy(), numbers) for one in self.rankings], 1)
        )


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
    """The mean over the frames that show a class of the group."""
    present, frames = counts.present.clamp(min=1), counts.present.count_nonzero(1)
    return torch.stack([(found / present).sum(1) for found in hits]) / frames
