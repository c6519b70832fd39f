"""The metrics on scikit-learn, written to be obviously right."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch import Tensor

from endoshot.engine.metrics import membership, with_harmonic


def _picks(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each frame's k best classes, k being its number of true ones. Ties go to the earlier class."""
    ranks = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
    return ranks < truth.sum(1, keepdims=True)


def _mean(values: Sequence[float] | np.ndarray) -> float:
    return float(np.mean(values)) if len(values) else np.nan


def _accuracy(picks: np.ndarray, truth: np.ndarray) -> float:
    shown = truth.any(1)
    return _mean((picks & truth)[shown].sum(1) / truth[shown].sum(1))


def _macro_f1(scores: np.ndarray, truth: np.ndarray) -> float:
    picks = _picks(scores, truth)
    return _mean([f1_score(truth[:, c], picks[:, c]) for c in np.flatnonzero(truth.any(0))])


def _group(scores: np.ndarray, truth: np.ndarray, columns: np.ndarray) -> list[float]:
    defined = np.flatnonzero(columns & truth.any(0) & ~truth.all(0))
    return [
        _mean([roc_auc_score(truth[:, c], scores[:, c]) for c in defined]),
        _accuracy(_picks(scores[:, columns], truth[:, columns]), truth[:, columns]),
        _accuracy(_picks(scores, truth)[:, columns], truth[:, columns]),
        _macro_f1(scores[:, columns], truth[:, columns]),
    ]


def macro_f1(scores: Tensor, truth: Tensor, members: Tensor) -> Tensor:
    """As `metrics.macro_f1`."""
    columns = members.bool()
    value = _macro_f1(scores[:, columns].cpu().numpy(), truth[:, columns].bool().cpu().numpy())
    return torch.tensor(value, dtype=torch.float64, device=scores.device)


def evaluate(scores: Tensor, truth: Tensor, groups: Sequence[str]) -> np.ndarray:
    """As `metrics.evaluate`."""
    shown = truth.bool().cpu().numpy()
    values = [[_group(one, shown, columns) for columns in membership(groups)] for one in scores.cpu().numpy()]
    return with_harmonic(np.array(values), groups)
