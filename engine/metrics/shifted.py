"""The null range of real scores: what they achieve when shifted in time against the labels.

A shift keeps all that makes neighbouring frames alike, in the scores and in the labels, and breaks their link.
"""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from endoshot.engine.metrics import GroundTruth

SHIFTED_SCORES, AT_ONCE = 1 << 22, 1 << 21  # the first sets the number of shifts, within SHIFTS
SHIFTS = (39, 199)
FEW_VIDEOS = 20  # up to here, a lead must also stand out from shifts within each video
COVERED = 0.95


def shifted_values(scores: np.ndarray, truth: GroundTruth, order: np.ndarray) -> np.ndarray:
    """`[kinds of shift, shifts, EVERY_GROUP, EVERY_METRIC]`. `order` lists the rows video by video, in time.

    One kind turns each fold's frames as a ring, across its videos. With few videos that cannot tell whether a lead
    is only a difference between them, so the other turns each video by itself.
    """
    shifts, rng = int(np.clip(SHIFTED_SCORES // scores.size, *SHIFTS)), np.random.default_rng(0)
    folds, videos = truth.folds, truth.videos
    order = order[np.argsort(folds[order], kind="stable")]
    rings = [np.bincount(folds)]
    if videos is not None and 0 < videos.max() < FEW_VIDEOS:
        rings.append(np.unique(folds * FEW_VIDEOS + videos, return_counts=True)[1])

    def turned(sizes: np.ndarray) -> Iterator[np.ndarray]:
        starts, lengths = np.repeat(sizes.cumsum() - sizes, sizes), np.repeat(sizes, sizes)
        for _ in range(shifts):
            places = np.arange(len(order)) - starts + np.repeat(rng.integers(sizes), sizes)
            yield scores.take(order[starts + places % lengths], 0)

    pooling = truth.pooling._replace(folds=None if truth.pooling.folds is None else folds[order])
    in_time = GroundTruth(
        truth.labels[order], truth.groups, None if videos is None else videos[order], pooling
    )
    kinds = []
    for sizes in rings:
        tables, values = turned(sizes), []
        while batch := list(islice(tables, max(1, AT_ONCE // scores.size))):
            values.append(in_time.evaluate(np.stack(batch)))
        kinds.append(np.concatenate(values))
    return np.stack(kinds)


def reach(values: np.ndarray, level: np.ndarray) -> np.ndarray:
    """The distance from `level` that one more shift passes at most 5 times in 100, for the widest kind."""
    rank = math.ceil(COVERED * (values.shape[1] + 1)) - 1
    return np.asarray(np.sort(np.abs(values - level), 1)[:, rank].max(0))
