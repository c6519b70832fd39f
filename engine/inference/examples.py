"""`--examples`: classes that are added or sharpened by a few labelled frames, behind any backbone and head.

A class's score is mixed with a ridge regression of its label on the backbone's features. Of K examples and the model's
own score, each counts as one opinion, so the regression weighs sqrt(K) times as much.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from endoshot.engine.inference.classes import Row, column_of, table_of
from endoshot.engine.inference.origins import Origin
from endoshot.engine.inference.replicates import Threshold, Trained
from endoshot.engine.inference.scoring.scorer import Scorer
from endoshot.engine.inference.sources import Inputs, root_of
from endoshot.engine.model.design import Design
from endoshot.engine.model.heads import Head, Widths
from endoshot.engine.model.method import Heads
from endoshot.engine.model.moments import unit, weighted_moments
from endoshot.engine.run.trained_on import SAMPLE, read_trained_on
from endoshot.engine.settings import Options
from endoshot.kernels.layout import Shapes
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.log import log
from endoshot.loaders.tables.classes import MAX_CLASSES, Classes, class_key
from endoshot.loaders.tables.csv_io import open_table, parse_flag
from endoshot.loaders.tables.frames import COLUMNS, VIDEO_COLUMNS, Frames, read_frames, video_names

FOLDS = 5  # in which the examples are left out, to see how they would score as new frames
NO_NAME = re.compile(r"[,;\[]|^(none|nan|null|n/?a|0)$", re.IGNORECASE)
NO_CLASS = set(map(class_key, (*COLUMNS, *VIDEO_COLUMNS, "fold", "seconds", "")))  # among the columns
ONE, ONE_VIDEO, ALONE, NO_HIGHER = (
    "one example is too few to try a threshold",
    "its examples all come from one video, whose look may be learned in its place; add some from others",
    "every example shows it; add some frames that do not",
    "left out in turn, its examples scored no higher than the other frames",
)


@dataclass(frozen=True)
class WithExamples(Head):
    """A class's row is its vector for `own`, a direction among the features, a bias, and the weight of its score."""

    own: Head = field(kw_only=True)

    def shapes(self, widths: Widths) -> tuple[Shapes, Shapes]:
        return self.own.shapes(self._narrowed(widths))

    def for_lane(self, tensors: Heads, widths: Widths) -> Head:
        return replace(self, own=self.own.for_lane(tensors, self._narrowed(widths)))

    def scores(self, tensors: Heads, features: Tensor, vectors: Tensor) -> Tensor:
        start = vectors.shape[1] - features.shape[1] - 2
        shown = F.normalize(features, dim=1) @ vectors[:, start:-2].T + vectors[:, -2]
        return shown + vectors[:, -1] * self.own.scores(tensors, features, vectors[:, :start])

    def _narrowed(self, widths: Widths) -> Widths:
        return widths._replace(vectors=widths.vectors - widths.features - 2)


class Examples(NamedTuple):
    frames: Frames
    names: tuple[str, ...]
    """Of its labels' columns: the classes that it shows."""
    inputs: Inputs


class Fitted(NamedTuple):
    design: Design
    replicates: list[Trained]
    thresholds: dict[int, Threshold]
    """By class."""


def read_examples(path: Path, known: Sequence[str], origin: Origin, options: Options) -> Examples:
    """A label that is none of the `known` names a new class, unless it looks like a list or a word for nothing."""
    table, names = open_table(path, [*COLUMNS, *known]), {class_key(name): name for name in known}
    if table.has("labels"):
        cells = dict.fromkeys(cell for _, cell in table.cells_of("labels"))
        for label in (" ".join(label.split()) for cell in cells for label in cell.split("|")):
            if class_key(label) and not NO_NAME.search(label):
                names.setdefault(class_key(label), label)
    else:
        names = {key: name for key, name in names.items() if table.has(name)}
        others = (name for name in table.header if class_key(name) not in {*names, *NO_CLASS})
        flags = [
            one for one in others if all(parse_flag(cell) is not None for _, cell in table.cells_of(one))
        ]
        if names and flags:
            raise InputError(
                f"{path}: the model lacks {listed(flags)}. List a new class in --classes, or delete its column"
            )
        names = names or {class_key(name): name for name in flags}
    if not 0 < len(names) <= MAX_CLASSES:
        raise InputError(f"{path}: examples need a column 'labels' that names 1 to {MAX_CLASSES:,} classes")
    frames = read_frames(path, table_of(map(Row, names.values())), root_of(options), with_splits=False)
    frames = frames.take(frames.by_name())  # so that their order decides no fold
    if not (shown := np.asarray(frames.labels.any(0))).any():
        raise InputError(f"{path}: no example has a label")
    # A seen class that merely shares the examples' frames keeps what many more frames have given it.
    groups = dict(zip(map(class_key, origin.own.names), origin.own.groups, strict=True))
    seen = shown & [groups.get(key) == "seen" for key in names]
    if seen.any() and (shown & ~seen).any():
        log.info(f"The examples leave the seen classes as they are: {listed(compress(names.values(), seen))}")
        shown &= ~seen
    inputs = Inputs(replace(options, skip_unreadable=False), origin.crop).add_table(frames).checked()
    kept = tuple(compress(names.values(), shown))
    return Examples(replace(frames, labels=frames.labels[:, shown]), kept, inputs)


def fit_examples(
    examples: Examples, names: Sequence[str], table: Classes, origin: Origin, models: Sequence[Trained]
) -> Fitted:
    """`names` are those of `table`, of the other classes of `models`, and of those that only the examples describe."""
    head, described = origin.design.head, len(models[0].vectors)
    design = origin.design._replace(head=WithExamples(head.name, digest=head.digest, own=head))
    columns = [column_of(name, names) for name in examples.names]
    if alone := names[described:]:
        log.info(f"Adding, from the examples alone: {listed(alone)}")
    sample, sample_labels = _sample(origin, examples.names)
    own, features = _scores_and_features(origin, design, models, examples.inputs, sample)
    count, labels = len(examples.frames), np.vstack([examples.frames.labels, sample_labels])
    log.info(f"Fitting {listed(examples.names)} to {count:,} example(s) and {len(sample)} training frames")

    # A class without a text starts as a constant, at the level of the table's classes and with their spread.
    others = own[:, : len(table.names)]
    has_text, shots = np.array(columns) < described, labels[:count].sum(0)
    base = np.where(has_text, own.take(columns, 1, mode="clip"), others.mean())
    spread = np.where(has_text, base.std(0), others.std(0).mean())
    weight = np.where(labels.all(0), 1, 1 / np.sqrt(1 + shots))  # so that the sum keeps that spread
    solved = [_regressions(one, labels, spread * weight * np.sqrt(shots)) for one in features]
    level = (1 - weight) * base.mean(0)
    held_out = weight * base + level + np.mean([scores for _, scores in solved], 0)
    replicates = []
    for number, model in enumerate(models):
        rows = _unchanged(len(names), design.backbone.width)
        rows[columns] = np.column_stack([solved[number % len(solved)][0], weight * has_text])
        rows[columns, -2] += np.where(has_text, level, others.mean())
        replicates.append(_widened(model, rows))
    videos = video_names(examples.frames)
    found = {c: _threshold(held_out[:, j], labels[:, j], videos) for j, c in enumerate(columns)}
    return Fitted(design, replicates, {c: one for c, one in found.items() if one})


def _scores_and_features(
    origin: Origin, design: Design, models: Sequence[Trained], inputs: Inputs, sample: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of the examples and then the sample: their mean scores, and their features under each backbone there is.

    A lane gives only scores. So each feature is asked for as a further class, whose direction is its unit vector.
    """
    width, classes = design.backbone.width, len(models[0].vectors)
    rows = np.vstack([_unchanged(classes, width), np.eye(width, width + 2)])
    scorer = Scorer(origin, design, [_widened(model, rows) for model in models], inputs.options)
    count, backbones = len(inputs.sources), 1 if design.backbone.frozen else len(models)
    own = np.zeros((count + len(sample), classes))
    features = np.zeros((backbones, len(own), width), np.float32)

    def keep(frames: Sequence[int], scores: np.ndarray) -> None:
        own[frames], features[:, frames] = scores[..., :classes].mean(0), scores[:backbones, :, classes:]

    for chunk in scorer(inputs):
        keep(chunk.rows, chunk.scores)
    if len(sample):
        keep(range(count, len(own)), scorer.of_features(sample))
    return own, features


def _unchanged(classes: int, width: int) -> np.ndarray:
    """What follows the vectors of classes that keep their own scores."""
    rows = np.zeros((classes, width + 2))
    rows[:, -1] = 1
    return rows


def _widened(model: Trained, rows: np.ndarray) -> Trained:
    """Classes beyond its own borrow the last one's vector, to which their rows give no weight."""
    vectors = model.vectors.take(range(len(rows)), 0, mode="clip")
    return model._replace(vectors=np.hstack([vectors, rows], dtype=np.float32))


def _sample(origin: Origin, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The features that a run has kept of its training frames, and whether those show these classes."""
    features, labels = [np.empty((0, origin.design.backbone.width))], [np.empty((0, len(names)), bool)]
    for part in origin.parts:
        if (kept := read_trained_on(part.run, part.variant)) and len(kept.features):
            own = np.array(list(map(class_key, part.record.classes.names)))
            features.append(kept.features)
            labels.append(kept.labels @ (own[:, None] == list(map(class_key, names))))
    step = max(1, -(-sum(map(len, labels)) // SAMPLE))
    return np.vstack(features)[::step], np.vstack(labels)[::step]


def _regressions(
    features: np.ndarray, labels: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each class's direction and bias, with scores of this spread; and each frame's score from a fit without it.

    A class that every frame shows has nothing to be told from, and gets the cosine to its examples' mean.
    """
    # Frames with like labels go to different folds, the rarest class's above all. The classes' order has no say.
    by_rarity = sorted(labels.T, key=lambda shown: (-shown.sum(), shown.tobytes()))
    folds = np.argsort(np.lexsort(by_rarity)) % FOLDS
    fitted_on = [folds >= 0, *(folds != fold for fold in np.unique(folds) if len(labels) > 1)]
    solved = weighted_moments(features, labels, map(np.flatnonzero, fitted_on), torch.device("cpu"))
    alone, rows, held_out = labels.all(0), [], np.zeros(labels.shape)
    for used, moments in zip(fitted_on, solved, strict=True):
        varies = labels[used].any(0) & ~labels[used].all(0)
        rows.append(own := moments.rows(moments.whitened(moments.cross)) * (spread * varies)[:, None])
        own[alone] = [*unit(moments.mean), -1]
        held_out[~used] = features[~used] @ own[:, :-1].T + own[:, -1]
    return rows[0], held_out


def _threshold(scores: np.ndarray, shown: np.ndarray, videos: Sequence[str]) -> Threshold | None:
    """Halfway between the examples that show the class and the frames that do not. Examples, of `videos`, come first.

    Another site's frames differ from the training frames in any case, so of both kinds of frame the higher counts.
    """
    count = len(videos)
    own, sources = scores[:count][shown[:count]], set(compress(videos, shown))
    if shown.all():
        return Threshold(float(own.min()), "examples", ALONE) if count > 1 else None
    kinds = zip(np.split(scores, [count]), np.split(~shown, [count]), strict=True)
    others = max(values[absent].mean() for values, absent in kinds if absent.any())
    doubt = ONE if len(own) == 1 else NO_HIGHER if own.mean() <= others else None
    if not doubt and len(sources) == 1 and all(sources):
        doubt = ONE_VIDEO
    return Threshold(float(own.mean() + others) / 2, "examples", doubt)
