"""AUROC and average precision on a CPU, from one sort of each column of scores.

A score becomes a 64-bit key: its place from the best down, then its row. NumPy sorts such keys with SIMD. Each area is
then one pass in C++, also when the scores are moved against the labels or videos are left out. auroc.py and
average_precision.py have the references.
"""

from typing import NamedTuple

import numpy as np

from endoshot import _native


class Ranking(NamedTuple):
    """Of scores [N, C]. `truth` is bool or uint8 [N, C], and `parts` [N] numbers each frame's fold or video, from 0.

    An area is NaN where it is undefined, and in a column with a score that is not finite.
    """

    keys: np.ndarray
    is_finite: np.ndarray
    rows: np.ndarray
    """int32 [N]: the frame for which each row of the scores stands."""

    def areas(self, truth: np.ndarray, parts: np.ndarray) -> np.ndarray:
        """float64 [2, P, C]: AUROC, then average precision."""
        found = np.empty((2, parts.max(initial=0) + 1, len(self.keys)))
        _native.rank_areas(self.keys, _as(truth, np.uint8), self.rows, _as(parts, np.int32), found)
        return np.where(self.is_finite, found, np.nan)

    def left_out_areas(self, truth: np.ndarray, parts: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """[2, B, P, C]: `areas` without each of `blocks` [N], which numbers the frames as `parts` does."""
        found = np.empty((2, blocks.max() + 1, parts.max() + 1, len(self.keys)))
        parts, blocks = (_as(one.take(self.rows), np.int32) for one in (parts, blocks))
        _native.left_out_areas(self.keys, _as(truth.take(self.rows, 0), np.uint8), parts, blocks, found)
        return np.where(self.is_finite, found, np.nan)


def rank(scores: np.ndarray) -> Ranking:
    """`scores` is float32 [N, C]."""
    if scores.dtype != np.float32:
        raise TypeError("rank takes float32 scores")
    rows, keys = np.arange(len(scores), dtype=np.int32), np.empty(scores.shape[::-1], np.uint64)
    is_finite = np.empty(len(keys), bool)
    for c, own in enumerate(keys):
        column = scores[:, c] + np.float32(0)  # -0.0 becomes 0.0
        is_finite[c], bits = np.isfinite(column).all(), column.view(np.int32)
        own[:] = (bits ^ (~bits >> 31 & 0x7FFFFFFF)).view(np.uint32)
        own <<= 32
        own |= rows.view(np.uint32)
        own.sort()
    return Ranking(keys, is_finite, rows)


def _as(array: np.ndarray, dtype: type) -> np.ndarray:
    return np.ascontiguousarray(array, dtype)
