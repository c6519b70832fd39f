"""`export`, and its file for plain torch, which holds one replicate."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from endoshot.engine.backends.buffers import F1_TIE
from endoshot.engine.inference.in_use import files_of
from endoshot.engine.inference.model import load
from endoshot.engine.inference.replicates import choose_replicates
from endoshot.engine.model.design import backbone_of
from endoshot.engine.run.folder import FORMAT, Run, open_run
from endoshot.engine.run.tensor_files import read_tensors, write_tensors
from endoshot.engine.run.trained_on import export_notes
from endoshot.engine.run.validation import validation_metrics
from endoshot.engine.settings import builtin
from endoshot.loaders.common.errors import InputError, as_path, listed
from endoshot.loaders.common.outputs import is_stream, output_file
from endoshot.loaders.pretrained import is_feature_file


def export(
    folder: Path | str,
    out: Path | str,
    variant: str | None = None,
    replicate: int | None = None,
    **choices: Any,
) -> tuple[str, int | None]:
    """Write a file as docs/models.md describes it, and return the variant and the replicate in it.

    A `.onnx` file is `Model.export` of what `load` gives for the same arguments. A safetensors file holds `replicate`,
    or else the one with the best validation macro-F1. A frozen backbone is named there, and not copied.
    """
    out, replicate = as_path(out, "out"), builtin(replicate)
    if out.suffix.lower() == ".onnx":
        model = load(folder, lazy=True, variant=variant, replicate=replicate, **choices)
        model.export(out)
        return model.origin.variant, replicate
    if out.suffix.lower() != ".safetensors" and not is_stream(out):
        raise InputError(f"{out}: export needs the ending .onnx or .safetensors")
    if used := [key for key, value in choices.items() if value is not None and key != "options"]:
        raise InputError(
            f"a safetensors file holds a replicate as it was trained; with {listed(used)}, write a .onnx file"
        )
    run = open_run(folder)
    files_of(run).check(out)
    if run.record.parts and run.record.parts.kind == "folds":
        raise InputError(
            f"a safetensors file holds one replicate, and {run.folder} is the mean of its folds. Write a .onnx file, "
            f"or export {run.folder / run.record.parts.folders[0]} or another fold."
        )
    _, variant, numbers = choose_replicates(run, variant, replicate)
    record, replicate = run.record.variants[variant], numbers[0]
    if len(numbers) > 1 and record.settings.head != "none":
        replicate = max(numbers, key=lambda number: _validation_f1(run, variant, number))
    tensors, _ = read_tensors(run.replicate(variant, replicate).weights)
    steps = run.ended(variant)[replicate].best_epoch or 0
    steps *= record.frames["train"] // record.settings.batch_size
    for name in [name for name in tensors if name.endswith(".running_mean")]:
        tensors[name.replace("running_mean", "num_batches_tracked")] = torch.tensor(steps)
    if not is_feature_file(record.settings.backbone):
        mean, std = backbone_of(record.settings, record.pretrained).normalization
        tensors |= {"image.mean": torch.tensor(mean), "image.deviation": torch.tensor(std)}
    notes = {
        "format": str(FORMAT),
        "variant": variant,
        "replicate": str(replicate),
        "backbone": record.settings.backbone,
        "image_size": str(record.settings.image_size),
        "normalize": record.settings.normalize,
        "classes": json.dumps(asdict(record.classes)),
        "settings": json.dumps(asdict(record.settings)),
    }
    if record.pretrained:
        notes |= {"revision": record.pretrained.revision, "pretrained": json.dumps(asdict(record.pretrained))}
    if record.settings.head != "mlp":
        notes["head"] = record.settings.head
    if run.record.crop:
        notes["crop"] = run.record.crop
    with output_file(out) as path:
        write_tensors(path, tensors, notes | export_notes(run, variant))
    return variant, replicate


def _validation_f1(run: Run, variant: str, number: int) -> float:
    files = run.replicate(variant, number)
    if not run.record.variants[variant].settings.trained_epochs and (metrics := validation_metrics(files)):
        return metrics["all"]["macro_f1"] or 0.0
    figures, outcome = {epoch.epoch: epoch.val_macro_f1 for epoch in files.history()}, files.outcome()
    kept = figures.get((outcome and outcome.best_epoch) or 0, math.nan)
    is_whole = len(figures) == run.record.variants[variant].settings.epochs
    if not (is_whole and kept > max(figures.values()) - 2 * F1_TIE):
        raise InputError(
            f"the history of {files.folder} is lost or damaged, so the best replicate on validation is unknown; "
            "choose one with --replicate"
        )
    return kept
