"""Each metric's expectation under independent random scores.

The bool `truth` is `[frames, classes]`, and `group` is true for the group's classes, of which some frame shows one.
`parts` numbers each frame's fold or video.
"""

import numpy as np

QUADRATURE_NODES = 64


def mean_auroc(truth: np.ndarray, group: np.ndarray, parts: np.ndarray) -> float:
    positives = _positives(truth[:, group], parts)
    return 0.5 if ((positives > 0) & (positives < np.bincount(parts)[:, None])).any() else np.nan


def accuracy(truth: np.ndarray, group: np.ndarray) -> float:
    k = truth[:, group].sum(1)
    return float(k[k > 0].mean() / group.sum())


def strict_accuracy(truth: np.ndarray, group: np.ndarray) -> float:
    return float(truth.sum(1)[truth[:, group].any(1)].mean() / len(group))


def mean_f1(truth: np.ndarray, group: np.ndarray) -> float:
    return float(np.nanmean(expected_f1(truth[:, group])))


def mean_ap(truth: np.ndarray, group: np.ndarray, parts: np.ndarray) -> float:
    positives = _positives(truth[:, group & truth.any(0)], parts)
    return float(np.nanmean(expected_ap(positives, np.bincount(parts)[:, None]), 0).mean())


def _positives(truth: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """`[parts, classes]`"""
    return np.stack([np.bincount(parts, column) for column in truth.T], 1)


def expected_ap(positives: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Over all orders of the frames; NaN without a positive. It lies above their share, the more the fewer frames."""
    harmonic = np.cumsum(1 / np.arange(1, np.max(frames) + 1))[frames - 1]
    # The chance that a frame ranked before a positive is one.
    others = (positives - 1) / np.maximum(frames - 1, 1)
    return np.where(positives > 0, others + (1 - others) * harmonic / frames, np.nan)


def expected_f1(truth: np.ndarray) -> np.ndarray:
    """E[2 TP / (picks + support)] per class, where a frame picks each class with probability k / classes.

    Writing 1 / x as the integral of exp(-s x) over s turns the expectation into a product over frames.
    The ratio of the two expectations would be several points off for a rare class.
    """
    k = truth.sum(1)
    sizes, frames = np.unique(k, return_counts=True)
    p = sizes / truth.shape[1]
    nodes, weights = np.polynomial.laguerre.laggauss(QUADRATURE_NODES)
    expected = np.full(truth.shape[1], np.nan)
    for c in np.flatnonzero(truth.any(0)):
        present = np.bincount(k[truth[:, c]], minlength=sizes[-1] + 1)[sizes]
        scale = present.sum() + frames @ p
        s = nodes / scale
        picked = p * np.exp(-s)[:, None]
        factor = 1 - p + picked
        integrand = np.exp(nodes - s * present.sum() + np.log(factor) @ frames) * (picked / factor @ present)
        expected[c] = 2 * weights @ integrand / scale
    return expected
