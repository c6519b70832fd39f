"""The scores of a model with two towers before any training, which the report sets beside the trained ones."""

import functools
from collections.abc import Sequence

import numpy as np

from endoshot.engine.model.moments import unit
from endoshot.engine.plan.inputs import Inputs
from endoshot.engine.run.baseline import write_baseline
from endoshot.engine.run.folder import Run
from endoshot.loaders.common.errors import InputError
from endoshot.loaders.common.log import log
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.vectors import class_vectors, fit_normalization, name_as_words

ROWS_AT_ONCE = 1 << 14


def keep_baselines(runs: Sequence[Run], inputs: Inputs) -> None:
    """What `--head none` gives on each run's test frames. The caller holds the lock."""
    wanted = [
        (run, name, model, phrases, normalize)
        for run in runs
        for (model, phrases, normalize, _), name in run.baselines().items()
        if model and model in inputs.features
    ]
    known = zip(inputs.frames.paths, inputs.frames.numbers, strict=True)
    row_of = {frame: row for row, frame in enumerate(known)} if wanted else {}
    text_of = functools.cache(baseline_text)  # so that all parts share one warning
    for run, name, model, phrases, normalize in wanted:
        if (text := text_of(run.classes(name).names, phrases, model, normalize)) is None:
            continue
        frames = run.test_frames()
        rows = [row_of[frame] for frame in zip(frames.paths, frames.numbers, strict=True)]
        chunks = (
            inputs.features[model][rows[i : i + ROWS_AT_ONCE]] for i in range(0, len(rows), ROWS_AT_ONCE)
        )
        write_baseline(run, name, frames, np.concatenate([baseline_scores(one, text) for one in chunks]))


def baseline_text(
    names: Sequence[str], phrases: Sequence[str], model: Pretrained, normalize: str
) -> np.ndarray | None:
    """The class vectors of `--head none`. A failure here must not cost the results of the trained model."""
    embedding = "phrases" if any(phrases) else "labels"
    texts = [text or name_as_words(name) for name, text in zip(names, phrases, strict=True)]
    try:
        vectors = class_vectors(names, texts, embedding, model)
    except InputError as error:
        log.warning(f"The report gets no row for the untrained model: {error}")
        return None
    return unit(fit_normalization(vectors, normalize).apply(vectors))


def baseline_scores(features: np.ndarray, text: np.ndarray) -> np.ndarray:
    return np.asarray(unit(features) @ text.T, np.float32)
