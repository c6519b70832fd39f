"""The scores of a model with two towers before any training, which the report sets beside the trained ones."""

from collections.abc import Sequence

import numpy as np

from endoshot.engine.plan.inputs import Inputs
from endoshot.engine.run.folder import Run
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.files import whole_file
from endoshot.loaders.common.log import log
from endoshot.loaders.vectors import class_vectors, fit_normalization

ROWS_AT_ONCE = 1 << 14


def keep_baselines(runs: Sequence[Run], inputs: Inputs) -> None:
    """What `--head none` gives on each run's test frames. The caller holds the lock."""
    wanted = [
        (run, name, model)
        for run in runs
        for model, name in run.baselines().items()
        if model in inputs.features and not run.baseline_path(name).exists()
    ]
    known = zip(inputs.frames.paths, inputs.frames.numbers, strict=True)
    row_of = {frame: row for row, frame in enumerate(known)} if wanted else {}
    for run, name, model in wanted:
        classes, frames = run.classes(name), run.test_frames()
        embedding = "phrases" if all(classes.phrases) else "labels"
        try:
            vectors = class_vectors(classes.names, classes.phrases, embedding, model)
        except InputError as error:
            log.warning(f"The report gets no row for the untrained model: {error}")
            return
        text = _unit(fit_normalization(vectors, "zscore").apply(vectors))
        rows = [row_of[frame] for frame in zip(frames.paths, frames.numbers, strict=True)]
        chunks = (
            inputs.features[model][rows[i : i + ROWS_AT_ONCE]] for i in range(0, len(rows), ROWS_AT_ONCE)
        )
        with whole_file(run.baseline_path(name)) as partial:
            np.save(partial, np.concatenate([_unit(one) @ text.T for one in chunks]).astype(np.float32))


def _unit(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12))
