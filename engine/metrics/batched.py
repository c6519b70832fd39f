"""Each metric as `[replicates, groups]`, on the scores' device and NaN where undefined."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from endoshot.kernels.auroc import auroc
from endoshot.kernels.average_precision import average_precision
from endoshot.kernels.rank_areas import Ranking, rank
from endoshot.kernels.topk import topk_counts


@dataclass(eq=False)
class Labels:
    """uint8 `truth` `[frames, classes]` and `members` `[groups, classes]`, and each frame's video and fold."""

    truth: Tensor
    members: Tensor
    videos: Tensor | None = None
    folds: Tensor | None = None

    @functools.cached_property
    def support(self) -> Tensor:
        return self.truth.sum(0)

    @functools.cached_property
    def present(self) -> tuple[Tensor, Tensor]:
        """How many of each group's classes each frame shows, but at least 1; and how many frames show any."""
        present = (self.members.float() @ self.truth.float().T).double()
        return present.clamp(min=1), present.count_nonzero(1)


class Counts:
    """`scores` is `[replicates, frames, classes]`."""

    def __init__(self, scores: Tensor, labels: Labels) -> None:
        self.scores, self.labels = scores, labels
        self.top_k = topk_counts(scores, labels.truth, labels.members)

    @functools.cached_property
    def auroc(self) -> Tensor:
        """`[replicates, classes]`, as is `average_precision`: the mean over the folds in which it is defined."""
        truth, folds = self.labels.truth, self.labels.folds
        if not self.scores.is_cuda:
            return self._in_folds[0].nanmean(1)
        if folds is None:
            return auroc(self.scores, truth)
        tested = (folds == fold for fold in folds.unique())
        return torch.stack([auroc(self.scores[:, rows], truth[rows]) for rows in tested]).nanmean(0)

    @functools.cached_property
    def average_precision(self) -> Tensor:
        if self.scores.is_cuda:
            return average_precision(self.scores, self.labels.truth, self.labels.folds).nanmean(1)
        return self._in_folds[1].nanmean(1)

    @functools.cached_property
    def video_precision(self) -> Tensor:
        """`[replicates, videos, classes]`; only with `videos`."""
        if self.scores.is_cuda:
            return average_precision(self.scores, self.labels.truth, self.labels.videos)
        return self._areas(self.labels.videos)[1]

    @functools.cached_property
    def rankings(self) -> list[Ranking]:
        """On a CPU. A caller that has them already may set them."""
        return [rank(table) for table in self.scores.detach().numpy()]

    @functools.cached_property
    def _in_folds(self) -> Tensor:
        return self._areas(self.labels.folds)

    def _areas(self, parts: Tensor | None) -> Tensor:
        truth = self.labels.truth.numpy()
        numbers = np.zeros(len(truth), np.int32) if parts is None else parts.int().numpy()
        return torch.from_numpy(np.stack([one.areas(truth, numbers) for one in self.rankings], 1))


def mean_auroc(counts: Counts) -> Tensor:
    return _class_mean(counts.auroc, counts)


def mean_ap(counts: Counts) -> Tensor:
    return _class_mean(counts.average_precision, counts)


def video_ap(counts: Counts) -> Tensor:
    if counts.labels.videos is None:
        shape = len(counts.scores), len(counts.labels.members)
        return counts.scores.new_full(shape, torch.nan, dtype=torch.float64)
    return _class_mean(counts.video_precision.nanmean(1), counts)


def accuracy(counts: Counts) -> Tensor:
    return _share_found(counts.top_k.hits, counts)


def strict_accuracy(counts: Counts) -> Tensor:
    return _share_found(counts.top_k.strict_hits, counts)


def mean_f1(counts: Counts) -> Tensor:
    support = counts.labels.support
    f1 = 2 * counts.top_k.correct.double() / (counts.top_k.picked + support)
    return torch.where(counts.labels.members.bool() & (support > 0), f1, torch.nan).nanmean(2)


def macro_f1(scores: Tensor, truth: Tensor, members: Tensor) -> Tensor:
    """Macro-F1 of `[frames, classes]` scores over one set of classes, without waiting for the device."""
    return mean_f1(Counts(scores[None], Labels(truth, members[None])))[0, 0]


def _class_mean(values: Tensor, counts: Counts) -> Tensor:
    return torch.where(counts.labels.members.bool(), values[:, None], torch.nan).nanmean(2)


def _share_found(hits: Tensor, counts: Counts) -> Tensor:
    """The mean over the frames that show a class of the group."""
    present, frames = counts.labels.present
    return torch.stack([found.double().div_(present).sum(1) for found in hits]) / frames
