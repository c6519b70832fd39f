"""Means over replicates, and their intervals and tests over videos. None stands for what cannot be computed.

Replicates share their test frames, so their spread alone gives no interval: it leaves out the choice of videos.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtr, stdtrit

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


def over_videos(
    result: Estimate,
    left_out: np.ndarray,
    showing: int,
    *,
    spreads: Sequence[Estimate] = (),
    least: float = 0.0,
) -> Estimate:
    """`result` with an interval, and a test against zero, for the choice of videos and of replicates together.

    `left_out` has the mean with each block of videos left out, from which the jackknife takes the videos' variance;
    `showing` of those blocks show the classes. The mean's variance over replicates is added: its own, or for a
    difference of independent samples that of their `spreads`. Student's t gets Satterthwaite's degrees of freedom.
    The interval is cut at `least` and 1.
    """
    if result.mean is None or showing < FEW_VIDEOS or np.isnan(left_out).any():
        return result
    terms = [((len(left_out) - 1) * float(left_out.var()), showing - 1)]
    terms += [(one.std**2 / one.n, one.n - 1) for one in spreads or [result] if one.std]
    error = math.sqrt(sum(variance for variance, _ in terms))
    if error < ROUNDING:
        return replace(result, low=result.mean, high=result.mean)
    freedom = min(showing - 1, error**4 / sum(variance**2 / own for variance, own in terms))
    reach = t_quantile(freedom) * error
    p = float(2 * stdtr(freedom, -abs(result.mean) / error))
    return replace(result, low=max(least, result.mean - reach), high=min(1.0, result.mean + reach), p=p)


def holm(p: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment of one family of p-values, in their order."""
    order = np.argsort(p, kind="stable")
    adjusted = np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(np.asarray(p)[order] * np.arange(len(p), 0, -1))
    return [min(1.0, value) for value in adjusted.tolist()]
