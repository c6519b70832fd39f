"""A job is one replicate of one variant, with all that training it needs apart from the pixels."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from endoshot.engine.backbones import find_backbone
from endoshot.engine.backbones.base import Backbone, Tensors
from endoshot.engine.plan.protocol import Selection
from endoshot.engine.plan.sampling import text_order
from endoshot.engine.settings import Settings
from endoshot.loaders.classes import Classes
from endoshot.loaders.vectors import Normalization, fit_normalization


class LaneShape(NamedTuple):
    """What a lane's buffers and graphs depend on. Jobs of one shape pass through the same lanes."""

    backbone: Backbone
    batch: int
    size: int
    width: int
    classes: int
    seen: int
    texts: int
    steps: int
    epochs: int
    scored: int

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"backbone": self.backbone.name}

    @staticmethod
    def from_json(content: dict[str, Any]) -> "LaneShape":
        return LaneShape(**content)._replace(backbone=find_backbone(content["backbone"]))

    @property
    def layers(self) -> tuple[int, ...]:
        """For released programs; the engine asks `backbone`."""
        return cast(Any, self.backbone).layers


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
    def shape(self) -> LaneShape:
        settings, selection = self.settings, self.selection
        return LaneShape(
            backbone=settings.network,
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
