"""Splits that keep each video whole: from lists, or drawn so that each split has the classes it needs."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from endoshot.loaders.common.errors import InputError, listed, refuse
from endoshot.loaders.importers.matching.naming import video_number
from endoshot.loaders.importers.reading import Dataset
from endoshot.loaders.tables.classes import Classes
from endoshot.loaders.tables.csv_io import name_key
from endoshot.loaders.tables.frames import SPLITS, Frames
from endoshot.loaders.tables.patients import shared_videos
from endoshot.loaders.tables.video_names import operation_key, patient_key

SHARES = np.array([0.6, 0.15, 0.25])  # of the frames, for train, val and test
RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
TRAIN, VAL, TEST = range(3)
CANDIDATES = 20  # videos tried for each class that a split lacks
ENOUGH = 10  # frames of a class in a split; with fewer, its figures are mostly noise
VideoLists = Mapping[str, Sequence[str]]  # by split


def video_lists(given: Mapping[str, Sequence[str | int]]) -> VideoLists:
    """The lists of a Python call as text, without the empty ones. A single name or range is a list of one."""
    refuse([f"lists: unknown split {key!r}; use train, val or test" for key in given if key not in SPLITS])
    lists = {split: [own] if isinstance(own, str | int) else own for split, own in given.items()}
    return {split: list(map(str, own)) for split, own in lists.items() if len(own)}


def lists_of_patients(
    lists: VideoLists, *, given: Sequence[str], videos: Sequence[str], patients: Sequence[str]
) -> VideoLists:
    """If they name the rows' videos, as `given` by the source, the lists of those rows' `patients`.

    Where most `videos` have become PATIENT/VIDEO, their own numbers recur, and a listed number is a patient's.
    """
    by_number = 2 * len(set(videos) - set(given)) <= len(set(videos))
    with contextlib.suppress(InputError):
        if lists and given != patients:
            splits = listed_splits(given if by_number else videos, lists, by_number=by_number)
            rows = list(dict.fromkeys(zip(patients, splits, strict=True)))
            return {split: [name for name, own in rows if name and own == split] for split in lists}
    return lists


def check_copies(frames: Frames, dataset: Dataset) -> None:
    """Roboflow calls each augmented copy of an image `NAME.rf.HASH`."""
    copies = defaultdict(list)
    for path, split in zip(frames.paths, frames.splits.tolist(), strict=True):
        if ".rf." in path:
            copies[path.rpartition(".rf.")[0]].append(split)
    if torn := [name for name, own in copies.items() if len(set(own)) > 1]:
        raise InputError(
            f"augmented copies of {torn[0]} would lie in two splits. Export without augmentation, or keep them "
            r"together with --video-pattern '([^/]*)\.rf\.'"
        )
    if count := sum(len(own) for own in copies.values() if len(own) > 1 and own[0] != "train"):
        dataset.warnings.append(f"{count:,} validation and test frames look like augmented copies")


def judge_source_split(frames: Frames, dataset: Dataset, resplit: bool, keep_split: bool) -> None:
    """Put the frames whose split is to be drawn anew into `train`."""
    if (frames.splits == "").all():
        frames.splits[:] = "train"
    elif resplit:
        frames.splits[:] = "train"
        dataset.notes.append("split: the source's own is not used")
    elif not (torn := shared_videos(frames)):
        dataset.notes.append("split: the source's own (--resplit draws one by video instead)")
    elif keep_split:
        dataset.notes.append("split: the source's own; training on it needs --allow-shared-videos")
    else:
        test_is_whole = "test" in frames.splits and not any("test" in splits for splits in torn.values())
        frames.splits[frames.splits == "val" if test_is_whole else slice(None)] = "train"
        dataset.notes.append(
            f"split: the source's own {'is used only for test' if test_is_whole else 'is not used'}, as it puts "
            f"{len(torn):,} video(s) in more than one split: {listed(torn, 5)} (--keep-split keeps it)"
        )


def assign_splits(
    frames: Frames, classes: Classes, dataset: Dataset, lists: VideoLists, independent_frames: bool, seed: int
) -> None:
    """Take the splits from `lists`, if there are any, and draw the missing ones from the training videos."""
    unknown = np.array([not (video or independent_frames) for video in frames.videos], bool)
    if lists:
        frames.splits[:] = listed_splits(frames.videos, lists)
        frames.splits[unknown] = ""  # they may come from a listed video
        dataset.notes.append("split: by the lists of videos")
    missing = [split for split in SPLITS[1:] if split not in frames.splits]
    free = frames.splits == "train"
    outcome = "they are in no split" if lists else "the source's split may tear a video apart"
    if missing and unknown[free].any():  # any draw could part them from the rest of their video
        outcome = f"no {' or '.join(missing)} split is drawn"
    elif missing and free.any():
        pool = frames.take(free)
        shared = draw_splits(pool.videos, pool.labels, classes.groups, ["train", *missing], seed)
        frames.splits[free] = shared if "train" in shared else "train"
        if drawn := [split for split in missing if split in frames.splits]:
            unit = "video" if all(pool.videos) else "video, or by frame where there is none"
            dataset.notes.append(f"split: {' and '.join(drawn)} drawn by {unit}, with seed {seed}")
    if unknown.any():
        dataset.warnings.append(
            f"{unknown.sum():,} frames name no video, so {outcome}. Find their videos with --video-pattern, "
            "or give --independent-frames if no two come from one video or patient"
        )


def without_unlisted(frames: Frames, dataset: Dataset) -> Frames:
    if unlisted := int((frames.splits == "").sum()):
        dataset.warnings.append(f"left out {unlisted:,} frames that are in no split")
        frames = frames.take(frames.splits != "")
        frames.lines = list(range(2, len(frames) + 2))
    return frames


def listed_splits(videos: Sequence[str], lists: VideoLists, *, by_number: bool = True) -> list[str]:
    """Each row's split, from video names, numbers and ranges like 41-80.

    Videos in no list train, unless there is a list for `train`; then their split is "".
    """
    numbers = _numbers([video for video in dict.fromkeys(videos) if video])
    keys = {video: (patient_key(video), operation_key(video)) for video in numbers}
    splits: dict[str, str] = {}
    problems = []
    for split, items in lists.items():
        for item in items:
            # A part names its operation and the other way round, but H1_PT1 does not name H1_PT2.
            whole, operation = patient_key(item), operation_key(item)
            found = [video for video, own in keys.items() if whole in own or operation == own[0]]
            if not found and by_number and (span := RANGE.fullmatch(item)):
                low, high = int(span[1]), int(span[2] or span[1])
                found = [video for video, n in numbers.items() if n is not None and low <= n <= high]
            if not found:
                known = ", ".join(list(numbers)[:10]) or "none; see --video-pattern"
                problems.append(f"--{split} {item}: no such video (the videos begin: {known})")
            for video in found:
                if splits.setdefault(video, split) != split:
                    problems.append(f"video {video} is in both --{splits[video]} and --{split}")
    refuse(problems)
    return [splits.get(video, "" if lists.get("train") else "train") for video in videos]


def _numbers(videos: list[str]) -> dict[str, int | None]:
    """Names that differ only in their one number, as Hei-Chole16 and Hei-Chole24 do, go by that."""
    pieces = [re.split(r"([0-9]{1,9})", video) for video in videos]
    if all(len(own) == 3 for own in pieces) and len({name_key(own[0] + own[2]) for own in pieces}) == 1:
        return {video: int(own[1]) for video, own in zip(videos, pieces, strict=True)}
    return {video: video_number(video) for video in videos}


def draw_splits(
    videos: Sequence[str], labels: np.ndarray, groups: Sequence[str], wanted: Sequence[str], seed: int
) -> np.ndarray:
    """Share these rows among the `wanted` splits, by video. A row without a video stands alone."""
    unit_of: dict[str | int, int] = {}
    units = np.array([unit_of.setdefault(video or i, len(unit_of)) for i, video in enumerate(videos)])
    sizes = np.bincount(units)
    offers = _offers(units, labels, np.asarray(groups))
    shares = SHARES * np.isin(SPLITS, wanted)
    offers[shares == 0] = 0
    shares /= shares.sum()
    # From bad to worst: a class that is not validated or tested, one not trained, an empty split, nothing to train on.
    weights = np.ones((len(SPLITS), len(groups) + 1))
    weights[TRAIN] = weights.size
    weights[:, -1] = weights.sum() * np.array([2, 1, 1])
    rng = np.random.default_rng(seed)
    best, least = np.zeros(len(sizes), int), (np.inf, np.inf)
    for _ in range(np.clip(2_000_000 // offers.size, 1, 100)):
        order = rng.permutation(len(sizes))
        middles = (np.cumsum(sizes[order]) - sizes[order] / 2) / sizes.sum()
        splits = np.empty_like(order)
        splits[order] = np.searchsorted(np.cumsum(shares)[:-1], middles)
        lacking = _repair(splits, offers, weights, rng)
        uneven = np.abs(np.bincount(splits, sizes, len(SPLITS)) / sizes.sum() - shares).max()
        scarce = np.count_nonzero(_counts(splits, offers) < ENOUGH)
        # Within five points of the shares, the first draw stands, so that seeds give different splits.
        if (cost := (lacking, max(uneven, 0.05) + 0.05 * scarce)) < least:
            best, least = splits, cost
    return np.array(SPLITS)[best[units]]


def _offers(units: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[split, video, class + 1]: the frames, up to ENOUGH, that a video brings of each class, and of any.

    Only frames that the protocol lets the split use count.
    """
    offers = np.zeros((len(SPLITS), units.max() + 1, len(groups) + 1), np.uint8)
    barred = {TRAIN: groups != "seen", VAL: groups == "s2", TEST: np.zeros(len(groups), bool)}
    for split, classes in barred.items():
        rows, columns = np.nonzero(labels & ~labels[:, classes].any(axis=1, keepdims=True))
        cells, counts = np.unique(units[rows] * offers.shape[2] + columns, return_counts=True)
        offers[split].flat[cells] = np.minimum(counts, ENOUGH)
    offers[..., -1] = offers.max(axis=2)
    return offers


def _counts(splits: np.ndarray, offers: np.ndarray) -> np.ndarray:
    return np.stack([offers[split, splits == split].sum(axis=0, dtype=int) for split in range(len(SPLITS))])


def _repair(splits: np.ndarray, offers: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> float:
    """Move videos to splits that lack a class, while that helps. Returns the weight of what still lacks."""
    counts, possible = _counts(splits, offers), offers.any(axis=1)

    def lacking(counts: np.ndarray) -> float:
        return float(weights[(counts == 0) & possible].sum())

    for split, column in np.argwhere((counts == 0) & possible)[::-1]:
        for unit in rng.permutation(np.flatnonzero(offers[split, :, column]))[:CANDIDATES]:
            if counts[split, column]:
                break
            moved = counts.copy()
            moved[splits[unit]] -= offers[splits[unit], unit]
            moved[split] += offers[split, unit]
            if lacking(moved) < lacking(counts):
                counts, splits[unit] = moved, split
    return lacking(counts)
