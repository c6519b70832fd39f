"""The stored test scores of an untrained model. Their rows go by the frames' names, so no table's order counts."""

import numpy as np
import torch

from endoshot.engine.run.folder import Run
from endoshot.engine.run.tensor_files import read_tensors, write_tensors
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.tables.frames import Frames


def write_baseline(run: Run, variant: str, frames: Frames, scores: np.ndarray) -> None:
    write_tensors(run.baseline_path(variant), {"scores": torch.from_numpy(scores[frames.by_name()])}, {})


def read_baseline(run: Run, variant: str, frames: Frames) -> np.ndarray:
    """In the order of `frames`, which are the run's test frames."""
    path = run.baseline_path(variant)
    scores = read_tensors(path)[0]["scores"].numpy()
    if scores.shape != frames.labels.shape:
        raise InputError(f"{path} is of other frames")
    return scores[np.argsort(frames.by_name())]
