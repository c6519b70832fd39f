"""What scores that know nothing achieve on a given set of test labels, and whether a result does better."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import torch

from endoshot.engine.metrics import (
    ALL_GROUPS,
    METRIC_TABLE,
    METRICS,
    evaluate_all,
    every_membership,
    with_harmonic_and_all,
)
from endoshot.engine.metrics.chance import QUADRATURE_NODES as QUADRATURE_NODES
from endoshot.engine.metrics.chance import expected_f1
from endoshot.engine.metrics.plain import top_k as top_k
from endoshot.engine.report.statistics import ROUNDING, Estimate, t_quantile

SIMULATED_SCORES = 1 << 21  # about half a second; it sets the number of draws, within DRAWS
DRAWS = (16, 400)


class Verdict(StrEnum):
    ABOVE = "above chance"
    BELOW = "below chance"
    UNCLEAR = "cannot be told from chance"
    BLIND = "no better than a fixed ranking"
    PARTIAL = "not above chance in every group"
    FORCED = "100 % for any scores"
    UNTESTED = "not tested against chance"


@dataclass(frozen=True, eq=False)
class Chance:
    """The first three are `[groups, metrics]`, NaN where undefined."""

    level: np.ndarray
    """The expectation under independent random scores; for `harmonic`, the harmonic mean of the groups'."""
    luck: np.ndarray
    """The chance range: how far from `level` scores that know nothing may land, 95 times in 100."""
    blind: np.ndarray
    """The fixed ranking: the figure when every frame ranks the classes by their number of test frames."""
    class_f1: np.ndarray
    """The expected F1 of each class."""

    def verdict(self, result: Estimate, group: int, metric: int) -> Verdict:
        """Replicates share their test frames, so agreeing among themselves is not enough to beat chance."""
        level = self.level[group, metric]
        if result.mean is None or np.isnan(level):
            return Verdict.UNTESTED
        if level > 1 - ROUNDING:
            return Verdict.FORCED
        if abs(result.mean - level) <= self.luck[group, metric] + ROUNDING:
            return Verdict.UNCLEAR
        if result.low is None or result.high is None:
            return Verdict.UNTESTED
        if result.low <= level <= result.high:
            return Verdict.UNCLEAR
        if result.mean < level:
            return Verdict.BELOW
        return Verdict.BLIND if result.low <= self.blind[group, metric] + ROUNDING else Verdict.ABOVE


def find_chance(truth: np.ndarray, groups: Sequence[str]) -> Chance:
    """`[ALL_GROUPS, METRICS]` of `every_chance`."""
    full, block = every_chance(truth, groups, None), np.s_[: len(ALL_GROUPS), : len(METRICS)]
    return Chance(full.level[block], full.luck[block], full.blind[block], full.class_f1)


def every_chance(truth: np.ndarray, groups: Sequence[str], videos: np.ndarray | None) -> Chance:
    """For bool `truth` `[frames, classes]`. The chance range is that of independent frames, by a seeded simulation."""
    members = every_membership(groups)
    level, fixed = np.full((2, len(members), len(METRIC_TABLE)), np.nan)
    class_f1 = np.full(len(groups), np.nan)
    by_frequency = truth.sum(0, keepdims=True)  # one row of scores, which stands for every frame's
    for g, group in enumerate(members):
        if not truth[:, group].any():
            continue
        if g < len(members) - 1:
            class_f1[group] = expected_f1(truth[:, group])
        for m, metric in enumerate(METRIC_TABLE.values()):
            if videos is not None or not metric.by_video:
                level[g, m] = metric.chance(truth, group, *[videos] * metric.by_video)
            if metric.rewards_frequency:
                fixed[g, m] = metric.plain(by_frequency, truth, group)
    reach = _chance_range(truth, groups, videos)
    return Chance(with_harmonic_and_all(level, groups), reach, with_harmonic_and_all(fixed, groups), class_f1)


def _chance_range(truth: np.ndarray, groups: Sequence[str], videos: np.ndarray | None) -> np.ndarray:
    draws = int(np.clip(SIMULATED_SCORES // truth.size, *DRAWS))
    at_once = min(draws, max(1, SIMULATED_SCORES // truth.size))
    random, labels = np.random.default_rng(0), torch.from_numpy(truth.astype(np.uint8))
    batches = (
        torch.from_numpy(random.random((at_once, *truth.shape), np.float32)) for _ in range(0, draws, at_once)
    )
    values = np.concatenate([evaluate_all(batch, labels, groups, videos) for batch in batches])
    return np.asarray(t_quantile(len(values) - 1) * values.std(0, ddof=1))
