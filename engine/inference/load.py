"""A run's finished replicates, loaded for use with its own classes or with others."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from endoshot.engine.inference.added_classes import encode_added, kept_classes
from endoshot.engine.model.criteria import RANKING
from endoshot.engine.model.design import Design, backbone_of
from endoshot.engine.model.user_code import find_head
from endoshot.engine.model.weights import flat_layouts
from endoshot.engine.plan.inputs import encoder_of
from endoshot.engine.run.folder import Run, VariantRecord
from endoshot.engine.run.tensor_files import read_tensors
from endoshot.engine.run.validation import thresholds_of
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.common.log import log
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.user_code.source_digest import is_comparable, same_source
from endoshot.loaders.vectors import Normalization


class Trained(NamedTuple):
    """Flat buffers as a lane holds them, and the normalised vectors of the classes asked for."""

    parameters: Tensor
    statistics: Tensor
    vectors: np.ndarray


class Threshold(NamedTuple):
    value: float
    origin: str
    """`validation`, `examples` or `given`."""
    doubt: str | None = None
    """Why decisions at it should not be trusted."""


def choose_replicates(run: Run, variant: str, replicate: int | None) -> list[int]:
    """The one asked for, or all the finished ones that still have their weights."""
    if run.record.parts:
        raise InputError(
            f"{run.folder} pools the scores of its {run.record.parts.kind} and has no weights of its own: "
            f"use {run.folder / run.record.parts.folders[0]} or another part"
        )
    if run.record.variants[variant].frames.get("train") == 0:
        raise InputError(f"{run.folder} holds an evaluation and no model: give the run that was evaluated")
    finished = run.finished(variant)
    if not finished:
        raise InputError(f"{run.folder}: no replicate of {variant} has finished")
    if replicate is not None and (type(replicate) is not int or replicate not in finished):
        raise InputError(
            f"{run.folder}: replicate {replicate!r} of {variant} is not among the finished: {listed(finished, 40)}"
        )
    numbers = finished if replicate is None else [replicate]
    if usable := [number for number in numbers if run.replicate(variant, number).weights.exists()]:
        return usable
    raise InputError(
        f"{run.replicate(variant, numbers[0]).weights} is missing. To train a replicate again, delete its folder and "
        "repeat the run's command."
    )


def note_lost_weights(run: Run, variant: str, used: list[int]) -> None:
    if lost := [number for number in run.finished(variant) if number not in used]:
        log.warning(f"Leaving out replicate {listed(lost)} of {variant}, whose weights are missing")
    numbers = range(run.record.variants[variant].replicates)
    if damaged := [number for number in numbers if run.replicate(variant, number).is_damaged()]:
        log.warning(f"Leaving out replicate {listed(damaged)} of {variant}, which has lost or altered files")


def trained_design(record: VariantRecord, backbone: str | None, head: object) -> Design:
    """The backbone and head that a variant was trained with. The arguments stand in for them where they have moved."""
    settings, model = record.settings, record.pretrained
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


def load_thresholds(run: Run, variant: str, replicate: int | None, classes: Classes) -> list[Threshold]:
    """For the mean score. A class that is new or has another sentence gets the shared one."""
    found = thresholds_of(run, variant, choose_replicates(run, variant, replicate))
    record = run.record.variants[variant]
    own = [
        Threshold(float(value), "validation", found.unseen_doubt if group == "s2" else None)
        for value, group in zip(found.own, record.classes.groups, strict=True)
    ]
    kept, added = kept_classes(record, classes), Threshold(found.added, "validation", found.added_doubt)
    return [own[kept[place]] if place in kept else added for place in range(len(classes.names))]


def load_trained(
    run: Run,
    variant: str,
    replicate: int | None,
    classes: Classes,
    encoder: str | None,
    design: Design,
) -> list[Trained]:
    """A class keeps the vector that it was trained with, unless it is new or has another sentence."""
    record, numbers = run.record.variants[variant], choose_replicates(run, variant, replicate)
    settings, kept = record.settings, kept_classes(record, classes)
    new = [place for place in range(len(classes.names)) if place not in kept]
    chosen = encoder or encoder_of(settings, design.backbone.pretrained)
    encoded = encode_added(run, variant, classes, new, chosen) if new or encoder else None
    if replicate is None:
        note_lost_weights(run, variant, numbers)

    models = []
    for number in numbers:
        tensors, _ = read_tensors(run.replicate(variant, number).weights)
        rows = tensors.get("class_rows", tensors["class_vectors"]).numpy()
        width, text_width = rows.shape[1], tensors["class_vectors"].shape[1]
        vectors = np.empty((len(classes.names), width), np.float32)
        vectors[list(kept)] = rows[list(kept.values())]
        if encoded is not None and new:
            if encoded.shape[1] != text_width:
                raise InputError(
                    f"the encoder gives {encoded.shape[1]} numbers a class, and the run has {text_width}"
                )
            moments = (tensors[f"normalization.{name}"].numpy() for name in ("mean", "deviation"))
            vectors[new] = design.head.class_rows(
                tensors, Normalization(settings.normalize, *moments).apply(encoded)
            )
        flats = []
        for layout in flat_layouts(design.backbone, width, design.head):
            flats.append(layout.zeros())
            for name, view in layout.views(flats[-1]).items():
                if name not in tensors or tensors[name].shape != view.shape:
                    raise InputError(f"--head {design.head.name}: its {name} does not fit the run's weights")
                view.copy_(tensors[name])
        models.append(Trained(flats[0], flats[1], vectors))
    return models
