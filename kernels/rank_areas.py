"""AUROC and average precision together, on a CPU. auroc.py and average_precision.py have the references.

A score becomes one 64-bit key: its column and part, its value from the best down, and last whether the class is
present. NumPy sorts such keys with SIMD, and both areas follow from where the present frames then lie.
"""

import numpy as np

KEYS_PER_CHUNK = 1 << 17  # they stay in the processor's cache


def rank_areas(scores: np.ndarray, truth: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """float64 [2, R, P, C] of float32 `scores` [R, N, C] against `truth` [N, C]: AUROC, then average precision.

    int64 `parts` [N] numbers each frame's fold or video, from 0. An area is NaN where it is undefined, and in a
    column with a score that is not finite.
    """
    replicates, frames, classes = scores.shape
    sizes, columns = np.bincount(parts), replicates * classes
    at_once, present, high = max(1, KEYS_PER_CHUNK // frames), np.ascontiguousarray(truth.T), parts << 33
    areas = np.empty((2, columns, len(sizes)))
    for start in range(0, columns, at_once):
        replicate, column = np.divmod(np.arange(start, min(start + at_once, columns)), classes)
        values = np.stack([scores[r, :, c] for r, c in zip(replicate, column, strict=True)])
        bits = (values + np.float32(0)).view(np.int32)  # -0.0 becomes 0.0
        keys = (bits ^ (~bits >> 31 & 0x7FFFFFFF)).view(np.uint32).astype(np.int64)
        keys <<= 1
        keys += present[column]
        keys += high
        keys[1:] += np.arange(1, len(keys))[:, None] * len(sizes) << 33
        keys.sort()
        found = _of_sorted(keys.ravel(), np.tile(sizes, len(keys))).reshape(2, len(keys), -1)
        found[:, ~np.isfinite(values).all(1)] = np.nan
        areas[:, start : start + at_once] = found
    return areas.reshape(2, replicates, classes, -1).swapaxes(2, 3)


def _of_sorted(keys: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`[2, parts]`. Present frames with one score form a run, which follows the absent frames with that score."""
    places, starts = np.flatnonzero((keys.astype(np.uint8) & 1).view(bool)), sizes.cumsum() - sizes
    own, firsts = keys[places], np.searchsorted(places, starts)
    positives, found = np.diff(firsts, append=len(places)), np.arange(1, len(places) + 1)

    def in_parts(values: np.ndarray) -> np.ndarray:
        sums = np.zeros(len(sizes), values.dtype)
        sums[positives > 0] = np.add.reduceat(values, firsts[positives > 0])
        return sums

    twice_lost = 2 * (places + 1 - found)  # the absent frames before it, also those of earlier parts
    heads = np.flatnonzero(own - keys[places - 1] == 1)  # of the runs that tie with absent frames
    ties = places[heads] - np.searchsorted(keys, own[heads] - 1)
    twice_lost[heads] -= ties * (np.searchsorted(own, own[heads], "right") - heads)
    inner = np.flatnonzero(own[1:] == own[:-1])  # a run has one precision, that at its end
    found[inner] = np.searchsorted(own, own[inner], "right")
    places[inner] = places[found[inner] - 1]
    precision = (found - firsts.repeat(positives)) / (places - (starts - 1).repeat(positives))
    twice_pairs = 2 * positives * (sizes - positives)
    twice_won = twice_pairs - in_parts(twice_lost) + 2 * positives * (starts - firsts)
    with np.errstate(invalid="ignore"):
        return np.stack([twice_won / twice_pairs, in_parts(precision) / positives])
