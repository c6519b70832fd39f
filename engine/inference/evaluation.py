"""A model tested on another site's frames, as a run folder that has scores and a report but no training."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np

from endoshot.engine.device.machine import circumstances
from endoshot.engine.inference.added_classes import kept_classes
from endoshot.engine.inference.classes import Row, rows_by_key, table_of, with_classes
from endoshot.engine.inference.model import Model, doubt_lines
from endoshot.engine.inference.origins import require_frames
from endoshot.engine.inference.sources import Inputs, root_of
from endoshot.engine.plan.baseline import baseline_scores, baseline_text
from endoshot.engine.report.publish import publish
from endoshot.engine.run.baseline import write_baseline
from endoshot.engine.run.folder import (
    MEAN,
    OTHER_METHOD,
    OWN_NAMES,
    RECORD,
    REPORT,
    RESULTS,
    TEST_FRAMES,
    VALIDATION,
    Record,
    Run,
    VariantRecord,
    lock_run,
    open_run,
    rows_fingerprint,
)
from endoshot.engine.run.trained_on import in_known_file, read_trained_on, videos_among, videos_of
from endoshot.engine.run.validation import write_decisions
from endoshot.engine.settings import suggestion
from endoshot.loaders.cache.row_file import SourceDigests
from endoshot.loaders.common.errors import InputError, expect, listed, refuse
from endoshot.loaders.common.files import remove_files
from endoshot.loaders.common.log import log, noting
from endoshot.loaders.common.outputs import check_writable
from endoshot.loaders.decode import choose_decoder
from endoshot.loaders.tables.classes import Classes, class_key
from endoshot.loaders.tables.csv_io import open_table
from endoshot.loaders.tables.frames import COLUMNS, Frames, read_valid_frames, repeated_frames
from endoshot.loaders.tables.patients import video_or_patient
from endoshot.loaders.tables.scores import write_scores

PICTURES = f"report/examples/{16 * '[0-9a-f]'}.jpg"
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
    origin, variant = model.origin, model.origin.variant
    require_frames(origin)
    frames, classes = _read_site(model, table, rename, split)
    kept = set(map(class_key, [*classes.names, *rename]))
    unlabelled = [name for name in model.names if class_key(name) not in kept]
    model = _for_classes(model, classes)
    _earlier_files(out, variant)
    check_writable(out / RECORD)
    inputs = Inputs(model.options, origin.crop).add_table(frames).checked()
    warnings, context = _refuse_trained_on(model, frames, inputs), model.context_for(inputs, context)

    evaluated = _variant_record(model, classes, context)
    scores, untrained, is_scored = _score(model, inputs, evaluated)
    skipped = {frames.name(row): inputs.unreadable[row] for row in np.flatnonzero(~is_scored).tolist()}
    frames = replace(frames.take(is_scored), crop=inputs.sources[0].crop)

    notices = [*_notices(model, classes, rename), *dict.fromkeys(inputs.notices)]
    for warning in model.crop_warnings(inputs):
        noting(warnings)(warning)
    if unlabelled:
        noting(notices)(f"The table has no column for {listed(unlabelled, 40)}, so they are left out.")
    if len(scores) > 1:
        notices.append(f"{MEAN} has the scores that `predict` gives.")
    evaluated = replace(
        evaluated,
        replicates=max(1, len(scores) - 1),
        frames=evaluated.frames | {"test": len(frames)},
        left_out={"unreadable frames": len(skipped)} if skipped else {},
        warnings=[*warnings, *model.context_warnings(context), *doubt_lines(model.doubts)],
    )
    record = Record(
        command=command or f"endoshot.evaluate({origin.name!r}, {str(table)!r}, {str(out)!r}, ...)",
        root=str(frames.root),
        fingerprints={TEST_FRAMES: rows_fingerprint(frames)},
        skipped=skipped,
        notices=notices,
        variants={variant: evaluated},
        crop=str(frames.crop or ""),
        **circumstances(model.scorer.compute, choose_decoder(model.scorer.decoder), 1),
    )
    thresholds = model.thresholds[list(map(model.place, classes.names))]
    _write(run := Run(out, record), frames, scores, untrained, thresholds)
    return run


def _for_classes(model: Model, classes: Classes) -> Model:
    """With examples it also keeps its other classes, as its table's give an added class its scale."""
    given = model.given_thresholds
    if model.examples:
        classes = with_classes(model.described, model.origin.own, classes.names)
    else:
        keys = set(map(class_key, classes.names))
        given = {name: value for name, value in given.items() if class_key(name) in keys}
    is_same = classes.names == model.described.names
    return model if is_same else replace(model, described=classes, given_thresholds=given)


def _variant_record(model: Model, classes: Classes, context: str) -> VariantRecord:
    """Before any frame is scored. Where the folds' winners differ in a class's sentence, it has the first's."""
    record, counts = model.origin.record, {"train": 0, "val": 0, "test": 0}
    if model.examples:
        counts["examples"] = len(model.examples.frames)
    first = rows_by_key(record.classes)
    phrases = (row.phrase or first.get(key, row).phrase for key, row in rows_by_key(classes).items())
    settings = replace(record.settings, context=context, sweep=None, groups={}, phrases={})
    classes = replace(classes, phrases=tuple(phrases))
    return replace(record, settings=settings, classes=classes, frames=counts, runs=len(model.origin.parts))


def _notices(model: Model, classes: Classes, rename: Mapping[str, str]) -> Iterator[str]:
    """What was scored, where that is not simply the variant that the record describes."""
    origin = model.origin
    yield repr(model)
    yield from (f"The table's {theirs} counts as {ours}." for theirs, ours in rename.items())
    if len(winners := dict.fromkeys(part.variant for part in origin.parts)) > 1:
        yield f"Its folds were won by {listed(winners)}. The title and the settings shown are the first's."
    for part in origin.parts:
        if len(part.numbers) < (planned := part.record.replicates):
            yield f"Of the {planned} replicates of {part.run.folder.name}, it has only: {listed(part.numbers, 40)}."
    trained, kept = rows_by_key(origin.own), kept_classes(origin.record, classes)
    if reworded := [
        name for c, name in enumerate(classes.names) if class_key(name) in trained and c not in kept
    ]:
        yield f"{listed(reworded, 40)} had another sentence than in training."
    if trained and (added := [name for name in classes.names if class_key(name) not in trained]):
        yield f"Added after training, which had neither their text nor examples of them: {listed(added, 40)}."
    if shown := model.examples:
        yield f"{listed(shown.names, 40)} had examples: the {len(shown.frames):,} frames of {shown.frames.table}."
    chosen = model.chosen_thresholds.items()
    if others := [
        f"{name} {one.value:.4g} ({one.origin})" for name, one in chosen if one.origin != "validation"
    ]:
        yield f"These thresholds are not from validation: {listed(others, 40)}."


def _score(
    model: Model, inputs: Inputs, evaluated: VariantRecord
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """Scores `[replicates, frames, classes]`, the untrained backbone's if it has any, and which frames were scored.

    Replicate I of a run with folds is the mean of the folds' replicates I. The mean of all comes after them.
    """
    numbers = np.array([number for part in model.origin.parts for number in part.numbers] or [0])
    shares = (numbers == np.unique(numbers)[:, None]).astype(float)
    if len(shares) > 1:
        shares = np.vstack([shares, np.ones(len(numbers))])
    shares /= shares.sum(1, keepdims=True)
    text, columns = _untrained_text(model, evaluated), list(map(model.place, evaluated.classes.names))
    scores = np.zeros((len(shares), len(inputs.sources), len(columns)), np.float32)
    untrained, is_scored = np.zeros_like(scores[0]), np.zeros(len(inputs.sources), bool)
    for rows, each, features in model.score(inputs, evaluated.settings.context):
        scores[:, rows], is_scored[rows] = np.tensordot(shares, each[..., columns], 1), True
        if text is not None and features is not None:
            untrained[rows] = baseline_scores(features, text)
    return scores[:, is_scored], None if text is None else untrained[is_scored], is_scored


def _untrained_text(model: Model, evaluated: VariantRecord) -> np.ndarray | None:
    """The z-score is also over the run's other classes, as a site may show only one. A pretrained model has none."""
    backbone, run = model.origin.design.backbone.pretrained, model.origin.record.classes
    if not (backbone and backbone.has_text) or evaluated.is_untrained:
        return None
    wider = replace(evaluated, classes=with_classes(evaluated.classes, run, run.names))
    text = baseline_text(wider.classes.names, wider.baseline.phrases, backbone, wider.baseline.normalize)
    return None if text is None else text[: len(evaluated.classes.names)]


def _write(
    run: Run, frames: Frames, scores: np.ndarray, untrained: np.ndarray | None, thresholds: np.ndarray
) -> None:
    """The mean of several replicates is a method beside them. Only it has decisions, as the thresholds are its own."""
    [(variant, record)] = run.record.variants.items()
    run.folder.mkdir(parents=True, exist_ok=True)
    with lock_run(run.folder):
        remove_files(_earlier_files(run.folder, variant))
        run.save()
        run.write_test_frames(frames)
        if untrained is not None:
            write_baseline(run, variant, frames, untrained)
        folders = [run.replicate(variant, number) for number in range(record.replicates)]
        if len(scores) > 1:
            folders.append(run.replicate(MEAN, 0))
            run.add_other_method(MEAN, 1)
        if np.isfinite(thresholds).all():
            write_decisions(folders[-1], thresholds, scores[-1], frames.labels)
        for files, values in zip(folders, scores, strict=True):
            write_scores(files.scores, frames.paths, frames.numbers, record.classes.names, values)
            files.conclude()
        publish(run)


def _read_site(
    model: Model, path: Path, rename: Mapping[str, str], split: str | None
) -> tuple[Frames, Classes]:
    """The frames, under our names. The classes are the model's, and those of its run that the frames show."""
    expect(rename, Mapping, "rename must be a dict of our class names by theirs")
    for name in (*rename, *rename.values()):
        expect(name, str, "a class's name must be text")
    # All of these go by `class_key`.
    known, asked = _known_classes(model), list(map(class_key, model.names))
    renamed = {class_key(theirs): class_key(ours) for theirs, ours in rename.items()}
    labels = known | {class_key(theirs): Row(theirs) for theirs in rename}
    with_examples = set(map(class_key, model.examples.names if model.examples else ()))
    given = set(map(class_key, model.given_thresholds))
    for theirs, ours in rename.items():
        if class_key(ours) not in known:
            hint = suggestion(ours, table_of(known.values()).names)
            raise InputError(f"--rename {theirs}={ours}: the model has no class {ours!r}; {hint}")
        if class_key(theirs) in with_examples and class_key(theirs) != class_key(ours):
            raise InputError(
                f"--rename {theirs}={ours} does not reach the examples, which would go unused: call it {ours} there"
            )
        if class_key(theirs) in given - set(renamed.values()) and class_key(ours) not in given:
            raise InputError(
                f"--rename {theirs}={ours} does not reach --threshold, which would go unused: call it {ours} there"
            )

    header = open_table(path, [*COLUMNS, *table_of(labels.values()).names])
    if not header.has("labels"):
        # A class without a column was not labelled, and is left out. That is an error if an option names it.
        named = set(renamed)
        if model.described is not model.origin.own:
            named |= set(asked) - set(renamed.values())
        labels = {key: row for key, row in labels.items() if header.has(row.name) or key in named} or labels
        asked = [key for key in asked if key in labels or key in renamed.values()]
    root, with_splits = root_of(model.options), split is not None
    frames, problems = read_valid_frames(path, table_of(labels.values()), root, with_splits)
    refuse(problems, UNKNOWN if any("unknown class" in problem for problem in problems) else "")
    if with_splits and not len(frames := frames.take(frames.splits == split)):
        raise InputError(f"{path}: no row has the split {split!r}")

    shown = [key for key, column in zip(labels, frames.labels.T, strict=True) if column.any()]
    if idle := [theirs for theirs in rename if class_key(theirs) not in shown]:
        log.warning(f"--rename: no frame of {path} shows {listed(idle)}")
    keys = list(dict.fromkeys(renamed.get(key, key) for key in [*asked, *shown]))
    counts_as = np.array([[renamed.get(label, label) == key for key in keys] for label in labels])
    frames = replace(frames, labels=frames.labels @ counts_as, splits=np.full(len(frames), "test"))
    refuse(repeated_frames(frames))
    if not shown:
        raise InputError(f"{path}: no frame has a label. `endoshot predict` scores frames without labels.")
    return frames, table_of(known[key] for key in keys)


def _known_classes(model: Model) -> dict[str, Row]:
    """The run's and the model's. A group says what the model was trained on, so `--classes` has no say in it."""
    known = rows_by_key(model.origin.own)
    for name, phrase in zip_longest(model.names, model.described.phrases, fillvalue=""):
        trained = known.get(class_key(name), Row(name))
        known[class_key(name)] = Row(name, trained.group, phrase or trained.phrase)
    return known


def _refuse_trained_on(model: Model, frames: Frames, inputs: Inputs) -> list[str]:
    """And what the examples come from. Returns a warning if that cannot be checked in full."""
    name, warnings = model.origin.name, []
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
        digests = set(map(SourceDigests(), shown.inputs.sources))
        _refuse_known(frames, inputs, videos, digests, "the examples hold")
    for warning in warnings:
        log.warning(warning)
    return warnings


def _refuse_known(frames: Frames, inputs: Inputs, videos: list[str], digests: set[bytes], start: str) -> None:
    """By a video's or a patient's name, and by a file's content."""
    if used := videos_among(frames, range(len(frames)), videos):
        raise InputError(
            f"{frames.where(min(used.values()))}: {start} the {video_or_patient(frames)} {listed(used)}. Leave those "
            "rows out, or choose --split test. If these are others of the same name, rename them in the table."
        )
    if not digests:
        return
    readable, digest = [row for row in range(len(frames)) if row not in inputs.unreadable], SourceDigests()
    if copies := [row for row in readable if digest(inputs.sources[row]) in digests]:
        raise InputError(
            f"{frames.where(copies[0])}: {start} this very frame, and {len(copies) - 1:,} more of the table. "
            "Leave their videos out."
        )
    if (row := in_known_file(frames, readable, digests, digest)) is not None:
        raise InputError(f"{frames.where(row)}: {start} other frames of a copy of this video. Leave it out.")


def _earlier_files(out: Path, variant: str) -> list[Path]:
    """Those of an earlier evaluation, which this one replaces. Nothing else is overwritten."""
    names = {RECORD, *OWN_NAMES, variant, MEAN} - {VALIDATION}
    found: list[Path] = []
    if (out / RECORD).exists() and (earlier := open_run(out)).record.is_evaluation:
        if added := earlier.other_methods().keys() - {MEAN}:
            raise InputError(
                f"{out} holds {listed(sorted(added))} from `score --into`, which a new evaluation would remove; "
                "choose another --out"
            )
        names = {variant} - earlier.record.variants.keys()
        found += [out / RESULTS, out / REPORT, out / MEAN / OTHER_METHOD, *out.glob(PICTURES)]
        for name, own in earlier.record.variants.items():
            found += [earlier.baseline_path(name), *earlier.replicate(MEAN, 0).without_weights]
            for number in range(own.replicates):
                found += earlier.replicate(name, number).without_weights
    if taken := sorted(name for name in names if (out / name).exists()):
        raise InputError(
            f"{out} already holds {listed(taken)}, and is no earlier evaluation; choose another --out"
        )
    return found
