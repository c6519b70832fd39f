"""Features that another program computed: a .npy file with a row for each frame."""

import os
import tempfile
from pathlib import Path

import numpy as np

from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import cache_dir, naming_full_disk
from endoshot.loaders.pretrained import NPY, Pretrained
from endoshot.loaders.pretrained.locate import content_digest
from endoshot.loaders.store import check_space
from endoshot.loaders.text.vector_files import MAX_WIDTH, map_array

SCAN_VALUES = 1 << 22


def map_features(path: Path | str) -> np.ndarray:
    """Mapped read-only, so it may be larger than the machine's memory."""
    features = map_array(Path(os.path.expanduser(path)))
    if features.dtype not in (np.float16, np.float32, np.float64):
        raise InputError(f"{path}: holds {features.dtype}; save the features as float32, float16 or float64")
    if features.ndim != 2 or not features.size:
        raise InputError(f"{path}: has shape {features.shape}, but needs one row of features for each frame")
    if features.shape[1] > MAX_WIDTH:
        raise InputError(f"{path}: {features.shape[1]:,} features are over the limit of {MAX_WIDTH:,}")
    return features


def describe_features(name: str) -> Pretrained:
    path = Path(os.path.expanduser(name)).absolute()
    width = map_features(path).shape[1]
    return Pretrained(str(path), NPY, content_digest([path]), width)


def copy_features(model: Pretrained) -> np.ndarray:
    """A map of a copy that only this process can reach, as a map of the file itself would follow a rewrite.

    The copy lies on the cache's disk, has no name, and goes with the map.
    """
    path, folder = Path(model.name), cache_dir("features")
    given = map_features(path)
    check_space(folder, given.nbytes, f"copy of {path.name}")
    with naming_full_disk(folder), tempfile.TemporaryFile(dir=folder) as copy:
        for start in range(0, len(given), step := max(1, SCAN_VALUES // model.width)):
            copy.write(given[start : start + step].tobytes())
        copy.flush()
        if content_digest([path]) != model.revision:
            raise InputError(f"--backbone {path}: it changed while the run was starting; repeat the command")
        return np.memmap(copy, given.dtype, "r", shape=given.shape)


def rows_not_finite(features: np.ndarray) -> list[int]:
    """As float32, in which they are used."""
    step, found = max(1, SCAN_VALUES // features.shape[1]), []
    for start in range(0, len(features), step):
        with np.errstate(over="ignore"):
            finite = np.isfinite(features[start : start + step].astype(np.float32, copy=False)).all(1)
        found += (start + np.flatnonzero(~finite)).tolist()
    return found
