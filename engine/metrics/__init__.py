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
    plain: Callable[[np.ndarray, np.ndarray, np.ndarray], float]
    chance: Callable[[np.ndarray, np.ndarray], float]
    rewards_frequency: bool = False
    """Whether always picking the commonest classes beats chance, so that a result must also beat that."""


METRIC_TABLE = {
    "auroc": Metric("AUROC", batched.mean_auroc, plain.mean_auroc, chance.mean_auroc),
    "accuracy": Metric("Accuracy", batched.accuracy, plain.accuracy, chance.accuracy, True),
    "strict_accuracy": Metric(
        "Strict accuracy", batched.strict_accuracy, plain.strict_accuracy, chance.strict_accuracy, True
    ),
    "macro_f1": Metric("Macro-F1", batched.mean_f1, plain.mean_f1, chance.mean_f1),
}
METRICS = tuple(METRIC_TABLE)
ALL_GROUPS = (*GROUPS, "harmonic")


def membership(groups: Sequence[str]) -> np.ndarray:
    """`[GROUPS, classes]`, true where the class belongs to the group."""
    return np.array(GROUPS)[:, None] == np.array(groups)


def evaluate(scores: Tensor, truth: Tensor, groups: Sequence[str]) -> np.ndarray:
    """`[replicates, ALL_GROUPS, METRICS]`, NaN where undefined.

    `scores` is fp32 `[replicates, frames, classes]` and `truth` is uint8 `[frames, classes]`.
    """
    members = torch.from_numpy(membership(groups)).to(scores.device, torch.uint8)
    counts = batched.Counts(scores, truth, members)
    columns = [metric.batched(counts) for metric in METRIC_TABLE.values()]
    return with_harmonic(torch.stack(columns, 2).cpu().numpy(), groups)


def with_harmonic(values: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    """Append to `[..., GROUPS, metrics]` the harmonic mean over the groups that have classes."""
    used = values[..., membership(groups).any(1), :]
    with np.errstate(divide="ignore"):
        harmonic = used.shape[-2] / (1 / used).sum(-2, keepdims=True)
    return np.concatenate([values, harmonic], -2)
