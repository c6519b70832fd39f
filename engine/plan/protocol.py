"""Which frames each split may use, so that unseen classes stay unseen."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from endoshot.engine.run.folder import REPEATS, SHARED
from endoshot.loaders.common.errors import listed
from endoshot.loaders.tables.classes import GROUPS, Classes
from endoshot.loaders.tables.frames import SPLITS, Frames, video_name
from endoshot.loaders.tables.patients import shared_videos, video_or_patient

NEEDED_IN = {"seen": ("train", "val", "test"), "s1": ("val", "test"), "s2": ("test",)}
WITHOUT_IT = {
    "train": "it cannot be learned",
    "val": "it has no say in what is chosen on validation",
    "test": "its AUROC is undefined",
}
ALLOW_SHARED = (
    "Near-identical frames flatter the results. Keep each video and patient under one name and in one split, as "
    "--folds and `endoshot import` then do, or give --allow-shared-videos"
)
LISTED_VIDEOS = 10
LISTED_CLASSES = 5  # with more of one kind, a warning counts them


@dataclass(eq=False)
class Selection:
    """The rows that each split uses, and how many were left out for which reason."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    left_out: dict[str, int]
    spare: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The training videos' rows that show an unseen class, from which `--shots` draws."""

    def by_split(self) -> dict[str, np.ndarray]:
        return {"train": self.train, "val": self.val, "test": self.test}


def strided(frames: Frames, stride: int) -> np.ndarray:
    """A mask of all validation and test rows and every Nth training row of each video, in table order.

    Rows that name no video count as one video, or as one per video file.
    """
    kept = np.ones(len(frames), bool)
    if stride > 1:
        passed: Counter[str] = Counter()
        for i in np.flatnonzero(frames.splits == "train").tolist():
            video = video_name(frames, i)
            kept[i] = passed[video] % stride == 0
            passed[video] += 1
    return kept


def repeated_later(frames: Frames, contents: Sequence[np.ndarray], kept: np.ndarray) -> np.ndarray:
    """Of the mask `kept`, the rows whose content a later split has too. Each of `contents` has a hash a frame."""
    train, val, test = (kept & (frames.splits == split) for split in SPLITS)
    repeated = np.zeros(len(frames), bool)
    for hashes in contents:
        for earlier, later in ((train, val | test), (val, test)):
            # The other kind overflows on large hashes in NumPy 2.0.0.
            repeated[earlier] |= np.isin(hashes[earlier], hashes[later], kind="sort")
    return repeated


def select_frames(
    frames: Frames, groups: Sequence[str], kept: np.ndarray | None = None, repeated: np.ndarray | None = None
) -> Selection:
    """Training keeps frames that show seen classes only, validation those without `s2`, and test all.

    `groups` has one entry per class. Rows outside the mask `kept` count as left out by the stride. The mask
    `repeated` is that of `repeated_later`.
    """
    kept = np.ones(len(frames), bool) if kept is None else kept
    repeated = np.zeros(len(frames), bool) if repeated is None else repeated
    seen, s1, s2 = (frames.labels[:, np.asarray(groups) == group].any(axis=1) for group in GROUPS)
    train, val, test = (kept & ~repeated & (frames.splits == split) for split in SPLITS)
    reasons = {
        "frames skipped by the stride": ~kept,
        f"training {REPEATS}": repeated & (frames.splits == "train"),
        f"validation {REPEATS}": repeated & (frames.splits == "val"),
        "training frames that show an unseen class": train & (s1 | s2),
        "training frames that show no class": train & ~(seen | s1 | s2),
        "validation frames that show an s2 class": val & s2,
    }
    return Selection(
        np.flatnonzero(train & seen & ~s1 & ~s2),
        np.flatnonzero(val & ~s2),
        np.flatnonzero(test),
        {reason: int(rows.sum()) for reason, rows in reasons.items() if rows.any()},
        np.flatnonzero(train & (s1 | s2)),
    )


def selection_problems(frames: Frames, classes: Classes, selection: Selection) -> list[str]:
    """What makes training impossible."""
    problems = []
    if "seen" not in classes.groups:
        problems.append("the classes table has no class in the group 'seen', so there is nothing to train on")
    if not len(selection.train):
        rows = int((frames.splits == "train").sum())
        cause = "no row has the split 'train'"
        if rows:
            cause = (
                f"training needs frames that show a seen class and no unseen one, and uses none of {rows:,}"
            )
        problems.append(f"{frames.table}: no usable training frames: {cause}")
    if not frames.labels[selection.val].any():
        cause = "no row has the split 'val'"
        if (frames.splits == "val").any():
            cause = "choosing the epoch needs one that shows a seen or s1 class and no s2 class"
        problems.append(f"{frames.table}: no usable validation frames: {cause}")
    if not len(selection.test):
        problems.append(f"{frames.table}: no test frames: no row has the split 'test'")
    if problems:
        problems += [
            f"left out: {n:,} {reason}" for reason, n in selection.left_out.items() if REPEATS in reason
        ]
    return problems


def untrained_class_problems(frames: Frames, classes: Classes, selection: Selection) -> list[str]:
    """A class that is tested but never trained on is unseen, and would pass into the figures of `seen`."""
    trained, tested = (frames.labels[rows].any(0) for rows in (selection.train, selection.test))
    untrained = (np.array(classes.groups) == "seen") & tested & ~trained
    if not (len(selection.train) and untrained.any()):
        return []
    return [
        f"{frames.table}: no usable training frame shows {listed(np.array(classes.names)[untrained].tolist())} of "
        "the group 'seen'. Move such a class into s1 or s2, or train on a video that shows it without an unseen class"
    ]


def shot_warnings(frames: Frames, classes: Classes, selection: Selection, shots: int) -> list[str]:
    counts = zip(classes.names, classes.groups, frames.labels[selection.spare].sum(0), strict=True)
    return [
        f"class {name} has {count} of its {shots} examples, as no more of the training frames in use show it"
        for name, group, count in counts
        if group != "seen" and count < shots
    ]


def selection_warnings(
    frames: Frames, classes: Classes, selection: Selection, rotated: bool = False
) -> list[str]:
    """What lets training go on but weakens its figures. A turn of a rotation has a group of one by design."""
    shared = shared_videos(frames)
    warnings = [f"the import warned: {warning}" for warning in frames.warnings]
    warnings += [
        f"video {video} {SHARED} ({', '.join(rows)}), and near-identical frames flatter the results"
        for video, rows in list(shared.items())[:LISTED_VIDEOS]
    ]
    if len(shared) > LISTED_VIDEOS:
        warnings.append(f"each of {len(shared) - LISTED_VIDEOS:,} more videos {SHARED}")
    for split, rows in selection.by_split().items():
        found: dict[str, list[str]] = {f"in no usable {split} frame": [], f"in every {split} frame": []}
        absent, everywhere = found.values()
        for name, group, count in zip(classes.names, classes.groups, frames.labels[rows].sum(0), strict=True):
            if len(rows) and not count and split in NEEDED_IN[group]:
                absent.append(f"{name} ({group})")
            elif split != "val" and count == len(rows) > 0:
                everywhere.append(f"{name} ({group})")
        for place, names in found.items():
            who = [f"class {name}" for name in names]
            if len(names) > LISTED_CLASSES:
                who = [f"each of {len(names):,} classes, {listed(names, LISTED_CLASSES)},"]
            warnings += [f"{one} is {place}, so {WITHOUT_IT[split]}" for one in who]
    for group in GROUPS:
        if classes.groups.count(group) == 1 and not rotated:
            name = classes.names[classes.groups.index(group)]
            warnings.append(f"group {group} has only one class, {name}, so it has no accuracy or macro-F1")
    return warnings


def videos_by_split(frames: Frames) -> dict[str, set[str]]:
    """The videos that have a row in each split."""
    return {
        split: {video_name(frames, i) for i in np.flatnonzero(frames.splits == split).tolist()} - {""}
        for split in SPLITS
    }


def shared_video_problems(frames: Frames) -> list[str]:
    """One problem, if any video lies in two splits."""
    shared = shared_videos(frames)
    if not shared:
        return []
    (video, rows), *others = shared.items()
    places = " and ".join(f"{split} in row {frames.lines[row]}" for split, row in rows.items())
    more = f", and so do {listed((name for name, _ in others), LISTED_VIDEOS)}" if others else ""
    return [f"{frames.table}: {video_or_patient(frames)} {video} {SHARED}: {places}{more}. {ALLOW_SHARED}"]
