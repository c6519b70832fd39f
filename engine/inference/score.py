"""The same metrics for any model's scores, alone or beside a run's."""

from collections import Counter
from pathlib import Path

import numpy as np

from endoshot.engine.inference.classes import column_of
from endoshot.engine.metrics import EVERY_GROUP, EVERY_METRIC, ONE_MODEL, GroundTruth
from endoshot.engine.run.folder import MEAN, RECORD, Run, lock_run, open_run
from endoshot.engine.run.measured import score_doubts
from endoshot.engine.run.pooling import find_pooling
from endoshot.engine.run.replicate import ReplicateFolder
from endoshot.engine.settings import builtin
from endoshot.engine.variants import check_names
from endoshot.loaders.common.errors import InputError, expect, listed
from endoshot.loaders.common.log import log
from endoshot.loaders.tables.classes import Classes, class_key, read_classes
from endoshot.loaders.tables.data_frames import TableLike, table_file
from endoshot.loaders.tables.frame_order import video_numbers
from endoshot.loaders.tables.frames import SPLITS, Frames, frame_key, frame_name, has_splits, read_frames
from endoshot.loaders.tables.scores import match_frames, read_scores, write_scores

LARGEST, SUBNORMALS = 1e20, (1 << 23) - 1  # the first leaves room for 500 million numbers above it


def score(
    scores: TableLike,
    frames: TableLike,
    classes: TableLike,
    root: Path | str | None = None,
    *,
    split: str | None = None,
    allow_missing: bool = False,
    into: Path | str | None = None,
    name: str | None = None,
    replicate: int = 0,
) -> dict[tuple[str, str], float]:
    """Every metric by (group, metric); NaN where undefined.

    It uses the test frames, which `scores` must all list unless `allow_missing`. `split` names another, or `all`.
    With `into`, they must cover that run's test frames, and join its results and report as the method `name`.
    """
    scores_file, frames_file, classes_file = map(table_file, (scores, frames, classes))
    expect(name, str | None, "name must be text")
    expect(builtin(replicate), int, "replicate must be a whole number")
    if (into is None) != (name is None) or (into is not None and (split is not None or allow_missing)):
        raise InputError(
            "--into and --name go together, and take all the run's test frames, so no --split or --allow-missing"
        )
    if replicate and into is None:
        raise InputError("--replicate numbers the scores that --into adds to a run")
    run, known = None if into is None else open_run(into), read_classes(classes_file)
    if run is not None:
        known = _classes_of(run, known, classes_file)
    owner = run or _run_that_holds(scores_file, split, known)
    if owner is None:
        is_split = split != "all" or has_splits(frames_file, known)
    else:
        is_split = _tested_a_split(owner) and has_splits(frames_file, known)
    table = read_frames(frames_file, known, None if root is None else Path(root), is_split)
    given = read_scores(scores_file, known)
    rows = match_frames(given, table)
    if owner is not None:
        used = _of_run(owner, table, known, rows, scores_file)
        if is_split and len(others := rows[used][table.splits[rows[used]] != "test"]):
            raise InputError(
                f"{table.where(others[0])}: is a {table.splits[others[0]]} frame here, and a test frame of "
                f"{owner.folder}; methods are compared on the same split"
            )
    elif is_split:
        used = _of_split(table, rows, split, scores_file, allow_missing)
    else:
        used = np.arange(len(rows))
        log.info(f"Scoring {len(rows):,} of the table's {len(table):,} frames")
    scored = table.take(rows[used]) if run is None else run.test_frames()
    if undefined := [known.names[c] for c in np.flatnonzero(scored.labels.all(0) | ~scored.labels.any(0))]:
        log.warning(f"AUROC leaves out, as shown in none or all of the frames: {listed(undefined)}")
    ordered = in_order(given.values[used])
    for doubt in score_doubts(ordered, scored.labels):
        log.warning(f"{scores_file}: {doubt}")
    pooling = ONE_MODEL if owner is None else find_pooling(owner, owner.test_frames())
    groups = ("s2",) * len(known.names) if pooling.is_rotated else known.groups  # each was unseen in its turn
    truth = GroundTruth(scored.labels, groups, video_numbers(scored), pooling)
    [values] = truth.evaluate(ordered[None])
    if run is not None and name is not None:
        _add_method(run, name, builtin(replicate), scored, ordered)
    return {(EVERY_GROUP[g], EVERY_METRIC[m]): float(value) for (g, m), value in np.ndenumerate(values)}


def _run_that_holds(scores: Path, split: str | None, classes: Classes) -> Run | None:
    """If it has folds or rotations, or is one of them, so that the frames table does not tell what it tested."""
    replicate = scores.resolve().parent
    folder = replicate.parent.parent
    if not replicate.name.isdigit() or not (folder / RECORD).is_file():
        return None
    run = open_run(folder)
    _warn_of_other_groups(run, replicate.parent.name, classes)
    if run.record.parts is None and not (
        scores.name == ReplicateFolder(replicate).scores.name and _is_part(run)
    ):
        return None
    if split not in (None, "all", "test"):
        raise InputError(f"--split {split}: {scores} holds only frames that {folder} tested")
    return run


def _tested_a_split(run: Run) -> bool:
    """Folds and evaluations test frames of any split."""
    has_folds = run.record.parts is not None and run.record.parts.kind == "folds"
    return not (has_folds or run.record.is_evaluation or _is_part(run))


def _is_part(run: Run) -> bool:
    above = run.folder.parent
    return (above / RECORD).is_file() and open_run(above).record.parts is not None


def _warn_of_other_groups(run: Run, variant: str, classes: Classes) -> None:
    record = run.record.variants.get(variant)
    if record is None or set(record.classes.groups) == {"s2"}:  # a pool of rotations keeps its own groups
        return
    given = dict(zip(map(class_key, classes.names), classes.groups, strict=True))
    own = zip(record.classes.names, record.classes.groups, strict=True)
    if others := [f"{name} {group}" for name, group in own if given.get(class_key(name), group) != group]:
        log.warning(
            f"These figures go by the groups of --classes, but {run.folder / variant} had {listed(others)}"
        )


def in_order(values: np.ndarray) -> np.ndarray:
    """The nearest fp32 numbers with the same order and the same ties.

    Rounding would not do: probabilities near 1 that differ in float64 become equal in fp32. Such ones move up.
    """
    distinct = np.unique(values)
    rounded = distinct.clip(-LARGEST, LARGEST).astype(np.float32)
    if (np.diff(rounded) > 0).all():
        return values.clip(-LARGEST, LARGEST).astype(np.float32)
    # Floats are ordered as their bits are. Steps count them from zero, and pass over the subnormal ones.
    steps = np.maximum(np.abs(rounded).view(np.int32).astype(np.int64) - SUBNORMALS, 0)
    steps[rounded < 0] *= -1
    steps = np.maximum.accumulate(steps - np.arange(len(steps))) + np.arange(len(steps))
    sizes = (np.abs(steps) + SUBNORMALS).astype(np.int32).view(np.float32)
    return np.asarray((sizes * np.sign(steps).astype(np.float32))[np.searchsorted(distinct, values)])


def _of_split(
    table: Frames, rows: np.ndarray, split: str | None, scores: Path, allow_missing: bool
) -> np.ndarray:
    """A mask of the scores to use."""
    counts, tested = Counter(table.splits[rows].tolist()), np.flatnonzero(table.splits == "test")
    split = split or (next(iter(counts)) if len(counts) == 1 and not len(tested) else "test")
    if split not in (*counts, "all"):
        present = listed(f"{counts[one]:,} {one}" for one in SPLITS if counts[one])
        raise InputError(f"{scores} lists {present} frames, and none of {split!r}; choose with --split")
    if split in ("test", "all") and len(missing := np.setdiff1d(tested, rows)):
        cause = f"{len(missing):,} of the {len(tested):,} test frames are missing from {scores}"
        if not allow_missing:
            first = table.name(missing[0])
            raise InputError(
                f"{cause}, such as {first}. Add them, or score the others alone with --allow-missing."
            )
        log.warning(cause)
    elif split in SPLITS and counts[split] < (listed_frames := (table.splits == split).sum()):
        log.warning(f"{scores} lists only {counts[split]:,} of the {listed_frames:,} {split} frames")
    used = np.ones(len(rows), bool) if split == "all" else table.splits[rows] == split
    taken = listed(f"{counts[one]:,} {one}" for one in SPLITS if counts[one] and split in (one, "all"))
    left_out = "" if used.all() else f", and leaving out {(~used).sum():,} of other splits"
    log.info(f"Scoring {taken} frames{left_out}")
    return used


def _of_run(run: Run, table: Frames, classes: Classes, rows: np.ndarray, scores: Path) -> np.ndarray:
    """For each of the run's test frames, its place among the scores."""
    test = run.test_frames()
    places = {  # by the path as it is written, as the data may have moved; or else by the file
        frame_key(root, table.paths[row], table.numbers[row]): place
        for root in (".", str(table.root))
        for place, row in enumerate(rows.tolist())
    }
    frames = list(zip(test.paths, test.numbers, strict=True))
    root = str(test.root)
    used = np.array(
        [places.get(frame_key(".", *one), places.get(frame_key(root, *one), -1)) for one in frames]
    )
    if missing := [frames[row] for row in np.flatnonzero(used < 0)]:
        raise InputError(
            f"{len(missing):,} of the {len(test):,} test frames of {run.folder} are missing from {scores}, such as "
            f"{frame_name(*missing[0])}; methods are compared on the same frames"
        )
    columns = [column_of(name, classes.names) for name in _classes_of(run, classes, table.table).names]
    if (differing := (table.labels[rows[used]][:, columns] != test.labels).any(1)).any():
        raise InputError(
            f"{table.where(rows[used][differing][0])}: has other labels than {run.folder} was tested on"
        )
    log.info(
        f"Scoring the {len(test):,} test frames of {run.folder}, and leaving out {len(rows) - len(test):,} others"
    )
    return used


def _classes_of(run: Run, classes: Classes, path: Path) -> Classes:
    """The run's, in its order and its groups."""
    own = run.classes(next(iter(run.record.variants)))
    if set(map(class_key, own.names)) != set(map(class_key, classes.names)):
        raise InputError(f"{path} has other classes than {run.folder}, which has {listed(own.names)}")
    return own


def _add_method(run: Run, name: str, number: int, frames: Frames, scores: np.ndarray) -> None:
    from endoshot.engine.report.publish import publish  # matplotlib and scipy are slow to import

    with lock_run(run.folder):
        others = run.other_methods()
        if name not in others or (name == MEAN and run.record.is_evaluation):
            sweeps = {record.settings.sweep for record in run.record.variants.values()}
            if (run.folder / name).exists() or name in (*run.record.variants, *sweeps):
                raise InputError(f"--name {name}: {run.folder} already has something of that name")
            check_names([*run.record.variants, *others, name])
        if not 0 <= number <= others.get(name, 0):
            raise InputError(
                f"--replicate {number}: give those of {name} in order; the next is {others.get(name, 0)}"
            )
        if number < others.get(name, 0):
            log.warning(
                f"Replacing replicate {number} of {name}, which has {others[name]}; --replicate names another"
            )
        run.add_other_method(name, max(number + 1, others.get(name, 0)))
        files = run.replicate(name, number)
        files.reopen()
        write_scores(files.scores, frames.paths, frames.numbers, run.classes(name).names, scores)
        files.conclude()
        log.info(f"Report: {publish(run)}")
