"""Means over replicates, and their intervals and tests over videos. None stands for what cannot be computed.

Replicates share their test frames, so their spread alone gives no interval: it leaves out the choice of videos.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, stdtr, stdtrit

CONFIDENCE = 0.95
FEW_VIDEOS = 5  # below this, there is no interval over them
ROUNDING = 1e-12  # fractions closer than this are equal, and their spread is no evidence


@dataclass(frozen=True)
class Estimate:
    """A mean over `n` replicates and their sample deviation. Only `over_videos` adds the interval and p-value."""

    n: int = 0
    mean: float | None = None
    std: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None


def t_quantile(freedom: float) -> float:
    """How many standard errors a two-sided interval reaches."""
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2))


def estimate(values: np.ndarray) -> Estimate:
    """The mean of the values that are not NaN. One value has no deviation."""
    values = values[~np.isnan(values)]
    n = len(values)
    if n < 2:
        return Estimate(n, float(values[0]) if n else None)
    std = float(values.std(ddof=1)) if np.ptp(values) > ROUNDING else 0.0
    return Estimate(n, float(values.mean()), std)


def is_inside(fraction: float) -> bool:
    """Whether it has log-odds."""
    return ROUNDING < fraction < 1 - ROUNDING


class Support(NamedTuple):
    """How many blocks of videos show a figure's classes, and the degrees of freedom that they give it."""

    showing: int
    freedom: float


def class_blocks(truth: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """`[2, classes, blocks]`: a block's frames with a class, and those without."""
    sizes = np.bincount(blocks)
    counts = np.stack([np.bincount(blocks[own], minlength=len(sizes)) for own in truth.T])
    return np.stack([counts, sizes - counts])


def group_support(found: np.ndarray, by_class: bool = True) -> Support:
    """From its classes' `class_blocks`. In a mean `by_class`, one that few videos show, or lack, carries most variance.

    A class of a single video does not count: the jackknife drops it from one mean, which widens the interval enough.
    """
    shown, showing = found[0], int(found[0].any(0).sum())
    if not by_class or not (several := found[:, (found > 0).sum(2).min(0) > 1]).size:
        return Support(showing, float(_effective(shown.sum(0))) - 1)
    counts, shares = _effective(several).min(0), several[0] / several[0].sum(1, keepdims=True)
    freedom = (1 / counts).sum() ** 2 / (1 / counts**2 / (counts - 1)).sum()
    return Support(showing, float(min(freedom, _effective(shares.sum(0)) - 1)))


def _effective(weights: np.ndarray) -> np.ndarray:
    """Kish's number of blocks, at least 2: one with a few frames counts for little beside one with thousands."""
    return (weights.sum(-1) ** 2 / np.square(weights, dtype=float).sum(-1).clip(ROUNDING)).clip(2)


def over_videos(
    result: Estimate, left_out: np.ndarray, support: Support, spreads: Sequence[Estimate] = ()
) -> Estimate:
    """`result` with an interval, and a test against zero, for the choice of videos and of replicates together.

    `left_out` has the mean with each block of videos left out, from which the jackknife takes the videos' variance.
    The mean's variance over replicates is added: its own, or for a difference that of its `spreads`. Student's t gets
    Satterthwaite's degrees of freedom. A fraction's interval is symmetric in its log-odds, as one near 1 varies less
    the higher it happens to fall.
    """
    mean = result.mean
    if mean is None or support.showing < FEW_VIDEOS or np.isnan(left_out).any():
        return result
    if not spreads and not is_inside(mean):
        return result
    terms = [((len(left_out) - 1) * float(left_out.var()), support.freedom)]
    terms += [(one.std**2 / one.n, one.n - 1) for one in spreads or [result] if one.std]
    error = math.sqrt(sum(variance for variance, _ in terms))
    if error < ROUNDING:
        return replace(result, low=mean, high=mean)
    freedom = min(support.freedom, error**4 / sum(variance**2 / own for variance, own in terms))
    reach = t_quantile(freedom) * error * np.array([-1, 1])
    ends = np.clip(mean + reach, -1, 1) if spreads else expit(logit(mean) + reach / (mean * (1 - mean)))
    p = float(2 * stdtr(freedom, -abs(mean) / error))
    return replace(result, low=float(ends[0]), high=float(ends[1]), p=p)


def holm(p: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment of one family of p-values, in their order."""
    order = np.argsort(p, kind="stable")
    adjusted = np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(np.asarray(p)[order] * np.arange(len(p), 0, -1))
    return [min(1.0, value) for value in adjusted.tolist()]
