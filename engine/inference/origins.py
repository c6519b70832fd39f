"""What a model is made from: a run's replicates, those of all its folds, or a pretrained model as it is."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from endoshot.engine.inference.added_classes import kept_classes
from endoshot.engine.inference.load import (
    Threshold,
    Trained,
    choose_replicates,
    load_thresholds,
    load_trained,
    trained_design,
)
from endoshot.engine.model.design import Design, design_of
from endoshot.engine.run.folder import RECORD, Run, VariantRecord, open_run
from endoshot.engine.run.pooling import open_parts
from endoshot.engine.run.validation import choose_variant
from endoshot.engine.settings import AUTO, Settings
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.log import log
from endoshot.loaders.media.crop import WHOLE, parse_crop
from endoshot.loaders.pretrained import NPY, Pretrained
from endoshot.loaders.pretrained.model import describe
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.text.vector_files import is_vector_file
from endoshot.loaders.vectors import class_vectors, identical_classes, name_as_words


class Part(NamedTuple):
    """A run that has weights, with the variant and the replicates that are used."""

    run: Run
    variant: str
    numbers: list[int]

    @property
    def record(self) -> VariantRecord:
        return self.run.record.variants[self.variant]


class FromRun:
    """`encoder`, `backbone` and `head` stand in for the run's."""

    def __init__(
        self,
        folder: Path,
        variant: str | None,
        replicate: int | None,
        encoder: str | None,
        backbone: str | None,
        head: object,
    ) -> None:
        run, self._replicate, self._encoder = open_run(folder), replicate, encoder
        is_folds = run.record.parts is not None and run.record.parts.kind == "folds"
        self.name, self.variant = str(folder), (is_folds and variant) or choose_variant(run, variant)
        chosen = [
            (one, choose_variant(one, self.variant))
            for one in (open_parts(run).values() if is_folds else [run])
        ]
        self.parts = [Part(one, own, choose_replicates(one, own, replicate)) for one, own in chosen]
        self.record, self.configuration = self.parts[0].record, self.parts[0].run.record.configuration
        self.own, self.crop = self.record.classes, parse_crop(run.record.crop)
        self.context = self.record.settings.context
        kind = attrgetter("backbone", "finetune", "head", "image_size", "encoder", "context")
        if len({kind(part.record.settings) for part in self.parts}) > 1:
            raise InputError(
                f"{folder}: in its folds, {self.variant} was won by different kinds of model, which have no common "
                f"mean. Give --variant one of {listed(dict.fromkeys(own for _, own in chosen))}."
            )
        self.design = trained_design(self.record, backbone, head)
        model = self.record.pretrained
        self.feature_file = model if model and model.library == NPY else None

    def trained(self, classes: Classes) -> list[Trained]:
        """Fold by fold."""
        if self.record.settings.embedding == "phrases" and not is_vector_file(
            self._encoder or self.record.settings.encoder
        ):
            classes = _with_sentences(classes, set(kept_classes(self.record, classes)))
        return [
            one
            for run, variant, _ in self.parts
            for one in load_trained(run, variant, self._replicate, classes, self._encoder, self.design)
        ]

    def thresholds(self, classes: Classes) -> list[Threshold]:
        """The mean of the folds' own, as each one's validation frames are the others' training frames."""
        each = [load_thresholds(run, variant, self._replicate, classes) for run, variant, _ in self.parts]
        weights = [len(part.numbers) for part in self.parts]

        def pooled(own: tuple[Threshold, ...]) -> Threshold:
            doubts = [
                f"{one.doubt} in {part.run.folder.name}" if len(own) > 1 else one.doubt
                for part, one in zip(self.parts, own, strict=True)
                if one.doubt
            ]
            mean = float(np.average([one.value for one in own], weights=weights))
            return Threshold(mean, "validation", "; ".join(doubts) or None)

        return list(map(pooled, zip(*each, strict=True)))


@dataclass
class Untrained:
    """A model with two towers. Its scores are those of `--head none --normalize raw`."""

    name: str

    def __post_init__(self) -> None:
        self.variant, self.own, self.crop = "untrained", Classes((), (), ()), WHOLE
        self.parts: list[Part] = []
        self.feature_file, self.context = None, "none"
        self.configuration: dict[str, Any] = dict.fromkeys(
            ("device", "backend", "precision", "decoder"), AUTO
        )

    @cached_property
    def _model(self) -> Pretrained:
        start = f"{self.name} is not a run folder, as it has no {RECORD}. As a pretrained model"
        try:
            model = describe(self.name, None)
        except InputError as error:
            raise InputError(f"{start}: {re.sub('^--backbone .*?: ', '', str(error))}") from None
        if not model.has_text:
            raise InputError(f"{start}, it has no text tower, so it needs `endoshot train` first.")
        return model

    @cached_property
    def record(self) -> VariantRecord:
        name, size = self._model.name, self._model.size
        settings = Settings(backbone=name, phrase_encoder=name, image_size=size, head="none", normalize="raw")
        return VariantRecord(settings, self.own, 1, {}, {}, [], None, self._model)

    @cached_property
    def design(self) -> Design:
        return design_of(self.record.settings, self._model)

    def trained(self, classes: Classes) -> list[Trained]:
        model, phrases = self._model, _with_sentences(classes, set()).phrases
        try:
            vectors = class_vectors(classes.names, phrases, "phrases", model)
        except InputError as error:
            raise InputError(str(error).removeprefix("--backbone ")) from None
        if twins := identical_classes(classes.names, vectors):
            raise InputError(
                f"{self.name} cannot tell these classes apart: {twins}. Give each a sentence of its own."
            )
        return [Trained(torch.zeros(0), torch.zeros(0), vectors)]

    def thresholds(self, classes: Classes) -> list[Threshold]:
        raise InputError(f"{self.name} has no validation frames, so no thresholds can be chosen.")


def require_frames(origin: FromRun | Untrained) -> None:
    if origin.feature_file:
        raise InputError(
            f"{origin.name} was trained on a file of features, and has no model to look at frames with"
        )


def _with_sentences(classes: Classes, kept: set[int]) -> Classes:
    """A class that needs a sentence and has none is read by its name."""
    silent = {c: classes.names[c] for c, phrase in enumerate(classes.phrases) if not phrase and c not in kept}
    if silent:
        log.info(f"Reading only the names of {listed(silent.values())}. A column `phrase` can describe them.")
    phrases = (
        name_as_words(silent[c]) if c in silent else phrase for c, phrase in enumerate(classes.phrases)
    )
    return replace(classes, phrases=tuple(phrases))
