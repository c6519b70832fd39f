"""What scores that know nothing achieve on a given set of test labels, and whether a result does better."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import torch

from endoshot.engine.metrics import evaluate, membership, with_harmonic
from endoshot.engine.report.statistics import ROUNDING, Estimate, t_quantile

SIMULATED_SCORES = 1 << 21  # about half a second; it sets the number of draws, within DRAWS
DRAWS = (16, 400)
QUADRATURE_NODES = 64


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
    """The first three are `[ALL_GROUPS, METRICS]`, NaN where undefined."""

    level: np.ndarray
    """The expectation under independent random scores; for `harmonic`, the harmonic mean of the groups'."""
    luck: np.ndarray
    """How far from `level` one set of random scores may land, 95 times in 100."""
    blind: np.ndarray
    """Both accuracies, when every frame ranks the classes by their number of test frames."""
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
    """Chance for bool `truth` `[frames, classes]`. Only `luck` is simulated, with a fixed seed."""
    members, support = membership(groups), truth.sum(0)
    level, blind = np.full((2, len(members), 4), np.nan)
    class_f1 = np.full(len(groups), np.nan)
    everything = truth.sum(1)
    blind_picks = top_k(support[None], truth)
    for g, columns in enumerate(members):
        own = truth[:, columns]
        shown = own.any(1)
        if not shown.any():
            continue
        k = own.sum(1)[shown]
        class_f1[columns] = _expected_f1(own)
        level[g] = (
            0.5 if (own.any(0) & ~own.all(0)).any() else np.nan,
            k.mean() / own.shape[1],
            everything[shown].mean() / len(groups),
            np.nanmean(class_f1[columns]),
        )
        for m, picks in ((1, top_k(support[None, columns], own)), (2, blind_picks[:, columns])):
            blind[g, m] = ((picks & own).sum(1)[shown] / k).mean()
    return Chance(with_harmonic(level, groups), _luck(truth, groups), with_harmonic(blind, groups), class_f1)


def top_k(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each frame's k best-scored classes, k being its number of true ones. Ties go to the earlier class."""
    ranks = np.argsort(-scores, axis=1, kind="stable").argsort(1)
    return np.asarray(ranks < truth.sum(1, keepdims=True))


def _expected_f1(truth: np.ndarray) -> np.ndarray:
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


def _luck(truth: np.ndarray, groups: Sequence[str]) -> np.ndarray:
    draws = int(np.clip(SIMULATED_SCORES // truth.size, *DRAWS))
    at_once = min(draws, max(1, SIMULATED_SCORES // truth.size))
    random, labels = np.random.default_rng(0), torch.from_numpy(truth.astype(np.uint8))
    values = np.concatenate(
        [
            evaluate(torch.from_numpy(random.random((at_once, *truth.shape), np.float32)), labels, groups)
            for _ in range(0, draws, at_once)
        ]
    )
    return np.asarray(t_quantile(len(values) - 1) * values.std(0, ddof=1))
