"""`--context video`: a frame's scores mixed with those of its neighbours in its own video. No label is read."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.ndimage import gaussian_filter1d

from endoshot.engine.model.moments import unit

ANCHORS = 2048  # the most frames of a video among which neighbours are sought, which keeps the cost linear
ROWS = 4096  # compared with them at a time
ROUNDS = 10  # of spreading, after which a thousandth of a score is still on its way
NEIGHBOURS = 10
SPREAD = 0.5  # the share of a score that comes from frames that look alike
SECONDS = 10.0  # the standard deviation of the smoothing in time


class Context:
    """For one video. It is linear in the scores, and leaves constant ones as they are.

    `seconds` has each frame's time, in any order. Without `features`, `[frames, width]`, only time counts.
    """

    def __init__(self, seconds: np.ndarray, features: np.ndarray | None) -> None:
        order = np.argsort(seconds, kind="stable")
        # A long gap is cut to one that the smoothing cannot bridge either.
        gaps = np.minimum(np.diff(np.rint(seconds[order]), prepend=seconds.min()), 5 * SECONDS + 1)
        self.seconds = bins = np.empty(len(order), np.int64)
        """Each frame's time, as far as it counts."""
        bins[order] = np.ceil(gaps).cumsum()
        self._bins = sparse.csr_array((np.ones(len(bins)), (np.arange(len(bins)), bins)))
        self._links = None if features is None else _links(features, order)

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """`[..., frames, classes]`"""
        by_frame = np.moveaxis(scores, -2, 0)
        own = mixed = by_frame.reshape(len(by_frame), -1).astype(np.float64)
        if self._links is not None:
            for _ in range(ROUNDS):
                mixed = own + SPREAD * (self._links @ mixed - own)
        mixed = self._smoothed(mixed) / self._smoothed(np.ones((len(own), 1)))
        return np.moveaxis(mixed.reshape(by_frame.shape), 0, -2).astype(scores.dtype)

    def _smoothed(self, values: np.ndarray) -> np.ndarray:
        return self._bins @ gaussian_filter1d(self._bins.T @ values, SECONDS, 0, mode="constant")


def in_context(videos: Sequence[tuple[np.ndarray, Context]], scores: np.ndarray) -> np.ndarray:
    """`videos` has each one's rows of `scores`, `[..., frames, classes]`."""
    mixed = scores.copy()
    for rows, context in videos:
        mixed[..., rows, :] = context(scores[..., rows, :])
    return mixed


def _links(features: np.ndarray, order: np.ndarray) -> sparse.csr_array:
    """`[frames, frames]`, with rows that sum to 1: how much each frame takes from those that look like it."""
    count = len(features)
    anchors = order[np.linspace(0, count - 1, min(count, ANCHORS)).round().astype(int)]
    known = unit(np.asarray(features[anchors], np.float32))
    mean, taken = known.mean(0), min(NEIGHBOURS, len(anchors))
    known, rows = unit(known - mean), []
    for start in range(0, count, ROWS):
        alike = unit(unit(np.asarray(features[start : start + ROWS], np.float32)) - mean) @ known.T
        alike[np.arange(start, start + len(alike))[:, None] == anchors] = 0
        nearest = np.argpartition(alike, -taken)[:, -taken:]
        weights = np.take_along_axis(alike, nearest, 1).clip(0).astype(np.float64) ** 3
        places = np.repeat(np.arange(len(alike)), taken), anchors[nearest].ravel()
        rows.append(sparse.csr_array((weights.ravel(), places), (len(alike), count)))
    links = sparse.vstack(rows)
    links = links + links.T + 1e-6 * sparse.eye_array(count)  # a frame like no other keeps its own scores
    return sparse.csr_array(sparse.diags_array(1 / links.sum(1)) @ links)
