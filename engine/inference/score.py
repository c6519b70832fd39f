"""The same metrics for any model's scores."""

from pathlib import Path

import numpy as np
import torch

from endoshot.engine.metrics import ALL_GROUPS, METRICS, evaluate
from endoshot.engine.notices import notify
from endoshot.loaders.classes import read_classes
from endoshot.loaders.frames import read_frames
from endoshot.loaders.scores import match_frames, read_scores


def score(
    scores: Path | str, frames: Path | str, classes: Path | str, root: Path | str | None = None
) -> dict[tuple[str, str], float]:
    """Every metric by (group, metric) over the frames that `scores` lists; NaN where undefined."""
    listed = read_classes(Path(classes))
    table = read_frames(Path(frames), listed, None if root is None else Path(root))
    given = read_scores(Path(scores), listed)
    truth = table.labels[match_frames(given, table)]
    if undefined := [
        name for name, column in zip(listed.names, truth.T, strict=True) if column.all() or not column.any()
    ]:
        notify(f"AUROC leaves out, as shown in none or all of the frames: {', '.join(undefined)}")
    ordered = torch.from_numpy(in_order(given.values))
    values = evaluate(ordered[None], torch.from_numpy(truth).to(torch.uint8), listed.groups)[0]
    return {(g, m): float(values[i, j]) for i, g in enumerate(ALL_GROUPS) for j, m in enumerate(METRICS)}


def in_order(values: np.ndarray) -> np.ndarray:
    """fp32 numbers with the same order and the same ties, which is all that the metrics see.

    Rounding would not do: probabilities near 1 that differ in float64 become equal in fp32.
    """
    ranks = np.unique(values, return_inverse=True)[1].reshape(values.shape)
    smallest_normal = 1 << 23  # positive floats are ordered as their bits are
    return (ranks + smallest_normal).astype(np.int32).view(np.float32)
