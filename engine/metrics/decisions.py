"""Thresholds that say which classes a frame shows, without being told how many."""

from typing import NamedTuple

import numpy as np

FALSE_ALARMS = 0.15  # of a class that validation does not show, so that its F1 there is unknown


def best_threshold(scores: np.ndarray, present: np.ndarray) -> float:
    """The one with the highest F1, halfway to the next score below it. Of equals, the highest."""
    levels, places = np.unique(-scores.astype(np.float64).ravel(), return_inverse=True)
    correct, picked = np.bincount(places, present.ravel()).cumsum(), np.bincount(places).cumsum()
    best = int(np.argmax(correct / (picked + present.sum())))
    return -float(levels[best : best + 2].mean())


def alarm_threshold(absent: np.ndarray) -> float:
    """The one that FALSE_ALARMS of these scores reach."""
    return float(np.quantile(absent, 1 - FALSE_ALARMS)) if absent.size else 0.0


def always_f1(truth: np.ndarray) -> np.ndarray:
    """Each class's F1, if it is called present in every frame."""
    return 2 * truth.sum(0) / (len(truth) + truth.sum(0))


class StandIns(NamedTuple):
    """How decisions went, on validation frames, for classes that had no part in training."""

    threshold: float
    """For a class like them that has no validation scores of its own."""
    f1: float
    """Their mean, each at its `alarm_threshold`."""
    always: float
    """The mean F1 of calling them present in every frame."""

    @property
    def doubt(self) -> str | None:
        """Why decisions on unseen classes should not be trusted."""
        if self.f1 > self.always:
            return None
        figures = f"F1 {100 * self.f1:.1f} against {100 * self.always:.1f}"
        return f"on validation, they did not beat 'always present' ({figures})"


UNTRIED = "validation had no class to try them on"


def stand_ins(scores: np.ndarray, truth: np.ndarray) -> StandIns:
    """Each column is a trial of a class that some frame shows."""
    own = [alarm_threshold(column[~present]) for column, present in zip(scores.T, truth.T, strict=True)]
    picks = scores >= own
    f1 = 2 * (picks & truth).sum(0) / (picks.sum(0) + truth.sum(0))
    return StandIns(alarm_threshold(scores[~truth]), float(f1.mean()), float(always_f1(truth).mean()))


def choose_thresholds(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Each class's own, from validation frames."""
    return np.array(
        [
            best_threshold(column, present) if present.any() else alarm_threshold(column)
            for column, present in zip(scores.T, truth.T, strict=True)
        ]
    )
