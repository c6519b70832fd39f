"""The `reference` back end's metrics: the calls of the package, on the plain formulas."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from endoshot.engine.metrics import PAPER_METRICS, checked_truth
from endoshot.engine.metrics.plain import mean_f1


def macro_f1(scores: Tensor, truth: Tensor, members: Tensor) -> Tensor:
    """As `metrics.macro_f1`."""
    value = mean_f1(scores.cpu().numpy(), truth.bool().cpu().numpy(), members.bool().cpu().numpy())
    return torch.tensor(value, dtype=torch.float64, device=scores.device)


def evaluate(scores: Tensor, truth: Tensor, groups: Sequence[str]) -> np.ndarray:
    """As `metrics.evaluate`."""
    return evaluate_all(scores, truth, groups)[:, :-1, : len(PAPER_METRICS)]


def evaluate_all(
    scores: Tensor, truth: Tensor, groups: Sequence[str], videos: np.ndarray | None = None
) -> np.ndarray:
    """As `metrics.evaluate_all`."""
    known = checked_truth(scores, truth, groups, videos)

    def of_replicate(own: np.ndarray) -> np.ndarray:
        return known.tabulate(lambda metric, *labels: metric.plain(own, *labels))

    return known.reported(np.stack([of_replicate(own) for own in scores.cpu().numpy()]))
