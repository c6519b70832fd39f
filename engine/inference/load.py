"""A run's finished replicates, loaded for use with its own classes or with others."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from endoshot.engine.model.design import Design, backbone_of
from endoshot.engine.model.heads import find_head
from endoshot.engine.model.weights import flat_layouts
from endoshot.engine.notices import notify
from endoshot.engine.plan.inputs import encoder_of
from endoshot.engine.run.folder import Run, VariantRecord
from endoshot.engine.run.tensor_files import read_tensors
from endoshot.engine.run.validation import thresholds_of
from endoshot.loaders.classes import Classes, class_key
from endoshot.loaders.errors import InputError
from endoshot.loaders.pretrained import Pretrained
from endoshot.loaders.vectors import Normalization, class_vectors


class Trained(NamedTuple):
    """Flat buffers as a lane holds them, and the normalised vectors of the classes asked for."""

    parameters: Tensor
    statistics: Tensor
    vectors: np.ndarray


def choose_replicates(run: Run, variant: str, replicate: int | None) -> list[int]:
    if run.record.parts:
        raise InputError(
            f"{run.folder} pools scores and has no weights: "
            f"use {run.folder / run.record.parts.folders[0]} or another part"
        )
    finished = run.finished(variant)
    if not finished:
        raise InputError(f"{run.folder}: no replicate of {variant} has finished")
    if replicate is not None and replicate not in finished:
        numbers = ", ".join(map(str, finished))
        raise InputError(
            f"{run.folder}: replicate {replicate} of {variant} is not among the finished: {numbers}"
        )
    return finished if replicate is None else [int(replicate)]


def trained_design(record: VariantRecord, backbone: str | None = None, head: object = None) -> Design:
    """The backbone and head that a variant was trained with. The arguments stand in for them where they have moved."""
    settings, model = record.settings, record.pretrained
    if model and backbone:
        model = replace(model, name=backbone)
    found = find_head(replace(settings, head=head or settings.head).head)
    if found.digest != record.sources.get("head", "") or not (found.digest or found.name == settings.head):
        raise InputError(
            f"--head {found.name}: its source is not that of {settings.head} when the run was trained"
        )
    return Design(backbone_of(settings, model), found)


def kept_classes(record: VariantRecord, classes: Classes) -> dict[int, int]:
    """By their place in `classes`, the run's classes that are there with an unchanged text."""
    known = {class_key(name): row for row, name in enumerate(record.classes.names)}
    return {
        place: row
        for place, (name, phrase) in enumerate(zip(classes.names, classes.phrases, strict=True))
        if (row := known.get(class_key(name))) is not None
        and (record.settings.embedding == "labels" or phrase in ("", record.classes.phrases[row]))
    }


def load_thresholds(run: Run, variant: str, replicate: int | None, classes: Classes) -> np.ndarray:
    """For the mean score. A class that is new or has another sentence gets the shared one."""
    own, shared = thresholds_of(run, variant, choose_replicates(run, variant, replicate))
    kept = kept_classes(run.record.variants[variant], classes)
    return np.array([own[kept[place]] if place in kept else shared for place in range(len(classes.names))])


def load_trained(
    run: Run,
    variant: str,
    replicate: int | None,
    classes: Classes,
    encoder: str | None,
    design: Design | None = None,
) -> list[Trained]:
    """A class keeps the vector that it was trained with, unless it is new or has another sentence."""
    record, numbers = run.record.variants[variant], choose_replicates(run, variant, replicate)
    settings, kept = record.settings, kept_classes(record, classes)
    new = [place for place in range(len(classes.names)) if place not in kept]
    design = design or trained_design(record)
    own_encoder = encoder_of(settings, design.backbone.pretrained)
    encoded = _encode(classes, new, settings.embedding, encoder or own_encoder) if new else None

    models = []
    for number in numbers:
        tensors, _ = read_tensors(run.replicate(variant, number).weights)
        width = tensors["class_vectors"].shape[1]
        vectors = np.empty((len(classes.names), width), np.float32)
        vectors[list(kept)] = tensors["class_vectors"].numpy()[list(kept.values())]
        if encoded is not None:
            if encoded.shape[1] != width:
                raise InputError(
                    f"the encoder gives {encoded.shape[1]} numbers a class, and the run has {width}"
                )
            moments = (tensors[f"normalization.{name}"].numpy() for name in ("mean", "deviation"))
            vectors[new] = Normalization(settings.normalize, *moments).apply(encoded)
        flats = []
        for layout in flat_layouts(design.backbone, width, design.head):
            flats.append(layout.zeros())
            for name, view in layout.views(flats[-1]).items():
                view.copy_(tensors[name])
        models.append(Trained(flats[0], flats[1], vectors))
    return models


def _encode(classes: Classes, new: list[int], embedding: str, encoder: str | Pretrained) -> np.ndarray:
    names, phrases = [classes.names[place] for place in new], [classes.phrases[place] for place in new]
    notify(f"Encoding, as new or changed: {', '.join(names)}")
    if isinstance(encoder, Pretrained) or not encoder.lower().endswith(".npy"):
        return class_vectors(names, phrases, embedding, encoder, notify)
    try:
        return class_vectors(classes.names, classes.phrases, embedding, encoder, notify)[new]
    except InputError as error:
        raise InputError(
            f"{error}\nGive --encoder a .npy file with one row for each class of --classes."
        ) from None
