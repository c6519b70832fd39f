"""A model tested on another site's frames, as a run folder that has scores and a report but no training."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from endoshot.engine.device.machine import hardware, versions
from endoshot.engine.inference.model import Model
from endoshot.engine.inference.origins import require_frames
from endoshot.engine.inference.sources import Inputs
from endoshot.engine.plan.baseline import baseline_scores, baseline_text, write_baseline
from endoshot.engine.report.publish import publish
from endoshot.engine.run.folder import (
    MEAN,
    OTHER_METHOD,
    RECORD,
    REPORT,
    RESULTS,
    TEST_FRAMES,
    Record,
    Run,
    lock_run,
    open_run,
    rows_fingerprint,
)
from endoshot.engine.run.trained_on import read_trained_on, videos_of
from endoshot.engine.settings import suggestion
from endoshot.loaders.cache.row_file import SourceDigests
from endoshot.loaders.common.errors import InputError, expect, listed, refuse
from endoshot.loaders.common.files import write_json
from endoshot.loaders.common.log import log
from endoshot.loaders.common.outputs import check_writable
from endoshot.loaders.tables.classes import Classes, class_key
from endoshot.loaders.tables.csv_io import open_table
from endoshot.loaders.tables.frames import (
    COLUMNS,
    Frames,
    frame_name,
    read_valid_frames,
    repeated_frames,
    write_frames,
)
from endoshot.loaders.tables.scores import write_scores
from endoshot.loaders.tables.video_names import operation_key

UNKNOWN = "Give --rename THEIRS=OURS for a class that the model has, or list a new one in --classes."


def evaluate_model(
    model: Model,
    table: Path,
    out: Path,
    rename: Mapping[str, str],
    *,
    split: str | None,
    context: str | None,
    command: str | None,
) -> Run:
    """Replicate I of a run with folds is the mean of the folds' replicates I. The mean of all is a method beside it."""
    origin, variant = model.origin, model.origin.variant
    require_frames(origin)
    frames, classes = _read_site(model, table, rename, split)
    without_text = model.names[len(model.described.names) :]
    described = [row for row in _rows(classes) if row[0] not in without_text]
    if described and [row[0] for row in described] != list(model.described.names):
        model = replace(model, described=Classes(*zip(*described, strict=True)))
    columns = list(map(model.place, classes.names))
    _earlier_files(out, variant)
    check_writable(out / RECORD)
    inputs = Inputs(model.options, origin.crop).add_table(frames).checked()
    warnings, context = _refuse_trained_on(model, frames, inputs), model.context_for(inputs, context)

    numbers = np.array([number for part in origin.parts for number in part.numbers] or [0])
    shares = (numbers == np.unique(numbers)[:, None]).astype(float)
    shares = np.vstack([shares, np.ones(len(numbers))]) if len(shares) > 1 else shares
    scores = np.zeros((len(shares), len(frames), len(columns)), np.float32)
    is_scored = np.zeros(len(frames), bool)
    backbone, settings = origin.record.pretrained, origin.record.settings
    text, untrained = None, np.zeros_like(scores[0])
    if backbone and backbone.has_text and settings.is_frozen and settings.head != "none":
        text = baseline_text(classes, backbone)
    for rows, each, features in model.score(inputs, context):
        if text is not None and features is not None:
            untrained[rows] = baseline_scores(features, text)
        scores[:, rows] = np.tensordot(shares / shares.sum(1, keepdims=True), each[..., columns], 1)
        is_scored[rows] = True
    skipped = {
        frame_name(frames.paths[row], frames.numbers[row]): inputs.unreadable.get(row, "it cannot be decoded")
        for row in np.flatnonzero(~is_scored).tolist()
    }
    frames, scores = replace(frames.take(is_scored), crop=inputs.sources[0].crop), scores[:, is_scored]

    compute, replicates = model.scorer.compute, max(1, len(scores) - 1)
    own = replace(
        origin.record,
        settings=replace(origin.record.settings, context=context, sweep=None, groups={}, phrases={}),
        classes=classes,
        replicates=replicates,
        frames={"train": 0, "val": 0, "test": len(frames)}
        | ({"examples": len(model.examples.frames)} if model.examples else {}),
        left_out={"unreadable frames": len(skipped)} if skipped else {},
        warnings=warnings,
    )
    used = {"device": compute.device.type, "backend": compute.backend, "precision": compute.precision}
    notices = [repr(model), *(f"The table's {theirs} counts as {ours}." for theirs, ours in rename.items())]
    if shown := model.examples:
        notices.append(
            f"{listed(shown.names, 40)} had examples: the {len(shown.frames):,} frames of {shown.frames.table}."
        )
    if len(scores) > 1:
        notices.append(f"{MEAN} has the scores that `predict` gives.")
    record = Record(
        command=command or f"endoshot.evaluate({origin.name!r}, {str(table)!r}, {str(out)!r}, ...)",
        directory=str(Path.cwd()),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        root=str(frames.root),
        path=used | {"decoder": model.scorer.decoder, "threads": compute.threads, "concurrency": 1},
        hardware=hardware(compute.device),
        versions=versions(),
        fingerprints={TEST_FRAMES: rows_fingerprint(frames)},
        skipped=skipped,
        notices=notices,
        variants={variant: own},
        crop=str(frames.crop or ""),
    )
    out.mkdir(parents=True, exist_ok=True)
    with lock_run(out):
        for path in _earlier_files(out, variant):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        (run := Run(out, record)).save()
        write_frames(out / TEST_FRAMES, frames, classes)
        if text is not None:
            write_baseline(run, variant, untrained[is_scored])
        for number, values in enumerate(scores):
            files = run.replicate(variant, number)
            if number == replicates:
                files = run.replicate(MEAN, 0)
                write_json(files.folder.parent / OTHER_METHOD, {"replicates": 1})
            write_scores(files.scores, frames.paths, frames.numbers, classes.names, values)
            if number == len(scores) - 1 and np.isfinite(thresholds := model.thresholds[columns]).all():
                picks = values >= thresholds
                counts = {"correct": (picks & frames.labels).sum(0).tolist(), "picked": picks.sum(0).tolist()}
                write_json(files.decisions, {"thresholds": thresholds.tolist(), **counts})
            files.conclude()
        publish(run)
    return run


def _rows(classes: Classes) -> list[tuple[str, str, str]]:
    return list(zip(classes.names, classes.groups, classes.phrases, strict=True))


def _read_site(
    model: Model, path: Path, rename: Mapping[str, str], split: str | None
) -> tuple[Frames, Classes]:
    """The frames, under our names. The classes are the model's, and those of its run that the frames show."""
    expect(rename, Mapping, "rename must be a dict of our class names by theirs")
    for name in (*rename, *rename.values()):
        expect(name, str, "a class's name must be text")
    given, own = (
        {class_key(row[0]): row for row in _rows(one)} for one in (model.described, model.origin.own)
    )
    given |= {class_key(name): (name, "s2", "") for name in model.names[len(given) :]}
    known, targets = own | given, {class_key(theirs): class_key(ours) for theirs, ours in rename.items()}
    for theirs, ours in rename.items():
        if class_key(ours) not in known:
            names = [row[0] for row in known.values()]
            raise InputError(
                f"--rename {theirs}={ours}: the model has no class {ours!r}; {suggestion(ours, names)}"
            )
    spelled = {key: row[0] for key, row in known.items()} | {class_key(theirs): theirs for theirs in rename}
    header = open_table(path, [*COLUMNS, *spelled.values()])
    if not header.has("labels"):  # a column for each class: those that it lacks were not labelled
        needed = targets.keys() | (
            () if model.described is model.origin.own else given.keys() - targets.values()
        )
        spelled = {key: name for key, name in spelled.items() if header.has(name) or key in needed} or spelled
        given = {key: row for key, row in given.items() if key in spelled or key in targets.values()}
    root, blank = model.options.root, ("",) * len(spelled)
    frames, problems = read_valid_frames(
        path, Classes(tuple(spelled.values()), blank, blank), Path(root) if root else None, split is not None
    )
    if any("unknown class" in problem for problem in problems):
        problems[-1] += f"\n{UNKNOWN}"
    refuse(problems)
    if split is not None and not len(frames := frames.take(frames.splits == split)):
        raise InputError(f"{path}: no row has the split {split!r}")
    shown = {key for key, column in zip(spelled, frames.labels.T, strict=True) if column.any()}
    if idle := [theirs for theirs in rename if class_key(theirs) not in shown]:
        log.warning(f"--rename: no frame of {path} shows {listed(idle)}")
    keys = list(
        dict.fromkeys(targets.get(key, key) for key in [*given, *(key for key in spelled if key in shown)])
    )
    merged = np.array([[targets.get(theirs, theirs) == key for key in keys] for theirs in spelled])
    frames = replace(frames, labels=frames.labels @ merged, splits=np.full(len(frames), "test"))
    refuse(repeated_frames(frames))
    if not frames.labels.any():
        raise InputError(f"{path}: no frame has a label. `endoshot predict` scores frames without labels.")
    # A group says what the model was trained on, so the table has no say in it.
    pairs = [(known[key], own.get(key, ("", "s2", ""))) for key in keys]
    rows = [(name, group, phrase or trained) for (name, _, phrase), (_, group, trained) in pairs]
    return frames, Classes(*zip(*rows, strict=True))


def _refuse_trained_on(model: Model, frames: Frames, inputs: Inputs) -> list[str]:
    """And what the examples come from. Returns a warning if that cannot be checked in full."""
    name, digest, warnings = model.origin.name, SourceDigests(), []
    videos, digests = list[str](), set[bytes]()
    for run, variant, _ in model.origin.parts:
        if kept := read_trained_on(run, variant):
            videos += kept.videos
            digests |= kept.digests
            continue
        if run.validation_frames_path(variant).exists():
            videos += videos_of(own := run.validation_frames(variant), range(len(own)))
        warnings = [
            f"{name} has not recorded its training videos, so nothing shows that these are others. "
            "Repeat the run's command to record them"
        ]
    _refuse_known(frames, inputs, videos, digests, f"{name} was trained or validated on")
    if shown := model.examples:
        videos = list(videos_of(shown.frames, range(len(shown.frames))))
        _refuse_known(frames, inputs, videos, set(map(digest, shown.inputs.sources)), "the examples hold")
    for warning in warnings:
        log.warning(warning)
    return warnings


def _refuse_known(frames: Frames, inputs: Inputs, videos: list[str], digests: set[bytes], start: str) -> None:
    """By a video's name, and by a file's content."""
    keys, digest = set(map(operation_key, videos)), SourceDigests()
    own = videos_of(frames, range(len(frames)))
    if used := {name: row for name, row in own.items() if operation_key(name) in keys}:
        raise InputError(
            f"{frames.where(min(used.values()))}: {start} the video {listed(used)}. Leave those rows out, or choose "
            "--split test. If these are other recordings of the same name, give them other names in the column `video`."
        )
    readable = sorted(set(range(len(frames))) - inputs.unreadable.keys(), key=frames.paths.__getitem__)
    if copies := [row for row in readable if digests and digest(inputs.sources[row]) in digests]:
        raise InputError(
            f"{frames.where(copies[0])}: {start} this very frame, and {len(copies) - 1:,} more of the table. "
            "Leave their videos out."
        )


def _earlier_files(out: Path, variant: str) -> list[Path]:
    """Those of an earlier evaluation, which this one replaces. Nothing else is overwritten."""
    names = {RECORD, RESULTS, REPORT, TEST_FRAMES, "report", variant, MEAN}
    replaced = set[str]()
    if (out / RECORD).exists() and all(
        one.frames.get("train") == 0 for one in open_run(out).record.variants.values()
    ):
        earlier = open_run(out)
        replaced = {*names, *earlier.record.variants, *earlier.other_methods()}
    if taken := sorted(name for name in names - replaced if (out / name).exists()):
        raise InputError(
            f"{out} already holds {listed(taken)}, and is no earlier evaluation; choose another --out"
        )
    return [out / name for name in replaced if (out / name).exists()]
