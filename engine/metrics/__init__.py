"""The table of metrics. Results, chance levels and the report's tables and plots follow from it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from endoshot.engine.metrics import batched, chance, forced, plain
from endoshot.engine.metrics.batched import macro_f1 as macro_f1
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.tables.classes import GROUPS, parse_group


class Pooling(NamedTuple):
    """Which scores of a table come from different models. No metric ranks those against each other."""

    folds: np.ndarray | None = None
    """Each frame's fold, from 0 and without gaps."""
    is_rotated: bool = False
    """Whether each class has its scores from a model of its own."""


ONE_MODEL = Pooling()


class Metric(NamedTuple):
    title: str
    batched: Callable[[batched.Counts], Tensor]
    plain: Callable[..., float]
    chance: Callable[..., float]
    is_forced: Callable[..., bool]
    within: Literal["frame", "fold", "video"] = "frame"
    """Where it ranks scores: the classes of a frame, or the frames of a fold or of a video."""
    rewards_frequency: bool = False
    """Whether always picking the commonest classes beats chance, so that a result must also beat that."""
    is_class_mean: bool = True


METRIC_TABLE = {
    "auroc": Metric("AUROC", batched.mean_auroc, plain.mean_auroc, chance.mean_auroc, forced.never, "fold"),
    "accuracy": Metric(
        "Accuracy",
        batched.accuracy,
        plain.accuracy,
        chance.accuracy,
        forced.picks_in_group,
        rewards_frequency=True,
        is_class_mean=False,
    ),
    "strict_accuracy": Metric(
        "Strict accuracy",
        batched.strict_accuracy,
        plain.strict_accuracy,
        chance.strict_accuracy,
        forced.picks_in_all,
        rewards_frequency=True,
        is_class_mean=False,
    ),
    "macro_f1": Metric("Macro-F1", batched.mean_f1, plain.mean_f1, chance.mean_f1, forced.picks_in_group),
    "map": Metric("mAP", batched.mean_ap, plain.mean_ap, chance.mean_ap, forced.precision, "fold"),
    "video_map": Metric(
        "Video mAP", batched.video_ap, plain.mean_ap, chance.mean_ap, forced.precision, "video"
    ),
}
EVERY_METRIC, EVERY_GROUP = tuple(METRIC_TABLE), (*GROUPS, "harmonic", "all")
PAPER_METRICS = EVERY_METRIC[:4]
CLASS_METRICS = {"auroc": "auroc", "f1": "macro_f1", "ap": "map"}
"""The figures of one class, each with the metric that is their mean."""


def place(group: str, metric: str) -> tuple[int, int]:
    """In a table of `[EVERY_GROUP, EVERY_METRIC]`."""
    return EVERY_GROUP.index(group), EVERY_METRIC.index(metric)


def membership(groups: Sequence[str]) -> np.ndarray:
    """`[GROUPS, classes]`, true where the class belongs to the group."""
    return np.array(GROUPS)[:, None] == np.array(groups)


def every_membership(groups: Sequence[str]) -> np.ndarray:
    """`membership`, and a last row for the group `all`."""
    return np.vstack([membership(groups), np.ones(len(groups), bool)])


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """All that the metrics need besides the scores."""

    labels: np.ndarray
    """bool `[frames, classes]`"""
    groups: Sequence[str]
    videos: np.ndarray | None = None
    """Each frame's video, from 0."""
    pooling: Pooling = ONE_MODEL

    @functools.cached_property
    def support(self) -> np.ndarray:
        """How many frames show each class."""
        return self.labels.sum(0)

    @functools.cached_property
    def folds(self) -> np.ndarray:
        """Each frame's fold. The scores of one model are one fold."""
        return np.zeros(len(self.labels), np.int64) if self.pooling.folds is None else self.pooling.folds

    def parts(self, metric: Metric) -> list[np.ndarray] | None:
        """The last arguments of the metric's `plain`, `chance` and `is_forced`; None if it cannot be taken."""
        if metric.within == "frame":
            return None if self.pooling.is_rotated else []
        if metric.within == "video":
            return None if self.videos is None else [self.videos]
        return [self.folds]

    def tabulate(self, formula: Callable[..., float]) -> np.ndarray:
        """`formula(metric, labels, group, *parts)` as `[rows of every_membership, EVERY_METRIC]`.

        It is NaN for a metric that cannot be taken, and for a group that no frame shows.
        """
        members, shown = every_membership(self.groups), self.support > 0
        table = np.full((len(members), len(METRIC_TABLE)), np.nan)
        for m, metric in enumerate(METRIC_TABLE.values()):
            if (parts := self.parts(metric)) is not None:
                for g in np.flatnonzero((members & shown).any(1)):
                    table[g, m] = formula(metric, self.labels, members[g], *parts)
        return table

    @functools.cached_property
    def is_forced(self) -> np.ndarray:
        """`[rows of every_membership, EVERY_METRIC]`, true where any scores get 100 %."""
        return self.tabulate(lambda metric, *labels: metric.is_forced(*labels)) == 1

    def reported(self, values: np.ndarray) -> np.ndarray:
        """From `[..., rows of every_membership, EVERY_METRIC]` to EVERY_GROUP, with NaN for what says nothing."""
        untaken = np.array([self.parts(metric) is None for metric in METRIC_TABLE.values()])
        values = with_harmonic_and_all(np.where(self.is_forced | untaken, np.nan, values), self.groups)
        if self.pooling.is_rotated:  # it would only repeat s2, and be read as something else
            values[..., EVERY_GROUP.index("harmonic"), :] = np.nan
        return values

    @functools.cached_property
    def _tensors(self) -> batched.Labels:
        truth = torch.from_numpy(np.ascontiguousarray(self.labels, np.uint8))
        members = torch.from_numpy(every_membership(self.groups).astype(np.uint8))
        videos, folds = (
            None if one is None else torch.from_numpy(one) for one in (self.videos, self.pooling.folds)
        )
        return batched.Labels(truth, members, videos, folds)

    def count(self, scores: Tensor | np.ndarray) -> batched.Counts:
        """Of fp32 `[replicates, frames, classes]`, for the groups of `every_membership`."""
        scores, labels = torch.as_tensor(scores).contiguous(), self._tensors
        if scores.is_cuda:
            labels = replace(
                labels, truth=labels.truth.to(scores.device), members=labels.members.to(scores.device)
            )
        return batched.Counts(scores, labels)

    def evaluate(self, scores: Tensor | np.ndarray) -> np.ndarray:
        """`[replicates, EVERY_GROUP, EVERY_METRIC]`, NaN where undefined."""
        return self.reported(metric_values(self.count(scores)))


def evaluate(scores: Tensor, truth: Tensor, groups: Sequence[str]) -> np.ndarray:
    """`[replicates, EVERY_GROUP without "all", PAPER_METRICS]`, NaN where undefined.

    `scores` is fp32 `[replicates, frames, classes]` and `truth` is 0 or 1, `[frames, classes]`.
    """
    known = checked_truth(scores, truth, groups)
    members = torch.from_numpy(membership(known.groups)).to(scores.device, torch.uint8)
    values = metric_values(batched.Counts(scores, batched.Labels(truth.byte(), members)), PAPER_METRICS)
    return with_harmonic(np.where(known.is_forced[:-1, : len(PAPER_METRICS)], np.nan, values), known.groups)


def evaluate_all(
    scores: Tensor, truth: Tensor, groups: Sequence[str], videos: np.ndarray | None = None
) -> np.ndarray:
    """As `evaluate`, but `[replicates, EVERY_GROUP, EVERY_METRIC]`. `videos` numbers each frame's."""
    return checked_truth(scores, truth, groups, videos).evaluate(scores)


def checked_truth(
    scores: Tensor, truth: Tensor, groups: Sequence[str], videos: np.ndarray | None = None
) -> GroundTruth:
    """From a user's arguments. An unknown group, or a score that is not finite, would drop classes from the means."""
    if not (isinstance(scores, Tensor) and isinstance(truth, Tensor)):
        raise InputError("the scores and the labels must be torch tensors")
    sizes = len(truth if videos is None else videos), len(groups)
    if not scores.shape[1:] == truth.shape == sizes:
        raise InputError(
            f"scores {[*scores.shape]} and labels {[*truth.shape]} must be [replicates, frames, classes] and "
            "[frames, classes], with a group for each class and, if any, a video for each frame"
        )
    named = [parse_group(group) or "" for group in groups]
    if not all(named):
        raise InputError(f"unknown group {groups[named.index('')]!r}; use seen, s1 or s2")
    if scores.numel() and not torch.stack(scores.aminmax()).isfinite().all():
        raise InputError("the scores must be finite")
    if ((truth != 0) & (truth != 1)).any():
        raise InputError("the labels must be 0 or 1")
    numbers = None if videos is None else np.unique(videos, return_inverse=True)[1]
    return GroundTruth(truth.bool().cpu().numpy(), named, numbers)


def metric_values(counts: batched.Counts, names: Sequence[str] = EVERY_METRIC) -> np.ndarray:
    """`[replicates, groups, names]`"""
    return torch.stack([METRIC_TABLE[name].batched(counts) for name in names], 2).cpu().numpy()


def with_harmonic(values: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """Append to `[..., GROUPS, metrics]` the harmonic mean over the groups that have classes."""
    used = values[..., membership(groups).any(1), :]
    with np.errstate(divide="ignore"):
        harmonic = used.shape[-2] / (1 / used).sum(-2, keepdims=True)
    return np.concatenate([values, harmonic], -2)


def with_harmonic_and_all(values: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """From rows as in `every_membership` to those of EVERY_GROUP."""
    return np.concatenate([with_harmonic(values[..., :-1, :], groups), values[..., -1:, :]], -2)


def named_values(values: np.ndarray) -> dict[str, dict[str, float | None]]:
    """`[EVERY_GROUP, EVERY_METRIC]` by name, with None for NaN."""
    return {
        group: {m: None if np.isnan(value) else value for m, value in zip(EVERY_METRIC, row, strict=True)}
        for group, row in zip(EVERY_GROUP, values.tolist(), strict=True)
    }


def stacked_values(named: Mapping[str, Mapping[str, float | None]]) -> np.ndarray:
    """The reverse of `named_values`. What is missing is NaN."""
    return np.array([[named.get(group, {}).get(m) for m in EVERY_METRIC] for group in EVERY_GROUP], float)
