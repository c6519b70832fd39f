"""What scores that know nothing achieve on a given set of test labels, and whether a result does better."""

import math
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from endoshot.engine.metrics import EVERY_GROUP, GroundTruth, Metric, membership
from endoshot.engine.metrics.chance import expected_f1, mean_ap
from endoshot.engine.metrics.threads import side_by_side
from endoshot.engine.report.statistics import ROUNDING, Estimate, t_quantile
from endoshot.loaders.common.log import progress

SIMULATED_SCORES = 1 << 21  # about half a second; it sets the number of simulations, within SIMULATIONS
SIMULATIONS = (16, 400)


class Verdict(StrEnum):
    ABOVE = "above chance"
    BELOW = "below chance"
    UNCLEAR = "cannot be told from chance"
    PRIOR_BASELINE = "no better than a fixed ranking"
    PARTIAL = "not above chance in every group"
    FORCED = "100 % for any scores"
    UNTESTED = "not tested against chance"


@dataclass(frozen=True, eq=False)
class Chance:
    """The first four are `[EVERY_GROUP, EVERY_METRIC]`, NaN where undefined."""

    level: np.ndarray
    """The expectation under independent random scores; for `harmonic`, the harmonic mean of the groups'."""
    null_range: np.ndarray
    """The page's "chance range": how far from `level` scores that know nothing may land, 95 times in 100."""
    prior_baseline: np.ndarray
    """The page's "fixed ranking": the figure when every frame ranks the classes by their number of test frames."""
    is_forced: np.ndarray
    """Whether the figure is undefined because any scores would get 100 %."""
    class_levels: dict[str, np.ndarray]
    """Each class's expectation, for each of CLASS_METRICS."""

    def verdict(self, result: Estimate, group: int, metric: int) -> Verdict:
        """The mean must leave the null range, and its interval must exclude the chance level.

        With too few videos for an interval, the range is the test, and the replicates must also agree.
        """
        level, low, high = self.level[group, metric], result.low, result.high
        if self.is_forced[group, metric]:
            return Verdict.FORCED
        if result.mean is None or np.isnan(level):
            return Verdict.UNTESTED
        if abs(result.mean - level) <= self.null_range[group, metric] + ROUNDING:
            return Verdict.UNCLEAR
        if result.std is None:
            return Verdict.UNTESTED
        if low is None or high is None:
            margin = t_quantile(result.n - 1) * result.std / math.sqrt(result.n)
            low, high = result.mean - margin, result.mean + margin
        if low <= level <= high:
            return Verdict.UNCLEAR
        if result.mean < level:
            return Verdict.BELOW
        return (
            Verdict.PRIOR_BASELINE if low <= self.prior_baseline[group, metric] + ROUNDING else Verdict.ABOVE
        )


def chance_levels(truth: GroundTruth) -> np.ndarray:
    return truth.reported(truth.tabulate(lambda metric, *labels: metric.chance(*labels)))


def every_chance(truth: GroundTruth) -> Chance:
    """The null range is that of independent frames, by a seeded simulation."""
    by_frequency = truth.labels.sum(0, keepdims=True)  # one row of scores, which stands for every frame's

    def prior_baseline(metric: Metric, *labels: np.ndarray) -> float:
        return metric.plain(by_frequency, *labels) if metric.rewards_frequency else np.nan

    return Chance(
        level=chance_levels(truth),
        null_range=_null_range(truth),
        prior_baseline=truth.reported(truth.tabulate(prior_baseline)),
        is_forced=np.insert(truth.is_forced, EVERY_GROUP.index("harmonic"), False, 0),
        class_levels=_class_levels(truth),
    )


def _class_levels(truth: GroundTruth) -> dict[str, np.ndarray]:
    labels, (f1, ap) = truth.labels, np.full((2, len(truth.groups)), np.nan)
    for group in membership(truth.groups):
        if labels[:, group].any():
            f1[group] = expected_f1(labels[:, group])
    for c in np.flatnonzero(labels.any(0)):
        ap[c] = mean_ap(labels[:, [c]], np.array([True]), truth.folds)
    return {"auroc": np.full(len(ap), 0.5), "f1": f1, "ap": ap}


def _null_range(truth: GroundTruth) -> np.ndarray:
    fitting = SIMULATED_SCORES // truth.labels.size
    count = int(np.clip(fitting, *SIMULATIONS))
    at_once = min(count, max(1, fitting))

    def simulated(seed: int) -> np.ndarray:
        return truth.evaluate(np.random.default_rng(seed).random((at_once, *truth.labels.shape), np.float32))

    values: list[np.ndarray] = []
    with progress("Measured", count, "tables of random scores") as bar:
        for batch in side_by_side(simulated, range(0, count, at_once)):
            values += list(batch)
            bar.update(len(batch))
    return np.asarray(t_quantile(len(values) - 1) * np.std(values, 0, ddof=1))
