"""Thresholds that say which classes a frame shows, without being told how many."""

from collections.abc import Sequence

import numpy as np


def best_threshold(scores: np.ndarray, present: np.ndarray) -> float:
    """The one with the highest F1, halfway to the next score below it. Of equals, the highest."""
    levels, places = np.unique(-scores.astype(np.float64).ravel(), return_inverse=True)
    correct, picked = np.bincount(places, present.ravel()).cumsum(), np.bincount(places).cumsum()
    best = int(np.argmax(correct / (picked + present.sum())))
    return -float(levels[best : best + 2].mean())


def choose_thresholds(
    scores: np.ndarray, truth: np.ndarray, groups: Sequence[str]
) -> tuple[np.ndarray, float]:
    """From validation frames: one for each class, and the shared one that all classes get which they do not show.

    That is the best over the `s1` classes together, as unseen classes score lower than seen ones; or else over all.
    """
    shown = truth.sum(0) > 0
    unseen = shown & (np.array(groups) == "s1")
    models = unseen if unseen.any() else shown
    shared = best_threshold(scores[:, models], truth[:, models])
    own = [best_threshold(scores[:, c], truth[:, c]) if shown[c] else shared for c in range(len(shown))]
    return np.array(own), shared
