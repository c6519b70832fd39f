"""A run's finished replicates, loaded for use with its own classes or with others."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from endoshot.engine.inference.added_classes import encode_added, kept_classes
from endoshot.engine.inference.classes import column_of
from endoshot.engine.model.design import Design, changed_code
from endoshot.engine.model.weights import flat_layouts
from endoshot.engine.plan.inputs import encoder_of
from endoshot.engine.run.folder import Run, VariantRecord
from endoshot.engine.run.tensor_files import read_tensors
from endoshot.engine.run.validation import choose_variant, sweep_doubts, sweep_ties, thresholds_of
from endoshot.loaders.common.errors import InputError, listed, refuse
from endoshot.loaders.common.log import log
from endoshot.loaders.tables.classes import Classes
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


class Replicates(NamedTuple):
    """Those that a model takes from one run or fold. They stay the same while that run goes on."""

    run: Run
    variant: str
    numbers: list[int]

    @property
    def record(self) -> VariantRecord:
        return self.run.record.variants[self.variant]

    def thresholds(self, classes: Classes) -> list[Threshold]:
        """For their mean score. A class that is new or has another sentence gets the shared one."""
        found = thresholds_of(self.run, self.variant, self.numbers)
        thresholds = [Threshold(found.added, "validation", found.added_doubt)] * len(classes.names)
        for place, row in kept_classes(self.record, classes).items():
            doubt = None if self.record.classes.groups[row] == "seen" else found.unseen_doubt
            thresholds[place] = Threshold(float(found.own[row]), "validation", doubt)
        return thresholds

    def load(self, classes: Classes, table: Classes, encoder: str | None, design: Design) -> list[Trained]:
        """A class keeps the vector that it was trained with, unless it is new or has another sentence in `table`."""
        settings, kept = self.record.settings, kept_classes(self.record, classes)
        new = [place for place in range(len(classes.names)) if place not in kept]
        if new or encoder:  # one that is given is checked in any case
            chosen = encoder or encoder_of(settings, design.backbone.pretrained)
            places = [column_of(classes.names[place], table.names) for place in new]
            encoded = encode_added(self.run, self.variant, table, places, chosen)

        models = []
        for number in self.numbers:
            tensors, _ = read_tensors(self.run.replicate(self.variant, number).weights)
            rows = tensors.get("class_rows", tensors["class_vectors"]).numpy()
            vectors = np.empty((len(classes.names), rows.shape[1]), np.float32)
            vectors[list(kept)] = rows[list(kept.values())]
            if new:
                moments = (tensors[f"normalization.{name}"].numpy() for name in ("mean", "deviation"))
                normalized = Normalization(settings.normalize, *moments).apply(encoded)
                vectors[new] = design.head.class_rows(tensors, normalized)
            layouts = flat_layouts(design.backbone, rows.shape[1], design.head)
            parameters, statistics = (layout.zeros() for layout in layouts)
            for name, view in (layouts[0].views(parameters) | layouts[1].views(statistics)).items():
                if name not in tensors or tensors[name].shape != view.shape:
                    raise InputError(f"--head {design.head.name}: its {name} does not fit the run's weights")
                view.copy_(tensors[name])
            models.append(Trained(parameters, statistics, vectors))
        probes = design.probes(settings, self.record.classes, models[0].vectors.shape[1])
        refuse(changed_code(settings, self.record.probes, probes))
        return models


def choose_replicates(run: Run, variant: str | None, replicate: int | None) -> Replicates:
    """The one asked for, or all the finished ones that still have their weights."""
    variant = choose_variant(run, variant)
    for doubt in sweep_doubts(run, variant):
        log.warning(f"{run.folder}: {doubt}")
    for tie in sweep_ties(run):
        if tie[0] == variant:
            log.warning(f"{run.folder}: {listed(tie)} tie on validation, and the earliest stands")
    finished = run.finished(variant)
    if parts := run.record.parts:
        raise InputError(
            f"{run.folder} pools the scores of its {parts.kind} and has no weights of its own: "
            f"use {run.folder / parts.folders[0]} or another part"
        )
    if run.record.is_evaluation:
        raise InputError(f"{run.folder} holds an evaluation and no model: give the run that was evaluated")
    damaged = run.damaged(variant)
    if damaged and replicate is None:
        log.warning(f"Leaving out replicate {listed(damaged)} of {variant}, which has lost or altered files")
    if not finished:
        raise InputError(f"{run.folder}: no replicate of {variant} has finished")
    if replicate is not None and (type(replicate) is not int or replicate not in finished):
        raise InputError(
            f"{run.folder}: replicate {replicate!r} of {variant} is not among the finished: {listed(finished, 40)}"
        )
    asked = finished if replicate is None else [replicate]
    lost = [number for number in asked if not run.replicate(variant, number).weights.exists()]
    if lost == asked:
        raise InputError(
            f"{run.replicate(variant, lost[0]).weights} is missing. To train a replicate again, delete its folder and "
            "repeat the run's command."
        )
    if lost:
        log.warning(f"Leaving out replicate {listed(lost)} of {variant}, whose weights are missing")
    return Replicates(run, variant, [number for number in asked if number not in lost])
