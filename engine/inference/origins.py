"""What a model is made from: a run's replicates, those of all its folds, or a pretrained model as it is."""

import re
from collections.abc import Container
from dataclasses import replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch

from endoshot.engine.inference.classes import rows_by_key
from endoshot.engine.inference.replicates import Replicates, Threshold, Trained, choose_replicates
from endoshot.engine.model.criteria import RANKING
from endoshot.engine.model.design import Design, backbone_of, design_of
from endoshot.engine.model.user_code import find_head
from endoshot.engine.run.folder import RECORD, VariantRecord, open_run
from endoshot.engine.run.pooling import open_parts
from endoshot.engine.run.validation import choose_variant
from endoshot.engine.settings import AUTO, Settings
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.log import log
from endoshot.loaders.media.crop import WHOLE, parse_crop
from endoshot.loaders.pretrained import NPY, Pretrained
from endoshot.loaders.pretrained.model import describe
from endoshot.loaders.tables.classes import Classes, class_key
from endoshot.loaders.text.vector_files import is_vector_file
from endoshot.loaders.user_code.source_digest import is_comparable, same_source
from endoshot.loaders.vectors import class_vectors, identical_classes, name_as_words

KIND = attrgetter("backbone", "finetune", "head", "image_size", "encoder", "context")
"""The settings in which the folds of one model must agree."""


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
        self.run = run = open_run(folder.absolute())
        self.name, self._encoder = str(folder), encoder
        if run.record.parts and run.record.parts.kind == "folds":
            # A sweep's name stands for each fold's own winner.
            self.variant, runs = variant or choose_variant(run, None), list(open_parts(run).values())
        else:
            self.variant, runs = choose_variant(run, variant), [run]
        self.parts = [choose_replicates(one, self.variant, replicate) for one in runs]
        if len({KIND(part.record.settings) for part in self.parts}) > 1:
            raise InputError(
                f"{folder}: in its folds, {self.variant} was won by different kinds of model, which have no common "
                f"mean. Give --variant one of {listed(dict.fromkeys(part.variant for part in self.parts))}."
            )
        self.record, self.configuration = self.parts[0].record, runs[0].record.configuration
        self.crop, self.context = parse_crop(run.record.crop), self.record.settings.context
        # Where the folds' winners have different sentences, none is named, and so each keeps its own.
        by_class = zip(*(part.record.classes.phrases for part in self.parts), strict=True)
        phrases = tuple(each[0] if len(set(each)) == 1 else "" for each in by_class)
        self.own = replace(self.record.classes, phrases=phrases)
        self.design = _trained_design(self.record, backbone, head)
        model = self.record.pretrained
        self.feature_file = model if model and model.library == NPY else None

    def trained(self, classes: Classes, table: Classes) -> list[Trained]:
        """Fold by fold. Those of `classes` that the run lacks are in `table`."""
        reads_sentences = any(part.record.settings.embedding == "phrases" for part in self.parts)
        if reads_sentences and not is_vector_file(self._encoder or self.record.settings.encoder):
            table = _with_sentences(table, rows_by_key(classes).keys() - rows_by_key(self.own).keys())
        return [one for part in self.parts for one in part.load(classes, table, self._encoder, self.design)]

    def thresholds(self, classes: Classes) -> list[Threshold]:
        """The mean of the folds' own, as each one's validation frames are the others' training frames."""
        weights, pooled = [len(part.numbers) for part in self.parts], []
        for each in zip(*(part.thresholds(classes) for part in self.parts), strict=True):
            doubts = [
                f"{one.doubt} in {part.run.folder.name}" if len(each) > 1 else one.doubt
                for part, one in zip(self.parts, each, strict=True)
                if one.doubt
            ]
            mean = float(np.average([one.value for one in each], weights=weights))
            pooled.append(Threshold(mean, "validation", "; ".join(doubts) or None))
        return pooled


class Untrained:
    """A model with two towers, loaded when first needed. Its scores are those of `--head none --normalize raw`."""

    variant, context, crop = "untrained", "none", WHOLE
    own, feature_file, run = Classes((), (), ()), None, None

    def __init__(self, name: str) -> None:
        self.name, self.parts = name, list[Replicates]()
        self.configuration = dict.fromkeys(("device", "backend", "precision", "decoder"), AUTO)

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

    def trained(self, classes: Classes, table: Classes) -> list[Trained]:
        model, phrases = self._model, _with_sentences(classes, rows_by_key(classes)).phrases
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


Origin = FromRun | Untrained


def require_frames(origin: Origin) -> None:
    if origin.feature_file:
        raise InputError(
            f"{origin.name} was trained on a file of features, and has no model to look at frames with"
        )


def _trained_design(record: VariantRecord, backbone: str | None, head: object) -> Design:
    """The backbone and head that a variant was trained with. The arguments stand in for them where they have moved."""
    settings, model = record.settings, record.pretrained
    if backbone and model is None:
        raise InputError(
            f"--backbone is for a pretrained model that has moved, and the run has {settings.backbone}"
        )
    if model and backbone:
        model = replace(model, name=backbone)
    found = find_head(replace(settings, head=head or settings.head).head)
    began = record.sources.get("head")
    if not (same_source(began, found.digest) if began and found.digest else found.name == settings.head):
        raise InputError(
            f"--head {found.name}: its source is not that of {settings.head} when the run was trained"
        )
    if began and not is_comparable(began):
        log.warning(
            f"Taking --head {found.name} as unchanged: this run is too old to have a digest of its files"
        )
    return Design(backbone_of(settings, model), found, RANKING)  # scoring calls no loss


def _with_sentences(classes: Classes, keys: Container[str]) -> Classes:
    """A class that is one of the `keys` and has no sentence is read by its name."""
    names = enumerate(classes.names)
    silent = {c: name for c, name in names if class_key(name) in keys and not classes.phrases[c]}
    if silent:
        log.info(f"Reading only the names of {listed(silent.values())}. A column `phrase` can describe them.")
    phrases = (name_as_words(silent[c]) if c in silent else text for c, text in enumerate(classes.phrases))
    return replace(classes, phrases=tuple(phrases))
