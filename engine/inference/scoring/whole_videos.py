"""`--context video` for new frames. Scores and features wait on disk until their videos are whole."""

import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from endoshot.engine.inference.scoring.scorer import Chunk
from endoshot.engine.inference.sources import Inputs
from endoshot.engine.model.context import Context

ROWS = 4096  # of a chunk that is passed on


def in_context(chunks: Iterable[Chunk], inputs: Inputs) -> Iterator[Chunk]:
    """The same frames, with the scores that a run gives its test videos."""
    count, scored = len(inputs.sources), list[int]()
    features: np.ndarray | None = None
    for chunk in chunks:
        if not scored:
            scores = _on_disk(len(chunk.scores), count, chunk.scores.shape[2])
            features = None if chunk.features is None else _on_disk(count, chunk.features.shape[1])
        scored += chunk.rows
        scores[:, chunk.rows] = chunk.scores
        if features is not None:
            features[chunk.rows] = chunk.features
    for rows, seconds in inputs.recordings(scored := sorted(scored)):
        own = slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows  # a slice is not copied
        context = Context(seconds, None if features is None else features[own])
        for replicate in scores:
            replicate[own] = context(replicate[own])
    for start in range(0, len(scored), ROWS):
        some = scored[start : start + ROWS]
        yield Chunk(some, scores[:, some].astype(np.float64), None if features is None else features[some])


def _on_disk(*shape: int) -> np.ndarray:
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=shape)
