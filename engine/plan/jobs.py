"""A job is one replicate of one variant, with all that training it needs apart from the pixels."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from endoshot.engine.backbones.base import Backbone, Tensors
from endoshot.engine.metrics.decisions import StandIns
from endoshot.engine.model.context import Context, in_context
from endoshot.engine.model.criteria import Criterion
from endoshot.engine.model.design import Design
from endoshot.engine.model.heads import Head, Widths
from endoshot.engine.model.weights import flat_layouts
from endoshot.engine.plan.protocol import Selection
from endoshot.engine.plan.sampling import text_order
from endoshot.engine.settings import Settings
from endoshot.kernels.layout import Layout
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.vectors import Normalization, fit_normalization


class LaneShape(NamedTuple):
    """What a lane's buffers and graphs depend on. Jobs of one shape pass through the same lanes."""

    backbone: Backbone
    batch: int
    size: int
    width: int
    classes: int
    seen: int
    training_classes: int
    """Those whose text may enter training."""
    steps: int
    epochs: int
    scored: int
    head: Head
    loss: Criterion

    @property
    def design(self) -> Design:
        return Design(self.backbone, self.head, self.loss)

    @property
    def widths(self) -> Widths:
        return Widths(self.backbone.width, self.width)

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return flat_layouts(self.backbone, self.width, self.head)


class Solution(NamedTuple):
    """What a replicate's lane starts from."""

    rows: np.ndarray
    """For each class, what the head scores with."""
    tensors: Tensors


@dataclass(frozen=True, eq=False)
class Variant:
    """`vectors` are as the encoder gave them; `selection` holds rows of the frame store."""

    name: str
    settings: Settings
    classes: Classes
    vectors: np.ndarray
    selection: Selection
    design: Design
    init: Tensors | None = None
    fitted: Tensors | None = None
    """What its head takes from the training frames before the first step."""
    probes: dict[str, list[float]] = field(default_factory=dict)
    """Those of its design."""
    part: str = ""
    """The folder of its fold or rotation."""
    least_scored: int = 0
    """Room that its lanes keep for the frames of other variants."""
    warnings: list[str] = field(default_factory=list)
    """About its class vectors and the content of its frames."""
    contexts: dict[str, list[tuple[np.ndarray, Context]]] = field(default_factory=dict)
    """Under `--context video`, for `val` and `test`: each video's places in that split."""
    solutions: list[Solution] = field(default_factory=list)
    """Each replicate's, if the head has a closed form."""
    stand_ins: dict[str, StandIns] = field(default_factory=dict)
    """Then also the trials of seen classes as its `unseen` ones, and as ones that are `added` by their text."""

    def in_context(self, split: str, scores: np.ndarray) -> np.ndarray:
        return in_context(self.contexts.get(split, ()), scores)

    def columns(self, *groups: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self.classes.groups, groups))

    @property
    def training_classes(self) -> np.ndarray:
        """The classes whose text may enter training, the seen ones first."""
        unseen = ("s1",) if self.settings.no_s2_text else ("s1", "s2")
        return np.concatenate([self.columns("seen"), self.columns(*unseen)])

    @property
    def shape(self) -> LaneShape:
        settings, selection, design = self.settings, self.selection, self.design
        return LaneShape(
            backbone=design.backbone,
            batch=settings.batch_size,
            size=settings.image_size,
            width=self.vectors.shape[1] + design.head.extra_width,
            classes=len(self.vectors),
            seen=len(self.columns("seen")),
            training_classes=len(self.training_classes),
            steps=max(1, len(selection.train) // settings.batch_size),  # a closed form needs no whole batch
            epochs=settings.epochs,
            scored=max(len(selection.val), len(selection.test), self.least_scored),
            head=design.head,
            loss=design.loss,
        )


class Job(NamedTuple):
    variant: Variant
    replicate: int

    def __str__(self) -> str:
        return f"{self.variant.name}/{self.replicate:02d}"

    @property
    def place(self) -> str:
        """Its folder within that of the command."""
        return f"{self.variant.part}/{self}" if self.variant.part else str(self)

    def solution(self) -> Solution:
        solved = self.variant.solutions
        return (
            solved[self.replicate] if solved else Solution(self.class_vectors()[0], self.variant.fitted or {})
        )

    def class_vectors(self) -> tuple[np.ndarray, Normalization]:
        """The normalised vectors that this replicate sees, and the normalisation."""
        settings, vectors, used = (
            self.variant.settings,
            self.variant.vectors,
            np.sort(self.variant.training_classes),
        )
        if settings.shuffle_text:
            withheld = np.setdiff1d(np.arange(len(vectors)), used)
            vectors = vectors[text_order([used, withheld], settings.seed, self.replicate)]
        normalization = fit_normalization(
            vectors[used], settings.normalize, self.variant.design.head.centres_classes
        )
        return normalization.apply(vectors), normalization
