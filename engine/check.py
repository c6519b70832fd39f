"""Looking a dataset over without training: what each split holds, and everything that is wrong."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from endoshot.engine.plan.protocol import (
    select_frames,
    selection_problems,
    selection_warnings,
    shared_video_problems,
    untrained_class_problems,
    videos_by_split,
)
from endoshot.engine.run.folder import SHARED
from endoshot.engine.text_tables import aligned
from endoshot.loaders.common.errors import InputError, listed
from endoshot.loaders.decode import unreadable_reason
from endoshot.loaders.media.video import probe_video
from endoshot.loaders.tables.classes import Classes, read_classes
from endoshot.loaders.tables.data_frames import TableLike, table_file
from endoshot.loaders.tables.frames import Frames, has_splits, read_valid_frames, repeated_frames

SHOWN_CLASSES = 40


@dataclass
class SplitCounts:
    """One split before (`frames`, `per_class`) and after (`used...`) the protocol's filters."""

    videos: int
    frames: int
    used: int
    per_class: list[int]
    used_per_class: list[int]


@dataclass
class CheckResult:
    """Counts of the rows that could be read. Problems stop training; warnings do not."""

    classes: Classes | None = None
    splits: dict[str, SplitCounts] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check(
    frames: TableLike, classes: TableLike, root: Path | str | None = None, allow_shared_videos: bool = False
) -> CheckResult:
    """Read both tables, open each file's header, and gather all problems rather than raising the first."""
    frames_file, classes_file = table_file(frames), table_file(classes)
    try:
        known = read_classes(classes_file)
        is_split = has_splits(frames_file, known)
        rows, problems = read_valid_frames(frames_file, known, None if root is None else Path(root), is_split)
    except InputError as error:
        return CheckResult(problems=str(error).split("\n  ")[1:] or [str(error)])
    result = summarise(rows, known) if is_split else _summarise_unsplit(rows, known)
    # With rows missing, what the splits seem to lack says nothing.
    result.problems = problems + _file_problems(rows) + ([] if problems else result.problems)
    if not allow_shared_videos:
        result.problems += shared_video_problems(rows)
        result.warnings = [warning for warning in result.warnings if SHARED not in warning]
    for video in dict.fromkeys(rows.source(i).path for i in range(len(rows)) if rows.numbers[i] is not None):
        with contextlib.suppress(InputError):
            probe_video(video, result.warnings.append)
    return result


def summarise(frames: Frames, classes: Classes) -> CheckResult:
    """The part of `check` that opens no file."""
    selection, videos = select_frames(frames, classes.groups), videos_by_split(frames)
    splits = {
        split: SplitCounts(
            len(videos[split]),
            int(np.count_nonzero(frames.splits == split)),
            len(used),
            frames.labels[frames.splits == split].sum(axis=0).tolist(),
            frames.labels[used].sum(axis=0).tolist(),
        )
        for split, used in selection.by_split().items()
    }
    warnings = selection_warnings(frames, classes, selection)
    if silent := [name for name, phrase in zip(classes.names, classes.phrases, strict=True) if not phrase]:
        warnings.append(f"no sentence for {listed(silent)}; only --embedding labels trains without")
    problems = selection_problems(frames, classes, selection)
    problems += untrained_class_problems(frames, classes, selection)
    return CheckResult(classes, splits, selection.left_out, problems, warnings)


def _summarise_unsplit(frames: Frames, classes: Classes) -> CheckResult:
    """As folds use it: each frame is tested once."""
    tested = replace(frames, splits=np.full(len(frames), "test"))
    whole = summarise(tested, classes)
    warnings = [f"{frames.table} has no splits, so training on it needs --folds", *whole.warnings]
    return CheckResult(classes, {"all": whole.splits["test"]}, {}, repeated_frames(tested), warnings)


def _file_problems(frames: Frames) -> list[str]:
    """One line per unreadable file, however many rows name it."""
    rows = defaultdict(list)
    for i in range(len(frames)):
        if cause := unreadable_reason(frames.source(i)):
            rows[frames.paths[i], cause].append(i)
    return [
        f"{frames.where(first)}: {frames.name(first)}: {cause}"
        + (f" (and {len(others):,} more rows)" if others else "")
        for (_, cause), (first, *others) in rows.items()
    ]


def format_counts(result: CheckResult, most: int = SHOWN_CLASSES) -> str:
    """The counts as two aligned tables, of at most so many classes."""
    if result.classes is None:
        return ""
    splits = result.splits
    overview = [[split, f"{n.videos:,}", f"{n.frames:,}", f"{n.used:,}"] for split, n in splits.items()]
    per_class = [
        [name, group, *(f"{n.per_class[c]:,} -> {n.used_per_class[c]:,}" for n in splits.values())]
        for c, (name, group) in enumerate(zip(result.classes.names, result.classes.groups, strict=True))
    ]
    lines = [
        *aligned([["split", "videos", "frames", "used"], *overview]),
        *(f"left out: {count:,} {reason}" for reason, count in result.left_out.items()),
        "",
        "frames per class, before -> after the protocol's filters",
        *aligned([["class", "group", *splits], *per_class[:most]]),
    ]
    if len(per_class) > most:
        lines.append(
            f"and {len(per_class) - most:,} more classes, which `endoshot check --all-classes` shows"
        )
    return "\n".join(lines) + "\n"
