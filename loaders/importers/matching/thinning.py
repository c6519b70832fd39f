"""Which frames of a video an import keeps."""

from collections.abc import Callable

import numpy as np

from endoshot.loaders.importers.reading import Row


def kept_frames(times: np.ndarray, every: int | None) -> np.ndarray:
    """Of frames at these `times`, one in `every`; or else the first of each second."""
    return np.arange(0, len(times), every) if every else np.unique(times.astype(int), return_index=True)[1]


def thinned(
    rows: dict[int, Row], every: int | None, second: Callable[[int], float] | None = None
) -> list[Row]:
    """Of one video's rows by frame, the first in `every` frames; or else in each `second`; or else all."""
    first: dict[int, Row] = {}
    for frame in sorted(rows):
        first.setdefault(int(second(frame)) if second and not every else frame // (every or 1), rows[frame])
    return list(first.values())
