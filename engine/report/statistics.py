"""Means and differences over replicates, with Student's t. None stands for what cannot be computed."""

import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
FEW_VIDEOS = 5  # below this, there is no interval over them
ROUNDING = 1e-12  # fractions closer than this are equal, and their spread is no evidence


@dataclass(frozen=True)
class Estimate:
    """A mean over `n` replicates, its sample deviation and interval, and for a difference its p-value."""

    n: int = 0
    mean: float | None = None
    deviation: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None


@functools.cache
def t_quantile(freedom: float) -> float:
    """How many standard errors a two-sided interval reaches."""
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom))


def estimate(values: np.ndarray) -> Estimate:
    """The mean of the values that are not NaN. One value has no deviation and no interval."""
    values = values[~np.isnan(values)]
    n = len(values)
    if n < 2:
        return Estimate(n, float(values[0]) if n else None)
    mean = float(values.mean())
    deviation = float(values.std(ddof=1)) if np.ptp(values) > ROUNDING else 0.0
    reach = t_quantile(n - 1) * deviation / math.sqrt(n)
    return Estimate(n, mean, deviation, mean - reach, mean + reach)


def paired_difference(first: np.ndarray, second: np.ndarray) -> Estimate:
    """`second - first`, pair by pair, with a two-sided t-test unless all pairs differ by the same."""
    found = estimate(second - first)
    if found.mean is None or not found.deviation:
        return found
    return replace(found, p=float(stats.ttest_rel(second, first, nan_policy="omit").pvalue))


def unpaired_difference(first: np.ndarray, second: np.ndarray) -> Estimate:
    """`second - first` for independent samples, by Welch's test. `n` is the smaller sample's size."""
    a, b = estimate(first), estimate(second)
    if a.mean is None or b.mean is None:
        return Estimate()
    n, mean = min(a.n, b.n), b.mean - a.mean
    if a.deviation is None or b.deviation is None:
        return Estimate(n, mean)
    if a.deviation == b.deviation == 0:
        return Estimate(n, mean, None, mean, mean)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # said of a sample that has no spread
        test = stats.ttest_ind(second, first, equal_var=False, nan_policy="omit")
    low, high = test.confidence_interval(CONFIDENCE)
    return Estimate(n, mean, None, float(low), float(high), float(test.pvalue))


def bounded(result: Estimate, least: float = 0.0) -> Estimate:
    """With its interval cut to what a fraction can be; from -1, for a difference of two."""
    if result.low is None or result.high is None:
        return result
    return replace(result, low=max(least, result.low), high=min(1.0, result.high))


def over_videos(
    mean: float | None, replicate_variance: float, replicates: int, left_out: np.ndarray
) -> Estimate:
    """An interval and a test against zero for the choice of videos and of replicates together.

    `left_out` has the mean with each block of videos left out, from which the jackknife takes the videos' variance.
    The mean's own variance over replicates is added. Student's t gets Satterthwaite's degrees of freedom.
    """
    blocks = len(left_out)
    if mean is None or blocks < FEW_VIDEOS or np.isnan(left_out).any():
        return Estimate(blocks, mean)
    variances = np.array([(blocks - 1) * left_out.var(), replicate_variance])
    error = math.sqrt(variances.sum())
    if error < ROUNDING:
        return Estimate(blocks, mean, None, mean, mean)
    freedom = min(blocks - 1, error**4 / (variances**2 / [blocks - 1, max(1, replicates - 1)]).sum())
    reach = float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom)) * error
    return Estimate(
        blocks, mean, None, mean - reach, mean + reach, float(2 * stats.t.sf(abs(mean) / error, freedom))
    )


def mean_variance(result: Estimate) -> float:
    return result.deviation**2 / result.n if result.deviation else 0.0


def holm(p: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment of one family of p-values, in their order."""
    order = np.argsort(p, kind="stable")
    adjusted = np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(np.asarray(p)[order] * np.arange(len(p), 0, -1))
    return [min(1.0, value) for value in adjusted.tolist()]
