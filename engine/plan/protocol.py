"""Which frames each split may use, so that unseen classes stay unseen."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from endoshot.loaders.classes import GROUPS, Classes
from endoshot.loaders.errors import InputError, listed
from endoshot.loaders.frame_order import video_name
from endoshot.loaders.frames import SPLITS, Frames, frame_name

NEEDED_IN = {"seen": ("train", "val", "test"), "s1": ("val", "test"), "s2": ("test",)}
WITHOUT_IT = {
    "train": "it cannot be learned",
    "val": "it has no say in the choice of epoch",
    "test": "its AUROC is undefined",
}
WORDS = {"train": "training", "val": "validation", "test": "test"}
LISTED_VIDEOS = 10
LISTED_CLASSES = 5  # with more of one kind, a warning counts them


@dataclass(eq=False)
class Selection:
    """The rows that each split uses, and how many were left out for which reason."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    left_out: dict[str, int]

    def by_split(self) -> dict[str, np.ndarray]:
        return {"train": self.train, "val": self.val, "test": self.test}


def strided(frames: Frames, stride: int) -> np.ndarray:
    """A mask of all validation and test rows and every Nth training row of each video, in table order.

    Rows that name no video count as one video, or as one per video file.
    """
    if stride < 1:
        raise InputError(f"the stride must be at least 1, not {stride}")
    kept = np.ones(len(frames), bool)
    if stride > 1:
        passed: Counter[str] = Counter()
        for i in np.flatnonzero(frames.splits == "train").tolist():
            video = video_name(frames, i)
            kept[i] = passed[video] % stride == 0
            passed[video] += 1
    return kept


def select_frames(frames: Frames, groups: Sequence[str], kept: np.ndarray | None = None) -> Selection:
    """Training keeps frames that show seen classes only, validation those without `s2`, and test all.

    `groups` has one entry per class. Rows outside the mask `kept` count as left out by the stride.
    """
    kept = np.ones(len(frames), bool) if kept is None else kept
    seen, s1, s2 = (frames.labels[:, np.asarray(groups) == group].any(axis=1) for group in GROUPS)
    train, val, test = (kept & (frames.splits == split) for split in SPLITS)
    reasons = {
        "frames skipped by the stride": ~kept,
        "training frames that show an unseen class": train & (s1 | s2),
        "training frames that show no class": train & ~(seen | s1 | s2),
        "validation frames that show an s2 class": val & s2,
    }
    return Selection(
        np.flatnonzero(train & seen & ~s1 & ~s2),
        np.flatnonzero(val & ~s2),
        np.flatnonzero(test),
        {reason: int(rows.sum()) for reason, rows in reasons.items() if rows.any()},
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
    return problems


def selection_warnings(frames: Frames, classes: Classes, selection: Selection) -> list[str]:
    """What lets training go on but weakens its figures."""
    warnings = _shared_videos(frames) + _alike_videos(frames)
    for split, rows in selection.by_split().items():
        found: dict[str, list[str]] = {f"in no usable {split} frame": [], "in every test frame": []}
        absent, everywhere = found.values()
        for name, group, count in zip(classes.names, classes.groups, frames.labels[rows].sum(0), strict=True):
            if len(rows) and not count and split in NEEDED_IN[group]:
                absent.append(f"{name} ({group})")
            elif split == "test" and count == len(rows) > 0:
                everywhere.append(f"{name} ({group})")
        for place, names in found.items():
            who = [f"class {name}" for name in names]
            if len(names) > LISTED_CLASSES:
                who = [f"each of {len(names):,} classes, {listed(names, LISTED_CLASSES)},"]
            warnings += [f"{one} is {place}, so {WITHOUT_IT[split]}" for one in who]
    for group in GROUPS:
        if classes.groups.count(group) == 1:
            name = classes.names[classes.groups.index(group)]
            also = ", and the ranking loss has no pair to rank" if group == "seen" else ""
            warnings.append(
                f"group {group} has only one class, {name}, so its accuracy is always 100 %{also}"
            )
    return warnings


def repeated_content(frames: Frames, contents: Sequence[np.ndarray], selection: Selection) -> list[str]:
    """Warnings of frames that an earlier split holds under another name. Each of `contents` has a hash a frame."""
    warnings, rows = [], selection.by_split()
    for later, earlier in (("test", "train"), ("val", "train"), ("test", "val")):
        matches = [np.isin(hashes[rows[later]], hashes[rows[earlier]]) for hashes in contents]
        for hashes, repeated in zip(contents, matches, strict=True):
            if repeated.any():
                row = rows[later][repeated][0]
                twin = rows[earlier][hashes[rows[earlier]] == hashes[row]][0]
                first, second = (frame_name(frames.paths[i], frames.numbers[i]) for i in (row, twin))
                warnings.append(
                    f"{np.any(matches, 0).sum():,} of {len(repeated):,} {WORDS[later]} frames have the same content as "
                    f"a {WORDS[earlier]} frame, such as {first} and {second}; such duplicates flatter the results"
                )
                break
    return warnings


def videos_by_split(frames: Frames) -> dict[str, set[str]]:
    """The videos that have a row in each split."""
    return {
        split: {video_name(frames, i) for i in np.flatnonzero(frames.splits == split).tolist()} - {""}
        for split in SPLITS
    }


def _shared_videos(frames: Frames) -> list[str]:
    splits = defaultdict(list)
    for split, videos in videos_by_split(frames).items():
        for video in videos:
            splits[video].append(split)
    shared = sorted(video for video in splits if len(splits[video]) > 1)
    warnings = [
        f"video {video} lies in more than one split ({', '.join(splits[video])}), "
        "and near-identical frames flatter the results"
        for video in shared[:LISTED_VIDEOS]
    ]
    if len(shared) > LISTED_VIDEOS:
        warnings.append(f"{len(shared) - LISTED_VIDEOS:,} more videos lie in more than one split")
    return warnings


def _alike_videos(frames: Frames) -> list[str]:
    spellings: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for split, videos in videos_by_split(frames).items():
        for video in sorted(videos):
            spellings[unicodedata.normalize("NFKC", video).casefold()][video].append(split)
    alike = [
        " and ".join(f"{video!a} ({', '.join(splits)})" for video, splits in own.items())
        for own in spellings.values()
        if len(own) > 1
    ]
    warning = (
        "video names that differ only in letter case or in how accents are stored count as different videos"
    )
    return [f"{warning}: {listed(sorted(alike), 4)}"] if alike else []
