"""A job is one replicate of one variant, with all that training it needs apart from the pixels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from endoshot.engine.protocol import Selection
from endoshot.engine.sampling import text_order
from endoshot.engine.settings import Settings
from endoshot.engine.weights import Tensors
from endoshot.loaders.classes import Classes
from endoshot.loaders.vectors import Normalization, fit_normalization


class Shape(NamedTuple):
    """What a lane's buffers and graphs depend on. Jobs of one shape pass through the same lanes."""

    layers: tuple[int, ...]
    batch: int
    size: int
    width: int
    classes: int
    seen: int
    texts: int
    steps: int
    epochs: int
    scored: int


@dataclass(frozen=True, eq=False)
class Variant:
    """`vectors` are as the encoder gave them; `selection` holds rows of the frame store."""

    name: str
    settings: Settings
    classes: Classes
    vectors: np.ndarray
    selection: Selection
    init: Tensors | None = None

    def columns(self, *groups: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self.classes.groups, groups))

    @property
    def texts(self) -> np.ndarray:
        """The classes whose text may enter training, the seen ones first."""
        unseen = ("s1",) if self.settings.no_s2_text else ("s1", "s2")
        return np.concatenate([self.columns("seen"), self.columns(*unseen)])

    @property
    def shape(self) -> Shape:
        settings, selection = self.settings, self.selection
        return Shape(
            layers=settings.layers,
            batch=settings.batch_size,
            size=settings.image_size,
            width=self.vectors.shape[1],
            classes=len(self.vectors),
            seen=len(self.columns("seen")),
            texts=len(self.texts),
            steps=len(selection.train) // settings.batch_size,
            epochs=settings.epochs,
            scored=max(len(selection.val), len(selection.test)),
        )


class Job(NamedTuple):
    variant: Variant
    replicate: int

    def __str__(self) -> str:
        return f"{self.variant.name}/{self.replicate:02d}"

    def class_vectors(self) -> tuple[np.ndarray, Normalization]:
        """The normalised vectors that this replicate sees, and the normalisation."""
        settings, vectors, texts = self.variant.settings, self.variant.vectors, np.sort(self.variant.texts)
        if settings.shuffle_text:
            withheld = np.setdiff1d(np.arange(len(vectors)), texts)
            vectors = vectors[text_order([texts, withheld], settings.seed, self.replicate)]
        normalization = fit_normalization(vectors[texts], settings.normalize)
        return normalization.apply(vectors), normalization
