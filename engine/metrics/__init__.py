"""The table of metrics. Outcomes, results, chance levels and the report's tables and plots follow from it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from endoshot.engine.metrics import batched, chance, plain
from endoshot.engine.metrics.batched import macro_f1 as macro_f1
from endoshot.loaders.classes import GROUPS


class Metric(NamedTuple):
    title: str
    batched: Callable[[batched.Counts], Tensor]
    plain: Callable[..., float]
    chance: Callable[..., float]
    rewards_frequency: bool = False
    """Whether always picking the commonest classes beats chance, so that a result must also beat that."""
    by_video: bool = False
    """Whether its plain and chance formulas also take each frame's video. Without videos it is undefined."""


METRIC_TABLE = {
    "auroc": Metric("AUROC", batched.mean_auroc, plain.mean_auroc, chance.mean_auroc),
    "accuracy": Metric("Accuracy", batched.accuracy, plain.accuracy, chance.accuracy, True),
    "strict_accuracy": Metric(
        "Strict accuracy", batched.strict_accuracy, plain.strict_accuracy, chance.strict_accuracy, True
    ),
    "macro_f1": Metric("Macro-F1", batched.mean_f1, plain.mean_f1, chance.mean_f1),
    "map": Metric("mAP", batched.mean_ap, plain.mean_ap, chance.mean_ap),
    "video_map": Metric("Video mAP", batched.video_ap, plain.video_ap, chance.video_ap, by_video=True),
}
EVERY_METRIC, EVERY_GROUP = tuple(METRIC_TABLE), (*GROUPS, "harmonic", "all")
METRICS, ALL_GROUPS = EVERY_METRIC[:4], EVERY_GROUP[:4]
"""The paper's, which `evaluate` gives."""


def membership(groups: Sequence[str]) -> np.ndarray:
    """`[GROUPS, classes]`, true where the class belongs to the group."""
    return np.array(GROUPS)[:, None] == np.array(groups)


def every_membership(groups: Sequence[str]) -> np.ndarray:
    """`membership`, and a last row for the group `all`."""
    return np.vstack([membership(groups), np.ones(len(groups), bool)])


def evaluate_all(
    scores: Tensor, truth: Tensor, groups: Sequence[str], videos: np.ndarray | None = None
) -> np.ndarray:
    """As `evaluate`, but `[replicates, EVERY_GROUP, EVERY_METRIC]`. `videos` numbers each frame's, from 0."""
    return every_metric(count_all(scores, truth, groups, videos), groups)


def count_all(
    scores: Tensor, truth: Tensor, groups: Sequence[str], videos: np.ndarray | None
) -> batched.Counts:
    """For the groups of `every_membership`."""
    members = torch.from_numpy(every_membership(groups)).to(scores.device, torch.uint8)
    return batched.Counts(scores, truth, members, None if videos is None else torch.from_numpy(videos))


def every_metric(counts: batched.Counts, groups: Sequence[str]) -> np.ndarray:
    columns = [metric.batched(counts) for metric in METRIC_TABLE.values()]
    return with_harmonic_and_all(torch.stack(columns, 2).cpu().numpy(), groups)


def evaluate(scores: Tensor, truth: Tensor, groups: Sequence[str]) -> np.ndarray:
    """`[replicates, ALL_GROUPS, METRICS]`, NaN where undefined.

    `scores` is fp32 `[replicates, frames, classes]` and `truth` is uint8 `[frames, classes]`.
    """
    members = torch.from_numpy(membership(groups)).to(scores.device, torch.uint8)
    counts = batched.Counts(scores, truth, members)
    columns = [METRIC_TABLE[name].batched(counts) for name in METRICS]
    return with_harmonic(torch.stack(columns, 2).cpu().numpy(), groups)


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
    """`[groups, metrics]` of either `evaluate`, as an outcome holds them."""
    return {
        group: {m: None if np.isnan(value) else value for m, value in zip(EVERY_METRIC, row, strict=False)}
        for group, row in zip(EVERY_GROUP, values.tolist(), strict=False)
    }
