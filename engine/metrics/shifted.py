"""The chance range of real scores: what they achieve when shifted in time against the labels.

A shift keeps all that makes neighbouring frames alike, in the scores and in the labels, and breaks their link.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch

from endoshot.engine.metrics import evaluate_all

SHIFTED_SCORES, AT_ONCE = 1 << 22, 1 << 21  # the first sets the number of shifts, within SHIFTS
SHIFTS = (39, 199)
FEW_VIDEOS = 20  # up to here, a lead must also stand out from shifts within each video
COVERED = 0.95


def shifted_values(
    scores: np.ndarray, truth: np.ndarray, groups: Sequence[str], videos: np.ndarray | None, order: np.ndarray
) -> np.ndarray:
    """`[kinds of shift, shifts, EVERY_GROUP, EVERY_METRIC]`. `order` lists the rows video by video, in time.

    One kind turns all frames as a ring, across the videos. With few videos that cannot tell whether a lead is only
    a difference between them, so the other turns each video by itself.
    """
    shifts, random = int(np.clip(SHIFTED_SCORES // truth.size, *SHIFTS)), np.random.default_rng(0)
    rings = [np.array([len(order)])]
    if videos is not None and 0 < videos.max() < FEW_VIDEOS:
        rings.append(np.bincount(videos))

    def turned(sizes: np.ndarray) -> Iterator[np.ndarray]:
        starts, lengths = np.repeat(sizes.cumsum() - sizes, sizes), np.repeat(sizes, sizes)
        for _ in range(shifts):
            places = np.arange(len(order)) - starts + np.repeat(random.integers(sizes), sizes)
            yield scores[order[starts + places % lengths]]

    labels, in_order = (
        torch.from_numpy(truth[order].astype(np.uint8)),
        None if videos is None else videos[order],
    )
    kinds = []
    for sizes in rings:
        tables, values = turned(sizes), []
        while batch := list(islice(tables, max(1, AT_ONCE // truth.size))):
            values.append(evaluate_all(torch.from_numpy(np.stack(batch)).float(), labels, groups, in_order))
        kinds.append(np.concatenate(values))
    return np.stack(kinds)


def reach(values: np.ndarray, level: np.ndarray) -> np.ndarray:
    """The distance from `level` that one more shift passes at most 5 times in 100, for the widest kind."""
    rank = math.ceil(COVERED * (values.shape[1] + 1)) - 1
    return np.asarray(np.sort(np.abs(values - level), 1)[:, rank].max(0))
