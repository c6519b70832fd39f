"""A run that is pooled from parts. It is derived from them alone, and has scores but no weights.

Folds give each frame the scores of the fold that tested it. Rotations give each class its scores from the turn in
which it was unseen. A sweep is decided within each part, so no part's test frames have a say in its own winner.
"""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from endoshot.engine.metrics import ONE_MODEL, Pooling
from endoshot.engine.run.folder import ALTERED, TEST_FRAMES, Parts, Run, VariantRecord, open_run
from endoshot.engine.run.replicate import ReplicateFolder
from endoshot.engine.run.validation import choose_variant, decided, sweep_doubts
from endoshot.loaders.common.errors import InputError, with_holders
from endoshot.loaders.common.files import file_state, remove_files, write_json, write_text
from endoshot.loaders.tables.frames import Frames, join_frames, write_frames
from endoshot.loaders.tables.scores import write_scores

TURNS = re.compile(r"^unseen-\d+(, unseen-\d+)*: ")  # before a warning that holds in some turns of a fold


def open_parts(run: Run) -> dict[str, Run]:
    return {
        name: open_run(run.folder / name) for name in (run.record.parts.folders if run.record.parts else ())
    }


def trained_parts(run: Run) -> dict[str, Run]:
    """With folds and rotations together, each turn of each fold."""
    found: dict[str, Run] = {}
    for folder, part in open_parts(run).items():
        found |= {f"{folder}/{name}": turn for name, turn in open_parts(part).items()} or {folder: part}
    return found


def find_pooling(run: Run, frames: Frames) -> Pooling:
    """For the run's test frames, in any order."""
    if run.record.parts is None:
        return ONE_MODEL
    if run.record.parts.kind == "rotations":
        return Pooling(is_rotated=True)
    parts, folds = list(open_parts(run).values()), dict[tuple[str, int | None], int]()
    for fold, tested in enumerate(part.test_frames() for part in parts):
        folds |= dict.fromkeys(zip(tested.paths, tested.numbers, strict=True), fold)
    own = list(zip(frames.paths, frames.numbers, strict=True))
    if folds.keys() != set(own):
        raise InputError(f"{frames.table}: {ALTERED}")
    return Pooling(np.array([folds[frame] for frame in own]), is_rotated=parts[0].record.parts is not None)


def record_pool(folder: Path, parts: Parts) -> Run:
    """Write run.json and the test frames from the parts' own."""
    runs = {name: open_run(folder / name) for name in parts.folders}
    first = next(iter(runs.values()))
    is_folds = parts.kind == "folds"
    frames = join_frames([run.test_frames() for run in runs.values()]) if is_folds else first.test_frames()
    names = dict.fromkeys(record.settings.sweep or name for name, record in first.record.variants.items())
    record = replace(
        first.record,
        parts=parts,
        variants={name: _variant(name, runs, parts, len(frames)) for name in names},
        fingerprints={
            f"{name}: {k}": v for name, run in runs.items() for k, v in run.record.fingerprints.items()
        },
        notices=list(dict.fromkeys(notice for run in runs.values() for notice in run.record.notices)),
        shared_videos=any(run.record.shared_videos for run in runs.values()),
        replaced=[],
    )
    pool = Run(folder, record)
    pool.save()
    write_frames(folder / TEST_FRAMES, frames, first.classes(next(iter(first.record.variants))))
    return pool


def pool_scores(run: Run, done: Callable[[], object] = lambda: None) -> Run:
    """Bring a pooled run up to date with its parts. A replicate has ended once it has in all of them."""
    assert run.record.parts is not None
    pool, by_class = record_pool(run.folder, run.record.parts), run.record.parts.kind == "rotations"
    parts, frames = open_parts(pool), pool.test_frames()
    tested = {part.folder: frames if by_class else part.test_frames() for part in parts.values()}
    for name, record in pool.record.variants.items():
        # A name may now stand for a variant with fewer replicates.
        for number in itertools.count(record.replicates):
            if not (surplus := pool.replicate(name, number)).folder.exists():
                break
            remove_files(surplus.without_weights)
        chosen = [(part, choose_variant(part, name)) for part in parts.values()]
        for number in range(record.replicates):
            files = pool.replicate(name, number)
            sources = [part.replicate(own, number) for part, own in chosen]
            outcomes = dict(zip(parts, (source.outcome() for source in sources), strict=True))
            failures = [f"in {part}, {one.failure}" for part, one in outcomes.items() if one and one.failure]
            state = json.dumps([[one.folder.parent.name, file_state(one.scores).decode()] for one in sources])
            stamp = files.sources
            if failures or not all(outcomes.values()):
                files.reopen()
                files.scores.unlink(missing_ok=True)
                if failures:
                    files.conclude(failure=failures[0])
            elif not (files.outcome() and stamp.exists() and stamp.read_text(errors="replace") == state):
                files.reopen()
                tables = [part.scores(own, number, tested[part.folder]) for part, own in chosen]
                scores = _own_columns(tables) if by_class else np.concatenate(tables)
                write_scores(files.scores, frames.paths, frames.numbers, record.classes.names, scores)
                _pool_decisions(files, sources, by_class)
                files.conclude()
                write_text(stamp, state)
            done()
    return pool


def _own_columns(tables: list[np.ndarray]) -> np.ndarray:
    return np.stack([table[:, column] for column, table in enumerate(tables)], 1)


def _pool_decisions(files: ReplicateFolder, sources: list[ReplicateFolder], by_class: bool) -> None:
    counts = [found for source in sources if (found := decided(source)) is not None]
    files.decisions.unlink(missing_ok=True)
    if len(counts) == len(sources):
        correct, picked = (_own_columns(counts) if by_class else np.sum(counts, 0)).tolist()
        write_json(files.decisions, {"correct": correct, "picked": picked})


def _variant(name: str, runs: dict[str, Run], parts: Parts, tested: int) -> VariantRecord:
    chosen = {folder: choose_variant(run, name) for folder, run in runs.items()}
    records = {folder: run.record.variants[chosen[folder]] for folder, run in runs.items()}
    first = min(records.values(), key=lambda one: one.settings.head == "none")  # it describes them all
    found = [(folder, [TURNS.sub("", text) for text in one.warnings]) for folder, one in records.items()]
    warnings = [f"{', '.join(own)}: {text}" if own else text for text, own in with_holders(found)]
    warnings += [
        f"{folder}: replicate {number} has lost or altered files, so the pool lacks it"
        for folder, run in runs.items()
        for number in run.damaged(chosen[folder])
    ]
    warnings += [
        f"{folder}: {doubt}" for folder, run in runs.items() for doubt in sweep_doubts(run, chosen[folder])
    ]
    settings, classes = first.settings, first.classes
    if parts.kind == "rotations":
        settings = replace(settings, groups={})
        classes = replace(classes, groups=("s2",) * len(classes.names))
    replicates = min(record.replicates for record in records.values())
    return replace(
        first,
        settings=settings,
        classes=classes,
        replicates=replicates,
        frames={"test": tested},
        left_out={},
        warnings=warnings,
    )
