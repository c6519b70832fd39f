"""Thresholds that say which classes a frame shows, without being told how many."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


def best_threshold(scores: np.ndarray, present: np.ndarray) -> float:
    """The one with the highest F1, halfway to the next score below it. Of equals, the highest."""
    levels, places = np.unique(-scores.astype(np.float64).ravel(), return_inverse=True)
    correct, picked = np.bincount(places, present.ravel()).cumsum(), np.bincount(places).cumsum()
    best = int(np.argmax(correct / (picked + present.sum())))
    return -float(levels[best : best + 2].mean())


class StandIns(NamedTuple):
    """How decisions went, on validation frames, for classes that had no part in training."""

    threshold: float
    f1: float | None
    """Their mean, each at the threshold that the others give. None for one class alone."""
    always: float
    """The mean F1 of calling them present in every frame."""

    @property
    def doubt(self) -> str | None:
        """Why decisions on unseen classes should not be trusted."""
        if self.f1 is None:
            return UNTRIED
        figures = f"F1 {100 * self.f1:.1f} against {100 * self.always:.1f}"
        return (
            None
            if self.f1 > self.always
            else f"on validation, they did not beat 'always present' ({figures})"
        )


UNTRIED = "validation had too few classes to try them on"


def stand_ins(scores: np.ndarray, truth: np.ndarray, classes: np.ndarray) -> StandIns:
    """`classes` says which class each column is a trial of."""

    def f1(picks: np.ndarray, present: np.ndarray) -> float:
        return float(np.mean(2 * (picks & present).sum(0) / (picks.sum(0) + present.sum(0))))

    tried = [
        f1(scores[:, own] >= best_threshold(scores[:, ~own], truth[:, ~own]), truth[:, own])
        for own in classes == np.unique(classes)[:, None]
        if not own.all()
    ]
    mean = float(np.mean(tried)) if tried else None
    return StandIns(best_threshold(scores, truth), mean, f1(np.ones_like(truth), truth))


def choose_thresholds(
    scores: np.ndarray, truth: np.ndarray, groups: Sequence[str], shared: float | None = None
) -> tuple[np.ndarray, float]:
    """From validation frames: one for each class, and the shared one that all classes get which they do not show.

    Unless given, that is the best over the `s1` classes, as unseen classes score lower than seen ones; or over all.
    """
    shown = truth.sum(0) > 0
    unseen = shown & (np.array(groups) == "s1")
    models = unseen if unseen.any() else shown
    shared = best_threshold(scores[:, models], truth[:, models]) if shared is None else shared
    own = [best_threshold(scores[:, c], truth[:, c]) if shown[c] else shared for c in range(len(shown))]
    return np.array(own), shared
