"""Each metric of one replicate and group, written to be obviously right.

`scores` and the bool `truth` are `[frames, classes]`, and `group` is true for the group's classes. `parts`
numbers each frame's fold or video. scikit-learn takes a second to import, so it is imported where it is used.
"""

from collections.abc import Sequence

import numpy as np


def top_k(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each frame's k best-scored classes, k being its number of true ones. Ties go to the earlier class."""
    ranks = np.argsort(-scores.astype(float), axis=1, kind="stable").argsort(1)
    return ranks < truth.sum(1, keepdims=True)


def mean_auroc(scores: np.ndarray, truth: np.ndarray, group: np.ndarray, parts: np.ndarray) -> float:
    from sklearn.metrics import roc_auc_score

    def of_class(c: int) -> list[float]:
        mixed = [parts == part for part in np.intersect1d(parts[truth[:, c]], parts[~truth[:, c]])]
        return [roc_auc_score(truth[rows, c], scores[rows, c]) for rows in mixed]

    return _mean([_mean(areas) for c in np.flatnonzero(group).tolist() if (areas := of_class(c))])


def accuracy(scores: np.ndarray, truth: np.ndarray, group: np.ndarray) -> float:
    return _share_found(top_k(scores[:, group], truth[:, group]), truth[:, group])


def strict_accuracy(scores: np.ndarray, truth: np.ndarray, group: np.ndarray) -> float:
    return _share_found(top_k(scores, truth)[:, group], truth[:, group])


def mean_f1(scores: np.ndarray, truth: np.ndarray, group: np.ndarray) -> float:
    from sklearn.metrics import f1_score

    own = truth[:, group]
    picks = top_k(scores[:, group], own)
    return _mean([f1_score(own[:, c], picks[:, c]) for c in np.flatnonzero(own.any(0))])


def mean_ap(scores: np.ndarray, truth: np.ndarray, group: np.ndarray, parts: np.ndarray) -> float:
    from sklearn.metrics import average_precision_score

    scores = scores.astype(np.float64)  # scikit-learn 1.10 computes in their type

    def of_class(c: int) -> float:
        showing = [parts == part for part in np.unique(parts[truth[:, c]])]
        return _mean([average_precision_score(truth[rows, c], scores[rows, c]) for rows in showing])

    return _mean([of_class(c) for c in np.flatnonzero(group & truth.any(0)).tolist()])


def _share_found(picks: np.ndarray, truth: np.ndarray) -> float:
    shown = truth.any(1)
    return _mean((picks & truth)[shown].sum(1) / truth[shown].sum(1))


def _mean(values: Sequence[float] | np.ndarray) -> float:
    return float(np.mean(values)) if len(values) else np.nan
