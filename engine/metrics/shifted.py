"""The null range of real scores: what they achieve when shifted in time against the labels.

A shift keeps all that makes neighbouring frames alike, in the scores and in the labels, and breaks their link.
"""

import math

import numpy as np

from endoshot.engine.metrics import GroundTruth, metric_values
from endoshot.engine.metrics.threads import side_by_side
from endoshot.kernels.rank_areas import rank
from endoshot.loaders.common.log import progress

SHIFTED_SCORES, AT_ONCE = 1 << 22, 1 << 23  # the first sets the number of shifts, within SHIFTS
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

    pooling = truth.pooling._replace(folds=None if truth.pooling.folds is None else folds[order])
    in_time = GroundTruth(
        truth.labels[order], truth.groups, None if videos is None else videos[order], pooling
    )
    ordered, at_once = scores[order], int(np.clip(AT_ONCE // scores.size, 1, shifts // 4))
    turns = [(sizes, rng.integers(sizes)) for sizes in rings for _ in range(shifts)]

    ranking = rank(ordered)

    def evaluated(first: int) -> np.ndarray:
        own = turns[first : first + at_once]
        counts = in_time.count(np.stack([_turned(ordered, sizes, steps) for sizes, steps in own]))
        counts.rankings = [
            ranking._replace(rows=_turned(ranking.rows, sizes, sizes - steps)) for sizes, steps in own
        ]
        return in_time.reported(metric_values(counts))

    values = []
    with progress("Measured", len(turns), "shifts in time") as bar:
        for batch in side_by_side(evaluated, range(0, len(turns), at_once)):
            values.append(batch)
            bar.update(len(batch))
    return np.concatenate(values).reshape(len(rings), shifts, *batch.shape[1:])


def _turned(rows: np.ndarray, sizes: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Each ring of consecutive rows, begun at its step."""
    rings = np.split(rows, sizes.cumsum()[:-1])
    return np.concatenate([np.roll(ring, -step, 0) for ring, step in zip(rings, steps, strict=True)])


def reach(values: np.ndarray, level: np.ndarray) -> np.ndarray:
    """The distance from `level` that one more shift passes at most 5 times in 100, for the widest kind."""
    place = math.ceil(COVERED * (values.shape[1] + 1)) - 1
    return np.asarray(np.sort(np.abs(values - level), 1)[:, place].max(0))
