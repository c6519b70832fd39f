"""The `reference` back end's metrics: the calls of the package, on the plain formulas."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from endoshot.engine.metrics import (
    METRIC_TABLE,
    METRICS,
    every_membership,
    membership,
    with_harmonic,
    with_harmonic_and_all,
)
from endoshot.engine.metrics.plain import mean_f1


def macro_f1(scores: Tensor, truth: Tensor, members: Tensor) -> Tensor:
    """As `metrics.macro_f1`."""
    value = mean_f1(scores.cpu().numpy(), truth.bool().cpu().numpy(), members.bool().cpu().numpy())
    return torch.tensor(value, dtype=torch.float64, device=scores.device)


def evaluate(scores: Tensor, truth: Tensor, groups: Sequence[str]) -> np.ndarray:
    """As `metrics.evaluate`."""
    shown, metrics = truth.bool().cpu().numpy(), [METRIC_TABLE[name] for name in METRICS]
    values = [
        [[metric.plain(one, shown, group) for metric in metrics] for group in membership(groups)]
        for one in scores.cpu().numpy()
    ]
    return with_harmonic(np.array(values), groups)


def evaluate_all(
    scores: Tensor, truth: Tensor, groups: Sequence[str], videos: np.ndarray | None = None
) -> np.ndarray:
    """As `metrics.evaluate_all`."""
    shown, members = truth.bool().cpu().numpy(), every_membership(groups)
    values = np.full((len(scores), len(members), len(METRIC_TABLE)), np.nan)
    for r, one in enumerate(scores.cpu().numpy()):
        for m, metric in enumerate(METRIC_TABLE.values()):
            if videos is not None or not metric.by_video:
                values[r, :, m] = [
                    metric.plain(one, shown, group, *[videos] * metric.by_video) for group in members
                ]
    return with_harmonic_and_all(values, groups)
